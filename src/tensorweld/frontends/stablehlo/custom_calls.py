"""Handlers of the custom calls that stand for annotations, open shapes and ops that StableHLO lacks."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorweld.errors import ArgumentError, ShapeError, UnsupportedError
from tensorweld.frontends.stablehlo import chlo, composed, reductions
from tensorweld.frontends.stablehlo.control import pass_through
from tensorweld.frontends.stablehlo.site import Handler, Handlers, Item, Site
from tensorweld.frontends.stablehlo.syntax import Attributes, Region, Tensor, Type, leaves
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops.checks import check_axes
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import tensor
from tensorweld.library.special import SPECIAL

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
    return composed.OPS["stablehlo.rng_bit_generator"](replace(site, items=[state], declared=declared))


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
