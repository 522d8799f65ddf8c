"""Removes what no result depends on: nodes, loop carries, and operands and results of regions.

    %r:2 = while (i, junk) { yield i + 1, junk * 2 }      ->      %r = while (i) { yield i + 1 }
    return %r#0                                                   return %r

An effect is kept by its token. A loop whose results are unused is removed even if it would never end.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.passes.rewrite import innermost_first

# What keeps what alive. The keys are values, nodes, and (graph, index) for a place among the results.
_Needs: TypeAlias = defaultdict[Hashable, list[Hashable]]


def used_nodes(nodes: Sequence[Node], results: Sequence[Value]) -> tuple[Node, ...]:
    """The nodes that the results depend on, without looking into regions."""
    used = {result.node for result in results}
    for node in reversed(nodes):
        if node in used or type(node.op) is ops.DefineSize:  # What needs a size has no edge to it.
            used.add(node)
            for operand in node.operands:
                used.add(operand.node)
    return tuple(node for node in nodes if node in used)


def remove_dead_code(graph: Graph) -> Graph:
    parts = innermost_first(graph)
    needs: _Needs = defaultdict(list)
    for part in parts:
        for index, result in enumerate(part.results):
            needs[part, index].append(result)
        for node in part.nodes:
            if node.regions:
                _add_needs(needs, node)
    live = _reachable(needs, _interface(graph))
    pruned: dict[Graph, Graph] = {}
    for part in parts:
        pruned[part] = _prune(part, live, pruned)
    return pruned[graph]


def _interface(graph: Graph) -> list[Hashable]:
    return [*graph.parameters, *((graph, index) for index in range(len(graph.results)))]


def _tie(needs: _Needs, *group: Hashable) -> None:
    """All of the group live, or none."""
    for one, following in zip(group, (*group[1:], group[0]), strict=True):
        needs[one].append(following)


def _add_needs(needs: _Needs, node: Node) -> None:
    op, regions = node.op, node.regions
    if not isinstance(op, ops.Loop | ops.Case):
        needs[node] += [*node.operands, *(key for region in regions for key in _interface(region))]
        return
    if isinstance(op, ops.For):
        needs[node] += regions[0].parameters[op.carried : op.carried + 2]
    else:
        needs[node].append((regions[0], 0) if isinstance(op, ops.While) else node.operands[0])
    for slot, operand in enumerate(node.operands[isinstance(op, ops.Case) :]):
        _tie(needs, *(region.parameters[slot] for region in regions))
        needs[regions[0].parameters[slot]].append(operand)
    for slot, result in enumerate(node.results):
        if isinstance(op, ops.Loop):
            _tie(needs, result, regions[-1].parameters[slot], (regions[-1], slot))
        else:
            _tie(needs, result, *((branch, slot) for branch in regions))


def _reachable(needs: _Needs, pending: list[Hashable]) -> set[Hashable]:
    live: set[Hashable] = set()
    while pending:
        key = pending.pop()
        if key in live:
            continue
        live.add(key)
        pending += needs.get(key, ())
        if isinstance(key, Value) and key.node:
            pending.append(key.node)
        elif isinstance(key, Node) and not key.regions:
            pending += key.operands
    return live


def _prune(graph: Graph, live: set[Hashable], pruned: dict[Graph, Graph]) -> Graph:
    """Reuses each node that nothing has changed for, and the graph itself if that is all of them."""
    replaced: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        if node not in live:
            continue
        if any(pruned[r] is not r for r in node.regions) or not replaced.keys().isdisjoint(node.operands):
            node = _prune_node(node, live, pruned, replaced)
        nodes.append(node)
    parameters = tuple(parameter for parameter in graph.parameters if parameter in live)
    results = tuple(replaced.get(x, x) for index, x in enumerate(graph.results) if (graph, index) in live)
    if (parameters, tuple(nodes), results) == (graph.parameters, graph.nodes, graph.results):
        return graph
    return Graph(parameters, tuple(nodes), results)


def _prune_node(
    node: Node, live: set[Hashable], pruned: dict[Graph, Graph], replaced: dict[Value, Value]
) -> Node:
    """The node without its dead operands and results. Records in `replaced` what its results became."""
    op, operands, results = node.op, list(node.operands), list(node.results)
    if isinstance(op, ops.Loop | ops.Case):
        parameters = node.regions[0].parameters
        own = len(operands) - len(parameters)  # A case's index is not passed on.
        operands[own:] = [x for x, inside in zip(operands[own:], parameters, strict=True) if inside in live]
        results = [result for result in results if result in live]
        op = replace(op, carried=len(results)) if isinstance(op, ops.Loop) else op
    new = Node(op, [replaced.get(x, x) for x in operands], [pruned[r] for r in node.regions], node.where)
    replaced.update(zip(results, new.results, strict=True))
    return new
