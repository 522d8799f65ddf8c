"""Ops that read or change a shape, or make a tensor from one."""

import math
from typing import Final

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.onnx.context import ImportContext, Table, normal_axes, normal_axis
from tensorweld.ir import ops
from tensorweld.ir.sizes import ceiling, is_symbolic, same
from tensorweld.ir.types import DType, other_axes, pick
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_shapes, broadcast_to, floor_divide
from tensorweld.library.tensor import Tensor

_EXACT: Final = 1 << 24  # An f32 holds every integer up to this.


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
    return ctx.constant(value).reshape(()).broadcast(ctx.sizes(0) or (), ())


def _shape(ctx: ImportContext) -> Tensor:
    shape = ctx.input(0).shape
    shape = shape[ctx.integer("start", 0) : ctx.integer("end", len(shape))]
    if is_symbolic(shape):
        return t.stack([ctx.full(size, DType.I64) for size in shape], 0)
    return ctx.constant(np.array(shape, np.int64))


def _reshape(ctx: ImportContext) -> Tensor:
    x, asked = ctx.input(0), ctx.size_vector(1) or ()
    pairs = enumerate([] if ctx.flag("allowzero") else zip(asked, x.shape, strict=False))
    copied = tuple(at for at, (size, own) in pairs if same(size, own) or size == 0)
    shape = [x.shape[at] if at in copied else size for at, size in enumerate(asked)]
    if shape.count(-1) == 1:
        # Copied axes cancel, so an empty batch does not hide the size that -1 stands for.
        total = math.prod(pick(x.shape, other_axes(x.rank, copied)))
        others = [size for at, size in enumerate(shape) if at not in copied and size != -1]
        if all(others):
            shape[shape.index(-1)] = total // math.prod(others)
    if any(size < 0 for size in shape) or math.prod(shape) != x.value.type.size:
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
    return broadcast_to(x, broadcast_shapes(x.shape, ctx.sizes(1) or ()))


def _range(ctx: ImportContext) -> Tensor:
    if any(ctx.if_known(index) is None for index in range(3)) and (result := _open_range(ctx)) is not None:
        return result
    dtype = ctx.input(0).dtype
    start, limit, delta = (ctx.known_number(index) for index in range(3))
    if not delta or not math.isfinite((limit - start) / delta):
        raise ShapeError(f"there is no range from {start} to {limit} in steps of {delta}")
    count = math.ceil((limit - start) / delta) if dtype.is_float else -((start - limit) // delta)
    is_precise = dtype.is_float and dtype.bits < 32 and ctx.dtype("stash_type", DType.F32) is DType.F64
    wide = DType.F64 if is_precise else dtype.accumulator
    if dtype.is_float and count > 0 and (start % 1 or delta % 1 or max(abs(start), abs(limit)) > _EXACT):
        # ONNX Runtime adds the step again and again, and so gathers its roundings.
        terms = np.full(count, delta, wide.numpy)
        terms[0] = start
        return ctx.constant(np.add.accumulate(terms)).astype(dtype)
    steps = t.iota(ctx.b, wide, (max(count, 0),))
    return (steps if (start, delta) == (0, 1) else steps * delta + start).astype(dtype)


def _open_range(ctx: ImportContext) -> Tensor | None:
    """One whose length is a formula, or is read at run time. None if its ends must be known."""
    start, limit, delta = operands = [ctx.scalar(index) for index in range(3)]
    ends, dtype = t.stack(operands, 0), start.dtype
    if (whole := ctx.context.formulas(ends)) is not None and not dtype.is_narrow_float:
        first, end, step = whole
        if step == 0 or not is_symbolic(whole) or (dtype.is_float and any(abs(x) > _EXACT for x in whole)):
            return None
        span = end - first if step > 0 else first - end
        length = ceiling(span, step if step > 0 else -step) if span >= 0 else 0
    elif ctx.context.reads_at_run_time(ends) and (not dtype.is_float or _has_whole_steps(ctx)):
        (length,) = ctx.context.sizes(_range_length(ctx, start, limit, delta), "the range's length", low=0)
    else:
        return None
    steps = t.iota(ctx.b, dtype, (length,))
    return steps if whole and same((whole[0], whole[2]), (0, 1)) else steps * delta + start


def _has_whole_steps(ctx: ImportContext) -> bool:
    """Others would gather roundings. Up to where floats count exactly, these do not."""
    known = [ctx.if_known(index) for index in (0, 2)]
    return not ctx.input(0).dtype.is_narrow_float and all(x is not None and not x.item() % 1 for x in known)


def _range_length(ctx: ImportContext, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    fits = delta != 0
    if start.dtype.is_float:
        fits &= (abs(limit) <= _EXACT) & (abs(start) <= _EXACT)
        count = t.ceil((limit.astype(DType.F64) - start.astype(DType.F64)) / delta.astype(DType.F64))
    else:
        count = -floor_divide(start.astype(DType.I64) - limit.astype(DType.I64), delta.astype(DType.I64))
    ctx.require(fits, "a range has a step of 0, or an end that is too far for its floats", ops.Fault.VALUE)
    return t.where(fits, t.maximum(count, 0), 0).astype(DType.I64)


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
    "EyeLike": _eye_like,
    "Trilu": _triangle,
}
