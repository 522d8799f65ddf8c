"""Bessel, error, gamma and zeta functions, each in the types that it is accurate in."""

import math

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.types import DType, Kind
from tensorweld.library.floats import exact_square, exact_sum
from tensorweld.library.special import coefficients
from tensorweld.library.tensor import (
    Tensor,
    ceil,
    copysign,
    exp,
    floor,
    imag,
    is_finite,
    is_inf,
    is_nan,
    log,
    make_complex,
    minimum,
    real,
    round_even,
    sin,
    sqrt,
    tan,
    where,
)

# The exponentially scaled Bessel function that chlo has, for f64.


def i1e(x: Tensor) -> Tensor:
    """I1(x) exp(-|x|), which starts as x / 2 and falls off as 1 / sqrt(2 pi x)."""
    size = abs(x)
    near = size / coefficients.I1E_NEAR(size)
    far = coefficients.I1E_FAR(1 / size) / sqrt(size)
    return copysign(where(size < 3, near, where(size < 10, coefficients.I1E_MIDDLE(size), far)), x)


# The complement and the inverse of the error function, for f32 and f64.


def erfc(x: Tensor) -> Tensor:
    """erfc(x) = exp(-x^2) (1/2 + excess) / (x + 1/2) for x >= 0, where the excess stays below 0.15."""
    size = minimum(abs(x), 28 if x.dtype is DType.F64 else 10.5)  # Past here the result is zero.
    fraction = size / (size + 2)
    excess = fraction * coefficients.ERFC_EXCESS(fraction)
    square, square_error = exact_square(size)
    divisor, divisor_error = exact_sum(size, size.like(0.5))
    excess -= (0.5 + excess) * (square_error + divisor_error / divisor)
    decay = exp(-square)
    tail = (0.5 * decay + decay * excess) / divisor
    return where(x < 0, 2 - tail, tail)


def erf_inv(x: Tensor) -> Tensor:
    """erf_inv(x) / x is smooth in w = -log(1 - x^2), and in the tails in its root (Giles, 2010)."""
    size = abs(x)
    w = -log((1 - size) * (1 + size))
    root = sqrt(w)
    tail = coefficients.ERF_INV_TAIL(root)
    if x.dtype is DType.F64:  # No f32 is this close to 1.
        tail = where(root < 4, tail, coefficients.ERF_INV_FAR_TAIL(root))
    # The leading term is kept apart so that the polynomial's rounding errors count for less.
    central = 0.875 * x + coefficients.ERF_INV_CENTER(w) * x
    return where(w < 6.25, central, x * where(size == 1, math.inf, tail))


# The logarithm of the gamma function and its derivative, for f64.
#
# Both are written as a polynomial times the distance to a zero, so they keep their relative accuracy
# at every positive zero. Near the negative zeros only the absolute error is small.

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


# The Hurwitz zeta function, the sum of (q + k)^-s over k >= 0, and polygamma, for f64.

DIRECT_TERMS = 9
FACTORIALS = np.array([*(float(math.factorial(n)) for n in range(171)), math.inf])


def zeta(s: Tensor, q: Tensor) -> Tensor:
    """Defined for s > 1. Where q <= 0, s must be an integer."""
    is_even = s % 2 == 0
    sign = where(is_even, s.like(1), -1)
    positive_terms = _series(s, where(q > 0, q, q - floor(q)))
    # The terms with q + k < 0 are a stretch of the same series, and so the difference of two.
    reflected = positive_terms + sign * _series(s, ceil(q) - q) - sign * _series(s, 1 - q)
    at_pole = where(is_even, s.like(math.inf), math.nan)
    negative = where(s == floor(s), where(q == floor(q), at_pole, reflected), math.nan)
    return where(s > 1, where(q > 0, positive_terms, negative), where(s == 1, s.like(math.inf), math.nan))


def _series(s: Tensor, q: Tensor) -> Tensor:
    """For q > 0: the first terms one by one, smallest first, and the rest by Euler and Maclaurin."""
    start, error = exact_sum(q, q.like(DIRECT_TERMS))
    integral = start ** (1 - s)
    inverse_square = 1 / (start * start)
    *weights, last = coefficients.EULER_MACLAURIN
    correction = s.like(last)
    for index, weight in reversed(list(enumerate(weights))):
        correction = weight + correction * ((s + (2 * index + 1)) * (s + (2 * index + 2)) * inverse_square)
    # Rounding a base by some error moves its power s times as far, which is made up for to first order.
    rest = integral / (s - 1) + integral / start * (0.5 - error + correction * s / start)
    total = where(integral == 0, 0, rest)
    for k in reversed(range(1, DIRECT_TERMS)):
        base, error = exact_sum(q, q.like(k))
        shift = s * error / base
        total += base**-s * (1 - where(is_finite(shift), shift, 0))
    return total + q**-s


def polygamma(n: Tensor, x: Tensor) -> Tensor:
    """The nth derivative of digamma."""
    sign = where(n % 2 == 0, n.like(-1), 1)
    result = where(n == 0, digamma(x), sign * _factorial(n) * zeta(n + 1, x))
    return where((n >= 0) & (n == floor(n)), result, math.nan)


def _factorial(n: Tensor) -> Tensor:
    index = minimum(n, len(FACTORIALS) - 1).astype(DType.I32)
    lookup = ops.Gather(ops.IndexAxes(window=(), collapsed=(0,), indexed=(0,), vector=n.rank), (1,))
    return n.wrap(n.b.add(lookup, n.b.constant(FACTORIALS), index.value))


# Functions that work in their operands' own type.


def square(x: Tensor) -> Tensor:
    if not x.dtype.is_complex:
        return x * x
    a, b = real(x), imag(x)
    # Unlike a^2 - b^2, the factored form does not cancel.
    difference = where(abs(a) == abs(b), a - a, (a - b) * (a + b))
    return make_complex(difference, 2 * (a * b))


def next_after(x: Tensor, target: Tensor) -> Tensor:
    """Floats of one sign are ordered as their bits are."""
    bits = x.bits()
    stepped = where((x < target) == (x < -x), bits - 1, bits + 1).view(x.dtype)
    stepped = where(is_nan(stepped), x * 0, stepped)  # Some 8-bit floats have NaN in place of -0.
    least = bits.like(1).view(x.dtype)
    stepped = where(x == 0, where(target < x, -least, least), stepped)
    return where(is_nan(x), x, where(is_nan(target) | (x == target), target, stepped))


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
