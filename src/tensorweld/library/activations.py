"""Activations of an f32 or f64. None overflows on the way, cancels near zero or hides a NaN."""

from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor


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
