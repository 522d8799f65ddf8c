"""What statistics needs beyond chlo: the normal distribution's tails, gamma, beta and I0. For f64."""

import math
from typing import Final

from tensorweld.library import tensor as t
from tensorweld.library.floats import exact_square
from tensorweld.library.special import coefficients
from tensorweld.library.special.functions import erf_inv, erfc, lgamma
from tensorweld.library.tensor import Tensor, polynomial, where

_ROOT_HALF: Final = math.sqrt(0.5)
_FACTORIALS: Final = 24  # Below here gamma is a product, which is exact for whole numbers.


def _odd_factorial(k: int) -> int:
    return math.prod(range(1, 2 * k, 2))


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x^2) erfc(x) for x >= 0: the fit that erfc uses, and past its end the asymptotic series."""
    fraction = x / (x + 2)
    near = (0.5 + fraction * coefficients.ERFC_EXCESS(fraction)) / (x + 0.5)
    series = polynomial(-0.5 / (x * x), [float(_odd_factorial(k)) for k in range(8)])
    return where(x < 26, near, series / math.sqrt(math.pi) / x)


def erfcx(x: Tensor) -> Tensor:
    tail = _scaled_tail(abs(x))
    square, error = exact_square(t.maximum(x, -27))  # Past here the result is infinite.
    return where(x < 0, 2 * t.exp(square) * (1 + error) - tail, tail)


def ndtr(x: Tensor) -> Tensor:
    """The standard normal distribution function. Also for f32."""
    return 0.5 * erfc(x * -_ROOT_HALF)


def log_ndtr(x: Tensor) -> Tensor:
    tail, exponent = 0.5 * _scaled_tail(abs(x) * _ROOT_HALF), -0.5 * x * x
    return where(x < 0, t.log(tail) + exponent, t.log1p(-tail * t.exp(exponent)))


def ndtri(p: Tensor) -> Tensor:
    """In the tails 2p - 1 loses p's digits, so there Newton's method solves for the logarithm."""
    least = t.minimum(p, 1 - p)
    target = t.log(least)
    x = t.sqrt(-2 * target - t.log(-2 * math.tau * target))
    for _ in range(3):
        tail = 0.5 * _scaled_tail(x * _ROOT_HALF)
        x += (t.log(tail) - 0.5 * x * x - target) * tail * math.sqrt(math.tau)
    x = where(least == 0, math.inf, x)
    return where(least < 0.01, where(p < 0.5, -x, x), math.sqrt(2) * erf_inv(2 * p - 1))


def gamma(x: Tensor) -> Tensor:
    size = t.minimum(abs(x), 200)  # Past here the result is infinite, or zero.
    first, second = _gamma_factors(size)
    whole = t.round_even(x)
    sine = t.sin(math.pi * (x - whole)) * where(whole / 2 == t.floor(whole / 2), x.like(1), -1)
    reflected = where(x == whole, math.nan, math.pi / (size * sine) / first / second)
    near_zero = t.exp(x * coefficients.LGAMMA_NEAR_1(x)) / x
    return where(size < 0.5, near_zero, where(x < 0, reflected, first * second))


def _gamma_factors(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two finite factors of gamma(x), for x from one half."""
    whole = t.round_even(x)
    offset = where(x < 1.5, x - 1, x - whole)
    small = offset * where(x < 1.5, coefficients.LGAMMA_NEAR_1(offset), coefficients.LGAMMA_NEAR_2(offset))
    product = x.like(1)
    for step in range(1, _FACTORIALS - 1):
        product = where(whole > step + 1, product * (x - step), product)
    root = x ** (0.5 * x - 0.25)
    series = t.exp(coefficients.LGAMMA_SERIES(1 / (x * x)) / x) * math.sqrt(math.tau)
    large = x >= _FACTORIALS
    return where(large, root, product), where(large, root * t.exp(-x) * series, t.exp(small))


def log_beta(x: Tensor, y: Tensor) -> Tensor:
    """log|B(x, y)|. When one dwarfs the other the logarithms would cancel, and a series takes over."""
    low, high = t.minimum(x, y), t.maximum(x, y)
    cancelled = (low <= 0) & (low == t.floor(low)) & (high == t.floor(high)) & (low + high < 1)
    low = where(cancelled, 1 - low - high, low)  # Two poles cancel, and leave this.
    b, a = t.minimum(low, high), t.maximum(low, high)
    c = b * (1 - b) / a
    series = c / 2 + c * (1 - 2 * b) / (12 * a) - c * c / (12 * a) - b * t.log(a)
    own = lgamma(b)
    result = own + where(a > 1e6 * t.maximum(abs(b), 1), series, lgamma(a) - lgamma(a + b))
    return where((own == math.inf) & (b <= 0), math.inf, result)


def i0e(x: Tensor) -> Tensor:
    """I0(x) exp(-|x|), from its power series and its asymptotic one. All their terms are positive."""
    size = abs(x)
    near = polynomial(size * size / 4, [1 / math.factorial(k) ** 2 for k in range(36)]) * t.exp(-size)
    far = polynomial(1 / size, [_odd_factorial(k) ** 2 / (math.factorial(k) * 8**k) for k in range(26)])
    return where(size < 20, near, far / math.sqrt(math.tau) / t.sqrt(size))
