"""Turns a program's check into one more result, so that later passes see only data.

%y = check %status, %x; return %y      ->      return %x, %status
"""

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph


def final_check(graph: Graph) -> ops.Check | None:
    op = graph.nodes[-1].op if graph.nodes else None
    return op if isinstance(op, ops.Check) else None


def status_as_result(graph: Graph) -> Graph:
    if final_check(graph):
        last = graph.nodes[-1]
        status, *checked = last.operands
        passed = dict(zip(last.results, checked, strict=True))
        graph = Graph(
            graph.parameters, graph.nodes[:-1], (*(passed.get(x, x) for x in graph.results), status)
        )
    for node in (node for node in graph.all_nodes() if isinstance(node.op, ops.Check)):
        raise UnsupportedError("a check must be the last op of the entry function", where=node.where)
    return graph
