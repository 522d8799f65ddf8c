"""Ops that combine or order the elements along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Final

from tensorweld.errors import ShapeError
from tensorweld.formats.onnx.context import Handler, ImportContext, Table, normal_axes, normal_axis
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import larger
from tensorweld.ir.types import Axes, DType, Kind, pick
from tensorweld.library import arrays
from tensorweld.library import tensor as t
from tensorweld.library.arrays import spread, take_along
from tensorweld.library.floats import truncated
from tensorweld.library.tensor import Tensor


def _reduction(formula: Callable[[Tensor, Axes], Tensor], exact: Kind = Kind.UNSIGNED) -> Handler:
    """Narrow floats are computed in f32. Integers of any but the `exact` kinds are computed in f64, as in
    ONNX Runtime, so their sums saturate.
    """

    def handler(ctx: ImportContext) -> Tensor:
        x = ctx.input(0)
        axes = tuple(
            sorted({normal_axis(axis, x.rank) for axis in ctx.known_integers(1) or ctx.integers("axes", ())})
        )
        if not axes and not ctx.flag("noop_with_empty_axes"):
            axes = tuple(range(x.rank))
        wide = DType.F64 if x.dtype.is_integer and x.dtype.kind not in exact else x.dtype.accumulator
        result = formula(x.astype(wide), axes).astype(x.dtype)
        return arrays.with_kept_axes(result, x.shape, axes) if ctx.flag("keepdims", True) else result

    return handler


def _combined(fn: Fn, x: Tensor, axes: Axes) -> Tensor:
    if x.dtype is DType.BOOL:
        fn = Fn.OR if fn is Fn.MAXIMUM else Fn.AND
    return x.reduce(fn, axes) if axes else x


def _sum(x: Tensor, axes: Axes) -> Tensor:
    return _combined(Fn.ADD, x, axes)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if x.dtype.is_integer and x.dtype.bits < 64:
        x = x.astype(DType.I64)
    return _sum(x, axes) / larger(math.prod(pick(x.shape, axes)), 1)  # ONNX Runtime's mean of nothing is 0.


def _log_sum(x: Tensor, axes: Axes) -> Tensor:
    return truncated(t.log(_sum(x if x.dtype.is_float else x.astype(DType.F64), axes)), x.dtype)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    peak = _combined(Fn.MAXIMUM, x, axes)
    if x.dtype.is_integer:  # ONNX Runtime truncates each power, so only the greatest elements count.
        return _log_sum((x == spread(peak, x, axes)).astype(x.dtype), axes) + peak
    peak = t.where(t.is_finite(peak), peak, 0)
    return _log_sum(t.exp(x - spread(peak, x, axes)), axes) + peak


def extreme_position(fn: Fn, x: Tensor, axis: int, last: bool) -> Tensor:
    """ONNX Runtime takes the first element until a later one beats it. So a NaN wins only if it is first."""
    if not x.dtype.is_float or not x.shape[axis]:
        return arrays.arg_extreme(fn, x, axis, last)
    numbers = t.where(t.is_nan(x), -math.inf if fn is Fn.MAXIMUM else math.inf, x)
    hit = x == spread(numbers.reduce(fn, (axis,)), x, (axis,))
    return t.where(t.is_nan(x.at(axis, 0)), 0, arrays.find(hit, axis, last))


def _position(fn: Fn) -> Handler:
    def handler(ctx: ImportContext) -> Tensor:
        x = ctx.input(0)
        axis = ctx.axis(x.rank, 0)
        result = extreme_position(fn, x, axis, ctx.flag("select_last_index"))
        return arrays.with_kept_axes(result, x.shape, (axis,)) if ctx.flag("keepdims", True) else result

    return handler


def _running(fn: Fn) -> Handler:
    def handler(ctx: ImportContext) -> Tensor:
        x = ctx.input(0)
        (axis,) = normal_axes([ctx.known_number(1)], x.rank)
        y = x.reverse(axis) if ctx.flag("reverse") else x
        if ctx.flag("exclusive"):
            y = y.pad(axis, 1, -1, int(fn is Fn.MULTIPLY))
        y = arrays.cumulative(fn, y.astype(x.dtype.accumulator), axis).astype(x.dtype)
        return y.reverse(axis) if ctx.flag("reverse") else y

    return handler


def _top_k(ctx: ImportContext) -> Sequence[Tensor]:
    """Of equal elements the first wins, and NaN is the greatest."""
    x = ctx.input(0)
    axis, (k,) = ctx.axis(x.rank, -1), ctx.size_vector(1) or [ctx.integer("k")]
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"cannot take {k} of the {x.shape[axis]} elements along axis {axis}")
    rows = arrays.move_axis(x, axis, x.rank - 1)
    keys = arrays.canonical(rows)
    if not ctx.flag("largest", True):
        keys = -keys if x.dtype.is_float else ~keys
    positions = x.wrap(ctx.b.node(ops.TopK(k), [keys.value])[1])
    results = take_along(rows, positions, x.rank - 1), positions.astype(DType.I64)
    return [arrays.move_axis(y, x.rank - 1, axis) for y in results]


def _determinant(ctx: ImportContext) -> Tensor:
    from tensorweld.library.linalg import lu

    x = ctx.input(0)
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"a determinant needs square matrices, not {x.value.type}")
    factors, pivots = map(x.wrap, lu(x.b, x.astype(x.dtype.accumulator).value)[:2])
    size = x.shape[-1]
    diagonal = factors.reshape((*x.shape[:-2], size * size)).slice(-1, 0, size * size, size + 1)
    swapped = pivots != t.iota(x.b, pivots.dtype, pivots.shape, -1)
    return t.where(swapped, -diagonal, diagonal).reduce(Fn.MULTIPLY, (x.rank - 2,)).astype(x.dtype)


OPS: Final[Table] = {
    "ReduceSum": _reduction(_sum),
    "ReduceMean": _reduction(_mean),
    "ReduceProd": _reduction(lambda x, axes: _combined(Fn.MULTIPLY, x, axes)),
    "ReduceMax": _reduction(lambda x, axes: _combined(Fn.MAXIMUM, x, axes), Kind.INTEGER),
    "ReduceMin": _reduction(lambda x, axes: _combined(Fn.MINIMUM, x, axes), Kind.INTEGER),
    "ReduceL1": _reduction(lambda x, axes: _sum(x if x.dtype.kind is Kind.UNSIGNED else abs(x), axes)),
    "ReduceL2": _reduction(lambda x, axes: t.sqrt(_sum(x * x, axes)), Kind(0)),
    "ReduceSumSquare": _reduction(lambda x, axes: _sum(x * x, axes)),
    "ReduceLogSum": _reduction(_log_sum, Kind.INTEGER),
    "ReduceLogSumExp": _reduction(_log_sum_exp, Kind.INTEGER),
    "ArgMax": _position(Fn.MAXIMUM),
    "ArgMin": _position(Fn.MINIMUM),
    "CumSum": _running(Fn.ADD),
    "CumProd": _running(Fn.MULTIPLY),
    "TopK": _top_k,
    "Det": _determinant,
}
