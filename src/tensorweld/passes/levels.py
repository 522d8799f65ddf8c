"""Recognises floats that stand for narrow integers: `(convert(levels) - zero) * scale`, or a view of that."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import unviewed
from tensorweld.ir.types import Array, DType, Shape
from tensorweld.library.tensor import Tensor
from tensorweld.passes.lower.integers import bounds, is_narrow

_DEEPEST: Final = 8  # Ops that are looked through.
_EXACT: Final = 1 << 20  # Integers up to this size are floats, and so are their differences.


@dataclass(frozen=True, slots=True)
class Dequantized:
    """The parts all have the float's shape. `levels` and `zero` are i32."""

    levels: Tensor
    zero: Tensor | None = None
    scale: Tensor | None = None

    def centred(self) -> Tensor:
        return self.levels if self.zero is None else self.levels - self.zero

    def value(self, dtype: DType) -> Tensor:
        whole = self.centred().astype(dtype)
        return whole if self.scale is None else whole * self.scale

    def with_levels(self, levels: Tensor) -> "Dequantized":
        """The parameters must not vary along an axis whose size changes."""

        def resized(x: Tensor) -> Tensor:
            x = shrunk(x)  # This leaves a constant whole, even if its elements are all equal.
            for axis, size in enumerate(levels.shape):
                if x.shape[axis] not in (1, size):
                    x = x.slice(axis, 0, 1)
            return x.broadcast(levels.shape, tuple(range(levels.rank)))

        zero, scale = (None if x is None else resized(x) for x in (self.zero, self.scale))
        return Dequantized(levels, zero, scale)


def dequantized(b: Builder, x: Value, depth: int = _DEEPEST) -> Dequantized | None:
    """Builds the parts of `x`. It may leave unused nodes behind."""
    if not depth or x.dtype not in (DType.F32, DType.F64) or not x.type.size:
        return None
    match x.op:
        case ops.Convert() if x.operands[0].dtype.is_integer:
            return _of_integers(b, x.operands[0])
        case ops.View() as op if inner := dequantized(b, x.operands[0], depth - 1):
            zero, scale = (_viewed(op, part) for part in (inner.zero, inner.scale))
            return Dequantized(Tensor(b, b.add(op, inner.levels.value)), zero, scale)
        case ops.Pad() as op if number(x.operands[1]) == 0:
            inner = dequantized(b, x.operands[0], depth - 1)
            return inner and _padded(op, inner)
        case ops.Apply(Fn.SUBTRACT):
            inner = dequantized(b, x.operands[0], depth - 1)
            if inner and inner.zero is None and inner.scale is None:
                zero = _whole(b, x.operands[1])
                return None if zero is None else replace(inner, zero=zero)
        case ops.Apply(Fn.MULTIPLY):
            part, factor = sorted(x.operands, key=lambda operand: -len(varying(operand)))
            if inner := dequantized(b, part, depth - 1):
                scale = Tensor(b, factor)
                return replace(inner, scale=scale if inner.scale is None else inner.scale * scale)
    return None


def _of_integers(b: Builder, x: Value) -> Dequantized | None:
    low, high = bounds(x)
    if max(-low, high) > _EXACT:
        return None
    parts = x.operands if x.op == ops.Apply(Fn.SUBTRACT) and x.dtype is DType.I32 else (x,)
    levels, *zero = (Tensor(b, part).astype(DType.I32) for part in parts)
    return Dequantized(levels, *zero) if is_narrow(levels.value) else None


def _whole(b: Builder, x: Value) -> Tensor | None:
    """A float that is sure to be a small integer, as i32."""
    source = unviewed(x)
    if isinstance(source.op, ops.Constant):
        array = source.op.array
        if not np.all((np.abs(array) <= _EXACT) & (array == np.round(array))):
            return None
        whole = Tensor(b, b.constant(array.astype(np.int32)))
    elif isinstance(source.op, ops.Convert) and (parts := dequantized(b, source)):
        whole = parts.centred()
    else:
        return None
    views = []
    while x is not source:
        views.append(x)
        (x,) = x.operands
    for view in reversed(views):
        assert view.op is not None
        whole = whole.wrap(b.add(view.op, whole.value))
    return whole


def _viewed(op: ops.View, x: Tensor | None) -> Tensor | None:
    return None if x is None else x.wrap(x.b.add(op, x.value))


def _padded(op: ops.Pad, inner: Dequantized) -> Dequantized | None:
    b, levels = inner.levels.b, inner.levels
    changed = {axis for axis in range(levels.rank) if op.low[axis] or op.high[axis] or op.interior[axis]}
    if inner.zero is not None and varying(inner.zero.value):
        return None
    if inner.scale is not None and varying(inner.scale.value) & changed:
        return None
    fill = b.full(0, DType.I32) if inner.zero is None else shrunk(inner.zero).reshape(()).value
    return inner.with_levels(levels.wrap(b.add(op, levels.value, fill)))


def varying(x: Value, depth: int = _DEEPEST) -> set[int]:
    """The axes along which the elements may differ."""
    axes = set(range(x.rank))
    match x.op if depth else None:
        case ops.Broadcast(axes=places):
            axes = {places[axis] for axis in varying(x.operands[0], depth - 1)}
        case ops.Transpose(axes=order):
            axes = set(map(order.index, varying(x.operands[0], depth - 1)))
        case ops.Reshape():
            axes = _reshaped(varying(x.operands[0], depth - 1), x.operands[0].shape, x.shape)
        case ops.Slice() | ops.Reverse() | ops.Convert() | ops.Apply(Fn.MULTIPLY | Fn.DIVIDE):
            axes = set().union(*(varying(operand, depth - 1) for operand in x.operands))
    return {axis for axis in axes if x.shape[axis] > 1}


def _reshaped(axes: set[int], old: Shape, new: Shape) -> set[int]:
    """An index along a new axis has no bearing on an old one if a boundary of both shapes lies between."""
    olds, news = ([math.prod(shape[:k]) for k in range(len(shape) + 1)] for shape in (old, new))
    groups = itertools.pairwise(sorted({*olds} & {*news}))
    mixed = [(low, high) for low, high in groups if any(low <= olds[axis] < high for axis in axes)]
    return {axis for axis in range(len(new)) if any(low <= news[axis] < high for low, high in mixed)}


def shrunk(x: Tensor) -> Tensor:
    """With size 1 along each axis that it does not vary along."""
    for axis in set(range(x.rank)) - varying(x.value):
        x = x.slice(axis, 0, 1)
    return x


def number(x: Value) -> Array | None:
    """The scalar that all the elements are known to equal."""
    if isinstance(x.op, ops.View):
        return number(x.operands[0])
    if isinstance(x.op, ops.Convert) and x.operands[0].dtype.is_integer:
        inner = number(x.operands[0])
        return None if inner is None else inner.astype(x.dtype.numpy)
    if isinstance(x.op, ops.Constant) and x.type.size and not x.op.is_deferred:
        flat = x.op.array.reshape(-1)
        return flat[:1].reshape(()) if np.all(flat == flat[0]) else None
    return None
