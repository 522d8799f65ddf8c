"""Activations, normalizations and losses."""

import math
from collections.abc import Callable
from typing import Final

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.onnx.context import Handler, ImportContext, Table, normal_axes
from tensorweld.formats.onnx.layers import divide, images, shaped
from tensorweld.formats.onnx.reductions import extreme_position
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Axes, DType, other_axes
from tensorweld.library import arrays, layers
from tensorweld.library import tensor as t
from tensorweld.library.floats import truncated
from tensorweld.library.layers import affine, log_softmax, mean, moments, standardize
from tensorweld.library.tensor import Tensor

_SELU_ALPHA, _SELU_GAMMA = 1.6732631921768188, 1.0507010221481323

_REDUCTIONS: Final = {name: name for name in ("none", "sum", "mean")}


def _activation(formula: Callable[..., Tensor], **defaults: float) -> Handler:
    """`formula` takes the input, and then these attributes."""

    def handle(ctx: ImportContext) -> Tensor:
        x = ctx.input(0)
        return formula(arrays.wide(x), *(ctx.number(*pair) for pair in defaults.items())).astype(x.dtype)

    return handle


def _gelu(ctx: ImportContext) -> Tensor:
    return layers.gelu(ctx.input(0), ctx.choice("approximate", "none", {"none": False, "tanh": True}))


def _prelu(ctx: ImportContext) -> Tensor:
    return layers.leaky_relu(*arrays.broadcast_together(*ctx.inputs))


def _shrink(x: Tensor, limit: float, bias: float) -> Tensor:
    real = x if x.dtype.is_float else x.astype(DType.F32)
    return truncated(t.where(real < -limit, real + bias, t.where(real > limit, real - bias, 0)), x.dtype)


def _celu(x: Tensor, alpha: float) -> Tensor:
    if not alpha:
        raise ShapeError("alpha cannot be 0")
    return layers.celu(x, alpha)


def _along_axis(formula: Callable[[Tensor, Axes], Tensor]) -> Handler:
    """Before opset 13, all the axes from `axis` on count as one."""

    def handle(ctx: ImportContext) -> Tensor:
        x = ctx.input(0)
        if ctx.opset >= 13:
            return formula(x, (ctx.axis(x.rank, -1),))
        axis = ctx.axis(x.rank, 1)
        return formula(x.reshape((*x.shape[:axis], math.prod(x.shape[axis:]))), (axis,)).reshape(x.shape)

    return handle


def _hardmax(x: Tensor, axes: Axes) -> Tensor:
    if 0 in x.shape:
        return x
    first = arrays.spread(extreme_position(ops.Fn.MAXIMUM, x, axes[0], last=False), x, axes)
    return ((t.iota(x.b, DType.I64, x.shape, axes[0]) == first) & ~t.is_nan(x)).astype(x.dtype)


def _dropout(ctx: ImportContext) -> list[Tensor]:
    """Only where it drops nothing. Before opset 12, ONNX Runtime then leaves the mask all zeros."""
    x = ctx.input(0)
    is_training = ctx.optional(2) is not None and ctx.known_number(2)
    if is_training and (ctx.optional(1) is None or ctx.known_number(1)):
        raise UnsupportedError(
            "Dropout in training mode is random, which is not supported", fix="export the model for inference"
        )
    return [x, ctx.full(ctx.opset >= 12, DType.BOOL if ctx.opset >= 10 else x.dtype, x.shape)]


# The losses of classifiers, over scores [batch, classes, *places] and labels [batch, *places].


