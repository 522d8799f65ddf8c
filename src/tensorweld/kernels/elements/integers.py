"""Functions of integers and bool, with XLA's value wherever the hardware traps or is undefined.

Guards are plain selects, so LLVM drops them when the divisor or the count is a constant.
"""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Final

from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.kernels.elements.storage import known_bits
from tensorweld.kernels.loops.expr import Expr, Prim, apply, constant, maximum, minimum, select
from tensorweld.kernels.math.floats import bits_of, signed_bits_of


def _safe_divisor(x: Expr, y: Expr) -> Expr:
    """1 in place of a divisor that would trap. That gives the right result for MIN / -1."""
    traps = y.eq(0) | x.eq(x.dtype.limits[0]) & y.eq(-1) if x.dtype.is_signed else y.eq(0)
    return select(traps, 1, y)


def _quotient(x: Expr, y: Expr) -> Expr:
    divisor = _safe_divisor(x, y)
    if divisor.lanes == 1 or x.dtype.bits == 64 or known_bits(y) is not None:
        return x / divisor
    # Only floats divide a vector at a time. With bits to spare, a quotient cannot round up to an integer.
    wide, whole = (DType.F64, x.dtype) if x.dtype.bits == 32 else (DType.F32, DType.I32)
    return (x.cast(wide) / divisor.cast(wide)).cast(whole).cast(x.dtype)


def _divide(x: Expr, y: Expr) -> Expr:
    return select(y.eq(0), -1, _quotient(x, y))


def _remainder(x: Expr, y: Expr) -> Expr:
    if known_bits(y) is not None:
        return select(y.eq(0), x, x % _safe_divisor(x, y))
    return x - _quotient(x, y) * y


def _integer_power(x: Expr, y: Expr) -> Expr:
    """Squares and multiplies, once for each bit that the exponent can have."""
    result, square = constant(1, x.dtype), x
    known = known_bits(y)
    for place in range(x.dtype.bits - x.dtype.is_signed if known is None else known.bit_length()):
        result = select((y >> place & 1).ne(0), result * square, result)
        square = square * square
    if not x.dtype.is_signed:
        return result
    # 1 / x**n truncates to 0, unless x is 1 or -1.
    return select((y < 0) & abs(x).ne(1), 0, result)


def _shift_left(x: Expr, count: Expr) -> Expr:
    return select(bits_of(count) < x.dtype.bits, x << count, 0)


def _shift_right(x: Expr, count: Expr) -> Expr:
    return select(bits_of(count) < x.dtype.bits, bits_of(x) >> bits_of(count), 0).cast(x.dtype)


def _shift_right_signed(x: Expr, count: Expr) -> Expr:
    return (signed_bits_of(x) >> signed_bits_of(minimum(bits_of(count), x.dtype.bits - 1))).cast(x.dtype)


BOOL_FUNCTIONS: Final[Mapping[Fn, Callable[..., Expr]]] = {
    Fn.NOT: operator.invert,
    Fn.XOR: operator.xor,
    **dict.fromkeys((Fn.OR, Fn.ADD, Fn.MAXIMUM), operator.or_),
    **dict.fromkeys((Fn.AND, Fn.MULTIPLY, Fn.MINIMUM), operator.and_),
}

INTEGER_FUNCTIONS: Final[Mapping[Fn, Callable[..., Expr]]] = {
    Fn.ABS: abs,
    Fn.NEGATE: operator.neg,
    Fn.SIGN: lambda x: maximum(minimum(x, 1), -1),
    Fn.NOT: operator.invert,
    Fn.POPCOUNT: partial(apply, Prim.POPCOUNT),
    Fn.LEADING_ZEROS: partial(apply, Prim.CLZ),
    Fn.ADD: operator.add,
    Fn.SUBTRACT: operator.sub,
    Fn.MULTIPLY: operator.mul,
    Fn.DIVIDE: _divide,
    Fn.REMAINDER: _remainder,
    Fn.POWER: _integer_power,
    Fn.MAXIMUM: maximum,
    Fn.MINIMUM: minimum,
    Fn.AND: operator.and_,
    Fn.OR: operator.or_,
    Fn.XOR: operator.xor,
    Fn.SHIFT_LEFT: _shift_left,
    Fn.SHIFT_RIGHT: _shift_right,
    Fn.SHIFT_RIGHT_SIGNED: _shift_right_signed,
}
