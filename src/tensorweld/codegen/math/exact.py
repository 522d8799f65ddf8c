"""The functions that must be exact, and that not every processor has: fma and remainder."""

import math

from tensorweld.codegen.builder import LoopBuilder, rarely
from tensorweld.codegen.expr import Expr, Prim, any_lane, apply, maximum, minimum, select
from tensorweld.codegen.math import arithmetic
from tensorweld.codegen.math.arithmetic import bits_of
from tensorweld.ir.types import DType

# x * y + z with one rounding, also where the processor has no instruction for it.
#
# The method is from Boldo and Melquiond, "Emulation of FMA and correctly rounded sums: proved algorithms
# using rounding to odd" (IEEE Transactions on Computers, 2008).

_APART = 200  # A term this many binary places below the other can only break a tie.


def fma(m: arithmetic.Arithmetic, x: Expr, y: Expr, z: Expr) -> Expr:
    if x.dtype in m.fused:
        return apply(Prim.FMA, x, y, z)
    if x.dtype is DType.F32:
        return odd_fma(*(each.cast(DType.F64) for each in (x, y, z))).cast(DType.F32)
    factors = _is_ordinary(x) & _is_ordinary(y)
    special = select(factors, select(z.eq(0.0), x * y, z), x * y + z)
    ordinary = factors & _is_ordinary(z)
    return select(ordinary, m.rarely(ordinary, special, _double_fma, x, y, z), special)


def odd_fma(x: Expr, y: Expr, z: Expr) -> Expr:
    """For narrower floats that were widened to f64. Narrowing the result rounds it as the exact value."""
    return _odd_sum(x * y, z)


def _is_ordinary(x: Expr) -> Expr:
    return (abs(x) > 0.0) & (abs(x) < math.inf)


def _odd_sum(x: Expr, y: Expr) -> Expr:
    """A sum whose last bit is set if it is inexact. So a later rounding sees no false tie."""
    total, lost = arithmetic.two_sum(x, y)
    overshot = (bits_of(total) ^ bits_of(lost)) >> 63
    return select(abs(lost) > 0.0, arithmetic.float_of(bits_of(total) - overshot | 1), total)


def _double_fma(m: arithmetic.Arithmetic, x: Expr, y: Expr, z: Expr) -> Expr:
    """For finite operands that are not zero. The exponents are kept aside, so that nothing overflows."""
    (a, a_exponent), (b, b_exponent), (c, c_exponent) = map(_split, (x, y, z))
    exponent = a_exponent + b_exponent
    gap = c_exponent - exponent
    product, product_low = m.two_product(a, b)
    high, low = arithmetic.two_sum(product, _scaled(c, maximum(gap, -_APART)))
    total, lost = arithmetic.two_sum(high, _odd_sum(low, product_low))
    exponent = minimum(exponent, 1200)
    result = _scaled(total, exponent)
    # A subnormal result was rounded again. If that met a tie, what the first rounding lost decides it.
    dropped = total - _scaled(result, -exponent)
    is_past = select(dropped > 0.0, lost, -lost) > 0.0
    corrected = result + _scaled(select(is_past, dropped * (1 + 2.0**-52), dropped), exponent)
    return select(gap > _APART, z, select(abs(result) <= 2.0**-1022, corrected, result))


def _split(x: Expr) -> tuple[Expr, Expr]:
    """A float of size in [1, 2), and the power of two that it must be scaled by."""
    is_tiny = abs(x) < 2.0**-1022
    bits = arithmetic.signed_bits_of(select(is_tiny, x * 2.0**64, x))
    exponent = (bits >> 52 & 2047) - 1023 - is_tiny.cast(DType.I64) * 64
    return arithmetic.float_of(bits & ~(2047 << 52) | 1023 << 52), exponent


def _scaled(x: Expr, exponent: Expr) -> Expr:
    """In two steps, since the power may be out of range when the result is not."""
    half = exponent >> 1
    return x * arithmetic.power_of_two(half + 1023) * arithmetic.power_of_two(exponent - half + 1023)


# The exact remainder of floats, as C's fmod. LLVM's own is a library call.


def remainder(m: arithmetic.Arithmetic, x: Expr, y: Expr) -> Expr:
    size, divisor = abs(x), abs(y)
    width = arithmetic.mantissa_bits(x.dtype)
    quotient = m.rounded(Prim.TRUNC, size / divisor)  # One too large, if the division rounded up.
    if x.dtype in m.fused:
        quotient_bits, rest = width, m.fma(-quotient, divisor, size)
    else:  # With a short quotient and the divisor in halves, both products are exact.
        high = arithmetic.float_of(bits_of(divisor) & -1 << width // 2 + 1)
        quotient_bits, rest = width // 2 - 1, size - quotient * high - quotient * (divisor - high)
    easy = (quotient < 2.0**quotient_bits) & (divisor < math.inf)
    usual = select(rest < 0.0, rest + divisor, rest)
    return arithmetic.with_sign_of(x, rarely(~easy, usual, _long_division, size, divisor))


def _long_division(b: LoopBuilder, x: Expr, y: Expr) -> Expr:
    """Divides the mantissas as integers, shifting in as many zeros at a time as 64 bits have room for."""
    width = arithmetic.mantissa_bits(x.dtype)
    (dividend, x_exponent), (divisor, y_exponent) = _integer_parts(x), _integer_parts(y)
    divisor = maximum(divisor, 1)
    defined = (x < math.inf) & (y > 0.0)
    rest = b.variable(dividend % divisor)
    zeros = b.variable(select(defined & (x >= y), x_exponent - y_exponent, 0))
    with b.repeat():
        left = b.get(zeros)
        b.break_if(~any_lane(left.ne(0)))
        step = minimum(left, 63 - width)
        b.set(rest, (b.get(rest) << step) % divisor)
        b.set(zeros, left - step)
    fraction = b.get(rest).cast(DType.I64).cast(x.dtype) * 2.0**-width
    result = fraction * arithmetic.power_of_two(y_exponent.cast(bits_of(x).dtype))
    return select(defined, select(x < y, x, result), arithmetic.nan(x.dtype))


def _integer_parts(x: Expr) -> tuple[Expr, Expr]:
    """The mantissa with its leading one, and the biased exponent, which is 1 for subnormals."""
    width, bits = arithmetic.mantissa_bits(x.dtype), bits_of(x).cast(DType.U64)
    exponent = maximum(bits >> width, 1)
    return bits - (exponent - 1 << width), exponent
