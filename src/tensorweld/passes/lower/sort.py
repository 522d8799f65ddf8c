"""Sorts by keys, and top-k, become LowestK: a sort of plain numbers that carries nothing along.

Elements that are their own key are encoded, sorted and decoded. Otherwise each key is packed above its
position, which makes the sort stable, and the operands are gathered from the positions that come out.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorweld.errors import LimitError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import splat
from tensorweld.ir.sizes import estimate, least, most
from tensorweld.ir.types import DType, Kind, TensorType, other_axes
from tensorweld.passes.lower.reduce import over_tensors
from tensorweld.passes.lower.windows import padded_along

# The narrow floats with several NaNs of each sign, which widening would merge.
_WITH_PAYLOADS = DType.F8E3M4, DType.F8E4M3, DType.F8E5M2

MAX_SORTED = 1 << 30  # Positions are 32-bit.
# Packed keys are sorted as f64, because most processors lack a quick minimum of 64-bit integers. With
# the exponent raised by one, any 62 bits make a positive normal number.
_PACKED_BITS = 62
_LEAST_NORMAL = 1 << 52


@dataclass(frozen=True, slots=True)
class Key:
    """Something to sort by. Without `total`, the two zeros are equal."""

    value: Value
    total: bool
    descending: bool


@dataclass(frozen=True, slots=True)
class Encoding:
    """Numbers every bit pattern of a type in sorted order, so that sorted codes give the elements back.

    With `canonical`, the order is NumPy's: the two zeros tie, and so do all NaNs, after infinity.
    """

    dtype: DType
    canonical: bool
    descending: bool

    @staticmethod
    def exists(dtype: DType) -> bool:
        return dtype.bits >= (16 if dtype.is_float else 8)

    @property
    def ties(self) -> ops.Ties:
        if not self.canonical:
            return ()
        last = self._signed.limits[1]
        ranges = (-1 - self._nans, -self._nans), (last - 2 * self._nans + 1, last)
        return tuple((~high, ~low) for low, high in ranges) if self.descending else ranges

    def encode(self, b: Builder, x: Value) -> Value:
        codes = self._signed_order(b, b.add(ops.Bitcast(self._signed), x))
        codes = with_number(b, Fn.SUBTRACT, codes, self._nans)  # Negative NaNs wrap round to the top.
        codes = b.convert(codes, DType.I64 if self.dtype.bits == 64 else DType.I32)
        return b.apply(Fn.NOT, codes) if self.descending else codes

    def decode(self, b: Builder, codes: Value) -> Value:
        codes = b.convert(b.apply(Fn.NOT, codes) if self.descending else codes, self._signed)
        codes = with_number(b, Fn.ADD, codes, self._nans)
        return b.add(ops.Bitcast(self.dtype), self._signed_order(b, codes))

    @property
    def _signed(self) -> DType:
        return DType.sized(Kind.SIGNED, self.dtype.bits)

    @property
    def _nans(self) -> int:
        """How many NaNs move from one end to the other."""
        if not self.canonical:
            return 0
        return self._signed.limits[1] - int(np.array(np.inf, self.dtype.numpy).view(self._signed.numpy))

    def _signed_order(self, b: Builder, bits: Value) -> Value:
        """Its own inverse."""
        if self.dtype.is_float:
            return _mirrored(b, bits)
        return bits if self.dtype.is_signed else with_number(b, Fn.XOR, bits, self._signed.limits[0])


def lower_top_k(b: Builder, x: Value, k: int, needs_indices: bool) -> Sequence[Value]:
    axis = x.rank - 1
    _check_length(b, x.shape[axis])
    key = unsigned(b, Key(x, total=True, descending=True))
    order = _order_of_wide(b, key, k) if key.dtype.bits == 64 else _order(b, [key], axis, k)
    if needs_indices or not Encoding.exists(x.dtype):
        return take(b, x, order, axis), order
    return _sort_values(b, x, Encoding(x.dtype, canonical=False, descending=True), axis, k), order


def lower_sort(b: Builder, axis: int, operands: Sequence[Value], comparator: Graph) -> Sequence[Value] | None:
    x, length = operands[0], operands[0].shape[axis]
    _check_length(b, length)
    if most(length) < 2:
        return operands
    keys = compared_keys(comparator)
    if keys is None:
        return None
    if len(operands) == len(keys) == 1 and (code := _encoding(keys[0], comparator)):
        return [_sort_values(b, x, code, axis, length)]
    tensors = over_tensors(b, comparator, [x for x in operands for _ in range(2)])
    fields = [unsigned(b, Key(tensors[key.value], key.total, key.descending)) for key in keys]
    order = _order(b, fields, axis, length)
    return [take(b, operand, order, axis) for operand in operands]


def stable_order(b: Builder, keys: Value, limit: int) -> Value:
    """The positions that sort a row of unsigned keys, all below `limit`."""
    (length,) = keys.shape
    _check_length(b, length)
    bits = (limit - 1).bit_length() + _position_bits(length)
    if bits > _PACKED_BITS:
        return _order(b, [keys], 0, length)
    return _rank(b, b.convert(keys, DType.U32 if bits < 32 else DType.U64), 0, length)


def compared_keys(comparator: Graph) -> list[Key] | None:
    """The values that decide a comparator, if it is `a < a' or (a == a' and (b < b' or ...))`."""
    formulas = _formulas(comparator)
    keys, test = [], comparator.results[0]
    while (last := _ordered_by(test, formulas)) is None:
        for first, rest in _either_way(test, Fn.OR):
            following = [then for tie, then in _either_way(rest, Fn.AND) if _is_tie(tie, first)]
            if following and (key := _ordered_by(first, formulas)):
                keys.append(key)
                test = following[0]
                break
        else:
            return None
    return [*keys, last]


def _either_way(x: Value, fn: Fn) -> list[tuple[Value, ...]]:
    return [x.operands, x.operands[::-1]] if x.op == ops.Apply(fn) else []


def _is_tie(test: Value, order: Value) -> bool:
    if not isinstance(order.op, ops.Compare) or set(test.operands) != set(order.operands):
        return False
    return test.op == ops.Compare(Direction.EQ, order.op.total)


def _ordered_by(test: Value, formulas: dict[Value, tuple[int, int]]) -> Key | None:
    op = test.op
    if not isinstance(op, ops.Compare) or op.direction not in (Direction.LT, Direction.GT):
        return None
    (left_sides, left), (right_sides, right) = (formulas[x] for x in test.operands)
    if left != right or {left_sides, right_sides} != {1, 2}:
        return None
    return Key(test.operands[0], op.total, (op.direction is Direction.LT) != (left_sides == 1))


def _formulas(comparator: Graph) -> dict[Value, tuple[int, int]]:
    """For each value: a bit for each side that it depends on, and a number for how it is computed."""
    numbers: dict[Hashable, int] = {}
    found = {
        x: (1 << k % 2, numbers.setdefault(k // 2, len(numbers))) for k, x in enumerate(comparator.parameters)
    }
    for node in comparator.nodes:
        sides, formulas = 0, [found[x][1] for x in node.operands]
        for x in node.operands:
            sides |= found[x][0]
        if isinstance(node.op, ops.Apply) and node.op.fn in ops.MONOIDS:
            formulas.sort()
        found[node.results[0]] = sides, numbers.setdefault((node.op, *formulas), len(numbers))
    return found


def before_canonical(key: Value) -> Value | None:
    """The x in JAX's `where(x != x, nan, where(x == 0, 0, x))`: NumPy's order, if compared totally."""
    if not isinstance(key.op, ops.Select) or not isinstance(key.operands[2].op, ops.Select):
        return None
    (is_nan, nan, _), (is_zero, zero, x) = key.operands, key.operands[2].operands
    tests = is_nan.op, is_zero.op
    if tests != (ops.Compare(Direction.NE), ops.Compare(Direction.EQ)) or is_nan.operands != (x, x):
        return None
    others = [operand for operand in is_zero.operands if operand is not x]
    if len(others) != 1 or splat(others[0]) != 0 or splat(zero) != 0 or (last := splat(nan)) is None:
        return None
    return x if np.isnan(last) and not np.signbit(last) else None


def with_number(b: Builder, fn: Fn, x: Value, number: int) -> Value:
    return b.apply(fn, x, b.full(number, x.dtype, x.shape))


def unsigned(b: Builder, key: Key) -> Value:
    """Unsigned integers, as narrow as the key, that ascend."""
    x = key.value
    if x.dtype.is_float and x.dtype.bits <= 8 and not (key.total and x.dtype in _WITH_PAYLOADS):
        x = b.convert(x, DType.F32)  # Some have no sign bit, or keep their NaN where -0 would be.
    if x.dtype.is_float and not key.total:
        x = with_number(b, Fn.ADD, x, 0)
    dtype = DType.sized(Kind.UNSIGNED, max(x.dtype.bits, 2))
    if x.dtype.is_float or x.dtype.is_signed:
        bits = b.add(ops.Bitcast(dtype), x)
        x = with_number(b, Fn.XOR, _mirrored(b, bits) if x.dtype.is_float else bits, 1 << dtype.bits - 1)
    x = b.convert(x, dtype)
    return b.apply(Fn.NOT, x) if key.descending else x


def _mirrored(b: Builder, bits: Value) -> Value:
    """Between the bits of floats and two's complement numbers in their total order, either way."""
    negative = with_number(b, Fn.SHIFT_RIGHT_SIGNED, bits, bits.dtype.bits - 1)
    return b.apply(Fn.XOR, bits, with_number(b, Fn.SHIFT_RIGHT, negative, 1))


