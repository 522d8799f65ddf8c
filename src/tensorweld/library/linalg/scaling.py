"""Exact scaling by powers of two, which keeps squares from overflowing and underflowing."""

import numpy as np

from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library.linalg.matrices import spread
from tensorweld.library.tensor import Tensor, imag, is_finite, make_complex, maximum, minimum, real, where


def roundoff(dtype: DType) -> float:
    """The greatest relative error of one rounding."""
    return float(np.finfo(dtype.numpy).eps) / 2


def magnitude(x: Tensor) -> Tensor:
    """`abs(x)` to within a factor of the root of 2, without a square."""
    return maximum(abs(real(x)), abs(imag(x))) if x.dtype.is_complex else abs(x)


def squared(x: Tensor) -> Tensor:
    return squared(real(x)) + squared(imag(x)) if x.dtype.is_complex else x * x


def scaled(x: Tensor, factor: Tensor) -> Tensor:
    """`x` times a real factor."""
    return make_complex(real(x) * factor, imag(x) * factor) if x.dtype.is_complex else x * factor


def powers_of_two(size: Tensor) -> tuple[Tensor, Tensor]:
    """A power of two near `size`, and its inverse. Both are normal numbers whatever `size` is."""
    limits = np.finfo(size.dtype.numpy)
    least, one = 1 << limits.nmant, limits.maxexp - 1 << limits.nmant
    exponent = size.bits() & (2 * one + least)
    power = minimum(maximum(exponent, least), 2 * one - least)
    return power.view(size.dtype), (2 * one - power).view(size.dtype)


def normalise(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices with their largest elements near 1, the factors that undo that, and which are finite.

    One that is not finite becomes zero, on which an iteration ends at once.
    """
    largest = magnitude(a).reduce(Fn.MAXIMUM, (1, 2))
    finite = is_finite(largest)
    unit, inverse = powers_of_two(largest)
    return where(spread(finite, a), scaled(a, spread(inverse, a)), 0), unit, finite
