"""Resizes images, and reads them between their elements."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorweld.ir.types import Array, DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import clip, constant, gather, in_range, repeat, take
from tensorweld.library.tensor import Tensor

# Resizing, one axis at a time.
#
# The front end says where along the axis each result lies, as `coordinates` in which element i of the input
# lies at i. They are known at compile time, so the positions and weights of the taps are constants.

_MOST_UNROLLED = 8  # Taps. More are summed by a reduction, which keeps the code small.

_CUBIC_SLOPE = -0.75

_Real = TypeVar("_Real", Array, Tensor)
Weigh: TypeAlias = Callable[[Array], Array]


class Filter(NamedTuple):
    """The weight of an element by its distance, which is zero from `radius` on."""

    radius: int
    weigh: Weigh


LINEAR = Filter(1, lambda distance: np.maximum(1 - distance, 0))


def cubic(a: float = _CUBIC_SLOPE) -> Filter:
    """Keys' cubic convolution, whose slope at a distance of 1 is `a`."""

    def weigh(d: Array) -> Array:
        return np.where(d < 1, _near(d, a), np.where(d < 2, _far(d, a), 0))

    return Filter(2, weigh)


def _near(distance: _Real, a: float = _CUBIC_SLOPE) -> _Real:
    weight: _Real = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return weight


def _far(distance: _Real, a: float = _CUBIC_SLOPE) -> _Real:
    weight: _Real = (((distance - 5) * distance + 8) * distance - 4) * a
    return weight


def tap_weights(past: _Real, is_cubic: bool) -> list[_Real]:
    """Of the 2 or 4 elements around a point that is `past` of the way from one to the next."""
    return [_far(past + 1), _near(past), _near(1 - past), _far(2 - past)] if is_cubic else [1 - past, past]


def nearest(x: Tensor, axis: int, positions: Array) -> Tensor:
    """The elements at these whole positions, clamped. Even repeats and even steps are only views."""
    size, count = int(x.shape[axis]), len(positions)
    positions = np.clip(positions, 0, size - 1).astype(np.int64)
    if size and count and count % size == 0 and (positions == np.arange(count) // (count // size)).all():
        return repeat(x, axis, count // size)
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


def interpolated(x: Tensor, axis: int, coordinates: Tensor) -> Tensor:
    """Linearly, at a vector of coordinates that is computed at run time. Past the ends lies the edge."""
    terms = []
    for position, weight in taps(coordinates, "linear"):
        tap = take(x, position.astype(DType.I32), axis)
        terms.append(tap * weight.astype(x.dtype).broadcast(tap.shape, (axis,)))
    return terms[0] + terms[1]


# Reading [batch, channels, *space] between its elements, at places known only at run time.
#
# Element i of an axis lies at the coordinate i. Values and coordinates have one type, f32 or f64.

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Outside: TypeAlias = Literal["zeros", "border", "reflection"]


class Tap(NamedTuple):
    position: Tensor  # A whole number.
    weight: Tensor


def taps(coordinates: Tensor, mode: Mode) -> list[Tap]:
    if mode == "nearest":
        return [Tap(t.round_even(coordinates), coordinates.like(1))]
    left = t.floor(coordinates)
    weights = enumerate(tap_weights(coordinates - left, mode == "cubic"), -1 if mode == "cubic" else 0)
    return [Tap(left + step if step else left, weight) for step, weight in weights]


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


def grid_sample(x: Tensor, grid: Tensor, mode: Mode, outside: Outside, align_corners: bool) -> Tensor:
    """The grid is [batch, *places, axis], from -1 to 1, with the last axis of space first.

    The nearest pixel is chosen before it is reflected, which matters at a tie.
    """
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid.at(-1, x.rank - 3 - axis) + 1
        coordinates = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if outside == "zeros":
            axes.append(taps(coordinates, mode))
        elif mode != "linear":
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
    return clip(coordinates, 0, size - 1)
