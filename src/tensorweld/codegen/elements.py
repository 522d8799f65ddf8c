"""What each elementwise op computes, as functions from loop-IR expressions to one."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import isfunction
from typing import Final

import numpy as np

from tensorweld.codegen.expr import Expr, Prim, apply, constant, maximum, minimum, select
from tensorweld.codegen.math import exact, exponential, trigonometry
from tensorweld.codegen.math.arithmetic import (
    Arithmetic,
    at_least,
    at_most,
    bits_of,
    float_of,
    mantissa_bits,
    signed_bits_of,
    with_sign_of,
)
from tensorweld.codegen.storage import format_of, known_bits, narrow, register_dtype, widen
from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.ops import Compare, Direction, Fn
from tensorweld.ir.types import DType
from tensorweld.target import Target

# Comparisons, by IEEE 754's rules or in the total order.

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


# Conversion between any two element types, with one rounding at most.


def convert(x: Expr, source: DType, wanted: DType, target: Target) -> Expr:
    if source is wanted:
        return x
    x = widen(x, source, target)
    if wanted is DType.BOOL:
        return x.ne(0)
    if wanted.is_narrow_float:
        return narrow(_to_odd_single(x), wanted, target)
    if wanted.is_integer and source.is_float:
        return _saturate(x, wanted)
    return x.cast(wanted)


def _saturate(x: Expr, wanted: DType) -> Expr:
    least, greatest = wanted.limits
    x = at_least(select(x.eq(x), x, 0.0), float(least)) if least else select(x > 0.0, x, 0.0)
    if wanted.bits <= mantissa_bits(x.dtype):  # The limit is a float, and I32 is the cheapest to cast to.
        return at_most(x, float(greatest)).cast(DType.I32 if wanted.bits < 32 else wanted).cast(wanted)
    return select(x < float(greatest + 1), x.cast(wanted), constant(greatest, wanted))


def _to_odd_single(x: Expr) -> Expr:
    """An f32 that is odd if it is inexact. So rounding it again, to fewer bits, sees no false tie."""
    if x.dtype is DType.F32 or x.dtype.bits <= 16:
        return x.cast(DType.F32)
    double = _to_odd_double(x)
    single = double.cast(DType.F32)
    size, rounded = abs(double), abs(single.cast(DType.F64))
    truncated = bits_of(single) - (rounded > size).cast(DType.U32)
    return float_of(truncated | ((rounded < size) | (rounded > size)).cast(DType.U32))


def _to_odd_double(x: Expr) -> Expr:
    if x.dtype.is_float or x.dtype.bits < 64:
        return x.cast(DType.F64)
    low = (1 << 11) - 1
    size = abs(x).cast(DType.U64) if x.dtype.is_signed else x
    return select(size < 1 << 53, x, (x | (x & low) + low) & ~low).cast(DType.F64)


# Functions of integers and bool, with XLA's value wherever the hardware traps or is undefined.
#
# Guards are plain selects, so LLVM drops them when the divisor or the count is a constant.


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


def _divide_through_doubles(fn: Fn, x: Expr, y: Expr) -> Expr:
    """The quotient or remainder of 64-bit integers, a vector at a time.

    The reciprocal is made a little too small, so no estimate is too large. The first leaves a quotient of
    under 2**17, and the second then falls short by one at most.
    """
    rest, divisor = (bits_of(abs(z)) if z.dtype.is_signed else z for z in (x, y))
    reciprocal = (1 - 2.0**-49) / maximum(divisor, 1).cast(DType.F64)
    quotient = constant(0, DType.U64)
    for _ in range(2):
        estimate = (rest.cast(DType.F64) * reciprocal).cast(DType.U64)
        quotient, rest = quotient + estimate, rest - estimate * divisor
    if fn is Fn.REMAINDER:
        size = minimum(rest, rest - divisor).cast(x.dtype)
        return select(x < 0, -size, size)
    size = select(rest < divisor, quotient, quotient + 1).cast(x.dtype)
    return select(y.eq(0), -1, select((x < 0) ^ (y < 0), -size, size))


def _suits_doubles(x: Expr, y: Expr, target: Target) -> bool:
    """Only AVX-512 converts vectors of 64-bit integers. A power of two needs only a shift."""
    is_shift = (known_bits(y) or 0).bit_count() == 1
    return x.dtype.bits == 64 and max(x.lanes, y.lanes) > 2 and target.has("avx512dq") and not is_shift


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


# Functions of f32 and f64.

# For the truth table of (a, b, mask): a & b under the mask, and a | b elsewhere.
_AND_SIGNS_OR_REST = 0xF0 & 0xCC | (0xF0 | 0xCC) & ~0xAA


def apply_to_floats(fn: Fn, operands: list[Expr], target: Target) -> Expr:
    if fn in (Fn.MAXIMUM, Fn.MINIMUM):
        return _extreme(fn is Fn.MAXIMUM, operands[0], operands[1], target)
    if fn in _MATH:
        return _MATH[fn](Arithmetic.of(target), *operands)
    return _PLAIN[fn](*operands)


def _known_value(x: Expr) -> float | None:
    bits = known_bits(x)
    return None if bits is None else float(np.array(bits, f"u{x.dtype.itemsize}").view(x.dtype.numpy))


def _extreme(greater: bool, x: Expr, y: Expr, target: Target) -> Expr:
    """IEEE 754's maximum or minimum: NaN if either is, and -0 < +0."""
    instruction = maximum(x, y) if greater else minimum(x, y)
    if target.architecture == "aarch64":
        return instruction
    for variable, bound in (x, y), (y, x):
        value = _known_value(bound)
        if value is not None and not math.isnan(value):
            return _bounded(greater, variable, bound, value)
    if target.architecture in ("wasm32", "riscv64"):
        return instruction
    # x86's instruction gives its second operand for NaN or two zeros, so both orders are taken.
    first, second = (bits_of(select(a > b if greater else a < b, a, b)) for a, b in ((x, y), (y, x)))
    either = float_of(first | second)  # NaN if one is, and negative if one is.
    if not greater:
        return either
    if Arithmetic.of(target).has_avx512:
        sign = constant(1 << x.dtype.bits - 1, first.dtype).splat(first.lanes)
        return float_of(Expr(Prim.LOGIC, first.dtype, first.lanes, (first, second, sign), _AND_SIGNS_OR_REST))
    return either - float_of(first ^ second)  # For zeros of both signs, that is -0 - -0.


