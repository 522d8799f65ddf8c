"""Ops that read or change a shape, or make a tensor from one."""

import math
from typing import Final

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.onnx.context import ImportContext, Table, normal_axes, normal_axis
from tensorweld.ir import ops
from tensorweld.ir.types import DType, other_axes, pick
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_shapes, broadcast_to
from tensorweld.library.tensor import Tensor


def _constant(ctx: ImportContext) -> Tensor:
    if len(ctx.attributes) != 1:
        raise ShapeError("a constant needs exactly one value")
    ((name, value),) = ctx.attributes.items()
    if isinstance(value, ops.Constant):
        return Tensor(ctx.b, ctx.b.add(value))
    if "string" in name:
        raise UnsupportedError("the element type string is not supported")
    return ctx.constant(np.array(value, np.float32 if "float" in name else np.int64))


def _constant_of_shape(ctx: ImportContext) -> Tensor:
    if not ctx.input(0).rank:
        raise ShapeError("the shape cannot be a scalar")
    value = ctx.array("value") if ctx.has("value") else np.zeros((), np.float32)
    return ctx.constant(value).reshape(()).broadcast(ctx.known_integers(0) or (), ())


def _shape(ctx: ImportContext) -> Tensor:
    shape = ctx.input(0).shape
    return ctx.constant(np.array(shape[ctx.integer("start", 0) : ctx.integer("end", len(shape))], np.int64))


def _reshape(ctx: ImportContext) -> Tensor:
    x, asked = ctx.input(0), ctx.known_vector(1) or ()
    copies = not ctx.flag("allowzero")
    shape = [x.shape[at] if size == 0 and copies and at < x.rank else size for at, size in enumerate(asked)]
    # Copied axes cancel, so an empty batch does not hide the size that -1 stands for.
    copied = tuple(at for at, size in enumerate(asked[: x.rank]) if size == 0 and copies)
    total = math.prod(pick(x.shape, other_axes(x.rank, copied)))
    rest = math.prod(size for at, size in enumerate(shape) if at not in copied and size != -1)
    if shape.count(-1) == 1 and rest:
        shape[shape.index(-1)] = total // rest
    if min(shape, default=0) < 0 or math.prod(shape) != x.value.type.size:
        raise ShapeError(f"cannot reshape {x.value.type} to {list(asked)}")
    return x.reshape(tuple(shape))


def _flatten(ctx: ImportContext) -> Tensor:
    x = ctx.input(0)
    axis = x.rank if ctx.integer("axis", 1) == x.rank else ctx.axis(x.rank, 1)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(ctx: ImportContext) -> Tensor:
    """As in ONNX Runtime, an empty list of axes counts as left out, and an axis may be named twice."""
    x = ctx.input(0)
    axes = ctx.integers("axes", ()) or ctx.known_vector(1)
    if not axes:
        return x.reshape(tuple(size for size in x.shape if size != 1))
    axes = tuple({normal_axis(axis, x.rank) for axis in axes})
    if any(x.shape[axis] != 1 for axis in axes):
        raise ShapeError(f"cannot squeeze the axes {list(axes)} of {x.value.type}: their sizes must be 1")
    return x.reshape(pick(x.shape, other_axes(x.rank, axes)))


def _unsqueeze(ctx: ImportContext) -> Tensor:
    x, axes = ctx.input(0), ctx.known_integers(1) or ctx.integers("axes", ())
    shape = list(x.shape)
    for axis in sorted(normal_axes(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(tuple(shape))


def _expand(ctx: ImportContext) -> Tensor:
    x = ctx.input(0)
    return broadcast_to(x, broadcast_shapes(x.shape, ctx.known_integers(1) or ()))


def _range(ctx: ImportContext) -> Tensor:
    dtype = ctx.input(0).dtype
    start, limit, delta = (ctx.known_number(index) for index in range(3))
    if not delta or not math.isfinite((limit - start) / delta):
        raise ShapeError(f"there is no range from {start} to {limit} in steps of {delta}")
    count = math.ceil((limit - start) / delta) if dtype.is_float else -((start - limit) // delta)
    is_precise = dtype.is_float and dtype.bits < 32 and ctx.dtype("stash_type", DType.F32) is DType.F64
    wide = DType.F64 if is_precise else dtype.accumulator
    if dtype.is_float and count > 0 and (start % 1 or delta % 1 or max(abs(start), abs(limit)) > 1 << 24):
        # ONNX Runtime adds the step again and again, and so gathers its roundings.
        terms = np.full(count, delta, wide.numpy)
        terms[0] = start
        return ctx.constant(np.add.accumulate(terms)).astype(dtype)
    steps = t.iota(ctx.b, wide, (max(count, 0),))
    return (steps if (start, delta) == (0, 1) else steps * delta + start).astype(dtype)


def _non_zero(ctx: ImportContext) -> Tensor:
    """Old versions of PyTorch export `arange` as the positions in a constant."""
    array = ctx.if_known(0)
    if array is None:
        raise UnsupportedError("NonZero is supported only for constants: its shape depends on the data")
    return ctx.constant(np.argwhere(np.atleast_1d(array)).T.astype(np.int64))


def _diagonals(x: Tensor) -> Tensor:
    """How far each element is above the main diagonal."""
    if x.rank < 2:
        raise ShapeError(f"the input must be a matrix, but is {x.value.type}")
    return t.iota(x.b, DType.I64, x.shape[-2:], 1) - t.iota(x.b, DType.I64, x.shape[-2:], 0)


def _eye_like(ctx: ImportContext) -> Tensor:
    x = ctx.input(0)
    if x.rank != 2:
        raise ShapeError(f"the input must be one matrix, but is {x.value.type}")
    return (_diagonals(x) == ctx.integer("k", 0)).astype(ctx.dtype("dtype", x.dtype))


def _triangle(ctx: ImportContext) -> Tensor:
    x = ctx.input(0)
    k = 0 if ctx.optional(1) is None else ctx.scalar(1, most_axes=1).astype(DType.I64)
    kept = _diagonals(x) >= k if ctx.flag("upper", True) else _diagonals(x) <= k
    return t.where(broadcast_to(kept, x.shape), x, 0)


OPS: Final[Table] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Identity": lambda ctx: ctx.items,
    "Shape": _shape,
    "Size": lambda ctx: ctx.full(ctx.input(0).value.type.size, DType.I64),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Expand": _expand,
    "Range": _range,
    "NonZero": _non_zero,
    "EyeLike": _eye_like,
    "Trilu": _triangle,
}
