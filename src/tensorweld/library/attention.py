"""Attention over [..., heads, tokens, features], as plain products and a softmax, which the planner fuses."""

import math

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, dot
from tensorweld.library.layers import spread
from tensorweld.library.tensor import Tensor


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
