"""Pools, and the inverse of a max pool."""

import math
from dataclasses import replace
from typing import Final

from tensorweld.errors import ShapeError
from tensorweld.formats.onnx.context import ImportContext, Table
from tensorweld.formats.onnx.layers import check_fits, images, read_window, shaped, stated_window
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.ops.checks import check_at_least, check_lengths
from tensorweld.ir.sizes import larger, smaller
from tensorweld.ir.types import Axes, DType, Shape
from tensorweld.library import layers, pooling
from tensorweld.library import tensor as t
from tensorweld.library.arrays import in_range, norm, powers, root, scatter, wide, with_kept_axes
from tensorweld.library.tensor import Tensor


def _windows(ctx: ImportContext) -> tuple[Shape, ops.Sliding, ops.Sliding]:
    """The kernel's sizes, and its window without and with what `ceil_mode` adds."""
    space, sizes = images(ctx).shape[2:], ctx.integers("kernel_shape")
    window = read_window(ctx, space, sizes)
    spans = pooling.spans(sizes, window.window_dilation) * 2
    if any(pad >= span for pad, span in zip((*window.low, *window.high), spans, strict=True)):
        raise ShapeError("the pads must be smaller than the window")
    if not ctx.flag("ceil_mode"):
        return sizes, window, window
    whole = pooling.rounded_up(window, space, sizes)
    check_fits(whole, space, sizes)
    return sizes, window, whole


def _max_pool(ctx: ImportContext) -> list[Tensor]:
    x, (sizes, _, window) = ctx.input(0), _windows(ctx)
    peaks = layers.pool(Fn.MAXIMUM, x, sizes, window)
    if not ctx.wants(1):
        return [peaks]
    space, positions = x.shape[2:], pooling.max_positions(x, sizes, window)
    if ctx.flag("storage_order"):
        positions = _column_major(positions, space)
    planes = t.iota(ctx.b, DType.I64, (math.prod(x.shape[:2]),)).reshape(x.shape[:2])
    return [peaks, positions + planes.broadcast(peaks.shape, (0, 1)) * math.prod(space)]


def _column_major(positions: Tensor, space: Shape) -> Tensor:
    result = positions.like(0)
    for axis, size in enumerate(space):
        result += positions / math.prod(space[axis + 1 :]) % size * math.prod(space[:axis])
    return result


def _average_pool(ctx: ImportContext) -> Tensor:
    """Where a last window overhangs the padding, that part is not counted, as in PyTorch and ONNX Runtime."""
    sizes, window, _ = _windows(ctx)
    ceil, count_padding = ctx.flag("ceil_mode"), ctx.flag("count_include_pad")
    x = ctx.input(0)
    for axis, high in enumerate(window.high, 2):  # Nor is what negative padding cuts off.
        x = x.pad(axis, 0, smaller(high, 0))
    window = replace(window, high=tuple(larger(high, 0) for high in window.high))
    return pooling.average_pool(x, sizes, window, ceil=ceil, count_padding=count_padding)


def quantized_average_pool(ctx: ImportContext) -> Tensor:
    """ONNX Runtime's pool of integers does count the overhang with the padding."""
    sizes, _, whole = _windows(ctx)
    return pooling.average_pool(ctx.input(0), sizes, whole, count_padding=ctx.flag("count_include_pad"))


def _order(ctx: ImportContext) -> int:
    order = ctx.integer("p", 2)
    if order < 1:
        raise ShapeError(f"p must be at least 1, but is {order}")
    return order


def _lp_pool(ctx: ImportContext) -> Tensor:
    x, (sizes, _, window), order = ctx.input(0), _windows(ctx), _order(ctx)
    return root(layers.pool(Fn.ADD, powers(wide(x), order), sizes, window), order).astype(x.dtype)


def _global_pool(ctx: ImportContext) -> Tensor:
    x = images(ctx)
    if 0 in x.shape[2:] and x.shape[0]:
        raise ShapeError(f"there is nothing to pool in {x.value.type}")
    axes: Axes = tuple(range(2, x.rank))
    if ctx.op == "GlobalAveragePool":
        pooled = layers.mean(x, axes)
    elif ctx.op == "GlobalMaxPool":
        pooled = x.reduce(Fn.MAXIMUM, axes)
    else:
        pooled = norm(wide(x), axes, _order(ctx)).astype(x.dtype)
    return with_kept_axes(pooled, x.shape, axes)


def _max_unpool(ctx: ImportContext) -> Tensor:
    x, sizes = images(ctx), ctx.integers("kernel_shape")
    check_lengths(x.rank - 2, kernel_shape=sizes)
    window, indices = stated_window(ctx, sizes), shaped(ctx.input(1), x.shape, "the indices")
    space = [
        (size - 1) * window.strides[axis] + sizes[axis] - window.low[axis] - window.high[axis]
        for axis, size in enumerate(x.shape[2:])
    ]
    shape = ctx.sizes(2) or (*x.shape[:2], *space)
    check_lengths(x.rank, output_shape=shape)
    check_at_least(0, output_shape=shape)
    ctx.require(in_range(indices, math.prod(shape)), "an index is outside the result")
    return scatter(ctx.full(0, x.dtype, (math.prod(shape),)), [indices], (0,), x).reshape(shape)


OPS: Final[Table] = {
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "GlobalLpPool": _global_pool,
    "MaxUnpool": _max_unpool,
}
