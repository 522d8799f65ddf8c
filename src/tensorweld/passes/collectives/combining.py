"""Joins small all-reduces that do not depend on each other, since each costs a round trip.

a = all_reduce(x); b = all_reduce(y)      ->      a, b = split(all_reduce(concatenate(x, y)))
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.passes.rewrite import rewrite

_SMALL_BYTES = 64 << 10
_MOST_JOINED = 256


def combine_all_reduces(graph: Graph) -> Graph:
    """Not inside branches: ranks that take different ones rely on the order in which they were written."""

    def in_loops(
        b: Builder, node: Node, operands: list[Value], regions: list[Graph]
    ) -> Sequence[Value] | None:
        return (
            b.node(node.op, operands, list(map(_combined, regions)))
            if isinstance(node.op, ops.While)
            else None
        )

    branches = (node for node in graph.all_nodes() if isinstance(node.op, ops.Case))
    return graph if any(map(communicates, branches)) else _combined(rewrite(graph, in_loops))


def communicates(node: Node) -> bool:
    return isinstance(node.op, ops.Collective) or any(ranks_of(region) > 1 for region in node.regions)


def _combined(graph: Graph) -> Graph:
    b = Builder()
    copies = {x: b.parameter(x.type) for x in graph.parameters}
    for nodes in _in_rounds(graph):
        b.where, operands = nodes[0].where, [copies[x] for node in nodes for x in node.operands]
        results = (
            b.node(nodes[0].op, operands, nodes[0].regions)
            if len(nodes) == 1
            else _as_one(b, nodes[0], operands)
        )
        copies.update(zip((x for node in nodes for x in node.results), results, strict=True))
    return b.finish([copies[x] for x in graph.results])


def _in_rounds(graph: Graph) -> Iterator[Sequence[Node]]:
    """Each small all-reduce waits until nothing else can be computed without one."""
    ready_in: dict[Value, int] = {}
    plain: dict[int, list[Node]] = defaultdict(list)
    small: dict[int, dict[Hashable, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in graph.nodes:
        round = max((ready_in.get(x, 0) for x in node.operands), default=0)
        if isinstance(node.op, ops.AllReduce) and (x := node.operands[0]).type.nbytes <= _SMALL_BYTES:
            small[round][node.op, x.dtype, graph_digest(node.regions[0])].append(node)
            round += 1
        else:
            plain[round].append(node)
        ready_in.update(dict.fromkeys(node.results, round))
    for round in sorted({*plain, *small}):
        yield from ([node] for node in plain[round])
        for alike in small[round].values():
            yield from (alike[at : at + _MOST_JOINED] for at in range(0, len(alike), _MOST_JOINED))


def _as_one(b: Builder, like: Node, operands: Sequence[Value]) -> list[Value]:
    flat = b.add(ops.Concatenate(0), *(b.reshape(x, (x.type.size,)) for x in operands))
    (total,), start, parts = b.node(like.op, [flat], like.regions), 0, []
    for x in operands:
        parts.append(b.reshape(b.slice_axis(total, 0, start, start + x.type.size), x.shape))
        start += x.type.size
    return parts
