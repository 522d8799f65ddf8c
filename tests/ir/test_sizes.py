"""Symbolic sizes: their arithmetic, what is proved about them, their guards, and closing a graph."""

import itertools
import operator
import pickle
import random

import numpy as np
import pytest

from tensorweld.ir import ops, sizes
from tensorweld.ir.builder import Builder
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import Role, Size, Symbol, UndecidedError, larger, same, smaller, substitute
from tensorweld.ir.types import DType, TensorType
from tensorweld.passes.sizes import close, resized, scope_sizes
from tensorweld.reference.evaluate import OtherSizesError, evaluate


def closed_symbols():
    n, m = Symbol(0, "n", Role.ARGUMENT, 0, 9, 4), Symbol(1, "m", Role.ARGUMENT, 1, 6, 3)
    return n, m, Symbol(2, "k", Role.DATA, 0, n.size, 2)


def random_formula(draw, depth):
    """A function that works on ints and on sizes alike."""
    if not depth or draw.random() < 0.15:
        at, number = draw.randrange(5), draw.randint(-5, 9)
        return lambda *xs: xs[at] if at < 3 else number
    left, right, by = random_formula(draw, depth - 1), random_formula(draw, depth - 1), draw.randint(2, 6)
    kind = draw.choice([operator.add, operator.sub, operator.mul, larger, smaller, "//", "%", "//m"])
    if kind == "//m":
        return lambda *xs: left(*xs) // xs[1]
    if isinstance(kind, str):
        return lambda *xs: left(*xs) // by if kind == "//" else left(*xs) % by
    return lambda *xs: kind(left(*xs), right(*xs))


@pytest.mark.parametrize("seed", range(8))
def test_formulas_and_their_bounds_agree_with_ints(seed):
    draw, symbols = random.Random(seed), closed_symbols()
    points = [x for x in itertools.product(range(10), range(1, 7), range(10)) if x[2] <= x[0]]
    for _ in range(40):
        formula = random_formula(draw, 3)
        size = formula(*(x.size for x in symbols))
        low, high, reserved = sizes.least(size), sizes.most(size), sizes.before_call(size)
        assert symbols[2] not in sizes.symbols_in(reserved)
        for point in draw.sample(points, 40):
            values = dict(zip(symbols, point, strict=True))
            computed = sizes.compute(size, int, values.__getitem__, operator.floordiv, max)
            assert substitute(size, values) == computed == formula(*point)
            assert low <= computed <= min(high, substitute(reserved, values))


def test_equal_sizes_are_written_alike():
    n, m, _ = (x.size for x in closed_symbols())
    assert n * m * 12 // (4 * m) == 3 * n
    assert (n + m) * m // (n + m) == m
    assert n + -n % 4 == (n + 3) // 4 * 4
    assert (n // 2 + 1) // 2 == (n + 2) // 4
    assert larger(n, m) == larger(m, n)
    assert (n + 1) - n == 1


def test_what_ranges_prove():
    n, m, k = (x.size for x in closed_symbols())
    assert k <= n and n * m >= n and n // 4 * 4 <= n and smaller(n, 3) <= 3 and smaller(n, 3) >= 0
    assert not sizes.surely_le(n, m) and n != m
    for question in lambda: n < m, lambda: range(n), lambda: n / 2:
        with pytest.raises(UndecidedError):
            question()


def test_an_open_size_answers_for_the_call_and_records_why():
    with Guards() as guards:
        n = guards.symbol("n", 40)
        assert n > 8 and n != 100 and n >= 0 and len(range(n // 16)) == 2
    assert list(map(str, guards.recorded)) == ["n - 9 >= 0", "n - 100 != 0", "(n // 16) - 2 == 0"]
    assert guards.recorded[0].asker.endswith("test_an_open_size_answers_for_the_call_and_records_why")


def appended_and_masked():
    with Guards() as guards:
        total, past, new = (guards.symbol(*pair) for pair in (("total", 7), ("past", 4), ("new", 3)))
        b = Builder()
        mask, old, added = (b.parameter(TensorType(DType.F32, (size,))) for size in (total, past, new))
        assert new > 0
        graph = b.finish([b.apply(ops.Fn.MULTIPLY, b.add(ops.Concatenate(0), old, added), mask)])
    return graph, guards


def test_closing_solves_equations_and_narrows_ranges():
    closed = close(*appended_and_masked())
    _, past, new = closed.symbols
    assert same(closed.graph.parameters[0].shape, (past.size + new.size,))
    assert (past.least, new.least) == (0, 1)
    assert [guard.relation.value for guard in closed.guards] == ["=="]
    arrays = [np.arange(size, dtype=np.float32) for size in (2, 0, 2)]
    assert evaluate(resized(closed.graph, {past: 0, new: 2}), arrays)[0].tolist() == [0, 1]


def test_a_fixed_symbol_becomes_an_int():
    closed = close(*appended_and_masked(), fixed=[2])
    assert closed.graph.parameters[2].shape == (3,)
    assert isinstance(closed.graph.parameters[0].shape[0], Size)


def test_a_size_that_must_be_a_multiple_can_be_reshaped():
    with Guards() as guards:
        n, b = guards.symbol("n", 12), Builder()
        graph = b.finish([b.reshape(b.parameter(TensorType(DType.F32, (n,))), (n // 4, 4))])
    closed = close(graph, guards)
    (result,) = evaluate(closed.graph, [np.zeros(20, np.float32)], {closed.symbols[0]: 20})
    assert result.shape == (5, 4)


def test_a_remainder_that_closing_assumes_is_guarded():
    with Guards() as guards:
        n, b = guards.symbol("n", 20), Builder()
        assert n // 5 == n // 10 * 2
        graph = b.finish([b.parameter(TensorType(DType.F32, (n,)))])
    closed = close(graph, guards)
    for values in ({closed.symbols[0]: size} for size in range(40)):
        if all(x.relation.holds(substitute(x.size, values)) for x in closed.guards):
            assert substitute(closed.graph.parameters[0].shape[0], values) == values[closed.symbols[0]]


def test_digests_and_pickles_do_not_depend_on_which_import_made_the_symbols():
    first, second = (close(*appended_and_masked()).graph for _ in range(2))
    assert graph_digest(first) == graph_digest(second) == graph_digest(pickle.loads(pickle.dumps(first)))
    assert graph_digest(first) != graph_digest(close(*appended_and_masked(), fixed=[2]).graph)


@pytest.mark.parametrize("scope", [lambda graph: graph, scope_sizes])
def test_the_data_may_decide_a_size_and_the_graph_tests_its_guards(scope):
    with Guards(observe=lambda b, count: 3) as guards:
        b = Builder()
        x, count = b.parameter(TensorType(DType.F32, (8,))), b.parameter(TensorType(DType.I32))
        size = b.define_size(count, 8)
        assert size != 5
        graph = b.finish([b.slice_axis(x, 0, 0, size), b.full(size * 2, DType.F32)])
    graph, x = scope(close(graph, guards).graph), np.arange(8, dtype=np.float32)
    assert [y.tolist() for y in evaluate(graph, [x, np.int32(2)])] == [[0, 1], 4]
    with pytest.raises(OtherSizesError):
        evaluate(graph, [x, np.int32(5)])
