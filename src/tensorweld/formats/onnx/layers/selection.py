"""Ops that select some elements, so that the data decides the size of their results."""

import math
from collections.abc import Sequence
from typing import Final

import numpy as np

from tensorweld.formats.onnx.context import ImportContext, Table
from tensorweld.formats.onnx.layers import ranked, shaped
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.sizes import MOST, smaller
from tensorweld.ir.types import DType
from tensorweld.library import arrays, loops, selecting
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor


def _non_zero(ctx: ImportContext) -> Tensor:
    """Old versions of PyTorch export `arange` as the positions in a constant."""
    if (array := ctx.if_known(0)) is not None:
        return ctx.constant(np.argwhere(np.atleast_1d(array)).T.astype(np.int64))
    return t.stack(selecting.nonzero(arrays.with_rank(ctx.input(0), 1), ctx.defines_local_size()), 0)


def _along_axis(ctx: ImportContext) -> tuple[Tensor, int]:
    x = ctx.input(0)
    return (x, ctx.axis(x.rank)) if ctx.has("axis") else (arrays.flat(x), 0)


def _compress(ctx: ImportContext) -> Tensor:
    """Whichever of the condition and the axis is longer is cut."""
    (x, axis), condition = _along_axis(ctx), ctx.vector(1)
    length = min(x.shape[axis], condition.shape[0])
    x, condition = x.slice(axis, 0, length), condition.slice(0, 0, length)
    if (known := ctx.context.if_known(condition)) is not None:
        return arrays.take(x, ctx.constant(np.flatnonzero(known)), axis)
    return selecting.compress(x, condition, axis, ctx.defines_local_size())


def _unique(ctx: ImportContext) -> Sequence[Tensor]:
    is_sorted = ctx.flag("sorted", True)
    return selecting.unique(*_along_axis(ctx), is_sorted=is_sorted, is_local=ctx.defines_local_size())


def _non_max_suppression(ctx: ImportContext) -> Tensor:
    """Each step of a loop keeps the best box that is left in every class, and drops those that overlap it."""
    boxes, scores = ranked(ctx.input(0), (3,), "the boxes"), ranked(ctx.input(1), (3,), "the scores")
    batch, classes, count = scores.shape
    shaped(boxes, (batch, count, 4), "the boxes")
    if ctx.optional(2) is None or not count:
        return ctx.full(0, DType.I64, (0, 3))
    most, known = ctx.scalar(2), ctx.if_known(2)
    room = count if known is None else smaller(count, min(max(known.item(), 1), MOST))
    overlap = ctx.full(0, DType.F32) if ctx.optional(3) is None else ctx.scalar(3)
    ctx.require((overlap >= 0) & (overlap <= 1), "iou_threshold is not from 0 to 1", Fault.VALUE)
    left = ctx.full(True, DType.BOOL, scores.shape) if ctx.optional(4) is None else scores > ctx.scalar(4)
    _, _, kept = loops.loop_while(
        lambda step, left, kept, most, *rest: (step.astype(DType.I64) < most) & left.reduce(Fn.OR, (0, 1, 2)),
        _suppress,
        [loops.counter(scores, 0), left, ctx.full(-1, DType.I64, (batch, classes, room))],
        [most, scores, overlap, _corners(ctx, boxes)],
    )
    mask = selecting.Mask(kept >= 0, ctx.defines_local_size())
    return t.stack([*mask.coordinates()[:2], mask.select(kept)], 1)


def _corners(ctx: ImportContext, boxes: Tensor) -> Tensor:
    """[4, batch, box]: the lower ends along the two axes, and then the upper ones."""
    boxes = boxes.transpose((2, 0, 1))
    first, second = boxes.slice(0, 0, 2), boxes.slice(0, 2, 4)
    if ctx.flag("center_point_box"):
        return t.concatenate([first - second / 2, first + second / 2], 0)
    return t.concatenate([t.minimum(first, second), t.maximum(first, second)], 0)


def _suppress(step: Tensor, left: Tensor, kept: Tensor, *fixed: Tensor) -> list[Tensor]:
    _, scores, overlap, corners = fixed
    peak = t.where(left, scores, -math.inf).reduce(Fn.MAXIMUM, (2,))
    best = arrays.find(left & ((scores == arrays.spread(peak, scores, (2,))) | t.is_nan(scores)), 2)
    kept = loops.write(kept, 2, step, t.where(left.reduce(Fn.OR, (2,)), best, -1))
    edges = [corners.at(0, at) for at in range(4)]
    own = [arrays.spread(arrays.take_along(edge, best, 1), scores, (2,)) for edge in edges]
    others = [arrays.spread(edge, scores, (1,)) for edge in edges]
    is_best = t.iota(best.b, best.dtype, scores.shape, 2) == arrays.spread(best, scores, (2,))
    return [step + 1, left & ~is_best & ~_overlaps(own, others, overlap), kept]


def _overlaps(x: Sequence[Tensor], y: Sequence[Tensor], threshold: Tensor) -> Tensor:
    height, width = (t.minimum(x[at + 2], y[at + 2]) - t.maximum(x[at], y[at]) for at in range(2))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (x, y))
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (first + second - shared) > threshold)


OPS: Final[Table] = {
    "NonZero": _non_zero,
    "Compress": _compress,
    "Unique": _unique,
    "NonMaxSuppression": _non_max_suppression,
}
