"""Indexing. Slices and scalars give a view, and arrays of integers then gather from it or scatter to it."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorweld.analysis.ranges import distance, value_range
from tensorweld.errors import BadIndexError, ShapeError
from tensorweld.ir.guards import Guards
from tensorweld.ir.ops import DefineSize, Fault, Fn
from tensorweld.ir.sizes import Size, ceiling, same, split, symbols_in
from tensorweld.ir.types import Array, DType, Shape
from tensorweld.library import tensor as t
from tensorweld.library.arrays import (
    broadcast_shapes,
    broadcast_to,
    clip,
    from_end,
    gather,
    is_empty,
    scatter,
    with_rank,
)
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.array import Traced, fresh, scalar
from tensorweld.numpy.conversion import as_array, fitted, handles, is_symbolic, known, tensor
from tensorweld.numpy.layout import Layout, Move
from tensorweld.numpy.lengths import selecting, sliced
from tensorweld.numpy.scalars import as_stored
from tensorweld.numpy.selection import Selection, assign_selected
from tensorweld.numpy.sizes import axis_text, decided, is_assumed, is_implied
from tensorweld.numpy.trace import active


@dataclass(slots=True)
class Index:
    """A key, split into the view that it makes and the arrays that then index that view."""

    view: Traced
    arrays: dict[int, Traced]  # By the view's axis. A traced mask has the first of those that it covers.
    place: int  # Where the arrays' shape goes in the result.
    is_scalar: bool
    is_copy: bool

    @property
    def mask(self) -> Traced | None:
        return next((x for x in self.arrays.values() if x.dtype.kind == "b"), None)

    def positions(self) -> list[Tensor]:
        try:
            shape = broadcast_shapes(*(x.shape for x in self.arrays.values()))
        except ShapeError:
            shapes = " ".join(str(x.shape) for x in self.arrays.values())
            raise BadIndexError(
                f"indexing arrays could not be broadcast together with shapes {shapes}"
            ) from None
        return [broadcast_to(checked(x, self.view.shape[axis]), shape) for axis, x in self.arrays.items()]

    def result_shape(self, positions: Shape) -> Shape:
        rest = [size for axis, size in enumerate(self.view.shape) if axis not in self.arrays]
        return (*rest[: self.place], *positions, *rest[self.place :])


def checked(index: Traced, size: int) -> Tensor:
    """Positions from 0 up. The call fails if one is out of range."""
    if index.is_concrete and decided(lambda: _are_inside(index.concrete(), size), False):
        values = index.concrete().astype(np.int64)
        if isinstance(size, Size):
            return from_end(tensor(values), size) if (values < 0).any() else tensor(values)
        return tensor(np.where(values < 0, values + size, values))
    trace, x = active(), tensor(index)
    if not is_empty(index.shape) and decided(lambda: not size and index.size > 0, False):
        raise BadIndexError("an index is out of bounds for an axis with size 0")
    if _is_inside(index, x, size):
        return x
    least, greatest = value_range(x.value, trace.ranges)
    x = x.astype(DType.I64)
    x = t.where(x < 0, x + size, x) if least < 0 else x
    # Checked last, so that LLVM can drop the clamps that follow.
    if not (is_implied(size + least) and is_implied(size - 1 - greatest)):
        trace.require((x >= 0) & (x < size), Fault.INDEX, f"an index is out of bounds for {axis_text(size)}")
    return x


def _are_inside(values: Array, size: int) -> bool:
    for at in (int(values.max()), int(values.min())) if values.size else ():
        if not -size <= at < size:
            raise BadIndexError(f"index {at} is out of bounds for an axis with size {size}")
    return True


def _is_inside(index: Traced, x: Tensor, size: int) -> bool:
    """Whether it is sure to be from 0 to `size - 1`. A symbolic size is compared with a loop's bounds."""
    least, greatest = value_range(x.value, active().ranges)
    if least >= 0 and is_implied(size - 1 - greatest):
        return True
    if not (index.formula and active().is_nested and active().guards.places):
        return False
    at = decided(index.formula, None)
    return at is not None and is_assumed(at) and is_assumed(size - 1 - at)


def _may_shorten() -> bool:
    """Whether a slice such as `x[i : i + 3]` is cut short at the end of its array, or else must fit."""
    trace = active()
    if trace.windows is None or not Guards.current():
        return False
    return trace.windows.setdefault(trace.builder.where, True)


def _note_overruns(start: Traced, room: int, span: int) -> None:
    """Tells each loop how many of its first steps and of its last may move a slice off its array."""
    at = decided(start.formula, None) if start.formula and active().windows is not None else None
    for margin in () if at is None else (x for x in (at, room - 1 - at) if not is_assumed(x)):
        for scope in active().scope.outwards():
            for node in scope.builder.nodes:
                pace = split(margin, node.op.symbol.size)[0] if isinstance(node.op, DefineSize) else 0
                if type(pace) is int and pace:
                    scope.overruns[pace < 0] = max(scope.overruns[pace < 0], ceiling(span, abs(pace)))