def _negative_likelihood(ctx: ImportContext, logs: Tensor) -> Tensor:
    batch, classes, *places = logs.shape
    labels = shaped(ctx.input(1), (batch, *places), "the labels").astype(DType.I64)
    ignored = ctx.full(False, DType.BOOL, labels.shape)
    if ctx.has("ignore_index"):
        ignored = labels == ctx.integer("ignore_index")
    ctx.require(ignored | arrays.in_range(labels, classes), f"a label is not one of the {classes} classes")
    losses = -arrays.take_along(logs, labels.reshape((batch, 1, *places)), 1).reshape(labels.shape)
    weights = ctx.optional(2)
    if weights is None:
        weights = losses.like(1)
    else:
        weights = arrays.take(arrays.wide(shaped(weights, (classes,), "the weights")), labels, 0)
    losses, reduction = t.where(ignored, 0, losses * weights), ctx.choice("reduction", "mean", _REDUCTIONS)
    if reduction != "none":
        losses = losses.sum(tuple(range(labels.rank)))
    if reduction == "mean":
        losses /= t.where(ignored, 0, weights).sum(tuple(range(labels.rank)))
    return losses.astype(ctx.input(0).dtype)


def _cross_entropy(ctx: ImportContext) -> list[Tensor]:
    logs = log_softmax(arrays.wide(images(ctx, 2)), (1,))
    return [_negative_likelihood(ctx, logs), logs.astype(ctx.input(0).dtype)]


# Normalizations. Their statistics are in f32 at least, whatever `stash_type` allows.


def _epsilon(ctx: ImportContext) -> float:
    return ctx.number("epsilon", 1e-5)


def _stashed(ctx: ImportContext, x: Tensor) -> Tensor:
    return x.astype(DType.F64) if ctx.dtype("stash_type", DType.F32) is DType.F64 else arrays.wide(x)


