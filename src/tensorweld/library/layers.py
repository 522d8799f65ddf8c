"""The layers of neural networks, with channels first, as ONNX and PyTorch lay them out.

Convolutions and pools are written with channels last between two transposes, which the passes then cancel.
"""

import math
from collections.abc import Sequence

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity
from tensorweld.ir.types import Axes, other_axes
from tensorweld.library import tensor as t
from tensorweld.library.arrays import move_axis
from tensorweld.library.tensor import Tensor


def spread(reduced: Tensor, like: Tensor, axes: Axes) -> Tensor:
    """What reducing `like` along `axes` gave, repeated to its shape."""
    return reduced.broadcast(like.shape, other_axes(like.rank, axes))


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.broadcast(like.shape, (1,))


def mean(x: Tensor, axes: Axes) -> Tensor:
    wide = x.astype(x.dtype.accumulator)
    return (wide.sum(axes) / math.prod(x.shape[axis] for axis in axes)).astype(x.dtype)


def _below_peak(x: Tensor, axes: Axes) -> Tensor:
    x = x.astype(x.dtype.accumulator)
    return x - spread(x.reduce(Fn.MAXIMUM, axes), x, axes)


def softmax(x: Tensor, axes: Axes) -> Tensor:
    powers = t.exp(_below_peak(x, axes))
    return (powers / spread(powers.sum(axes), x, axes)).astype(x.dtype)


def log_softmax(x: Tensor, axes: Axes) -> Tensor:
    """The peak's own 1 is kept out of the sum, so that a near certainty keeps its small logarithm."""
    shifted = _below_peak(x, axes)
    is_peak = shifted == 0
    others = t.where(is_peak, 0, t.exp(shifted)).sum(axes) + (is_peak.astype(shifted.dtype).sum(axes) - 1)
    return (shifted - spread(t.log1p(others), x, axes)).astype(x.dtype)


def standardize(x: Tensor, axes: Axes, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The core of layer, group and instance norm: the result, the mean and the reciprocal deviation.

    All three are in the accumulator's type.
    """
    x = x.astype(x.dtype.accumulator)
    centre = mean(x, axes)
    centred = x - spread(centre, x, axes)
    scale = 1 / t.sqrt(mean(centred * centred, axes) + epsilon)
    return centred * spread(scale, x, axes), centre, scale


def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, centre: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """With stored statistics. If they are constants, so is the factor, which can then fold into weights."""
    wide, scale, bias, centre, variance = (
        each.astype(x.dtype.accumulator) for each in (x, scale, bias, centre, variance)
    )
    factor = scale / t.sqrt(variance + epsilon)
    return ((wide - per_channel(centre, x)) * per_channel(factor, x) + per_channel(bias, x)).astype(x.dtype)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    wide = x.astype(x.dtype.accumulator)
    if approximate:
        sigmoid = t.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * (wide * wide * wide)))
    else:
        sigmoid = t.erf(wide * math.sqrt(0.5))
    return (0.5 * wide * (1 + sigmoid)).astype(x.dtype)


def sliding(
    strides: Sequence[int], low: Sequence[int], high: Sequence[int], dilations: Sequence[int]
) -> ops.Sliding:
    """One entry for each axis of space."""
    return ops.Sliding(tuple(strides), tuple(low), tuple(high), (1,) * len(strides), tuple(dilations))


def convolution(x: Tensor, kernel: Tensor, window: ops.Sliding, groups: int = 1) -> Tensor:
    """[batch, inputs, *space] with [outputs, inputs / groups, *window]."""
    if x.rank < 3 or x.rank != kernel.rank:
        raise ShapeError(f"cannot convolve {x.value.type} with {kernel.value.type}")
    weights = kernel.transpose((*range(2, x.rank), 1, 0))
    result = x.b.add(ops.Convolution(window, groups), move_axis(x, 1, x.rank - 1).value, weights.value)
    return move_axis(x.wrap(result), x.rank - 1, 1)


def transposed_convolution(x: Tensor, kernel: Tensor, window: ops.Sliding, groups: int = 1) -> Tensor:
    """[batch, inputs, *space] with [inputs, outputs / groups, *window]. The padding crops the result."""
    inputs, outputs, *taps = kernel.shape
    if inputs % groups:
        raise ShapeError(f"{inputs} channels do not divide into {groups} groups")
    swapped = move_axis(kernel.reshape((groups, inputs // groups, outputs, *taps)), 1, 2)
    swapped = swapped.reshape((groups * outputs, inputs // groups, *taps))
    flipped = x.wrap(x.b.add(ops.Reverse(tuple(range(2, kernel.rank))), swapped.value))
    reach = [(size - 1) * step for size, step in zip(taps, window.window_dilation, strict=True)]
    low, high = (
        tuple(full - crop for full, crop in zip(reach, side, strict=True))
        for side in (window.low, window.high)
    )
    spread_out = ops.Sliding((1,) * len(taps), low, high, window.strides, window.window_dilation)
    return convolution(x, flipped, spread_out, groups)


def pool(fn: Fn, x: Tensor, sizes: Sequence[int], window: ops.Sliding) -> Tensor:
    """Combines each window of [batch, channels, *space] by one of MONOIDS. Padding takes no part."""
    whole = ops.Sliding(
        (1, *window.strides, 1),
        (0, *window.low, 0),
        (0, *window.high, 0),
        (1, *window.input_dilation, 1),
        (1, *window.window_dilation, 1),
    )
    start = x.b.full(0 if fn is Fn.ADD else identity(fn, x.dtype), x.dtype)
    body = x.b.region([start.type] * 2, lambda b, left, right: [b.apply(fn, left, right)])
    operands = [move_axis(x, 1, x.rank - 1).value, start]
    return move_axis(
        x.wrap(x.b.node(ops.ReduceWindow((1, *sizes, 1), whole), operands, [body])[0]), x.rank - 1, 1
    )
