"""Reads runs of neighbouring elements as slices, which need no gather instruction.

x[:, [1, 2, ..., n - 1, 0]]   ->   concatenate(x[:, 1:], x[:, :1])
"""

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value

_MOST_RUNS = 4  # A concatenation of more pieces is not inlined.
_LEAST_INDICES = 32


def gather_as_slices(b: Builder, op: ops.Gather, x: Value, indices: Value) -> Value | None:
    """For constant indices along the last axis. Along another, whole rows are read at once already."""
    last = x.rank - 1
    if not isinstance(indices.op, ops.Constant) or not x.type.is_static or op.axes.operand_batch:
        return None
    if op.axes.indexed != (last,) or op.axes.collapsed != (last,) or op.axes.window != tuple(range(last)):
        return None
    (result,) = op.infer([x.type, indices.type], ())
    if indices.type.size < _LEAST_INDICES or result.shape != (*x.shape[:-1], indices.type.size):
        return None
    given = indices.op.array.reshape(-1)
    if not x.type.size or int(given.min()) < 0 or int(given.max()) >= x.shape[-1]:
        return None
    places = given.astype(np.int64)
    breaks = np.flatnonzero(np.diff(places) != 1) + 1
    if len(breaks) >= _MOST_RUNS:
        return None
    runs = [b.slice_axis(x, last, int(run[0]), int(run[-1]) + 1) for run in np.split(places, breaks)]
    return b.add(ops.Concatenate(last), *runs)
