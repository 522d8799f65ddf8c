"""Quantizing, dequantizing, and the products of quantized tensors."""

import math
from typing import Final

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.onnx.context import ImportContext, Table
from tensorweld.formats.onnx.elementwise import to_finite_float
from tensorweld.formats.onnx.layers import images, shaped
from tensorweld.formats.onnx.layers.products import geometry, with_bias
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, clip, repeat, resized, wide, with_rank
from tensorweld.library.layers import per_channel
from tensorweld.library.quantization import integer_convolution, integer_matmul, to_integers
from tensorweld.library.tensor import Tensor


def _zero_point(ctx: ImportContext, index: int) -> Tensor | None:
    """None if it is left out or known to be zero, which spares the arithmetic."""
    if ctx.optional(index) is None:
        return None
    known = ctx.if_known(index)
    return None if known is not None and not known.astype(float).any() else ctx.input(index)


def _expanded(ctx: ImportContext, parameter: Tensor) -> Tensor:
    """A scale or a zero point for each element of the input, from one for all, for each slice or block."""
    x, block = ctx.input(0), ctx.integer("block_size", 0)
    if parameter.value.type.size == 1 and not (block and parameter.rank == x.rank > 1):
        return parameter.reshape(()).broadcast(x.shape, ())
    axis = ctx.axis(x.rank, 1) if x.rank != 1 else 0
    size = x.shape[axis]
    if block <= 0:
        return shaped(parameter, (size,), "a scale or zero point").broadcast(x.shape, (axis,))
    blocks, block = -(-size // block), min(block, size)
    shaped(parameter, resized(x.shape, axis, blocks), "a blocked scale or zero point")
    return repeat(parameter, axis, block).slice(axis, 0, size)


def _check_granularity(ctx: ImportContext) -> None:
    scale, zero = ctx.input(1), ctx.optional(2)
    if zero is not None and zero.value.type.size != scale.value.type.size:
        raise ShapeError(f"the zero point is {zero.value.type}, but the scale is {scale.value.type}")
    if ctx.integer("block_size", 0) < 0:
        raise ShapeError("block_size cannot be negative")


def _quantize(ctx: ImportContext) -> Tensor:
    x, scale, stated = ctx.input(0), ctx.input(1), ctx.optional(2)
    dtype = ctx.dtype("output_dtype", DType.U8 if stated is None else stated.dtype)
    if stated is not None and stated.dtype is not dtype:
        raise ShapeError(f"output_dtype is {dtype}, but the zero point is {stated.dtype}")
    _check_granularity(ctx)
    # ONNX Runtime divides in f32, also by a narrower scale.
    precision = ctx.dtype("precision", DType.F64 if scale.dtype.is_integer else DType.F32)
    scaled = wide(x.astype(precision) / _expanded(ctx, scale.astype(precision)))
    zero = _zero_point(ctx, 2)
    zero = None if zero is None else _expanded(ctx, zero)
    if dtype.is_integer:
        quantized = t.round_even(scaled) if zero is None else t.round_even(scaled) + zero.astype(scaled.dtype)
        # NaN gives the least integer, as in ONNX Runtime. Passes need the rounding next to the division.
        return (t.where(t.is_nan(quantized), -math.inf, quantized) if dtype.is_signed else quantized).astype(
            dtype
        )
    if zero is not None:
        scaled += zero.astype(scaled.dtype)
    if dtype.saturates:
        return to_finite_float(scaled, dtype)
    if ctx.flag("saturate", True):
        largest = float(dtype.finfo.max)
        scaled = clip(scaled, -largest, largest)
    return scaled.astype(dtype)


def _dequantize(ctx: ImportContext) -> Tensor:
    x, scale, zero = ctx.input(0), ctx.input(1), _zero_point(ctx, 2)
    _check_granularity(ctx)
    exact = DType.I32 if x.dtype.is_integer else DType.F32
    quantized = x.astype(exact) if zero is None else x.astype(exact) - _expanded(ctx, zero.astype(exact))
    result = quantized.astype(DType.F32) * _expanded(ctx, scale.astype(DType.F32))
    return result.astype(ctx.dtype("output_dtype", scale.dtype))


def _dynamic_quantize(ctx: ImportContext) -> list[Tensor]:
    x = ctx.input(0)
    axes = tuple(range(x.rank))
    low, high = t.minimum(x.reduce(Fn.MINIMUM, axes), 0), t.maximum(x.reduce(Fn.MAXIMUM, axes), 0)
    scale = t.where(high == low, 1, (high - low) / 255)
    zero = to_integers(-low / scale, None, DType.U8)
    return [to_integers(x / scale, zero, DType.U8), scale, zero]


def _by_rows(parameter: Tensor) -> Tensor:
    """A vector that belongs to the left operand has an element for each row."""
    return parameter.reshape((*parameter.shape, 1)) if parameter.rank == 1 else parameter


def _matrices(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    if not x.rank or not y.rank:
        raise ShapeError("a scalar has no matrix product")
    return with_rank(x, 2), y.reshape((*y.shape, 1)) if y.rank == 1 else y


def _without_added_axes(product: Tensor, x: Tensor, y: Tensor) -> Tensor:
    *batch, rows, columns = product.shape
    return product.reshape((*batch, *[rows][: x.rank - 1], *[columns][: y.rank - 1]))


def _parameters(x: Tensor | None, y: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Those of a product's two operands. Neither may vary along the axis that is summed."""
    x = None if x is None else _by_rows(x)
    if (x is not None and x.shape[-1:] not in ((), (1,))) or (
        y is not None and y.shape[-2:-1] not in ((), (1,))
    ):
        raise ShapeError("scales and zero points must be for the whole tensor, A's rows or B's columns")
    return x, y


def _matmul_integer(ctx: ImportContext) -> Tensor:
    x, y = ctx.input(0), ctx.input(1)
    zeros = _parameters(_zero_point(ctx, 2), _zero_point(ctx, 3))
    return _without_added_axes(integer_matmul(*_matrices(x, y), *zeros), x, y)


def _linear_matmul(ctx: ImportContext) -> Tensor:
    x, y, dtype = ctx.input(0), ctx.input(3), ctx.input(7).dtype
    if not (x.dtype.is_integer and y.dtype.is_integer and dtype.is_integer):
        raise UnsupportedError("QLinearMatMul is supported only for integers")
    product = integer_matmul(*_matrices(x, y), *_parameters(_zero_point(ctx, 2), _zero_point(ctx, 5)))
    _parameters(ctx.input(1), ctx.input(4))
    left, right = (broadcast_to(wide(s), product.shape) for s in (_by_rows(ctx.input(1)), ctx.input(4)))
    scaled = product.astype(DType.F32) * (left * right / wide(ctx.scalar(6)))
    return _without_added_axes(to_integers(scaled, ctx.scalar(7), dtype), x, y)


def _by_outputs(parameter: Tensor, kernel: Tensor) -> Tensor:
    if parameter.value.type.size == 1:
        return parameter.reshape(()).broadcast(kernel.shape[:1], ())
    return shaped(parameter, kernel.shape[:1], "the kernel's scale or zero point")


def _convolved(ctx: ImportContext, kernel: Tensor, zeros: tuple[int, int]) -> Tensor:
    """`zeros` are the positions of the two zero points among the inputs."""
    x, kernel_zero = images(ctx), _zero_point(ctx, zeros[1])
    window, groups = geometry(ctx, x, kernel)
    x_zero = None if _zero_point(ctx, zeros[0]) is None else ctx.scalar(zeros[0])
    kernel_zero = None if kernel_zero is None else _by_outputs(kernel_zero, kernel)
    return integer_convolution(x, kernel, x_zero, kernel_zero, window, groups)


def _linear_conv(ctx: ImportContext) -> Tensor:
    kernel = ctx.input(3)
    sums = with_bias(_convolved(ctx, kernel, (2, 5)), ctx.optional(8))
    factors = ctx.scalar(1) * _by_outputs(ctx.input(4), kernel) / ctx.scalar(6)
    return to_integers(sums.astype(DType.F32) * per_channel(factors, sums), ctx.scalar(7), ctx.input(7).dtype)


OPS: Final[Table] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul_integer,
    "QLinearMatMul": _linear_matmul,
    "ConvInteger": lambda ctx: _convolved(ctx, ctx.input(1), (2, 3)),
    "QLinearConv": _linear_conv,
}
