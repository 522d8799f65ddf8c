"""Linear quantization, and exact products of quantized operands.

A product takes its operands straight from a conversion to i32, and corrects for zero points afterwards.
So a kernel can see how narrow the operands are. A zero point of None is zero.
"""

import math
from dataclasses import replace

from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, matmul, pad
from tensorweld.library.tensor import Tensor


def to_integers(scaled: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Rounds to even, adds the zero point, which has the same shape, and saturates. NaN gives 0."""
    levels = t.round_even(scaled.astype(scaled.dtype.accumulator))
    if zero is not None:
        levels += zero.astype(levels.dtype)
    return levels.astype(dtype)


def integer_matmul(x: Tensor, y: Tensor, x_zero: Tensor | None, y_zero: Tensor | None) -> Tensor:
    """Of matrices or stacks of them. The zero points broadcast to [..., rows, 1] and [..., 1, columns]."""
    x, y = x.astype(DType.I32), y.astype(DType.I32)
    product = matmul(x, y)

    def widened(part: Tensor) -> Tensor:
        return broadcast_to(part.astype(DType.I32), product.shape)

    if x_zero is not None:
        columns = widened(y.sum((y.rank - 2,)).reshape((*y.shape[:-2], 1, y.shape[-1])))
        if y_zero is not None:
            columns -= widened(y_zero) * x.shape[-1]
        product -= widened(x_zero) * columns
    if y_zero is not None:
        product -= widened(y_zero) * widened(x.sum((x.rank - 1,)).reshape((*x.shape[:-1], 1)))
    return product


def integer_convolution(
    x: Tensor,
    kernel: Tensor,
    x_zero: Tensor | None,
    kernel_zero: Tensor | None,
    window: ops.Sliding,
    groups: int,
) -> Tensor:
    """As `layers.convolution`. `x_zero` is a scalar, and `kernel_zero` has one element for each output."""
    if x_zero is not None:
        x = pad(x, (0, 0, *window.low), (0, 0, *window.high), x_zero)
        window = replace(window, low=(0,) * (x.rank - 2), high=(0,) * (x.rank - 2))
    x, kernel = x.astype(DType.I32), kernel.astype(DType.I32)
    result = layers.convolution(x, kernel, window, groups)
    if x_zero is not None:
        totals = kernel.sum(tuple(range(1, kernel.rank)))
        if kernel_zero is not None:
            totals -= kernel_zero.astype(DType.I32) * math.prod(kernel.shape[1:])
        result -= layers.per_channel(x_zero.astype(DType.I32) * totals, result)
    if kernel_zero is not None:
        ones = x.wrap(x.b.full(1, DType.I32, (groups, *kernel.shape[1:])))
        batch, outputs, *space = result.shape
        sums = layers.convolution(x, ones, window, groups)
        sums = sums.broadcast((batch, groups, outputs // groups, *space), (0, 1, *range(3, x.rank + 1)))
        result -= layers.per_channel(kernel_zero.astype(DType.I32), result) * sums.reshape(result.shape)
    return result
