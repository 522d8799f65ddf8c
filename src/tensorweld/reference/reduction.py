"""What reductions mean, over axes, windows and prefixes."""

import math
from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np

from tensorweld.ir import ops, patterns
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, Axes, DType, Shape, other_axes, pick
from tensorweld.reference.elementwise import FUNCTIONS
from tensorweld.reference.movement import sliding_windows
from tensorweld.reference.numbers import dtype_of, narrow, wide
from tensorweld.reference.region import Region

UFUNCS: Final[Mapping[Fn, np.ufunc]] = {
    Fn.ADD: np.add,
    Fn.MULTIPLY: np.multiply,
    Fn.MAXIMUM: np.maximum,
    Fn.MINIMUM: np.minimum,
    Fn.AND: np.bitwise_and,
    Fn.OR: np.bitwise_or,
    Fn.XOR: np.bitwise_xor,
}

# Up to this many elements are folded from left to right, so that a body that is not associative
# still gives the obvious answer. More are combined as a tree, which the specification allows.
LONGEST_FOLD: Final = 1024


def _combine(fn: Fn, x: Array, y: Array) -> Array:
    """One of MONOIDS on wide values, without rounding."""
    return np.asarray(FUNCTIONS[fn][1](x, y))


def _total(fn: Fn, x: Array) -> Array:
    """Combines wide values along the first axis, as a tree."""
    while len(x) > 1:
        half = len(x) // 2
        paired = _combine(fn, x[:half], x[-half:])
        if len(x) % 2:
            paired[-1] = _combine(fn, paired[-1, ...], x[half, ...])
        x = paired
    return x[0, ...]


def _fold(body: Region, tensors: Sequence[Array], initial: Sequence[Array]) -> list[Array]:
    """Reduces the first axis."""
    length, shape = len(tensors[0]), tensors[0].shape[1:]
    running = [np.broadcast_to(x, shape) for x in initial]
    fn = patterns.monoid(body.graph)
    if fn is not None and length:
        total = _combine(fn, wide(running[0]), _total(fn, wide(tensors[0])))
        return [narrow(total, dtype_of(tensors[0]))]
    if length > LONGEST_FOLD:
        while len(tensors[0]) > 1:
            tensors = _combine_neighbours(body, tensors)
    for index in range(len(tensors[0])):
        running = body.map(running + [x[index, ...] for x in tensors])
    return running


def _combine_neighbours(body: Region, tensors: Sequence[Array]) -> list[Array]:
    even = len(tensors[0]) // 2 * 2
    pairs = body.map([x[0:even:2] for x in tensors] + [x[1:even:2] for x in tensors])
    return [np.concatenate([paired, x[even:]]) for paired, x in zip(pairs, tensors, strict=True)]


def _axes_first(x: Array, axes: Axes) -> Array:
    kept = other_axes(x.ndim, axes)
    return x.transpose(axes + kept).reshape(math.prod(pick(x.shape, axes)), *pick(x.shape, kept))


def reduce(op: ops.Reduce, regions: Sequence[Region], *operands: Array) -> list[Array]:
    count, axes = len(operands) // 2, tuple(sorted(op.axes))
    return _fold(regions[0], [_axes_first(x, axes) for x in operands[:count]], operands[count:])


def reduce_window(op: ops.ReduceWindow, regions: Sequence[Region], *operands: Array) -> list[Array]:
    count = len(operands) // 2
    body, tensors, initial = regions[0], operands[:count], operands[count:]
    positions = op.sliding.positions(tensors[0].shape, op.window)
    if 0 in positions:
        return [np.empty(positions, x.dtype) for x in tensors]
    running = _running_axis(op, tensors[0].shape)
    if running is not None and _can_scan(body, initial, op.window[running]):
        return _running_fold(body, tensors, initial, running, backwards=op.sliding.high[running] > 0)
    views = [
        sliding_windows(x, fill, op.window, op.sliding) for x, fill in zip(tensors, initial, strict=True)
    ]
    if math.prod(op.window) > max(LONGEST_FOLD, math.prod(positions)):
        return _each_window(body, views, initial, positions)
    return _each_offset(body, views, initial, op.window)


