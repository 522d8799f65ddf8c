"""The layers of neural networks, with channels first, as ONNX and PyTorch lay them out.

Convolutions and pools are written with channels last between two transposes, which the passes then cancel.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity
from tensorweld.ir.types import Axes, DType, TensorType, other_axes, pick
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, dot, move_axis
from tensorweld.library.loops import loop, read, write
from tensorweld.library.tensor import Tensor, sqrt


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


# Activations of an f32 or f64. None overflows on the way, cancels near zero or hides a NaN.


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


def softsign(x: Tensor) -> Tensor:
    return t.where(t.is_inf(x), t.sign(x), x / (1 + abs(x)))


def mish(x: Tensor) -> Tensor:
    return x * t.tanh(softplus(x))


def hard_sigmoid(x: Tensor, slope: float, offset: float) -> Tensor:
    return t.minimum(relu(slope * x + offset), 1)


def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


# Attention over [..., heads, tokens, features], as plain products and a softmax, which the planner fuses.


def shared_heads(x: Tensor, heads: int) -> Tensor:
    """Keys or values, with each head repeated for its group of query heads."""
    *batch, own, tokens, features = x.shape
    if own == heads:
        return x
    if not own or heads % own:
        raise ShapeError(f"{heads} heads of queries do not divide among {own} of keys and values")
    kept = (*range(x.rank - 2), x.rank - 1, x.rank)
    repeated = x.broadcast((*batch, own, heads // own, tokens, features), kept)
    return repeated.reshape((*batch, heads, tokens, features))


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


def probabilities(scores: Tensor) -> Tensor:
    """A softmax over the keys, except that a query which may attend to none gets zeros."""
    wide, keys = scores.astype(scores.dtype.accumulator), (scores.rank - 1,)
    peak = wide.reduce(Fn.MAXIMUM, keys)
    powers = t.exp(wide - spread(t.where(peak == -math.inf, 0, peak), wide, keys))
    total = powers.sum(keys)
    return (powers / spread(t.where(total == 0, 1, total), wide, keys)).astype(scores.dtype)


def mix(weights: Tensor, values: Tensor) -> Tensor:
    batch, last = tuple(range(weights.rank - 2)), weights.rank - 1
    return dot(weights, values, ops.Dot((last,), (last - 1,), batch, batch))


# Batch normalisation. Narrow floats are computed in f32 and rounded once.


class _Batch:
    """Moves between a batch and vectors that have one entry for each of its features."""

    def __init__(self, b: Builder, x: Value, axis: int) -> None:
        if not x.dtype.is_float or not 0 <= axis < x.rank:
            raise ShapeError(f"cannot normalise {x.type} with dimension {axis} as its features")
        self.b, self.type, self.axis = b, x.type, axis
        self.others = other_axes(x.rank, (axis,))
        self.count = math.prod(pick(x.shape, self.others))

    def whole(self, x: Value) -> Tensor:
        return self._widened(x, self.type)

    def vector(self, x: Value) -> Tensor:
        return self._widened(x, TensorType(self.type.dtype, (self.type.shape[self.axis],)))

    def _widened(self, x: Value, expected: TensorType) -> Tensor:
        if x.type != expected:
            raise ShapeError(f"normalising {self.type} needs an operand of {expected}, not {x.type}")
        return Tensor(self.b, x).astype(x.dtype.accumulator)

    def rounded(self, x: Tensor) -> Value:
        return x.astype(self.type.dtype).value

    def spread(self, vector: Tensor) -> Tensor:
        return vector.broadcast(self.type.shape, (self.axis,))

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(self.others)

    def normalized(self, centered: Tensor, scale: Value, offset: Value, deviation: Tensor) -> Value:
        gain = self.vector(scale) / deviation  # One division a feature, not one an element.
        return self.rounded(centered * self.spread(gain) + self.spread(self.vector(offset)))


def batch_norm_inference(
    b: Builder, x: Value, scale: Value, offset: Value, mean: Value, variance: Value, epsilon: float, axis: int
) -> Value:
    """`x` normalised by the given statistics. Its features lie along `axis`."""
    batch = _Batch(b, x, axis)
    centered = batch.whole(x) - batch.spread(batch.vector(mean))
    return batch.normalized(centered, scale, offset, sqrt(batch.vector(variance) + epsilon))


def batch_norm_training(
    b: Builder, x: Value, scale: Value, offset: Value, epsilon: float, axis: int
) -> tuple[Value, Value, Value]:
    """`x` normalised by its own statistics, then its mean and its variance."""
    batch = _Batch(b, x, axis)
    wide = batch.whole(x)
    mean = batch.sum(wide) / batch.count
    centered = wide - batch.spread(mean)
    variance = batch.sum(centered * centered) / batch.count
    result = batch.normalized(centered, scale, offset, sqrt(variance + epsilon))
    return result, batch.rounded(mean), batch.rounded(variance)


def batch_norm_grad(
    b: Builder, x: Value, scale: Value, mean: Value, variance: Value, grad: Value, epsilon: float, axis: int
) -> tuple[Value, Value, Value]:
    """The gradients of `x`, the scale and the offset, given that of batch_norm_training's first result."""
    batch = _Batch(b, x, axis)
    upstream = batch.whole(grad)
    centered = batch.whole(x) - batch.spread(batch.vector(mean))
    padded_variance = batch.vector(variance) + epsilon
    deviation = sqrt(padded_variance)
    total, moment = batch.sum(upstream), batch.sum(upstream * centered)
    through_mean = batch.spread(total / batch.count)
    through_variance = centered * batch.spread(moment / batch.count / padded_variance)
    grad_x = (upstream - through_mean - through_variance) * batch.spread(batch.vector(scale) / deviation)
    return batch.rounded(grad_x), batch.rounded(moment / deviation), batch.rounded(total)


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
    order = range(steps - 1, -1, -1) if backward else range(steps)
    fixed = [projected, *weights, *([] if lengths is None else [lengths])]
    outputs, *final = loop(order, step, [outputs, *states], fixed)
    return outputs, final
