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
  // If that set has ranges, `shapes` gives those of its open inputs by name, and is given the outputs'.
  function run(inputs = [], label = "", shapes = {}) {
    const entry = MODEL.entries.find((each) => each.label === label);
    if (!entry) {
      throw new RangeError(`the label must be one of ${JSON.stringify(MODEL.entries.map((x) => x.label))}`);
    }
    const given = sizesOf(entry, shapes);
    const arrays = checked(entry.inputs, inputs, given);
    top = free;
    const ports = [...entry.inputs, ...entry.outputs];
    const places = ports.map((port) => allocate(port.length * globalThis[port.array].BYTES_PER_ELEMENT));
    const pointers = [...places.slice(0, arrays.length), ...extra, ...places.slice(arrays.length)];
    const table = allocate(4 * pointers.length);
    const sizesAt = allocate(8 * given.length);
    const scratch = allocate(entry.scratch);
    const view = (at) => new globalThis[ports[at].array](memory.buffer, places[at], ports[at].length);
    new Uint32Array(memory.buffer, table, pointers.length).set(pointers);
    const sizes = new BigInt64Array(memory.buffer, sizesAt, given.length);
    sizes.set(given.map(BigInt));
    arrays.forEach((array, at) => view(at).set(array));
    check(exports[entry.run](table, table + 4 * (arrays.length + extra.length), scratch, sizesAt));
    const found = Array.from(sizes, Number);
    if (entry.sizes !== null) entry.outputs.forEach((port) => (shapes[port.name] = shapeOf(port, found)));
    const output = (port, at) => [port.name, view(arrays.length + at).slice(0, lengthOf(port, found))];
    return Object.fromEntries(entry.outputs.map(output));
  }

  return { run, entries: MODEL.entries };
}

const shapeOf = (port, sizes) => port.shape.map((most, axis) => sizes[port.indices[axis]] ?? most);
const product = (shape) => shape.reduce((x, y) => x * y, 1);
const lengthOf = (port, sizes) => port.length && (port.length / product(port.shape)) * product(shapeOf(port, sizes));

// The table of sizes, with those of the inputs.
function sizesOf(entry, shapes) {
  const sizes = new Array(entry.sizes ?? 0).fill(0);
  const open = entry.inputs.filter((port) => port.indices.some((index) => index !== null));
  for (const port of open) {
    port.indices.forEach((index, axis) => index !== null && (sizes[index] = shapes[port.name]?.[axis]));
  }
  for (const port of open) {
    const shape = shapes[port.name] ?? [];
    const fits = shape.every((size, axis) => Number.isInteger(size) && size <= port.shape[axis]);
    if (!fits || String(shape) !== String(shapeOf(port, sizes))) {
      throw new RangeError(`give a shape for ${JSON.stringify(port.name)} that suits its range and the others`);
    }
  }
  return sizes;
}

function checked(ports, inputs, sizes) {
  const given = Object.keys(inputs).length;
  if (ArrayBuffer.isView(inputs)) throw new TypeError("pass the inputs in an array, or in an object by name");
  if (given !== ports.length) throw new TypeError(`the model takes ${ports.length} inputs, but got ${given}`);
  return ports.map((port, at) => {
    const array = Array.isArray(inputs) ? inputs[at] : inputs[port.name];
    const length = lengthOf(port, sizes);
    if (array?.[Symbol.toStringTag] !== port.array || array.length !== length) {
      throw new TypeError(`the input ${JSON.stringify(port.name)} must be a ${port.array} of ${length}`);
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
