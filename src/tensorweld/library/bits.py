"""Ops on the bits of a number: reading them as another type, and dropping precision."""

import math

from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, Kind, Shape
from tensorweld.library.tensor import Tensor, imag, iota, is_nan, make_complex, real, stack, where


def bitcast(b: Builder, x: Value, dtype: DType) -> Value:
    """The same bits as another type, least significant first.

    A narrower type adds a last axis for the pieces of each element, and a wider type consumes one.
    """
    shape = _result_shape(x, dtype)
    source = Tensor(b, x)
    if x.dtype.is_complex:
        source = stack([real(source), imag(source)], -1)
    if not dtype.is_complex:
        return _regroup(source, dtype, shape).value
    parts = _regroup(source, dtype.real, (*shape, 2))
    return make_complex(parts.at(-1, 0), parts.at(-1, 1)).value


def _result_shape(x: Value, dtype: DType) -> Shape:
    if dtype.bits == x.dtype.bits:
        return x.shape
    if dtype.bits < x.dtype.bits:
        return (*x.shape, x.dtype.bits // dtype.bits)
    pieces = dtype.bits // x.dtype.bits
    if x.shape[-1:] != (pieces,):
        raise ShapeError(f"to be read as {dtype}, {x.type} must have a last dimension of {pieces}")
    return x.shape[:-1]


def _regroup(x: Tensor, dtype: DType, shape: Shape) -> Tensor:
    if dtype.bits == x.dtype.bits:
        return x.view(dtype).reshape(shape)
    if dtype.bits < x.dtype.bits:
        return _split(x.bits(), dtype).reshape(shape)
    return _join(x.reshape((*shape, dtype.bits // x.dtype.bits)), dtype)


def _split(words: Tensor, dtype: DType) -> Tensor:
    shape = (*words.shape, words.dtype.bits // dtype.bits)
    shifts = iota(words.b, words.dtype, shape, -1) * dtype.bits
    pieces = words.broadcast(shape, tuple(range(words.rank))) >> shifts
    if dtype is DType.BOOL:
        return (pieces & 1) != 0
    return pieces.astype(DType.sized(Kind.UNSIGNED, dtype.bits)).view(dtype)


def _join(x: Tensor, dtype: DType) -> Tensor:
    pieces = (x if x.dtype is DType.BOOL else x.bits()).astype(DType.sized(Kind.UNSIGNED, dtype.bits))
    word = pieces.at(-1, 0)
    for index in range(1, x.shape[-1]):
        word |= pieces.at(-1, index) << index * x.dtype.bits
    return word.view(dtype)


def reduce_precision(b: Builder, x: Value, exponent_bits: int, mantissa_bits: int) -> Value:
    """Rounds to a float format with no subnormals, and back. With no mantissa, NaN becomes infinity."""
    if not x.dtype.is_float:
        raise ShapeError(f"reduce_precision is not defined for {x.dtype}")
    if exponent_bits < 1 or mantissa_bits < 0:
        raise ShapeError(f"no float has {exponent_bits} exponent bits and {mantissa_bits} mantissa bits")
    own = x.dtype.finfo
    # The formats of 8 bits or fewer each spell zero, infinity and NaN in their own way.
    source = Tensor(b, x).astype(DType.F32 if x.dtype.bits <= 8 else x.dtype)
    result = source
    if mantissa_bits < own.nmant:
        result = _round_mantissa(result, mantissa_bits)
    if exponent_bits < own.nexp:
        result = _limit_exponent(result, exponent_bits)
    return where(is_nan(source), source if mantissa_bits else math.inf, result).astype(x.dtype).value


def _round_mantissa(x: Tensor, kept: int) -> Tensor:
    """Ties go to even. A carry out of the mantissa correctly raises the exponent."""
    dropped = int(x.dtype.finfo.nmant) - kept
    bits = x.bits()
    almost_half = (1 << dropped - 1) - 1
    rounded = bits + ((bits >> dropped) & 1) + almost_half
    return (rounded >> dropped << dropped).view(x.dtype)


def _limit_exponent(x: Tensor, exponent_bits: int) -> Tensor:
    greatest = 2 ** (exponent_bits - 1) - 1
    size = abs(x)
    flushed = where(size < 2.0 ** (1 - greatest), x * 0, x)
    return where(size >= 2.0 ** (greatest + 1), x * math.inf, flushed)
