"""Scaled dot-product attention and its gradients. Narrow floats are computed in f32."""

import math

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.aten.site import Results, Site, handles, widened
from tensorweld.ir.ops import Fn
from tensorweld.library import attention
from tensorweld.library import tensor as t
from tensorweld.library.layers import spread
from tensorweld.library.tensor import Tensor

_LAST = (3,)  # Of [batch, heads, tokens, features], or of the scores.


def _scale(s: Site, q: Tensor) -> float:
    scale: float | None = s.options["scale"]
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def _operands(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> list[Tensor]:
    if dropout or 0 in q.shape + k.shape or q.shape[0] != k.shape[0]:
        raise UnsupportedError("it has dropout, an empty tensor or batches that differ")
    return [attention.shared_heads(widened(x), q.shape[1]) for x in (q, k, v)]


def _scores(s: Site, q: Tensor, k: Tensor, causal: bool) -> Tensor:
    scores = attention.scores(q, k) * _scale(s, q)
    if s.options["attn_mask"] is not None:
        scores = attention.masked(scores, s.options["attn_mask"])
    return attention.masked(scores, attention.lead(scores) <= 0) if causal else scores


@handles("_scaled_dot_product_flash_attention_for_cpu")
def _attention(s: Site, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool) -> Results:
    q, k, v = _operands(q, k, v, dropout)
    scores = _scores(s, q, k, causal)
    return attention.mix(attention.probabilities(scores), v), _log_total(scores) if 1 in s.used else None


def _log_total(scores: Tensor) -> Tensor:
    """The logarithm of the softmax's divisor. PyTorch gives 0 for a query that may attend to no key."""
    peak = scores.reduce(Fn.MAXIMUM, _LAST)
    peak = t.where(peak == -math.inf, 0, peak)
    total = t.exp(scores - spread(peak, scores, _LAST)).sum(_LAST)
    return peak + t.log(t.where(total == 0, 1, total))


@handles("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    s: Site,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    log_total: Tensor,
    dropout: float,
    causal: bool,
) -> Results:
    heads, grad = k.shape[1], widened(grad)
    q, k, v = _operands(q, k, v, dropout)
    scores = _scores(s, q, k, causal)
    weights = t.exp(scores - spread(log_total, scores, _LAST))
    expected = spread((grad * widened(result)).sum(_LAST), scores, _LAST)
    of_scores = weights * (attention.scores(grad, v) - expected) * _scale(s, q)

    def of_keys(each: Tensor, x: Tensor) -> Tensor:
        """Sums over the queries, and over the heads that share a key."""
        mixed = attention.mix(each.transpose((0, 1, 3, 2)), x)
        return mixed.reshape((x.shape[0], heads, x.shape[1] // heads, *mixed.shape[2:])).sum((2,))

    return attention.mix(of_scores, k), of_keys(of_scores, q), of_keys(weights, grad)
