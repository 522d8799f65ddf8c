"""Handlers of loops, branches, calls and custom calls."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorweld.errors import ArgumentError, Location, ShapeError, UnsupportedError
from tensorweld.formats.stablehlo import chlo, elementwise, reductions
from tensorweld.formats.stablehlo.context import Handler, Handlers, Item, Site, flatten, regroup
from tensorweld.formats.stablehlo.syntax import Attributes, Region, Tensor, Type, leaves
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops.checks import check_axes
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import tensor
from tensorweld.library.special import SPECIAL

# Handlers of loops, branches and calls, and of the tuples and tokens that importing removes.


def _while(site: Site) -> Sequence[Item]:
    regions, carried = site.take_regions(2), flatten(site.items)
    captured = site.scope.captured(regions)
    graphs = [site.scope.graph(region, site.items, captured)[0] for region in regions]
    return regroup(site.items, site.b.node(ops.While(len(carried)), carried + captured, graphs))


def _branch(site: Site, index: Value, regions: Sequence[Region]) -> Sequence[Item]:
    captured = site.scope.captured(regions)
    branches = [site.scope.graph(region, [], captured) for region in regions]
    results = site.b.node(ops.Case(), [index, *captured], [graph for graph, _ in branches])
    return regroup(branches[0][1], results)


def _case(site: Site) -> Sequence[Item]:
    # The branches for other platforms may hold ops that only those platforms have.
    if site.scope.module.takes_platform and site.operand.type == TensorType(DType.I32) and site.regions:
        index = site.scope.constant(site.operand)
        if index is not None:
            return site.scope.inline(site.regions[int(index) if 0 <= index < len(site.regions) else -1], [])
    return _branch(site, site.operand, site.regions)


def _if(site: Site) -> Sequence[Item]:
    if site.operand.type != TensorType(DType.BOOL):
        raise ShapeError(f"the condition must be a boolean scalar, not {site.operand.type}")
    return _branch(site, site.b.convert(site.operand, DType.I32), site.take_regions(2)[::-1])


def _async_start(site: Site) -> Sequence[Item]:
    """The spec allows the work to be done at once, so a future is just its value."""
    region = site.take_regions(1)[0]
    return site.scope.inline(region, site.items if region.arguments else [])


def _tuple_element(site: Site) -> Sequence[Item]:
    index = site.integer("index")
    if len(site.items) != 1 or isinstance(whole := site.items[0], Value) or not 0 <= index < len(whole):
        raise ShapeError(f"the operand must be a tuple that has an element {index}")
    return [whole[index]]


def check(site: Site) -> Sequence[Item]:
    """What the printer writes for a Check."""
    entries = site.fields("composite_attributes").get("failures")
    failures = []
    for entry in entries if isinstance(entries, list) else [entries]:
        match entry:
            case [str(fault), str(problem), str(place), str(fix)] if fault in ops.Fault.__members__:
                failures.append(
                    ops.Failure(ops.Fault[fault], problem, Location(place, 0) if place else None, fix)
                )
            case _:
                raise ShapeError("each failure of a check must be its kind, problem, place and fix")
    return site.b.node(ops.Check(tuple(failures)), flatten(site.items))


def _barrier(site: Site) -> Sequence[Item]:
    """Our own rewrites are exact, and may cross it. XLA's may not, so they meet an op that does nothing."""
    if not site.scope.module.jaxlib:
        return site.items
    return regroup(site.items, [site.b.add(ops.Reverse(()), x) for x in flatten(site.items)])


def pass_through(site: Site) -> Sequence[Item]:
    return site.items


OPS: Handlers = {
    "func.call": lambda site: site.scope.call(site.text("callee"), site.items),
    "stablehlo.after_all": lambda site: [()],
    "stablehlo.async_done": pass_through,
    "stablehlo.async_start": _async_start,
    "stablehlo.case": _case,
    "stablehlo.composite": lambda site: site.scope.call(site.text("decomposition"), site.items),
    "stablehlo.create_token": lambda site: [()],
    "stablehlo.get_tuple_element": _tuple_element,
    "stablehlo.if": _if,
    "stablehlo.optimization_barrier": _barrier,
    "stablehlo.tuple": lambda site: [tuple(site.items)],
    "stablehlo.while": _while,
    "mhlo.copy": pass_through,
}


# Handlers of the custom calls that stand for annotations, open shapes and ops that StableHLO lacks.

_ANNOTATIONS = (
    "LayoutConstraint",
    "Sharding",
    "annotate_device_placement",
    "xla.sdy.FuncResultSharding",
    "xla.sdy.PropagationBarrier",
)


