"""The Hurwitz zeta function, the sum of (q + k)^-s over k >= 0, and polygamma, for f64."""

import math

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.library.floats import exact_sum
from tensorweld.library.special import coefficients
from tensorweld.library.special.gamma import digamma
from tensorweld.library.tensor import Tensor, ceil, floor, is_finite, minimum, where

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
