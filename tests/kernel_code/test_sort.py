"""Sorts and top-k against NumPy's stable sort, bit for bit, on each target that this machine can run."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pytest
from compiling import compile_graph
from fuzz.by_hand import sized_case
from fuzz.case import Case
from fuzz.guarded import Guarded

from tensorweld.backends.cpu import lowering
from tensorweld.backends.cpu.compiler import build_module
from tensorweld.backends.cpu.lowering import lower
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.sizes import MOST, smaller
from tensorweld.ir.types import Array, DType, Shape, TensorType
from tensorweld.passes.pipeline import optimize, tidy
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.target import AVX2, AVX512, NEON, SSE4, Target, can_run, host_target

Comparator = Callable[..., Value]

TARGETS = [target for target in (AVX512, AVX2, SSE4, NEON) if can_run(target)]
REAL_TYPES = [dtype for dtype in DType if not dtype.is_complex]
on_each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)


def samples(dtype: DType, shape: Shape, seed: int = 0) -> list[Array]:
    """Any bits at all; then many ties among the extremes, both zeros, and NaNs of either sign."""
    rng, unsigned = np.random.default_rng(seed), f"u{dtype.itemsize}"
    ones, sign = (1 << dtype.bits) - 1, 1 << dtype.bits - 1
    special = [0, 1, sign, sign - 1, ones, ones - 1, max(sign - 2, 0)]
    if dtype.is_float and dtype.bits > 8:
        infinity = int(np.array(np.inf, dtype.numpy).view(unsigned))
        special += [infinity, infinity + 1, sign + infinity, sign + infinity + 1, sign + 1]
    anything = rng.integers(0, ones, shape, unsigned, endpoint=True)
    tied = np.where(rng.random(shape) < 0.8, rng.choice(np.array(special, unsigned), shape), anything)
    return [anything.view(dtype.numpy), tied.view(dtype.numpy)]


def widened(x: Array) -> Array:
    """The same numbers in a type that NumPy sorts itself."""
    dtype = DType.of(x.dtype)
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64) if dtype.is_float else x.astype(np.int8) if dtype.bits < 8 else x


def ranks(x: Array) -> Array:
    """Integers in NumPy's order, except in types whose only NaN has its sign bit set, and so is least."""
    numbers = widened(x)
    if DType.of(x.dtype).spelling.endswith("FNUZ"):
        numbers = np.where(np.isnan(numbers), -np.inf, numbers)
    return np.unique(numbers, return_inverse=True)[1].reshape(x.shape)


def total_ranks(x: Array) -> Array:
    if not DType.of(x.dtype).is_float:
        return ranks(x)
    bits = x.view(f"i{x.itemsize}")
    return ranks(np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits))


def compare_as_jax(b: Builder, direction: Direction, x: Value, y: Value) -> Value:
    def canonical(z: Value) -> Value:
        zero, nan = b.full(0, z.dtype), b.full(np.nan, z.dtype)
        unsigned_zero = b.add(ops.Select(), b.add(ops.Compare(Direction.EQ), z, zero), zero, z)
        return b.add(ops.Select(), b.add(ops.Compare(Direction.NE), z, z), nan, unsigned_zero)

    if x.dtype.is_float:
        return b.add(ops.Compare(direction, total=True), canonical(x), canonical(y))
    return b.add(ops.Compare(direction), x, y)


def ascending(b: Builder, x: Value, y: Value, *carried: Value) -> Value:
    return compare_as_jax(b, Direction.LT, x, y)


def descending(b: Builder, x: Value, y: Value, *carried: Value) -> Value:
    return compare_as_jax(b, Direction.GT, x, y)


def lexicographic(b: Builder, x: Value, y: Value, *rest: Value) -> Value:
    if not rest:
        return ascending(b, x, y)
    later = b.apply(Fn.AND, compare_as_jax(b, Direction.EQ, x, y), lexicographic(b, *rest))
    return b.apply(Fn.OR, ascending(b, x, y), later)


def sort_graph(arrays: Sequence[Array], before: Comparator, axis: int) -> Graph:
    b = Builder()
    operands = [b.parameter(TensorType.of(x)) for x in arrays]
    pairs = [TensorType(x.dtype) for x in operands for _ in range(2)]
    comparator = b.region(pairs, lambda inner, *elements: [before(inner, *elements)])
    return b.finish(b.node(ops.Sort(axis % arrays[0].ndim), operands, [comparator]))


def compiled(graph: Graph, target: Target | None) -> Callable[..., Sequence[Array]]:
    return compile_graph(graph, Options(threads=2), target).call


