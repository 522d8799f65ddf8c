"""Makes a failing case smaller by editing its graph, which also works on a case read from disk."""

from dataclasses import replace

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph
from tensorweld.reference.evaluate import evaluate

_MOST_TRIES = 120


def shrink(case, fault, worker):
    tries = 0
    while True:
        for smaller in _smaller(case):
            tries += 1
            if tries > _MOST_TRIES:
                return case
            if worker.check(smaller).fault == fault:
                case = smaller
                break
        else:
            return case


def _smaller(case):
    """Returns one value alone, earliest first; or makes a node's results into inputs, latest first."""
    graph = case.graph
    nodes = [node for node in graph.nodes if node.operands]
    if len(graph.results) > 1:
        yield from (_rebuilt(case, [x]) for x in graph.results)
    early = [x for node in nodes for x in node.results if x not in graph.results]
    yield from (_rebuilt(case, [x]) for x in early[:: 1 + len(early) // 12])
    for node in reversed(nodes):
        if set(node.results).isdisjoint(graph.results):
            yield _rebuilt(case, graph.results, cut=node.results)
    yield from filter(None, (_first_step(case, node) for node in nodes))


def _rebuilt(case, results, cut=()):
    graph, needed, nodes = case.graph, set(results), []
    for node in reversed(graph.nodes):
        if any(x in needed and x not in cut for x in node.results):
            needed.update(node.operands)
            nodes.insert(0, node)
    arrays = dict(zip(graph.parameters, case.inputs, strict=True))
    if cut:
        arrays.update(zip(cut, evaluate(replace(graph, results=cut), case.inputs), strict=True))
    sources = tuple(x for x in arrays if x in needed)
    b = Builder()
    copied = b.inline(Graph(sources, tuple(nodes), tuple(results)), [b.parameter(x.type) for x in sources])
    return replace(case, graph=b.finish(copied), inputs=tuple(arrays[x] for x in sources))


def _first_step(case, node):
    """A loop's body, a branch or a callee as a program of its own."""
    if not isinstance(node.op, ops.Loop | ops.Case | ops.Call):
        return None
    arrays = evaluate(replace(case.graph, results=node.operands), case.inputs)
    if not isinstance(node.op, ops.Case):
        return replace(case, graph=node.regions[-1], inputs=arrays)
    index = int(arrays[0])
    return replace(
        case, graph=node.regions[index if 0 <= index < len(node.regions) else -1], inputs=arrays[1:]
    )
