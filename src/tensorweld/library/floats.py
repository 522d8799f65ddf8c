"""Tools for keeping rounding errors and overflow out of a formula, in f32 or f64."""

import math

import numpy as np

from tensorweld.ir.types import DType
from tensorweld.library.tensor import Tensor, is_inf, maximum, sqrt, where


def largest(dtype: DType) -> float:
    return float(np.finfo(dtype.numpy).max)


def precision(dtype: DType) -> int:
    """The number of significant bits."""
    return int(np.finfo(dtype.numpy).nmant) + 1


def exact_sum(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded sum, and what rounding took from it (Knuth)."""
    total = x + y
    share = total - x
    return total, (x - (total - share)) + (y - share)


def exact_square(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded square, and what rounding took from it (Dekker). The square must not overflow."""
    spread = x * (2 ** ((precision(x.dtype) + 1) // 2) + 1)
    high = spread - (spread - x)
    low = x - high
    square = x * x
    return square, high * high - square + 2 * high * low + low * low


class Scale:
    """A power of two for each element, to divide by so that the parts' squares are safe to take."""

    def __init__(self, *parts: Tensor) -> None:
        self.size = abs(parts[0])
        for part in parts[1:]:
            self.size = maximum(self.size, abs(part))
        bound = largest(self.size.dtype) ** 0.4
        self.large, self.small = self.size > bound, self.size < 1 / bound
        self.exponent = 90 if self.size.dtype is DType.F32 else 714  # Even, and a multiple of 3.
        self.inverse = self.root(-1)

    def root(self, degree: int) -> Tensor:
        factor = 2.0 ** (self.exponent // degree)
        return self._choose(factor, 1 / factor, 1)

    def log(self) -> Tensor:
        return self._choose(self.exponent * math.log(2), -self.exponent * math.log(2), 0)

    def _choose(self, large: float, small: float, usual: float) -> Tensor:
        return where(self.large, large, where(self.small, small, self.size.like(usual)))


def plain_hypot(x: Tensor, y: Tensor) -> Tensor:
    """For parts that are already scaled. An infinity wins over a NaN."""
    return where(is_inf(x) | is_inf(y), math.inf, sqrt(x * x + y * y))


def hypot(x: Tensor, y: Tensor) -> Tensor:
    scale = Scale(x, y)
    return plain_hypot(x * scale.inverse, y * scale.inverse) * scale.root(1)


def truncated(x: Tensor, dtype: DType) -> Tensor:
    """Converts as C does on x86, and so as NumPy, PyTorch and ONNX Runtime do there.

    NaN and all that does not fit give the least int32 or int64, which then wraps into any other type.
    """
    if not (x.dtype.is_float and dtype.is_integer):
        return x.astype(dtype)
    x, signed = x.astype(x.dtype.accumulator), DType.I64 if dtype.limits[1] >= 1 << 31 else DType.I32
    least = signed.limits[0]
    if dtype is DType.U64:
        is_high = x >= -float(least)
        low = truncated(where(is_high, x + float(least), x), signed)
        return where(is_high, low ^ least, low).astype(dtype)
    return where(x < -float(least), x.astype(signed), least).astype(dtype)
