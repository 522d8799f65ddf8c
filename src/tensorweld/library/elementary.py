"""Inverse trigonometric and hyperbolic functions of an f32 or f64."""

import math

from tensorweld.library.floats import largest
from tensorweld.library.tensor import Tensor, atan2, copysign, exp, expm1, log1p, sqrt, where

HUGE = 2.0**28  # Past here, x^2 + 1 rounds to x^2.


def asin(x: Tensor) -> Tensor:
    return atan2(x, sqrt(_one_minus_square(x)))


def acos(x: Tensor) -> Tensor:
    return atan2(sqrt(_one_minus_square(x)), x)


def _one_minus_square(x: Tensor) -> Tensor:
    """Each form is used where it rounds least: past one half, the gap to 1 is exact."""
    gap = 1 - abs(x)
    return where(gap > 0.5, 1 - x * x, 2 * gap - gap * gap)


def atan(x: Tensor) -> Tensor:
    return atan2(x, 1)


def asinh(x: Tensor) -> Tensor:
    size = abs(x)
    square, huge = size * size, size > HUGE
    result = log1p(where(huge, size - 1, size + square / (1 + sqrt(1 + square))))
    return copysign(where(huge, result + math.log(2), result), x)


def acosh(x: Tensor) -> Tensor:
    excess, huge = x - 1, x > HUGE
    result = log1p(where(huge, excess, excess + sqrt(2 * excess + excess * excess)))
    return where(x < 1, math.nan, where(huge, result + math.log(2), result))


def atanh(x: Tensor) -> Tensor:
    size = abs(x)
    ratio = 2 * size / (1 - size)
    # The second form of the same ratio has an exact leading term.
    return copysign(0.5 * log1p(where(size < 0.5, 2 * size + size * ratio, ratio)), x)


def exp_factors(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors of exp(x) that are finite well past where it overflows. The second is usually 1."""
    large = x > math.floor(math.log(largest(x.dtype)))
    first = exp(where(large, 0.5 * x, x))
    return first, where(large, first, 1)


def hyperbolic_factors(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """sinh(x) and cosh(x), both divided by the third result, which is 1 until they near overflow."""
    size = abs(x)
    growth, rest = exp_factors(size)
    half, half_inverse = 0.5 * growth, 0.5 / growth
    excess = expm1(size)
    small = excess - 0.5 * excess * excess / (excess + 1)
    return copysign(where(size < 1, small, half - half_inverse), x), half + half_inverse, rest


def sinh(x: Tensor) -> Tensor:
    odd, _, rest = hyperbolic_factors(x)
    return odd * rest


def cosh(x: Tensor) -> Tensor:
    growth, rest = exp_factors(abs(x))
    return (0.5 * growth + 0.5 / growth) * rest