def lowered_ops(graph: Graph) -> set[type]:
    return {type(node.op) for node in tidy(lower(optimize(graph), host_target())).nodes}


def assert_taken(results: Sequence[Array], operands: Sequence[Array], order: Array, axis: int = -1) -> None:
    for found, x in zip(results, operands, strict=True):
        assert found.dtype == x.dtype
        bits = f"u{x.itemsize}"
        np.testing.assert_array_equal(found.view(bits), np.take_along_axis(x.view(bits), order, axis))


def check_sort(
    dtype: DType,
    shape: Shape,
    target: Target | None = None,
    *,
    axis: int = -1,
    carry: bool = False,
    before: Comparator = ascending,
) -> None:
    cases = samples(dtype, shape)
    carried = [np.arange(cases[0].size, dtype=np.int32).reshape(shape)] * carry
    run = compiled(sort_graph([cases[0], *carried], before, axis), target)
    for x in cases:
        order = np.argsort(ranks(x) if before is ascending else -ranks(x), axis, kind="stable")
        assert_taken(run(x, *carried), [x, *carried], order, axis)


def check_top_k(dtype: DType, shape: Shape, k: int, target: Target | None, indices: bool = True) -> None:
    b = Builder()
    results = b.node(ops.TopK(k), [b.parameter(TensorType(dtype, shape))])
    run = compiled(b.finish(results[: 1 + indices]), target)
    anything, tied = samples(dtype, shape)
    rising = np.take_along_axis(anything, np.argsort(total_ranks(anything)), -1)
    least = np.full(shape, rising.flat[0])
    for x in anything, tied, rising, np.roll(rising, -shape[-1] // 8, -1), least:
        order = np.argsort(-total_ranks(x), kind="stable")[..., :k]
        values, *positions = run(x)
        assert_taken([values], [x], order)
        assert all(np.array_equal(found, order) for found in positions)


@on_each_target
@pytest.mark.parametrize("length", [1, 2, 5, 32, 33, 256, 257, 1025, 8192, 8193, 41_000])
def test_rows_of_any_length(length: int, target: Target) -> None:
    check_sort(DType.F32, (2, length), target)


@on_each_target
@pytest.mark.parametrize(("shape", "axis"), [((37, 3), 1), ((9, 5, 7), 0), ((2, 33, 19), 1), ((600, 32), 0)])
def test_rows_side_by_side(shape: Shape, axis: int, target: Target) -> None:
    check_sort(DType.F32, shape, target, axis=axis)


@on_each_target
@pytest.mark.parametrize(("shape", "axis"), [((21, 7), 1), ((40, 8), 0), ((1100, 3), 0), ((5000,), 0)])
def test_equal_keys_keep_their_order(shape: Shape, axis: int, target: Target) -> None:
    check_sort(DType.F32, shape, target, axis=axis, carry=True)


@on_each_target
@pytest.mark.parametrize("carry", [False, True])
def test_wide_keys(carry: bool, target: Target) -> None:
    check_sort(DType.F64, (2, 3000), target, carry=carry)


@pytest.mark.parametrize("dtype", REAL_TYPES, ids=str)
@pytest.mark.parametrize("carry", [False, True])
def test_every_type(dtype: DType, carry: bool) -> None:
    check_sort(dtype, (16, 12), carry=carry)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F32, DType.U8, DType.I64], ids=str)
@pytest.mark.parametrize("carry", [False, True])
def test_descending(dtype: DType, carry: bool) -> None:
    check_sort(dtype, (300,), carry=carry, before=descending)


@pytest.mark.parametrize("length", [1 << 15, (1 << 15) + 1])
def test_narrow_keys_that_just_fit_beside_a_position(length: int) -> None:
    check_sort(DType.I16, (length,), carry=True)


@pytest.mark.parametrize("total", [False, True])
@pytest.mark.parametrize("operands", [1, 2])
def test_only_the_total_order_tells_zeros_apart(total: bool, operands: int) -> None:
    x = samples(DType.F32, (200,))[1]
    x = x if total else x[~np.isnan(x)]
    graph = sort_graph([x] * operands, lambda b, p, q, *_: b.add(ops.Compare(Direction.LT, total), p, q), 0)
    order = np.argsort(total_ranks(x) if total else x, kind="stable")
    assert_taken(compiled(graph, None)(*[x] * operands), [x] * operands, order)


