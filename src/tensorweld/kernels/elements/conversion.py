"""Conversion between any two element types, with one rounding at most."""

from tensorweld.ir.types import DType
from tensorweld.kernels.elements.narrow import narrow, widen
from tensorweld.kernels.loops.expr import Expr, constant, select
from tensorweld.kernels.math.floats import at_least, at_most, bits_of, float_of, mantissa_bits
from tensorweld.target.cpu import Target


def convert(x: Expr, source: DType, wanted: DType, target: Target) -> Expr:
    if source is wanted:
        return x
    x = widen(x, source, target)
    if wanted is DType.BOOL:
        return x.ne(0)
    if wanted.is_narrow_float:
        return narrow(_to_odd_single(x), wanted, target)
    if wanted.is_integer and source.is_float:
        return _saturate(x, wanted)
    return x.cast(wanted)


def _saturate(x: Expr, wanted: DType) -> Expr:
    least, greatest = wanted.limits
    x = at_least(select(x.eq(x), x, 0.0), float(least)) if least else select(x > 0.0, x, 0.0)
    if wanted.bits <= mantissa_bits(x.dtype):  # The limit is a float, and I32 is the cheapest to cast to.
        return at_most(x, float(greatest)).cast(DType.I32 if wanted.bits < 32 else wanted).cast(wanted)
    return select(x < float(greatest + 1), x.cast(wanted), constant(greatest, wanted))


def _to_odd_single(x: Expr) -> Expr:
    """An f32 that is odd if it is inexact. So rounding it again, to fewer bits, sees no false tie."""
    if x.dtype is DType.F32 or x.dtype.bits <= 16:
        return x.cast(DType.F32)
    double = _to_odd_double(x)
    single = double.cast(DType.F32)
    size, rounded = abs(double), abs(single.cast(DType.F64))
    truncated = bits_of(single) - (rounded > size).cast(DType.U32)
    return float_of(truncated | ((rounded < size) | (rounded > size)).cast(DType.U32))


def _to_odd_double(x: Expr) -> Expr:
    if x.dtype.is_float or x.dtype.bits < 64:
        return x.cast(DType.F64)
    low = (1 << 11) - 1
    size = abs(x).cast(DType.U64) if x.dtype.is_signed else x
    return select(size < 1 << 53, x, (x | (x & low) + low) & ~low).cast(DType.F64)
