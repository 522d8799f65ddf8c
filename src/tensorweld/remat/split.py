"""Cuts formulas that read many large values, which would otherwise all have to be live together.

    y = a + b + c + d + e    ->    t = pin(a + b + c);  y = t + d + e

The gradient of a weight that many layers share is such a sum.
"""

from collections.abc import Iterator, Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.passes.rewrite import rewrite
from tensorweld.plan.steps import Control, Fusion, Plan

_WIDE = 3  # A value is stored if what its formula reads is this many times its size.


def split_wide_formulas(plan: Plan) -> Graph:
    """The plan's graph itself if it has none."""
    cuts = set(_cuts(plan))

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if node not in cuts:
            return None
        return [b.add(ops.Pin(ops.Placement.MATERIALISE), b.add(node.op, *operands))]

    return rewrite(plan.graph, rule)


def _cuts(plan: Plan) -> Iterator[Node]:
    stored: set[Value] = set()
    for step in plan.steps:
        if isinstance(step, Fusion):
            stored.update(value for stage in step.stages for value in stage.nest.results)
        stored.update(step.results)
        for region in step.regions if isinstance(step, Control) else ():
            yield from _cuts(region)
    reads = {value: {value} for value in stored}
    for node in plan.graph.nodes:
        if not stored.isdisjoint(node.results):
            continue
        read = {source for operand in node.operands for source in reads.get(operand, ())}
        if isinstance(node.op, ops.Elementwise) and _is_wide(read, node.results[0]):
            yield node
            read = {node.results[0]}
        reads.update((result, read) for result in node.results)


def _is_wide(read: set[Value], result: Value) -> bool:
    return len(read) >= _WIDE and sum(value.type.nbytes for value in read) >= _WIDE * result.type.nbytes
