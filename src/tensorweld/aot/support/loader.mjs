// Written by tensorweld. Runs the model in Node or a browser:
//
//     import { load } from "./NAME.mjs";
//     const model = await load();
//     const outputs = model.run({ x: new Float32Array(128) });

const MODEL = /* MODEL */;
const ALIGNMENT = 64;
const PAGE = 65536;

// Finds its files beside this one, unless `wasm` or `weights` is given as a URL or as bytes.
export async function load({ wasm, weights } = {}) {
  const code = await bytesOf(wasm ?? new URL(MODEL.wasm, import.meta.url));
  const { exports } = (await WebAssembly.instantiate(code)).instance;
  const { memory } = exports;
  let top = exports.__heap_base.value >>> 0;

  function allocate(bytes) {
    const start = Math.ceil(top / ALIGNMENT) * ALIGNMENT;
    top = start + bytes;
    if (top > memory.buffer.byteLength) memory.grow(Math.ceil((top - memory.buffer.byteLength) / PAGE));
    return start;
  }

  const extra = [];
  if (MODEL.weights) {
    const bytes = await bytesOf(weights ?? new URL(MODEL.weights, import.meta.url));
    extra.push(allocate(bytes.length));
    new Uint8Array(memory.buffer).set(bytes, extra[0]);
    check(exports[MODEL.checker](extra[0], bytes.length));
  }
  const free = top;

  // Takes typed arrays, by name or in order, and gives new ones by name. `label` picks a set of shapes.
  function run(inputs = [], label = "") {
    const entry = MODEL.entries.find((each) => each.label === label);
    if (!entry) {
      throw new RangeError(`the label must be one of ${JSON.stringify(MODEL.entries.map((x) => x.label))}`);
    }
    const arrays = checked(entry.inputs, inputs);
    top = free;
    const ports = [...entry.inputs, ...entry.outputs];
    const places = ports.map((port) => allocate(port.length * globalThis[port.array].BYTES_PER_ELEMENT));
    const pointers = [...places.slice(0, arrays.length), ...extra, ...places.slice(arrays.length)];
    const table = allocate(4 * pointers.length);
    const scratch = allocate(entry.scratch);
    const view = (at) => new globalThis[ports[at].array](memory.buffer, places[at], ports[at].length);
    new Uint32Array(memory.buffer, table, pointers.length).set(pointers);
    arrays.forEach((array, at) => view(at).set(array));
    check(exports[entry.run](table, table + 4 * (arrays.length + extra.length), scratch));
    return Object.fromEntries(entry.outputs.map((port, at) => [port.name, view(arrays.length + at).slice()]));
  }

  return { run, entries: MODEL.entries };
}

function checked(ports, inputs) {
  const given = Object.keys(inputs).length;
  if (ArrayBuffer.isView(inputs)) throw new TypeError("pass the inputs in an array, or in an object by name");
  if (given !== ports.length) throw new TypeError(`the model takes ${ports.length} inputs, but got ${given}`);
  return ports.map((port, at) => {
    const array = Array.isArray(inputs) ? inputs[at] : inputs[port.name];
    if (array?.[Symbol.toStringTag] !== port.array || array.length !== port.length) {
      throw new TypeError(`the input ${JSON.stringify(port.name)} must be a ${port.array} of ${port.length}`);
    }
    return array;
  });
}

function check(status) {
  if (status !== 0) throw Object.assign(new Error(MODEL.messages[status]), { status });
}

async function bytesOf(source) {
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  if (source.protocol === "file:" && globalThis.process?.versions?.node) {
    return (await import("node:fs/promises")).readFile(source);
  }
  const response = await fetch(source);
  if (!response.ok) throw new Error(`cannot fetch ${source}: ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}
