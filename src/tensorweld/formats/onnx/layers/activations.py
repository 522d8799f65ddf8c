"""Activations, normalizations and losses."""

import math
from collections.abc import Callable
from typing import Final

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.onnx.context import Handler, Site, Table, normal_axes
from tensorweld.formats.onnx.layers.operands import divide, images, shaped, wide
from tensorweld.formats.onnx.reductions import extreme_position
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Axes, DType, other_axes
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import (
    broadcast_to,
    broadcast_together,
    in_range,
    take,
    take_along,
    with_kept_axes,
)
from tensorweld.library.floats import truncated
from tensorweld.library.layers import log_softmax, mean, per_channel, spread, standardize
from tensorweld.library.tensor import Tensor

# Activations, the softmax family and dropout.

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
    return layers.leaky_relu(*broadcast_together(*site.inputs))


def _shrink(x: Tensor, limit: float, bias: float) -> Tensor:
    real = x if x.dtype.is_float else x.astype(DType.F32)
    return truncated(t.where(real < -limit, real + bias, t.where(real > limit, real - bias, 0)), x.dtype)


def softsign(x: Tensor) -> Tensor:
    """NaN for an infinity."""
    return x / (1 + abs(x))


def _celu(x: Tensor, alpha: float) -> Tensor:
    if not alpha:
        raise ShapeError("alpha cannot be 0")
    return layers.celu(x, alpha)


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


# The losses of classifiers, over scores [batch, classes, *places] and labels [batch, *places].

_REDUCTIONS: Final = {name: name for name in ("none", "sum", "mean")}


def _negative_likelihood(site: Site, logs: Tensor) -> Tensor:
    batch, classes, *places = logs.shape
    labels = shaped(site.input(1), (batch, *places), "the labels").astype(DType.I64)
    ignored = site.full(False, DType.BOOL, labels.shape)
    if site.has("ignore_index"):
        ignored = labels == site.integer("ignore_index")
    site.require(ignored | in_range(labels, classes), f"a label is not one of the {classes} classes")
    losses = -take_along(logs, labels.reshape((batch, 1, *places)), 1).reshape(labels.shape)
    weights = site.optional(2)
    if weights is None:
        weights = losses.like(1)
    else:
        weights = take(wide(shaped(weights, (classes,), "the weights")), labels, 0)
    losses, reduction = t.where(ignored, 0, losses * weights), site.choice("reduction", "mean", _REDUCTIONS)
    if reduction != "none":
        losses = losses.sum(tuple(range(labels.rank)))
    if reduction == "mean":
        losses /= t.where(ignored, 0, weights).sum(tuple(range(labels.rank)))
    return losses.astype(site.input(0).dtype)


def _cross_entropy(site: Site) -> list[Tensor]:
    logs = log_softmax(wide(images(site, 2)), (1,))
    return [_negative_likelihood(site, logs), logs.astype(site.input(0).dtype)]


# Normalizations. Their statistics are in f32 at least, whatever `stash_type` allows.


def _epsilon(site: Site) -> float:
    return site.number("epsilon", 1e-5)


def _stashed(site: Site, x: Tensor) -> Tensor:
    return x.astype(DType.F64) if site.dtype("stash_type", DType.F32) is DType.F64 else wide(x)


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    centre = mean(x, axes)
    centred = x - spread(centre, x, axes)
    return centre, mean(centred * centred, axes)


