"""Convolutions and pools, forward and backward."""

import math
from collections.abc import Sequence

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, Shape, other_axes
from tensorweld.library import arrays, layers, pooling
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, constant, move_axis, wide
from tensorweld.library.tensor import Tensor
from tensorweld.torch.aten.context import ImportContext, Ints, Results, each_axis, handles


def _window(x: Tensor, strides: Ints, padding: Ints, dilations: Ints) -> ops.Sliding:
    if 0 in x.shape:
        raise UnsupportedError("it convolves an empty tensor")
    strides, padding, dilations = (each_axis(each, x.rank - 2) for each in (strides, padding, dilations))
    return layers.sliding(strides, padding, padding, dilations)


def _exactly(window: ops.Sliding, large: Shape, small: Shape, kernel: Shape) -> ops.Sliding:
    """With the high padding, perhaps negative, at which the last window ends. Shapes are whole tensors'."""
    spans = pooling.spans(kernel[2:], window.window_dilation)
    axes = zip(large[2:], small[2:], window.strides, spans, window.low, strict=True)
    high = [(count - 1) * stride + span - size - low for size, count, stride, span, low in axes]
    return layers.sliding(window.strides, window.low, high, window.window_dilation)


def _spread_out(x: Tensor, kernel: Tensor, window: ops.Sliding, groups: int, shape: Shape) -> Tensor:
    return layers.transposed_convolution(x, kernel, _exactly(window, shape, x.shape, kernel.shape), groups)


def _kernel_gradient(large: Tensor, small: Tensor, window: ops.Sliding, groups: int, kernel: Shape) -> Tensor:
    """A convolution that sums over the batch, in which strides and dilations change places."""
    window = _exactly(window, large.shape, small.shape, kernel)
    swapped = layers.sliding(window.window_dilation, window.low, window.high, window.strides)
    space = tuple(range(2, large.rank))
    operands = large.transpose((1, *space, 0)).value, small.transpose((*space, 0, 1)).value
    result = large.wrap(large.b.add(ops.Convolution(swapped, batch_groups=groups), *operands))
    return move_axis(result, large.rank - 1, 0)


@handles("convolution")
def _convolution(
    s: ImportContext,
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    transposed: bool,
    _: Ints,
    groups: int,
) -> Tensor:
    if x.dtype is not kernel.dtype:
        raise UnsupportedError(f"it convolves {x.dtype} with {kernel.dtype}")
    window = _window(x, strides, padding, dilations)
    if transposed:
        return layers.affine(_spread_out(x, kernel, window, groups, s.shape), None, bias, (1,))
    return layers.affine(layers.convolution(x, kernel, window, groups), None, bias, (1,))