def _each_window(
    body: Region, views: Sequence[Array], initial: Sequence[Array], positions: Shape
) -> list[Array]:
    totals = [_fold(body, [x[(..., *at)].ravel() for x in views], initial) for at in np.ndindex(positions)]
    return [np.stack(column).reshape(positions) for column in zip(*totals, strict=True)]


def _each_offset(
    body: Region, views: Sequence[Array], initial: Sequence[Array], window: Shape
) -> list[Array]:
    fn = patterns.monoid(body.graph)
    if fn is not None:
        total = wide(initial[0])
        for offset in np.ndindex(window):
            total = _combine(fn, total, wide(views[0][(*offset, ...)]))
        return [narrow(total, dtype_of(views[0]))]
    running = list(initial)
    for offset in np.ndindex(window):
        running = body.map(running + [x[(*offset, ...)] for x in views])
    return running


def _running_axis(op: ops.ReduceWindow, shape: Shape) -> int | None:
    """The axis along which the windows are exactly the prefixes, or exactly the suffixes."""
    sliding = op.sliding
    spans = list(zip(op.window, sliding.low, sliding.high, strict=True))
    moving = [axis for axis, span in enumerate(spans) if span != (1, 0, 0)]
    if len(moving) != 1 or not sliding.is_plain:
        return None
    size = shape[moving[0]]
    return moving[0] if spans[moving[0]] in ((size, size - 1, 0), (size, 0, size - 1)) else None


def _can_scan(body: Region, initial: Sequence[Array], length: int) -> bool:
    """A scan regroups the elements, and counts a run of padding as one initial value."""
    if patterns.monoid(body.graph) is None and length <= LONGEST_FOLD:
        return False
    return all(x.tobytes() == y.tobytes() for x, y in zip(body([*initial, *initial]), initial, strict=True))


def _running_fold(
    body: Region, tensors: Sequence[Array], initial: Sequence[Array], axis: int, *, backwards: bool
) -> list[Array]:
    fn, step = patterns.monoid(body.graph), -1 if backwards else 1
    lines = [np.moveaxis(x, axis, 0)[::step] for x in tensors]
    if fn is not None:
        totals = [narrow(_combine(fn, wide(initial[0]), _prefixes(fn, wide(lines[0]))), dtype_of(lines[0]))]
    else:
        totals = body.map([*initial, *_scan(body, lines, initial, backwards=backwards)])
    return [np.moveaxis(x[::step], 0, axis) for x in totals]


def _scan(body: Region, lines: Sequence[Array], initial: Sequence[Array], *, backwards: bool) -> list[Array]:
    """Each pass doubles the run of elements that every total covers."""
    totals = [x.copy() for x in lines]
    for reach in _doublings(len(totals[0])):
        far, near = [x[:-reach].copy() for x in totals], [x[reach:].copy() for x in totals]
        for x, joined in zip(totals, body.map(near + far if backwards else far + near), strict=True):
            x[reach:] = joined
    if backwards:  # Every suffix but the longest ends in padding.
        for x, padded in zip(totals, body.map([*(x[:-1].copy() for x in totals), *initial]), strict=True):
            x[:-1] = padded
    return totals


def _doublings(length: int) -> list[int]:
    return [1 << power for power in range(max(length - 1, 0).bit_length())]


def _prefixes(fn: Fn, x: Array) -> Array:
    """The running totals of wide values along the first axis."""
    if fn not in (Fn.MAXIMUM, Fn.MINIMUM):
        return UFUNCS[fn].accumulate(x, axis=0, dtype=x.dtype)
    totals = x.copy()  # NumPy's own maximum and minimum ignore the sign of zero.
    for reach in _doublings(len(x)):
        totals[reach:] = _combine(fn, totals[:-reach], totals[reach:])
    return totals


def cumulative(op: ops.Cumulative, x: Array) -> Array:
    totals = _prefixes(op.fn, wide(np.moveaxis(x, op.axis, 0)))
    return np.moveaxis(narrow(totals, DType.of(x.dtype)), 0, op.axis)
