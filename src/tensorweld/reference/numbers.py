"""Elements as NumPy computes with them: conversion, rounding, wide types, and regions of scalars."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import Array, DType


def dtype_of(x: Array) -> DType:
    return DType.of(x.dtype)


def native(x: Array) -> Array:
    """The same values in a type that NumPy itself has exact arithmetic for."""
    dtype = dtype_of(x)
    if dtype.is_narrow_float:
        return x.astype(np.float64)
    if dtype.is_sub_byte:
        return x.astype(np.int8 if dtype.is_signed else np.uint8)
    return x


def wide(x: Array) -> Array:
    """Like `native`, with every float and complex number in double precision."""
    dtype = dtype_of(x)
    if dtype.is_float or dtype.is_complex:
        return x.astype(np.float64 if dtype.is_float else np.complex128, copy=False)
    return native(x)


def narrow(x: Array, dtype: DType) -> Array:
    """Undoes `native` or `wide`: floats round once, to nearest even, and integers wrap."""
    x = np.asarray(x)
    if dtype.saturates:  # A NaN gives -0, as in XLA. ml_dtypes goes by its sign, which is unspecified.
        x = np.where(np.isnan(x), -0.0, x)
    if dtype.is_narrow_float and x.dtype == np.float64:
        # ml_dtypes goes through float32, which would round twice.
        single = x.astype(np.float32)
        x = to_odd(single, x - single)
    if dtype is DType.F8E8M0FNU:  # Ties go up, which older versions of ml_dtypes do not heed.
        single = x.astype(np.float32)
        exponent = np.where(single < 1.5 * 2.0**-127, 0, bits_of(single) + (1 << 22) >> 23)
        return np.where(single > 0, exponent, 255).astype(np.uint8).view(dtype.numpy)
    return x.astype(dtype.numpy, copy=False)


def to_odd(rounded: Array, error: Array) -> Array:
    """Moves each inexact value to its odd neighbour, so that a later rounding sees no false tie."""
    inexact_and_even = (np.abs(error) > 0) & (bits_of(rounded) & 1 == 0)
    towards = np.copysign(np.inf, error).astype(rounded.dtype)
    return np.where(inexact_and_even, np.nextafter(rounded, towards), rounded)


def bits_of(x: Array) -> Array:
    """The bits of each element, as an unsigned integer."""
    bits, dtype = np.asarray(x).view(f"u{x.dtype.itemsize}"), dtype_of(x)
    return bits & (1 << dtype.bits) - 1 if dtype.is_sub_byte else bits


def total_order(x: Array) -> Array:
    """Unsigned keys that order floats as -NaN < -inf < -0 < +0 < +inf < +NaN."""
    bits, dtype = bits_of(x), dtype_of(x)
    if dtype is DType.F8E8M0FNU:  # It has no sign bit.
        return bits
    sign = bits.dtype.type(1 << dtype.bits - 1)
    keys: Array = np.where(bits & sign, bits ^ (1 << dtype.bits) - 1, bits | sign)
    if dtype.spelling.endswith("FNUZ"):  # The one NaN has the bits of -0. Negatives move up to make room.
        keys = np.where(bits == sign, 0, np.where(bits & sign, keys + 1, keys))
    return keys


def convert(x: Array, target: DType) -> Array:
    source = dtype_of(x)
    if source is target:
        return x
    x = native(x)
    if source.is_complex and not target.is_complex:
        x = x.real
    if target is DType.BOOL:
        return np.asarray(x != 0)
    if target.is_integer and x.dtype.kind == "f":
        return _saturate(x.astype(np.float64), target)
    if target.is_narrow_float and x.dtype.kind != "f":
        x = _integer_to_odd_double(x)
    return narrow(x, target)


def _saturate(x: Array, target: DType) -> Array:
    least, greatest = target.limits
    integer = np.int64 if target.is_signed else np.uint64
    too_large = x >= float(greatest + 1)  # A power of two, so exact where `greatest` is not.
    inside = np.where(too_large | np.isnan(x), 0.0, np.maximum(x, float(least)))
    return np.where(too_large, integer(greatest), inside.astype(integer)).astype(target.numpy)


def _integer_to_odd_double(x: Array) -> Array:
    if x.dtype.itemsize < 8:
        return x.astype(np.float64)
    high, low = (x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64)
    total = high + low
    return to_odd(total, low - (total - high))


@dataclass(frozen=True, slots=True)
class Region:
    """A region as a function, which can be applied to every element of whole arrays at once."""

    graph: Graph
    run: Callable[[Graph, Sequence[Array]], Sequence[Array]]

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return self.run(self.graph, arrays)

    def map(self, arrays: Sequence[Array]) -> list[Array]:
        """Applies a function of scalars at each index of the arrays, which broadcast together."""
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        if _is_elementwise(self.graph):
            return [np.broadcast_to(result, shape) for result in self(arrays)]
        arrays = [np.broadcast_to(x, shape) for x in arrays]
        results = [np.empty(shape, value.dtype.numpy) for value in self.graph.results]
        for index in np.ndindex(shape):
            for result, element in zip(results, self([np.asarray(x[index]) for x in arrays]), strict=True):
                result[index] = element
        return results


def _is_elementwise(graph: Graph) -> bool:
    return all(
        isinstance(node.op, ops.Elementwise | ops.Constant | ops.Call)
        and not any(result.shape for result in node.results)
        for node in graph.all_nodes()
    )
