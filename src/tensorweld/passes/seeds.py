"""Makes a program that draws random numbers a pure function of one seed.

A front end writes `Seed` wherever it wants fresh bits, and then calls `share_seed`. That leaves one `Seed`,
at the start, and derives the others from it by their place and by the steps of the loops around them:

    while (...) { %a = seed }      ->      %s = seed; while (%s, ...) { %a = split(%s, 1); %s = split(%s, 0) }

So passes may merge, hoist and recompute as they like. The driver passes that seed as one more argument.
"""

import itertools
from collections.abc import Sequence

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops.control import SEED
from tensorweld.library.random import split
from tensorweld.passes.rewrite import innermost_first, rewrite


def share_seed(graph: Graph) -> Graph:
    seeded: dict[Graph, Graph] = {}  # Each graph that draws, and its twin that takes a seed first.
    for part in innermost_first(graph):
        if any(isinstance(node.op, ops.Seed) or any(map(seeded.get, node.regions)) for node in part.nodes):
            seeded[part] = _taking_seed(part, seeded)
    if graph not in seeded:
        return graph
    b = Builder()
    parameters = [b.parameter(type) for type in graph.parameter_types]
    return b.finish(b.inline(seeded[graph], [b.add(ops.Seed()), *parameters]))


def seed_as_parameter(graph: Graph) -> Graph:
    """Takes what `share_seed` gave. The seed becomes the last parameter."""
    seed = Value(SEED)
    graph = Graph((*graph.parameters, seed), graph.nodes, graph.results)
    return rewrite(graph, lambda b, node, *_: [seed] if isinstance(node.op, ops.Seed) else None)


def _taking_seed(graph: Graph, seeded: dict[Graph, Graph]) -> Graph:
    b, streams = Builder(), itertools.count()
    seed = b.parameter(SEED)
    copies = {x: b.parameter(x.type) for x in graph.parameters}
    for node in graph.nodes:
        b.where, operands = node.where, [copies[x] for x in node.operands]
        results: Sequence[Value]
        if isinstance(node.op, ops.Seed):
            results = [split(b, seed, next(streams))]
        elif any(map(seeded.get, node.regions)):
            regions = [seeded.get(region) or _taking_seed(region, seeded) for region in node.regions]
            results = _passing_seed(b, node, split(b, seed, next(streams)), operands, regions)
        else:
            results = b.node(node.op, operands, node.regions)
        copies.update(zip(node.results, results, strict=True))
    return b.finish([copies[x] for x in graph.results])


def _passing_seed(
    b: Builder, node: Node, seed: Value, operands: list[Value], regions: list[Graph]
) -> Sequence[Value]:
    if isinstance(node.op, ops.Call):
        return b.node(node.op, [seed, *operands], regions)
    if isinstance(node.op, ops.Case):
        return b.node(node.op, [operands[0], seed, *operands[1:]], regions)
    if not isinstance(node.op, ops.While):
        raise UnsupportedError(
            "the body of a reduction, scatter or sort draws random numbers",
            where=node.where,
            fix="draw them outside, and pass them as one more operand",
        )

    def test(b: Builder, seed: Value, *own: Value) -> list[Value]:
        return b.inline(regions[0], [split(b, seed, 1), *own])

    def step(b: Builder, seed: Value, *own: Value) -> list[Value]:
        return [split(b, seed, 0), *b.inline(regions[1], [split(b, seed, 2), *own])]

    loop = [b.region(regions[0].parameter_types, build) for build in (test, step)]
    return b.node(ops.While(node.op.carried + 1), [seed, *operands], loop)[1:]
