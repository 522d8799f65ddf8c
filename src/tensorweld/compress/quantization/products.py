"""Builds a quantized layer.

    %y = dot %x, %w      ->      %q = convert (%x / step + zero) : u8
                                 %y = convert (dot (%q - zero), %levels : i32) * (step * scales)

Each step but the product is elementwise, so the planner puts it in the epilogue of the layer before.

Integers have no NaN. A static input keeps its top level for what is not finite, and a dynamic one has a
scale that is NaN. Either way, the outputs that read it are NaN.
"""

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from tensorweld.compress.layers import Layer
from tensorweld.compress.quantization.activations import grid
from tensorweld.compress.quantization.recipes import Recipe
from tensorweld.compress.quantization.weights import TINY
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, constant, pad
from tensorweld.library.layers import pool
from tensorweld.library.tensor import Tensor


class Products:
    """Remembers the inputs that it has rounded, so that the layers which read one share the work."""

    def __init__(self) -> None:
        self._rounded: dict[Hashable, tuple[Tensor, ...]] = {}

    def build(self, layer: Layer, recipe: Recipe, x: Tensor) -> Tensor:
        levels = x.wrap(x.b.add(recipe.levels))
        if not recipe.scaling:
            y = _with_float_input(layer, recipe, _rows(layer, x), levels)
        elif recipe.scaling.span:
            y = self._static(layer, recipe, x, levels.astype(DType.I32))
        else:
            y = self._dynamic(layer, recipe, x, levels.astype(DType.I32))
        return layer.restored(y if recipe.bias is None else y + _along_last(recipe.bias, y))

    def _static(self, layer: Layer, recipe: Recipe, x: Tensor, levels: Tensor) -> Tensor:
        assert recipe.scaling and recipe.scaling.span
        smoothing, (step, zero) = recipe.scaling.smoothing, grid(*recipe.scaling.span, recipe.top - 1)
        if (key := (x.value, layer.channel_axes, recipe.scaling)) not in self._rounded:
            rows = _rows(layer, x)
            factor = float(1 / step) if smoothing is None else _along_last(1 / (step * smoothing), rows)
            raised = rows * factor + (float(zero) + 0.5)
            clipped = t.where(raised < recipe.top - 1, raised, recipe.top - 1)
            narrow = t.where(t.is_finite(rows), clipped, recipe.top).astype(_level_type(recipe.top))
            integers = narrow.astype(DType.I32)
            is_lost = narrow.reduce(Fn.MAXIMUM, (rows.rank - 1,)) == recipe.top
            self._rounded[key] = integers - int(zero) if zero else integers, is_lost
        integers, is_lost = self._rounded[key]
        y = layer.apply(integers, levels).astype(DType.F32)
        return y * _along_last(recipe.scales * step, y) + _along_first(_nan_where(layer, is_lost), y)

    def _dynamic(self, layer: Layer, recipe: Recipe, x: Tensor, levels: Tensor) -> Tensor:
        assert recipe.scaling
        smoothing, op = recipe.scaling.smoothing, layer.convolution
        shared = (None, recipe.top) if smoothing is None else recipe.scaling
        if (key := (x.value, layer.channel_axes, op, shared)) not in self._rounded:
            rows = _rows(layer, x)
            rows = rows if smoothing is None else rows * _along_last(1 / smoothing, rows)
            is_lost = ~t.is_finite(rows).reduce(Fn.AND, (rows.rank - 1,))
            if op:  # The level of zero differs from image to image, so the padding is rounded too.
                rows = t.where(t.is_finite(rows), rows, 0)  # Or the whole image's scale would be NaN.
                rows = pad(rows, (0, *op.sliding.low, 0), (0, *op.sliding.high, 0), _zero(rows))
            self._rounded[key] = *_by_own_range(rows, 1 if op else rows.rank - 1, recipe.top), is_lost
        integers, zero, step, is_lost = self._rounded[key]
        if op:
            sums = x.wrap(x.b.add(_unpadded(op), integers.value, levels.value))
        else:
            sums = layer.apply(integers, levels)
        totals = recipe.levels.array.reshape(-1, layer.outputs).sum(0, dtype=np.int32)
        y = (sums - _along_first(zero, sums) * _along_last(totals, sums)).astype(DType.F32)
        y = y * _along_first(step, y) * _along_last(recipe.scales, y)
        return y + _along_first(_nan_where(layer, is_lost), y) if op else y


def _nan_where(layer: Layer, is_lost: Tensor) -> Tensor:
    """NaN for each row of outputs that reads such a row of the input, and zero for the others."""
    if op := layer.convolution:
        channel = is_lost.astype(DType.U8).reshape((is_lost.shape[0], 1, *is_lost.shape[1:]))
        is_lost = pool(Fn.MAXIMUM, channel, layer.weights.type.shape[:-2], op.sliding).at(1, 0) != 0
    return t.where(is_lost, is_lost.astype(DType.F32).like(math.nan), 0)


def _rows(layer: Layer, x: Tensor) -> Tensor:
    return layer.rows(x).astype(DType.F32)


def _zero(like: Tensor) -> Tensor:
    return like.wrap(like.b.full(0, like.dtype))


def _along_last(array: Array, like: Tensor) -> Tensor:
    return broadcast_to(constant(like.b, array.astype(like.dtype.numpy)), like.shape)


def _along_first(x: Tensor, like: Tensor) -> Tensor:
    return x.broadcast(like.shape, tuple(range(x.rank)))


def _unpadded(op: ops.Convolution) -> ops.Convolution:
    zeros = (0,) * len(op.sliding.low)
    return replace(op, sliding=replace(op.sliding, low=zeros, high=zeros))


def _level_type(top: int) -> DType:
    return DType.U8 if top < 256 else DType.U16


def _levels(raised: Tensor, top: int) -> Tensor:
    """Converting truncates and saturates, so it rounds what has been raised by a half."""
    dtype = _level_type(top)
    bounded = raised if top == dtype.limits[1] else t.minimum(raised, top)
    return bounded.astype(dtype).astype(DType.I32)


def _by_own_range(x: Tensor, kept: int, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The levels, and the level of zero and the step for each index along the first `kept` axes."""
    low, high = (
        x.wrap(x.b.reduce(fn, x.value, _zero(x).value, tuple(range(kept, x.rank))))
        for fn in (Fn.MINIMUM, Fn.MAXIMUM)
    )
    step = t.maximum(high * (1 / top) - low * (1 / top), float(TINY))
    factor = 1 / step
    zero = t.round_even(-low * factor)
    levels = _levels(x * _along_first(factor, x) + _along_first(zero + 0.5, x), top)
    return levels, zero.astype(DType.I32), step


def _with_float_input(layer: Layer, recipe: Recipe, rows: Tensor, levels: Tensor) -> Tensor:
    weights = levels.astype(DType.F32)
    if not recipe.block:
        y = layer.apply(rows, weights)
        return y * _along_last(recipe.scales, y)
    *window, blocks, outputs = recipe.scales.shape
    axes = (*range(len(window) + 1), len(window) + 2)
    scales = constant(rows.b, recipe.scales).astype(DType.F32)
    scales = scales.broadcast((*window, blocks, recipe.block, outputs), axes)
    scales = scales.reshape((*window, blocks * recipe.block, outputs)).slice(-2, 0, layer.channels)
    return layer.apply(rows, weights * scales)
