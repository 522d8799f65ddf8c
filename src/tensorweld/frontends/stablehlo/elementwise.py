"""Handlers of the ops that work on each element alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorweld.errors import ShapeError
from tensorweld.frontends.stablehlo.site import Handler, Handlers, Site
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import Shape

_COMPARE_TYPES = ("NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED")


def _apply(fn: Fn, site: Site) -> Value:
    return site.b.apply(fn, *site.take(fn.arity))


def _compare(site: Site) -> Value:
    x, y = site.take(2)
    direction = Direction(site.choice("comparison_direction", [member.value for member in Direction]))
    total = site.choice("compare_type", _COMPARE_TYPES, "NOTYPE") == "TOTALORDER"
    return site.b.add(ops.Compare(direction, total and x.dtype.is_float), x, y)


def _spread(b: Builder, x: Value, shape: Shape) -> Value:
    """Broadcasts an operand that the spec allows to be a scalar."""
    return x if x.shape else b.broadcast(x, shape, ())


def _select(site: Site) -> Value:
    condition, x, y = site.take(3)
    return site.b.add(ops.Select(), _spread(site.b, condition, x.shape), x, y)


def _clamp(site: Site) -> Value:
    b = site.b
    low, x, high = site.take(3)
    return b.apply(Fn.MINIMUM, b.apply(Fn.MAXIMUM, x, _spread(b, low, x.shape)), _spread(b, high, x.shape))


def _convert(site: Site) -> Value:
    return site.b.convert(site.operand, site.result_dtype())


def _bitcast(site: Site) -> Value:
    return site.b.add(ops.Bitcast(site.result_dtype()), site.operand)


def _square(site: Site) -> Value:
    return site.b.apply(Fn.MULTIPLY, site.operand, site.operand)


def _broadcasting(handler: Handler, site: Site) -> Value | Sequence[Value]:
    """A chlo.broadcast_* op: NumPy's rule, unless an attribute places the operand of lower rank."""
    operands = site.operands
    rank = max((x.rank for x in operands), default=0)
    placed = []
    shape = [1] * rank
    for x in operands:
        trailing = tuple(range(rank - x.rank, rank))
        axes = site.integers("broadcast_dimensions", trailing) if 0 < x.rank < rank else trailing
        if len(axes) != x.rank or not all(0 <= axis < rank for axis in axes):
            raise ShapeError(f"cannot broadcast {x.type} along {list(axes)}")
        placed.append((x, axes))
        for axis, size in zip(axes, x.shape, strict=True):
            shape[axis] = shape[axis] if size == 1 else size
    return handler(replace(site, items=[site.b.broadcast(x, tuple(shape), axes) for x, axes in placed]))


OPS: Handlers = {
    **{f"stablehlo.{fn.spelling}": partial(_apply, fn) for fn in Fn if fn is not Fn.ERF},
    "stablehlo.bitcast_convert": _bitcast,
    "stablehlo.clamp": _clamp,
    "stablehlo.compare": _compare,
    "stablehlo.convert": _convert,
    "stablehlo.select": _select,
    "chlo.erf": partial(_apply, Fn.ERF),
    "chlo.tan": partial(_apply, Fn.TAN),
    "chlo.square": _square,
    "mhlo.erf": partial(_apply, Fn.ERF),
    **{
        f"chlo.broadcast_{fn.spelling}": partial(_broadcasting, partial(_apply, fn))
        for fn in Fn
        if fn.arity == 2
    },
    "chlo.broadcast_compare": partial(_broadcasting, _compare),
    "chlo.broadcast_select": partial(_broadcasting, _select),
}
