"""Matrix products, convolutions and attention."""

import math
from dataclasses import replace
from typing import Final

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.onnx.context import ImportContext, Table
from tensorweld.formats.onnx.layers import (
    AUTO_PAD,
    divide,
    images,
    ranked,
    read_window,
    shaped,
    stated_window,
)
from tensorweld.ir import ops
from tensorweld.ir.ops.checks import check_at_least, check_lengths
from tensorweld.ir.sizes import most, same
from tensorweld.ir.types import DType, Shape
from tensorweld.library import layers, pooling, resampling
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, matmul, move_axis, scatter, wide
from tensorweld.library.einsum import einsum
from tensorweld.library.tensor import Tensor


def _gemm(ctx: ImportContext) -> Tensor:
    x, y, bias = ctx.input(0), ranked(ctx.input(1), (2,), "B"), ctx.optional(2)
    if ctx.opset < 29:
        ranked(x, (2,), "A")
    if ctx.flag("transA") and x.rank > 1:
        x = move_axis(x, x.rank - 1, x.rank - 2)
    result = matmul(wide(x), wide(y.transpose((1, 0)) if ctx.flag("transB") else y))
    alpha, beta = ctx.number("alpha", 1.0), 0.0 if bias is None else ctx.number("beta", 1.0)
    if x.dtype.is_integer and not all(f.is_integer() and 0 <= f < 1 << 31 for f in (alpha, beta)):
        result = result.astype(DType.F64)
    if alpha != 1:
        result *= alpha
    if bias is not None:
        bias = bias.astype(result.dtype)
        bias = broadcast_to(bias if beta == 1 else bias * beta, result.shape)
        result = result + bias if beta else result
    return result.astype(x.dtype)


def _einsum(ctx: ImportContext) -> Tensor:
    return einsum(ctx.text("equation"), [wide(x) for x in ctx.inputs]).astype(ctx.input(0).dtype)


# Convolutions, and Col2Im, which is the overlapping sum of a transposed one.


def _kernel_sizes(ctx: ImportContext, x: Tensor, kernel: Tensor) -> Shape:
    sizes = ranked(kernel, (x.rank,), "the kernel").shape[2:]
    if (ctx.integers("kernel_shape", ()) or sizes) != sizes:
        raise ShapeError(f"kernel_shape does not match the kernel, which is {kernel.value.type}")
    return sizes


def geometry(ctx: ImportContext, x: Tensor, kernel: Tensor) -> tuple[ops.Sliding, int]:
    """The window and the number of groups of a forward convolution."""
    window = read_window(ctx, x.shape[2:], _kernel_sizes(ctx, x, kernel))
    groups = ctx.integer("group", 1)
    divide(kernel.shape[0], groups, "outputs")
    if x.shape[1] != kernel.shape[1] * groups:
        raise ShapeError(
            f"the input {x.value.type} has {x.shape[1]} channels, but the kernel {kernel.value.type} "
            f"takes {kernel.shape[1] * groups} with group={groups}"
        )
    return window, groups


def with_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return result
    return result + layers.per_channel(wide(shaped(bias, result.shape[1:2], "the bias")), result)


def _conv(ctx: ImportContext) -> Tensor:
    x, kernel = images(ctx), ctx.input(1)
    result = layers.convolution(wide(x), wide(kernel), *geometry(ctx, x, kernel))
    return with_bias(result, ctx.optional(2)).astype(x.dtype)


def _conv_transpose(ctx: ImportContext) -> Tensor:
    x, kernel, groups = images(ctx), ctx.input(1), ctx.integer("group", 1)
    window = _cropping(ctx, x.shape[2:], _kernel_sizes(ctx, x, kernel))
    shaped(kernel, (x.shape[1], *kernel.shape[1:]), "the kernel")
    divide(x.shape[1], groups, "channels")
    result = layers.transposed_convolution(wide(x), wide(kernel), window, groups)
    if 0 in result.shape[2:] and 0 not in x.shape[2:]:
        raise ShapeError("the pads leave nothing of the result")
    return with_bias(result, ctx.optional(2)).astype(x.dtype)


