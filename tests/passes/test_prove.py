"""Which checks of indices in loops are proved away, and that none is which could fail."""

import contextlib
import re

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.compiler import generate
from tensorweld.codegen.statements import print_loops
from tensorweld.target import host_target


def insertion_sort(x, last=0, shift=1):
    for i in range(1, len(x)):
        value, j = x[i], i - 1
        while j >= last and x[j] > value:
            x[j + shift] = x[j]
            j -= 1
        x[max(min(j + 1, i), 0)] = value


def neighbours(x, first=0, reach=1):
    for i in range(len(x)):
        if i > first and i + 1 < len(x):
            x[i] = x[i - 1] / 2 + x[i + reach]


def bins(x, least=0, spare=0):
    for k in x.astype(np.int64) * 3 - 9:
        if least <= k < len(x) + spare:
            x[k] = x[k] / 2 + 1


def search(x, spare=0, stride=1):
    i = 0
    while i < len(x) + spare:
        if x[i] < 0:
            break
        x[i] += x[0]
        i += stride


def triangle(x, spare=0, back=0):
    for i in range(len(x)):
        for j in range(i + 1, len(x) + spare):
            x[j - i - 1 - back] += x[j] / 2


def program_text(function):
    graph = tw.jit(function).lower(np.ones(20))._source.graph()
    return print_loops(generate(graph, host_target(), polls=False).code.body)


def edges(x, least=0, spare=0):
    for i in range(len(x)):
        x[i] = x[max(i - 1, least)] / 2 + x[min(i + 1, len(x) - 1 + spare)]


@pytest.mark.parametrize("function", [neighbours, bins, search, triangle])
def test_an_index_that_tests_keep_in_range_is_neither_checked_nor_clamped(function):
    assert not re.findall(r"fail with|max\(", program_text(function))


@pytest.mark.parametrize("function", [insertion_sort, edges])
def test_an_index_that_the_function_clamps_is_not_checked(function):
    assert "fail with" not in program_text(function)


VARIANTS = {
    insertion_sort: [(0, 1), (-1, 1), (0, 2), (-21, 1)],
    neighbours: [(0, 1), (-1, 1), (0, 2)],
    edges: [(0, 0), (-1, 0), (0, 1)],
    bins: [(0, 0), (-3, 0), (0, 2)],
    search: [(0, 1), (1, 1), (0, -1), (0, 3)],
    triangle: [(0, 0), (1, 0), (0, 1)],
}


def outcome(function, size):
    x = np.arange(float(size))[::-1].copy()
    with contextlib.suppress(IndexError):
        function(x)
        return x
    return None


@pytest.mark.parametrize(("function", "given"), [(f, x) for f, each in VARIANTS.items() for x in each])
def test_an_index_that_is_just_out_of_range_still_wraps_or_fails(function, given):
    """The second size is symbolic."""

    def bound(x):
        return function(x, *given)

    compiled = tw.jit(bound)
    for size in 20, 23:
        np.testing.assert_equal(outcome(compiled, size), outcome(bound, size))
