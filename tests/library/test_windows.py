"""select_and_scatter against a literal reading of its specification."""

import numpy as np
import pytest
from library.running import build, run

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.types import TensorType
from tensorweld.library import pooling
from tensorweld.library.tensor import Tensor

# The shape, then the window, strides, low padding and high padding.
CASES = [
    ((2, 6, 6), ((1, 2, 2), (1, 2, 2), (0, 0, 0), (0, 0, 0))),
    ((7, 8), ((3, 3), (2, 2), (1, 0), (1, 1))),
    ((5, 4), ((2, 3), (1, 1), (0, 0), (0, 0))),
    ((11,), ((2,), (4,), (0,), (0,))),
    ((4,), ((2,), (1,), (3,), (3,))),
    ((9,), ((3,), (2,), (-1,), (-2,))),
    ((4,), ((3,), (1000,), (1,), (0,))),
    ((12, 12), ((6, 6), (6, 6), (0, 0), (0, 0))),
    ((9, 9), ((6, 6), (1, 1), (2, 0), (0, 2))),
    ((2,), ((3,), (1,), (0,), (0,))),
    ((), ((), (), (), ())),
]


def function(geometry):
    """Keeps the first maximum. The combiner's result shows the order that it was applied in."""

    def build_op(b, x, source):
        pair = [TensorType(x.dtype)] * 2
        select = b.region(pair, lambda inner, p, q: [(Tensor(inner, p) >= Tensor(inner, q)).value])
        scatter = b.region(pair, lambda inner, p, q: [(2 * Tensor(inner, p) + Tensor(inner, q)).value])
        return pooling.select_and_scatter(b, x, source, b.full(1, x.dtype), select, scatter, *geometry)

    return build_op


def operands(shape, geometry):
    window, strides, low, high = geometry
    ones = (1,) * len(shape)
    counts = ops.Sliding(strides, low, high, ones, ones).positions(shape, window)
    generator = np.random.default_rng(0)
    return np.asarray(generator.integers(-9, -4, shape)), np.asarray(generator.integers(1, 100, counts))


def literally(x, source, window, strides, low, _):
    result = np.ones_like(x)
    for place in np.ndindex(source.shape):
        corner = np.multiply(place, strides) - low
        covered = [tuple(corner + offset) for offset in np.ndindex(window)]
        inside = [index for index in covered if all(0 <= i < n for i, n in zip(index, x.shape, strict=True))]
        if inside:
            chosen = max(inside, key=x.__getitem__)
            result[chosen] = 2 * result[chosen] + source[place]
    return result


@pytest.mark.parametrize("most_unrolled", [0, pooling.MOST_UNROLLED])
@pytest.mark.parametrize(("shape", "geometry"), CASES, ids=str)
def test_agrees_with_the_specification(shape, geometry, most_unrolled, monkeypatch):
    monkeypatch.setattr(pooling, "MOST_UNROLLED", most_unrolled)
    x, source = operands(shape, geometry)
    np.testing.assert_array_equal(run(function(geometry), x, source), literally(x, source, *geometry))


def test_small_windows_need_no_reduction_or_scatter():
    shape, geometry = CASES[1]
    assert not any(node.regions for node in build(function(geometry), *operands(shape, geometry)).nodes)


def test_large_windows_take_few_ops():
    geometry = (50, 50), (1, 1), (0, 0), (0, 0)
    assert len(build(function(geometry), *operands((60, 60), geometry)).nodes) < 20


def test_a_source_of_the_wrong_shape_is_refused():
    with pytest.raises(ShapeError, match=r"must be f64\[3\] and f64\[\], not f64\[4\]"):
        build(function(CASES[3][1]), np.zeros(11), np.zeros(4))