@handles("convolution_backward")
def _convolution_backward(
    s: ImportContext,
    grad: Tensor,
    x: Tensor,
    kernel: Tensor,
    _: Ints | None,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    transposed: bool,
    __: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> Results:
    window = _window(x, strides, padding, dilations)
    large, small = (grad, x) if transposed else (x, grad)
    if transposed:
        of_input = layers.convolution(
            grad, kernel, _exactly(window, grad.shape, x.shape, kernel.shape), groups
        )
    else:
        of_input = _spread_out(grad, kernel, window, groups, x.shape)
    of_kernel = _kernel_gradient(large, small, window, groups, kernel.shape)
    return of_input, of_kernel, grad.sum(other_axes(grad.rank, (1,)))


# Pools and their gradients.


def _space_rank(s: ImportContext) -> int:
    return 3 if "pool3d" in s.name else 2


def _batched(s: ImportContext, x: Tensor) -> Tensor:
    return arrays.with_rank(x, _space_rank(s) + 2)


def _pool_window(
    s: ImportContext, sizes: Ints, strides: Ints, padding: Ints, dilations: Ints = (1,)
) -> tuple[Shape, ops.Sliding]:
    sizes, strides, padding, dilations = (
        each_axis(x, _space_rank(s)) for x in (sizes, strides or sizes, padding, dilations)
    )
    return sizes, layers.sliding(strides, padding, padding, dilations)


@handles("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    s: ImportContext, x: Tensor, sizes: Ints, strides: Ints, padding: Ints, dilations: Ints, ceil: bool
) -> Results:
    x, (sizes, window) = _batched(s, x), _pool_window(s, sizes, strides, padding, dilations)
    if ceil:
        window = pooling.rounded_up(window, x.shape[2:], sizes)
    peaks = layers.pool(Fn.MAXIMUM, x, sizes, window)
    return peaks, pooling.max_positions(x, sizes, window) if 1 in s.used else None


@handles("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
@handles("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _max_pool_backward(s: ImportContext, grad: Tensor, *arguments: Tensor) -> Tensor:
    rank = _space_rank(s)
    grad, positions = (
        x.reshape((*x.shape[:-rank], math.prod(x.shape[-rank:]))) for x in (grad, arguments[-1])
    )
    zeros = s.full(0).reshape((*s.shape[:-rank], math.prod(s.shape[-rank:])))
    return arrays.scatter_along(zeros, positions, zeros.rank - 1, grad, Fn.ADD).reshape(s.shape)


@handles("avg_pool2d avg_pool3d")
def _average_pool(
    s: ImportContext,
    x: Tensor,
    sizes: Ints,
    strides: Ints,
    padding: Ints,
    ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    x, (sizes, window) = _batched(s, x), _pool_window(s, sizes, strides, padding)
    if divisor is None:
        return pooling.average_pool(x, sizes, window, ceil=ceil, count_padding=count_padding)
    whole = pooling.rounded_up(window, x.shape[2:], sizes) if ceil else window
    return layers.pool(Fn.ADD, wide(x), sizes, whole) / divisor


@handles("avg_pool2d_backward avg_pool3d_backward")
def _average_pool_backward(
    s: ImportContext,
    grad: Tensor,
    _: Tensor,
    sizes: Ints,
    strides: Ints,
    padding: Ints,
    ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    space, (sizes, window) = s.shape[-_space_rank(s) :], _pool_window(s, sizes, strides, padding)
    tables = pooling.sources(pooling.rounded_up(window, space, sizes) if ceil else window, space, sizes)
    shares = []
    for size, edge, table in zip(space, window.low, tables, strict=True):
        reach = edge if count_padding else 0
        counts = 1 if divisor else ((table >= -reach) & (table < size + reach)).sum(axis=1)
        shares.append(_covers(table[:, 0], table[:, -1] + 1, size).T / counts)
    return _mixed(grad, shares) / (divisor or 1)


@handles("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(s: ImportContext, x: Tensor, counts: Ints) -> Tensor:
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    if all(count and size % count == 0 for size, count in pairs):
        sizes = [size // count for size, count in pairs]
        return _average_pool(s, x, sizes, sizes, (0,), False, False, None)
    return _mixed(x, [_adaptive_shares(size, count) for size, count in pairs])


@handles("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_pool_backward(s: ImportContext, grad: Tensor, x: Tensor) -> Tensor:
    return _mixed(
        grad, [_adaptive_shares(x.shape[axis], grad.shape[axis]).T for axis in range(-_space_rank(s), 0)]
    )


@handles("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(s: ImportContext, x: Tensor, counts: Ints) -> Results:
    """Each window is a row of positions in space. A short one repeats its edge."""
    rank = _space_rank(s)
    lead, space, counts = x.shape[:-rank], x.shape[-rank:], s.shape[-rank:]
    if 0 in x.shape + counts:
        raise UnsupportedError("it pools an empty tensor")
    table = np.zeros((1, 1), np.int64)
    for size, count in zip(space, counts, strict=True):
        starts, limits = _adaptive_windows(size, count)
        taps = np.minimum(starts[:, None] + np.arange((limits - starts).max()), limits[:, None] - 1)
        table = (table[:, None, :, None] * size + taps[:, None, :]).reshape(len(table) * count, -1)
    places, last = constant(s.b, table), len(lead) + 1
    windows = arrays.take(x.reshape((*lead, math.prod(space))), places, len(lead))
    peaks = windows.reduce(Fn.MAXIMUM, (last,))
    places = broadcast_to(places, windows.shape)
    first = t.where(windows == arrays.spread(peaks, windows, (last,)), places, math.prod(space))
    last_nan = t.where(t.is_nan(windows), places, -1).reduce(Fn.MAXIMUM, (last,))
    positions = t.where(last_nan < 0, first.reduce(Fn.MINIMUM, (last,)), last_nan)
    return peaks.reshape(s.shape), positions.reshape(s.shape)


def _covers(starts: Array, limits: Array, size: int) -> Array:
    """Whether each window holds each position."""
    return (starts[:, None] <= np.arange(size)) & (np.arange(size) < limits[:, None])


def _adaptive_windows(size: int, count: int) -> tuple[Array, Array]:
    """Their starts and limits."""
    return np.arange(count) * size // count, -(np.arange(1, count + 1) * -size // count)


def _adaptive_shares(size: int, count: int) -> Array:
    starts, limits = _adaptive_windows(size, count)
    shares: Array = _covers(starts, limits, size) / (limits - starts)[:, None]
    return shares


def _mixed(x: Tensor, matrices: Sequence[Array]) -> Tensor:
    """Multiplies each of the last axes by a banded matrix. Zeros are skipped, lest a NaN spread."""
    x = wide(x)
    for axis, matrix in enumerate(matrices, start=x.rank - len(matrices)):
        most = np.count_nonzero(matrix, axis=1).max(initial=1)
        sources = np.argsort(matrix == 0, axis=1, kind="stable")[:, :most]
        taps = arrays.take(x, constant(x.b, sources.copy()), axis)
        shares = constant(x.b, np.take_along_axis(matrix, sources, 1).astype(x.dtype.numpy))
        shares = shares.broadcast(taps.shape, (axis, axis + 1))
        x = t.where(shares == 0, 0, taps * shares).sum((axis + 1,))
    return x
