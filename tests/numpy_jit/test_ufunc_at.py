"""`maximum.at` and `minimum.at` narrow after every update, so with wider integers their order shows."""

import numpy as np
import pytest

import tensorweld as tw

KEYS = {
    "rows": lambda k: k,
    "columns": lambda k: (slice(None), k),
    "elements": lambda k: (k, k[::-1]),
    "a matrix of rows": lambda k: k.reshape(3, 4),
}


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("ufunc", [np.maximum, np.minimum])
@pytest.mark.parametrize("narrow, wide", [("u1", "i8"), ("i1", "i2"), ("i1", "u1"), ("u1", "u4")])
def test_a_value_that_wraps_replaces_those_before_it(ufunc, narrow, wide, key):
    def update(x, k, values):
        ufunc.at(x, KEYS[key](k), values)
        return x

    random, compiled = np.random.default_rng(0), tw.jit(update)
    for _ in range(10):
        x, k = random.integers(0, 256, (4, 4)).astype(narrow), random.integers(-3, 3, 12)
        values = random.integers(-400, 400, x[KEYS[key](k)].shape).astype(wide)
        np.testing.assert_array_equal(compiled(x.copy(), k, values), update(x.copy(), k, values), strict=True)


@pytest.mark.parametrize("values", [np.int64(300), np.array([300, 7, -2]), np.array([[300], [50], [7]])])
@pytest.mark.parametrize("rows", [[1, 1, 1], [0, 1, 0]])
def test_constant_values_are_broadcast(rows, values):
    def update(x):
        np.maximum.at(x[::-1], rows, values)
        return x

    x = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    np.testing.assert_array_equal(tw.jit(update)(x.copy()), update(x.copy()), strict=True)
