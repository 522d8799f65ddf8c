"""Reading [batch, channels, *space] between its elements, at places known only at run time.

Element i of an axis lies at the coordinate i. Values and coordinates have one type, f32 or f64.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.indexing import gather, in_range
from tensorweld.library.tensor import Tensor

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
