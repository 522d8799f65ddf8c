"""Many updates that may collide are sorted by where they go, so that one thread can take each run in order.

No atomics are used, and so a sum has the same bits every time.
"""

import math
from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import Axes, DType, Shape, TensorType, other_axes, pick
from tensorweld.passes.lower.sort import stable_order
from tensorweld.passes.lower.sort_keys import with_number

_FEW = 32  # Up to this many updates that may collide are quicker taken one after another.


def scatter_in_runs(
    b: Builder, axes: ops.IndexAxes, operands: Sequence[Value], combiner: Graph
) -> Sequence[Value] | None:
    count = len(operands) // 2
    targets, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    shape, update_shape = targets[0].shape, updates[0].shape
    window = dict(zip(axes.window, axes.operand_window(len(shape)), strict=True))
    apart = tuple(axis for axis in axes.window if window[axis] not in axes.indexed)
    colliding = other_axes(len(update_shape), apart)
    steps = math.prod(pick(update_shape, colliding))
    if steps <= _FEW * math.prod(pick(shape, axes.operand_batch)):
        return None
    places = _places(b, axes, indices, shape, pick(update_shape, colliding), colliding)
    places = {axis: b.reshape(place, (steps,)) for axis, place in places.items()}
    order = stable_order(b, _key(b, places, shape), math.prod(shape[axis] for axis in places) + 1)

    def in_order(x: Value) -> Value:
        rows = ops.IndexAxes(tuple(range(1, x.rank)), (0,), (0,), 1)
        return b.add(ops.Gather(rows, (1, *x.shape[1:])), x, order)

    table = b.add(ops.Concatenate(1), *(b.reshape(in_order(place), (steps, 1)) for place in places.values()))
    rows = [
        b.reshape(b.transpose(x, colliding + apart), (steps, *pick(update_shape, apart))) for x in updates
    ]
    collapsed = other_axes(len(shape), tuple(window[axis] for axis in apart))
    op = ops.SortedScatter(ops.IndexAxes(tuple(range(1, 1 + len(apart))), collapsed, tuple(places), 1))
    table = b.add(ops.Pin(ops.Placement.MATERIALISE), table)
    return b.node(op, [*targets, table, *map(in_order, rows)], [combiner])


def _places(
    b: Builder, axes: ops.IndexAxes, indices: Value, shape: Shape, steps: Shape, colliding: Axes
) -> dict[int, Value]:
    """For each axis of the target that the steps move along, where each step lands. It may be outside."""
    dtype = DType.I32 if max(shape) < 1 << 30 else DType.I64
    positions = tuple(k for k, axis in enumerate(colliding) if axis not in axes.window)
    window = dict(zip(axes.operand_window(len(shape)), axes.window, strict=True))
    places = {}
    for axis, batch_axis in zip(axes.operand_batch, axes.indices_batch, strict=True):
        places[axis] = b.add(
            ops.Iota(TensorType(dtype, steps), positions[batch_axis - (batch_axis > axes.vector)])
        )
    for component, axis in enumerate(axes.indexed):
        start = indices
        if axes.vector < indices.rank:
            start = b.reshape(
                b.slice_axis(start, axes.vector, component, component + 1), pick(steps, positions)
            )
        places[axis] = b.broadcast(b.convert(_clamped(b, start, shape[axis]), dtype), steps, positions)
        if axis in window:
            offsets = b.add(ops.Iota(TensorType(dtype, steps), colliding.index(window[axis])))
            places[axis] = b.apply(Fn.ADD, places[axis], offsets)
    return places


def _clamped(b: Builder, start: Value, size: int) -> Value:
    """Only so far that a window which is outside stays outside."""
    least, greatest = start.dtype.limits
    start = with_number(b, Fn.MINIMUM, start, size) if size < greatest else start
    return with_number(b, Fn.MAXIMUM, start, -size) if -size > least else start


def _key(b: Builder, places: dict[int, Value], shape: Shape) -> Value:
    """Numbers the places. All that are outside come last."""
    count, steps = math.prod(shape[axis] for axis in places), next(iter(places.values())).shape
    key, inside = b.full(0, DType.U64, steps), b.full(True, DType.BOOL, steps)
    for axis, place in places.items():
        digit = b.convert(b.convert(place, DType.I64), DType.U64)
        key = b.apply(Fn.ADD, with_number(b, Fn.MULTIPLY, key, shape[axis]), digit)
        inside = b.apply(
            Fn.AND, inside, b.add(ops.Compare(Direction.LT), digit, b.full(shape[axis], DType.U64, steps))
        )
    return b.add(ops.Select(), inside, key, b.full(count, DType.U64, steps))