def _check_length(b: Builder, length: int) -> None:
    if least(length) >= MAX_SORTED:
        problem = f"cannot sort {length} elements along one dimension: the limit is {MAX_SORTED - 1}"
        raise LimitError(problem, where=b.where, fix="sort the array in parts")


def _position_bits(length: int) -> int:
    """No call is made with a tensor whose symbolic size is beyond the limit."""
    return (min(most(length), MAX_SORTED) - 1).bit_length()


def _encoding(key: Key, comparator: Graph) -> Encoding | None:
    """None unless the key is the element itself."""
    dtype = key.value.dtype
    if not Encoding.exists(dtype):
        return None
    if key.value in comparator.parameters:
        return Encoding(dtype, dtype.is_float and not key.total, key.descending)
    if key.total and before_canonical(key.value) in comparator.parameters:
        return Encoding(dtype, True, key.descending)
    return None


def _sort_values(b: Builder, x: Value, code: Encoding, axis: int, count: int) -> Value:
    return code.decode(b, b.add(ops.LowestK(axis, count, code.ties), code.encode(b, x)))


def _order(b: Builder, keys: Sequence[Value], axis: int, count: int) -> Value:
    """The positions of the least unsigned keys, of which the first is the most significant.

    Bits that do not fit beside a position are sorted in rounds, from the least significant.
    """
    length = keys[0].shape[axis]
    position_bits, key_bits = _position_bits(length), sum(key.dtype.bits for key in keys)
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
    shift, wide = _position_bits(digits.shape[axis]), digits.dtype.bits == 64
    positions = b.convert(b.add(ops.Iota(TensorType(DType.U32, digits.shape), axis)), digits.dtype)
    packed = b.apply(Fn.OR, with_number(b, Fn.SHIFT_LEFT, digits, shift), positions)
    packed = with_number(b, Fn.ADD, packed, _LEAST_NORMAL) if wide else packed
    lowest = b.add(ops.LowestK(axis, count), b.add(ops.Bitcast(DType.F64 if wide else DType.I32), packed))
    return with_number(
        b, Fn.AND, b.convert(b.add(ops.Bitcast(digits.dtype), lowest), DType.I32), (1 << shift) - 1
    )


