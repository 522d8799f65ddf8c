"""Empty arrays for which NumPy has a rule of its own."""

import numpy as np
import pytest
from numpy_jit.twins import check

import tensorweld as tw


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.take(x, [7], axis=1),
        lambda x: np.histogram(x, []),
        lambda x: np.histogram(np.ones(3) + x.sum(), x.ravel()),
        lambda x: np.histogram(x, x.ravel(), weights=x, density=True),
    ],
)
def test_results(function):
    check(function, np.ones((0, 3)))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: np.average(x, weights=x), ZeroDivisionError),
        (lambda x: np.quantile(x, []), IndexError),
        (lambda x: np.take(x, [0], axis=0, mode="clip"), IndexError),
    ],
)
def test_errors(function, error):
    with pytest.raises(error):
        tw.jit(function, backend="reference")(np.ones((0, 3)))
