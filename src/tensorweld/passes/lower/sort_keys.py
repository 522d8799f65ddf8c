"""Finds the keys that a sort's comparator compares, and turns them into integers in the same order."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import splat
from tensorweld.ir.types import DType, Kind

# The narrow floats with several NaNs of each sign, which widening would merge.
_WITH_PAYLOADS = DType.F8E3M4, DType.F8E4M3, DType.F8E5M2


@dataclass(frozen=True, slots=True)
class Key:
    """Something to sort by. Without `total`, the two zeros are equal."""

    value: Value
    total: bool
    descending: bool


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


@dataclass(frozen=True, slots=True)
class Code:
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
