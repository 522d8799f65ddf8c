"""Handlers of loops, branches and calls, of tuples and tokens, which importing removes, and of custom calls.

Those custom calls stand for annotations, open shapes and ops that StableHLO lacks.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorweld.errors import ArgumentError, Location, ShapeError, UnsupportedError
from tensorweld.formats.stablehlo import composites, elementwise, reductions
from tensorweld.formats.stablehlo.context import Handler, Handlers, ImportContext, Item, flatten, regroup
from tensorweld.formats.stablehlo.syntax import Attributes, Region, Tensor, Type, leaves
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.guards import Guards
from tensorweld.ir.ops.checks import check_axes
from tensorweld.ir.sizes import estimate
from tensorweld.ir.types import Axes, DType, TensorType
from tensorweld.library import tensor
from tensorweld.library.special import SPECIAL

_ANNOTATIONS = (
    "LayoutConstraint",
    "Sharding",
    "annotate_device_placement",
    "xla.sdy.FuncResultSharding",
    "xla.sdy.PropagationBarrier",
)


def _while(ctx: ImportContext) -> Sequence[Item]:
    regions, carried = ctx.take_regions(2), flatten(ctx.items)
    captured = ctx.scope.captured(regions)
    kept = _handed_on(regions[1])
    blocks = [ctx.scope.block(region, ctx.items, captured, kept)[0] for region in regions]
    # Callbacks are the only effects, and one that raises leaves the program at once.
    loop = ctx.b.control(ops.While(len(carried)), carried + captured, blocks, stops_at_failure=False)
    results = regroup(ctx.items, loop)
    for at in kept:
        for result, source in zip(flatten([results[at]]), flatten([ctx.items[at]]), strict=True):
            ctx.scope.keep(result, source)
    return results


def _handed_on(body: Region) -> Axes:
    """The positions of what a loop's body returns unchanged. TensorFlow carries its sizes so."""
    returned = body.operations[-1].operands if body.operations else []
    return tuple(at for at, (x, y) in enumerate(zip(body.arguments, returned, strict=False)) if x.name == y)


def _branch(ctx: ImportContext, index: Value, regions: Sequence[Region]) -> Sequence[Item]:
    captured = ctx.scope.captured(regions)
    branches = [ctx.scope.block(region, [], captured) for region in regions]
    results = ctx.b.control(ops.Case(), [index, *captured], [block for block, _ in branches])
    return regroup(branches[0][1], results)


def _case(ctx: ImportContext) -> Sequence[Item]:
    # The branches for other platforms may hold ops that only those platforms have.
    if ctx.scope.module.takes_platform and ctx.operand.type == TensorType(DType.I32) and ctx.regions:
        index = ctx.scope.constant(ctx.operand)
        if index is not None:
            return ctx.scope.inline(ctx.regions[int(index) if 0 <= index < len(ctx.regions) else -1], [])
    return _branch(ctx, ctx.operand, ctx.regions)


def _if(ctx: ImportContext) -> Sequence[Item]:
    if ctx.operand.type != TensorType(DType.BOOL):
        raise ShapeError(f"the condition must be a boolean scalar, not {ctx.operand.type}")
    return _branch(ctx, ctx.b.convert(ctx.operand, DType.I32), ctx.take_regions(2)[::-1])


def _async_start(ctx: ImportContext) -> Sequence[Item]:
    """The spec allows the work to be done at once, so a future is just its value."""
    region = ctx.take_regions(1)[0]
    return ctx.scope.inline(region, ctx.items if region.arguments else [])


def _tuple_element(ctx: ImportContext) -> Sequence[Item]:
    index = ctx.integer("index")
    if len(ctx.items) != 1 or isinstance(whole := ctx.items[0], Value) or not 0 <= index < len(whole):
        raise ShapeError(f"the operand must be a tuple that has an element {index}")
    return [whole[index]]


def check(ctx: ImportContext) -> Sequence[Item]:
    """What the printer writes for a Check."""
    entries = ctx.fields("composite_attributes").get("failures")
    failures = []
    for entry in entries if isinstance(entries, list) else [entries]:
        match entry:
            case [str(fault), str(problem), str(place), str(fix)] if fault in ops.Fault.__members__:
                failures.append(
                    ops.Failure(ops.Fault[fault], problem, Location(place, 0) if place else None, fix)
                )
            case _:
                raise ShapeError("each failure of a check must be its kind, problem, place and fix")
    return ctx.b.node(ops.Check(tuple(failures)), flatten(ctx.items))


def _barrier(ctx: ImportContext) -> Sequence[Item]:
    """Our own rewrites are exact, and may cross it. XLA's may not, so they meet an op that does nothing."""
    if not ctx.scope.module.jaxlib:
        return ctx.items
    return regroup(ctx.items, [ctx.b.add(ops.Reverse(()), x) for x in flatten(ctx.items)])


def pass_through(ctx: ImportContext) -> Sequence[Item]:
    return ctx.items


OPS: Handlers = {
    "func.call": lambda ctx: ctx.scope.call(ctx.text("callee"), ctx.items),
    "stablehlo.after_all": lambda ctx: [()],
    "stablehlo.async_done": pass_through,
    "stablehlo.async_start": _async_start,
    "stablehlo.case": _case,
    "stablehlo.composite": lambda ctx: ctx.scope.call(ctx.text("decomposition"), ctx.items),
    "stablehlo.create_token": lambda ctx: [()],
    "stablehlo.get_tuple_element": _tuple_element,
    "stablehlo.if": _if,
    "stablehlo.optimization_barrier": _barrier,
    "stablehlo.tuple": lambda ctx: [tuple(ctx.items)],
    "stablehlo.while": _while,
    "mhlo.copy": pass_through,
}


