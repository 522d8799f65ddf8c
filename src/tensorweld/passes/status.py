"""Decides how a program's checks fail, and makes its status one more result.

    %y = check %status, %x; return %y      ->      return %x, %status

A check can be plain data: a select of the status, after which the program runs on with its indices clamped.
That fuses well, and any back end can do it. Or it can *branch out*, so that the program returns at once. That
costs a loop far less, and it keeps Python from being called after a failure.
"""

from collections.abc import Sequence

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Aliases, Graph, Node, Value
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.ir.ops.effects import calls_python
from tensorweld.passes.rewrite import expand_ops, rewrite


def final_check(graph: Graph) -> ops.Check | None:
    op = graph.nodes[-1].op if graph.nodes else None
    return op if isinstance(op, ops.Check) else None


def should_branch_out(graph: Graph, aliases: Aliases) -> bool:
    """A program runs to its end if it writes to its arguments, or if other ranks are waiting for it."""
    if not final_check(graph):
        return False
    if any(calls_python(node.op) for node in graph.all_nodes()):
        return True
    bodies = (node.regions[-1] for node in graph.all_nodes() if isinstance(node.op, ops.Loop))
    checks_in_loop = any(_is_token(x) for body in bodies for x in body.results)
    return checks_in_loop and not aliases and ranks_of(graph) == 1


def status_as_result(graph: Graph, branches_out: bool = False) -> Graph:
    """Afterwards there is an Assert only if it `branches_out`, and then every token is 0."""
    if final_check(graph):
        last = graph.nodes[-1]
        status, *checked = last.operands
        passed = dict(zip(last.results, checked, strict=True))
        graph = Graph(
            graph.parameters, graph.nodes[:-1], (*(passed.get(x, x) for x in graph.results), status)
        )
        graph = rewrite(graph, _without_test_of_token) if branches_out else expand_ops(graph, ops.Assert)
    for node in (node for node in graph.all_nodes() if isinstance(node.op, ops.Check)):
        raise UnsupportedError("a check must be the last op of the entry function", where=node.where)
    return graph


def _without_test_of_token(
    b: Builder, node: Node, operands: list[Value], regions: list[Graph]
) -> Sequence[Value] | None:
    """A While need not stop at a failure that it never sees, and may then turn out to be counted."""
    if not isinstance(node.op, ops.While):
        return None
    condition, body = regions
    tokens = {at for at, x in enumerate(body.results) if _is_token(x)}

    def test(inner: Builder, *given: Value) -> list[Value]:
        return inner.inline(
            condition, [inner.full(0, x.dtype) if at in tokens else x for at, x in enumerate(given)]
        )

    return b.node(node.op, operands, [b.region(condition.parameter_types, test), body]) if tokens else None


def _is_token(x: Value) -> bool:
    if x.node is None or not isinstance(x.op, ops.Loop | ops.Case):
        return isinstance(x.op, ops.Effect) and x.index == 0
    regions = x.node.regions[-1:] if isinstance(x.op, ops.Loop) else x.node.regions
    return any(_is_token(region.results[x.index]) for region in regions)
