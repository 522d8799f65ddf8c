"""Compiled loops and branches agree with the Python ones that they stand for."""

import numpy as np
import pytest
from numpy_jit.twins import assert_same, check, floats

import tensorweld as tw


def sums(x):
    return tw.fori_loop(0, len(x), lambda i, total: total + x[i] * i, 0)


def traced_bounds(x):
    return tw.fori_loop(
        x.argmin(), x.argmax() + 1, lambda i, c: {"n": c["n"] + 1, "s": c["s"] + x[i]}, {"n": 0, "s": x[0]}
    )


def writes_its_carry(x):
    def step(i, u):
        u[1:-1] = (u[2:] + u[:-2]) / 2
        return u

    return tw.fori_loop(0, 5, step, x[1:]) * 2


def writes_what_it_captures(x):
    out = np.ones(8)

    def step(i, _):
        first = out[0] + 1  # A constant at first, but not in later steps.
        out[i] = first + x[i]
        out[0] += 1
        x[i] = 0

    tw.fori_loop(1, 8, step, None)
    return out


def swaps(x):
    def step(i, pair):
        old, new = pair
        new[1:] = old[:-1] + i
        return new, old

    return tw.fori_loop(0, 5, step, (x.copy(), np.zeros_like(x)))


def nests(x):
    table = np.zeros((3, 8))

    def row(i, total):
        def column(j, total):
            tw.cond(x[j] > 0, lambda: table[i].__setitem__(j, x[j] + i), lambda: None)
            return total + x[i : i + 2].sum()

        return tw.fori_loop(i, 8, column, total)

    return tw.fori_loop(0, 3, row, 0.0), table


def newton(x):
    a = abs(x) + 1
    return tw.while_loop(
        lambda c: abs(c[0] ** 2 - a).max() > 1e-9, lambda c: ((c[0] + a / c[0]) / 2, c[1] + 1), (a, 0)
    )


def scans(x):
    def step(carry, pair):
        return carry * 0.5 + pair[0], {"y": carry + pair[1], "k": 1}

    return tw.scan(step, np.float64(0), (x, x[:, None] * x), reverse=True), tw.scan(
        lambda c, _: (c * 2, None), x, length=3
    )


def branches(x):
    def first(v):
        v[0] = 7
        return v.sum(), 1

    return [tw.cond(x[at] > x[at + 1], first, lambda v: (0.0 + v[1], 2), x) for at in range(4)]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    "function",
    [sums, traced_bounds, writes_its_carry, writes_what_it_captures, swaps, nests, newton, scans, branches],
)
def test_as_in_python(function, backend):
    check(function, np.array([0.5, -2, 1, 0.25, -1, 3, 0.75, 2]), backend=backend)


def test_outside_they_are_plain_python():
    assert_same(tw.scan(lambda c, x: (c + x, c), 0, np.arange(3.0)), (np.float64(3), np.array([0.0, 0, 1])))
    assert tw.fori_loop(1, 4, lambda i, c: c * 10 + i, 0) == 123
    assert tw.while_loop(lambda c: c < 5, lambda c: c * 2, 1) == 8
    assert tw.cond(False, min, max, 1, 2) == 2


def test_a_failure_ends_a_loop_and_only_the_taken_branch_fails():
    search = tw.jit(lambda x: tw.while_loop(lambda i: x[i] < 9, lambda i: i + 1, 0))
    assert search(np.array([1, 9, 2])) == 1
    with pytest.raises(IndexError):
        search(np.array([1, 2, 3]))
    guarded = tw.jit(lambda x, i: tw.cond(i < 5, lambda: x[i], lambda: -1.0), backend="reference")
    assert guarded(np.ones(3), np.int64(7)) == -1
    with pytest.raises(IndexError):
        guarded(np.ones(3), np.int64(4))


def two_names(x):
    def step(i, u):
        u[0] += x[1]
        return u

    return tw.fori_loop(0, 3, step, x)


def abandons(x):
    def step(i, u):
        u[0] = 0
        return u + 1

    return tw.fori_loop(0, 3, step, x)


def leaks(x):
    kept = []
    tw.fori_loop(0, 3, lambda i, _: kept.append(x * i), None)
    return kept[0] + 1


def writes_either(x):
    y = tw.cond(x[0] > 0, lambda: x, lambda: x * 2)
    y += 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (two_names, "two names"),
        (abandons, "from a copy"),
        (leaks, "changes an object of type list"),
        (writes_either, "may or may not share"),
        (lambda x: tw.fori_loop(0, 3, lambda i, u: u[1:], x), r"f64\[4\] and f64\[3\]"),
        (lambda x: tw.fori_loop(0, 3, lambda i, u: (u, u), x), "structure"),
        (lambda x: tw.fori_loop(0, 2.5, lambda i, u: u, x), "integers"),
        (lambda x: tw.while_loop(lambda u: u > 0, lambda u: u, x), "one truth value"),
        (lambda x: tw.scan(lambda c, v: c, 0, x), "pair"),
        (lambda x: tw.scan(lambda c, v: (c, v), 0, (x, x[1:])), "one length"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(tw.TensorweldError, match=message) as caught:
        tw.jit(function, backend="reference")(floats(4))
    assert caught.value.where.file == __file__


def test_a_class_pattern_binds_a_number():
    def scaled(x, by):
        match by:
            case int(times):
                return x + times
            case float(factor):
                return x * factor

    for by in 2, 0.5:
        np.testing.assert_array_equal(tw.jit(scaled)(np.arange(3.0), by), scaled(np.arange(3.0), by))
