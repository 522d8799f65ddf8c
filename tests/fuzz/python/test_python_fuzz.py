"""Runs the fuzzer of Python functions briefly, and checks that it can see a fault."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
from fuzz.python.comparison import compare
from fuzz.python.shrinking import shrink
from fuzz.python.sources import Source
from numpy_jit.twins import assert_same

import tensorweld as tw

HEADER = "def f(a, b, m, x, p, k, rng):\n    "


@pytest.mark.parametrize(("backend", "seeds"), [("reference", range(30)), ("cpu", range(200, 210))])
def test_functions_do_what_python_does(backend, seeds):
    counts = Counter()
    for seed in seeds:
        text = Source(seed).text
        verdict = compare(text, seed, backend)
        assert verdict.kind != "failed", f"seed {seed}: {verdict.reason}\n{text}{verdict.detail}"
        counts[verdict.kind] += 1
    assert counts["same"] >= 0.8 * len(seeds)


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("return k", "return k + 1", "value of the result"),
        ("return k", "return np.int64(k)", "type of the result"),
        ("return p", "return p * 1.0", "dtype of the result"),
        ("return p", "return p.copy()", "memory that the result shares with the arguments"),
        ("a[0] = 9", "pass", "value of the arguments"),
        ("rng.random()", "pass", "state of a generator"),
        ("a[99]", "1 // 0", "ZeroDivisionError in place of IndexError"),
    ],
)
def test_a_difference_is_seen(right, wrong, reason):
    scope = {}
    exec(f"import numpy as np\n{HEADER}{wrong}", scope)
    with mock.patch.object(tw, "jit", return_value=scope["f"]):
        assert compare(HEADER + right, 0, "cpu")[:2] == ("failed", reason)


def test_shrinking_keeps_only_the_cause():
    text = HEADER + "for i in range(k):\n        a[i] = 2\n        b[i] = x[i] + (k // 7)\n    return a"
    assert shrink(text, lambda shorter: "k // 7" in shorter) == HEADER + "b[i] = k // 7\n"


@pytest.mark.parametrize("kind", [float, np.int64, np.float32])
def test_max_of_a_numpy_number_and_a_python_one_keeps_the_winners_type(kind):
    def larger(k):
        return max(np.float32(1), k), max(k, 1), min(k, 1.5)

    compiled = tw.jit(larger, backend="reference")
    for k in map(kind, (0, 2, 3)):
        assert_same(compiled(k), larger(k))
