"""The complement and the inverse of the error function, for f32 and f64."""

import math

from tensorweld.ir.types import DType
from tensorweld.library.floats import exact_square, exact_sum
from tensorweld.library.special import coefficients
from tensorweld.library.tensor import Tensor, exp, log, minimum, sqrt, where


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
