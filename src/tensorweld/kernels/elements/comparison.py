"""Comparisons, by IEEE 754's rules or in the total order."""

import operator
from collections.abc import Callable, Mapping
from typing import Final

from tensorweld.ir.ops import Compare, Direction
from tensorweld.ir.types import DType
from tensorweld.kernels.elements.narrow import format_of, widen
from tensorweld.kernels.loops.expr import Expr, select
from tensorweld.kernels.math.floats import signed_bits_of
from tensorweld.target.cpu import Target

_DIRECTIONS: Final[Mapping[Direction, Callable[[Expr, Expr], Expr]]] = {
    Direction.EQ: Expr.eq,
    Direction.NE: Expr.ne,
    Direction.LT: operator.lt,
    Direction.LE: operator.le,
    Direction.GT: operator.gt,
    Direction.GE: operator.ge,
}


def compare(op: Compare, x: Expr, y: Expr, dtype: DType, target: Target) -> Expr:
    holds = _DIRECTIONS[op.direction]
    if op.total:
        return holds(total_order_key(x, dtype), total_order_key(y, dtype))
    return holds(widen(x, dtype, target), widen(y, dtype, target))


def total_order_key(x: Expr, dtype: DType) -> Expr:
    """An integer that orders floats as -NaN < -inf < -0 < +0 < +inf < +NaN."""
    if dtype is DType.F8E8M0FNU:  # It has no sign.
        return x
    bits = signed_bits_of(x)
    least, greatest = bits.dtype.limits
    key = bits ^ bits >> dtype.bits - 1 & greatest
    if dtype.is_narrow_float and not format_of(dtype).has_negative_zero:
        return select(bits.eq(least), least, select(bits < 0, key + 1, key))  # The NaN goes below them all.
    return key
