"""The layers of neural networks, with channels first, as ONNX and PyTorch lay them out.

Convolutions and pools are written with channels last between two transposes, which the passes then cancel.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity
from tensorweld.ir.sizes import Size
from tensorweld.ir.types import Axes, DType, pick
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, dot, move_axis, reduce_window, repeat, spread, wide
from tensorweld.library.loops import counter, loop, loop_while, read, write
from tensorweld.library.tensor import Tensor


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.broadcast(like.shape, (1,))


def mean(x: Tensor, axes: Axes) -> Tensor:
    return (wide(x).sum(axes) / math.prod(pick(x.shape, axes))).astype(x.dtype)


def moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, `x` less the mean, and the variance. All three are in the accumulator's type."""
    x = wide(x)
    centre = mean(x, axes)
    centred = x - spread(centre, x, axes)
    return centre, centred, mean(centred * centred, axes)


def _below_peak(x: Tensor, axes: Axes) -> Tensor:
    x = wide(x)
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
    centre, centred, variance = moments(x, axes)
    scale = 1 / t.sqrt(variance + epsilon)
    return centred * spread(scale, x, axes), centre, scale


def affine(x: Tensor, scale: Tensor | None, bias: Tensor | None, axes: Axes | None = None) -> Tensor:
    """Scales and shifts by tensors that lie along `axes`, or else along the last axes."""

    def expanded(each: Tensor) -> Tensor:
        each = each.astype(x.dtype)
        return broadcast_to(each, x.shape) if axes is None else each.broadcast(x.shape, axes)

    x = x if scale is None else x * expanded(scale)
    return x if bias is None else x + expanded(bias)


def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, centre: Tensor, variance: Tensor, epsilon: float, axis: int = 1
) -> Tensor:
    """By given statistics. If they are constants, so is the factor, which can then fold into weights."""
    scale, centre, variance = (each.astype(x.dtype.accumulator) for each in (scale, centre, variance))
    centred = wide(x) - centre.broadcast(x.shape, (axis,))
    return affine(centred, scale / t.sqrt(variance + epsilon), bias, (axis,)).astype(x.dtype)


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
    op, start = ops.ReduceWindow((1, *sizes, 1), whole), 0 if fn is Fn.ADD else identity(fn, x.dtype)
    return move_axis(reduce_window(fn, move_axis(x, 1, x.rank - 1), op, start), x.rank - 1, 1)


# Activations of an f32 or f64. None overflows on the way or cancels near zero.


def relu(x: Tensor) -> Tensor:
    return t.maximum(x, 0)


def leaky_relu(x: Tensor, slope: Tensor | float) -> Tensor:
    return t.where(x < 0, x * slope, x)


def elu(x: Tensor, alpha: float) -> Tensor:
    return t.where(x < 0, alpha * t.expm1(x), x)


def celu(x: Tensor, alpha: float) -> Tensor:
    return t.where(x < 0, alpha * t.expm1(x / alpha), x)


def softplus(x: Tensor) -> Tensor:
    return relu(x) + t.log1p(t.exp(-abs(x)))


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    y = wide(x)
    if approximate:
        sigmoid = t.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * (y * y * y)))
    else:
        sigmoid = t.erf(y * math.sqrt(0.5))
    return (0.5 * y * (1 + sigmoid)).astype(x.dtype)


def softsign(x: Tensor) -> Tensor:
    """NaN for an infinity."""
    return x / (1 + abs(x))


def thresholded_relu(x: Tensor, threshold: float) -> Tensor:
    return t.where(x > threshold, x, 0)


def mish(x: Tensor) -> Tensor:
    return x * t.tanh(softplus(x))


def hard_sigmoid(x: Tensor, slope: float, offset: float) -> Tensor:
    return t.minimum(relu(slope * x + offset), 1)


def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