def _item(item: Any) -> Any:
    """None, an Ellipsis, a slice, an int or a Traced."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, Selection):
        return _item(item.compacted())
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, list | tuple) and not item:
        item = np.empty(0, np.intp)
    x = None if isinstance(item, str) else item if isinstance(item, Traced) else as_array(item)
    if x is None or x.dtype.kind not in "biu":
        raise BadIndexError(
            "only integers, slices, `...`, None and integer or boolean arrays are valid indices"
        )
    return x


def _is_mask(item: Any) -> bool:
    return isinstance(item, Traced) and item.dtype.kind == "b"


def _width(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def parse(x: Traced, key: Any, lazily: bool = True) -> Index:
    """Unless `lazily`, a mask must be known now."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(map(_width, items))
    ellipses = sum(item is ... for item in items)
    if spare < 0 or ellipses > 1:
        problem = f"too many indices for array: array is {x.ndim}-dimensional"
        raise BadIndexError(problem if spare < 0 else "an index can only have a single ellipsis ('...')")
    picking = [at for at, item in enumerate(items) if isinstance(item, int | Traced)]
    together = not picking or picking[-1] - picking[0] == len(picking) - 1
    several = sum(isinstance(item, Traced) and (item.ndim > 0 or _is_mask(item)) for item in items) > 1
    walk = _Walk(x.layout, lazily and not several)
    for item in items if ellipses else [*items, ...]:
        walk.take(item, spare)
    place = min(walk.arrays, default=0)
    index = Index(x.viewed(walk.layout()), walk.arrays, place if together else 0, False, False)
    if index.mask is not None and index.place != place:
        return parse(x, key, lazily=False)
    index.is_scalar = not walk.shape and not ellipses
    index.is_copy = any(isinstance(item, Traced) and not item.is_scalar for item in items)
    return index


class _Walk:
    """Goes along an array's axes, and builds the layout of the view."""

    def __init__(self, source: Layout, lazily: bool) -> None:
        self._axes = list(zip(source.shape, source.strides, strict=True))
        self._lazily = lazily
        self._origin = source  # With the view's offset, shifts and moves.
        self._strides: list[int] = []
        self.shape: list[int] = []
        self.arrays: dict[int, Traced] = {}

    def layout(self) -> Layout:
        shape, strides = tuple(self.shape), tuple(self._strides)
        return (
            Layout(shape, strides) if is_empty(shape) else replace(self._origin, shape=shape, strides=strides)
        )

    def _keep(self, size: int, stride: int) -> None:
        self.shape.append(size)
        self._strides.append(stride)

    def take(self, item: Any, spare: int) -> None:
        if item is None:
            self._keep(1, 0)
        elif item is ...:
            for _ in range(spare):
                self._keep(*self._axes.pop(0))
        elif _is_mask(item):
            self._mask(item)
        elif isinstance(item, slice):
            self._slice(item, *self._axes.pop(0))
        elif isinstance(item, Traced) and item.ndim:
            self.arrays[len(self.shape)] = item
            self._keep(*self._axes.pop(0))
        else:
            self._element(item, *self._axes.pop(0))

    def _element(self, item: Any, size: int, stride: int) -> None:
        at = item.size_value if is_symbolic(item) else operator.index(item)
        if at is None or (is_inside := decided(lambda: 0 <= at < size or -size <= at < 0, None)) is None:
            index = item if isinstance(item, Traced) else scalar(tensor(item))
            self._move(index, checked(index, size), stride, size)
        elif is_inside:
            self._origin = self._origin.shifted(at + size if at < 0 else at, stride)
        else:
            raise BadIndexError(f"index {at} is out of bounds for an axis with size {size}")

    def _move(self, index: Traced, x: Tensor, stride: int, count: int) -> None:
        x = Tensor(x.b, x.value).astype(DType.I64)
        x = x if _is_inside(index, x, count) else clip(x, 0, count - 1)
        self._origin = replace(self._origin, moves=(*self._origin.moves, Move(x, stride, count)))

    def _mask(self, mask: Traced) -> None:
        covered, self._axes = self._axes[: mask.ndim], self._axes[mask.ndim :]
        if (shape := tuple(size for size, _ in covered)) != mask.shape:
            raise BadIndexError(f"a boolean index of shape {mask.shape} does not match the array's {shape}")
        if self._lazily and not mask.is_concrete:
            self.arrays[len(self.shape)] = mask
        else:
            if mask.is_knowable:
                found = map(as_array, np.nonzero(np.atleast_1d(mask.known(""))))
            else:
                found = map(fresh, selecting(fresh(with_rank(mask.read(), 1))).coordinates())
            self.arrays.update(enumerate(found, len(self.shape)))
            covered = covered or [(1, 0)]
        for size, stride in covered:
            self._keep(size, stride)

    def _slice(self, item: slice, size: int, stride: int) -> None:
        ends = item.start, item.stop
        if any(isinstance(x, Traced) and (x.dtype.kind not in "iu" or x.ndim) for x in ends):
            raise TypeError("slice indices must be integers")
        step = 1 if item.step is None else operator.index(item.step)
        moves = all(is_symbolic(x) and x.size_value is None for x in ends)
        if (
            moves
            and (item.start.step or not item.start.is_knowable)
            and self._window(item, step, size, stride)
        ):
            return
        if isinstance(size, Size) or is_symbolic(ends):
            start, count = sliced(*ends, step, size)
        else:
            start, stop, step = known(item, "").indices(size)
            count = len(range(start, stop, step))
        self._origin = self._origin.shifted(0 if same(count, 0) else start, stride)
        self._keep(count, stride * step)

    def _window(self, item: slice, step: int, size: int, stride: int) -> bool:
        """Takes a slice that starts anywhere, if its length is fixed."""
        start, guards = tensor(item.start), active().guards
        span = decided(lambda: distance(start.value, tensor(item.stop).value), None)
        if span is None or step <= 0 or span <= 0 or not is_assumed(size - span):
            return False
        count = len(range(0, span, step))
        room = size - (count - 1) * step
        if item.start.step and item.stop.step and not symbols_in(room) - guards.places.keys():
            # Python can tell, and a slice that is cut short is traced anew.
            limit = guards.size(room) if isinstance(room, Size) else room
            if not guards.ask(guards.apply(lambda at, room: 0 <= int(at) < room, [item.start.step, limit])):
                return False
        elif not _is_inside(item.start, start, room):
            if _may_shorten():
                return False
            _note_overruns(item.start, room, span)
            start = start.astype(DType.I64)
            fits = ((start >= 0) & (start < room)) | ((start >= -size) & (start < -span))
            fix = "NumPy would shorten it, but this slice is compiled for one length; pad the array"
            active().require(fits, Fault.INDEX, f"a slice leaves {axis_text(size)}", fix)
            start = t.where(start < 0, start + size, start)
        self._move(item.start, start, stride, room)
        self._keep(count, stride * step)
        return True


