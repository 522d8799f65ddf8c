"""Merges independent small ops of one kind, in a graph and in its loops and branches.

    while (x0, x1, x2; w0, w1, w2) {                  while (x = stack(x0, x1, x2); w0, w1, w2) {
      yield x0 * w0 + x2,                     ->        w = stack(w0, w1, w2)
            x1 * w1 + x0,                               yield x * w + concatenate(x[2:], x[:2])
            x2 * w2 + x1 }                            }

A few long loops run and compile faster than many short ones. Only the order of the terms within a
reduction or a dot may change. Stacks of constants and invariants are left for folding and hoisting.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.passes.merge import rebuilding
from tensorweld.passes.merge.choosing import Loop, Merger, choose
from tensorweld.passes.merge.rebuilding import rebuild
from tensorweld.passes.merge.stacks import Side
from tensorweld.passes.rewrite import rewrite


def merge_parallel(graph: Graph) -> Graph:
    """Takes a simplified graph, and returns that very graph if nothing would gain."""
    return _merge_plain(rewrite(graph, _merge_regions))


def _merge_plain(graph: Graph) -> Graph:
    merger = choose(graph, None)
    return rebuild(graph, merger) if merger else graph


def _merge_regions(
    b: Builder, node: Node, operands: list[Value], regions: list[Graph]
) -> Sequence[Value] | None:
    if isinstance(node.op, ops.Case):
        branches = list(map(_merge_plain, regions))
        return None if branches == regions else b.node(node.op, operands, branches)
    if not isinstance(node.op, ops.Loop):
        return None
    free_slots = list(range(node.op.carried))
    for condition in regions[:-1]:
        tested = {*condition.results, *(x for step in condition.nodes for x in step.operands)}
        free_slots = [slot for slot in free_slots if condition.parameters[slot] not in tested]
    merger = choose(regions[-1], Loop(node.op.varying, free_slots))
    return _merged_loop(b, node.op, operands, regions, merger) if merger else None


def _merged_loop(
    b: Builder, op: ops.Loop, operands: Sequence[Value], regions: Sequence[Graph], merger: Merger
) -> list[Value]:
    stacked = {slot for carry in merger.carries for slot in carry.slots}
    others = [slot for slot in range(len(operands)) if slot not in stacked]
    initial = [
        rebuilding.stack(b, [operands[slot] for slot in carry.slots], merger.sides[carry.stack])
        for carry in merger.carries
    ]
    unread = tuple(Value(x.type) for x in initial)
    conditions = [
        replace(x, parameters=(*unread, *(x.parameters[at] for at in others))) for x in regions[:-1]
    ]
    body = rebuild(regions[-1], merger)
    loop = replace(op, carried=len(body.results))
    finals = b.node(loop, initial + [operands[slot] for slot in others], [*conditions, body])
    results = dict(zip(others, finals[len(initial) :], strict=False))
    for carry, final in zip(merger.carries, finals, strict=False):
        rows = rebuilding.to_first(b, final, merger.sides[carry.stack])
        rows = rebuilding.stored(b, rows)
        for index, slot in enumerate(carry.slots):
            results[slot] = rebuilding.unstack(b, rows, index, Side.FIRST)
    return [results[slot] for slot in range(op.carried)]