# Attention over [..., heads, tokens, features], as plain products and a softmax, which the planner fuses.


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, tokens, heads * features]."""
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).transpose((0, 2, 1, 3))


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, features = x.shape
    return x.transpose((0, 2, 1, 3)).reshape((batch, tokens, heads * features))


def shared_heads(x: Tensor, heads: int) -> Tensor:
    """Keys or values, with each head repeated for its group of query heads."""
    own = x.shape[-3]
    if own == heads:
        return x
    if not own or heads % own:
        raise ShapeError(f"{heads} heads of queries do not divide among {own} of keys and values")
    return repeat(x, x.rank - 3, heads // own)


def scores(queries: Tensor, keys: Tensor) -> Tensor:
    """[..., queries, keys], not yet scaled."""
    batch, last = tuple(range(queries.rank - 2)), queries.rank - 1
    return dot(queries, keys, ops.Dot((last,), (last,), batch, batch))


def masked(scores: Tensor, mask: Tensor) -> Tensor:
    """A boolean mask is true where a query may attend. Any other is added."""
    if mask.dtype is DType.BOOL:
        return t.where(broadcast_to(mask, scores.shape), scores, -math.inf)
    return scores + broadcast_to(mask.astype(scores.dtype), scores.shape)


def lead(scores: Tensor) -> Tensor:
    """How far each key is ahead of each query, as i32 [queries, keys]. A causal mask is `lead <= 0`."""
    shape = scores.shape[-2:]
    return t.iota(scores.b, DType.I32, shape, 1) - t.iota(scores.b, DType.I32, shape, 0)


def masked_powers(scores: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The peak, the exponentials below it, and their sum. A row that is all masked has 0, zeros and 1."""
    x, axes = wide(scores), (axis % scores.rank,)
    peak = x.reduce(Fn.MAXIMUM, axes)
    peak = t.where(peak == -math.inf, 0, peak)
    powers = t.exp(x - spread(peak, x, axes))
    total = powers.sum(axes)
    return peak, powers, t.where(total == 0, 1, total)


def probabilities(scores: Tensor, axis: int = -1) -> Tensor:
    """A softmax over the keys, except that a query which may attend to none gets zeros."""
    _, powers, total = masked_powers(scores, axis)
    return (powers / spread(total, scores, (axis % scores.rank,))).astype(scores.dtype)


def mix(weights: Tensor, values: Tensor) -> Tensor:
    batch, last = tuple(range(weights.rank - 2)), weights.rank - 1
    return dot(weights, values, ops.Dot((last,), (last - 1,), batch, batch))


# Recurrent layers. The inputs of all steps are projected in one product, before the loop.

# From one step's projected inputs, the states and the weights, to the new states. Loops are closed, so a
# cell must use no other tensor.
Cell: TypeAlias = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def recur(
    cell: Cell,
    projected: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    *,
    lengths: Tensor | None = None,
    backward: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """Runs over [steps, batch, gates]. Gives the first state after every step, and the final states.

    A state is [batch, hidden]. Past a sequence's i32 length, its states stand still and its output is zero.
    """
    steps, count = projected.shape[0], len(states)

    def step(index: Tensor, outputs: Tensor, *rest: Tensor) -> list[Tensor]:
        old, (inputs, *fixed) = rest[:count], rest[count:]
        new = cell(read(inputs, 0, index), old, fixed[: len(weights)])
        output = new[0]
        if lengths is not None:
            running = (index < fixed[-1]).broadcast(output.shape, (0,))
            output = t.where(running, output, 0)
            new = [t.where(running, *pair) for pair in zip(new, old, strict=True)]
        return [write(outputs, 0, index, output), *new]

    outputs = projected.wrap(projected.b.full(0, projected.dtype, (steps, *states[0].shape)))
    fixed = [projected, *weights, *([] if lengths is None else [lengths])]
    if isinstance(steps, Size) and steps > 0:
        _, outputs, *final = loop_while(
            lambda index, *_: index < steps,
            lambda index, *rest: [index + 1, *step(steps - 1 - index if backward else index, *rest)],
            [counter(projected, 0), outputs, *states],
            fixed,
        )
    else:
        order = range(steps - 1, -1, -1) if backward else range(steps)
        outputs, *final = loop(order, step, [outputs, *states], fixed)
    return outputs, final
