"""Reads and writes a buffer through an offset and strides, as slices wherever they can be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.types import Array, DType, Shape
from tensorweld.library import tensor as t
from tensorweld.library.arrays import counting, gather, scatter
from tensorweld.library.tensor import Tensor

_SPARSEST_BOX: Final = 16  # A write that touches fewer than one element in this many is a scatter.


@dataclass(frozen=True, slots=True, eq=False)
class Move:
    """Adds `index * stride` to the offset. The index is a scalar i64 from 0 to `count - 1`."""

    index: Tensor
    stride: int
    count: int


@dataclass(frozen=True, slots=True)
class Layout:
    """Where an array's elements lie in its buffer. All is counted in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0
    moves: tuple[Move, ...] = ()

    @staticmethod
    def dense(shape: Shape) -> "Layout":
        return Layout(shape, _strides(shape))

    @staticmethod
    def of(view: Array, memory: Array) -> "Layout":
        size = memory.itemsize
        offset = (view.ctypes.data - memory.ctypes.data) // size if view.size else 0
        return Layout(view.shape, tuple(stride // size for stride in view.strides), offset)

    def over(self, memory: Array) -> Array:
        """The view of a C-contiguous array that has this layout."""
        if 0 in self.shape:
            return np.empty(self.shape, memory.dtype)
        size = memory.itemsize
        strides = [stride * size for stride in self.strides]
        flat = memory.reshape(-1).view(np.uint8)
        return np.ndarray(self.shape, memory.dtype, flat, self.offset * size, strides)

    def within(self, array: Array) -> Array:
        """The same for any strides. NumPy has no such view if an axis runs across several of the array's."""
        if array.flags.c_contiguous or 0 in self.shape:
            return self.over(array)

        def address(offset: int) -> int:
            return int(np.dot(np.unravel_index(offset, array.shape), array.strides))

        runs = zip(self.shape, self.strides, strict=True)
        strides = [address(self.offset + stride) - address(self.offset) if n > 1 else 0 for n, stride in runs]
        first: Any = (*np.unravel_index(self.offset, array.shape), ...)
        return as_strided(array[first], self.shape, strides)

    @property
    def is_row_major(self) -> bool:
        strides = [abs(stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        strides = [stride for stride in strides if stride]
        return strides == sorted(strides, reverse=True)


def memory_order(array: Array) -> tuple[int, ...]:
    """Its axes, from the one with the longest stride to the one with the shortest."""
    axes = range(array.ndim)
    return tuple(axes if array.flags.c_contiguous else sorted(axes, key=lambda at: -abs(array.strides[at])))


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(slots=True)
class _Box:
    """A layout, as a strided slice of the elements from `base` on, reshaped to `frame`."""

    base: int
    frame: Shape
    starts: list[int]
    counts: list[int]
    steps: list[int]
    axes: dict[int, int]  # The frame's axis for each of the layout's that runs along one.
    moves: list[tuple[int, int, Tensor]]  # The frame's axis, the step and the index.

    @property
    def extents(self) -> Shape:
        return tuple((n - 1) * abs(step) + 1 for n, step in zip(self.counts, self.steps, strict=True))

    def corner(self, x: Tensor) -> list[Value]:
        starts = [x.wrap(x.b.full(start, DType.I64)) for start in self.starts]
        for axis, step, index in self.moves:
            moved = index if step == 1 else index * step
            starts[axis] = starts[axis] + moved
        return [start.value for start in starts]

    def framed(self, x: Tensor) -> Tensor:
        size = math.prod(self.frame)
        if size < x.value.type.size:
            x = x.reshape((x.value.type.size,)).slice(0, self.base, self.base + size)
        return x.reshape(self.frame)

    def cut(self, framed: Tensor) -> Tensor:
        if self.moves:
            return framed.wrap(
                framed.b.add(ops.DynamicSlice(self.extents), framed.value, *self.corner(framed))
            )
        if self.extents == self.frame:
            return framed
        limits = tuple(map(sum, zip(self.starts, self.extents, strict=True)))
        op = ops.Slice(tuple(self.starts), limits, (1,) * len(limits))
        return framed.wrap(framed.b.add(op, framed.value))


def _runs(layout: Layout) -> list[tuple[int, int]]:
    """The count and stride of each axis and move."""
    return [*zip(layout.shape, layout.strides, strict=True), *((m.count, m.stride) for m in layout.moves)]


def _frames(layout: Layout, shape: Shape) -> Iterator[tuple[int, Shape]]:
    """The buffer's own shape comes first, so that a stencil is made of plain slices."""
    yield 0, shape
    runs = [(count, stride) for count, stride in _runs(layout) if count > 1 and stride]
    lowest = layout.offset + sum((count - 1) * stride for count, stride in runs if stride < 0)
    span = max((count * abs(stride) for count, stride in runs), default=1)
    for base, size in ((0, math.prod(shape)), (lowest, span)):
        if base + size > math.prod(shape):
            continue
        frame = []
        for stride in [*sorted((abs(stride) for _, stride in runs), reverse=True), 1]:
            inner = math.gcd(size, stride)
            frame.append(size // inner)
            size = inner
        yield base, tuple(size for size in frame if size > 1)


def _fit(layout: Layout, base: int, frame: Shape) -> _Box | None:
    units, rank = _strides(frame), len(layout.shape)
    starts = [(layout.offset - base) // unit % size for unit, size in zip(units, frame, strict=True)]
    box = _Box(base, frame, starts, [1] * len(frame), [1] * len(frame), {}, [])
    lows, highs = list(starts), list(starts)
    for at, (count, stride) in enumerate(_runs(layout)):
        if count == 1 or not stride:
            continue
        axis = next((k for k, unit in enumerate(units) if unit <= abs(stride) and frame[k] > 1), None)
        if axis is None or stride % units[axis] or (at < rank and axis in box.axes.values()):
            return None
        step = stride // units[axis]
        (highs if step > 0 else lows)[axis] += step * (count - 1)
        if at < rank:
            box.axes[at], box.counts[axis], box.steps[axis] = axis, count, step
            box.starts[axis] += min(0, step * (count - 1))
        else:
            box.moves.append((axis, step, layout.moves[at - rank].index))
    inside = all(low >= 0 and high < size for low, high, size in zip(lows, highs, frame, strict=True))
    return box if inside and layout.offset - base < math.prod(frame) else None


def _box(layout: Layout, shape: Shape) -> _Box | None:
    return next(filter(None, (_fit(layout, *frame) for frame in _frames(layout, shape))), None)


def _addresses(x: Tensor, layout: Layout) -> Tensor:
    total = x.wrap(x.b.full(layout.offset, DType.I64, layout.shape))
    for axis, stride in enumerate(layout.strides):
        total += t.iota(x.b, DType.I64, layout.shape, axis) * stride
    for move in layout.moves:
        total += move.index * move.stride
    return total


def read(x: Tensor, layout: Layout) -> Tensor:
    if 0 in layout.shape:
        return x.wrap(x.b.full(0, x.dtype, layout.shape))
    if layout.shape == x.shape and layout == Layout.dense(x.shape):
        return x
    box = _box(layout, x.shape)
    if box is None:
        return gather(x.reshape((x.value.type.size,)), [_addresses(x, layout)], (0,))
    part = box.cut(box.framed(x))
    for axis, step in enumerate(box.steps):
        part = part.slice(axis, 0, part.shape[axis], abs(step))
        part = part.reverse(axis) if step < 0 else part
    moving = list(box.axes.values())
    if moving != sorted(moving):
        part = part.transpose((*moving, *(axis for axis in range(part.rank) if axis not in moving)))
    stored = tuple(size if axis in box.axes else 1 for axis, size in enumerate(layout.shape))
    return part.reshape(stored).broadcast(layout.shape, tuple(range(len(stored))))


def write(x: Tensor, layout: Layout, update: Tensor) -> Tensor:
    """The buffer's new contents."""
    if 0 in layout.shape:
        return x
    if layout.shape == x.shape and layout == Layout.dense(x.shape):
        return update
    box, flat = _box(layout, x.shape), (x.value.type.size,)
    size = update.value.type.size
    if box is None or math.prod(box.counts) != size or math.prod(box.extents) > _SPARSEST_BOX * size:
        return scatter(x.reshape(flat), [_addresses(x, layout)], (0,), update).reshape(x.shape)
    moving = sorted(box.axes, key=box.axes.__getitem__)
    if moving != sorted(moving):
        update = update.transpose((*moving, *(axis for axis in range(update.rank) if axis not in moving)))
    update = update.reshape(tuple(box.counts))
    for axis, step in enumerate(box.steps):
        update = update.reverse(axis) if step < 0 else update
    framed = box.framed(x)
    if update.shape != box.extents:
        update = _interleaved(update, box.cut(framed), box.steps)
    new = _updated(framed, update, box.corner(x))
    if new.value.type.size < flat[0]:
        new = _updated(x.reshape(flat), new.reshape((new.value.type.size,)), [x.b.full(box.base, DType.I64)])
    return new.reshape(x.shape)


def _updated(x: Tensor, update: Tensor, corner: list[Value]) -> Tensor:
    if update.shape == x.shape:
        return update
    return x.wrap(x.b.add(ops.DynamicUpdateSlice(), x.value, update.value, *corner))


def _interleaved(update: Tensor, old: Tensor, steps: list[int]) -> Tensor:
    """`old`, with the update at every so many of its elements."""
    b, zeros, gaps = old.b, (0,) * old.rank, tuple(abs(step) - 1 for step in steps)
    spread = b.add(ops.Pad(zeros, zeros, gaps), update.value, b.full(0, old.dtype))
    hit = old.wrap(b.full(True, DType.BOOL, old.shape))
    for axis, gap in enumerate(gaps):
        if gap:
            hit &= counting(b, old.shape, axis) % (gap + 1) == 0
    return t.where(hit, old.wrap(spread), old)