def _order_of_wide(b: Builder, keys: Value, count: int) -> Value:
    """Rounds would sort the whole row. So this finds the last winner, then the others, and sorts those."""
    axis = keys.rank - 1
    if estimate(4 * count - keys.shape[axis]) > 0:
        return _order(b, [keys], axis, count)
    winners = _sort_values(b, keys, Encoding(keys.dtype, canonical=False, descending=False), axis, count)
    spare = int(least(count) < 1)  # If there may be no winner.
    winners = padded_along(b, winners, b.full(0, keys.dtype), axis, spare, 0)
    last = b.reshape(b.slice_axis(winners, axis, count + spare - 1, count + spare), keys.shape[:-1])
    bar = b.broadcast(last, keys.shape, tuple(range(axis)))
    behind = (b.add(ops.Compare(way), keys, bar) for way in (ops.Direction.GE, ops.Direction.GT))
    chosen = _order(b, [b.apply(Fn.ADD, *(b.convert(x, DType.U8) for x in behind))], axis, count)
    return take(b, chosen, _order(b, [take(b, keys, chosen, axis)], axis, count), axis)


def take(b: Builder, x: Value, order: Value, axis: int) -> Value:
    if min(map(most, x.shape)) < 1:  # Facts about its symbols may show that it is empty.
        return b.full(0, x.dtype, order.shape)
    others = other_axes(x.rank, (axis,))
    return b.add(
        ops.Gather(ops.IndexAxes((), (axis,), (axis,), x.rank, others, others), (1,) * x.rank), x, order
    )