def _bounded(greater: bool, x: Expr, bound: Expr, value: float) -> Expr:
    wins_ties = value == 0 and greater == (math.copysign(1, value) > 0)
    low, high = (x, bound) if greater else (bound, x)
    return select(low <= high if wins_ties else low < high, bound, x)


def _sign(x: Expr) -> Expr:
    return select(abs(x) > 0.0, with_sign_of(x, constant(1.0, x.dtype)), x)


def _rounding(prim: Prim) -> Callable[..., Expr]:
    return lambda m, x: m.rounded(prim, x)


def _round_away(m: Arithmetic, x: Expr) -> Expr:
    """Adding a whole half would round the float just below 0.5 up to 1."""
    almost_half = constant(0.5 - 2.0 ** -(mantissa_bits(x.dtype) + 2), x.dtype)
    return m.rounded(Prim.TRUNC, x + with_sign_of(x, almost_half))


def _power(m: Arithmetic, x: Expr, y: Expr) -> Expr:
    """The commonest exponents take a few instructions, and stay within the bound on error."""
    match _known_value(y):
        case 1.0:
            return x
        case 2.0:
            return x * x
        case 3.0:
            return x * x * x
        case -1.0:
            return 1.0 / x
        case 0.5:
            return select(x.eq(-math.inf), math.inf, m.sqrt(x + 0.0))
    return exponential.power(m, x, y)


_PLAIN: Final[Mapping[Fn, Callable[..., Expr]]] = {
    Fn.ABS: abs,
    Fn.NEGATE: operator.neg,
    Fn.SIGN: _sign,
    Fn.IS_FINITE: lambda x: abs(x) < math.inf,
    Fn.REAL: lambda x: x,
    Fn.IMAG: lambda x: constant(0.0, x.dtype).splat(x.lanes),
    Fn.ADD: operator.add,
    Fn.SUBTRACT: operator.sub,
    Fn.MULTIPLY: operator.mul,
    Fn.DIVIDE: operator.truediv,
}

_BY_NAME: Final = {
    name.upper(): function
    for module in (exact, exponential, trigonometry)
    for name, function in vars(module).items()
    if isfunction(function) and function.__module__ == module.__name__
}

_MATH: Final[Mapping[Fn, Callable[..., Expr]]] = {
    **{fn: _BY_NAME[fn.name] for fn in Fn if fn.name in _BY_NAME},
    Fn.FLOOR: _rounding(Prim.FLOOR),
    Fn.CEIL: _rounding(Prim.CEIL),
    Fn.ROUND_EVEN: _rounding(Prim.ROUND),
    Fn.ROUND_AWAY: _round_away,
    Fn.SQRT: Arithmetic.sqrt,
    Fn.POWER: _power,
}


# Picks the code for an elementwise op from its operands' types.


def compute(op: ops.Elementwise, operands: Sequence[Expr], dtypes: Sequence[DType], target: Target) -> Expr:
    """`dtypes` are the operands' types in the tensor IR. The result has as many lanes as the widest."""
    match op:
        case ops.Apply(fn):
            return _apply(fn, operands, dtypes[0], target).splat(max(x.lanes for x in operands))
        case ops.Compare():
            return compare(op, operands[0], operands[1], dtypes[0], target)
        case ops.Select():
            return select(*operands)
        case ops.Convert(wanted):
            return convert(operands[0], dtypes[0], wanted, target)
        case ops.Bitcast(wanted):
            return operands[0].bitcast(register_dtype(wanted))
    raise InternalError(f"{op} is not an elementwise op")


def _apply(fn: ops.Fn, operands: Sequence[Expr], dtype: DType, target: Target) -> Expr:
    if not dtype.is_float:
        if fn in (Fn.DIVIDE, Fn.REMAINDER) and _suits_doubles(operands[0], operands[1], target):
            return _divide_through_doubles(fn, *operands)
        return (BOOL_FUNCTIONS if dtype is DType.BOOL else INTEGER_FUNCTIONS)[fn](*operands)
    if fn is ops.Fn.FMA and dtype.is_narrow_float:  # Through f32, it would round twice.
        total = exact.odd_fma(*(convert(x, dtype, DType.F64, target) for x in operands))
        return convert(total, DType.F64, dtype, target)
    # The type with no zero would turn a result that underflows in f32 into NaN.
    wide = DType.F64 if dtype is DType.F8E8M0FNU else dtype.accumulator
    result = apply_to_floats(fn, [convert(x, dtype, wide, target) for x in operands], target)
    return result if fn is ops.Fn.IS_FINITE else convert(result, wide, dtype, target)
