"""Reads and writes a buffer through an offset and strides, as slices wherever they can be."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.sizes import (
    Size,
    estimate,
    exact_quotient,
    is_symbolic,
    multiple_of,
    quotient,
    same,
    structure,
)
from tensorweld.ir.types import Array, DType, Shape
from tensorweld.library import tensor as t
from tensorweld.library.arrays import counting, gather, is_empty, repeat, scatter
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.sizes import is_assumed, is_implied, long_axes

_SPARSEST_BOX: Final = 16  # A write that touches fewer than one element in this many is a scatter.


@dataclass(frozen=True, slots=True, eq=False)
class Move:
    """Adds `index * stride` to the offset. The index is a scalar i64 from 0 to `count - 1`."""

    index: Tensor
    stride: int
    count: int


@dataclass(frozen=True, slots=True)
class Layout:
    """Where an array's elements lie in its buffer. All is counted in elements.

    Sizes and strides may be symbolic, but the offset is an int. What is symbolic in it is kept in `shifts`,
    as counts of strides: from their sum one could not tell which axes they run along.
    """

    shape: Shape
    strides: Shape
    offset: int = 0
    moves: tuple[Move, ...] = ()
    shifts: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def dense(shape: Shape) -> "Layout":
        return Layout(shape, _strides(shape))

    @staticmethod
    def of(view: Array, memory: Array) -> "Layout":
        size = memory.itemsize
        offset = (view.ctypes.data - memory.ctypes.data) // size if view.size else 0
        return Layout(view.shape, tuple(stride // size for stride in view.strides), offset)

    @property
    def start(self) -> int:
        """The first element's place, but for the moves."""
        return self.offset + sum(count * stride for count, stride in self.shifts)

    @property
    def is_static(self) -> bool:
        return not (self.shifts or is_symbolic(self.shape) or is_symbolic(self.strides))

    def is_same(self, other: "Layout") -> bool:
        """Evidently, at every size."""
        return same(self._numbers, other._numbers) and self._moves == other._moves

    def is_whole(self, shape: Shape) -> bool:
        return same(self.shape, shape) and self.is_same(Layout.dense(shape))

    _numbers = property(lambda self: (self.shape, self.strides, self.start))
    _moves = property(lambda self: [(move.index.value, structure(move.stride)) for move in self.moves])

    def shifted(self, count: int, stride: int) -> "Layout":
        if isinstance(count * stride, Size):
            return replace(self, shifts=(*self.shifts, (count, stride)))
        return replace(self, offset=self.offset + count * stride)

    def along(self, axis: int, start: int, size: int, step: int = 1) -> "Layout":
        """With so many of one axis's elements."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, step * strides[axis]
        return replace(self.shifted(start, self.strides[axis]), shape=tuple(shape), strides=tuple(strides))

    def reshaped(self, shape: Shape, equal: Callable[[int, int], bool] = same) -> "Layout | None":
        """None if NumPy would copy, going by what `equal` says of sizes."""
        if any(equal(size, 0) for size in self.shape):
            return Layout.dense(shape)
        runs: list[tuple[int, int]] = []  # The size and stride of each group of axes that is evenly spaced.
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if not equal(size, 1):
                goes_on = runs and equal(stride, math.prod(runs[-1]))
                runs[len(runs) - bool(goes_on) :] = [
                    (runs[-1][0] * size, runs[-1][1]) if goes_on else (size, stride)
                ]
        strides, taken = [], 1
        for size in shape[::-1]:
            if len(runs) > 1 and equal(taken, runs[0][0]):
                runs, taken = runs[1:], 1
            strides.append(taken * (runs[0][1] if runs else 1))
            taken *= size
        return replace(self, shape=shape, strides=tuple(strides[::-1])) if len(runs) < 2 else None

    @property
    def is_contiguous(self) -> bool:
        axes = list(zip(self.shape, self.strides, _strides(self.shape), strict=True))
        odd = [(size, stride, dense) for size, stride, dense in axes if not same(stride, dense)]
        return all(size == 1 or stride == dense for size, stride, dense in odd) or 0 in self.shape

    def over(self, memory: Array) -> Array:
        """The view of a C-contiguous array that has this layout. It needs the values of symbolic sizes."""
        if 0 in self.shape:
            return np.empty(self.shape, memory.dtype)
        size = memory.itemsize
        strides = [stride * size for stride in self.strides]
        flat = memory.reshape(-1).view(np.uint8)
        return np.ndarray(self.shape, memory.dtype, flat, self.start * size, strides)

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
        strides = [
            stride for size, stride in zip(self.shape, self.strides, strict=True) if long_axes((size,))
        ]
        strides = [stride for stride in strides if not same(stride, 0)]
        return all(itertools.starmap(_is_outer, itertools.pairwise(strides)))

    @property
    def is_broadcast(self) -> bool:
        return is_empty(self.strides)


def _is_outer(stride: int, other: int) -> bool:
    """Whether the first is at least as long, wherever both axes have several elements."""
    factor = multiple_of(other)
    times = exact_quotient(stride, other // factor) if isinstance(other, Size) else stride
    return isinstance(times, Size) or (times is not None and abs(times) >= factor)


def _length(stride: int) -> int:
    return stride if stride >= 0 else -stride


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

    @property
    def is_sparse(self) -> bool:
        if is_symbolic(self.counts):
            return abs(math.prod(self.steps)) > _SPARSEST_BOX
        return math.prod(self.extents) > _SPARSEST_BOX * math.prod(self.counts)

    def corner(self, x: Tensor) -> list[Value]:
        starts = [x.wrap(x.b.full(start, DType.I64)) for start in self.starts]
        for axis, step, index in self.moves:
            moved = index if step == 1 else index * step
            starts[axis] = starts[axis] + moved
        return [start.value for start in starts]

    def framed(self, x: Tensor) -> Tensor:
        size = math.prod(self.frame)
        if not same(size, x.value.type.size):
            x = x.reshape((x.value.type.size,)).slice(0, self.base, self.base + size)
        return x.reshape(self.frame)

    def cut(self, framed: Tensor) -> Tensor:
        if self.moves:
            return framed.wrap(
                framed.b.add(ops.DynamicSlice(self.extents), framed.value, *self.corner(framed))
            )
        if same(self.extents, self.frame):
            return framed
        limits = tuple(map(sum, zip(self.starts, self.extents, strict=True)))
        op = ops.Slice(tuple(self.starts), limits, (1,) * len(limits))
        return framed.wrap(framed.b.add(op, framed.value))


def _runs(layout: Layout) -> list[tuple[int, int]]:
    """The count and stride of each axis and move."""
    return [*zip(layout.shape, layout.strides, strict=True), *((m.count, m.stride) for m in layout.moves)]


def _frames(layout: Layout, shape: Shape) -> Iterator[tuple[Layout, int, Shape]]:
    """With the layout from each base on. The buffer's shape comes first, so a stencil is plain slices."""
    yield layout, 0, shape
    runs = [(count, stride) for count, stride in _runs(layout) if long_axes((count,)) and not same(stride, 0)]
    lengths = sorted(
        ((count, _length(stride)) for count, stride in runs), key=functools.cmp_to_key(_outer_first)
    )
    spans = [count * stride for count, stride in lengths] or [1]
    from_lowest = replace(layout, offset=0, shifts=())
    for count, stride in runs:
        from_lowest = from_lowest.shifted(count - 1, -stride) if stride < 0 else from_lowest
    span = spans[0] if is_symbolic(spans) else max(spans)
    for inside, size in ((layout, math.prod(shape)), (from_lowest, span)):
        frame = []
        for stride in [*(stride for _, stride in lengths), 1]:
            inner = _common_factor(size, stride)
            frame.append(quotient(size, inner))
            size = inner
        yield inside, layout.start - inside.start, long_axes(tuple(frame))


