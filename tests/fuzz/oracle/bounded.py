"""A reference value, with how far from it a correct compiler may be."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tensorweld.ir.types import Array, DType
from tensorweld.reference.numbers import wide


@dataclass(frozen=True)
class Bounded:
    """In `slack`, 0 means bit for bit (any NaN for a NaN), and infinity that nothing is known."""

    array: Array
    slack: Array
    nan_bits: bool = False  # Its NaNs have only been moved, so their signs and payloads are known.
    rounded: bool = False  # It may be a rounded product, which a sum is free to take unrounded.

    @property
    def dtype(self):
        return DType.of(self.array.dtype)

    @property
    def wide(self):
        return wide(self.array)

    @property
    def size(self):
        return np.abs(self.wide)

    @property
    def hidden_nans(self):
        """Where a NaN's bits are open, so that reading them may give anything."""
        return np.isnan(self.wide) & (not self.nan_bits)


def uniform(array, slack):
    return np.full(array.shape, slack, np.float64)


def unknown_where(condition):
    return np.where(condition, np.inf, 0.0)


def info(dtype):
    return ml_dtypes.finfo(dtype.real.numpy)


def ulp(size, dtype):
    """The gap between neighbouring numbers of this size."""
    _, exponent = np.frexp(np.minimum(size, float(info(dtype).max)))
    gap = np.where(size == 0, 0, np.ldexp(float(info(dtype).eps), exponent - 1))
    return np.maximum(gap, float(info(dtype).smallest_subnormal))


def is_whole(x):
    return (x == np.round(x)) | ~np.isfinite(x)


def whole_limit(dtype):
    """Integers below this are exact."""
    return 2.0 ** (info(dtype).nmant + 1)


def settled(array, slack):
    """Gives up on inexact elements that are not finite, or that may have overflowed."""
    dtype = DType.of(array.dtype)
    slack = np.broadcast_to(slack, array.shape)
    if not (dtype.is_float or dtype.is_complex):
        return unknown_where(slack != 0)
    size = np.abs(wide(array))
    safe = size + slack <= float(info(dtype).max)
    if dtype is DType.F8E8M0FNU:  # Zero and below are NaN.
        safe &= size > slack
    return np.where((slack == 0) | safe, slack, np.inf)
