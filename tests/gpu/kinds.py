"""A small program for each kind of GPU kernel. Run as a script, it checks them all on OpenCL.

Their numbers are small integers, so that sums are exact in any order.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import ml_dtypes
import numpy as np
from gpu.running import load_graph, make_grid, run_grid
from gpu.warps_in_opencl import imitated_warps

import tensorweld as tw
from tensorweld.backends.gpu.runtime.device import open_device
from tensorweld.ir.types import DType, TensorType
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options

_RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Kind:
    program: object  # A NumPy function, or StableHLO text.
    inputs: tuple
    source_has: str = ""  # In the CUDA dialect.
    tf32: bool = False

    def graph(self):
        is_text = isinstance(self.program, str)
        return (
            tw.parse(self.program) if is_text else tw.jit(self.program).lower(*self.inputs)
        )._source.graph()


def ints(*shape, dtype=np.float32, low=-3, high=4):
    return _RANDOM.integers(low, high, shape).astype(dtype)


def _add_at(x, at, rows):
    y = x.copy()
    np.add.at(y, at, rows)
    return y


def _assign_row(x, at, row):
    y = x.copy()
    y[at] = row + y[at]
    return y


def _attend(q, k, v):
    scores = q @ k.T
    return np.maximum(scores - scores.max(axis=1, keepdims=True) + 9, 0) @ v


def _smoothed(x):
    return tw.fori_loop(0, 11, lambda i, y: np.maximum(np.roll(y, 1), y - 1), x)


def _collatz(x):
    def step(state):
        x, steps = state
        halved = tw.fori_loop(0, 9, lambda i, y: np.where(y % 2 == 0, y // 2, y), x)
        return tw.cond(
            (x % 2 == 0).any(), lambda: halved, lambda: np.where(x > 1, 3 * x + 1, 1)
        ), steps + x.sum()

    return tw.while_loop(lambda state: state[0].max() > 1, step, (x, np.int64(0)))


def _dot(left, right, result):
    return f"""func.func @main(%a: tensor<{left}>, %b: tensor<{right}>) -> tensor<{result}> {{
      %c = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0]
        : (tensor<{left}>, tensor<{right}>) -> tensor<{result}>
      return %c : tensor<{result}>
    }}"""


_CONVOLUTION = """func.func @main(%x: tensor<1x9x7x8xf32>, %k: tensor<3x3x8x12xf32>) -> tensor<1x5x7x12xf32> {
  %y = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f],
    window = {stride = [2, 1], pad = [[1, 1], [1, 1]]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x9x7x8xf32>, tensor<3x3x8x12xf32>) -> tensor<1x5x7x12xf32>
  return %y : tensor<1x5x7x12xf32>
}"""
_IN_ORDER = """func.func @main(%x: tensor<37x9xi32>, %start: tensor<i32>) -> tensor<37xi32> {
  %y = stablehlo.reduce(%x init: %start) applies stablehlo.subtract across dimensions = [1]
    : (tensor<37x9xi32>, tensor<i32>) -> tensor<37xi32>
  return %y : tensor<37xi32>
}"""
_HALF, _BRAIN, _I32 = np.float16, ml_dtypes.bfloat16, np.int32

KINDS = {
    "map with a tail": Kind(lambda x, y: x * y + 1, (ints(13, 101), ints(13, 101)), "f32x4"),
    "map of bytes": Kind(lambda x: (x > 0, x + x), (ints(1030, dtype=np.int8),), "u32x2"),
    "stencil": Kind(lambda x: x[1:, :-2] + x[:-1, 2:] + x[1:, 1:-1], (ints(21, 64),), "f32x4"),
    "padding": Kind(lambda x: np.pad(x, ((1, 2), (4, 4))), (ints(20, 32),)),
    "transpose": Kind(lambda x: x.T + 1, (ints(45, 70),), "shared,"),
    "gather": Kind(lambda x, at: x[at], (ints(9, 24), ints(50, dtype=_I32, low=0, high=9)), "f32x4"),
    "update": Kind(_assign_row, (ints(5, 200), np.int32(3), ints(200))),
    "row sums": Kind(lambda x: x.sum(axis=1), (ints(7, 520),), "exchange_u32"),
    "column sums": Kind(lambda x: x.sum(axis=0), (ints(150, 12, dtype=np.float64),), "shared,"),
    "whole sum": Kind(lambda x: x.sum(), (ints(3001, dtype=np.int64),), "exchange_u64"),
    "fold in order": Kind(_IN_ORDER, (ints(37, 9, dtype=_I32), np.array(5, _I32))),
    "staged rows": Kind(lambda x: x - x.max(axis=1, keepdims=True), (ints(45, 100),), "shared,"),
    "row scan": Kind(lambda x: np.cumsum(x, axis=1), (ints(3, 700),), "exchange_u32"),
    "long scan": Kind(np.cumsum, (ints(8300),)),
    "column scan": Kind(lambda x: np.cumsum(x, axis=0), (ints(70, 11),)),
    "sort": Kind(lambda x: np.sort(x, axis=1), (ints(5, 50, high=99),), "table0"),
    "long sort": Kind(lambda x: np.argsort(x, kind="stable"), (ints(2100, high=99),), "table0"),
    "column sort": Kind(lambda x: np.sort(x, axis=0), (ints(50, 21, high=99),)),
    "scatter in turn": Kind(_add_at, (ints(6, 40), ints(20, dtype=_I32, low=0, high=6), ints(20, 40))),
    "scatter in runs": Kind(
        _add_at, (ints(16, 8), ints(90, dtype=_I32, low=0, high=16), ints(90, 8)), "for (;;)"
    ),
    "product": Kind(lambda x, y: np.maximum(x @ y, 0), (ints(37, 41), ints(41, 35)), "fmaf"),
    "batched product": Kind(lambda x, y: x @ y.transpose(0, 2, 1), (ints(3, 16, 24), ints(3, 20, 24))),
    "integer product": Kind(np.matmul, (ints(17, 9, dtype=np.int64), ints(9, 10, dtype=np.int64))),
    "f16 product": Kind(
        np.matmul, (ints(33, 40, dtype=_HALF), ints(40, 24, dtype=_HALF)), "tile_product_f16("
    ),
    "bf16 product": Kind(
        _dot("20x35xbf16", "35x17xbf16", "20x17xf32"),
        (ints(20, 35, dtype=_BRAIN), ints(35, 17, dtype=_BRAIN)),
        "tile_product_bf16(",
    ),
    "i8 product": Kind(
        _dot("19x70xi8", "70x21xi8", "19x21xi32"),
        tuple(ints(*shape, dtype=np.int8, low=-128, high=128) for shape in [(19, 70), (70, 21)]),
        "tile_product_i8(",
    ),
    "deep f16 product": Kind(
        lambda x, y: x.T @ y.T,
        (ints(200, 24, dtype=_HALF), ints(16, 200, dtype=_HALF)),
        "transposed_tile_load(",
    ),
    "deep product": Kind(np.matmul, (ints(12, 200), ints(200, 20))),
    "tf32 product": Kind(np.matmul, (ints(18, 20), ints(20, 12)), "tile_product_f32(", tf32=True),
    "convolution": Kind(_CONVOLUTION, (ints(1, 9, 7, 8), ints(3, 3, 8, 12))),
    "attention": Kind(_attend, (ints(40, 8), ints(48, 8), ints(48, 12))),
    "counted loop": Kind(_smoothed, (ints(1100, high=99),)),
    "serial loop": Kind(_collatz, (ints(5, dtype=_I32, low=1, high=30),), "serial"),
    "many operands": Kind(lambda *xs: sum(xs), tuple(ints(33) for _ in range(30))),
}


def small(gpu, **changes):
    """On so small a GPU these programs get lanes, tiles and several rounds."""
    return replace(gpu, processors=2, max_threads=64, shared_bytes=40 << 10, max_parameters=20, **changes)


def check(kind, device, gpu, calls=1):
    graph, inputs = kind.graph(), [np.asarray(x) for x in kind.inputs]
    code, program = load_graph(graph, device, gpu, Options(1, tf32=kind.tf32))
    for _ in range(calls):
        for got, expected in zip(program(*inputs), evaluate(graph, inputs), strict=True):
            assert DType.of(got.dtype) is DType.of(expected.dtype)
            np.testing.assert_array_equal(got, expected)
    return code


def _race(b, block, thread, out):
    b.store(out, 0, thread)


if __name__ == "__main__":
    opencl = open_device("opencl")
    if sys.argv[1:] == ["race"]:
        run_grid(opencl, make_grid(_race, 1, threads=2), [], [TensorType(DType.I32)])
    for each in () if sys.argv[1:] else KINDS.values():
        check(each, opencl, small(opencl.gpu))
        if "exchange" in each.source_has or "tile_product" in each.source_has:
            with imitated_warps():
                check(each, opencl, small(opencl.gpu, warp=32, capability=80))
    print(opencl.name)
