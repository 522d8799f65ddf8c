"""Loops whose steps are independent get lanes and threads, and those that only look so do not."""

import numpy as np
import pytest
from fuzz import loops

import tensorweld as tw
from tensorweld.backends.cpu.compiler import generate
from tensorweld.codegen.statements import print_loops
from tensorweld.ir import ops
from tensorweld.runtime.options import Options
from tensorweld.target import host_target

RANDOM = np.random.default_rng(0)


def each(start, stop, step):
    tw.fori_loop(start, stop, lambda i, _: step(i), None)


def generated(function, *arguments, exact=False):
    graph = tw.jit(function).lower(*arguments)._source.graph()
    return generate(graph, host_target(), Options(threads=2, exact=exact))


def kinds(made):
    return {type(node.op) for node in made.plan.graph.all_nodes()}


def is_shared(made):
    return "on threads if" in print_loops(made.code.body)


def product(a, b):
    c = np.zeros((len(a), b.shape[1]))

    def add(i, k, j):
        c[i, j] += a[i, k] * b[k, j]

    each(0, len(a), lambda i: each(0, len(b), lambda k: each(0, b.shape[1], lambda j: add(i, k, j))))
    return c


def test_three_loops_become_a_matrix_product():
    a, b = RANDOM.random((40, 50)), RANDOM.random((50, 60))
    found = kinds(generated(product, a, b))
    assert ops.Matmul in found
    assert ops.For not in found
    np.testing.assert_allclose(tw.jit(product)(a, b), a @ b, 1e-13)


def test_exact_sums_keep_their_order():
    a, b = RANDOM.normal(size=(20, 70)), RANDOM.normal(size=(70, 30))
    in_order = np.add.accumulate(a[:, :, None] * b, axis=1)[:, -1]
    np.testing.assert_array_equal(tw.jit(product, exact=True)(a, b), in_order)


@pytest.mark.parametrize(("read", "is_raised"), [(0, True), (100, True), (99, False), (1, False)])
def test_a_loop_stays_if_a_step_reads_what_another_writes(read, is_raised):
    def shift(x):
        y = x.copy()
        each(0, 100, lambda i: y.__setitem__(i, 2 * y[i + read]))
        return y

    assert (ops.For not in kinds(generated(shift, np.ones(200)))) == is_raised


def test_a_long_branch_that_may_be_rare_stays_a_branch():
    def total(term):
        def step(x, i, s):
            return tw.cond(x[i] > 3, lambda: s + term(x[i]), lambda: s)

        return lambda x: tw.fori_loop(0, len(x), lambda i, s: step(x, i, s), np.float64(0))

    assert ops.For not in kinds(generated(total(np.square), np.ones(500)))
    assert ops.Case in kinds(generated(total(lambda x: np.sin(x) ** x), np.ones(500)))


def pair_energy(x):
    def pair(i, j, total):
        distance = x[i] - x[j]
        return tw.cond(i != j, lambda: total + np.exp(-distance * distance), lambda: total)

    def row(i, total):
        return tw.fori_loop(0, len(x), lambda j, total: pair(i, j, total), total)

    return tw.fori_loop(0, len(x), row, np.float64(0))


def test_threads_share_a_sum_over_pairs_in_little_memory():
    x = RANDOM.normal(size=700)
    made = generated(pair_energy, x)
    assert is_shared(made)
    assert made.layout.arena_bytes + made.code.local_bytes < 8 * x.nbytes
    one, three = (tw.jit(pair_energy, threads=threads)(x) for threads in (1, 3))
    assert one == three == pytest.approx(np.exp(-((x[:, None] - x) ** 2)).sum() - len(x), 1e-12)


def test_a_long_series_is_cut_into_parts():
    def series(x):
        return tw.fori_loop(1, 1_000_003, lambda i, total: total + x / (i * i), np.float64(0))

    assert is_shared(generated(series, np.float64(6)))
    assert tw.jit(series)(np.float64(6)) == pytest.approx((6 / np.arange(1, 1_000_003) ** 2).sum(), 1e-12)