def _outer_first(run: tuple[int, int], other: tuple[int, int]) -> int:
    return _is_outer(other[1], run[1]) - _is_outer(run[1], other[1])


def _common_factor(size: int, stride: int) -> int:
    return (
        math.gcd(multiple_of(size), multiple_of(stride)) if exact_quotient(size, stride) is None else stride
    )


def _step(stride: int, frame: Shape) -> tuple[int, int] | None:
    """The frame's axis that a stride runs along, and by how many of its elements."""
    for axis, unit in enumerate(_strides(frame)):
        if long_axes((frame[axis],)) and type(step := exact_quotient(stride, unit)) is int:
            return axis, step
    return None


def _starts(layout: Layout, frame: Shape) -> list[int] | None:
    starts, rest = [], layout.offset
    for unit in _strides(frame):
        start, rest = (0, rest) if isinstance(unit, Size) else divmod(rest, unit)
        starts.append(start)
    for count, stride in layout.shifts:
        if not (found := _step(stride, frame)):
            return None
        starts[found[0]] += count * found[1]
    return None if rest else starts


def _fit(layout: Layout, base: int, frame: Shape) -> tuple[_Box, list[int]] | None:
    """The box, and the margins by which it is inside the frame. None of those may be negative."""
    if (starts := _starts(layout, frame)) is None:
        return None
    box, rank = _Box(base, frame, starts, [1] * len(frame), [1] * len(frame), {}, []), len(layout.shape)
    lows, highs, margins = list(starts), list(starts), []
    for at, (count, stride) in enumerate(_runs(layout)):
        if same(count, 1) or same(stride, 0):
            continue
        if not (found := _step(stride, frame)) or (at < rank and found[0] in box.axes.values()):
            return None
        axis, step = found
        (highs if step > 0 else lows)[axis] += step * (count - 1)
        if at < rank:
            box.axes[at], box.counts[axis], box.steps[axis] = axis, count, step
            box.starts[axis] += step * (count - 1) if step < 0 else 0
            margins += [count - 1] if abs(step) > 1 else []
        else:
            box.moves.append((axis, step, layout.moves[at - rank].index))
    return box, [*margins, *lows, *(size - 1 - high for high, size in zip(highs, frame, strict=True))]


