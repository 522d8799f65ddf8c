"""sin, cos, tan and atan2."""

import math

from tensorweld.kernels.loops.expr import Expr, constant, select
from tensorweld.kernels.math import coefficients
from tensorweld.kernels.math.angles import LIMIT, Angle, reduce_huge, reduce_precisely, reduce_quickly
from tensorweld.kernels.math.arithmetic import Arithmetic
from tensorweld.kernels.math.coefficients import HALF_PI
from tensorweld.kernels.math.floats import (
    bits_of,
    float_of,
    mantissa_bits,
    parts,
    signed_bits_of,
    with_sign_of,
)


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
    return float_of(bits_of(size) ^ (quadrant & 2) << r.dtype.bits - 2)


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
    steep, leftwards = abs(y) > abs(x), signed_bits_of(x) < 0
    small, large = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    ratio = select(
        large.eq(0.0), small * 0.0, select(small.eq(math.inf) & large.eq(small), 1.0, small / large)
    )
    ratio = select(steep ^ leftwards, -ratio, ratio)
    quarter_turns = select(steep, 1.0, select(leftwards, constant(2.0, x.dtype), 0.0))
    high, low = parts(HALF_PI, *[mantissa_bits(x.dtype) + 1] * 2)
    square = ratio * ratio
    rest = m.fma(ratio * square, m.polynomial(square, coefficients.ATAN[x.dtype]), quarter_turns * low)
    return with_sign_of(y, m.fma(quarter_turns, high, ratio + rest))
