"""Takes f32s and f64s apart, and keeps rounding errors and overflow out of formulas.

The exponentials and logarithms here are exact at whole powers.
"""

import math
from dataclasses import dataclass
from decimal import Decimal
from typing import Final

from tensorweld.ir.types import DType, Kind
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor, is_inf, maximum, sqrt, where

# log10(2) in two parts. The first is short, so its product with an exponent is exact.
_LOG10_2_HIGH: Final = round(math.log10(2) * 2**32) / 2**32
_LOG10_2_LOW: Final = float(Decimal(2).log10() - Decimal(_LOG10_2_HIGH))


def largest(dtype: DType) -> float:
    return float(dtype.finfo.max)


def exact_sum(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded sum, and what rounding took from it (Knuth)."""
    total = x + y
    share = total - x
    return total, (x - (total - share)) + (y - share)


def exact_square(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded square, and what rounding took from it (Dekker). The square must not overflow."""
    spread = x * (2 ** (x.dtype.finfo.nmant // 2 + 1) + 1)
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


def _format(dtype: DType) -> tuple[int, int, DType]:
    """The bits of the fraction, the exponent's bias, and the signed integer type of the same width."""
    return dtype.finfo.nmant, dtype.finfo.maxexp - 1, DType.sized(Kind.SIGNED, dtype.bits)


def trunc(x: Tensor) -> Tensor:
    return where(x < 0, t.ceil(x), t.floor(x))


def modf(x: Tensor) -> tuple[Tensor, Tensor]:
    return t.copysign(where(t.is_inf(x), 0, x - trunc(x)), x), trunc(x)


def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """A fraction of size in [0.5, 1) and an i32 exponent. Zero, infinity and NaN stay, with exponent 0."""
    width, bias, signed = _format(x.dtype)
    subnormal = abs(x) < 2.0 ** (1 - bias)
    bits = where(subnormal, x * 2.0**width, x).view(signed)
    field = (2 * bias + 1) << width
    exponent = ((bits & field) >> width).astype(DType.I32) - (bias - 1)
    fraction = ((bits & ~field) | (bias - 1) << width).view(x.dtype)
    usual = t.is_finite(x) & (x != 0)
    return where(usual, fraction, x), where(usual, where(subnormal, exponent - width, exponent), 0)


def ldexp(x: Tensor, n: Tensor) -> Tensor:
    """x * 2**n for a signed n of 32 bits or more."""
    width, bias, signed = _format(x.dtype)
    fraction, exponent = frexp(x)
    total = exponent.astype(signed) + _within(n, 4 * bias).astype(signed)
    return _scaled(fraction, _within(total, bias + 2 * width))


def _scaled(x: Tensor, n: Tensor) -> Tensor:
    """x * 2**n for an x near 1. Of the two products, only the second can round."""
    width, bias, _ = _format(x.dtype)
    first, second = (((half + bias) << width).view(x.dtype) for half in (n >> 1, n - (n >> 1)))
    return x * first * second


def _within(n: Tensor, limit: int) -> Tensor:
    return t.minimum(t.maximum(n, -limit), limit)


def exp2(x: Tensor) -> Tensor:
    """Exact for a whole x."""
    width, bias, signed = _format(x.dtype)
    x = _within(x, bias + 2 * width)
    whole = t.round_even(x)
    return _scaled(t.exp((x - whole) * math.log(2)), whole.astype(DType.I32).astype(signed))


def _split_log(x: Tensor) -> tuple[Tensor, Tensor]:
    """A whole n and a small r for which log(x) = n log(2) + r."""
    fraction, exponent = frexp(x)
    low = fraction < math.sqrt(0.5)
    whole = exponent.astype(x.dtype)
    return where(low, whole - 1, whole), t.log(where(low, fraction + fraction, fraction))


def log2(x: Tensor) -> Tensor:
    whole, rest = _split_log(x)
    return whole + rest * math.log2(math.e)


def log10(x: Tensor) -> Tensor:
    if x.dtype is not DType.F64:
        return (t.log(x.astype(DType.F64)) * math.log10(math.e)).astype(x.dtype)
    whole, rest = _split_log(x)
    return whole * _LOG10_2_HIGH + (whole * _LOG10_2_LOW + rest * math.log10(math.e))


def _gap(x: Tensor, y: Tensor) -> Tensor:
    return where(x == y, 0, abs(x - y))  # Equal infinities are no distance apart.


def log_add_exp(x: Tensor, y: Tensor) -> Tensor:
    return t.maximum(x, y) + t.log1p(t.exp(-_gap(x, y)))


def log_add_exp2(x: Tensor, y: Tensor) -> Tensor:
    return t.maximum(x, y) + t.log1p(x.like(2) ** -_gap(x, y)) * math.log2(math.e)


@dataclass(frozen=True, slots=True)
class Fit:
    """A polynomial that stands in for a smooth function on an interval.

    Its coefficients are of the powers of `x - center`, lowest first: for f64, and perhaps fewer for f32.
    """

    center: float
    double: tuple[float, ...]
    single: tuple[float, ...] = ()

    def __call__(self, x: Tensor) -> Tensor:
        coefficients = self.double if x.dtype is DType.F64 else self.single
        return t.polynomial(x - self.center if self.center else x, coefficients)
