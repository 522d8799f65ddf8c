"""The logarithm of the gamma function and its derivative, for f64.

Both are written as a polynomial times the distance to a zero, so they keep their relative accuracy
at every positive zero. Near the negative zeros only the absolute error is small.
"""

import math

from tensorweld.library.special import coefficients
from tensorweld.library.tensor import Tensor, floor, is_inf, log, round_even, sin, tan, where

ASYMPTOTIC = 8  # From here up, the series in 1/x are used; below, recurrences step down to the fits.


def lgamma(x: Tensor) -> Tensor:
    size = abs(x)
    # Within one half of zero, gamma(x) = gamma(x + 1) / x serves both signs.
    offset = where(size < 0.5, x, size - 1)
    near_one = offset * coefficients.LGAMMA_NEAR_1(offset)
    log_size = log(size)
    large = where(size < ASYMPTOTIC, _lgamma_by_recurrence(size), _stirling(size, log_size))
    positive = where(size < 1.5, near_one, large)
    reflected = -log(size * abs(sin(math.pi * (x - round_even(x)))) / math.pi) - positive
    result = where(size < 0.5, near_one - log_size, where(x < 0, reflected, positive))
    return where(is_inf(x) | ((x <= 0) & (x == floor(x))), math.inf, result + 0.0)  # Never -0.


def _lgamma_by_recurrence(x: Tensor) -> Tensor:
    whole = round_even(x)
    offset = x - whole
    product = where(whole > 2, x - 1, 1)
    for step in range(2, ASYMPTOTIC - 1):
        product = where(whole > step + 1, product * (x - step), product)
    return offset * coefficients.LGAMMA_NEAR_2(offset) + log(product)


def _stirling(x: Tensor, log_x: Tensor) -> Tensor:
    inverse = 1 / x
    rest = (math.log(math.tau) - 1) / 2 + inverse * coefficients.LGAMMA_SERIES(inverse * inverse)
    return (x - 0.5) * (log_x - 1) + rest


def digamma(x: Tensor) -> Tensor:
    """NaN at the poles, where the two sides disagree about the sign."""
    size = abs(x)
    inverse = 1 / size
    square = inverse * inverse
    asymptotic = log(size) - (0.5 * inverse + square * coefficients.DIGAMMA_SERIES(square))
    recurrence = _digamma_by_recurrence(size)
    positive = where(size < 1, recurrence - inverse, where(size < ASYMPTOTIC, recurrence, asymptotic))
    one_further = where(size < 1, recurrence, positive + inverse)
    reflected = one_further - math.pi / tan(math.pi * (x - round_even(x)))
    return where(x > 0, positive, where(x == floor(x), math.nan, reflected))


def _digamma_past_one(offset: Tensor) -> Tensor:
    """digamma(1 + offset), for an offset in [0, 1]."""
    high, low = coefficients.DIGAMMA_ZERO_PAST_1
    return (offset - high - low) * coefficients.DIGAMMA_PAST_1(offset)


def _digamma_by_recurrence(x: Tensor) -> Tensor:
    """digamma(x), or digamma(x + 1) if x is below 1."""
    total = x.like(0)
    for step in range(1, ASYMPTOTIC - 1):
        total = where(x >= step + 1, total + 1 / (x - step), total)
    return total + _digamma_past_one(x - floor(x))
