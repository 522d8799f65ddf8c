"""The bits of f32 and f64 values, and the steps on them that are exact on every target."""

import math
from fractions import Fraction

from tensorweld.ir.types import DType, Kind
from tensorweld.kernels.loops.expr import Expr, from_bits, select


def mantissa_bits(dtype: DType) -> int:
    """Not counting the implied leading one."""
    return 23 if dtype is DType.F32 else 52


def exponent_bias(dtype: DType) -> int:
    return 127 if dtype is DType.F32 else 1023


def bits_of(x: Expr) -> Expr:
    return x.bitcast(DType.sized(Kind.UNSIGNED, x.dtype.bits))


def signed_bits_of(x: Expr) -> Expr:
    return x.bitcast(DType.sized(Kind.SIGNED, x.dtype.bits))


def float_of(bits: Expr) -> Expr:
    return bits.bitcast(DType.sized(Kind.FLOAT, bits.dtype.bits))


def sign_bit(x: Expr) -> Expr:
    """The bits of x, with all but the sign cleared."""
    return bits_of(x) & 1 << x.dtype.bits - 1


def with_sign_of(x: Expr, size: Expr) -> Expr:
    """`size` must not be negative."""
    return float_of(bits_of(size) | sign_bit(x))


def nan(dtype: DType) -> Expr:
    return from_bits(0x7FC << 20 if dtype is DType.F32 else 0x7FF8 << 48, dtype)


def at_most(x: Expr, limit: float) -> Expr:
    """Keeps NaN, in one instruction on x86."""
    return select(x > limit, limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    return select(x < limit, limit, x)


def rounder(dtype: DType) -> float:
    """Adding this rounds a small float to an integer, and leaves that integer in the sum's low bits."""
    return 1.5 * 2.0 ** mantissa_bits(dtype)


def power_of_two(biased_exponent: Expr) -> Expr:
    """Bits above the nine or twelve that reach the exponent and the sign are ignored."""
    return float_of(biased_exponent << mantissa_bits(DType.sized(Kind.FLOAT, biased_exponent.dtype.bits)))


def parts(number: Fraction, *widths: int) -> list[float]:
    """Positive floats with so many significant bits each, whose sum is close to the number."""
    found = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        found.append(float(number // unit * unit))
        number %= unit
    return found


def two_sum(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """The rounded sum, and what the rounding lost."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def ordered_two_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """`two_sum`, where `large` is zero or no smaller than `small`."""
    total = large + small
    return total, small - (total - large)
