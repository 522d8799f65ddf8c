"""Sorts by keys, and top-k, become Least: a sort of plain numbers that carries nothing along.

Elements that are their own key are encoded, sorted and decoded. Otherwise each key is packed above its
position, which makes the sort stable, and the operands are gathered from the positions that come out.
"""

from collections.abc import Sequence

from tensorweld.errors import LimitError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType, other_axes
from tensorweld.passes.lower.scalar import over_tensors
from tensorweld.passes.lower.sort_keys import (
    Code,
    Key,
    before_canonical,
    compared_keys,
    unsigned,
    with_number,
)

MAX_SORTED = 1 << 30  # Positions are 32-bit.
# Packed keys are sorted as f64, because most processors lack a quick minimum of 64-bit integers. With
# the exponent raised by one, any 62 bits make a positive normal number.
_PACKED_BITS = 62
_LEAST_NORMAL = 1 << 52


def lower_top_k(b: Builder, x: Value, k: int, needs_indices: bool) -> Sequence[Value]:
    axis = x.rank - 1
    _check_length(b, x.shape[axis])
    key = unsigned(b, Key(x, total=True, descending=True))
    order = _order_of_wide(b, key, k) if key.dtype.bits == 64 else _order(b, [key], axis, k)
    if needs_indices or not Code.exists(x.dtype):
        return take(b, x, order, axis), order
    return _sort_values(b, x, Code(x.dtype, canonical=False, descending=True), axis, k), order


def lower_sort(b: Builder, axis: int, operands: Sequence[Value], comparator: Graph) -> Sequence[Value] | None:
    x, length = operands[0], operands[0].shape[axis]
    _check_length(b, length)
    if length < 2:
        return operands
    keys = compared_keys(comparator)
    if keys is None:
        return None
    if len(operands) == len(keys) == 1 and (code := _code(keys[0], comparator)):
        return [_sort_values(b, x, code, axis, length)]
    tensors = over_tensors(b, comparator, [x for x in operands for _ in range(2)])
    fields = [unsigned(b, Key(tensors[key.value], key.total, key.descending)) for key in keys]
    order = _order(b, fields, axis, length)
    return [take(b, operand, order, axis) for operand in operands]


def stable_order(b: Builder, keys: Value, limit: int) -> Value:
    """The positions that sort a row of unsigned keys, all below `limit`."""
    (length,) = keys.shape
    _check_length(b, length)
    bits = (limit - 1).bit_length() + (length - 1).bit_length()
    if bits > _PACKED_BITS:
        return _order(b, [keys], 0, length)
    return _rank(b, b.convert(keys, DType.U32 if bits < 32 else DType.U64), 0, length)


def _check_length(b: Builder, length: int) -> None:
    if length >= MAX_SORTED:
        problem = f"cannot sort {length} elements along one dimension: the limit is {MAX_SORTED - 1}"
        raise LimitError(problem, where=b.where, fix="sort the array in parts")


def _code(key: Key, comparator: Graph) -> Code | None:
    """None unless the key is the element itself."""
    dtype = key.value.dtype
    if not Code.exists(dtype):
        return None
    if key.value in comparator.parameters:
        return Code(dtype, dtype.is_float and not key.total, key.descending)
    if key.total and before_canonical(key.value) in comparator.parameters:
        return Code(dtype, True, key.descending)
    return None


def _sort_values(b: Builder, x: Value, code: Code, axis: int, count: int) -> Value:
    return code.decode(b, b.add(ops.Least(axis, count, code.ties), code.encode(b, x)))


def _order(b: Builder, keys: Sequence[Value], axis: int, count: int) -> Value:
    """The positions of the least unsigned keys, of which the first is the most significant.

    Bits that do not fit beside a position are sorted in rounds, from the least significant.
    """
    length = keys[0].shape[axis]
    position_bits, key_bits = (length - 1).bit_length(), sum(key.dtype.bits for key in keys)
    order, step = None, _PACKED_BITS - position_bits
    for low in range(0, key_bits, step):
        narrow = min(step, key_bits - low) + position_bits < 32
        digits = _digits(b, keys, low, step)
        digits = b.convert(digits, DType.U32) if narrow else digits
        digits = digits if order is None else take(b, digits, order, axis)
        moves = _rank(b, digits, axis, count if low + step >= key_bits else length)
        order = moves if order is None else take(b, order, moves, axis)
    assert order is not None
    return order


def _digits(b: Builder, keys: Sequence[Value], low: int, width: int) -> Value:
    """`width` bits from `low` up, of the keys written one after another."""
    digits, start = b.full(0, DType.U64, keys[0].shape), -low
    for key in reversed(keys):
        if -key.dtype.bits < start < width:
            shift = Fn.SHIFT_LEFT if start > 0 else Fn.SHIFT_RIGHT
            digits = b.apply(Fn.OR, digits, with_number(b, shift, b.convert(key, DType.U64), abs(start)))
        start += key.dtype.bits
    return with_number(b, Fn.AND, digits, (1 << width) - 1) if start > width else digits


def _rank(b: Builder, digits: Value, axis: int, count: int) -> Value:
    """The positions of the least digits, which leave room for a position in 31 or 62 bits."""
    shift, wide = (digits.shape[axis] - 1).bit_length(), digits.dtype.bits == 64
    positions = b.convert(b.add(ops.Iota(TensorType(DType.U32, digits.shape), axis)), digits.dtype)
    packed = b.apply(Fn.OR, with_number(b, Fn.SHIFT_LEFT, digits, shift), positions)
    packed = with_number(b, Fn.ADD, packed, _LEAST_NORMAL) if wide else packed
    least = b.add(ops.Least(axis, count), b.add(ops.Bitcast(DType.F64 if wide else DType.I32), packed))
    return with_number(
        b, Fn.AND, b.convert(b.add(ops.Bitcast(digits.dtype), least), DType.I32), (1 << shift) - 1
    )


def _order_of_wide(b: Builder, keys: Value, count: int) -> Value:
    """Rounds would sort the whole row. So this finds the last winner, then the others, and sorts those."""
    axis = keys.rank - 1
    if 4 * count > keys.shape[axis]:
        return _order(b, [keys], axis, count)
    winners = _sort_values(b, keys, Code(keys.dtype, canonical=False, descending=False), axis, count)
    last = b.reshape(b.slice_axis(winners, axis, count - 1, count), keys.shape[:-1])
    bar = b.broadcast(last, keys.shape, tuple(range(axis)))
    behind = (b.add(ops.Compare(way), keys, bar) for way in (ops.Direction.GE, ops.Direction.GT))
    chosen = _order(b, [b.apply(Fn.ADD, *(b.convert(x, DType.U8) for x in behind))], axis, count)
    return take(b, chosen, _order(b, [take(b, keys, chosen, axis)], axis, count), axis)


def take(b: Builder, x: Value, order: Value, axis: int) -> Value:
    others = other_axes(x.rank, (axis,))
    return b.add(
        ops.Gather(ops.IndexAxes((), (axis,), (axis,), x.rank, others, others), (1,) * x.rank), x, order
    )
