"""Results whose sizes the data decides: selection by a mask, unique values and repetition.

In a loop or a branch, pass `is_local`, as for `Builder.define_size`.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import splat
from tensorweld.ir.types import DType, Shape
from tensorweld.library import arrays, loops
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor

_SHORT_FORMULA: Final = 3
_GROUP: Final = 8
# For each byte, the places of its ones, and then those of its zeros.
_PLACES: Final = np.argsort(~np.arange(1 << _GROUP)[:, None] >> np.arange(_GROUP) & 1, kind="stable")


class Mask:
    """The true elements of a boolean tensor, in row-major order. All that it selects has one `size`."""

    def __init__(self, mask: Tensor, is_local: bool = False, size: int | None = None) -> None:
        """Give the `size` if an equal mask already has one."""
        self.shape: Shape = mask.shape
        length = math.prod(mask.shape)
        self._ones = arrays.flat(mask).astype(arrays.index_dtype(length))
        if size is None:
            size = mask.b.define_size(self._ones.sum((0,)).value, length, is_local=is_local)
        self.size: int = size

    def positions(self) -> Tensor:
        """Those of the true elements in the flattened mask.

        Each group of the mask looks its own up in a table, and writes a whole group's worth, so nothing
        branches. The next group writes over those that were not needed.
        """
        ones, groups = self._ones, self._ones.shape[0] // _GROUP + 1
        flags = ones.pad(0, 0, groups * _GROUP - ones.shape[0]).reshape((groups, _GROUP))
        codes = (flags << t.iota(ones.b, ones.dtype, flags.shape, 1)).sum((1,))
        counts = codes.wrap(ones.b.apply(Fn.POPCOUNT, codes.value))
        table = ones.wrap(ones.b.constant(_PLACES.astype(ones.dtype.numpy)))
        found = arrays.take(table, codes, 0) + t.iota(ones.b, ones.dtype, flags.shape, 0) * _GROUP
        room = ones.wrap(ones.b.full(0, ones.dtype, (self.size + _GROUP,)))
        starts = arrays.cumulative(Fn.ADD, counts, 0) - counts
        return arrays.scatter_spans(room, starts, found).slice(0, 0, self.size)

    def coordinates(self) -> list[Tensor]:
        """An i64 vector for each axis of the mask."""
        rest, found = self.positions(), []
        for size in self.shape[:0:-1]:
            found.append(rest % size)
            rest = rest / size
        return [each.astype(DType.I64) for each in (rest, *found[::-1])][: len(self.shape)]

    def select(self, x: Tensor, axis: int = 0) -> Tensor:
        """`x[..., mask]`, where the mask has the shape of the axes from `axis` on. Those become one."""
        x = x.reshape((*x.shape[:axis], *self._ones.shape, *x.shape[axis + len(self.shape) :]))
        positions = self.positions()
        computed = _computed_at(x.value, positions, _SHORT_FORMULA) if x.rank == 1 else None
        return arrays.take(x, positions, axis) if computed is None else x.wrap(computed)


def _computed_at(x: Value, positions: Tensor, depth: int) -> Value | None:
    """A vector that is a short formula of its positions need not be stored in order to be gathered from."""
    b, op = positions.b, x.node and x.node.op
    if isinstance(op, ops.Iota):
        return positions.astype(x.dtype).value
    if (number := splat(x)) is not None:
        return b.full(number, x.dtype, positions.shape)
    if not depth or not isinstance(op, ops.Elementwise):
        return None
    operands = [_computed_at(each, positions, depth - 1) for each in x.operands]
    found = [each for each in operands if each is not None]
    return b.add(op, *found) if len(found) == len(operands) else None


def nonzero(x: Tensor, is_local: bool = False) -> list[Tensor]:
    """The i64 coordinates of the elements that are not zero: a vector for each axis."""
    return Mask(x if x.dtype is DType.BOOL else x != 0, is_local).coordinates()


def compress(x: Tensor, mask: Tensor, axis: int = 0, is_local: bool = False) -> Tensor:
    return Mask(mask, is_local).select(x, axis)


def repeat(x: Tensor, counts: Tensor, axis: int, total: int | None = None) -> Tensor:
    """Each slice along the axis as often as the vector `counts` says. A negative count is taken for 0.

    `total` is their sum, if the caller knows it. In a loop or a branch it must.
    """
    counts = t.maximum(counts.astype(DType.I64), 0)
    size = x.b.define_size(counts.sum((0,)).value, None) if total is None else total
    # An element's source is the number of slices that have ended by its place.
    none, ends = x.wrap(x.b.full(0, DType.I64, (size,))), arrays.cumulative(Fn.ADD, counts, 0)
    ended = arrays.scatter(none, [ends], (0,), ends.like(1), Fn.ADD)
    return arrays.take(x, arrays.cumulative(Fn.ADD, ended, 0), axis)


class Unique(NamedTuple):
    """All but the values are i64 vectors. What the program does not use is not computed."""

    values: Tensor
    indices: Tensor  # Where each value first occurs.
    inverse: Tensor  # For each slice of the operand, the place of its value.
    counts: Tensor


def runs(x: Tensor, axis: int = 0, equal_nan: bool = False, is_local: bool = False) -> Unique:
    """One of each run of equal neighbouring slices along the axis."""
    length, places = x.shape[axis], arrays.counting(x.b, (x.shape[axis],))
    earlier = x.pad(axis, 1, -1)
    differs = x != earlier
    if equal_nan and (x.dtype.is_float or x.dtype.is_complex):
        differs = differs & ~(t.is_nan(x) & t.is_nan(earlier))
    if x.rank > 1:
        differs = differs.reduce(Fn.OR, tuple(each for each in range(x.rank) if each != axis))
    is_first = differs | (places == 0)
    firsts = Mask(is_first, is_local)
    starts = firsts.positions().astype(DType.I64)
    inverse = arrays.cumulative(Fn.ADD, is_first.astype(places.dtype), 0).astype(DType.I64) - 1
    return Unique(firsts.select(x, axis), starts, inverse, starts.pad(0, -1, 1, length) - starts)


def unique(
    x: Tensor, axis: int = 0, equal_nan: bool = True, is_sorted: bool = True, is_local: bool = False
) -> Unique:
    """The distinct slices along the axis: in rising order with NaN last, or else as they first occur."""
    ordered, order = _sorted_slices(x, axis)
    values, starts, places, counts = runs(ordered, axis, equal_nan, is_local)
    indices = arrays.take(order, starts, 0)
    inverse = arrays.scatter(order.like(0), [order], (0,), places)
    if is_sorted:
        return Unique(values, indices, inverse, counts)
    indices, met = arrays.sort_with_positions(indices, 0)
    # This is as long as the operand, so that it is empty only if there is nothing to look up.
    ranks = arrays.scatter(order.like(0), [met], (0,), t.iota(x.b, DType.I64, met.shape))
    inverse = arrays.take(ranks, inverse, 0)
    return Unique(arrays.take(x, indices, axis), indices, inverse, arrays.take(counts, met, 0))


def _sorted_slices(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The slices in lexicographic order, and the i64 position that each came from."""
    if x.rank == 1 and not x.dtype.is_complex:
        return arrays.sort_with_positions(x, 0)
    rows = arrays.move_axis(x, axis, 0)
    rows = rows.reshape((rows.shape[0], math.prod(rows.shape[1:])))
    parts = [t.imag(rows), t.real(rows)] if x.dtype.is_complex else [rows]
    order = t.iota(x.b, DType.I64, rows.shape[:1])
    if not arrays.is_empty(rows.shape) and rows.shape[1]:
        last = loops.counter(x, rows.shape[1] - 1)
        _, order = loops.loop_while(lambda column, *_: column >= 0, _by_column, [last, order], parts)
    return arrays.take(x, order, axis), order


def _by_column(column: Tensor, order: Tensor, *parts: Tensor) -> list[Tensor]:
    """One step of a radix sort."""
    for part in parts:
        order = arrays.sort(arrays.take(loops.read(part, 1, column), order, 0), 0, order)[1]
    return [column - 1, order]
