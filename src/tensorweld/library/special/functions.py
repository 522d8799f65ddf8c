"""Error, gamma, zeta and Bessel functions, and the normal distribution. For f64, but where noted."""

import math
from typing import Final

import numpy as np

from tensorweld.ir.types import DType, Kind
from tensorweld.library import tensor as t
from tensorweld.library.arrays import constant, take
from tensorweld.library.floats import Fit, exact_square, exact_sum
from tensorweld.library.special import coefficients
from tensorweld.library.tensor import Tensor, where

_ROOT_HALF: Final = math.sqrt(0.5)
_ASYMPTOTIC = 8  # From here up, the series in 1/x are used; below, recurrences step down to the fits.
_LARGEST_PRODUCT: Final = 24  # Below here gamma is a product, which is exact for whole numbers.
_DIRECT_TERMS = 9
_FACTORIALS = np.array([*(float(math.factorial(n)) for n in range(171)), math.inf])


# The error function's relatives. `erfc`, `erf_inv` and `ndtr` are also for f32.


def erfc(x: Tensor) -> Tensor:
    """erfc(x) = exp(-x^2) (1/2 + excess) / (x + 1/2) for x >= 0, where the excess stays below 0.15."""
    size = t.minimum(abs(x), 28 if x.dtype is DType.F64 else 10.5)  # Past here the result is zero.
    fraction = size / (size + 2)
    excess = fraction * coefficients.ERFC_EXCESS(fraction)
    square, square_error = exact_square(size)
    divisor, divisor_error = exact_sum(size, size.like(0.5))
    excess -= (0.5 + excess) * (square_error + divisor_error / divisor)
    decay = t.exp(-square)
    tail = (0.5 * decay + decay * excess) / divisor
    return where(x < 0, 2 - tail, tail)


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x^2) erfc(x) for x >= 0: the fit that erfc uses, and past its end the asymptotic series."""
    fraction = x / (x + 2)
    near = (0.5 + fraction * coefficients.ERFC_EXCESS(fraction)) / (x + 0.5)
    series = t.polynomial(-0.5 / (x * x), [float(_odd_factorial(k)) for k in range(8)])
    return where(x < 26, near, series / math.sqrt(math.pi) / x)


def erfcx(x: Tensor) -> Tensor:
    tail = _scaled_tail(abs(x))
    square, error = exact_square(t.maximum(x, -27))  # Past here the result is infinite.
    return where(x < 0, 2 * t.exp(square) * (1 + error) - tail, tail)


def erf_inv(x: Tensor) -> Tensor:
    """erf_inv(x) / x is smooth in w = -log(1 - x^2), and in the tails in its root (Giles, 2010)."""
    size = abs(x)
    w = -t.log((1 - size) * (1 + size))
    root = t.sqrt(w)
    tail = coefficients.ERF_INV_TAIL(root)
    if x.dtype is DType.F64:  # No f32 is this close to 1.
        tail = where(root < 4, tail, coefficients.ERF_INV_FAR_TAIL(root))
    # The leading term is kept apart so that the polynomial's rounding errors count for less.
    central = 0.875 * x + coefficients.ERF_INV_CENTER(w) * x
    return where(w < 6.25, central, x * where(size == 1, math.inf, tail))


def ndtr(x: Tensor) -> Tensor:
    """The standard normal distribution function."""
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


# The gamma function's relatives.
#
# lgamma and digamma are written as a polynomial times the distance to a zero, so they keep their relative
# accuracy at every positive zero. Near the negative zeros only the absolute error is small.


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
    for step in range(1, _LARGEST_PRODUCT - 1):
        product = where(whole > step + 1, product * (x - step), product)
    root = x ** (0.5 * x - 0.25)
    series = t.exp(coefficients.LGAMMA_SERIES(1 / (x * x)) / x) * math.sqrt(math.tau)
    large = x >= _LARGEST_PRODUCT
    return where(large, root, product), where(large, root * t.exp(-x) * series, t.exp(small))


def lgamma(x: Tensor) -> Tensor:
    size = abs(x)
    # Within one half of zero, gamma(x) = gamma(x + 1) / x serves both signs.
    offset = where(size < 0.5, x, size - 1)
    near_one = offset * coefficients.LGAMMA_NEAR_1(offset)
    log_size = t.log(size)
    large = where(size < _ASYMPTOTIC, _lgamma_by_recurrence(size), _stirling(size, log_size))
    positive = where(size < 1.5, near_one, large)
    reflected = -t.log(size * abs(t.sin(math.pi * (x - t.round_even(x)))) / math.pi) - positive
    result = where(size < 0.5, near_one - log_size, where(x < 0, reflected, positive))
    return where(t.is_inf(x) | ((x <= 0) & (x == t.floor(x))), math.inf, result + 0.0)  # Never -0.


def _lgamma_by_recurrence(x: Tensor) -> Tensor:
    whole = t.round_even(x)
    offset = x - whole
    product = where(whole > 2, x - 1, 1)
    for step in range(2, _ASYMPTOTIC - 1):
        product = where(whole > step + 1, product * (x - step), product)
    return offset * coefficients.LGAMMA_NEAR_2(offset) + t.log(product)


def _stirling(x: Tensor, log_x: Tensor) -> Tensor:
    inverse = 1 / x
    rest = (math.log(math.tau) - 1) / 2 + inverse * coefficients.LGAMMA_SERIES(inverse * inverse)
    return (x - 0.5) * (log_x - 1) + rest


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


def digamma(x: Tensor) -> Tensor:
    """NaN at the poles, where the two sides disagree about the sign."""
    size = abs(x)
    inverse = 1 / size
    square = inverse * inverse
    asymptotic = t.log(size) - (0.5 * inverse + square * coefficients.DIGAMMA_SERIES(square))
    recurrence = _digamma_by_recurrence(size)
    positive = where(size < 1, recurrence - inverse, where(size < _ASYMPTOTIC, recurrence, asymptotic))
    one_further = where(size < 1, recurrence, positive + inverse)
    reflected = one_further - math.pi / t.tan(math.pi * (x - t.round_even(x)))
    return where(x > 0, positive, where(x == t.floor(x), math.nan, reflected))


def _digamma_past_one(offset: Tensor) -> Tensor:
    """digamma(1 + offset), for an offset in [0, 1]."""
    high, low = coefficients.DIGAMMA_ZERO_PAST_1
    return (offset - high - low) * coefficients.DIGAMMA_PAST_1(offset)


def _digamma_by_recurrence(x: Tensor) -> Tensor:
    """digamma(x), or digamma(x + 1) if x is below 1."""
    total = x.like(0)
    for step in range(1, _ASYMPTOTIC - 1):
        total = where(x >= step + 1, total + 1 / (x - step), total)
    return total + _digamma_past_one(x - t.floor(x))


def zeta(s: Tensor, q: Tensor) -> Tensor:
    """The sum of (q + k)^-s over k >= 0, for s > 1. Where q <= 0, s must be an integer."""
    is_even = s % 2 == 0
    sign = where(is_even, s.like(1), -1)
    positive_terms = _series(s, where(q > 0, q, q - t.floor(q)))
    # The terms with q + k < 0 are a stretch of the same series, and so the difference of two.
    reflected = positive_terms + sign * _series(s, t.ceil(q) - q) - sign * _series(s, 1 - q)
    at_pole = where(is_even, s.like(math.inf), math.nan)
    negative = where(s == t.floor(s), where(q == t.floor(q), at_pole, reflected), math.nan)
    return where(s > 1, where(q > 0, positive_terms, negative), where(s == 1, s.like(math.inf), math.nan))


def _series(s: Tensor, q: Tensor) -> Tensor:
    """For q > 0: the first terms one by one, smallest first, and the rest by Euler and Maclaurin."""
    start, error = exact_sum(q, q.like(_DIRECT_TERMS))
    integral = start ** (1 - s)
    inverse_square = 1 / (start * start)
    *weights, last = coefficients.EULER_MACLAURIN
    correction = s.like(last)
    for index, weight in reversed(list(enumerate(weights))):
        correction = weight + correction * ((s + (2 * index + 1)) * (s + (2 * index + 2)) * inverse_square)
    # Rounding a base by some error moves its power s times as far, which is made up for to first order.
    rest = integral / (s - 1) + integral / start * (0.5 - error + correction * s / start)
    total = where(integral == 0, 0, rest)
    for k in reversed(range(1, _DIRECT_TERMS)):
        base, error = exact_sum(q, q.like(k))
        shift = s * error / base
        total += base**-s * (1 - where(t.is_finite(shift), shift, 0))
    return total + q**-s


def polygamma(n: Tensor, x: Tensor) -> Tensor:
    """The nth derivative of digamma."""
    sign = where(n % 2 == 0, n.like(-1), 1)
    result = where(n == 0, digamma(x), sign * _factorial(n) * zeta(n + 1, x))
    return where((n >= 0) & (n == t.floor(n)), result, math.nan)


def _factorial(n: Tensor) -> Tensor:
    return take(constant(n.b, _FACTORIALS), t.minimum(n, len(_FACTORIALS) - 1).astype(DType.I32), 0)


# The exponentially scaled Bessel functions.


def i0e(x: Tensor) -> Tensor:
    """I0(x) exp(-|x|), from its power series and its asymptotic one. All their terms are positive."""
    size = abs(x)
    near = t.polynomial(size * size / 4, [1 / math.factorial(k) ** 2 for k in range(36)]) * t.exp(-size)
    far = t.polynomial(1 / size, [_odd_factorial(k) ** 2 / (math.factorial(k) * 8**k) for k in range(26)])
    return where(size < 20, near, far / math.sqrt(math.tau) / t.sqrt(size))


def i1e(x: Tensor) -> Tensor:
    """I1(x) exp(-|x|), which starts as x / 2 and falls off as 1 / sqrt(2 pi x)."""
    size = abs(x)
    near = size / coefficients.I1E_NEAR(size)
    far = coefficients.I1E_FAR(1 / size) / t.sqrt(size)
    return t.copysign(where(size < 3, near, where(size < 10, coefficients.I1E_MIDDLE(size), far)), x)


def j0(x: Tensor) -> Tensor:
    size = abs(x)
    cos, sin = t.cos(size), t.sin(size)
    far = _wave(size, coefficients.J0_P, coefficients.J0_Q, cos + sin, sin - cos)
    return where(size < _ASYMPTOTIC, coefficients.J0_NEAR(x * x), far)


def j1(x: Tensor) -> Tensor:
    size = abs(x)
    cos, sin = t.cos(size), t.sin(size)
    far = _wave(size, coefficients.J1_P, coefficients.J1_Q, sin - cos, -sin - cos)
    return where(size < _ASYMPTOTIC, x * coefficients.J1_NEAR(x * x), where(x < 0, -far, far))


def _wave(x: Tensor, p: Fit, q: Fit, cos: Tensor, sin: Tensor) -> Tensor:
    """Hankel's form of a Bessel function. `cos` and `sin` are of its phase, and are times the root of 2."""
    inverse = 1 / x
    square = inverse * inverse
    return (p(square) * cos - q(square) * inverse * sin) * t.sqrt(inverse * (1 / math.pi))


