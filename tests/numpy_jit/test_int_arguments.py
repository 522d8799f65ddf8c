"""An int argument is built in at first, and is a run-time value once it has changed."""

import numpy as np
import pytest
from numpy_jit.twins import check_script

import tensorweld as tw

# A function of the array `x` and the int `n`, the values that it is called with, and the most compilations.
CASES = {
    "steps": ("for _ in range(n): x = x / 2 + 1\nreturn x", [20, 30, 1, 5000], 2),
    "size": ("return np.zeros((n, 2)) + np.arange(n)[:, None] / n", [3, 4, 9, 100], 2),
    "index": ("x[n] += 1\nreturn x[n], x[:n].sum()", [0, 1, 2, 3], 2),
    "negative": ("return x[n] * n", [-1, -2, -3, -4], 2),
    "both signs": ("return x * n, n, -n, n // 2, n % 3", [1, -1, 7, -9, 0, -(2**30), 2**30], 4),
    "out of range": ("return x[n]", [0, 1, 4, -5, 2], 4),
    "huge": ("return x * n, n * n * n", [2, 3, 2**29, 2**31, 2**70, -(2**70), 5], 7),
    "bool": ("return x * n, n, type(n) is int", [1, 2, True, False, 1, 0, 2.0], 5),
    "compared": ("return x + n if n > 5 else x - 1", [1, 2, 3, 9, 10, 4], 3),
    "narrow type": ("return x.astype(np.int8) + n", [1, 2, 300, 3], 3),
    "axis": ("return np.outer(x, x * x).sum(axis=n)", [0, 1, 0, 1], 2),
    "power": ("return x**n", [2, 3, 2], 2),
    "list and text": ("return x * [4, 5, 6][n], f'{n}', {0: 'a'}.get(n), [0] * n", [0, 1, 2], 3),
    "long result": ("f = 1\nfor k in range(n): f *= k + 1\nreturn x * f, f", [10, 11, 12, 30, 13], 3),
    "counted down": ("while n > 0:\n    x, n = x + n, n - 2\nreturn x, n", [5, 8, 13, 2000], 2),
}


@pytest.mark.parametrize("name", CASES)
def test_an_int_that_changes_gives_pythons_answers(name):
    body, values, most = CASES[name]
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    script = f"@jit\ndef f(x, n):\n{lines}for n in {values}: attempt(f, x.copy(), n)"
    assert check_script(script, "cpu")[1] <= most


def test_ints_in_attributes_and_containers_are_left_open():
    script = """
    class Mean:
        def __init__(self): self.count, self.mean = 0, np.zeros(4)

        @jit
        def add(self, x, options):
            self.count += 1
            self.mean += (x * options["ends"][1] - self.mean) / self.count

    mean = Mean()
    for k in range(12):
        mean.add(x, {"ends": (0, 3 * k + 1)})
        see(mean.count, mean.mean)
    """
    assert check_script(script, "cpu") == (2, 2)


def test_an_int_that_equals_a_dimension_shares_its_symbol():
    script = """
    f = jit(lambda x, n: x + np.arange(n))
    for size, n in (3, 3), (5, 5), (9, 9), (4, 1), (7, 1): attempt(f, np.ones(size), n)
    """
    assert check_script(script, "cpu")[1] == 3


def test_a_report_names_an_int_that_stays_fixed():
    f = tw.jit(lambda x, axis, n: x.sum(axis) * n)
    for k in 0, 1:
        f(np.ones((2, 3)), k, 5 + k)
    assert "axis is fixed at 1" in str(f.explain(np.ones((2, 3)), 1, 9))