def with_result_shapes(handler: Handler, ctx: ImportContext) -> Value | Sequence[Item]:
    """Runs a custom call's handler, less the operands that only give the shapes of open results."""
    indices = ctx.integers("indices_of_shape_operands", ())
    if not indices:
        return handler(ctx)
    operands, types = ctx.operands, [leaf for type in ctx.declared for leaf in leaves(type)]
    check_axes(indices, len(operands))
    if len(indices) != len(types):
        raise ShapeError(f"there are {len(indices)} shape operands for {len(types)} results")
    declared: list[Type] = [
        Tensor(ctx.result_dtype(result), ctx.known_shape(operands[index]))
        for result, index in enumerate(indices)
    ]
    data = [x for index, x in enumerate(operands) if index not in indices]
    return handler(replace(ctx.with_attributes(indices_of_shape_operands=[]), items=data, declared=declared))


def _shape_assertion(ctx: ImportContext) -> Sequence[Value]:
    """jax.export checks the arguments against its symbolic shapes with these."""
    operands = ctx.operands
    if not operands or operands[0].type != TensorType(DType.BOOL):
        raise ShapeError("a shape assertion needs a boolean scalar")
    holds = ctx.scope.formulas(operands[0])
    if holds is None:
        raise UnsupportedError("this shape assertion depends on the data, not just on the arguments' shapes")
    if holds[0]:
        if ctx.scope.has_symbols and (guards := Guards.current()):
            guards.narrow()
        return []
    shown = (" ".join(str(estimate(size)) for size in ctx.known(x)) for x in operands[1:])
    sizes = {f"{{{index}}}": text for index, text in enumerate(shown)}
    message = ctx.text("error_message", "the arguments' shapes do not fit the program")
    raise ArgumentError(re.sub(r"\{[0-9]+\}", lambda match: sizes.get(match[0], match[0]), message))


def _called(ctx: ImportContext) -> Region:
    functions = ctx.scope.module.functions
    match ctx.get("called_computations"):
        case [str(name)] if name in functions:
            return functions[name].body
    raise ShapeError("called_computations must name one function of the module")


def _dynamic_reduce_window(ctx: ImportContext) -> Value | Sequence[Item]:
    names = "window_dimensions", "window_strides", "base_dilations", "window_dilations", "padding"
    data, sizes = ctx.operands[: -len(names)], ctx.operands[-len(names) :]
    attributes: Attributes = {name: [*ctx.known(x)] for name, x in zip(names, sizes, strict=False)}
    ctx = ctx.with_attributes(**attributes)
    return reductions.OPS["stablehlo.reduce_window"](replace(ctx, items=data, regions=[_called(ctx)]))


def _dynamic_rng_bit_generator(ctx: ImportContext) -> Value | Sequence[Item]:
    state, shape = ctx.take(2)
    declared = [Tensor(state.dtype, state.shape), Tensor(ctx.result_dtype(1), ctx.known_shape(shape))]
    return composites.OPS["stablehlo.rng_bit_generator"](replace(ctx, items=[state], declared=declared))


def _dynamic_top_k(ctx: ImportContext) -> Sequence[Value]:
    x, k = ctx.take(2)
    return ctx.b.node(ops.TopK(ctx.known_size(k, (0, *x.shape)[-1])), [x])


def _top_k(ctx: ImportContext) -> Sequence[Value]:
    """XLA's own spelling, in which k is the size of the result."""
    return ctx.b.node(ops.TopK((0, *ctx.result_type().shape)[-1]), [ctx.operand])


def _approximate_top_k(ctx: ImportContext) -> Sequence[Value]:
    """The exact answer, as XLA gives on a CPU. The tensors come first, then their initial values."""
    tensors = ctx.operands[: len(ctx.items) // 2]
    axis = ctx.fields("mhlo.backend_config").integer("reduction_dim")
    ordered = ctx.b.node(ops.Sort(axis), tensors, [ctx.scalar_region(_called(ctx))])
    shape = ctx.result_type().shape
    check_axes((axis,), len(shape))
    return [ctx.b.slice_axis(x, axis, 0, shape[axis]) for x in ordered]


def _uninitialized(ctx: ImportContext) -> Value:
    type = ctx.result_type()
    return ctx.b.full(0, type.dtype, type.shape)


def _digamma(ctx: ImportContext) -> Value:
    """Unlike chlo's, jaxlib's takes the sign of a zero as the side of the pole."""
    x = tensor.Tensor(ctx.b, ctx.operand)
    return tensor.where(x == 0, -1 / x, x.wrap(SPECIAL["digamma"](ctx.b, x.value))).value


def _encoded_op(handler: Handler, ctx: ImportContext) -> Value | Sequence[Item]:
    """An mhlo op that was wrapped in a custom call so that it could be serialized."""
    wrapped = ctx.fields("mhlo.attributes").attributes if "mhlo.attributes" in ctx.attributes else {}
    return handler(replace(ctx, attributes=wrapped))


CUSTOM_CALLS: Handlers = {
    **dict.fromkeys(_ANNOTATIONS, pass_through),
    **{name: partial(_encoded_op, handler) for name, handler in elementwise.MHLO_OPS.items()},
    "AllocateBuffer": _uninitialized,
    "ApproxTopK": _approximate_top_k,
    "TopK": _top_k,
    "cpu_digamma_ffi": _digamma,
    "cpu_lgamma_ffi": elementwise.CHLO_OPS["chlo.lgamma"],
    "shape_assertion": _shape_assertion,
    "stablehlo.dynamic_approx_top_k": _approximate_top_k,
    "stablehlo.dynamic_reduce_window": _dynamic_reduce_window,
    "stablehlo.dynamic_rng_bit_generator": _dynamic_rng_bit_generator,
    "stablehlo.dynamic_top_k": _dynamic_top_k,
}
