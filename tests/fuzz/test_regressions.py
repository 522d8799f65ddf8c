"""Faults that long runs of the fuzzer have found, each reduced to its cause."""

import numpy as np
import pytest
from fuzz.by_hand import assert_passes, sized_case
from fuzz.case import Case

from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.passes.lower.windows import padded_along
from tensorweld.passes.sizes import scope_sizes
from tensorweld.target import AVX2, can_run, host_target

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def assert_agrees(body, *inputs):
    assert_graph_agrees(Builder().region([TensorType.of(x) for x in inputs], body), inputs, host_target())


def assert_graph_agrees(graph, inputs, target):
    assert_passes(*(Case(graph, inputs, target, guard_start) for guard_start in (False, True)))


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


# With symbolic sizes.


def vector(length):
    return [TensorType(DType.I32, (length,))]


def positives(b, x):
    is_positive = b.add(ops.Compare(ops.Direction.GT), x, b.full(0, x.dtype, x.shape))
    return b.reduce(ops.Fn.ADD, b.convert(is_positive, DType.I64), b.full(0, DType.I64), (0,))


def test_an_empty_result_still_has_the_size_that_the_data_decides():
    def body(b, x):
        return [b.full(1, x.dtype, (0, b.define_size(positives(b, x), x.shape[0])))]

    def with_a_copy(b, x):
        return [b.apply(ops.Fn.NEGATE, *body(b, x))]

    assert_passes(*(sized_case(vector, each, [(40,), (0,), (7,)]) for each in (body, with_a_copy)))


def test_no_plan_is_made_for_a_size_that_a_guard_rules_out():
    def body(b, x):
        size = b.define_size(positives(b, x), None)
        assert size <= x.shape[0]
        return [b.reduce(ops.Fn.ADD, b.full(1, x.dtype, (3, size, 27)), b.full(0, x.dtype), (0, 1, 2))]

    assert_passes(sized_case(vector, body, [(90,), (0,)], high=90))


def test_a_constant_of_a_computed_size_is_made_once_that_is_known():
    def body(b, x):
        size = b.define_size(positives(b, x), x.shape[0])
        return [b.slice_axis(x, 0, 0, size), b.full(1, x.dtype, (28, size))]

    case = sized_case(vector, body, [(90,), (7,)], high=90)
    assert all(isinstance(x.op, ops.WithSize) for x in scope_sizes(case.graph).results)
    assert_passes(case)


def test_padding_does_not_read_an_empty_tensor():
    def types(length):
        shapes = (12, 30, length), (length, 40)
        return [TensorType(DType.I32, shape) for shape in shapes]

    def body(b, x, table):
        flat, fill = b.reshape(b.apply(ops.Fn.NEGATE, x), (x.type.size,)), b.full(1, x.dtype)
        by_key = b.region([fill.type] * 4, lambda b, *xs: [b.add(ops.Compare(ops.Direction.LT), *xs[:2])])
        _, rows = b.node(ops.Sort(0), [table, table], [by_key])
        return [b.slice_axis(padded_along(b, y, fill, 0, 0, 200), 0, 0, 200) for y in (flat, rows)]

    assert_passes(sized_case(types, body, [(5,), (0,), (1,)]))


def test_a_shifted_index_is_divided_within_32_bits():
    def types(length, other):
        return [TensorType(DType.I32, (15, 3, length + 2)), *vector(other)]

    def body(b, x, like):
        y = b.reshape(x, (9, x.shape[2], 5))
        resized = padded_along(b, y, b.full(1, x.dtype), 1, 0, like.shape[0] - y.shape[1])
        return [b.add(ops.Concatenate(1), resized, y)]

    assert_passes(sized_case(types, body, [(17, 200), (0, 1), (3, 2)]))
