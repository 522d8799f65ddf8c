"""Sorts become bitonic networks. A block runs the steps within its part of a row in shared memory.

The steps that reach further pair elements at the same place in different parts. So with the parts as the rows
of a matrix, they merge its columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorweld.errors import LimitError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor, where
from tensorweld.passes.lower.sort import take
from tensorweld.passes.lower.sort_keys import with_number
from tensorweld.passes.lower.windows import padded_along
from tensorweld.target.gpu import Gpu

_LONGEST_PART = 2048
_SIDE_BY_SIDE = 16  # Columns that a block merges at once, so that it reads runs of memory.
_LESS = ops.Compare(Direction.LT)


@dataclass(frozen=True, slots=True)
class Sorter:
    gpu: Gpu

    def least(self, b: Builder, op: ops.Least, keys: Value) -> Value:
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
