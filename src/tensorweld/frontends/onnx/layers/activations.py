"""Activations, the softmax family and dropout."""

import math
from collections.abc import Callable
from typing import Final

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.frontends.onnx.layers.operands import wide
from tensorweld.frontends.onnx.reductions import extreme_position
from tensorweld.frontends.onnx.site import Handler, Site, Table
from tensorweld.ir import ops
from tensorweld.ir.types import Axes, DType
from tensorweld.library import activations, layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_together
from tensorweld.library.floats import truncated
from tensorweld.library.tensor import Tensor

_SELU_ALPHA, _SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


def _activation(formula: Callable[..., Tensor], **defaults: float) -> Handler:
    """`formula` takes the input, and then these attributes."""

    def handle(site: Site) -> Tensor:
        x = site.input(0)
        return formula(wide(x), *(site.number(*pair) for pair in defaults.items())).astype(x.dtype)

    return handle


def _gelu(site: Site) -> Tensor:
    return layers.gelu(site.input(0), site.choice("approximate", "none", {"none": False, "tanh": True}))


def _prelu(site: Site) -> Tensor:
    return activations.leaky_relu(*broadcast_together(*site.inputs))


def _shrink(x: Tensor, limit: float, bias: float) -> Tensor:
    real = x if x.dtype.is_float else x.astype(DType.F32)
    return truncated(t.where(real < -limit, real + bias, t.where(real > limit, real - bias, 0)), x.dtype)


def softsign(x: Tensor) -> Tensor:
    """NaN for an infinity."""
    return x / (1 + abs(x))


def _celu(x: Tensor, alpha: float) -> Tensor:
    if not alpha:
        raise ShapeError("alpha cannot be 0")
    return activations.celu(x, alpha)


def _along_axis(formula: Callable[[Tensor, Axes], Tensor]) -> Handler:
    """Before opset 13, all the axes from `axis` on count as one."""

    def handle(site: Site) -> Tensor:
        x = site.input(0)
        if site.opset >= 13:
            return formula(x, (site.axis(x.rank, -1),))
        axis = site.axis(x.rank, 1)
        return formula(x.reshape((*x.shape[:axis], math.prod(x.shape[axis:]))), (axis,)).reshape(x.shape)

    return handle


def _hardmax(x: Tensor, axes: Axes) -> Tensor:
    if 0 in x.shape:
        return x
    first = layers.spread(extreme_position(ops.Fn.MAXIMUM, x, axes[0], last=False), x, axes)
    return ((t.iota(x.b, DType.I64, x.shape, axes[0]) == first) & ~t.is_nan(x)).astype(x.dtype)


def _dropout(site: Site) -> list[Tensor]:
    """Only where it drops nothing. Before opset 12, ONNX Runtime then leaves the mask all zeros."""
    x = site.input(0)
    is_training = site.optional(2) is not None and site.known_number(2)
    if is_training and (site.optional(1) is None or site.known_number(1)):
        raise UnsupportedError(
            "Dropout in training mode is random, which is not supported", fix="export the model for inference"
        )
    return [x, site.full(site.opset >= 12, DType.BOOL if site.opset >= 10 else x.dtype, x.shape)]


OPS: Final[Table] = {
    "Relu": lambda site: activations.relu(site.input(0)),
    "Gelu": _gelu,
    "PRelu": _prelu,
    "LeakyRelu": _activation(activations.leaky_relu, alpha=0.01),
    "ThresholdedRelu": _activation(lambda x, alpha: t.where(x > alpha, x, 0), alpha=1.0),
    "Elu": _activation(activations.elu, alpha=1.0),
    "Celu": _activation(_celu, alpha=1.0),
    "Selu": _activation(
        lambda x, alpha, gamma: gamma * activations.elu(x, alpha), alpha=_SELU_ALPHA, gamma=_SELU_GAMMA
    ),
    "Softplus": _activation(activations.softplus),
    "Softsign": _activation(softsign),
    "Mish": _activation(activations.mish),
    "HardSigmoid": _activation(activations.hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _activation(activations.hard_swish),
    "Swish": _activation(lambda x, alpha: x * t.logistic(alpha * x), alpha=1.0),
    "Shrink": _activation(_shrink, lambd=0.5, bias=0.0),
    "Softmax": _along_axis(layers.softmax),
    "LogSoftmax": _along_axis(layers.log_softmax),
    "Hardmax": _along_axis(_hardmax),
    "Dropout": _dropout,
}
