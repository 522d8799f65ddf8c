"""Faults that long runs of the fuzzer have found, each reduced to its cause."""

import numpy as np
import pytest
from fuzz.case import Case
from fuzz.worker import Worker

from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.target import AVX2, can_run, host_target

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def assert_agrees(body, *inputs):
    assert_graph_agrees(Builder().region([TensorType.of(x) for x in inputs], body), inputs, host_target())


def assert_graph_agrees(graph, inputs, target):
    with Worker() as worker:
        for guard_start in False, True:
            verdict = worker.check(Case(graph, inputs, target, guard_start))
            assert not verdict.fault, f"{verdict.fault}: {verdict.detail}"


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.uint64])
def test_a_reversed_piece_is_not_read_where_it_is_not_chosen(dtype):
    def body(b, *pieces):
        joined = b.add(ops.Concatenate(0), *pieces)
        return [b.add(ops.Reverse((0,)), b.reshape(joined, (joined.type.size,)))]

    assert_agrees(body, *(np.arange(rows * 64).reshape(rows, 64).astype(dtype) for rows in (2, 4, 1, 40)))


def test_the_nan_of_a_float_without_negative_zero_ties_with_nothing():
    x = np.array([np.nan, -57344, 0], DType.F8E5M2FNUZ.numpy)

    def body(b, x, y):
        return [b.add(ops.Compare(ops.Direction.EQ, total=True), x, y), *b.node(ops.TopK(3), [x])]

    assert_agrees(body, x, np.roll(x, 1))


@pytest.mark.parametrize("rows", [17, 49, 81, 161])
def test_a_last_lane_is_stored_at_its_own_width(rows):
    def combine(b, least, total, x, n):
        return [b.apply(ops.Fn.MINIMUM, least, x), b.apply(ops.Fn.ADD, total, n)]

    def body(b, x, n):
        starts = [b.full(np.inf, x.dtype), b.full(0, n.dtype)]
        region = b.region([start.type for start in starts] * 2, combine)
        return b.node(ops.Reduce((1,)), [x, n, *starts], [region])

    numbers = np.arange(rows * 5).reshape(rows, 5)
    assert_agrees(body, numbers.astype(DType.BF16.numpy), numbers)


@pytest.mark.parametrize("length", [9, 11, 12, 19, 35])
@pytest.mark.parametrize("target", [None, *filter(can_run, [AVX2])], ids=lambda t: t.cpu if t else "host")
def test_a_register_with_every_lane_off_is_not_read(target, length):
    row, rows = f"tensor<{length}xi64>", f"tensor<2x{length}xi64>"
    module = parse_module(f"""
      func.func @main(%x: {row}, %at: tensor<2xi32>, %new: {rows}) -> {row} {{
        %0 = "stablehlo.scatter"(%x, %at, %new) ({{
        ^bb0(%a: tensor<i64>, %b: tensor<i64>):
          %1 = stablehlo.add %a, %b : tensor<i64>
          stablehlo.return %1 : tensor<i64>
        }}) {{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1],
            scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}}
          : ({row}, tensor<2xi32>, {rows}) -> {row}
        return %0 : {row}
      }}""")
    inputs = np.arange(length), np.array([0, 3], np.int32), np.arange(2 * length).reshape(2, length)
    assert_graph_agrees(import_module(module), inputs, target or host_target())
