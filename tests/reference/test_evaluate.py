import tracemalloc
from collections.abc import Callable, Sequence

import numpy as np
import pytest
from reference.values import assert_same_bits

from tensorweld.errors import ArgumentError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Op, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.reference.elementwise import FUNCTIONS
from tensorweld.reference.evaluate import MEANINGS, evaluate

RANDOM = np.random.default_rng(0)


def run(op: Op, *arrays: Array, body: Graph | None = None) -> tuple[Array, ...]:
    b = Builder()
    operands = [b.parameter(TensorType.of(np.asarray(array))) for array in arrays]
    graph = b.finish(b.node(op, operands, [body] if body else []))
    results = evaluate(graph, arrays)
    assert tuple(map(TensorType.of, results)) == graph.result_types
    return results


def scalar_region(dtypes: Sequence[DType], body: Callable[..., Sequence[Value]]) -> Graph:
    return Builder().region([TensorType(dtype) for dtype in dtypes], body)


def combiner(fn: Fn, dtype: DType) -> Graph:
    return scalar_region([dtype] * 2, lambda b, x, y: [b.apply(fn, x, y)])


def sliding(low: int, high: int) -> ops.Sliding:
    return ops.Sliding((1,), (low,), (high,), (1,), (1,))


def test_no_op_or_function_is_missing() -> None:
    classes = list(vars(ops).values())
    concrete = {c for c in classes if isinstance(c, type) and issubclass(c, Op) and c.infer is not Op.infer}
    assert set(MEANINGS) == {c for c in concrete if not issubclass(c, ops.Collective | ops.Seed)}
    assert set(FUNCTIONS) == set(Fn)


def test_results_share_no_memory() -> None:
    b, x = Builder(), np.arange(4.0)
    parameter = b.parameter(TensorType.of(x))
    first, second = evaluate(b.finish([parameter, parameter]), [x])
    assert not np.shares_memory(first, x) and not np.shares_memory(first, second)


def test_wrong_arguments_are_refused() -> None:
    b = Builder()
    with pytest.raises(ArgumentError, match=r"takes \[f32\[2\]\], but was given \[float64\[2\]\]"):
        evaluate(b.finish([b.parameter(TensorType(DType.F32, (2,)))]), [np.zeros(2)])


