"""Normalisations and attention, forward and backward."""

import math

from tensorweld.errors import UnsupportedError
from tensorweld.ir.sizes import Size
from tensorweld.ir.types import Axes, DType, other_axes
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import matmul, spread, wide
from tensorweld.library.layers import affine, per_channel
from tensorweld.library.tensor import Tensor
from tensorweld.torch.aten.context import ImportContext, Ints, Results, along, handles

_Optional = Tensor | None

_LAST = (3,)  # Of [batch, heads, tokens, features], or of the scores.

_BY_KEY = 1  # The type of a mask of [batch, keys]. The others broadcast to the scores.


@handles("_softmax _log_softmax")
def _softmax(s: ImportContext, x: Tensor, dim: int, _: bool) -> Tensor:
    x, axis = along(s.tensor(x, s.dtype), dim)
    return layers.log_softmax(x, (axis,)) if "log" in s.name else layers.softmax(x, (axis,))


@handles("_safe_softmax")
def _safe_softmax(s: ImportContext, x: Tensor, dim: int, _: object) -> Tensor:
    """A row that is all masked gives zeros."""
    return layers.probabilities(*along(s.tensor(x, s.dtype), dim))


def _through_standardizing(grad: Tensor, standard: Tensor, scale: Tensor, axes: Axes) -> Tensor:
    """The gradient of the input of `layers.standardize`, from that of its result."""
    shift, tilt = (spread(layers.mean(x, axes), grad, axes) for x in (grad, grad * standard))
    return (grad - shift - standard * tilt) * scale


@handles("native_layer_norm")
def _layer_norm(
    s: ImportContext, x: Tensor, shape: Ints, weight: _Optional, bias: _Optional, epsilon: float
) -> Results:
    axes = tuple(range(x.rank - len(shape), x.rank))
    standard, mean, scale = layers.standardize(x, axes, epsilon)
    return affine(standard, weight, bias, axes), mean, scale


@handles("native_layer_norm_backward")
def _layer_norm_backward(
    s: ImportContext,
    grad: Tensor,
    x: Tensor,
    shape: Ints,
    mean: Tensor,
    scale: Tensor,
    weight: _Optional,
    *_: object,
) -> Results:
    grad, x, outer = wide(grad), wide(x), tuple(range(x.rank - len(shape)))
    axes = other_axes(x.rank, outer)
    mean, scale = (each.astype(x.dtype).broadcast(x.shape, outer + axes) for each in (mean, scale))
    standard = (x - mean) * scale
    inner = _through_standardizing(affine(grad, weight, None, axes), standard, scale, axes)
    return inner, (grad * standard).sum(outer), grad.sum(outer)


