"""Random families of parallel computations. Integers wrap, so sums agree exactly in any order."""

import random
from collections.abc import Callable, Sequence

import numpy as np
import pytest
from compiling import compile_graph
from passes.checking import checked
from passes.test_merge import repeated

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.passes.merge import choosing, merge_parallel
from tensorweld.passes.merge.stacks import Side
from tensorweld.passes.pipeline import optimize
from tensorweld.passes.simplify import simplify
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options

MEMBER = TensorType(DType.I32, (2, 3))

# Takes two members and a scalar that all members share, and gives a member.
Move = Callable[[Builder, Value, Value, Value], Value]


def select(b: Builder, x: Value, y: Value, shared: Value) -> Value:
    return b.add(ops.Select(), b.add(ops.Compare(ops.Direction.LT), x, y), b.apply(Fn.NOT, x), y)


def two_dots(b: Builder, x: Value, y: Value, shared: Value) -> Value:
    return b.add(ops.Dot((1,), (0,)), b.add(ops.Dot((1,), (1,)), x, y), x)


def batched_dot(b: Builder, x: Value, y: Value, shared: Value) -> Value:
    return b.broadcast(b.add(ops.Dot((0,), (0,), (1,), (1,)), x, y), x.shape, (1,))


def row_sums(b: Builder, x: Value, y: Value, shared: Value) -> Value:
    return b.apply(Fn.ADD, y, b.broadcast(b.reduce(Fn.ADD, x, shared, (1,)), x.shape, (0,)))


def two_results(b: Builder, x: Value, y: Value, shared: Value) -> Value:
    def combine(b: Builder, p: Value, q: Value, r: Value, s: Value) -> list[Value]:
        return [b.apply(Fn.MAXIMUM, p, r), b.apply(Fn.ADD, q, s)]

    both = b.node(ops.Reduce((0, 1)), [x, y, shared, shared], [b.region([shared.type] * 4, combine)])
    return b.apply(Fn.XOR, x, b.broadcast(b.apply(Fn.SUBTRACT, *both), x.shape, ()))


def shuffle(b: Builder, x: Value, y: Value, shared: Value) -> Value:
    return b.reshape(b.add(ops.Reverse((0,)), b.transpose(x, (1, 0))), x.shape)


def splice(b: Builder, x: Value, y: Value, shared: Value) -> Value:
    return b.slice_axis(b.add(ops.Concatenate(1), x, y), 1, 1, 6, 2)


def shift(b: Builder, x: Value, y: Value, shared: Value) -> Value:
    return b.add(ops.Pad((0, 1), (0, -1), (0, 0)), x, shared)


def patch(b: Builder, x: Value, y: Value, shared: Value) -> Value:
    at = b.apply(Fn.AND, shared, b.full(1, shared.dtype))
    return b.add(ops.DynamicUpdateSlice(), x, b.add(ops.DynamicSlice((1, 2)), y, shared, at), at, shared)


def applying(fn: Fn) -> Move:
    return lambda b, x, y, shared: b.apply(fn, x, y)


MOVES: list[Move] = [select, two_dots, batched_dot, row_sums, two_results, shuffle, splice, shift, patch]
MOVES += map(applying, [Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY, Fn.XOR])


def partners(b: Builder, dice: random.Random, xs: Sequence[Value]) -> list[Value]:
    count, offset = len(xs), dice.randrange(len(xs))
    match dice.randrange(8):
        case 0:
            return [*xs[offset:], *xs[:offset]]
        case 1:
            return dice.choices(xs, k=count)
        case 2:
            return [xs[offset]] * count
        case 3:
            return [b.full(k + 2, MEMBER.dtype, MEMBER.shape) for k in range(count)]
        case 4:
            whole = b.apply(Fn.NOT, b.reshape(b.add(ops.Concatenate(offset % 2), *xs), (2 * count, 3)))
            return [b.slice_axis(whole, 0, 2 * k, 2 * k + 2) for k in reversed(range(count))]
    return list(xs)


def evolve(b: Builder, dice: random.Random, xs: Sequence[Value], others: Sequence[Value]) -> Sequence[Value]:
    """Now and then a member does something else, or reads a sibling's new value."""
    shared = b.reduce(Fn.XOR, dice.choice(xs), b.full(0, MEMBER.dtype), (0, 1))
    history = [xs, others]
    for _ in range(dice.randint(2, 5)):
        move = dice.choice(MOVES)
        following: list[Value] = []
        for x, y in zip(xs, partners(b, dice, dice.choice(history)), strict=True):
            partner = dice.choice(following) if following and dice.random() < 0.04 else y
            result = (dice.choice(MOVES) if dice.random() < 0.04 else move)(b, x, partner, shared)
            following.append(b.apply(Fn.ADD, result, y))
        history.append(xs := following)
    return partners(b, dice, xs) if dice.random() < 0.2 else xs


def family(seed: int) -> tuple[Graph, list[Array]]:
    """Straight-line code, a loop, or a loop within a loop."""
    dice, b = random.Random(seed), Builder()
    count = dice.randint(6, 12)
    xs, ws = ([b.parameter(MEMBER) for _ in range(count)] for _ in range(2))

    def nest(b: Builder, xs: Sequence[Value], ws: Sequence[Value], depth: int) -> Sequence[Value]:
        if not depth:
            return evolve(b, dice, xs, ws)
        return repeated(b, xs, ws, lambda b, xs, ws: nest(b, xs, ws, depth - 1))

    graph = simplify(b.finish(nest(b, xs, ws, (0, 1, 1, 0, 1, 0, 1, 2)[seed % 8])))
    numbers = np.random.default_rng(seed)
    return graph, [numbers.integers(-99, 99, MEMBER.shape, np.int32) for _ in graph.parameters]


@pytest.fixture(params=list(Side))
def always_merging(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Merging must be right on either side, whether or not it pays."""
    monkeypatch.setattr(choosing.Account, "best_side", lambda account: request.param)


@pytest.mark.usefixtures("always_merging")
@pytest.mark.parametrize("seed", range(24))
def test_merging_everything_keeps_the_values(seed: int) -> None:
    graph, arrays = family(seed)
    assert checked(merge_parallel, graph, arrays) is not graph


@pytest.mark.parametrize("seed", range(24, 39))
def test_merging_what_pays_keeps_the_values(seed: int) -> None:
    graph, arrays = family(seed)
    checked(optimize, graph, arrays)


@pytest.mark.usefixtures("always_merging")
@pytest.mark.parametrize("seed", range(40, 44))
def test_merged_families_compile(seed: int) -> None:
    graph, arrays = family(seed)
    np.testing.assert_array_equal(
        compile_graph(graph, Options(threads=1)).call(*arrays), evaluate(graph, arrays)
    )
