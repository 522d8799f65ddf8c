"""Batch normalisation against its formula, and its gradient against finite differences."""

import numpy as np
import pytest
from library.running import build, normal, run

from tensorweld.errors import ShapeError
from tensorweld.formats.stablehlo.composites import OPS
from tensorweld.formats.stablehlo.context import ImportContext

EPSILON = 0.01
X, SCALE, OFFSET = normal((4, 3, 5), float), normal((3,), float, 1), normal((3,), float, 2)
MEAN, VARIANCE = X.mean((0, 2)), X.var((0, 2))


def formula(x, scale, offset):
    standard = (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + EPSILON)
    return standard * scale[:, None] + offset[:, None]


def with_attributes(op):
    attributes = {"epsilon": EPSILON, "feature_index": 1}
    return lambda b, *xs: OPS[f"stablehlo.{op}"](ImportContext(attributes, op, None, b, xs, (), ()))


def test_inference():
    actual = run(with_attributes("batch_norm_inference"), X, SCALE, OFFSET, MEAN, VARIANCE)
    np.testing.assert_allclose(actual, formula(X, SCALE, OFFSET))


def test_training():
    actual = run(with_attributes("batch_norm_training"), X, SCALE, OFFSET)
    for got, want in zip(actual, (formula(X, SCALE, OFFSET), MEAN, VARIANCE), strict=True):
        np.testing.assert_allclose(got, want)


def test_statistics_of_a_batch_too_large_to_count_in_f16():
    x, one = np.full((70_000, 1), 3, np.float16), np.ones(1, np.float16)
    _, mean, variance = run(with_attributes("batch_norm_training"), x, one, one)
    assert (mean, variance) == (3, 0)


@pytest.mark.parametrize("which", range(3))
def test_gradient(which):
    upstream = normal(X.shape, float, 3)
    gradient = run(with_attributes("batch_norm_grad"), X, SCALE, MEAN, VARIANCE, upstream)[which]
    step = 1e-6 * normal(gradient.shape, float, 4)

    def loss(change):
        operands = [X, SCALE, OFFSET]
        operands[which] = operands[which] + change
        return np.sum(formula(*operands) * upstream)

    assert np.sum(gradient * step) == pytest.approx((loss(step) - loss(-step)) / 2, rel=1e-6)


def test_a_scale_of_the_wrong_length_is_refused():
    with pytest.raises(ShapeError, match=r"needs an operand of f64\[3\], not f64\[1\]"):
        build(with_attributes("batch_norm_training"), X, SCALE[:1], OFFSET)
