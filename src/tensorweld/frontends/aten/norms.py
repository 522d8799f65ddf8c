"""Softmax and the normalisation layers, forward and backward."""

import math

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.aten.site import Ints, Results, Site, along, handles, widened
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Axes, other_axes
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.layers import per_channel, spread
from tensorweld.library.tensor import Tensor

_Optional = Tensor | None


@handles("_softmax _log_softmax")
def _softmax(s: Site, x: Tensor, dim: int, _: bool) -> Tensor:
    x, axis = along(s.tensor(x, s.dtype), dim)
    return layers.log_softmax(x, (axis,)) if "log" in s.name else layers.softmax(x, (axis,))


@handles("_safe_softmax")
def _safe_softmax(s: Site, x: Tensor, dim: int, _: object) -> Tensor:
    """A row that is all masked gives zeros."""
    x, axis = along(widened(s.tensor(x, s.dtype)), dim)
    return t.where(
        spread(x.reduce(Fn.MAXIMUM, (axis,)), x, (axis,)) == -math.inf, 0, layers.softmax(x, (axis,))
    )


def _affine(x: Tensor, weight: _Optional, bias: _Optional, axes: Axes) -> Tensor:
    if weight is not None:
        x = x * weight.astype(x.dtype).broadcast(x.shape, axes)
    return x if bias is None else x + bias.astype(x.dtype).broadcast(x.shape, axes)


def _through_standardizing(grad: Tensor, standard: Tensor, scale: Tensor, axes: Axes) -> Tensor:
    """The gradient of the input of `layers.standardize`, from that of its result."""
    shift, tilt = (spread(layers.mean(x, axes), grad, axes) for x in (grad, grad * standard))
    return (grad - shift - standard * tilt) * scale


@handles("native_layer_norm")
def _layer_norm(
    s: Site, x: Tensor, shape: Ints, weight: _Optional, bias: _Optional, epsilon: float
) -> Results:
    axes = tuple(range(x.rank - len(shape), x.rank))
    standard, mean, scale = layers.standardize(x, axes, epsilon)
    return _affine(standard, weight, bias, axes), mean, scale


@handles("native_layer_norm_backward")
def _layer_norm_backward(
    s: Site, grad: Tensor, x: Tensor, shape: Ints, mean: Tensor, scale: Tensor, weight: _Optional, *_: object
) -> Results:
    grad, x, outer = widened(grad), widened(x), tuple(range(x.rank - len(shape)))
    axes = other_axes(x.rank, outer)
    mean, scale = (each.astype(x.dtype).broadcast(x.shape, outer + axes) for each in (mean, scale))
    standard = (x - mean) * scale
    inner = _through_standardizing(_affine(grad, weight, None, axes), standard, scale, axes)
    return inner, (grad * standard).sum(outer), grad.sum(outer)


@handles("native_group_norm")
def _group_norm(
    s: Site,
    x: Tensor,
    weight: _Optional,
    bias: _Optional,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    epsilon: float,
) -> Results:
    grouped = x.reshape((batch, groups, channels // groups, area))
    standard, mean, scale = layers.standardize(grouped, (2, 3), epsilon)
    return _affine(standard.reshape(x.shape), weight, bias, (1,)), mean, scale


@handles("_native_batch_norm_legit_no_training")
def _stored_batch_norm(
    s: Site,
    x: Tensor,
    weight: _Optional,
    bias: _Optional,
    mean: Tensor,
    variance: Tensor,
    _: float,
    epsilon: float,
) -> Results:
    weight, bias = mean.like(1) if weight is None else weight, mean.like(0) if bias is None else bias
    unused = [x.wrap(s.b.full(0, x.dtype, s.type(at).shape)) for at in (1, 2)]  # They are empty.
    return layers.batch_norm(x, weight, bias, mean, variance, epsilon), *unused


@handles("_native_batch_norm_legit.no_stats")
def _batch_norm(
    s: Site, x: Tensor, weight: _Optional, bias: _Optional, training: bool, _: float, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    if not training:
        raise UnsupportedError("it has no statistics to use")
    standard, mean, scale = layers.standardize(x, other_axes(x.rank, (1,)), epsilon)
    return _affine(standard, weight, bias, (1,)), mean, scale


@handles("_native_batch_norm_legit_functional")
def _tracking_batch_norm(
    s: Site,
    x: Tensor,
    weight: _Optional,
    bias: _Optional,
    old_mean: Tensor,
    old_variance: Tensor,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Results:
    if not training:
        return (
            *_stored_batch_norm(s, x, weight, bias, old_mean, old_variance, 0, epsilon),
            old_mean,
            old_variance,
        )
    result, mean, scale = _batch_norm(s, x, weight, bias, training, momentum, epsilon)
    centred = widened(x) - per_channel(mean, x)
    count = math.prod(x.shape[2:]) * x.shape[0]
    variance = (centred * centred).sum(other_axes(x.rank, (1,))) / (count - 1)
    pairs = (old_mean, mean), (old_variance, variance)
    return (
        result,
        mean,
        scale,
        *(momentum * new + (1 - momentum) * old.astype(new.dtype) for old, new in pairs),
    )


@handles("native_batch_norm_backward")
def _batch_norm_backward(
    s: Site,
    grad: Tensor,
    x: Tensor,
    weight: _Optional,
    stored_mean: Tensor,
    stored_variance: Tensor,
    mean: Tensor,
    scale: Tensor,
    training: bool,
    epsilon: float,
    _: object,
) -> Results:
    grad, x, axes = widened(grad), widened(x), other_axes(x.rank, (1,))
    if not training:
        mean, scale = stored_mean, 1 / t.sqrt(widened(stored_variance) + epsilon)
    mean, scale = (per_channel(each.astype(x.dtype), x) for each in (mean, scale))
    standard, factor = (x - mean) * scale, _affine(scale, weight, None, (1,))
    inner = _through_standardizing(grad, standard, factor, axes) if training else grad * factor
    return inner, (grad * standard).sum(axes), grad.sum(axes)
