"""Turns constants into parameters of the program.

while (x) { yield x * c }      ->      (c) { while (x; c) { yield x * c } }
"""

import functools
from collections.abc import Hashable, Mapping, Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value


def liftable_constants(graph: Graph) -> dict[Node, ops.Constant]:
    """Its own, and those of its loops and branches. The scalar regions of other ops take no more operands."""
    parts, seen = [graph], {graph}
    for part in parts:
        regions = {region: None for node in part.nodes if _passes_operands(node) for region in node.regions}
        parts += [region for region in regions if region not in seen]
        seen.update(regions)
    return {node: node.op for part in parts for node in part.nodes if isinstance(node.op, ops.Constant)}


def lift_constants(graph: Graph, keys: Mapping[Node, Hashable]) -> Graph:
    """Adds a last parameter for each distinct key, in their order. Each loop or branch gets those it uses."""
    types = {key: node.results[0].type for node, key in keys.items()}

    @functools.cache
    def lifted(part: Graph) -> tuple[Graph, dict[Hashable, Value]]:
        """The graph, which does not yet take the parameters that it now reads, and those."""
        b, added = Builder(), dict[Hashable, Value]()
        copies = {x: b.parameter(x.type) for x in part.parameters}
        for node in part.nodes:
            b.where, operands, regions = node.where, [copies[x] for x in node.operands], node.regions
            if node in keys:
                copies[node.results[0]] = added.setdefault(keys[node], Value(types[keys[node]]))
                continue
            if _passes_operands(node):
                needed = list(dict.fromkeys(key for region in regions for key in lifted(region)[1]))
                operands += [added.setdefault(key, Value(types[key])) for key in needed]
                regions = tuple(taking(region, needed) for region in regions)
            copies.update(zip(node.results, b.node(node.op, operands, regions), strict=True))
        return b.finish([copies[x] for x in part.results]), added

    def taking(part: Graph, needed: Sequence[Hashable]) -> Graph:
        """All the regions of a node take the same parameters, whichever of them they use."""
        new, added = lifted(part)
        last = (added.get(key) or Value(types[key]) for key in needed)
        return Graph((*new.parameters, *last), new.nodes, new.results)

    return taking(graph, list(types))


def _passes_operands(node: Node) -> bool:
    return isinstance(node.op, ops.Loop | ops.Case)