def with_result_shapes(handler: Handler, site: Site) -> Value | Sequence[Item]:
    """Runs a custom call's handler, less the operands that only give the shapes of open results."""
    indices = site.integers("indices_of_shape_operands", ())
    if not indices:
        return handler(site)
    operands, types = site.operands, [leaf for type in site.declared for leaf in leaves(type)]
    check_axes(indices, len(operands))
    if len(indices) != len(types):
        raise ShapeError(f"there are {len(indices)} shape operands for {len(types)} results")
    declared: list[Type] = [
        Tensor(site.result_dtype(result), site.known_shape(operands[index]))
        for result, index in enumerate(indices)
    ]
    data = [x for index, x in enumerate(operands) if index not in indices]
    return handler(replace(site.with_attributes(indices_of_shape_operands=[]), items=data, declared=declared))


def _shape_assertion(site: Site) -> Sequence[Value]:
    """jax.export checks the arguments against its symbolic shapes with these."""
    operands = site.operands
    if not operands or operands[0].type != TensorType(DType.BOOL):
        raise ShapeError("a shape assertion needs a boolean scalar")
    holds = site.scope.constant(operands[0])
    if holds is None:
        raise UnsupportedError("this shape assertion depends on the data, not just on the arguments' shapes")
    if holds:
        return []
    sizes = {f"{{{index}}}": " ".join(map(str, site.known(x))) for index, x in enumerate(operands[1:])}
    message = site.text("error_message", "the arguments' shapes do not fit the program")
    raise ArgumentError(re.sub(r"\{[0-9]+\}", lambda match: sizes.get(match[0], match[0]), message))


def _called(site: Site) -> Region:
    functions = site.scope.module.functions
    match site.get("called_computations"):
        case [str(name)] if name in functions:
            return functions[name].body
    raise ShapeError("called_computations must name one function of the module")


def _dynamic_reduce_window(site: Site) -> Value | Sequence[Item]:
    names = "window_dimensions", "window_strides", "base_dilations", "window_dilations", "padding"
    data, sizes = site.operands[: -len(names)], site.operands[-len(names) :]
    attributes: Attributes = {name: [*site.known(x)] for name, x in zip(names, sizes, strict=False)}
    site = site.with_attributes(**attributes)
    return reductions.OPS["stablehlo.reduce_window"](replace(site, items=data, regions=[_called(site)]))


def _dynamic_rng_bit_generator(site: Site) -> Value | Sequence[Item]:
    state, shape = site.take(2)
    declared = [Tensor(state.dtype, state.shape), Tensor(site.result_dtype(1), site.known_shape(shape))]
    return elementwise.OPS["stablehlo.rng_bit_generator"](replace(site, items=[state], declared=declared))


def _dynamic_top_k(site: Site) -> Sequence[Value]:
    x, k = site.take(2)
    return site.b.node(ops.TopK(site.known_size(k)), [x])


def _top_k(site: Site) -> Sequence[Value]:
    """XLA's own spelling, in which k is the size of the result."""
    return site.b.node(ops.TopK((0, *site.result_type().shape)[-1]), [site.operand])


def _approximate_top_k(site: Site) -> Sequence[Value]:
    """The exact answer, as XLA gives on a CPU. The tensors come first, then their initial values."""
    tensors = site.operands[: len(site.items) // 2]
    axis = site.fields("mhlo.backend_config").integer("reduction_dim")
    ordered = site.b.node(ops.Sort(axis), tensors, [site.scalar_region(_called(site))])
    shape = site.result_type().shape
    check_axes((axis,), len(shape))
    return [site.b.slice_axis(x, axis, 0, shape[axis]) for x in ordered]


def _uninitialized(site: Site) -> Value:
    type = site.result_type()
    return site.b.full(0, type.dtype, type.shape)


def _digamma(site: Site) -> Value:
    """Unlike chlo's, jaxlib's takes the sign of a zero as the side of the pole."""
    x = tensor.Tensor(site.b, site.operand)
    return tensor.where(x == 0, -1 / x, x.wrap(SPECIAL["digamma"](site.b, x.value))).value


def _encoded_op(handler: Handler, site: Site) -> Value | Sequence[Item]:
    """An mhlo op that was wrapped in a custom call so that it could be serialized."""
    wrapped = site.fields("mhlo.attributes").attributes if "mhlo.attributes" in site.attributes else {}
    return handler(replace(site, attributes=wrapped))


CUSTOM_CALLS: Handlers = {
    **dict.fromkeys(_ANNOTATIONS, pass_through),
    **{name: partial(_encoded_op, handler) for name, handler in chlo.MHLO_OPS.items()},
    "AllocateBuffer": _uninitialized,
    "ApproxTopK": _approximate_top_k,
    "TopK": _top_k,
    "cpu_digamma_ffi": _digamma,
    "cpu_lgamma_ffi": chlo.OPS["chlo.lgamma"],
    "shape_assertion": _shape_assertion,
    "stablehlo.dynamic_approx_top_k": _approximate_top_k,
    "stablehlo.dynamic_reduce_window": _dynamic_reduce_window,
    "stablehlo.dynamic_rng_bit_generator": _dynamic_rng_bit_generator,
    "stablehlo.dynamic_top_k": _dynamic_top_k,
}
