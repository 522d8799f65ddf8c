"""Pools over [batch, channels, *space], and the gradient of a max pool.

`sizes` and `window` have one entry for each axis of space.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorweld.errors import LimitError, ShapeError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.ops.checks import check_at_least, check_region
from tensorweld.ir.sizes import same, surely_le
from tensorweld.ir.types import Array, DType, Shape, TensorType
from tensorweld.library import arrays
from tensorweld.library import tensor as t
from tensorweld.library.layers import pool
from tensorweld.library.tensor import Tensor, where

_MOST_TAPS = 1024  # Along one axis. Each is a few nodes.

MOST_UNROLLED = 27  # A 3x3x3 window.
NOWHERE = -1  # The position of padding, which is never chosen over an element.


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
        np.arange(int(count))[:, None] * window.strides[axis]
        + (np.arange(int(sizes[axis])) * window.window_dilation[axis] - int(window.low[axis]))
        for axis, count in enumerate(window.positions(space, tuple(sizes)))
    ]


def average_pool(
    x: Tensor, sizes: Sequence[int], window: ops.Sliding, *, ceil: bool = False, count_padding: bool = False
) -> Tensor:
    """What `ceil` adds to the padding is never counted."""
    space = x.shape[2:]
    whole = rounded_up(window, space, sizes) if ceil else window
    totals = pool(Fn.ADD, arrays.wide(x), sizes, whole)
    divisors: Tensor | int = 1
    for axis, size in enumerate(sizes):
        low, high = (window.low[axis], window.high[axis]) if count_padding else (0, 0)
        if surely_le(whole.low[axis], low) and surely_le(whole.high[axis], high):
            divisors *= size
            continue
        step, places = window.window_dilation[axis], totals.shape[2:]
        starts = t.iota(x.b, DType.I64, places, axis) * window.strides[axis] - window.low[axis]
        first, limit = (
            arrays.clip((end + step - 1 - starts) / step, 0, size) for end in (-low, space[axis] + high)
        )
        divisors *= limit - first
    if isinstance(divisors, Tensor):
        divisors = arrays.broadcast_to(divisors.astype(totals.dtype), totals.shape)
    return (totals / divisors).astype(x.dtype)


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
    positions = arrays.broadcast_to(arrays.counting(x.b, (math.prod(space),)).reshape(space), x.shape)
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


# select_and_scatter, the gradient of max pooling.
#
# First each window chooses an element, named by its row-major position. Then each source value is
# combined into the element that its window chose. Either step is unrolled into fusable ops if it is
# small, and is otherwise one reduce_window or one scatter.


@dataclass(frozen=True, slots=True)
class _Windows:
    sizes: Shape
    sliding: ops.Sliding
    counts: Shape

    @property
    def steps(self) -> Shape:
        """The strides, but that the stride of a lone window is its size."""
        axes = zip(self.sizes, self.sliding.strides, self.counts, strict=True)
        return tuple(size if same(count, 1) else stride for size, stride, count in axes)

    @property
    def overlaps(self) -> Shape:
        """The most windows that cover one element, along each axis."""
        return tuple(-(-size // step) for size, step in zip(self.sizes, self.steps, strict=True))


def select_and_scatter(
    b: Builder,
    x: Value,
    source: Value,
    initial: Value,
    select: Graph,
    scatter: Graph,
    window: Shape,
    strides: Shape,
    low: Shape,
    high: Shape,
) -> Value:
    """`select` says whether to keep the earlier of two elements; `scatter` combines source values."""
    check_at_least(1, window=window)
    sliding = ops.Sliding(strides, low, high, (1,) * x.rank, (1,) * x.rank)
    windows = _Windows(window, sliding, sliding.positions(x.shape, window))
    dtype = _check(x, source, initial, select, scatter, windows)
    values = Tensor(b, source).astype(dtype)
    result = Tensor(b, initial).astype(dtype).broadcast(x.shape, ())
    if arrays.is_empty(x.shape) or arrays.is_empty(source.shape):
        return result.value
    positions = arrays.counting(b, (x.type.size,)).reshape(x.shape)
    choose = _choose_unrolled if _can_unroll(select, window) else _choose_by_reduction
    chosen = choose(Tensor(b, x), positions, select, windows)
    if _can_unroll(scatter, windows.overlaps):
        return _combine_unrolled(result, positions, chosen, values, scatter, windows).value
    return _combine_by_scatter(result, chosen, values, scatter).value


def _check(
    x: Value, source: Value, initial: Value, select: Graph, scatter: Graph, windows: _Windows
) -> DType:
    """Returns the result's element type, which `scatter` may make wider than the operands'."""
    element, expected = TensorType(x.dtype), TensorType(x.dtype, windows.counts)
    if source.type != expected or initial.type != element:
        raise ShapeError(
            f"the source and the initial value must be {expected} and {element}, "
            f"not {source.type} and {initial.type}"
        )
    check_region("selector", select, [element] * 2, [TensorType(DType.BOOL)])
    combined = TensorType(scatter.results[0].dtype) if scatter.results else element
    check_region("combiner", scatter, [combined] * 2, [combined])
    return combined.dtype


def _can_unroll(region: Graph, copies: Shape) -> bool:
    return arrays.is_elementwise(region) and math.prod(copies) <= MOST_UNROLLED


def _map(region: Graph, x: Tensor, y: Tensor) -> Tensor:
    return x.wrap(arrays.map_elements(x.b, region, (x.value, y.value), x.shape)[0])


def _pad(x: Tensor, low: Shape, high: Shape, fill: int) -> Tensor:
    return arrays.pad(x, low, high, x.wrap(x.b.full(fill, x.dtype)))


def _keeps_first(selected: Tensor, first_position: Tensor, second_position: Tensor) -> Tensor:
    return (second_position == NOWHERE) | (selected & (first_position != NOWHERE))


def _choose_unrolled(x: Tensor, positions: Tensor, select: Graph, windows: _Windows) -> Tensor:
    low, high, strides = windows.sliding.low, windows.sliding.high, windows.sliding.strides
    padded = _pad(x, low, high, 0), _pad(positions, low, high, NOWHERE)

    def candidates(offset: Shape) -> list[Tensor]:
        axes = zip(offset, windows.counts, strides, strict=True)
        op = ops.Slice(offset, tuple(start + (count - 1) * step + 1 for start, count, step in axes), strides)
        return [x.wrap(x.b.add(op, tensor.value)) for tensor in padded]

    first, *rest = itertools.product(*map(range, windows.sizes))
    best, chosen = candidates(first)
    for offset in rest:
        candidate, position = candidates(offset)
        keep = _map(select, best, candidate)
        if any(low + high):
            keep = _keeps_first(keep, chosen, position)
        best, chosen = where(keep, best, candidate), where(keep, chosen, position)
    return chosen


def _choose_by_reduction(x: Tensor, positions: Tensor, select: Graph, windows: _Windows) -> Tensor:
    def body(inner: Builder, *parameters: Value) -> list[Value]:
        best, chosen, candidate, position = (Tensor(inner, value) for value in parameters)
        selected = Tensor(inner, inner.inline(select, [best.value, candidate.value])[0])
        keep = _keeps_first(selected, chosen, position)
        return [where(keep, best, candidate).value, where(keep, chosen, position).value]

    b = x.b
    initial = [b.full(0, x.dtype), b.full(NOWHERE, positions.dtype)]
    region = b.region([value.type for value in initial] * 2, body)
    op = ops.ReduceWindow(windows.sizes, windows.sliding)
    return x.wrap(b.node(op, [x.value, positions.value, *initial], [region])[1])


def _combine_unrolled(
    result: Tensor, positions: Tensor, chosen: Tensor, values: Tensor, scatter: Graph, windows: _Windows
) -> Tensor:
    """Each element asks the windows that cover it, earliest first, whether they chose it."""
    steps = windows.steps
    for axis, step in enumerate(steps):
        chosen, values = arrays.repeat(chosen, axis, step), arrays.repeat(values, axis, step)
    for lags in itertools.product(*(reversed(range(count)) for count in windows.overlaps)):
        low = tuple(
            lag * step - edge for lag, step, edge in zip(lags, steps, windows.sliding.low, strict=True)
        )
        high = tuple(
            want - have - edge for want, have, edge in zip(result.shape, chosen.shape, low, strict=True)
        )
        is_chosen = _pad(chosen, low, high, NOWHERE) == positions
        result = where(is_chosen, _map(scatter, result, _pad(values, low, high, 0)), result)
    return result


def _combine_by_scatter(result: Tensor, chosen: Tensor, values: Tensor, scatter: Graph) -> Tensor:
    """NOWHERE is out of bounds, so the value of a window that holds only padding is dropped."""
    op = ops.Scatter(ops.IndexAxes(window=(), collapsed=(0,), indexed=(0,), vector=chosen.rank))
    (scattered,) = result.b.node(op, [arrays.flat(result).value, chosen.value, values.value], [scatter])
    return result.wrap(scattered).reshape(result.shape)
