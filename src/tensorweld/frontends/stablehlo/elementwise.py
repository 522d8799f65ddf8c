"""Handlers of the ops that work on each element alone."""

from functools import partial

from tensorweld.frontends.stablehlo.site import Handlers, Site
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import Shape
from tensorweld.library.special import EXP2, LOG2

_COMPARE_TYPES = ("NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED")


def apply(fn: Fn, site: Site) -> Value:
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


OPS: Handlers = {
    **{f"stablehlo.{fn.spelling}": partial(apply, fn) for fn in Fn if fn is not Fn.ERF},
    "stablehlo.clamp": _clamp,
    "stablehlo.compare": _compare,
    "stablehlo.convert": _convert,
    "stablehlo.exp2": lambda site: EXP2(site.b, site.operand),
    "stablehlo.log2": lambda site: LOG2(site.b, site.operand),
    "stablehlo.select": _select,
}
