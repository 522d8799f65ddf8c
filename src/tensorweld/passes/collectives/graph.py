"""Threads one token through a program's exchanges, its loops and its branches."""

from collections.abc import Sequence

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.ir.types import DType, TensorType
from tensorweld.passes.collectives.combining import combine_all_reduces, communicates
from tensorweld.passes.collectives.exchanges import Exchanger
from tensorweld.passes.inline import inline_calls

_TOKEN = TensorType(DType.I32)


def lower_collectives(graph: Graph, has_status: bool) -> Graph:
    """Takes a graph from a front end, with any status as its last result.

    The new graph always ends with a status. It depends on the last token, which keeps every exchange alive.
    """
    b, digest = Builder(), bytes.fromhex(graph_digest(graph))
    parameters = [b.parameter(type) for type in graph.parameter_types]
    exchanger = Exchanger(b, b.full(0, DType.I32), ranks_of(graph))
    exchanger.join(digest)
    results = _copy(exchanger, combine_all_reduces(inline_calls(graph)), parameters)
    zero = b.apply(ops.Fn.MINIMUM, exchanger.token, b.full(0, DType.I32))
    status = b.apply(ops.Fn.ADD, results.pop(), zero) if has_status else zero
    return b.finish([*results, status])


def _copy(exchanger: Exchanger, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    b, copies = exchanger.b, dict(zip(graph.parameters, arguments, strict=True))
    for node in graph.nodes:
        b.where, operands = node.where, [copies[x] for x in node.operands]
        results: Sequence[Value]
        if isinstance(node.op, ops.Collective):
            results = [exchanger.lower(node.op, operands, node.regions)]
        elif not communicates(node):
            results = b.node(node.op, operands, node.regions)
        elif isinstance(node.op, ops.While):
            results = _loop(exchanger, node, operands)
        elif isinstance(node.op, ops.Case):
            results = _branch(exchanger, node, operands)
        else:
            raise UnsupportedError(
                "the body of a reduction, scatter or sort uses a collective", where=node.where
            )
        copies.update(zip(node.results, results, strict=True))
    return [copies[x] for x in graph.results]


def _branch(outer: Exchanger, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    def with_token(branch: Graph) -> Graph:
        def build(b: Builder, token: Value, *own: Value) -> list[Value]:
            results = _copy(inner := Exchanger(b, token, outer.ranks), branch, own)
            return [inner.token, *results]

        return outer.b.region([_TOKEN, *branch.parameter_types], build)

    passed = [operands[0], outer.token, *operands[1:]]
    outer.token, *results = outer.b.node(node.op, passed, list(map(with_token, node.regions)))
    return results


def _loop(outer: Exchanger, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    """A condition cannot give a token. So one that communicates runs before the loop and after each step."""
    (condition, body), b, carried = node.regions, outer.b, len(node.results)
    is_moved = ranks_of(condition) > 1
    flags = _copy(outer, condition, operands) if is_moved else []

    def test(b: Builder, token: Value, *rest: Value) -> list[Value]:
        return [rest[0]] if is_moved else b.inline(condition, rest)

    def step(b: Builder, token: Value, *rest: Value) -> list[Value]:
        inner, own = Exchanger(b, token, outer.ranks), rest[is_moved:]
        results = _copy(inner, body, own)
        flags = _copy(inner, condition, [*results, *own[carried:]]) if is_moved else []
        return [inner.token, *flags, *results]

    passed = [outer.token, *flags, *operands]
    regions = [b.region([x.type for x in passed], build) for build in (test, step)]
    outer.token, *results = b.node(ops.While(1 + is_moved + carried), passed, regions)
    return results[is_moved:]
