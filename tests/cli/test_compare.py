"""The criterion of `verify`."""

import ml_dtypes
import numpy as np
import pytest
from samples import difference, identity

from tensorweld.driver.cache import text_source
from tensorweld.reference.compare import compare, default_tolerance

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([1.0001, 2], [1.0, 2], True),
        ([1.01, 2], [1.0, 2], False),
        ([1e-6, 1, 2], [0.0, 1, 2], True),  # A sum that cancels.
        ([1.01, 1, 1e30], [1.0, 1, 1e30], False),  # One huge value hides nothing.
        ([1.01e-30, 2e-30], [1e-30, 2e-30], False),  # Nor does a small scale.
        ([1e-6, 0], [0.0, 0], False),
        ([1e-322], [1.1e-322], True),
        ([1.6e308], [1.7e308], False),
        ([NAN, INF, -INF], [NAN, INF, -INF], True),
        ([NAN, 1], [1.0, 1], False),
        ([1.0, 1], [NAN, 1], False),
        ([1e308, 1], [INF, 1], False),
        ([INF], [-INF], False),
        ([1 + 1e-6j], [1 + 0j], True),
        ([1 + 1j], [1 - 1j], False),
        ([complex(NAN, 1)], [complex(NAN, 2)], False),
        ([2**62 + 1], [2**62], False),
        ([True, False], [True, False], True),
        ([], [], True),
        (1.0, 2.0, False),
        ([1], [1.0], False),
        ([[1]], [1], False),
    ],
    ids=str,
)
def test_compare(actual: list, expected: list, agrees: bool) -> None:
    assert compare(np.array(actual), np.array(expected), 1e-4).agrees is agrees


def test_the_worst_element_is_named() -> None:
    expected = np.ones((2, 3), ml_dtypes.bfloat16)
    actual = np.array([[1, 2, 1], [1, 1, 8]], ml_dtypes.bfloat16)
    assert compare(actual, expected, 0.1).detail == "in 2 of 6 elements; at [1, 2] it is 8, not 1"


@pytest.mark.parametrize(
    ("text", "tolerance"),
    [
        (difference(dtype="f64"), 2**-26),
        (difference(dtype="f16"), 2**-5),
        (difference(dtype="complex<f64>"), 2**-26),
        (difference(dtype="i32"), 0),
        (identity("3xbf16"), 0),
    ],
    ids=["f64", "f16", "complex", "integers", "no arithmetic"],
)
def test_the_tolerance_follows_the_arithmetic(text: str, tolerance: float) -> None:
    assert default_tolerance(text_source(text).graph()) == tolerance