@pytest.mark.parametrize(
    "dtypes", [(DType.BOOL, DType.I8), (DType.F32, DType.F32), (DType.U8, DType.F64, DType.I16)], ids=str
)
def test_several_keys(dtypes: Sequence[DType]) -> None:
    keys = [samples(dtype, (2, 700), seed)[1] for seed, dtype in enumerate(dtypes)]
    graph = sort_graph(keys, lexicographic, -1)
    assert ops.Sort not in lowered_ops(graph)
    assert_taken(compiled(graph, None)(*keys), keys, np.lexsort([ranks(x) for x in reversed(keys)]))


@pytest.mark.parametrize(("shape", "axis"), [((3, 77), 1), ((64, 2), 0)])
def test_any_other_comparator(shape: Shape, axis: int) -> None:
    def before(b: Builder, x: Value, y: Value, *carried: Value) -> Value:
        return b.add(ops.Compare(Direction.LT), b.apply(Fn.SUBTRACT, x, y), b.full(0, x.dtype))

    operands = [samples(DType.I8, shape)[1].astype(np.int32), samples(DType.F16, shape)[0]]
    graph = sort_graph(operands, before, axis)
    assert ops.Sort in lowered_ops(graph)
    assert_taken(compiled(graph, None)(*operands), operands, np.argsort(operands[0], axis, "stable"), axis)


def test_floats_alone_are_sorted_without_their_positions() -> None:
    assert not {ops.Sort, ops.Gather} & lowered_ops(sort_graph([np.zeros(99, np.float32)], ascending, 0))


@on_each_target
@pytest.mark.parametrize(
    ("shape", "k"), [((35, 64), 8), ((16, 20), 9), ((2, 383), 1), ((2, 384), 42), ((9001,), 700)]
)
def test_top_k(shape: Shape, k: int, target: Target) -> None:
    check_top_k(DType.F32, shape, k, target)


@pytest.mark.parametrize("dtype", [DType.U8, DType.BF16, DType.I32, DType.F64, DType.U64], ids=str)
@pytest.mark.parametrize("indices", [False, True])
def test_top_k_of_other_types(dtype: DType, indices: bool) -> None:
    check_top_k(dtype, (2, 1001), 5, None, indices)


@pytest.mark.parametrize(("length", "k"), [(1, 1), (7, 0), (7, 7), (19, 5), (20, 5)])
def test_top_k_of_few_wide_keys(length: int, k: int) -> None:
    check_top_k(DType.F64, (3, length), k, None)


@pytest.mark.parametrize("dtype", [x for x in DType if x.is_float and x.bits <= 8], ids=str)
def test_top_k_orders_every_narrow_float_with_its_payload(dtype):
    x = np.random.default_rng(0).permutation(1 << dtype.bits).astype(np.uint8).view(dtype.numpy)
    b = Builder()
    graph = b.finish(b.node(ops.TopK(x.size), [b.parameter(TensorType(dtype, x.shape))]))
    assert compile_graph(graph, Options(1)).call(x)[1].tolist() == evaluate(graph, [x])[1].tolist()


def test_a_cache_smaller_than_the_registers() -> None:
    check_sort(DType.F32, (3, 1500), replace(host_target(), l1_bytes=64))


def test_a_long_row_is_sorted_in_parts() -> None:
    assert ops.Merge in lowered_ops(sort_graph([np.zeros(800_001, np.float32)], ascending, 0))
    check_sort(DType.F32, (800_001,))


