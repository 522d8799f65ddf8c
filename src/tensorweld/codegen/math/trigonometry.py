"""sin, cos, tan and atan2."""

import math
from typing import NamedTuple

from tensorweld.codegen.expr import Expr, constant, lookup, maximum, select
from tensorweld.codegen.math import arithmetic, coefficients
from tensorweld.codegen.math.arithmetic import Arithmetic, bits_of, parts
from tensorweld.codegen.math.coefficients import HALF_PI, TWO_OVER_PI
from tensorweld.ir.types import DType

# Reduces an angle x to n pi/2 + r, with |r| at most a little over pi/4.

LIMIT = {DType.F32: 2.0**17, DType.F64: 2.0**20}  # Larger angles need `reduce_huge`.

_LIMB = (1 << 32) - 1
_LIMBS = 6
# Entry i holds the bits of 2/pi from 32i - 96 to 32i - 32 places after the point.
_WINDOWS = [TWO_OVER_PI >> 1280 + 32 - 32 * index & (1 << 64) - 1 for index in range(40)]


class Angle(NamedTuple):
    quadrant: Expr  # Its low two bits are n's.
    r: Expr
    r_low: Expr  # What rounding r lost, or zero if that is not known.
    square: Expr


def reduce_quickly(m: Arithmetic, x: Expr) -> Angle:
    if x.dtype not in m.fused:
        return reduce_precisely(m, x)
    quadrant, n = _nearest_quadrant(m, x)
    first, second, third = parts(HALF_PI, *[arithmetic.mantissa_bits(x.dtype) + 1] * 3)
    r = m.fma(n, -second, m.fma(n, -first, x))
    # The third part counts only where r is too small for its square to, so the square need not wait.
    return Angle(quadrant, m.fma(n, -third, r), constant(0.0, x.dtype), r * r)


def reduce_precisely(m: Arithmetic, x: Expr) -> Angle:
    """Cody and Waite's method: pi/2 in parts so short that their products with n are exact."""
    quadrant, n = _nearest_quadrant(m, x)
    if x.dtype is DType.F32:
        high, low = parts(HALF_PI, 33, 53)
        n = n.cast(DType.F64)
        return _narrowed(quadrant, m.fma(n, -low, m.fma(n, -high, x.cast(DType.F64))))
    first, second, third, fourth = parts(HALF_PI, 33, 33, 33, 53)
    r, lost = arithmetic.two_sum(m.fma(n, -first, x), n * -second)
    r, lost_too = arithmetic.two_sum(r, n * -third)
    excess = m.fma(n, fourth, 0.0 - (lost + lost_too))  # Subtracted, so that -0 keeps its sign.
    total = r - excess
    return Angle(quadrant, total, (r - total) - excess, total * total)


def _nearest_quadrant(m: Arithmetic, x: Expr) -> tuple[Expr, Expr]:
    shifted = m.fma(x, float(1 / HALF_PI), arithmetic.rounder(x.dtype))
    return bits_of(shifted), shifted - arithmetic.rounder(x.dtype)


def _narrowed(quadrant: Expr, r: Expr) -> Angle:
    single = r.cast(DType.F32)
    low = (r - single.cast(DType.F64)).cast(DType.F32)
    return Angle(quadrant.cast(DType.U32), single, low, single * single)


def reduce_huge(m: Arithmetic, x: Expr) -> Angle:
    """Payne and Hanek's method, for |x| >= 1. Infinity gives NaN."""
    if x.dtype is DType.F32:
        quadrant, r, *_ = reduce_huge(m, x.cast(DType.F64))
        return _narrowed(quadrant, r)
    *limbs, top = _quarter_turns(abs(x))
    top = top + (1 << 29)  # Rounds n to nearest.
    turns = _exact_float(top & (1 << 30) - 1) * 2.0**-30 - 0.5
    turns_low = x - x
    for place, limb in enumerate(reversed(limbs[1:]), 1):
        turns, lost = arithmetic.two_sum(turns, _exact_float(limb) * 2.0 ** (-30 - 32 * place))
        turns_low = turns_low + lost
    high, low = parts(HALF_PI, 53, 53)
    r, lost = m.two_product(turns, constant(high, x.dtype))
    r, r_low = arithmetic.ordered_two_sum(r, m.fma(turns_low, high, m.fma(turns, low, lost)))
    r, r_low = (arithmetic.float_of(bits_of(part) ^ arithmetic.sign_bit(x)) for part in (r, r_low))
    return Angle(select(x < 0.0, -(top >> 30), top >> 30), r, r_low, r * r)


