"""Resizes images, and reads them between their elements."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensorweld.ir.types import Array, DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import constant, gather, in_range, take
from tensorweld.library.tensor import Tensor

# Resizing, one axis at a time.
#
# The front end says where along the axis each result lies, as `coordinates` in which element i of the input
# lies at i. They are known at compile time, so the positions and weights of the taps are constants.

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


# Reading [batch, channels, *space] between its elements, at places known only at run time.
#
# Element i of an axis lies at the coordinate i. Values and coordinates have one type, f32 or f64.

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Outside: TypeAlias = Literal["zeros", "border", "reflection"]

_CUBIC_SLOPE = -0.75


class Tap(NamedTuple):
    position: Tensor  # A whole number.
    weight: Tensor


def taps(coordinates: Tensor, mode: Mode) -> list[Tap]:
    if mode == "nearest":
        return [Tap(t.round_even(coordinates), coordinates.like(1))]
    left = t.floor(coordinates)
    past = coordinates - left
    if mode == "linear":
        return [Tap(left, 1 - past), Tap(left + 1, past)]
    a = _CUBIC_SLOPE
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (past, 1 - past)]
    far = [a * d * (1 - d) * (1 - d) for d in (past, 1 - past)]
    return [Tap(left - 1, far[0]), Tap(left, near[0]), Tap(left + 1, near[1]), Tap(left + 2, far[1])]


def terms(x: Tensor, images: Tensor, axes: Sequence[Sequence[Tap]], zeros: bool) -> Iterator[Tensor]:
    """Each weighted element that a sample adds up, as [first axis of the taps, channels, *their others].

    `images` gives each sample's i32 index in the batch. Outside the image lie `zeros`, or else its edges.
    """
    for corner in itertools.product(*axes):
        indices = [tap.position.astype(DType.I32) for tap in corner]
        values = gather(x, [images, *indices], (0, *range(2, x.rank)), place=1)
        values = values.transpose((1, 0, *range(2, values.rank)))
        kept = (0, *range(2, values.rank))
        weight, inside = corner[0].weight, in_range(indices[0], x.shape[2])
        for tap, index, size in zip(corner[1:], indices[1:], x.shape[3:], strict=True):
            weight, inside = weight * tap.weight, inside & in_range(index, size)
        term = values * weight.broadcast(values.shape, kept)
        yield t.where(inside.broadcast(values.shape, kept), term, 0) if zeros else term


def sample(x: Tensor, axes: Sequence[Sequence[Tap]], zeros: bool) -> Tensor:
    """Each image is read at its own taps, which are [batch, *places]."""
    images = t.iota(x.b, DType.I32, axes[0][0].position.shape)
    first, *rest = terms(x, images, axes, zeros)
    return sum(rest, first)


def grid_sample(
    x: Tensor, grid: Tensor, mode: Mode, outside: Outside, align_corners: bool, round_first: bool = False
) -> Tensor:
    """The grid is [batch, *places, axis], from -1 to 1, with the last axis of space first.

    With `round_first` the nearest pixel is chosen before it is reflected, which matters at a tie.
    """
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid.at(-1, x.rank - 3 - axis) + 1
        coordinates = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if outside == "zeros":
            axes.append(taps(coordinates, mode))
        elif mode == "cubic" or (mode == "nearest" and round_first):
            own = taps(coordinates, mode)
            axes.append([Tap(_inside(at, size, outside, align_corners), weight) for at, weight in own])
        else:
            axes.append(taps(_inside(coordinates, size, outside, align_corners), mode))
    return sample(x, axes, outside == "zeros")


def _inside(coordinates: Tensor, size: int, outside: Outside, align_corners: bool) -> Tensor:
    low, width = (0, size - 1) if align_corners else (-0.5, size)
    if outside == "reflection" and width:
        folded = abs(coordinates - low) % (2 * width)
        coordinates = t.where(folded > width, 2 * width - folded, folded) + low
    return t.minimum(t.maximum(coordinates, 0), size - 1)
