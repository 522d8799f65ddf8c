"""The steps of a math function that are written differently from one target to the next."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from tensorweld.codegen.builder import LoopBuilder, rarely
from tensorweld.codegen.expr import Expr, Operand, Prim, apply, constant, from_bits, maximum, minimum, select
from tensorweld.ir.types import DType, Kind
from tensorweld.target import Target

# The bits of f32 and f64 values, and the steps on them that are exact on every target.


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


def powers_of_two(size: Expr) -> tuple[Expr, Expr]:
    """A power of two near a float's absolute value, and its inverse. Both are normal numbers."""
    least = 1 << mantissa_bits(size.dtype)
    two = 2 * exponent_bias(size.dtype) * least
    power = minimum(maximum(bits_of(size) & two + least, least), two - least)
    return float_of(power), float_of(two - power)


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


# Rounding and square roots for processors that lack the instruction, where LLVM would call libm.


def rounded(prim: Prim, x: Expr) -> Expr:
    """What FLOOR, CEIL, TRUNC or ROUND gives."""
    if prim is Prim.CEIL:
        return -rounded(Prim.FLOOR, -x)
    if prim is Prim.TRUNC:
        return with_sign_of(x, rounded(Prim.FLOOR, abs(x)))
    whole = 2.0 ** mantissa_bits(x.dtype)  # From here on, floats have no fraction.
    nearest = select(abs(x) < whole, with_sign_of(x, abs(x) + whole - whole), x)
    return nearest if prim is Prim.ROUND else select(nearest > x, nearest - 1.0, nearest)


def double_sqrt(x: Expr) -> Expr:
    ordinary = (x > 0.0) & (x < math.inf)
    special = select(x < 0.0, nan(x.dtype), x)
    return select(ordinary, rarely(ordinary, special, _root_by_digits, x), special)


def _root_by_digits(b: LoopBuilder, x: Expr) -> Expr:
    """Finds one bit more than the result has, and rounds by it: a square root never lies on a tie."""
    tiny = x < 2.0**-1022
    bits = bits_of(select(tiny, x * 2.0**108, x))
    twice_exponent = (bits >> 52) + 1023 - tiny.cast(DType.U64) * 108
    mantissa = (bits & (1 << 52) - 1 | 1 << 52) << (twice_exponent & 1)
    # Each step takes the next two bits of the mantissa, or else zeros, and gives one bit of the root.
    digits = b.variable(mantissa << 10)
    roots, rests = (b.variable(constant(0, DType.U64).splat(x.lanes)) for _ in range(2))
    with b.loop(0, 54):
        root, unused = b.get(roots), b.get(digits)
        rest, trial = b.get(rests) << 2 | unused >> 62, root << 2 | 1
        fits = rest >= trial
        b.set(rests, select(fits, rest - trial, rest))
        b.set(roots, root << 1 | fits.cast(DType.U64))
        b.set(digits, unused << 2)
    return float_of(((twice_exponent >> 1) - 1 << 52) + (b.get(roots) + 1 >> 1))


_LONGEST_HORNER = 6


@dataclass(frozen=True, slots=True)
class Arithmetic:
    fused: tuple[DType, ...]  # The types that have an FMA.
    has_avx512: bool
    has_rounding: bool
    has_doubles: bool

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def of(target: Target) -> "Arithmetic":
        return Arithmetic(
            fused=tuple(filter(target.has_fma, (DType.F32, DType.F64))),
            has_avx512=target.has("avx512f") and target.has("avx512vl"),
            has_rounding=not target.has("vfp4d16sp"),
            has_doubles=target.has_doubles,
        )

    def rounded(self, prim: Prim, x: Expr) -> Expr:
        """FLOOR, CEIL, TRUNC or ROUND."""
        return apply(prim, x) if self.has_rounding else rounded(prim, x)

    def sqrt(self, x: Expr) -> Expr:
        return apply(Prim.SQRT, x) if self.has_doubles or x.dtype is DType.F32 else double_sqrt(x)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Expr:
        """x * y + z, rounded once if the target can, and twice if not."""
        fused = apply(Prim.FMA, x, y, z)
        return fused if fused.dtype in self.fused else apply(Prim.MUL, x, y) + z

    def horner(self, x: Expr, coefficients: Sequence[Operand]) -> Expr:
        """The fewest instructions and the least error. There must be two coefficients or more."""
        total = self.fma(x, coefficients[-1], coefficients[-2])
        for coefficient in reversed(coefficients[:-2]):
            total = self.fma(total, x, coefficient)
        return total

    def estrin(self, x: Expr, coefficients: Sequence[Operand]) -> Expr:
        """The shortest chain of dependent instructions."""
        if len(coefficients) <= 3:
            return self.horner(x, coefficients)
        return self.estrin(x * x, self._pairs(x, coefficients))

    def polynomial(self, x: Expr, coefficients: Sequence[Operand]) -> Expr:
        """A long chain would fill the processor's scheduler, so only the leading terms use Horner's rule."""
        if len(coefficients) <= _LONGEST_HORNER:
            return self.horner(x, coefficients)
        leading = len(coefficients) // 4
        tail = self.horner(x * x, self._pairs(x, coefficients[leading:]))
        return self.horner(x, [*coefficients[:leading], tail])

    def _pairs(self, x: Expr, coefficients: Sequence[Operand]) -> list[Operand]:
        pairs = [coefficients[start : start + 2] for start in range(0, len(coefficients), 2)]
        return [self.horner(x, pair) if len(pair) == 2 else pair[0] for pair in pairs]

    def two_product(self, x: Expr, y: Expr) -> tuple[Expr, Expr]:
        """The rounded product, and what the rounding lost. Nothing may be close to overflow."""
        product = x * y
        if x.dtype in self.fused:
            return product, self.fma(x, y, -product)
        (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
        return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low

    def rarely(self, mask: Expr, usual: Expr, slow: Callable[..., Expr], *arguments: Expr) -> Expr:
        """The loop IR's `rarely`, for a `slow` that takes this object in place of a builder."""
        return rarely(mask, usual, _bound(slow, self), *arguments)


@functools.cache  # Routines are shared by the identity of their function.
def _bound(slow: Callable[..., Expr], m: Arithmetic) -> Callable[..., Expr]:
    return lambda _, *arguments: slow(m, *arguments)


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """Veltkamp's split into two floats so short that their products are exact."""
    scaled = x * (2.0 ** (mantissa_bits(x.dtype) // 2 + 1) + 1)
    high = scaled - (scaled - x)
    return high, x - high
