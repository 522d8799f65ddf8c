"""Handlers of loops, branches and calls, and of the tuples and tokens that importing removes."""

from collections.abc import Sequence

from tensorweld.errors import Location, ShapeError
from tensorweld.frontends.stablehlo.site import Handlers, Item, Site, flatten, regroup
from tensorweld.frontends.stablehlo.syntax import Region
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, TensorType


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