def _batch_norm(ctx: ImportContext) -> list[Tensor]:
    given = images(ctx, 1)
    x = given.reshape((*given.shape, 1)) if given.rank == 1 else given
    if not ctx.flag("spatial", True) or (ctx.opset < 14 and any(ctx.outputs[1:])):
        raise UnsupportedError("before opset 14, only spatial batch normalization for inference is supported")
    scale, bias, *stored = (shaped(ctx.input(k), x.shape[1:2], f"input {k}") for k in range(1, 5))
    if not ctx.flag("training_mode"):
        if any(ctx.outputs[1:]):
            raise ShapeError("the running mean and variance are outputs only in training mode")
        return [layers.batch_norm(x, scale, bias, stored[0], stored[1], _epsilon(ctx)).reshape(given.shape)]
    centre, _, variance = moments(x, other_axes(x.rank, (1,)))
    own, momentum = (centre, variance), ctx.number("momentum", 0.9)
    running = [
        (old.astype(new.dtype) * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip(stored, own, strict=True)
    ]
    return [layers.batch_norm(x, scale, bias, *own, _epsilon(ctx)).reshape(given.shape), *running]


def _trailing_axes(ctx: ImportContext, x: Tensor) -> Axes:
    return tuple(range(ctx.axis(x.rank, -1), x.rank))


def _layer_norm(ctx: ImportContext) -> list[Tensor | None]:
    x, bias = ctx.input(0), ctx.optional(2)
    axes = _trailing_axes(ctx, x)
    result, *statistics = standardize(_stashed(ctx, x), axes, _epsilon(ctx))
    stash = ctx.dtype("stash_type", DType.F32)
    statistics = [arrays.with_kept_axes(each, x.shape, axes).astype(stash) for each in statistics]
    return [affine(result, ctx.input(1), bias).astype(x.dtype), *statistics]


def _rms_norm(ctx: ImportContext) -> Tensor:
    x, scale = _stashed(ctx, ctx.input(0)), ctx.input(1)
    axes = _trailing_axes(ctx, x)
    result = x * arrays.spread(1 / t.sqrt(mean(x * x, axes) + _epsilon(ctx)), x, axes)
    return affine(result, scale, None).astype(scale.dtype)


def _scaled_and_shifted(ctx: ImportContext, x: Tensor) -> Tensor:
    """By inputs 1 and 2, along axis 1."""
    scale, bias = (shaped(ctx.input(k), x.shape[1:2], f"input {k}") for k in (1, 2))
    return affine(x, scale, bias, (1,)).astype(ctx.input(0).dtype)


def _instance_norm(ctx: ImportContext) -> Tensor:
    x = images(ctx, 2)
    return _scaled_and_shifted(ctx, standardize(x, tuple(range(2, x.rank)), _epsilon(ctx))[0])


def _group_norm(ctx: ImportContext) -> Tensor:
    x, groups = images(ctx, 2), ctx.integer("num_groups")
    size = divide(x.shape[1], groups, "channels") * math.prod(x.shape[2:])
    result = standardize(_stashed(ctx, x).reshape((x.shape[0], groups, size)), (2,), _epsilon(ctx))[0]
    # Before opset 21 there is a scale and a bias for each group, not for each channel.
    return _scaled_and_shifted(ctx, result if ctx.opset < 21 else result.reshape(x.shape)).reshape(x.shape)


def _lp_norm(ctx: ImportContext) -> Tensor:
    x, order = arrays.wide(ctx.input(0)), ctx.integer("p", 2)
    axes = (ctx.axis(x.rank, -1),)
    if order not in (1, 2):
        raise ShapeError(f"p must be 1 or 2, but is {order}")
    size = arrays.spread(arrays.norm(x, axes, order), x, axes)
    return t.where(size == 0, 0, x / size).astype(ctx.input(0).dtype)


def _mean_variance_norm(ctx: ImportContext) -> Tensor:
    x = arrays.wide(ctx.input(0))
    axes = tuple(sorted(normal_axes(ctx.integers("axes", (0, 2, 3)) or range(x.rank), x.rank)))
    _, centred, variance = moments(x, axes)
    epsilon = ctx.number("epsilon", 1e-9 if ctx.opset >= 29 else 0)  # ONNX Runtime adds none.
    return (centred / arrays.spread(t.sqrt(variance) + epsilon, x, axes)).astype(ctx.input(0).dtype)


def _local_response_norm(ctx: ImportContext) -> Tensor:
    x, size = arrays.wide(images(ctx, 2)), ctx.integer("size")
    if size < 1:
        raise ShapeError(f"size must be at least 1, but is {size}")
    # The channels become an axis of space, for a pool to slide along.
    squares = (x * x).reshape((x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    window = layers.sliding((1, 1), ((size - 1) // 2, 0), (size // 2, 0), (1, 1))
    nearby = layers.pool(Fn.ADD, squares, (size, 1), window).reshape(x.shape)
    base = ctx.number("bias", 1.0) + ctx.number("alpha", 1e-4) / size * nearby
    return (x / base ** ctx.number("beta", 0.75)).astype(ctx.input(0).dtype)


OPS: Final[Table] = {
    "Relu": lambda ctx: layers.relu(ctx.input(0)),
    "Gelu": _gelu,
    "PRelu": _prelu,
    "LeakyRelu": _activation(layers.leaky_relu, alpha=0.01),
    "ThresholdedRelu": _activation(layers.thresholded_relu, alpha=1.0),
    "Elu": _activation(layers.elu, alpha=1.0),
    "Celu": _activation(_celu, alpha=1.0),
    "Selu": _activation(
        lambda x, alpha, gamma: gamma * layers.elu(x, alpha), alpha=_SELU_ALPHA, gamma=_SELU_GAMMA
    ),
    "Softplus": _activation(layers.softplus),
    "Softsign": _activation(layers.softsign),
    "Mish": _activation(layers.mish),
    "HardSigmoid": _activation(layers.hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _activation(layers.hard_swish),
    "Swish": _activation(lambda x, alpha: x * t.logistic(alpha * x), alpha=1.0),
    "Shrink": _activation(_shrink, lambd=0.5, bias=0.0),
    "Softmax": _along_axis(layers.softmax),
    "LogSoftmax": _along_axis(layers.log_softmax),
    "Hardmax": _along_axis(_hardmax),
    "Dropout": _dropout,
    "NegativeLogLikelihoodLoss": lambda ctx: _negative_likelihood(ctx, arrays.wide(images(ctx, 2))),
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
