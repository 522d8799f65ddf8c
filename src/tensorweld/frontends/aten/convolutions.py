"""Convolutions, plain and transposed, and their gradients."""

from collections.abc import Sequence

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.aten.site import Ints, Results, Site, each_axis, handles
from tensorweld.ir import ops
from tensorweld.ir.types import Shape, other_axes
from tensorweld.library import layers
from tensorweld.library.arrays import move_axis
from tensorweld.library.tensor import Tensor


def _window(x: Tensor, strides: Ints, padding: Ints, dilations: Ints) -> ops.Sliding:
    if 0 in x.shape:
        raise UnsupportedError("it convolves an empty tensor")
    strides, padding, dilations = (each_axis(each, x.rank - 2) for each in (strides, padding, dilations))
    return layers.sliding(strides, padding, padding, dilations)


def _exactly(window: ops.Sliding, large: Shape, small: Shape, kernel: Shape) -> ops.Sliding:
    """With the high padding, perhaps negative, at which the last window ends. Shapes are whole tensors'."""
    axes = zip(
        large[2:], small[2:], kernel[2:], window.strides, window.window_dilation, window.low, strict=True
    )
    high = [
        (count - 1) * stride + (taps - 1) * gap + 1 - size - low
        for size, count, taps, stride, gap, low in axes
    ]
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
    s: Site,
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
    y = (
        _spread_out(x, kernel, window, groups, s.shape)
        if transposed
        else layers.convolution(x, kernel, window, groups)
    )
    return y if bias is None else y + layers.per_channel(bias.astype(y.dtype), y)


@handles("convolution_backward")
def _convolution_backward(
    s: Site,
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
