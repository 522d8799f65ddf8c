"""The single ops that nn.MultiheadAttention and nn.TransformerEncoderLayer become in inference."""

import math

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.aten.site import Site, handles, widened
from tensorweld.library import attention, layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, matmul
from tensorweld.library.tensor import Tensor

_BY_KEY = 1  # The type of a mask of [batch, keys]. The others broadcast to the scores.


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if not x.dtype is weight.dtype is bias.dtype:
        raise UnsupportedError(f"it multiplies {x.dtype} by {weight.dtype}")
    product = matmul(x, weight.transpose((1, 0)))
    return product + broadcast_to(bias, product.shape)


@handles("_native_multi_head_attention")
def _self_attention(
    s: Site,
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
        return widened(x).reshape((*x.shape[:2], heads, width // heads)).transpose((0, 2, 1, 3))

    scores = attention.scores(split(q, 0), split(k, 1)) * (1 / math.sqrt(width // heads))
    if mask is not None:
        by_key = mask_type == _BY_KEY and mask.rank == 2
        scores = attention.masked(scores, (mask.broadcast(scores.shape, (0, 3)) if by_key else mask) == 0)
    weights = layers.softmax(scores, (3,))
    mixed = attention.mix(weights, split(v, 2)).transpose((0, 2, 1, 3)).reshape(q.shape).astype(q.dtype)
    shown = layers.mean(weights, (1,)) if averaged else weights
    return _linear(mixed, out_weight, out_bias), shown if with_weights else q.wrap(s.b.full(0, q.dtype, (0,)))


@handles("_transformer_encoder_layer_fwd")
def _encoder_layer(
    s: Site,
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
    def norm(x: Tensor, *affine: Tensor) -> Tensor:
        standard = layers.standardize(x, (2,), epsilon)[0]
        scale, shift = (broadcast_to(each.astype(standard.dtype), x.shape) for each in affine)
        return (standard * scale + shift).astype(x.dtype)

    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _self_attention(s, x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        x = _linear(x, weight_1, bias_1)
        return _linear(layers.gelu(x) if has_gelu else t.maximum(x, 0), weight_2, bias_2)

    for block, affine in (attend, (scale_1, shift_1)), (feed_forward, (scale_2, shift_2)):
        x = x + block(norm(x, *affine)) if norm_first else norm(x + block(x), *affine)
    return x
