"""Handlers of the ops that work on each element, among them the special functions of the chlo dialect."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.stablehlo.context import Handler, Handlers, ImportContext, Item
from tensorweld.formats.stablehlo.movement import stretched
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.ops.checks import check_region, check_same_shape, scalars
from tensorweld.ir.sizes import same
from tensorweld.ir.types import Shape, TensorType
from tensorweld.library import bits
from tensorweld.library.arrays import flat, is_elementwise, map_elements
from tensorweld.library.loops import loop, read, write
from tensorweld.library.special import EXP2, LOG2, SPECIAL
from tensorweld.library.tensor import Tensor, is_nan, where

_COMPARE_TYPES = ("NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED")


def apply(fn: Fn, ctx: ImportContext) -> Value:
    return ctx.b.apply(fn, *ctx.take(fn.arity))


def _compare(ctx: ImportContext) -> Value:
    x, y = ctx.take(2)
    direction = Direction(ctx.choice("comparison_direction", [member.value for member in Direction]))
    total = ctx.choice("compare_type", _COMPARE_TYPES, "NOTYPE") == "TOTALORDER"
    return ctx.b.add(ops.Compare(direction, total and x.dtype.is_float), x, y)


def _spread(b: Builder, x: Value, shape: Shape) -> Value:
    """Broadcasts an operand that the spec allows to be a scalar."""
    return x if x.shape else b.broadcast(x, shape, ())


def _select(ctx: ImportContext) -> Value:
    condition, x, y = ctx.take(3)
    return ctx.b.add(ops.Select(), _spread(ctx.b, condition, x.shape), x, y)


def _clamp(ctx: ImportContext) -> Value:
    b = ctx.b
    low, x, high = ctx.take(3)
    return b.apply(Fn.MINIMUM, b.apply(Fn.MAXIMUM, x, _spread(b, low, x.shape)), _spread(b, high, x.shape))


def _map(ctx: ImportContext) -> Value:
    """Applies a function of scalars to each element."""
    operands, body = ctx.operands, ctx.scalar_region(ctx.take_regions(1)[0])
    types = [x.type for x in operands]
    check_same_shape(types)
    check_region("computation", body, scalars(types), [TensorType(ctx.result_dtype())])
    if is_elementwise(body):
        return map_elements(ctx.b, body, operands, operands[0].shape)[0]
    return _one_by_one(ctx.b, body, operands)


def _one_by_one(b: Builder, body: Graph, operands: Sequence[Value]) -> Value:
    """A loop over the elements, for a function that has loops or branches of its own."""
    shape, size, dtype = operands[0].shape, operands[0].type.size, body.results[0].dtype

    def step(index: Tensor, result: Tensor, *inputs: Tensor) -> list[Tensor]:
        (element,) = index.b.inline(body, [read(x, 0, index).value for x in inputs])
        return [write(result, 0, index, index.wrap(element))]

    inputs = [flat(Tensor(b, x)) for x in operands]
    return loop(range(size), step, [Tensor(b, b.full(0, dtype, (size,)))], inputs)[0].reshape(shape).value


def _reduce_precision(ctx: ImportContext) -> Value:
    widths = ctx.integer("exponent_bits"), ctx.integer("mantissa_bits")
    reduced = bits.reduce_precision(ctx.b, ctx.operand, *widths)
    if ctx.scope.module.jaxlib and not widths[1]:  # XLA keeps NaN, though such a format has none.
        return where(is_nan(x := Tensor(ctx.b, ctx.operand)), x, x.wrap(reduced)).value
    return reduced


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
            if same(shape[axis], 1) or not (same(size, 1) or size == shape[axis] or size == 1):
                shape[axis] = size
    return handler(replace(ctx, items=[stretched(ctx.b, x, tuple(shape), axes) for x, axes in placed]))


OPS: Handlers = {
    **{f"stablehlo.{fn.spelling}": partial(apply, fn) for fn in Fn if fn is not Fn.ERF},
    "stablehlo.clamp": _clamp,
    "stablehlo.compare": _compare,
    "stablehlo.convert": lambda ctx: ctx.b.convert(ctx.operand, ctx.result_dtype()),
    "stablehlo.exp2": lambda ctx: EXP2(ctx.b, ctx.operand),
    "stablehlo.log2": lambda ctx: LOG2(ctx.b, ctx.operand),
    "stablehlo.select": _select,
    "stablehlo.map": _map,
    "stablehlo.bitcast_convert": lambda ctx: bits.bitcast(ctx.b, ctx.operand, ctx.result_dtype()),
    "stablehlo.reduce_precision": _reduce_precision,
}


_MATH: Handlers = {name: partial(_special, name) for name in SPECIAL}
_BROADCAST: Handlers = {
    **{fn.spelling: partial(apply, fn) for fn in Fn if fn.arity == 2},
    **{name: _MATH[name] for name in ("next_after", "polygamma", "zeta")},
    "compare": _compare,
    "select": _select,
}
# XLA has some of these functions as ops of its own.
MHLO_OPS: Handlers = {
    **{
        f"mhlo.{name}": _MATH[name]
        for name in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "sinh", "tan")
    },
    "mhlo.topk": _top_k,
}
CHLO_OPS: Handlers = {
    **{f"chlo.{name}": handler for name, handler in _MATH.items()},
    **{f"chlo.broadcast_{name}": partial(_broadcasting, handler) for name, handler in _BROADCAST.items()},
    **MHLO_OPS,
    "chlo.top_k": _top_k,
}