def _odd_factorial(k: int) -> int:
    return math.prod(range(1, 2 * k, 2))


# Functions that work in their operands' own type.


def square(x: Tensor) -> Tensor:
    if not x.dtype.is_complex:
        return x * x
    a, b = t.real(x), t.imag(x)
    # Unlike a^2 - b^2, the factored form does not cancel.
    difference = where(abs(a) == abs(b), a - a, (a - b) * (a + b))
    return t.make_complex(difference, 2 * (a * b))


def next_after(x: Tensor, target: Tensor) -> Tensor:
    """Floats of one sign are ordered as their bits are."""
    bits = x.bits()
    stepped = where((x < target) == (x < -x), bits - 1, bits + 1).view(x.dtype)
    stepped = where(t.is_nan(stepped), x * 0, stepped)  # Some 8-bit floats have NaN in place of -0.
    least = bits.like(1).view(x.dtype)
    stepped = where(x == 0, where(target < x, -least, least), stepped)
    return where(t.is_nan(x), x, where(t.is_nan(target) | (x == target), target, stepped))


def multiply_high(x: Tensor, y: Tensor) -> Tensor:
    """The upper half of the product of two integers."""
    dtype = x.dtype
    if dtype.bits < 64:
        wide = DType.sized(dtype.kind, 2 * dtype.bits)
        return (x.astype(wide) * y.astype(wide) >> dtype.bits).astype(dtype)
    mask = 2**32 - 1
    (a, b), (c, d) = ((word >> 32, word & mask) for word in (x.bits(), y.bits()))
    middle = a * d + (b * d >> 32)
    high = (a * c + (middle >> 32) + (b * c + (middle & mask) >> 32)).view(dtype)
    if dtype.kind is Kind.UNSIGNED:
        return high
    # Read as unsigned, a negative factor was 2^64 too large.
    return high - where(x < 0, y, 0) - where(y < 0, x, 0)
