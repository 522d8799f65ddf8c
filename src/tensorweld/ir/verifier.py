"""Checks that a graph, and every graph nested in it, keeps the invariants of the IR:

1. A parameter belongs to no node.
2. Each value is defined once.
3. A graph is closed and in order: each operand and result is one of its own parameters, or comes
   from one of its own earlier nodes.
4. Only an op that takes regions has any.
5. A node's results point back at it, and have the types that its op infers.
"""

from typing import Final

from tensorweld.errors import InternalError, ShapeError
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value

_TAKE_REGIONS: Final = (
    ops.Reduce,
    ops.ReduceWindow,
    ops.Scatter,
    ops.Sort,
    ops.Loop,
    ops.Case,
    ops.Call,
    ops.AllReduce,
    ops.ReduceScatter,
)


def verify(graph: Graph, blame: str, types: bool = True) -> None:
    """Raises InternalError, naming `blame` as the stage that made the graph, if an invariant fails.

    Checking `types` takes most of the time. Each node infers its own, so only a changed node can fail that.
    """
    for part in graph.walk():
        if fault := _graph_fault(part, types):
            raise InternalError(f"invalid IR after {blame}: {fault}")


def _graph_fault(graph: Graph, types: bool) -> str | None:
    defined = set(graph.parameters)
    if any(parameter.node for parameter in graph.parameters):
        return "a parameter is the result of a node"
    if len(defined) != len(graph.parameters):
        return "a parameter is listed twice"
    for position, node in enumerate(graph.nodes):
        if fault := _node_fault(node, defined) or (types and _type_fault(node)):
            origin = f", from {node.where}" if node.where else ""
            return f"node {position} ({type(node.op).__name__}{origin}) {fault}"
        defined.update(node.results)
    if not defined.issuperset(graph.results):
        return "a result is not defined in its graph"
    return None


def _node_fault(node: Node, defined: set[Value]) -> str | None:
    if not defined.issuperset(node.operands):
        return "uses a value that is not defined before it in its graph"
    if not defined.isdisjoint(node.results):
        return "is listed twice"
    if node.regions and not isinstance(node.op, _TAKE_REGIONS):
        return "has regions, but its op takes none"
    for index, result in enumerate(node.results):
        if result.node is not node or result.index != index:
            return f"does not own its result {index}"
    return None


def _type_fault(node: Node) -> str | None:
    try:
        inferred = list(node.op.infer([operand.type for operand in node.operands], node.regions))
    except ShapeError as error:
        return f"is ill-typed: {error.problem}"
    types = [result.type for result in node.results]
    return None if types == inferred else f"has results {types}, but its op gives {inferred}"