class TestSmallParts:
    """With small parts, short rows take the way of long ones."""

    @pytest.fixture(autouse=True)
    def _small_parts(self, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setattr(lowering, "_PART_BYTES", 1000)

    @on_each_target
    def test_ties_across_parts(self, target: Target) -> None:
        check_sort(DType.F32, (2, 3001), target, before=descending)

    def test_positions_across_parts(self) -> None:
        check_sort(DType.I32, (20_011,), carry=True)

    @pytest.mark.parametrize("dtype", [DType.F32, DType.F64, DType.I32])
    def test_rows_in_order_and_with_few_values(self, dtype: DType) -> None:
        ramp = np.arange(5003)
        rows = np.stack([ramp, -ramp, ramp % 3 - 1, ramp * 0, abs(ramp - 2000)]).astype(dtype.numpy)
        rows[2:4, ::7] *= -1
        (got,) = compile_graph(sort_graph([rows], ascending, 1), Options(threads=2)).call(rows)
        assert got.tobytes() == np.sort(rows, kind="stable").tobytes()

    def test_wide_keys(self) -> None:
        check_sort(DType.I64, (1999,))

    @pytest.mark.parametrize("k", [3, 500])
    def test_top_k(self, k: int) -> None:
        check_top_k(DType.F32, (2, 2003), k, None)

    def test_a_symbolic_length_takes_either_way(self) -> None:
        check_sort_once(DType.F32, [(2, n) for n in (3001, 0, 1, 249, 250, 20_011)], before=descending)

    def test_top_k_of_a_symbolic_length(self) -> None:
        check_top_k_once(DType.F32, [(2, n, 5) for n in (2003, 0, 3, 124, 125, 9001)])


# One compilation for every size.

LENGTHS = 1025, 0, 1, 2, 15, 16, 17, 32, 255, 256, 257, 513, 4096, 8193, 41_000


def compiled_once(case: Case) -> Callable[..., Sequence[Array]]:
    code = Guarded(build_module(case.graph, case.target, Options(threads=3)))
    return lambda sizes, *inputs: code.run(replace(case, calls=(sizes,), inputs=inputs))


def check_sort_once(
    dtype: DType,
    shapes: Sequence[Shape],
    target: Target | None = None,
    *,
    before: Comparator = ascending,
    carry: bool = False,
    high: int = MOST,
) -> None:
    def body(b: Builder, x: Value) -> Sequence[Value]:
        operands = [x, *[b.add(ops.Iota(TensorType(DType.I32, x.shape), 1))] * carry]
        pairs = [TensorType(y.dtype) for y in operands for _ in range(2)]
        return b.node(ops.Sort(1), operands, [b.region(pairs, lambda *given: [before(*given)])])

    run = compiled_once(sized_case(lambda *shape: [TensorType(dtype, shape)], body, shapes, target, high))
    for shape in shapes:
        for x in samples(dtype, shape):
            order = np.argsort(-ranks(x) if before is descending else ranks(x), kind="stable")
            values, *positions = run(shape, x)
            assert_taken([values], [x], order)
            assert all(np.array_equal(found, order) for found in positions)


def check_top_k_once(dtype: DType, calls: Sequence[tuple[int, int, int]], k: int | None = None) -> None:
    """Each call has the rows, their length, and how many are wanted, unless that is fixed as `k`."""

    def types(rows: int, length: int, wanted: int) -> list[TensorType]:
        return [TensorType(dtype, (rows, length)), TensorType(DType.I32, (wanted,))]

    def body(b: Builder, x: Value, wanted: Value) -> Sequence[Value]:
        return b.node(ops.TopK(smaller(k or wanted.shape[0], x.shape[1])), [x])

    run = compiled_once(sized_case(types, body, calls))
    for call in calls:
        for x in samples(dtype, call[:2]):
            order = np.argsort(-total_ranks(x), kind="stable")[..., : call[2]]
            values, positions = run(call, x, np.zeros(call[2], np.int32))
            assert_taken([values], [x], order)
            np.testing.assert_array_equal(positions, order)


@on_each_target
def test_one_compilation_sorts_every_length(target: Target) -> None:
    check_sort_once(DType.F32, [(8, n) for n in (5000, *LENGTHS)], replace(target, l1_bytes=4096))


@pytest.mark.parametrize(("usual", "high"), [((20, 9), 20), ((2000, 9), MOST)])
def test_one_compilation_sorts_any_number_of_short_rows(usual: Shape, high: int) -> None:
    shapes = [usual, (0, 5), (1, 1), (3, 0), (17, 20), (16, 2), (5, min(high, 300))]
    check_sort_once(DType.F32, shapes, high=high)


def test_positions_of_wide_keys_of_every_length() -> None:
    check_sort_once(DType.I64, [(8, n) for n in (5000, *LENGTHS[:-2])], carry=True)


def test_a_merge_sort_of_every_length() -> None:
    def before(b: Builder, x: Value, y: Value) -> Value:
        return b.apply(Fn.NOT, b.add(ops.Compare(Direction.GE), x, y))

    check_sort_once(DType.I32, [(2, n) for n in LENGTHS[:-2]], before=before)


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
def test_top_k_of_every_length_and_count(dtype: DType) -> None:
    check_top_k_once(
        dtype, [(8, 5000, 10), *((2, n, k) for n in (*LENGTHS, 127, 128, 129) for k in (0, 1, 42, 300))]
    )


def test_a_few_winners_of_short_rows() -> None:
    check_top_k_once(DType.F32, [(rows, n, 3) for rows in (4000, 1, 0) for n in (20, 0, 2, 3, 100)], k=3)