def _batch_norm(site: Site) -> list[Tensor]:
    given = images(site, 1)
    x = given.reshape((*given.shape, 1)) if given.rank == 1 else given
    if not site.flag("spatial", True) or (site.opset < 14 and any(site.outputs[1:])):
        raise UnsupportedError("before opset 14, only spatial batch normalization for inference is supported")
    scale, bias, *stored = (shaped(site.input(k), x.shape[1:2], f"input {k}") for k in range(1, 5))
    if not site.flag("training_mode"):
        if any(site.outputs[1:]):
            raise ShapeError("the running mean and variance are outputs only in training mode")
        return [layers.batch_norm(x, scale, bias, stored[0], stored[1], _epsilon(site)).reshape(given.shape)]
    own, momentum = _moments(wide(x), other_axes(x.rank, (1,))), site.number("momentum", 0.9)
    running = [
        (old.astype(new.dtype) * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip(stored, own, strict=True)
    ]
    return [layers.batch_norm(x, scale, bias, *own, _epsilon(site)).reshape(given.shape), *running]


def _trailing_axes(site: Site, x: Tensor) -> Axes:
    return tuple(range(site.axis(x.rank, -1), x.rank))


def _layer_norm(site: Site) -> list[Tensor | None]:
    x, bias = site.input(0), site.optional(2)
    axes = _trailing_axes(site, x)
    result, *statistics = standardize(_stashed(site, x), axes, _epsilon(site))
    result *= broadcast_to(site.input(1).astype(result.dtype), x.shape)
    if bias is not None:
        result += broadcast_to(bias.astype(result.dtype), x.shape)
    stash = site.dtype("stash_type", DType.F32)
    return [
        result.astype(x.dtype),
        *(with_kept_axes(each, x.shape, axes).astype(stash) for each in statistics),
    ]


def _rms_norm(site: Site) -> Tensor:
    x, scale = _stashed(site, site.input(0)), site.input(1)
    axes = _trailing_axes(site, x)
    result = x * spread(1 / t.sqrt(mean(x * x, axes) + _epsilon(site)), x, axes)
    return (result * broadcast_to(scale.astype(x.dtype), x.shape)).astype(scale.dtype)


def _scaled_and_shifted(site: Site, x: Tensor) -> Tensor:
    """By inputs 1 and 2, along axis 1."""
    scale, bias = (
        per_channel(shaped(site.input(k), x.shape[1:2], f"input {k}").astype(x.dtype), x) for k in (1, 2)
    )
    return (x * scale + bias).astype(site.input(0).dtype)


def _instance_norm(site: Site) -> Tensor:
    x = images(site, 2)
    return _scaled_and_shifted(site, standardize(x, tuple(range(2, x.rank)), _epsilon(site))[0])


def _group_norm(site: Site) -> Tensor:
    x, groups = images(site, 2), site.integer("num_groups")
    size = divide(x.shape[1], groups, "channels") * math.prod(x.shape[2:])
    result = standardize(_stashed(site, x).reshape((x.shape[0], groups, size)), (2,), _epsilon(site))[0]
    # Before opset 21 there is a scale and a bias for each group, not for each channel.
    return _scaled_and_shifted(site, result if site.opset < 21 else result.reshape(x.shape)).reshape(x.shape)


def _lp_norm(site: Site) -> Tensor:
    x, order = wide(site.input(0)), site.integer("p", 2)
    axes = (site.axis(x.rank, -1),)
    if order not in (1, 2):
        raise ShapeError(f"p must be 1 or 2, but is {order}")
    norm = spread(abs(x).sum(axes) if order == 1 else t.sqrt((x * x).sum(axes)), x, axes)
    return t.where(norm == 0, 0, x / norm).astype(site.input(0).dtype)


def _mean_variance_norm(site: Site) -> Tensor:
    x = wide(site.input(0))
    axes = tuple(sorted(normal_axes(site.integers("axes", (0, 2, 3)) or range(x.rank), x.rank)))
    centre, variance = _moments(x, axes)
    deviation = t.sqrt(variance) + site.number(
        "epsilon", 1e-9 if site.opset >= 29 else 0
    )  # ONNX Runtime adds none.
    return ((x - spread(centre, x, axes)) / spread(deviation, x, axes)).astype(site.input(0).dtype)


def _local_response_norm(site: Site) -> Tensor:
    x, size = wide(images(site, 2)), site.integer("size")
    if size < 1:
        raise ShapeError(f"size must be at least 1, but is {size}")
    # The channels become an axis of space, for a pool to slide along.
    squares = (x * x).reshape((x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    window = layers.sliding((1, 1), ((size - 1) // 2, 0), (size // 2, 0), (1, 1))
    nearby = layers.pool(Fn.ADD, squares, (size, 1), window).reshape(x.shape)
    base = site.number("bias", 1.0) + site.number("alpha", 1e-4) / size * nearby
    return (x / base ** site.number("beta", 0.75)).astype(site.input(0).dtype)


OPS: Final[Table] = {
    "Relu": lambda site: layers.relu(site.input(0)),
    "Gelu": _gelu,
    "PRelu": _prelu,
    "LeakyRelu": _activation(layers.leaky_relu, alpha=0.01),
    "ThresholdedRelu": _activation(lambda x, alpha: t.where(x > alpha, x, 0), alpha=1.0),
    "Elu": _activation(layers.elu, alpha=1.0),
    "Celu": _activation(_celu, alpha=1.0),
    "Selu": _activation(
        lambda x, alpha, gamma: gamma * layers.elu(x, alpha), alpha=_SELU_ALPHA, gamma=_SELU_GAMMA
    ),
    "Softplus": _activation(layers.softplus),
    "Softsign": _activation(softsign),
    "Mish": _activation(layers.mish),
    "HardSigmoid": _activation(layers.hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _activation(layers.hard_swish),
    "Swish": _activation(lambda x, alpha: x * t.logistic(alpha * x), alpha=1.0),
    "Shrink": _activation(_shrink, lambd=0.5, bias=0.0),
    "Softmax": _along_axis(layers.softmax),
    "LogSoftmax": _along_axis(layers.log_softmax),
    "Hardmax": _along_axis(_hardmax),
    "Dropout": _dropout,
    "NegativeLogLikelihoodLoss": lambda site: _negative_likelihood(site, wide(images(site, 2))),
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "LRN": _local_response_norm,
}
