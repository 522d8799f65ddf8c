"""Handlers of the chlo dialect: special functions, and ops that broadcast their operands."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.stablehlo import elementwise
from tensorweld.formats.stablehlo.context import Handler, Handlers, ImportContext, Item
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.library.special import SPECIAL


def _special(name: str, ctx: ImportContext) -> Value:
    return SPECIAL[name](ctx.b, *ctx.take(SPECIAL[name].arity))


def _top_k(ctx: ImportContext) -> Sequence[Value]:
    if not ctx.flag("largest", True):
        raise UnsupportedError("top-k of the smallest elements is not supported", fix="use a sort")
    return ctx.b.node(ops.TopK(ctx.integer("k")), [ctx.operand])


def _broadcasting(handler: Handler, ctx: ImportContext) -> Value | Sequence[Item]:
    """NumPy's rule, unless an attribute places the operand of lower rank."""
    operands = ctx.operands
    rank = max((x.rank for x in operands), default=0)
    placed = []
    shape = [1] * rank
    for x in operands:
        trailing = tuple(range(rank - x.rank, rank))
        axes = ctx.integers("broadcast_dimensions", trailing) if 0 < x.rank < rank else trailing
        if len(axes) != x.rank or not all(0 <= axis < rank for axis in axes):
            raise ShapeError(f"cannot broadcast {x.type} along {list(axes)}")
        placed.append((x, axes))
        for axis, size in zip(axes, x.shape, strict=True):
            shape[axis] = shape[axis] if size == 1 else size
    return handler(replace(ctx, items=[ctx.b.broadcast(x, tuple(shape), axes) for x, axes in placed]))


_MATH: Handlers = {name: partial(_special, name) for name in SPECIAL}
_BROADCAST: Handlers = {
    **{fn.spelling: partial(elementwise.apply, fn) for fn in Fn if fn.arity == 2},
    **{name: _MATH[name] for name in ("next_after", "polygamma", "zeta")},
    "compare": elementwise.OPS["stablehlo.compare"],
    "select": elementwise.OPS["stablehlo.select"],
}
# XLA has some of these functions as ops of its own.
MHLO_OPS: Handlers = {
    **{
        f"mhlo.{name}": _MATH[name]
        for name in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "sinh", "tan")
    },
    "mhlo.topk": _top_k,
}
OPS: Handlers = {
    **{f"chlo.{name}": handler for name, handler in _MATH.items()},
    **{f"chlo.broadcast_{name}": partial(_broadcasting, handler) for name, handler in _BROADCAST.items()},
    **MHLO_OPS,
    "chlo.top_k": _top_k,
}