def _cropping(ctx: ImportContext, space: Shape, sizes: Shape) -> ops.Sliding:
    """The window of a transposed convolution, whose padding is what it cuts from the whole result."""
    window = stated_window(ctx, sizes)
    extra = ctx.integers("output_padding", ()) or (0,) * len(space)
    check_lengths(len(space), output_padding=extra)
    check_at_least(0, output_padding=extra)
    if any(
        more >= max(steps) for more, *steps in zip(extra, window.strides, window.window_dilation, strict=True)
    ):
        raise ShapeError("output_padding must be less than the stride or the dilation")
    spans = pooling.spans(sizes, window.window_dilation)
    whole = [(space[k] - 1) * window.strides[k] + spans[k] + extra[k] for k in range(len(space))]
    wanted, mode = ctx.integers("output_shape", ()), ctx.choice("auto_pad", "NOTSET", AUTO_PAD)
    wanted = wanted[2:] if len(wanted) == len(space) + 2 else wanted
    if not wanted and mode.startswith("SAME"):  # ONNX Runtime only crops for it.
        wanted = tuple(min(space[k] * window.strides[k], whole[k]) for k in range(len(space)))
    if wanted:
        check_lengths(len(space), output_shape=wanted)
        totals = [size - kept for size, kept in zip(whole, wanted, strict=True)]
        if any(-total >= stride for total, stride in zip(totals, window.strides, strict=True)):
            raise ShapeError(f"output_shape is {list(wanted)}, but the input reaches only {whole}")
        # An odd element is cut from the end only for SAME_UPPER. A larger result grows at its end.
        low = [(max(total, 0) + (mode != "SAME_UPPER")) // 2 for total in totals]
        high = [total - cut for total, cut in zip(totals, low, strict=True)]
        window = replace(window, low=tuple(low), high=tuple(high))
    return replace(window, high=tuple(high - more for high, more in zip(window.high, extra, strict=True)))


def _deform_conv(ctx: ImportContext) -> Tensor:
    """Samples the input for each tap and place, and then mixes the samples by a pointwise convolution."""
    x, kernel, mask = images(ctx), ctx.input(1), ctx.optional(4)
    window, groups = geometry(ctx, x, kernel)
    batch, channels, space, sizes = *x.shape[:2], x.shape[2:], kernel.shape[2:]
    places, taps, sets = window.positions(space, sizes), math.prod(sizes), ctx.integer("offset_group", 1)
    parts = wide(x).reshape((batch * sets, divide(channels, sets, "channels"), *space))
    offsets = shaped(ctx.input(2), (batch, sets * taps * len(space), *places), "the offsets")
    offsets = wide(offsets).reshape((batch * sets, *sizes, len(space), *places))
    axes = []
    for axis, table in enumerate(pooling.sources(window, space, sizes)):
        own = offsets.at(1 + len(space), axis)
        regular = ctx.constant(table.T).astype(own.dtype)
        axes.append(
            resampling.taps(own + regular.broadcast(own.shape, (1 + axis, x.rank - 1 + axis)), "linear")
        )
    samples = resampling.sample(parts, axes, zeros=True)
    if mask is not None:
        mask = wide(shaped(mask, (batch, sets * taps, *places), "the mask"))
        mask = mask.reshape((batch * sets, *sizes, *places))
        samples *= mask.broadcast(samples.shape, (0, *range(2, samples.rank)))
    columns = samples.reshape((batch, channels * taps, math.prod(places)))
    weights = wide(kernel).reshape((kernel.shape[0], kernel.shape[1] * taps, 1))
    result = layers.convolution(columns, weights, layers.sliding([1], [0], [0], [1]), groups)
    return with_bias(result.reshape((batch, kernel.shape[0], *places)), ctx.optional(3)).astype(x.dtype)


def _col2im(ctx: ImportContext) -> Tensor:
    columns = ranked(ctx.input(0), (3,), "the input")
    space, sizes = (ctx.known_integers(index) or () for index in (1, 2))
    check_at_least(0, image_shape=space)
    window = read_window(ctx, space, sizes)
    places, batch = window.positions(space, sizes), columns.shape[0]
    channels = divide(columns.shape[1], math.prod(sizes), "rows")
    shaped(columns, (*columns.shape[:2], math.prod(places)), "the input")
    dilated = [axis for axis, size in enumerate(sizes) if size > 1 and window.window_dilation[axis] > 1]
    if len(space) != 2 and dilated and channels * math.prod(sizes[: dilated[-1]]) > 1:
        raise UnsupportedError("with dilations, ONNX Runtime gives what ONNX specifies only for two axes")
    x = wide(columns).reshape((batch, channels, *sizes, *places))
    # Each pass folds the first axis of taps and the first of places into an axis of space, which goes last.
    for axis, table in enumerate(pooling.sources(window, space, sizes)):
        x = move_axis(x, 2 + len(space) - axis, 3)
        zeros = ctx.full(0, x.dtype, (batch, channels, space[axis], *x.shape[4:]))
        targets = ctx.constant(np.ascontiguousarray(table.T))
        x = move_axis(scatter(zeros, [targets], (2,), x, ops.Fn.ADD, place=2), 2, zeros.rank - 1)
    return x.astype(columns.dtype)


# Attention. The other ops of transformers come from their function bodies.


def _attention(ctx: ImportContext) -> list[Tensor]:
    queries, keys, values = _by_heads(ctx)
    past = 0
    if ctx.optional(4) is not None or ctx.optional(5) is not None:
        past = ranked(ctx.input(4), (4,), "past_key").shape[2]
        keys, values = t.concatenate([ctx.input(4), keys], 2), t.concatenate([ctx.input(5), values], 2)
    batch, heads, _, width = queries.shape
    shaped(keys, (batch, *keys.shape[1:3], width), "the keys")
    shaped(values, (*keys.shape[:3], values.shape[3]), "the values")
    scale, cap = (
        ctx.number("scale") if ctx.has("scale") else int(width or 1) ** -0.5,
        ctx.number("softcap", 0.0),
    )
    raw = layers.scores(wide(queries), layers.shared_heads(wide(keys), heads)) * scale
    capped = t.tanh(raw / cap) * cap if cap > 0 else raw
    masked = _within_reach(ctx, _with_mask(ctx, capped), past)
    is_precise = ctx.dtype("softmax_precision", DType.F32) is DType.F64
    weights = layers.probabilities(masked.astype(DType.F64) if is_precise else masked).astype(raw.dtype)
    result = layers.mix(weights, layers.shared_heads(values.astype(raw.dtype), heads))
    if ctx.input(0).rank == 3:
        result = layers.join_heads(result)
    mode = ctx.integer("qk_matmul_output_mode", 0)
    stages = raw, capped, _as_shown(ctx, capped, past) if mode == 2 else masked, weights
    if mode not in range(len(stages)):
        raise ShapeError(f"qk_matmul_output_mode must be from 0 to 3, but is {mode}")
    return [result.astype(queries.dtype), keys, values, stages[mode].astype(queries.dtype)]


def _by_heads(ctx: ImportContext) -> list[Tensor]:
    """The queries, keys and values as [batch, heads, tokens, features]."""
    rank, parts = ranked(ctx.input(0), (3, 4), "Q").rank, []
    for index, name in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads")):
        x = ranked(ctx.input(index), (rank,), "QKV"[index])
        if rank == 3:
            divide(x.shape[2], ctx.integer(name), "features")
            x = layers.split_heads(x, ctx.integer(name))
        elif ctx.integer(name, x.shape[1]) != x.shape[1]:
            raise ShapeError(f"{name} does not match {x.value.type}")
        parts.append(x)
    return parts


def _with_mask(ctx: ImportContext, scores: Tensor) -> Tensor:
    mask = ctx.optional(3)
    if mask is None:
        return scores
    if mask.dtype.is_float:  # To ONNX Runtime the least finite number hides a key, even if it hides them all.
        mask = t.where(mask == float(mask.dtype.finfo.min), -math.inf, mask)
    mask = mask if mask.dtype is DType.BOOL else mask.astype(scores.dtype)
    # From opset 24, a short mask hides the keys that it does not reach.
    if mask.rank and mask.shape[-1] < scores.shape[3] and (ctx.opset >= 24 or mask.shape[-1] != 1):
        mask = mask.pad(-1, 0, scores.shape[3] - mask.shape[-1], 0 if mask.dtype is DType.BOOL else -math.inf)
    return layers.masked(scores, mask)


def _as_shown(ctx: ImportContext, scores: Tensor, past: int) -> Tensor:
    """The masked scores as an output. ONNX Runtime gives a hidden one as the least finite number."""
    mask, least = ctx.optional(3), float(ctx.input(0).dtype.finfo.min)
    is_hidden = _within_reach(ctx, scores.like(0), past) < 0
    if mask is not None and mask.dtype.is_float and mask.shape[-1:] == scores.shape[-1:]:
        return t.where(is_hidden, least, layers.masked(scores, mask))
    return t.where(is_hidden | (_with_mask(ctx, scores.like(0)) == -math.inf), least, _with_mask(ctx, scores))


def _within_reach(ctx: ImportContext, scores: Tensor, past: int) -> Tensor:
    """Hides the keys that are padding, in the future, or outside the window."""
    lead, lengths = layers.lead(scores), ctx.optional(6)
    if lengths is None:
        lead -= past
    else:
        if ctx.optional(4) is not None:
            raise ShapeError("nonpad_kv_seqlen and past_key cannot both be given")
        batch, _, tokens, keys = scores.shape
        lengths = shaped(lengths, (batch,), "nonpad_kv_seqlen")
        ctx.require((lengths >= 0) & (lengths <= keys), "nonpad_kv_seqlen is outside the keys")
        lengths = lengths.astype(DType.I32).broadcast(scores.shape, (0,))
        scores = layers.masked(scores, t.iota(ctx.b, DType.I32, scores.shape, 3) < lengths)
        lead = lead.broadcast(scores.shape, (2, 3)) - (lengths - tokens)
    left, right = (ctx.integer(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(left, right) < -1:
        raise ShapeError("a window's size must be -1, for no limit, or more")
    # ONNX Runtime lets a lone query that follows a past see all the new keys.
    queries, keys = scores.shape[2:]
    is_causal = ctx.flag("is_causal") and (keys == past + queries or not (past and queries == 1))
    is_lone = same(queries, 1) and same(keys, past + 1) and lengths is None  # No key is in its future.
    right, farthest = 0 if is_causal and not is_lone else right, min(most(queries + keys + past), 1 << 31)
    if 0 <= right < farthest:
        scores = layers.masked(scores, lead <= right)
    if 0 <= left < farthest:
        scores = layers.masked(scores, lead >= -left)
    return scores


OPS: Final[Table] = {
    "MatMul": lambda ctx: matmul(ctx.input(0), ctx.input(1)),
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DeformConv": _deform_conv,
    "Col2Im": _col2im,
    "Attention": _attention,
}
