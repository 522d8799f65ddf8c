"""Batch normalisation. Narrow floats are computed in f32 and rounded once."""

import math

from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import TensorType, other_axes, pick
from tensorweld.library.tensor import Tensor, sqrt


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
