"""Inverse trigonometric and hyperbolic functions of complex f64 parts.

The formulas are from Kahan, "Branch cuts for complex elementary functions" (1987): products of
square roots put each cut in its place, and let the sign of a zero choose the side.
"""

import math

from tensorweld.library import elementary
from tensorweld.library.complex import Complex, log_abs, select, sqrt
from tensorweld.library.elementary import HUGE
from tensorweld.library.floats import hypot
from tensorweld.library.tensor import Tensor, atan2, copysign, is_inf, is_nan, log, log1p, where


def _is_huge(z: Complex) -> Tensor:
    return (abs(z.real) > HUGE) | (abs(z.imag) > HUGE)


def _roots(z: Complex) -> tuple[Complex, Complex]:
    """The square roots of 1 - z and 1 + z."""
    return sqrt(Complex(1 - z.real, -z.imag)), sqrt(Complex(1 + z.real, z.imag))


def _asin_imag(z: Complex, below: Complex, above: Complex) -> Tensor:
    usual = elementary.asinh(below.real * above.imag - below.imag * above.real)
    return copysign(where(_is_huge(z), log_abs(z) + math.log(2), usual), z.imag)


def asin(z: Complex) -> Complex:
    below, above = _roots(z)
    cosine = where(_is_huge(z), abs(z.imag), below.real * above.real - below.imag * above.imag)
    return Complex(where(z.real == 0, z.real, atan2(z.real, cosine)), _asin_imag(z, below, above))


def acos(z: Complex) -> Complex:
    below, above = _roots(z)
    angle = where(_is_huge(z), atan2(abs(z.imag), z.real), 2 * atan2(below.real, above.real))
    return Complex(where(z.real == 0, math.pi / 2, angle), -_asin_imag(z, below, above))


def asinh(z: Complex) -> Complex:
    return asin(z.swapped()).swapped()


def acosh(z: Complex) -> Complex:
    angle, size = acos(z)
    return Complex(abs(size), copysign(angle, z.imag))


def atanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    gap = 1 - x
    real = 0.25 * log1p(4 * x / (gap * gap + y * y))
    beside_pole = (gap == 0) & (abs(y) < 1 / HUGE)  # Where y^2 may underflow.
    real = where(beside_pole, 0.5 * (math.log(2) - log(abs(y))), real)
    usual = Complex(real, 0.5 * atan2(2 * y, gap * (1 + x) - y * y))
    real, imag = select(_is_huge(z), _far_atanh(Complex(x, y)), usual)
    return Complex(where(x == 0, z.real, copysign(real, z.real)), imag)


def _far_atanh(z: Complex) -> Complex:
    """1 / z, plus a quarter turn."""
    half_size = hypot(*z.scaled(0.5))
    x, y = z.map(lambda part: where(is_inf(half_size), 0, 0.25 * part / half_size / half_size))
    unknown = is_nan(z.imag) | (is_nan(z.real) & ~is_inf(z.imag))
    return Complex(x, where(unknown, math.nan, copysign(math.pi / 2, z.imag) - y))


def atan(z: Complex) -> Complex:
    return atanh(z.swapped()).swapped()
