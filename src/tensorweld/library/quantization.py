"""Linear quantization, and exact products of quantized operands.

A product takes its operands straight from a conversion to i32, and corrects for zero points afterwards.
So a kernel can see how narrow the operands are. A zero point of None is zero.
"""

import math
from dataclasses import replace

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.types import DType, Shape, other_axes, pick
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_shapes, broadcast_to, dot, move_axis, with_kept_axes
from tensorweld.library.tensor import Tensor


def to_integers(scaled: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Rounds to even, adds the zero point, which has the same shape, and saturates. NaN gives 0."""
    quantized = t.round_even(scaled.astype(scaled.dtype.accumulator))
    if zero is not None:
        quantized += zero.astype(quantized.dtype)
    return quantized.astype(dtype)


def onto_product(part: Tensor, op: ops.Dot, side: int, shape: Shape) -> Tensor:
    """Spreads over a product what has the axes of operand 0 or 1, with size 1 along those that are summed."""
    summed, batch = (op.rhs_contract, op.rhs_batch) if side else (op.lhs_contract, op.lhs_batch)
    free, kept = other_axes(part.rank, summed, batch), other_axes(part.rank, summed)
    first = len(shape) - len(free) if side else len(batch)
    places = tuple(batch.index(axis) if axis in batch else first + free.index(axis) for axis in kept)
    return part.reshape(pick(part.shape, kept)).broadcast(shape, places)


def integer_dot(op: ops.Dot, x: Tensor, y: Tensor, x_zero: Tensor | None, y_zero: Tensor | None) -> Tensor:
    """A zero point has its operand's rank, and size 1 along the axes that are summed."""
    x, y = x.astype(DType.I32), y.astype(DType.I32)
    product = dot(x, y, op)

    def spread(part: Tensor, side: int) -> Tensor:
        return onto_product(part.astype(DType.I32), op, side, product.shape)

    if x_zero is not None:
        columns = spread(with_kept_axes(y.sum(op.rhs_contract), y.shape, op.rhs_contract), 1)
        if y_zero is not None:
            columns -= spread(y_zero, 1) * math.prod(pick(y.shape, op.rhs_contract))
        product -= spread(x_zero, 0) * columns
    if y_zero is not None:
        rows = with_kept_axes(x.sum(op.lhs_contract), x.shape, op.lhs_contract)
        product -= spread(y_zero, 1) * spread(rows, 0)
    return product


def integer_matmul(x: Tensor, y: Tensor, x_zero: Tensor | None, y_zero: Tensor | None) -> Tensor:
    """Of matrices or stacks of them. The zero points broadcast to [..., rows, 1] and [..., 1, columns]."""
    op = ops.Dot((x.rank - 1,), (0,))
    if y.rank > 2:
        batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
        x, y = (broadcast_to(each, batch + each.shape[-2:]) for each in (x, y))
        leading = tuple(range(len(batch)))
        op = ops.Dot((len(batch) + 1,), (len(batch),), leading, leading)
    x_zero = None if x_zero is None else broadcast_to(x_zero, (*x.shape[:-1], 1))
    y_zero = None if y_zero is None else broadcast_to(y_zero, (*y.shape[:-2], 1, y.shape[-1]))
    return integer_dot(op, x, y, x_zero, y_zero)


def integer_convolve(
    op: ops.Convolution, x: Tensor, kernel: Tensor, x_zero: Tensor | None, kernel_zero: Tensor | None
) -> Tensor:
    """With one batch group. `x_zero` is a scalar, and `kernel_zero` has one element for each output."""
    if x_zero is not None:
        window, space = op.sliding, x.rank - 2
        holes = tuple(step - 1 for step in window.input_dilation)
        padding = ops.Pad((0, *window.low, 0), (0, *window.high, 0), (0, *holes, 0))
        x = x.wrap(x.b.add(padding, x.value, x_zero.value))
        window = replace(window, low=(0,) * space, high=(0,) * space, input_dilation=(1,) * space)
        op = replace(op, sliding=window)
    x, kernel = x.astype(DType.I32), kernel.astype(DType.I32)
    result = x.wrap(x.b.add(op, x.value, kernel.value))
    if x_zero is not None:
        totals = kernel.sum(tuple(range(kernel.rank - 1)))
        if kernel_zero is not None:
            totals -= kernel_zero.astype(DType.I32) * math.prod(kernel.shape[:-1])
        result -= broadcast_to(x_zero.astype(DType.I32) * totals, result.shape)
    if kernel_zero is not None:
        groups, (*places, outputs) = op.feature_groups, result.shape
        sums = x.wrap(x.b.add(op, x.value, x.b.full(1, DType.I32, (*kernel.shape[:-1], groups))))
        sums = sums.broadcast((*places, groups, outputs // groups), tuple(range(x.rank)))
        result -= broadcast_to(kernel_zero.astype(DType.I32), result.shape) * sums.reshape(result.shape)
    return result


def integer_convolution(
    x: Tensor,
    kernel: Tensor,
    x_zero: Tensor | None,
    kernel_zero: Tensor | None,
    window: ops.Sliding,
    groups: int,
) -> Tensor:
    """The same with channels first, as `layers.convolution`."""
    if x.rank < 3 or x.rank != kernel.rank:
        raise ShapeError(f"cannot convolve {x.value.type} with {kernel.value.type}")
    x, kernel = move_axis(x, 1, x.rank - 1), kernel.transpose((*range(2, x.rank), 1, 0))
    result = integer_convolve(ops.Convolution(window, groups), x, kernel, x_zero, kernel_zero)
    return move_axis(result, x.rank - 1, 1)
