"""Pools over [batch, channels, *space]. `sizes` and `window` have one entry for each axis of space."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tensorweld.errors import LimitError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, DType, Shape
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, constant
from tensorweld.library.layers import pool
from tensorweld.library.tensor import Tensor

_MOST_TAPS = 1024  # Along one axis. Each is a few nodes.


def spans(sizes: Sequence[int], dilations: Sequence[int]) -> list[int]:
    """How far a window reaches along each axis."""
    return [(size - 1) * step + 1 for size, step in zip(sizes, dilations, strict=True)]


def rounded_up(window: ops.Sliding, space: Shape, sizes: Sequence[int]) -> ops.Sliding:
    """Pads the ends for a last, partial window (`ceil_mode`), unless it would start past the input."""
    highs = []
    for axis, span in enumerate(spans(sizes, window.window_dilation)):
        stride, end = window.strides[axis], window.low[axis] + space[axis]
        last = -((span - end - window.high[axis]) // stride)
        if last * stride >= end:
            last -= 1
        highs.append(last * stride + span - end)
    return replace(window, high=tuple(highs))


def sources(window: ops.Sliding, space: Shape, sizes: Sequence[int]) -> list[Array]:
    """For each axis, a table [place, tap] of the positions read. Those of padding are out of range."""
    return [
        np.arange(count)[:, None] * window.strides[axis]
        + (np.arange(sizes[axis]) * window.window_dilation[axis] - window.low[axis])
        for axis, count in enumerate(window.positions(space, tuple(sizes)))
    ]


def average_pool(
    x: Tensor, sizes: Sequence[int], window: ops.Sliding, *, ceil: bool = False, count_padding: bool = False
) -> Tensor:
    """What `ceil` adds to the padding is never counted."""
    space = x.shape[2:]
    whole = rounded_up(window, space, sizes) if ceil else window
    totals = pool(Fn.ADD, x.astype(x.dtype.accumulator), sizes, whole)
    counts = []
    for axis, places in enumerate(totals.shape[2:]):
        low, high = (window.low[axis], window.high[axis]) if count_padding else (0, 0)
        starts = np.arange(places) * window.strides[axis] - window.low[axis]
        ends = np.array([[-low], [space[axis] + high]])
        taps_before = np.clip(-((starts - ends) // window.window_dilation[axis]), 0, sizes[axis])
        counts.append(taps_before[1] - taps_before[0])
    divisors = reduce(np.multiply.outer, counts).astype(totals.dtype.numpy)
    if np.unique(divisors).size == 1:
        return (totals / float(divisors.flat[0])).astype(x.dtype)
    return (totals / broadcast_to(constant(x.b, divisors), totals.shape)).astype(x.dtype)


def max_positions(x: Tensor, sizes: Sequence[int], window: ops.Sliding) -> Tensor:
    """The i64 row-major position in space of each window's first maximum. A NaN beats all before it.

    A window that holds only padding gives -1.
    """
    if max(sizes) > _MOST_TAPS:
        raise LimitError(f"the positions of maxima are found only in windows up to {_MOST_TAPS} wide")
    space = x.shape[2:]
    counts = window.positions(space, tuple(sizes))
    if 0 in counts:
        return x.wrap(x.b.full(0, DType.I64, (*x.shape[:2], *counts)))
    flat = t.iota(x.b, DType.I32 if math.prod(space) < 1 << 31 else DType.I64, (math.prod(space),))
    positions = broadcast_to(flat.reshape(space), x.shape)
    # The last axis goes first, so that ties resolve in row-major order.
    for axis in reversed(range(len(space))):
        taps = zip(
            _taps(x, axis, sizes[axis], counts[axis], window, 0),
            _taps(positions, axis, sizes[axis], counts[axis], window, -1),
            strict=True,
        )
        x, positions = next(taps)
        for value, position in taps:
            wins = (position >= 0) & ((positions < 0) | (value > x) | t.is_nan(value))
            x, positions = t.where(wins, value, x), t.where(wins, position, positions)
    return positions.astype(DType.I64)


def _taps(x: Tensor, axis: int, size: int, count: int, window: ops.Sliding, fill: int) -> list[Tensor]:
    """What each tap of the window meets as it slides along one axis of space."""
    stride, step = window.strides[axis], window.window_dilation[axis]
    padded = x.pad(axis + 2, window.low[axis], window.high[axis], fill)
    reach = (count - 1) * stride + 1
    return [padded.slice(axis + 2, tap * step, tap * step + reach, stride) for tap in range(size)]
