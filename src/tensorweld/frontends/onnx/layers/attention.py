"""Attention. The other ops of transformers come from their function bodies."""

import math
from typing import Final

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.layers.operands import divide, ranked, shaped, wide
from tensorweld.frontends.onnx.site import Site, Table
from tensorweld.ir.types import DType
from tensorweld.library import attention
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


def _attention(site: Site) -> list[Tensor]:
    queries, keys, values = _by_heads(site)
    past = 0
    if site.optional(4) is not None or site.optional(5) is not None:
        past = ranked(site.input(4), (4,), "past_key").shape[2]
        keys, values = t.concatenate([site.input(4), keys], 2), t.concatenate([site.input(5), values], 2)
    batch, heads, tokens, width = queries.shape
    shaped(keys, (batch, *keys.shape[1:3], width), "the keys")
    shaped(values, (*keys.shape[:3], values.shape[3]), "the values")
    scale, cap = site.number("scale", max(width, 1) ** -0.5), site.number("softcap", 0.0)
    raw = attention.scores(wide(queries), attention.shared_heads(wide(keys), heads)) * scale
    capped = t.tanh(raw / cap) * cap if cap > 0 else raw
    masked = _within_reach(site, _with_mask(site, capped), past)
    is_precise = site.dtype("softmax_precision", DType.F32) is DType.F64
    weights = attention.probabilities(masked.astype(DType.F64) if is_precise else masked).astype(raw.dtype)
    result = attention.mix(weights, attention.shared_heads(values.astype(raw.dtype), heads))
    if site.input(0).rank == 3:
        result = result.transpose(_SWAP_HEADS_AND_TOKENS).reshape((batch, tokens, heads * values.shape[3]))
    mode = site.integer("qk_matmul_output_mode", 0)
    stages = raw, capped, _as_shown(site, capped, past) if mode == 2 else masked, weights
    if mode not in range(len(stages)):
        raise ShapeError(f"qk_matmul_output_mode must be from 0 to 3, but is {mode}")
    return [result.astype(queries.dtype), keys, values, stages[mode].astype(queries.dtype)]


def _by_heads(site: Site) -> list[Tensor]:
    """The queries, keys and values as [batch, heads, tokens, features]."""
    rank, parts = ranked(site.input(0), (3, 4), "Q").rank, []
    for index, name in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads")):
        x = ranked(site.input(index), (rank,), "QKV"[index])
        if rank == 3:
            heads = site.integer(name)
            x = x.reshape((*x.shape[:2], heads, divide(x.shape[2], heads, "features")))
            x = x.transpose(_SWAP_HEADS_AND_TOKENS)
        elif site.integer(name, x.shape[1]) != x.shape[1]:
            raise ShapeError(f"{name} does not match {x.value.type}")
        parts.append(x)
    return parts


def _with_mask(site: Site, scores: Tensor) -> Tensor:
    mask = site.optional(3)
    if mask is None:
        return scores
    if mask.dtype.is_float:  # To ONNX Runtime the least finite number hides a key, even if it hides them all.
        mask = t.where(mask == float(mask.dtype.finfo.min), -math.inf, mask)
    mask = mask if mask.dtype is DType.BOOL else mask.astype(scores.dtype)
    # From opset 24, a short mask hides the keys that it does not reach.
    if mask.rank and mask.shape[-1] < scores.shape[3] and (site.opset >= 24 or mask.shape[-1] != 1):
        mask = mask.pad(-1, 0, scores.shape[3] - mask.shape[-1], 0 if mask.dtype is DType.BOOL else -math.inf)
    return attention.masked(scores, mask)


def _as_shown(site: Site, scores: Tensor, past: int) -> Tensor:
    """The masked scores as an output. ONNX Runtime gives a hidden one as the least finite number."""
    mask, least = site.optional(3), float(site.input(0).dtype.finfo.min)
    is_hidden = _within_reach(site, scores.like(0), past) < 0
    if mask is not None and mask.dtype.is_float and mask.shape[-1:] == scores.shape[-1:]:
        return t.where(is_hidden, least, attention.masked(scores, mask))
    return t.where(
        is_hidden | (_with_mask(site, scores.like(0)) == -math.inf), least, _with_mask(site, scores)
    )


def _within_reach(site: Site, scores: Tensor, past: int) -> Tensor:
    """Hides the keys that are padding, in the future, or outside the window."""
    lead, lengths = attention.lead(scores), site.optional(6)
    if lengths is None:
        lead -= past
    else:
        if site.optional(4) is not None:
            raise ShapeError("nonpad_kv_seqlen and past_key cannot both be given")
        batch, _, tokens, keys = scores.shape
        lengths = shaped(lengths, (batch,), "nonpad_kv_seqlen")
        site.require((lengths >= 0) & (lengths <= keys), "nonpad_kv_seqlen is outside the keys")
        lengths = lengths.astype(DType.I32).broadcast(scores.shape, (0,))
        scores = attention.masked(scores, t.iota(site.b, DType.I32, scores.shape, 3) < lengths)
        lead = lead.broadcast(scores.shape, (2, 3)) - (lengths - tokens)
    left, right = (site.integer(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(left, right) < -1:
        raise ShapeError("a window's size must be -1, for no limit, or more")
    # ONNX Runtime lets a lone query that follows a past see all the new keys.
    is_causal = site.flag("is_causal") and not (past and scores.shape[2] == 1)
    right, farthest = 0 if is_causal else right, sum(scores.shape[2:]) + past
    if 0 <= right < farthest:
        scores = attention.masked(scores, lead <= right)
    if 0 <= left < farthest:
        scores = attention.masked(scores, lead >= -left)
    return scores


OPS: Final[Table] = {"Attention": _attention}
