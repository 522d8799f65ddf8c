"""Each case that merges is paired with one that must be left alone."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pytest
from passes.checking import checked, nodes_of

import tensorweld as tw
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import DType, Shape, TensorType
from tensorweld.passes.merge import merge_parallel
from tensorweld.passes.pipeline import optimize
from tensorweld.passes.simplify import simplify
from tensorweld.reference.evaluate import evaluate

Step = Callable[[Builder, Sequence[Value], Sequence[Value]], Sequence[Value]]
Wiring = Callable[[int], int]


def floats(b: Builder, shapes: Sequence[Shape]) -> list[Value]:
    return [b.parameter(TensorType(DType.F32, shape)) for shape in shapes]


def repeated(b: Builder, state: Sequence[Value], weights: Sequence[Value], step: Step) -> Sequence[Value]:
    operands = [b.full(0, DType.I32), *state, *weights]
    types = [x.type for x in operands]

    def body(b: Builder, i: Value, *xs: Value) -> list[Value]:
        return [b.apply(Fn.ADD, i, b.full(1, i.dtype)), *step(b, xs[: len(state)], xs[len(state) :])]

    test = b.region(types, lambda b, i, *_: [b.add(ops.Compare(ops.Direction.LT), i, b.full(9, i.dtype))])
    return b.node(ops.While(1 + len(state)), operands, [test, b.region(types, body)])[1:]


def looped(shapes: Sequence[Shape], step: Step) -> Graph:
    """Has a carry and a weight of each shape."""
    b = Builder()
    return simplify(b.finish(repeated(b, floats(b, shapes), floats(b, shapes), step)))


def relax(b: Builder, x: Value, weight: Value, drive: Value) -> Value:
    return b.apply(Fn.DIVIDE, b.apply(Fn.SUBTRACT, b.apply(Fn.MULTIPLY, x, weight), drive), weight)


def wired(source: Wiring) -> Step:
    """Member k is driven by the last state of member `source(k)`."""
    return lambda b, xs, ws: [relax(b, x, ws[k], xs[source(k) % len(xs)]) for k, x in enumerate(xs)]


def count(graph: Graph, fn: Fn) -> int:
    return sum(node.op == ops.Apply(fn) for node in nodes_of(graph, ops.Apply))


def merged_loop(graph: Graph) -> tuple[list[Shape], Graph]:
    """The shapes of the carries other than the counter, and the body."""
    (loop,) = nodes_of(checked(optimize, graph), ops.For)
    return sorted(x.shape for x in loop.results if x.dtype.is_float), loop.regions[0]


def test_sibling_carries_become_one_and_invariants_are_stacked_outside() -> None:
    carries, body = merged_loop(looped([(2,)] * 16, wired(lambda k: k)))
    assert [sorted(shape) for shape in carries] == [[2, 16]]
    assert len(body.parameters) == 4  # With the counter and its limit.
    assert count(body, Fn.DIVIDE) == 1
    assert not nodes_of(body, ops.Concatenate)


@pytest.mark.parametrize("shapes", [[(2,)] * 3, [(4096,)] * 16, [(n,) for n in range(1, 17)]])
def test_few_large_or_unlike_members_are_left_alone(shapes: list[Shape]) -> None:
    graph = looped(shapes, wired(lambda k: k))
    assert merge_parallel(graph) is graph


def test_each_size_class_gets_its_own_stack() -> None:
    carries, body = merged_loop(looped([(2,), (3,), ()] * 12, wired(lambda k: k)))
    assert sorted(map(sorted, carries)) == [[2, 12], [3, 12], [12]]
    assert count(body, Fn.DIVIDE) == 3


@pytest.mark.parametrize(
    ("source", "movement"),
    [(lambda k: k - 1, ops.Concatenate), (lambda k: 15 - k, ops.Reverse), (lambda k: 7 * k, ops.Gather)],
)
def test_reading_other_members_moves_the_stack_once(source: Wiring, movement: type) -> None:
    carries, body = merged_loop(looped([()] * 16, wired(source)))
    assert carries == [(16,)]
    assert len(nodes_of(body, movement)) == 1
    assert len(nodes_of(body, ops.Slice)) <= 2


def test_members_that_depend_on_each_other_are_left_alone() -> None:
    def cascade(b: Builder, xs: Sequence[Value], ws: Sequence[Value]) -> list[Value]:
        states = [xs[-1]]
        for weight in ws:
            states.append(relax(b, states[-1], weight, states[-1]))
        return states[1:]

    graph = looped([(2,)] * 16, cascade)
    assert merge_parallel(graph) is graph


def test_a_member_that_simplified_differently_rejoins() -> None:
    def step(b: Builder, xs: Sequence[Value], ws: Sequence[Value]) -> list[Value]:
        scaled = [b.apply(Fn.MULTIPLY, x, b.full(1 + 2 * k, x.dtype)) for k, x in enumerate(xs)]
        return [b.apply(Fn.DIVIDE, y, b.apply(Fn.ADD, x, w)) for x, y, w in zip(xs, scaled, ws, strict=True)]

    carries, body = merged_loop(looped([()] * 16, step))
    assert (carries, count(body, Fn.DIVIDE)) == ([(16,)], 1)


def test_a_carry_that_the_condition_reads_stays_apart() -> None:
    b = Builder()
    xs = [b.parameter(TensorType(DType.I32)) for _ in range(24)]
    types = [x.type for x in xs]
    test = b.region(types, lambda b, x, *_: [b.add(ops.Compare(ops.Direction.GT), x, b.full(0, x.dtype))])
    body = b.region(types, lambda b, *xs: [b.apply(Fn.DIVIDE, x, b.full(3, x.dtype)) for x in xs])
    graph = simplify(b.finish(b.node(ops.While(24), xs, [test, body])))
    after = checked(merge_parallel, graph, [np.array(100 + 50 * k, np.int32) for k in range(24)])
    assert [x.shape for x in nodes_of(after, ops.While)[0].results] == [(23,), ()]


def chains(width: int, length: int, shape: Shape = (2,)) -> Graph:
    b = Builder()
    xs = floats(b, [shape] * width)
    for _ in range(length):
        xs = [b.apply(Fn.MULTIPLY, x, x) for x in xs]
    return b.finish(xs)


def test_outside_a_loop_the_work_must_repay_the_copies() -> None:
    assert count(checked(merge_parallel, chains(16, 30)), Fn.MULTIPLY) == 30
    short = chains(16, 2)
    assert merge_parallel(short) is short


def test_branches_are_merged_too() -> None:
    b = Builder()
    operands = [b.parameter(TensorType(DType.I32)), *floats(b, [(2,)] * 16)]
    graph = b.finish(b.node(ops.Case(), operands, [chains(16, 30), chains(16, 2)]))
    (case,) = checked(merge_parallel, graph).nodes
    assert [count(branch, Fn.MULTIPLY) for branch in case.regions] == [30, 32]


def test_rows_of_one_tensor_are_neither_copied_in_nor_out() -> None:
    b = Builder()
    (whole,) = floats(b, [(32, 2)])
    rows = [b.slice_axis(whole, 0, k, k + 1) for k in range(32)]
    graph = b.finish([b.add(ops.Concatenate(0), *(b.apply(Fn.SQRT, row) for row in rows))])
    after = checked(merge_parallel, graph)
    assert count(after, Fn.SQRT) == 1
    assert not nodes_of(after, ops.Concatenate) + nodes_of(after, ops.Slice)


@pytest.mark.parametrize(("width", "length", "left"), [(1, 20_000, 20_000), (8, 2500, 2500), (1000, 20, 20)])
def test_deep_and_wide_graphs_need_no_recursion(width: int, length: int, left: int) -> None:
    assert count(merge_parallel(chains(width, length, ())), Fn.MULTIPLY) == left


def test_the_result_is_the_same_each_time() -> None:
    texts = {print_graph(optimize(looped([(2,), (3,)] * 12, wired(lambda k: 7 * k)))) for _ in range(4)}
    assert len(texts) == 1


@pytest.mark.parametrize("source", [lambda k: k - 1, lambda k: 7 * k])
def test_a_merged_loop_compiles_to_the_same_values(source: Wiring) -> None:
    graph = looped([(3,)] * 20, wired(source))
    assert merge_parallel(graph) is not graph
    random = np.random.default_rng(0)
    arrays = [random.uniform(1, 2, x.shape).astype(np.float32) for x in graph.parameters]
    results = tw.compile(tw.parse(print_graph(graph)))(*arrays)
    np.testing.assert_array_equal(results, evaluate(graph, arrays))


@pytest.mark.parametrize(("size", "members"), [(2, [64]), (63, [16] * 4)])
def test_stacks_are_cut_to_stay_in_the_cache(size: int, members: list[int]) -> None:
    def step(b: Builder, xs: Sequence[Value], ws: Sequence[Value]) -> list[Value]:
        sums = [b.reduce(Fn.MAXIMUM, x, b.full(0, x.dtype), (0,)) for x in xs]
        drives = [b.broadcast(total, (size,), ()) for total in sums]
        return [b.apply(Fn.SUBTRACT, w, drive) for w, drive in zip(ws, drives, strict=True)]

    carries, _ = merged_loop(looped([(size,)] * 64, step))
    assert [math.prod(shape) // size for shape in carries] == members
