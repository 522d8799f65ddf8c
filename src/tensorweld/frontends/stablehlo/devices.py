"""Handlers of the ops about several devices, as they behave when there is only one."""

from collections.abc import Sequence

from tensorweld.frontends.stablehlo.control import pass_through
from tensorweld.frontends.stablehlo.module import Module
from tensorweld.frontends.stablehlo.site import Handlers, Item, Site
from tensorweld.frontends.stablehlo.syntax import Dense, Operation
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType


def needs_several(operation: Operation, module: Module) -> bool:
    """Whether one of the ops in PER_DEVICE would involve a device other than the first."""
    if any(module.attributes.get(f"mhlo.num_{unit}", 1) != 1 for unit in ("replicas", "partitions")):
        return True
    groups = operation.attributes.get("replica_groups", operation.attributes.get("source_target_pairs"))
    if groups is None:
        return False
    return not isinstance(groups, Dense) or groups.array is None or bool(groups.array.any())


def _device_id(site: Site) -> Value:
    return site.b.full(0, DType.U32)


def _reduce_alone(site: Site) -> Sequence[Value]:
    """The result has the type that the region works in, though the region never runs."""
    return [site.b.convert(x, site.result_dtype(index)) for index, x in enumerate(_data(site))]


def _permute(site: Site) -> Value:
    x = site.operand
    return x if site.integers("source_target_pairs") else site.b.full(0, x.dtype, x.shape)


def _data(site: Site) -> Sequence[Value]:
    """The operands, less the one that names the root device."""
    return site.operands[:-1] if site.flag("has_dynamic_root", False) else site.operands


def _inline(site: Site) -> Sequence[Item]:
    return site.scope.inline(site.take_regions(1)[0], site.items)


PER_DEVICE: Handlers = {
    "stablehlo.all_gather": pass_through,
    "stablehlo.all_reduce": _reduce_alone,
    "stablehlo.all_to_all": pass_through,
    "stablehlo.collective_broadcast": _data,
    "stablehlo.collective_permute": _permute,
    "stablehlo.collective_reduce": _reduce_alone,
    "stablehlo.partition_id": _device_id,
    "stablehlo.reduce_scatter": _reduce_alone,
    "stablehlo.replica_id": _device_id,
    "sdy.manual_computation": _inline,
}
# These only say where the parts of a whole tensor should live, so any mesh can be ignored.
OPS: Handlers = {
    **PER_DEVICE,
    "sdy.named_computation": _inline,
    "sdy.propagation_barrier": pass_through,
    "sdy.reshard": pass_through,
    "sdy.sharding_constraint": pass_through,
    "sdy.sharding_group": lambda site: [],
}
