"""Gives a long scatter a loop that threads can share. Shapes alone decide how, so threads change no bit.

Neither way trusts the indices: they may be in any order, and out of range.
"""

import math
from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity, monoid
from tensorweld.ir.sizes import estimate, most
from tensorweld.ir.types import DType, other_axes, pick
from tensorweld.library.tensor import Tensor

_LEAST_UPDATES = 1 << 15  # Elements, or vectors of them.
_MOST_TASKS = 16
_LEAST_HITS = 3  # Updates for each element of the target. With fewer, even two copies do not pay.
_HITS_PER_COPY = 8
_COPIES_BYTES = 32 << 20
_GAP_BYTES = 256  # Between small copies, so that no two threads write to neighbouring cache lines.
_SMALL_BYTES = 16 << 10
_LINE_BYTES = 64  # Each band reads every index, so a window must give it this much work in return.


def lower_scatter(
    b: Builder, op: ops.Scatter, operands: Sequence[Value], body: Graph, exact: bool, may_copy: bool
) -> Sequence[Value] | None:
    target, updates = operands[0].type.typical, operands[-1].type.typical
    window = math.prod(pick(updates.shape, op.axes.window))
    work = updates.size // max(min(window, _LINE_BYTES // target.dtype.itemsize), 1)
    if work < _LEAST_UPDATES or not target.size or not op.axes.indexed:
        return None
    if math.prod(pick(target.shape, op.axes.operand_batch)) > 1:
        return None  # Threads can share the batch.
    bands = _bands(op.axes, target.shape, updates.rank, window * target.dtype.itemsize)
    fn, hits = monoid(body), updates.size // target.size
    if fn and may_copy and hits >= _LEAST_HITS and _may_reorder(fn, target.dtype, exact):
        affordable = _COPIES_BYTES // most(operands[0].type.nbytes)  # A symbolic target may grow.
        wanted = max(min(hits // _HITS_PER_COPY, affordable), 2)
        copies = min(wanted, _COPIES_BYTES // target.nbytes, _MOST_TASKS)
        if copies >= (2 if bands < 2 else _MOST_TASKS // 2):
            x, indices, updated = (Tensor(b, operand) for operand in operands)
            return _privatised(op.axes, fn, x, indices, updated, body, 1 << copies.bit_length() - 1)
    return b.node(ops.BandedScatter(op.axes, bands), operands, [body]) if bands > 1 else None


def _may_reorder(fn: Fn, dtype: DType, exact: bool) -> bool:
    if not dtype.is_float:
        return True
    return dtype in (DType.F32, DType.F64) and (
        fn in (Fn.MAXIMUM, Fn.MINIMUM) or (fn is Fn.ADD and not exact)
    )


def _bands(axes: ops.IndexAxes, shape: Sequence[int], rank: int, window_bytes: int) -> int:
    """Only for updates that are whole rows, each of which goes to one place along the first indexed axis."""
    is_last = axes.window == tuple(range(rank - len(axes.window), rank))
    if not is_last or len(axes.window) == rank or axes.operand_batch or axes.indexed[0] not in axes.collapsed:
        return 1
    bands = min(2 * (window_bytes // _LINE_BYTES), shape[axes.indexed[0]], _MOST_TASKS)
    return 1 << max(bands, 1).bit_length() - 1


def _privatised(
    axes: ops.IndexAxes, fn: Fn, x: Tensor, indices: Tensor, updates: Tensor, body: Graph, copies: int
) -> Sequence[Value] | None:
    """Each part of the updates goes into a copy of its own, and the copies are then combined.

    x.at[i[n]].add(u[n])  ->  x + sum(zeros[copies, m].at[copy, i[copies, n / copies]].add(u), axis 0)
    """
    b, positions = x.b, other_axes(updates.rank, axes.window)
    cuttable = [
        k for k, axis in enumerate(positions) if estimate(updates.shape[axis]) >= _MOST_TASKS * copies
    ]
    if not cuttable:
        return None
    cut = (indices, cuttable[0] + (cuttable[0] >= axes.vector)), (updates, positions[cuttable[0]])
    length, padded = updates.shape[cut[1][1]], axes.indexed[0]
    whole = length // copies * copies
    # An update that lands in the gap is out of range, and is dropped with it.
    shape, is_small = list(x.shape), x.value.type.typical.nbytes <= _SMALL_BYTES
    row_bytes = most(math.prod(pick(x.shape, other_axes(x.rank, (padded,))))) * x.dtype.itemsize
    shape[padded] += -(-_GAP_BYTES // row_bytes) if is_small else 0
    neutral = identity(fn, x.dtype)
    parts = [_in_parts(each.slice(axis, 0, whole), axis, copies).value for each, axis in cut]
    (private,) = b.node(
        ops.UnorderedScatter(_batched(axes)), [b.full(neutral, x.dtype, (copies, *shape)), *parts], [body]
    )
    total = b.reduce(fn, b.slice_axis(private, padded + 1, 0, x.shape[padded]), b.constant(neutral), (0,))
    total = b.apply(fn, x.value, total)
    if not length % copies:
        return [total]
    return b.node(
        ops.Scatter(axes), [total, *(y.slice(axis, whole, length).value for y, axis in cut)], [body]
    )


def _in_parts(x: Tensor, axis: int, count: int) -> Tensor:
    """Cuts an axis into equal parts, which a new first axis counts."""
    parts = x.reshape((*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))
    return parts.transpose((axis, *other_axes(parts.rank, (axis,))))


def _batched(axes: ops.IndexAxes) -> ops.IndexAxes:
    """With a new first axis on the target, the indices and the updates."""
    names = "window", "collapsed", "indexed", "operand_batch", "indices_batch"
    window, collapsed, indexed, own, theirs = (tuple(k + 1 for k in getattr(axes, name)) for name in names)
    return ops.IndexAxes(window, collapsed, indexed, axes.vector + 1, (0, *own), (0, *theirs))