def test_dead_values_are_freed() -> None:
    b, x = Builder(), np.zeros(100_000)
    value = b.parameter(TensorType.of(x))
    for _ in range(50):
        value = b.apply(Fn.NEGATE, value)
    tracemalloc.start()
    evaluate(b.finish([value]), [x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * x.nbytes


def test_negative_padding_crops_after_interior_padding() -> None:
    assert run(ops.Pad((-1,), (1,), (1,)), np.arange(1, 4), np.array(9))[0].tolist() == [9, 2, 9, 3, 9]
    assert run(ops.Pad((-4,), (3,), (0,)), np.arange(1, 4), np.array(9))[0].tolist() == [9, 9]


def test_windows_of_a_strided_narrow_array() -> None:
    x = np.arange(7).astype(DType.BF16.numpy)[::-1]
    assert run(ops.Windows((3, 2), (0, 0), (2, 1)), x)[0].tolist() == [[6, 5], [4, 3], [2, 1]]


def test_narrow_sums_accumulate_wide() -> None:
    ones, zero = np.ones(4096, np.float16), np.float16(0)
    assert run(ops.Reduce((0,)), ones, zero, body=combiner(Fn.ADD, DType.F16))[0] == 4096
    assert run(ops.Dot((0,), (0,)), ones, ones)[0] == 4096
    assert run(ops.Cumulative(Fn.ADD, 0), ones)[0][-1] == 4096


def test_reductions_keep_the_sign_of_zero() -> None:
    zeros = np.array([[-0.0, -0.0, -0.0], [-0.0, 0.0, -0.0]])
    for fn, initial in (Fn.ADD, -0.0), (Fn.MAXIMUM, -np.inf):
        (got,) = run(ops.Reduce((1,)), zeros, np.array(initial), body=combiner(fn, DType.F64))
        assert_same_bits(got, np.array([-0.0, 0.0]))
    assert_same_bits(run(ops.Cumulative(Fn.MAXIMUM, 1), zeros)[0][1], np.array([-0.0, 0.0, 0.0]))


def test_a_short_reduction_folds_from_the_left() -> None:
    assert run(ops.Reduce((0,)), np.arange(5), np.array(100), body=combiner(Fn.SUBTRACT, DType.I64))[0] == 90


def test_a_long_reduction_keeps_the_order_of_its_elements() -> None:
    last = scalar_region([DType.I64] * 2, lambda b, x, y: [y])
    assert run(ops.Reduce((0,)), np.arange(5001), np.array(-1), body=last)[0] == 5000


def test_a_region_with_tensors_inside_runs_element_by_element() -> None:
    def add(b: Builder, x: Value, y: Value) -> list[Value]:
        pair = b.add(ops.Concatenate(0), b.reshape(x, (1,)), b.reshape(y, (1,)))
        return [b.reduce(Fn.ADD, pair, b.full(0, DType.I64), (0,))]

    x = np.arange(6).reshape(2, 3)
    assert run(ops.Reduce((1,)), x, np.array(0), body=scalar_region([DType.I64] * 2, add))[0].tolist() == [
        3,
        12,
    ]


@pytest.mark.parametrize("is_monoid", [True, False])
@pytest.mark.parametrize("backwards", [True, False])
def test_a_full_width_window_is_a_running_fold(is_monoid: bool, backwards: bool) -> None:
    x = RANDOM.integers(-9, 9, 200_000)
    roundabout = scalar_region(
        [DType.I64] * 2, lambda b, s, y: [b.apply(Fn.SUBTRACT, s, b.apply(Fn.NEGATE, y))]
    )
    op = ops.ReduceWindow(x.shape, sliding(0, x.size - 1) if backwards else sliding(x.size - 1, 0))
    (got,) = run(op, x, np.array(0), body=combiner(Fn.ADD, DType.I64) if is_monoid else roundabout)
    np.testing.assert_array_equal(got, np.cumsum(x[::-1])[::-1] if backwards else np.cumsum(x))


def test_padding_holds_an_initial_value_that_is_no_identity() -> None:
    op = ops.ReduceWindow((3,), sliding(2, 0))
    assert run(op, np.arange(1, 4), np.array(10), body=combiner(Fn.ADD, DType.I64))[0].tolist() == [
        31,
        23,
        16,
    ]


def test_a_few_large_windows() -> None:
    x, op = RANDOM.integers(0, 9, 3001), ops.ReduceWindow((3000,), sliding(0, 0))
    assert run(op, x, np.array(0), body=combiner(Fn.ADD, DType.I64))[0].tolist() == [
        x[:-1].sum(),
        x[1:].sum(),
    ]


def test_scatter_applies_in_order_and_drops_single_elements() -> None:
    op = ops.Scatter(ops.IndexAxes(window=(1,), collapsed=(), indexed=(0,), vector=1))
    indices, updates = np.array([[3], [-1], [0], [2**63 - 1]]), np.arange(1, 9).reshape(4, 2)
    replace = scalar_region([DType.I64] * 2, lambda b, old, new: [new])
    assert run(op, np.zeros(4, np.int64), indices, updates, body=replace)[0].tolist() == [5, 6, 0, 1]
    assert run(op, np.zeros(4, np.int64), indices, updates, body=combiner(Fn.ADD, DType.I64))[0].tolist() == [
        9,
        6,
        0,
        1,
    ]


def test_gather_clamps_and_follows_batch_axes() -> None:
    axes = ops.IndexAxes((1,), (), (1,), vector=0, operand_batch=(0,), indices_batch=(1,))
    indices = np.array([[1, 2**64 - 1]], np.uint64)
    assert run(ops.Gather(axes, (1, 2)), np.arange(8).reshape(2, 4), indices)[0].tolist() == [[1, 2], [6, 7]]


@pytest.mark.parametrize("length", [0, 1, 2, 7, 100, 257])
def test_sort_is_stable(length: int) -> None:
    keys = RANDOM.integers(0, 5, (length, 3))
    greater = scalar_region([DType.I64] * 4, lambda b, x, y, *_: [b.add(ops.Compare(Direction.GT), x, y)])
    _, order = run(ops.Sort(0), keys, np.indices(keys.shape)[0], body=greater)
    np.testing.assert_array_equal(order, np.argsort(-keys, axis=0, kind="stable"))


def test_top_k_and_ranking_break_ties_by_index() -> None:
    assert run(ops.TopK(4), np.array([-0.0, 1, np.nan, 0.0, 1]))[1].tolist() == [2, 1, 4, 3]
    assert run(ops.TopK(2), np.array([-128, 5, 5], np.int8))[1].tolist() == [1, 2]
    assert run(ops.LowestK(0, 3), np.array([7, 2, 9, 2], np.int32))[0].tolist() == [2, 2, 7]
    assert run(ops.LowestK(0, 3, ((7, 9),)), np.array([9, 7, 2], np.int32))[0].tolist() == [2, 9, 7]
    assert run(ops.Merge(2), np.array([3, 9, 1, 4], np.int32))[0].tolist() == [[1, 3], [4, 9]]


def test_matmul_ignores_the_columns_past_its_last() -> None:
    lhs, rhs = RANDOM.integers(-9, 9, (2, 3, 4, 5)), RANDOM.integers(-9, 9, (2, 4, 5, 8))
    panels = rhs.reshape(2, 4, 5, 2, 4).transpose(0, 3, 1, 2, 4)
    (got,) = run(ops.Matmul(batch_rank=1, columns=7, height=2), lhs, panels)
    np.testing.assert_array_equal(got, np.einsum("bmij,bijn->bmn", lhs, rhs[..., :7]))


@pytest.mark.parametrize(("feature_groups", "batch_groups"), [(1, 1), (2, 1), (1, 2)])
def test_convolution_agrees_with_xla(feature_groups: int, batch_groups: int) -> None:
    lax = pytest.importorskip("jax.lax")
    x = RANDOM.integers(-9, 9, (4, 7, 6, 4)).astype(np.float32)
    kernel = RANDOM.integers(-9, 9, (3, 2, 4 // feature_groups, 6)).astype(np.float32)
    op = ops.Convolution(ops.Sliding((2, 1), (1, -1), (0, 2), (1, 2), (2, 1)), feature_groups, batch_groups)
    want = lax.conv_general_dilated(
        x,
        kernel,
        (2, 1),
        [(1, 0), (-1, 2)],
        (1, 2),
        (2, 1),
        ("NHWC", "HWIO", "NHWC"),
        feature_groups,
        batch_groups,
    )
    np.testing.assert_array_equal(run(op, x, kernel)[0], want)
