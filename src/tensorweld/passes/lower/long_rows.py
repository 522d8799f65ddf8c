"""On a CPU, a long row is sorted in parts that fit the cache and can be shared between threads."""

import math
from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.passes.lower.windows import padded_along

_PART_BYTES = 512 << 10  # Of a long row. A part is sorted within the second-level cache.
_MIN_PARTS = 6  # Each key is sorted twice, so fewer do not pay.
_MAX_PARTS = 64  # Finding the parts takes time in the square of their number.


def sort_in_parts(
    b: Builder, node: Node, operands: list[Value], regions: list[Graph]
) -> Sequence[Value] | None:
    if not isinstance(node.op, ops.Least):
        return None
    (keys,), axis, count, ties = operands, node.op.axis, node.op.count, node.op.ties
    length = keys.shape[axis]
    parts = min(_MAX_PARTS, -(-length * keys.dtype.itemsize // _PART_BYTES))
    if parts < _MIN_PARTS or axis != keys.rank - 1:
        return None
    size, rows = -(-length // parts), keys.shape[:-1]
    fill = b.full(math.inf if keys.dtype.is_float else keys.dtype.limits[1], keys.dtype)
    padded = padded_along(b, keys, fill, axis, 0, parts * size - length)
    kept = count if 4 * count <= size else size
    runs = b.add(ops.Least(axis + 1, kept, ties), b.reshape(padded, (*rows, parts, size)))
    runs = b.reshape(b.add(ops.Pin(ops.Placement.MATERIALISE), runs), (*rows, parts * kept))
    if kept < size:
        return [b.add(ops.Least(axis, count, ties), runs)]
    ordered = b.add(ops.Least(axis + 1, size, ties), b.add(ops.Partition(parts, ties), runs))
    return [b.slice_axis(b.reshape(ordered, runs.shape), axis, 0, count)]
