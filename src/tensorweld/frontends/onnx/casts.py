"""Changes of element type."""

from typing import Final

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.site import Site, Table
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.bits import bitcast
from tensorweld.library.floats import truncated
from tensorweld.library.tensor import Tensor

_MANTISSA_BITS: Final = 52  # Of an f64.
_ROUNDINGS: Final = {"down": 0, "nearest": 1 << _MANTISSA_BITS - 1, "up": (1 << _MANTISSA_BITS) - 1}


def _cast(site: Site, dtype: DType) -> Tensor:
    x = site.input(0)
    if x.dtype is dtype:
        return x
    if dtype is DType.F8E8M0FNU:
        return _to_power_of_two(site, x)
    if dtype.is_float and dtype.bits == 8 and site.flag("saturate", True):
        return _saturated(site, x, dtype)
    if dtype.is_sub_byte and x.dtype.is_float:
        return to_finite_float(x, dtype) if dtype.is_float else truncated(_round_away(x), dtype)
    return truncated(x, dtype)


def to_finite_float(x: Tensor, dtype: DType) -> Tensor:
    """For a type that has no NaN, ONNX specifies the greatest value in its place."""
    x = x.astype(x.dtype.accumulator)
    return t.where(t.is_nan(x), float(dtype.finfo.max), x).astype(dtype)


def _round_away(x: Tensor) -> Tensor:
    """Integers narrower than a byte round, where wider ones truncate."""
    x = x.astype(x.dtype.accumulator)
    whole = t.floor(abs(x))
    return t.copysign(t.where(abs(x) - whole >= 0.5, whole + 1, whole), x)


def _saturated(site: Site, x: Tensor, dtype: DType) -> Tensor:
    x = x.astype(x.dtype.accumulator if x.dtype.is_float else DType.F64)
    largest = float(dtype.finfo.max)
    bounded = t.minimum(t.maximum(x, -largest), largest)
    if site.opset < 24 and dtype in (DType.F8E4M3FNUZ, DType.F8E5M2FNUZ):
        bounded = t.where(t.is_inf(x), np.nan, bounded)
    return bounded.astype(dtype)


def _to_power_of_two(site: Site, x: Tensor) -> Tensor:
    """The type is an exponent alone, from -127 to 127, with 255 for NaN. ONNX Runtime takes x < 0 for 0."""
    x = x.astype(DType.F64)
    rounded = x.view(DType.I64) + site.choice("round_mode", "up", _ROUNDINGS)
    exponent = (rounded >> _MANTISSA_BITS) - (1023 - 127)
    invalid = t.is_nan(x) if site.flag("saturate", True) else ~((x >= 2.0**-127) & (x <= 2.0**127))
    code = t.where(invalid, 255, t.minimum(t.maximum(exponent, 0), 254))
    return code.astype(DType.U8).view(DType.F8E8M0FNU)


def _bit_cast(site: Site) -> Tensor:
    x, dtype = site.input(0), site.dtype("to")
    if max(x.dtype.bits, 8 * (x.dtype is DType.BOOL)) != max(dtype.bits, 8 * (dtype is DType.BOOL)):
        raise ShapeError(f"cannot read the bits of {x.dtype} as {dtype}: their widths differ")
    x = x.astype(DType.U8) if x.dtype is DType.BOOL else x
    return x.view(DType.U8) != 0 if dtype is DType.BOOL else x.wrap(bitcast(x.b, x.value, dtype))


OPS: Final[Table] = {
    "BitCast": _bit_cast,
    "Cast": lambda site: _cast(site, site.dtype("to")),
    "CastLike": lambda site: _cast(site, site.input(1).dtype),
}
