"""How the files in this folder were made: by running this script with the source of release 0.1.0.

    git worktree add ../release 4718d28
    PYTHONPATH=../release/src python - FOLDER < tests/release/write_files.py

Reading it from stdin keeps its path out of the errors that the programs hold.

The weights and inputs are made up, from a seeded generator. NAME.npz holds the inputs of some calls of
NAME.tw, and the results that the release's reference back end gave for them.

Never write these files again with newer source: they stand for the ones that users have.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import tensorweld as tw

OPEN_TEXT = """
func.func @main(%x: tensor<?x3xf32> loc("x")) -> tensor<?x3xf32> {
  %y = stablehlo.multiply %x, %x : tensor<?x3xf32>
  return %y : tensor<?x3xf32>
}"""
OPEN_MODEL = """
<ir_version: 10, opset_import: ["": 21]>
main (float[batch, 16] x) => (float[batch, 8] odds) { scores = MatMul(x, w)  odds = Softmax(scores) }
"""

folder = Path(sys.argv[1])
random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def write(name, program, *calls, shapes=None):
    program.save(folder / f"{name}.tw", shapes=shapes)
    run = tw.compile(tw.load(folder / f"{name}.tw"), "reference")
    arrays = {}
    for call, inputs in enumerate(calls):
        arrays |= {f"{call}/in/{index}": x for index, x in enumerate(inputs)}
        arrays |= {f"{call}/out/{index}": y for index, y in enumerate(run(*inputs))}
    np.savez(folder / f"{name}.npz", **arrays)


def plain(x, y):
    return np.tanh(x) @ y + 1, np.sort(x, axis=1), x.argmax(axis=0)


def walk(table, positions):
    """Has a counted loop, an open-ended one, a branch, and a check that each position is in range."""
    total = tw.fori_loop(0, len(positions), lambda i, total: total + table[positions[i]], np.float32(0))
    small = tw.while_loop(lambda x: abs(x) > 0.01, lambda x: x / 2, total)
    return total, tw.cond(small > 0, lambda x: x, lambda x: -x, small)


x, y = normal(4, 6), normal(6, 2)
write("plain", tw.jit(plain).lower(x, y), (x, y))

write("open_text", tw.parse(OPEN_TEXT), (normal(1, 3),), (normal(5, 3),))

table, positions = normal(10), np.array([3, -1, 0, 7, 7], np.int64)
write("loops", tw.jit(walk).lower(table, positions), (table, positions))

x, scales = normal(256), normal(256)
write("weights", tw.jit(lambda x: x * scales).lower(x), (x,))

first, second = normal(16, 32) / 4, normal(32, 8) / 4
batches = [(normal(4, 16),) for _ in range(16)]
layers = tw.jit(lambda x: np.maximum(x @ first, 0) @ second).lower(*batches[0])
write("quantized", tw.quantize(layers, batches), batches[0])
write("four_bits", tw.quantize(layers, weight_bits=4), batches[0])
write("pruned", tw.prune(layers, sparsity=0.8), batches[0])

with tempfile.TemporaryDirectory() as scratch:
    model = onnx.parser.parse_model(OPEN_MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(16, 8), "w"))
    onnx.save(model, Path(scratch, "model.onnx"))
    program, shapes = tw.load(Path(scratch, "model.onnx")), [{"x": (1, 16)}, {"x": (3, 16)}]
    write("two_shapes", program, (normal(1, 16),), (normal(3, 16),), shapes=shapes)

    tw.build(tw.load(folder / "weights.tw"), scratch, target="x86_64-linux-gnu", weights="file")
    shutil.copy(Path(scratch, "net_weights.bin"), folder)