@handles(operator.getitem)
def get(array: Any, key: Any) -> Any:
    x = as_array(array)
    index = parse(x, key)
    view = index.view
    if (mask := index.mask) is not None:
        return Selection(fresh(view.read()), fresh(mask.read()), index.place)
    if index.arrays:
        taken = gather(view.read(), index.positions(), tuple(index.arrays), index.place)
        plain = all(each.is_row_major for each in (view, *index.arrays.values()))
        return fresh(taken, plain and list(index.arrays) == list(range(len(index.arrays))))
    if index.is_scalar:
        return view.concrete()[()] if view.is_concrete else scalar(view.read())
    return fresh(view.read(), view.is_row_major) if index.is_copy else view


@handles(operator.setitem, writes=True)
def assign(array: Traced, key: Any, value: Any) -> None:
    if array.is_scalar:
        raise TypeError("a scalar does not support item assignment")
    if (
        _is_mask(key)
        and key.is_concrete
        and key.ndim
        and not isinstance(value, Selection)
        and not as_array(value).ndim
    ):
        key = fresh(key.read())  # Choosing is faster than scattering.
    index = parse(array, key)
    view = index.view
    if (mask := index.mask) is not None:
        if assign_selected(view, mask, index.place, value):
            return
        index = parse(array, key, lazily=False)
        view = index.view
    if isinstance(value, Selection):
        value = value.compacted()
    if index.arrays:
        combine(index, value, None)
    elif not _is_same(view, value):
        if index.is_scalar and (shape := as_array(value).shape):
            np.empty(1, view.dtype)[0] = np.broadcast_to(
                0, shape
            )  # For NumPy's error, which depends on its version.
        view.write(fitted(as_stored(value, view.dtype), view.dtype, view.shape))


def _is_same(view: Traced, value: Any) -> bool:
    """As in the last step of `a[1:] += 1`."""
    if not isinstance(value, Traced) or value.buffer is not view.buffer or not view.is_writable:
        return False
    return view.view_as == value.view_as and view.layout.is_same(value.layout)


def combine(index: Index, value: Any, fn: Fn | None) -> None:
    """Writes at the index's arrays. With no `fn`, the last value for an element wins."""
    view, positions = index.view, index.positions()
    updates = fitted(value, view.dtype, index.result_shape(positions[0].shape))
    if not is_empty(updates.shape):
        view.write(scatter(view.read(), positions, tuple(index.arrays), updates, fn, index.place))