def sparse_rows(y, columns, starts, x):
    def add(i, k):
        column = columns[k]
        y[i] += x[column]

    each(0, len(y), lambda i: each(starts[i], starts[i + 1], lambda k: add(i, k)))
    return y


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("bad_column", "size"), [(20, 50), (6_700, 20_000)])
def test_the_first_failure_is_raised_whichever_thread_meets_it(in_place, bad_column, size):
    function = sparse_rows if in_place else lambda y, *rest: sparse_rows(y.copy(), *rest)
    y, columns, starts, x = np.zeros(5000), np.zeros(20_000, np.int64), np.arange(5001) * 4, np.ones(50)
    compiled = tw.jit(function, threads=3)
    np.testing.assert_array_equal(compiled(y, columns, starts, x), 4)
    columns[bad_column], starts[1600] = 50, -30_000
    with pytest.raises(IndexError, match=f"size {size}\\b"):
        compiled(y, columns, starts, x)


def test_explain_says_which_loops_stay_on_one_thread():
    def sweeps(u):
        def relax(i, j):
            u[i, j] += u[i, j - 1]

        u = u.copy()
        each(0, len(u), lambda i: each(1, u.shape[1], lambda j: relax(i, j)))
        each(1, len(u), lambda j: relax(0, j))
        return u

    u = np.ones((200, 200))
    text = " ".join(tw.compile(tw.jit(sweeps).lower(u)).explain(u).details().split())
    assert "threads share the steps of the loop at test_raising.py" in text
    assert "because one step may write an element of the f64[200,200] array that another reads" in text


def test_drawn_nests_agree_with_python():
    counts = loops.campaign(range(307, 317))
    assert min(counts[name] for name in ("whole", "give_own_memory")) > 0


@pytest.mark.parametrize("first", [0.5, np.nan])
def test_a_maximum_by_comparison_passes_over_nans_as_python_does(first):
    def extremes(x):
        low = high = x[0]
        for value in x:
            low = min(low, value)
            if value > high:
                high = value
        return low, high

    x = np.where(RANDOM.random(300) < 0.2, np.nan, RANDOM.normal(size=300))
    x[0] = first
    assert ops.For not in kinds(generated(extremes, x))
    np.testing.assert_array_equal(tw.jit(extremes)(x), extremes(x))


def test_a_lane_that_has_failed_leaves_its_while():
    def halvings(x):
        ends = np.zeros(len(x))
        for i in range(len(x)):
            value = x[i]
            if value < 1:
                raise ValueError("too small")
            while value != 1:
                value /= 2
            ends[i] = value
        return ends

    x = 2.0 ** np.arange(40)
    assert ops.Reduce in kinds(generated(halvings, x))
    x[21] = 0
    with pytest.raises(ValueError, match="too small"):
        tw.jit(halvings)(x)


@pytest.mark.parametrize("place", ["before", "inside", "after"])
def test_no_lane_waits_for_a_step_after_one_that_has_failed(place):
    def halvings(x, flags):
        ends = np.zeros(len(x))
        for i in range(len(x)):
            value, is_bad = x[i], flags[i]
            if place == "before" and is_bad:
                raise KeyError
            while value != 1:
                value /= 2
                if place == "inside" and is_bad:
                    raise KeyError
            if place == "after" and is_bad:
                raise KeyError
            ends[i] = value
        return ends

    x, flags = 2.0 ** np.arange(40), np.arange(40) == 18
    has_lanes = any(
        x.type.shape == (16,)
        for node in generated(halvings, x, flags).plan.graph.all_nodes()
        for x in node.results
    )
    assert has_lanes == (place != "after")
    x[21] = 0
    with pytest.raises(KeyError):
        tw.jit(halvings)(x, flags)


@pytest.mark.parametrize("limit", [1.0, 9.0])
def test_a_sum_that_may_never_change_its_type_is_raised(limit):
    def above(x, limit):
        total, state = 0.0, 7
        for value in x:
            if value > limit:
                total += value
                state = 0
        return total, state

    x = RANDOM.normal(size=300)
    assert ops.For not in kinds(generated(above, x, limit))
    actual, expected = tw.jit(above)(x, limit), above(x, limit)
    assert actual == pytest.approx(expected, 1e-13)
    assert type(actual[0]) is type(expected[0])