@handles("native_group_norm")
def _group_norm(
    s: ImportContext,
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
    return affine(standard.reshape(x.shape), weight, bias, (1,)), mean, scale


@handles("_native_batch_norm_legit_no_training")
def _stored_batch_norm(
    s: ImportContext,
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
    s: ImportContext, x: Tensor, weight: _Optional, bias: _Optional, training: bool, _: float, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    if not training:
        raise UnsupportedError("it has no statistics to use")
    standard, mean, scale = layers.standardize(x, other_axes(x.rank, (1,)), epsilon)
    return affine(standard, weight, bias, (1,)), mean, scale


@handles("_native_batch_norm_legit_functional")
def _tracking_batch_norm(
    s: ImportContext,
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
        stored = old_mean, old_variance
        return *_stored_batch_norm(s, x, weight, bias, *stored, 0, epsilon), *stored
    result, mean, scale = _batch_norm(s, x, weight, bias, training, momentum, epsilon)
    centred = wide(x) - per_channel(mean, x)
    count = math.prod(x.shape[2:]) * x.shape[0]
    variance = (centred * centred).sum(other_axes(x.rank, (1,))) / (count - 1)
    pairs = (old_mean, mean), (old_variance, variance)
    running = (momentum * new + (1 - momentum) * old.astype(new.dtype) for old, new in pairs)
    return result, mean, scale, *running


@handles("native_batch_norm_backward")
def _batch_norm_backward(
    s: ImportContext,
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
    grad, x, axes = wide(grad), wide(x), other_axes(x.rank, (1,))
    if not training:
        mean, scale = stored_mean, 1 / t.sqrt(wide(stored_variance) + epsilon)
    mean, scale = (per_channel(each.astype(x.dtype), x) for each in (mean, scale))
    standard, factor = (x - mean) * scale, affine(scale, weight, None, (1,))
    inner = _through_standardizing(grad, standard, factor, axes) if training else grad * factor
    return inner, (grad * standard).sum(axes), grad.sum(axes)


# Scaled dot-product attention and its gradients. Narrow floats are computed in f32.


def _scale(s: ImportContext, q: Tensor) -> Tensor | float:
    scale: float | None = s.options["scale"]
    if scale is None and isinstance(q.shape[-1], Size):
        return (1 / t.sqrt(s.tensor(q.shape[-1], DType.F64))).astype(q.dtype)
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def _operands(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> list[Tensor]:
    if dropout or 0 in q.shape + k.shape or q.shape[0] != k.shape[0]:
        raise UnsupportedError("it has dropout, an empty tensor or batches that differ")
    return [layers.shared_heads(wide(x), q.shape[1]) for x in (q, k, v)]


def _scores(s: ImportContext, q: Tensor, k: Tensor, causal: bool) -> Tensor:
    scores = layers.scores(q, k) * _scale(s, q)
    if s.options["attn_mask"] is not None:
        scores = layers.masked(scores, s.options["attn_mask"])
    return layers.masked(scores, layers.lead(scores) <= 0) if causal else scores


@handles("_scaled_dot_product_flash_attention_for_cpu")
def _attention(s: ImportContext, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool) -> Results:
    q, k, v = _operands(q, k, v, dropout)
    scores = _scores(s, q, k, causal)
    return layers.mix(layers.probabilities(scores), v), _log_total(scores) if 1 in s.used else None


def _log_total(scores: Tensor) -> Tensor:
    """The logarithm of the softmax's divisor. PyTorch gives 0 for a query that may attend to no key."""
    peak, _, total = layers.masked_powers(scores, -1)
    return peak + t.log(total)


@handles("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    s: ImportContext,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    log_total: Tensor,
    dropout: float,
    causal: bool,
) -> Results:
    heads, grad = k.shape[1], wide(grad)
    q, k, v = _operands(q, k, v, dropout)
    scores = _scores(s, q, k, causal)
    weights = t.exp(scores - spread(log_total, scores, _LAST))
    expected = spread((grad * wide(result)).sum(_LAST), scores, _LAST)
    of_scores = weights * (layers.scores(grad, v) - expected) * _scale(s, q)

    def of_keys(each: Tensor, x: Tensor) -> Tensor:
        """Sums over the queries, and over the heads that share a key."""
        mixed = layers.mix(each.transpose((0, 1, 3, 2)), x)
        return mixed.reshape((x.shape[0], heads, x.shape[1] // heads, *mixed.shape[2:])).sum((2,))

    return layers.mix(of_scores, k), of_keys(of_scores, q), of_keys(weights, grad)


# The single ops that nn.MultiheadAttention and nn.TransformerEncoderLayer become in inference.


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if not x.dtype is weight.dtype is bias.dtype:
        raise UnsupportedError(f"it multiplies {x.dtype} by {weight.dtype}")
    return affine(matmul(x, weight.transpose((1, 0))), None, bias)


@handles("_native_multi_head_attention")
def _self_attention(
    s: ImportContext,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    with_weights: bool,
    averaged: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor]:
    """Any mask counts as boolean, and is true where a query may not attend."""
    if 0 in q.shape or not q.shape == k.shape == v.shape:
        raise UnsupportedError("it has an empty tensor, or tensors whose shapes differ")

    def split(x: Tensor, part: int) -> Tensor:
        x = _linear(x, *(each.slice(0, part * width, (part + 1) * width) for each in (in_weight, in_bias)))
        return layers.split_heads(wide(x), heads)

    scores = layers.scores(split(q, 0), split(k, 1)) * (1 / math.sqrt(width // heads))
    if mask is not None:
        by_key = mask_type == _BY_KEY and mask.rank == 2
        scores = layers.masked(scores, (mask.broadcast(scores.shape, (0, 3)) if by_key else mask) == 0)
    weights = layers.softmax(scores, (3,))
    mixed = layers.join_heads(layers.mix(weights, split(v, 2))).astype(q.dtype)
    shown = layers.mean(weights, (1,)) if averaged else weights
    return _linear(mixed, out_weight, out_bias), shown if with_weights else q.wrap(s.b.full(0, q.dtype, (0,)))


@handles("_transformer_encoder_layer_fwd")
def _encoder_layer(
    s: ImportContext,
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    has_gelu: bool,
    norm_first: bool,
    epsilon: float,
    scale_1: Tensor,
    shift_1: Tensor,
    scale_2: Tensor,
    shift_2: Tensor,
    weight_1: Tensor,
    bias_1: Tensor,
    weight_2: Tensor,
    bias_2: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return affine(layers.standardize(x, (2,), epsilon)[0], scale, shift).astype(x.dtype)

    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _self_attention(s, x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        x = _linear(x, weight_1, bias_1)
        return _linear(layers.gelu(x) if has_gelu else layers.relu(x), weight_2, bias_2)

    for block, own in (attend, (scale_1, shift_1)), (feed_forward, (scale_2, shift_2)):
        x = x + block(norm(x, *own)) if norm_first else norm(x + block(x), *own)
    return x
