"""Handlers of ranges, reductions, dense layers, variables, and the ops whose sizes the data decides."""

import math
from collections.abc import Sequence
from functools import partial

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import ceiling
from tensorweld.ir.types import DType, other_axes, pick
from tensorweld.library import arrays, selecting
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor
from tensorweld.tensorflow.symbolic.context import Handlers, ImportContext

_REDUCTIONS = {
    "All": Fn.AND,
    "Any": Fn.OR,
    "Max": Fn.MAXIMUM,
    "Mean": Fn.ADD,
    "Min": Fn.MINIMUM,
    "Prod": Fn.MULTIPLY,
    "Sum": Fn.ADD,
}


def _range(ctx: ImportContext, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor | None:
    if not start.dtype.is_signed or start.rank or limit.rank or delta.rank:
        return None
    (step,), first, last = ctx.integers(delta), start.astype(DType.I64), limit.astype(DType.I64)
    (span,) = ctx.sizes(last - first if step > 0 else first - last)
    if not step or span < 0:
        raise ShapeError("a range must step towards its limit")
    return start + t.iota(ctx.b, start.dtype, (ceiling(span, abs(step)),)) * step


def _reduce(ctx: ImportContext, x: Tensor, given: Tensor) -> Tensor | None:
    axes, is_mean = tuple(sorted(ctx.axes(given, x.rank))), ctx.op.type == "Mean"
    if is_mean and not x.dtype.is_float:
        return None
    total = arrays.wide(x).reduce(_REDUCTIONS[ctx.op.type], axes)
    result = (total / math.prod(pick(x.shape, axes)) if is_mean else total).astype(x.dtype)
    return arrays.with_kept_axes(result, x.shape, axes) if ctx.attribute("keep_dims") else result


def _multiply_matrices(ctx: ImportContext, x: Tensor, y: Tensor) -> Tensor:
    if not x.rank == y.rank == 2:
        raise ShapeError("MatMul takes two matrices")
    inner = 1 - ctx.attribute("transpose_a"), int(ctx.attribute("transpose_b"))
    return arrays.dot(x, y, ops.Dot(inner[:1], inner[1:]))


def _channel_axis(ctx: ImportContext, x: Tensor) -> int:
    if x.rank < 2:
        raise ShapeError("a bias needs a tensor of at least two axes")
    return 1 if ctx.attribute("data_format") == b"NCHW" else x.rank - 1


def _add_bias(ctx: ImportContext, x: Tensor, bias: Tensor) -> Tensor:
    axis = _channel_axis(ctx, x)
    if bias.shape != (x.shape[axis],):
        raise ShapeError(f"the bias {bias.value.type} does not fit {x.value.type}")
    return x + bias.broadcast(x.shape, (axis,))


def _bias_gradient(ctx: ImportContext, x: Tensor) -> Tensor:
    return arrays.wide(x).sum(other_axes(x.rank, (_channel_axis(ctx, x),))).astype(x.dtype)


def _assign(fn: Fn | None, ctx: ImportContext, old: Tensor, x: Tensor) -> Sequence[Tensor]:
    if x.value.type != old.value.type:
        raise ShapeError(f"a variable of {old.value.type} is given {x.value.type}")
    ctx.tensors[ctx.op.inputs[0]] = t.apply(fn, old, x) if fn else x
    return []


def _where(ctx: ImportContext, x: Tensor) -> Tensor:
    if not x.rank:
        raise ShapeError("a scalar has no coordinates")
    return t.stack(selecting.nonzero(x), 1)


def _unique(ctx: ImportContext, x: Tensor) -> Sequence[Tensor]:
    if x.rank != 1:
        raise ShapeError(f"{ctx.op.type} takes a vector")
    found = selecting.unique(x, equal_nan=False, is_sorted=False)
    results = [found.values, found.inverse.astype(ctx.dtype(1)), found.counts.astype(ctx.dtype(1))]
    return results[: len(ctx.op.outputs)]


HANDLERS: Handlers = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "AssignAddVariableOp": partial(_assign, Fn.ADD),
    "AssignSubVariableOp": partial(_assign, Fn.SUBTRACT),
    "AssignVariableOp": partial(_assign, None),
    "BiasAdd": _add_bias,
    "BiasAddGrad": _bias_gradient,
    "MatMul": _multiply_matrices,
    "Range": _range,
    "ReadVariableOp": lambda ctx, variable: variable,
    "Unique": _unique,
    "UniqueWithCounts": _unique,
    "Where": _where,
}