def _quarter_turns(x: Expr) -> list[Expr]:
    """x * 2/pi modulo 4, with 190 bits after the point, in 32-bit limbs from the lowest.

    Earlier bits of 2/pi add only whole turns, and later ones too little to matter.
    """
    bits = bits_of(x)
    low, high = bits & _LIMB, bits >> 32 & (1 << 20) - 1 | 1 << 20
    skipped = maximum(bits >> 52, 1023) - (1075 + 2 - 96)
    first, shift = (skipped >> 5).cast(DType.I32), 32 - (skipped & 31)
    limbs, carry = [], constant(0, DType.U64)
    for place in reversed(range(_LIMBS)):
        factor = lookup(_WINDOWS, DType.U64, first + place) >> shift & _LIMB
        product = low * factor
        column = (product & _LIMB) + carry
        limbs.append(column & _LIMB)
        carry = (column >> 32) + (product >> 32) + high * factor
    return limbs


def _exact_float(limb: Expr) -> Expr:
    return arithmetic.float_of(limb | bits_of(constant(2.0**52, DType.F64))) - 2.0**52


def sin(m: Arithmetic, x: Expr) -> Expr:
    return m.rarely(_is_huge(x), _sine(m, reduce_quickly(m, x)), _sin_of_any, x)


def cos(m: Arithmetic, x: Expr) -> Expr:
    return m.rarely(_is_huge(x), _cosine(m, reduce_quickly(m, x)), _cos_of_any, x)


def tan(m: Arithmetic, x: Expr) -> Expr:
    return m.rarely(_is_huge(x), _tangent(m, reduce_precisely(m, x)), _tan_of_any, x)


def _is_huge(x: Expr) -> Expr:
    return abs(x) > LIMIT[x.dtype]


def _reduce_any(m: Arithmetic, x: Expr, usual: Angle) -> Angle:
    return Angle(*(select(_is_huge(x), *pair) for pair in zip(reduce_huge(m, x), usual, strict=True)))


def _sin_of_any(m: Arithmetic, x: Expr) -> Expr:
    return _sine(m, _reduce_any(m, x, reduce_quickly(m, x)))


def _cos_of_any(m: Arithmetic, x: Expr) -> Expr:
    return _cosine(m, _reduce_any(m, x, reduce_quickly(m, x)))


def _tan_of_any(m: Arithmetic, x: Expr) -> Expr:
    return _tangent(m, _reduce_any(m, x, reduce_precisely(m, x)))


def _sine(m: Arithmetic, angle: Angle) -> Expr:
    """Simulations wait on one sine after another, so this is written for latency."""
    quadrant, r, _, square = angle
    cube = m.fma(r, square, 0.0)  # Never -0, so the next line keeps the sign of a zero.
    sine = m.fma(cube, m.estrin(square, coefficients.SIN[r.dtype]), r)
    cosine = m.fma(square, m.estrin(square, coefficients.COS[r.dtype]), 1.0)
    size = select(_is_odd(quadrant), cosine, sine)
    return arithmetic.float_of(bits_of(size) ^ (quadrant & 2) << r.dtype.bits - 2)


def _cosine(m: Arithmetic, angle: Angle) -> Expr:
    return _sine(m, angle._replace(quadrant=angle.quadrant + 1))


def _is_odd(quadrant: Expr) -> Expr:
    return (quadrant & 1).ne(0)


def _tangent(m: Arithmetic, angle: Angle) -> Expr:
    quadrant, r, r_low, square = angle
    correction = m.fma(square, r_low, r_low)
    near = r + m.fma(r * square, m.polynomial(square, coefficients.TAN[r.dtype]), correction)
    return select(_is_odd(quadrant), -1.0 / near, select(r.eq(0.0), r, near))


def atan2(m: Arithmetic, y: Expr, x: Expr) -> Expr:
    """The angle from the nearest axis, added to that axis's own angle or subtracted from it."""
    steep, leftwards = abs(y) > abs(x), arithmetic.signed_bits_of(x) < 0
    small, large = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    ratio = select(
        large.eq(0.0), small * 0.0, select(small.eq(math.inf) & large.eq(small), 1.0, small / large)
    )
    ratio = select(steep ^ leftwards, -ratio, ratio)
    quarter_turns = select(steep, 1.0, select(leftwards, constant(2.0, x.dtype), 0.0))
    high, low = parts(HALF_PI, *[arithmetic.mantissa_bits(x.dtype) + 1] * 2)
    square = ratio * ratio
    rest = m.fma(ratio * square, m.polynomial(square, coefficients.ATAN[x.dtype]), quarter_turns * low)
    return arithmetic.with_sign_of(y, m.fma(quarter_turns, high, ratio + rest))