def enclosing(layout: Layout, shape: Shape) -> _Box | None:
    """For a view that runs forwards along the buffer's own axes."""
    fit = None if is_empty(shape) or is_empty(layout.shape) else _fit(layout, 0, shape)
    return fit[0] if fit and min(fit[0].steps, default=1) > 0 and all(map(is_implied, fit[1])) else None


def _box(layout: Layout, shape: Shape) -> _Box | None:
    """A frame that is sure to hold it is preferred to one that happens to in this call."""
    if is_empty(shape):
        return None
    doubtful = []
    for inside, base, frame in _frames(layout, shape):
        if fit := _fit(inside, base, frame):
            box, margins = fit[0], [*fit[1], base, math.prod(shape) - base - math.prod(frame)]
            if not (margins := [margin for margin in margins if not is_implied(margin)]):
                return box
            doubtful.append((box, margins))
    likely = (pair for pair in doubtful if all(estimate(margin) >= 0 for margin in pair[1]))
    return next((box for box, margins in likely if all(map(is_assumed, margins))), None)


def _addresses(x: Tensor, layout: Layout) -> Tensor:
    total = x.wrap(x.b.full(layout.start, DType.I64, layout.shape))
    for axis, stride in enumerate(layout.strides):
        total += t.iota(x.b, DType.I64, layout.shape, axis) * stride
    for move in layout.moves:
        total += move.index * move.stride
    return total


def read(x: Tensor, layout: Layout) -> Tensor:
    if is_empty(layout.shape):
        return x.wrap(x.b.full(0, x.dtype, layout.shape))
    if layout.is_whole(x.shape):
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
    if is_empty(layout.shape):
        return x
    if layout.is_whole(x.shape):
        return update
    box, flat = _box(layout, x.shape), (x.value.type.size,)
    if box is None or not same(math.prod(box.counts), math.prod(layout.shape)) or box.is_sparse:
        return scatter(x.reshape(flat), [_addresses(x, layout)], (0,), update).reshape(x.shape)
    moving = sorted(box.axes, key=box.axes.__getitem__)
    if moving != sorted(moving):
        update = update.transpose((*moving, *(axis for axis in range(update.rank) if axis not in moving)))
    update = update.reshape(tuple(box.counts))
    for axis, step in enumerate(box.steps):
        update = update.reverse(axis) if step < 0 else update
    framed = box.framed(x)
    if not same(update.shape, box.extents):
        update = _interleaved(update, box.cut(framed), box.steps)
    new = _updated(framed, update, box.corner(x))
    if not same(new.value.type.size, flat[0]):
        new = _updated(x.reshape(flat), new.reshape((new.value.type.size,)), [x.b.full(box.base, DType.I64)])
    return new.reshape(x.shape)


def _updated(x: Tensor, update: Tensor, corner: list[Value]) -> Tensor:
    if same(update.shape, x.shape):
        return update
    return x.wrap(x.b.add(ops.DynamicUpdateSlice(), x.value, update.value, *corner))


def _interleaved(update: Tensor, old: Tensor, steps: list[int]) -> Tensor:
    """`old`, with the update at every so many of its elements."""
    b, zeros, gaps = old.b, (0,) * old.rank, tuple(abs(step) - 1 for step in steps)
    if update.value.type.is_static:
        update = update.wrap(b.add(ops.Pad(zeros, zeros, gaps), update.value, b.full(0, old.dtype)))
    else:  # The length that a Pad gives is a formula of another form.
        for axis, gap in enumerate(gaps):
            update = repeat(update, axis, gap + 1).slice(axis, 0, old.shape[axis])
    hit = old.wrap(b.full(True, DType.BOOL, old.shape))
    for axis, gap in enumerate(gaps):
        if gap:
            hit &= counting(b, old.shape, axis) % (gap + 1) == 0
    return t.where(hit, update, old)
