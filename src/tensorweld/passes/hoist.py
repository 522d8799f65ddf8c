"""Computes before a loop what is the same at every step of it.

    while (x; w) { yield x * exp(w) }      ->      e = exp(w); while (x; w, e) { yield x * e }

A hoisted value is stored, so one that is cheaper to recompute than to load stays in the loop, and
only what it is made from is hoisted. Nothing traps, so it does no harm if the loop never runs. A loop
is never hoisted, since it might not end.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Op, Value
from tensorweld.ir.sizes import Symbol
from tensorweld.passes.dead_code import used_nodes
from tensorweld.passes.rewrite import rewrite, splat_constant
from tensorweld.passes.sizes import symbols_needed

# A cheap op is stored only if it has at most this many elements, or this many times its inputs'.
_SMALL: Final = 256
_GROWTH: Final = 4

_CHEAP: Final = (ops.Elementwise, ops.View, ops.Pad, ops.Concatenate, ops.DynamicUpdateSlice)


class _Cost(Enum):
    """What an invariant value is worth."""

    FREE = auto()  # Reading it costs no more than reading a stored copy would.
    BULKY = auto()  # It takes some work, but is far larger than what it is made from.
    WORTH_STORING = auto()


def hoist_invariants(graph: Graph) -> Graph:
    return rewrite(graph, _hoist_from_loop)


def _hoist_from_loop(
    b: Builder, node: Node, operands: list[Value], regions: list[Graph]
) -> Sequence[Value] | None:
    if not isinstance(node.op, ops.Loop):
        return None
    varying = node.op.varying
    regions = [_out_of_sizes(region, region.parameters[varying:]) for region in regions]
    return _hoisted(b, node.op, operands, regions, [_choose(x, x.parameters[varying:]) for x in regions])


def _out_of_sizes(region: Graph, fixed: Sequence[Value]) -> Graph:
    """Moves invariants out of the scopes of sizes that change from step to step, which every step enters."""
    if not any(isinstance(node.op, ops.WithSize) for node in region.nodes):
        return region
    b, costs = Builder(), _invariant_costs(region, fixed)
    b.parameters += region.parameters
    copies = {x: x for x in region.parameters}
    for node in region.nodes:
        b.where, operands, results = node.where, [copies[x] for x in node.operands], None
        if isinstance(op := node.op, ops.WithSize):
            pairs = zip(node.regions[0].parameters, node.operands[1:], strict=True)
            body = _out_of_sizes(node.regions[0], own := [inner for inner, x in pairs if x in costs])
            results = _hoisted(b, op, operands, [body], [_choose(body, own, op.symbol)])
        copies.update(zip(node.results, results or b.node(node.op, operands, node.regions), strict=True))
    return b.finish([copies[x] for x in region.results]) if len(b.nodes) > len(region.nodes) else region


def _hoisted(
    b: Builder, op: Op, operands: list[Value], regions: list[Graph], chosen: list[list[Value]]
) -> Sequence[Value] | None:
    """The loop or scope, after the nodes that compute the chosen values of each region."""
    if not any(chosen):
        return None
    hoisted = []
    for region, values in zip(regions, chosen, strict=True):
        prelude = Graph(region.parameters, used_nodes(region.nodes, values), tuple(values))
        hoisted += b.inline(prelude, operands[isinstance(op, ops.WithSize) :])
    stored = [(region, value) for region, values in zip(regions, chosen, strict=True) for value in values]
    return b.node(op, operands + hoisted, [_receive(region, stored) for region in regions])


def _receive(region: Graph, stored: Sequence[tuple[Graph, Value]]) -> Graph:
    """The region with a new parameter for each stored value, used in place of those that are its own."""
    b = Builder()
    copies = {parameter: b.parameter(parameter.type) for parameter in region.parameters}
    received = [(owner, value, b.parameter(value.type)) for owner, value in stored]
    given = {value: parameter for owner, value, parameter in received if owner is region}
    for node in region.nodes:
        b.where = node.where
        results = b.node(node.op, [copies[operand] for operand in node.operands], node.regions)
        copies.update((old, given.get(old, new)) for old, new in zip(node.results, results, strict=True))
    outputs = tuple(copies[result] for result in region.results)
    return Graph(tuple(b.parameters), used_nodes(b.nodes, outputs), outputs)


def _choose(region: Graph, fixed: Sequence[Value], symbol: Symbol | None = None) -> list[Value]:
    """The invariant values that the loop should receive ready-made, or the scope of this symbol."""
    costs = _invariant_costs(region, fixed, symbol)
    worthwhile = {value for value, cost in costs.items() if cost is _Cost.WORTH_STORING}
    needed, chosen = set(region.results), []
    for node in reversed(region.nodes):
        wanted = [result for result in node.results if result in needed]
        if not worthwhile.isdisjoint(wanted):
            chosen += wanted
        elif wanted:
            needed.update(node.operands)
            worthwhile.update(x for x in _stored_operands(node) if x in costs and _is_computed(x))
    return chosen[::-1]


def _stored_operands(node: Node) -> Sequence[Value]:
    """What the node has stored every time it runs, however cheap that would be to recompute."""
    match node.op:
        case ops.Pin(placement) if placement is not ops.Placement.INLINE:
            return node.operands
        case ops.Loop() as loop:
            return node.operands[loop.varying :]
        case ops.WithSize():
            return node.operands[1:]
    return ()


def _is_computed(x: Value) -> bool:
    return bool(x.operands) and splat_constant(x) is None


def _invariant_costs(
    region: Graph, fixed: Sequence[Value], symbol: Symbol | None = None
) -> dict[Value, _Cost]:
    costs = dict.fromkeys(fixed, _Cost.FREE)
    footprints = {
        value: value.type.typical.size for value in costs
    }  # How many stored elements each one reads.
    for node in region.nodes:
        if not all(operand in costs for operand in node.operands) or _loops(node):
            continue
        if symbol and symbol in symbols_needed(node):
            continue
        read = [footprints[operand] for operand in set(node.operands)]
        inputs = sum(read) if isinstance(node.op, ops.Concatenate) else max(read, default=0)
        cost = _cost(node, inputs, costs)
        is_stored = cost is _Cost.WORTH_STORING or isinstance(node.op, ops.Constant)
        for result in node.results:
            costs[result] = cost
            footprints[result] = (
                result.type.typical.size if is_stored else min(inputs, result.type.typical.size)
            )
    return costs


def _loops(node: Node) -> bool:
    inside = (inner for region in node.regions for inner in region.all_nodes())
    return any(isinstance(each.op, ops.Loop) for each in (node, *inside))


def _cost(node: Node, inputs: int, costs: dict[Value, _Cost]) -> _Cost:
    if not node.operands:
        return _Cost.FREE
    if not isinstance(node.op, _CHEAP):
        return _Cost.WORTH_STORING
    x, size = node.operands[0], node.results[0].type.typical.size
    if isinstance(node.op, ops.Pin):
        return _Cost.FREE
    if isinstance(node.op, ops.View) and (costs[x] is _Cost.FREE or size > x.type.typical.size):
        return _Cost.FREE  # If a transpose is worth storing, layout assignment pins it.
    return _Cost.WORTH_STORING if size <= max(_SMALL, _GROWTH * inputs) else _Cost.BULKY
