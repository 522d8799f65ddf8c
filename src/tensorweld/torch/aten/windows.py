"""Convolutions and pools, forward and backward."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import ceiling, is_symbolic
from tensorweld.ir.types import DType, Shape, other_axes
from tensorweld.library import arrays, layers, pooling
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, move_axis, wide
from tensorweld.library.tensor import Tensor
from tensorweld.torch.aten.context import ImportContext, Ints, Results, each_axis, handles


def _window(x: Tensor, strides: Ints, padding: Ints, dilations: Ints) -> ops.Sliding:
    if 0 in x.shape:
        raise UnsupportedError("it convolves an empty tensor")
    strides, padding, dilations = (each_axis(each, x.rank - 2) for each in (strides, padding, dilations))
    return layers.sliding(strides, padding, padding, dilations)


def _with_known_taps(kernel: Tensor) -> Tensor:
    """A kernel's extent in space is compiled in, even if Dynamo leaves it open."""
    return kernel.reshape((*kernel.shape[:2], *map(int, kernel.shape[2:])))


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
    kernel, window = _with_known_taps(kernel), _window(x, strides, padding, dilations)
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
    kernel, window = _with_known_taps(kernel), _window(x, strides, padding, dilations)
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
    __: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    rank, (sizes, window) = _space_rank(s), _pool_window(s, sizes, strides, padding)
    grad = wide(grad)
    for axis, width, stride, edge in zip(range(-rank, 0), sizes, window.strides, window.low, strict=True):
        size, count, reach = s.shape[axis], grad.shape[axis], edge if count_padding else 0
        if not divisor:
            starts = _places(s, count) * stride - edge
            grad = _divided(grad, axis, t.minimum(starts + width, size + reach) - t.maximum(starts, -reach))
        places = _places(s, size) + (edge + stride)
        covering = _Spans(
            t.maximum(places - width, 0) / stride, t.minimum(places / stride, count), ceiling(width, stride)
        )
        grad = _sums(grad, axis, covering)
    return grad / (divisor or 1)


@handles("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(s: ImportContext, x: Tensor, counts: Ints) -> Tensor:
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    if not any(map(is_symbolic, pairs)) and all(count and size % count == 0 for size, count in pairs):
        sizes = [size // count for size, count in pairs]
        return _average_pool(s, x, sizes, sizes, (0,), False, False, None)
    x = wide(x)
    for axis, (size, count) in enumerate(pairs, -len(pairs)):
        windows = _adaptive_windows(s, size, count)
        x = _divided(_sums(x, axis, windows), axis, windows.limits - windows.starts)
    return x


@handles("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_pool_backward(s: ImportContext, grad: Tensor, x: Tensor) -> Tensor:
    """The windows that cover each element are those of the pool from the other size."""
    grad = wide(grad)
    for axis in range(-_space_rank(s), 0):
        size, count = x.shape[axis], grad.shape[axis]
        windows = _adaptive_windows(s, size, count)
        grad = _sums(
            _divided(grad, axis, windows.limits - windows.starts), axis, _adaptive_windows(s, count, size)
        )
    return grad


@handles("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(s: ImportContext, x: Tensor, counts: Ints) -> Results:
    """Each window is a row of positions in space. A short one repeats its edge."""
    rank = _space_rank(s)
    lead, space, counts = x.shape[:-rank], x.shape[-rank:], s.shape[-rank:]
    if 0 in x.shape + counts:
        raise UnsupportedError("it pools an empty tensor")
    spans = [_adaptive_windows(s, size, count) for size, count in zip(space, counts, strict=True)]
    widths, last = tuple(each.width for each in spans), len(lead) + 1
    table = x.wrap(s.b.full(0, DType.I64, counts + widths))
    for axis, (size, each) in enumerate(zip(space, spans, strict=True)):
        taps, limits = _taps(each)
        table = table * size + t.minimum(taps, limits - 1).broadcast(table.shape, (axis, rank + axis))
    places = table.reshape((math.prod(counts), math.prod(widths)))
    windows = arrays.take(x.reshape((*lead, math.prod(space))), places, len(lead))
    peaks = windows.reduce(Fn.MAXIMUM, (last,))
    places = broadcast_to(places, windows.shape)
    first = t.where(windows == arrays.spread(peaks, windows, (last,)), places, math.prod(space))
    last_nan = t.where(t.is_nan(windows), places, -1).reduce(Fn.MAXIMUM, (last,))
    positions = t.where(last_nan < 0, first.reduce(Fn.MINIMUM, (last,)), last_nan)
    return peaks.reshape(s.shape), positions.reshape(s.shape)


class _Spans(NamedTuple):
    """A range of positions along one axis for each result. None is longer than `width`."""

    starts: Tensor
    limits: Tensor
    width: int


def _places(s: ImportContext, count: int) -> Tensor:
    return t.iota(s.b, DType.I64, (count,))


def _adaptive_windows(s: ImportContext, size: int, count: int) -> _Spans:
    if not size or not count:
        raise UnsupportedError("it pools an empty tensor")
    scaled = _places(s, count) * size
    # A window starts at most this far into its first element, in units of 1 / count.
    lead = count - (1 if is_symbolic((size, count)) else math.gcd(size, count))
    return _Spans(scaled / count, (scaled + (size + count - 1)) / count, ceiling(size + lead, count))


def _taps(spans: _Spans) -> tuple[Tensor, Tensor]:
    """The positions from each start on, and the limits. Both are [results, width]."""
    shape = (*spans.starts.shape, spans.width)
    starts, limits = (each.broadcast(shape, (0,)) for each in spans[:2])
    return starts + t.iota(starts.b, DType.I64, shape, 1), limits


def _sums(x: Tensor, axis: int, spans: _Spans) -> Tensor:
    axis, (places, limits) = axis % x.rank, _taps(spans)
    taps = arrays.take(x, places, axis)
    return t.where((places < limits).broadcast(taps.shape, (axis, axis + 1)), taps, 0).sum((axis + 1,))


def _divided(x: Tensor, axis: int, counts: Tensor) -> Tensor:
    return x * (1 / counts.astype(x.dtype)).broadcast(x.shape, (axis % x.rank,))
