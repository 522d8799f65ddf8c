"""Resizing, one axis at a time.

The front end says where along the axis each result lies, as `coordinates` in which element i of the input
lies at i. They are known at compile time, so the positions and weights of the taps are constants.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorweld.ir.types import Array
from tensorweld.library.arrays import constant
from tensorweld.library.indexing import take
from tensorweld.library.tensor import Tensor

_MOST_UNROLLED = 8  # Taps. More are summed by a reduction, which keeps the code small.

Weigh: TypeAlias = Callable[[Array], Array]


class Filter(NamedTuple):
    """The weight of an element by its distance, which is zero from `radius` on."""

    radius: int
    weigh: Weigh


LINEAR = Filter(1, lambda distance: np.maximum(1 - distance, 0))


def cubic(a: float = -0.75) -> Filter:
    """Keys' cubic convolution, whose slope at a distance of 1 is `a`."""

    def weigh(d: Array) -> Array:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        return np.where(d < 1, near, np.where(d < 2, far, 0))

    return Filter(2, weigh)


def nearest(x: Tensor, axis: int, positions: Array) -> Tensor:
    """The elements at these whole positions, clamped. Even repeats and even steps are only views."""
    size, count = x.shape[axis], len(positions)
    positions = np.clip(positions, 0, size - 1).astype(np.int64)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if size and count and count % size == 0 and (positions == np.arange(count) // (count // size)).all():
        kept = (*range(axis + 1), *range(axis + 2, x.rank + 1))
        return x.broadcast((*before, size, count // size, *after), kept).reshape((*before, count, *after))
    steps = np.unique(np.diff(positions))
    if steps.size == 1 and steps[0] > 0:
        return x.slice(axis, int(positions[0]), int(positions[-1]) + 1, int(steps[0]))
    return take(x, constant(x.b, positions), axis)


def filter_taps(
    coordinates: Array, size: int, filter: Filter, *, stretch: float = 1.0, inside_only: bool = False
) -> tuple[Array, Array]:
    """Tables [result, tap] of positions, and of weights that sum to 1.

    A `stretch` above 1 widens the filter, against aliasing. Positions past the ends stand for the edge,
    or with `inside_only` get no weight.
    """
    reach = math.ceil(filter.radius * stretch)
    positions = np.floor(coordinates).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    weights = filter.weigh(np.abs(positions - coordinates[:, None]) / stretch)
    if inside_only:
        weights = np.where((positions >= 0) & (positions < size), weights, 0)
    totals = weights.sum(axis=1, keepdims=True)
    return np.clip(positions, 0, size - 1), weights / np.where(totals == 0, 1, totals)


def weighted(x: Tensor, axis: int, positions: Array, weights: Array) -> Tensor:
    """Each result is the weighted sum of its row of the tables. `x` is f32 or f64."""
    used = weights.any(axis=0)
    if used.any():
        positions, weights = positions[:, used], weights[:, used]
    weights = weights.astype(x.dtype.numpy)
    if positions.shape[1] > _MOST_UNROLLED:
        taps = take(x, constant(x.b, positions.T), axis)
        return (taps * constant(x.b, weights.T).broadcast(taps.shape, (axis, axis + 1))).sum((axis,))
    terms = []
    for column, factors in zip(positions.T, weights.T, strict=True):
        tap = nearest(x, axis, column)
        terms.append(tap * constant(x.b, factors).broadcast(tap.shape, (axis,)))
    return sum(terms[1:], terms[0])
