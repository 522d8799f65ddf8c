"""Sorts become bitonic networks. A block runs the steps within its part of a row in shared memory.

The steps that reach further pair elements at the same place in different parts. So with the parts as the rows
of a matrix, they merge its columns.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorweld.backends.gpu.target import Gpu
from tensorweld.errors import LimitError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import Axes, DType, Shape, TensorType, other_axes, pick
from tensorweld.library.tensor import Tensor, where
from tensorweld.passes.lower.sort import stable_order, take, with_number
from tensorweld.passes.lower.windows import padded_along

_LONGEST_PART = 2048
_SIDE_BY_SIDE = 16  # Columns that a block merges at once, so that it reads runs of memory.
_LESS = ops.Compare(Direction.LT)


@dataclass(frozen=True, slots=True)
class Sorter:
    gpu: Gpu

    def least(self, b: Builder, op: ops.LowestK, keys: Value) -> Value:
        if keys.dtype.is_float:  # These are above zero, so their bits are in the same order.
            return b.add(ops.Bitcast(keys.dtype), self.least(b, op, b.add(ops.Bitcast(DType.I64), keys)))
        scalars = [TensorType(keys.dtype)] * 2
        less = b.region(
            scalars, lambda inner, *pair: [inner.add(_LESS, *(_tied(inner, x, op.ties) for x in pair))]
        )
        if op.ties:
            return self.stably(b, op.axis, [keys], less)[0]
        axis, before, after = op.axis, keys.shape[: op.axis], keys.shape[op.axis + 1 :]
        part, greatest = self._part_length(b, [keys]), b.full(keys.dtype.limits[1], keys.dtype)
        while 4 * op.count <= part < keys.shape[axis]:  # Only the least of each part can be the least of all.
            parts = _in_parts(
                b, padded_along(b, keys, greatest, axis, 0, -keys.shape[axis] % part), axis, part
            )
            best = b.slice_axis(b.node(ops.Bitonic(axis + 1), [parts], [less])[0], axis + 1, 0, op.count)
            keys = b.reshape(best, (*before, best.shape[axis] * op.count, *after))
        (ordered,) = self._network(b, axis, [_filled(b, keys, greatest, axis)], less)
        return b.slice_axis(ordered, axis, 0, op.count)

    def stably(self, b: Builder, axis: int, operands: Sequence[Value], comparator: Graph) -> list[Value]:
        """Positions go along, to break ties and to send the padding to the end."""
        length = operands[0].shape[axis]
        filled = [_filled(b, x, b.full(1, x.dtype), axis) for x in operands]
        positions = b.add(ops.Iota(TensorType(DType.I32, filled[0].shape), axis))

        def before(b: Builder, *pairs: Value) -> list[Value]:
            *elements, first, second = pairs
            (ahead,) = b.inline(comparator, elements)
            (behind,) = b.inline(comparator, [elements[k ^ 1] for k in range(len(elements))])
            earlier = b.add(_LESS, first, second)
            by_value = b.apply(Fn.OR, ahead, b.apply(Fn.AND, earlier, b.apply(Fn.NOT, behind)))
            both_real = b.add(_LESS, b.apply(Fn.MAXIMUM, first, second), b.full(length, DType.I32))
            return [b.add(ops.Select(), both_real, by_value, earlier)]

        total = b.region([*comparator.parameter_types, *[TensorType(DType.I32)] * 2], before)
        *ordered, _ = self._network(b, axis, [*filled, positions], total)
        return [b.slice_axis(x, axis, 0, length) for x in ordered]

    def _part_length(self, b: Builder, operands: Sequence[Value]) -> int:
        """The longest row that one block sorts."""
        room = self.gpu.shared_bytes // 2 // sum(x.dtype.itemsize for x in operands)
        if room < 2 * self.gpu.usual_threads:
            problem = f"a sort of {len(operands)} arrays does not fit the device's shared memory"
            raise LimitError(
                problem, where=b.where, fix="sort the keys with their positions, and gather the rest"
            )
        return min(_LONGEST_PART, 1 << room.bit_length() - 1)

    def _network(self, b: Builder, axis: int, operands: Sequence[Value], before: Graph) -> Sequence[Value]:
        length, part = operands[0].shape[axis], self._part_length(b, operands)
        if length <= part:
            return b.node(ops.Bitonic(axis), operands, [before]) if length > 1 else operands
        operands = _in_blocks(b, axis, operands, before, part, 1, merging=False)
        for level in range(part.bit_length() - 1, length.bit_length() - 1):
            operands, unmerged = _rising_and_falling(b, axis, operands, 1 << level), 2 << level
            while unmerged > 1:
                steps = unmerged if unmerged <= part else min(unmerged // part, max(2, part // _SIDE_BY_SIDE))
                unmerged //= steps
                operands = _in_blocks(b, axis, operands, before, steps, unmerged, merging=True)
        return operands


def _tied(b: Builder, key: Value, ties: ops.Ties) -> Value:
    for low, high in ties:
        within = b.add(ops.Compare(Direction.LE), key, b.full(high, key.dtype))
        key = b.add(ops.Select(), within, with_number(b, Fn.MINIMUM, key, low), key)
    return key


def _filled(b: Builder, x: Value, fill: Value, axis: int) -> Value:
    """Up to a power of two."""
    length = x.shape[axis]
    return padded_along(b, x, fill, axis, 0, (1 << (length - 1).bit_length()) - length)


def _in_parts(b: Builder, x: Value, axis: int, part: int) -> Value:
    return b.reshape(x, (*x.shape[:axis], x.shape[axis] // part, part, *x.shape[axis + 1 :]))


def _rising_and_falling(b: Builder, axis: int, operands: Sequence[Value], run: int) -> list[Value]:
    """Reverses every second run."""
    places = Tensor(b, b.add(ops.Iota(TensorType(DType.I32, operands[0].shape), axis)))
    mirrored = where((places & run) == 0, places, places ^ (run - 1))
    return [take(b, x, mirrored.value, axis) for x in operands]


def _in_blocks(
    b: Builder, axis: int, operands: Sequence[Value], before: Graph, length: int, stride: int, merging: bool
) -> list[Value]:
    """Sorts each `length` elements that are `stride` apart."""
    shape = operands[0].shape
    cut = *shape[:axis], shape[axis] // length // stride, length, stride, *shape[axis + 1 :]
    parts = b.node(ops.Bitonic(axis + 1, merging), [b.reshape(x, cut) for x in operands], [before])
    return [b.reshape(x, shape) for x in parts]


# Many updates that may collide are sorted by where they go, so that one thread can take each run in order.
#
# No atomics are used, and so a sum has the same bits every time.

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
