"""Makes a failing case smaller by editing its graph, which also works on a case read from disk."""

from contextlib import suppress
from dataclasses import replace

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, mentioned
from tensorweld.reference.evaluate import OtherSizesError, evaluate

_MOST_TRIES = 120


def shrink(case, fault, worker):
    tries = 0
    while True:
        for smaller in smaller_cases(case):
            tries += 1
            if tries > _MOST_TRIES:
                return case
            if worker.check(smaller).fault == fault:
                case = smaller
                break
        else:
            return case


def smaller_cases(case):
    offers = _smaller(next(case.each_call(), case)) if len(case.calls) < 2 else case.each_call()
    return (replace(offer, edits=(*case.edits, number)) for number, offer in enumerate(offers))


def _is_sized_by_data(values):
    return any(symbol.is_computed for x in values for symbol in mentioned(x.shape))


def _smaller(case):
    """Returns one value alone, earliest first; or makes a node's results into inputs, latest first."""
    graph = case.graph
    nodes = [node for node in graph.nodes if node.operands and not isinstance(node.op, ops.DefineSize)]
    if len(graph.results) > 1:
        yield from (_rebuilt(case, [x]) for x in graph.results)
    early = [x for node in nodes for x in node.results if x not in graph.results]
    yield from (_rebuilt(case, [x]) for x in early[:: 1 + len(early) // 12])
    for node in reversed(nodes):
        if set(node.results).isdisjoint(graph.results) and not _is_sized_by_data(node.results):
            with suppress(OtherSizesError):
                yield _rebuilt(case, graph.results, cut=node.results)
    yield from filter(None, (_first_step(case, node) for node in nodes))


def _rebuilt(case, results, cut=()):
    graph, needed, nodes = case.graph, set(results), []
    for node in reversed(graph.nodes):
        is_size = isinstance(node.op, ops.DefineSize) and _mentions(nodes, node.op.symbol)
        if is_size or any(x in needed and x not in cut for x in node.results):
            needed.update(node.operands)
            nodes.insert(0, node)
    arrays = dict(zip(graph.parameters, case.inputs, strict=True))
    if cut:
        arrays.update(zip(cut, evaluate(replace(graph, results=cut), case.inputs, case.sizes), strict=True))
    sources = tuple(x for x in arrays if x in needed)
    b = Builder()
    copied = b.inline(Graph(sources, tuple(nodes), tuple(results)), [b.parameter(x.type) for x in sources])
    return replace(case, graph=b.finish(copied), inputs=tuple(arrays[x] for x in sources))


def _mentions(nodes, symbol):
    every = Graph((), tuple(nodes), ()).all_nodes()
    return any(symbol in mentioned(node.op) or isinstance(node.op, ops.DefineSize) for node in every)


def _first_step(case, node):
    """A loop's body, a branch or a callee as a program of its own."""
    if not isinstance(node.op, ops.Loop | ops.Case | ops.Call):
        return None
    if any(isinstance(other.op, ops.DefineSize) for other in case.graph.nodes):
        return None
    arrays = evaluate(replace(case.graph, results=node.operands), case.inputs, case.sizes)
    if not isinstance(node.op, ops.Case):
        return replace(case, graph=node.regions[-1], inputs=arrays)
    index = int(arrays[0])
    return replace(
        case, graph=node.regions[index if 0 <= index < len(node.regions) else -1], inputs=arrays[1:]
    )
