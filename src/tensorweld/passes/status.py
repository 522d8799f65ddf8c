"""Decides how a program's checks fail, and makes its status one more result.

    %y = check %status, %x; return %y      ->      return %x, %status

A check can be plain data: a select of the status, after which the program runs on with its indices clamped.
That fuses well, and any back end can do it. Or it can *branch out*, so that the program returns at once. That
costs a loop far less, and it keeps Python from being called after a failure.
"""

from collections.abc import Sequence

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder, expand, first_failure
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.ir.ops.effects import calls_python
from tensorweld.passes.rewrite import rewrite


def final_check(graph: Graph) -> ops.Check | None:
    op = graph.nodes[-1].op if graph.nodes else None
    return op if isinstance(op, ops.Check) else None


def should_branch_out(graph: Graph) -> bool:
    """A program runs to its end if other ranks are waiting for it."""
    if not final_check(graph):
        return False
    if any(calls_python(node.op) for node in graph.all_nodes()):
        return True
    bodies = (node.regions[-1] for node in graph.all_nodes() if isinstance(node.op, ops.Loop))
    checks_in_loop = any(_token_before(x) for body in bodies for x in body.results)
    return checks_in_loop and ranks_of(graph) == 1


def status_as_result(graph: Graph, branches_out: bool = False) -> Graph:
    """Afterwards there is an Assert only if it `branches_out`, and then every token is 0."""
    if final_check(graph):
        last = graph.nodes[-1]
        status, *checked = last.operands
        passed = dict(zip(last.results, checked, strict=True))
        graph = Graph(
            graph.parameters, graph.nodes[:-1], (*(passed.get(x, x) for x in graph.results), status)
        )
        graph = rewrite(graph, _without_test_of_token) if branches_out else asserts_as_data(graph)
    for node in (node for node in graph.all_nodes() if isinstance(node.op, ops.Check)):
        raise UnsupportedError("a check must be the last op of the entry function", where=node.where)
    return graph


def asserts_as_data(graph: Graph) -> Graph:
    return rewrite(graph, _as_data)


def _without_test_of_token(
    b: Builder, node: Node, operands: list[Value], regions: list[Graph]
) -> Sequence[Value] | None:
    """A While need not stop at a failure that it never sees, and may then turn out to be counted."""
    if not isinstance(node.op, ops.While):
        return None
    condition, body = regions
    tokens = {at for at, x in enumerate(body.results) if _token_before(x)}

    def test(inner: Builder, *given: Value) -> list[Value]:
        return inner.inline(
            condition, [inner.full(0, x.dtype) if at in tokens else x for at, x in enumerate(given)]
        )

    return b.node(node.op, operands, [b.region(condition.parameter_types, test), body]) if tokens else None


def _as_data(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
    """Each step and each branch finds a status of its own, so that checks which never change are hoisted."""
    if not isinstance(node.op, ops.Loop | ops.Case):
        return expand(b, node.op, operands, regions) if isinstance(node.op, ops.Assert) else None
    for at, region in enumerate(node.regions):
        for result, last in enumerate(region.results):
            if (first := _first_token(last)) is not last and first in region.parameters:
                regions[at] = _with_own_status(b, regions[at], region.parameters.index(first), result)
    return None if tuple(regions) == node.regions else b.node(node.op, operands, regions)


def _with_own_status(b: Builder, region: Graph, parameter: int, result: int) -> Graph:
    def build(inner: Builder, *given: Value) -> list[Value]:
        earlier = given[parameter]
        results = inner.inline(region, [inner.full(0, x.dtype) if x is earlier else x for x in given])
        results[result] = first_failure(inner, earlier, results[result])
        return results

    return b.region(region.parameter_types, build)


def _first_token(x: Value) -> Value:
    while earlier := _token_before(x):
        x = earlier
    return x


def _token_before(x: Value) -> Value | None:
    """None unless `x` is the token that an effect gives, or a loop or branch that has effects."""
    if x.node is None or not isinstance(x.op, ops.Loop | ops.Case):
        return x.operands[0] if isinstance(x.op, ops.Effect) and x.index == 0 else None
    is_case = isinstance(x.op, ops.Case)
    for region in x.node.regions if is_case else x.node.regions[-1:]:
        if (first := _first_token(last := region.results[x.index])) is not last:
            return x.operands[region.parameters.index(first) + is_case] if first.node is None else first
    return None
