"""Recognises nodes that compute the same thing, for common subexpression elimination."""

from collections.abc import Hashable, Sequence

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Op, Regions, Value


def _commutes(op: Op, operands: Sequence[Value]) -> bool:
    """The larger of two complex numbers depends on their order if one has a NaN."""
    return isinstance(op, ops.Apply) and op.fn in ops.MONOIDS and not operands[0].dtype.is_complex


class Fingerprints:
    """Gives equal keys to equal nodes. Regions are equal if they have the same structure."""

    def __init__(self) -> None:
        self._by_graph: dict[Graph, int] = {}
        self._by_structure: dict[Hashable, int] = {}

    def key(self, op: Op, operands: Sequence[Value], regions: Regions) -> Hashable:
        if regions:
            return op, tuple(operands), tuple(map(self._number, regions))
        return op, frozenset(operands) if _commutes(op, operands) else tuple(operands)

    def _number(self, graph: Graph) -> int:
        if graph not in self._by_graph:
            structure = self._structure(graph)
            self._by_graph[graph] = self._by_structure.setdefault(structure, len(self._by_structure))
        return self._by_graph[graph]

    def _structure(self, graph: Graph) -> Hashable:
        places = {parameter: place for place, parameter in enumerate(graph.parameters)}
        nodes = []
        for node in graph.nodes:
            operands = [places[operand] for operand in node.operands]
            if _commutes(node.op, node.operands):
                operands.sort()
            nodes.append((node.op, tuple(operands), tuple(map(self._number, node.regions))))
            for result in node.results:
                places[result] = len(places)
        return graph.parameter_types, tuple(nodes), tuple(places[result] for result in graph.results)
