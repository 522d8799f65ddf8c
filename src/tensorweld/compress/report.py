"""Measures a compressed program against its original, overall and layer by layer."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from tensorweld.compress.calibration import Batch, Trial, compiled, trials, watching
from tensorweld.compress.comparison import Comparison
from tensorweld.compress.layers import isolated, name_of
from tensorweld.compress.measures import Errors, multiply_adds, ratio, seconds_a_call, weight_bytes
from tensorweld.compress.source import Change, CompressedSource
from tensorweld.errors import ArgumentError
from tensorweld.frontends.source import Source
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import DType
from tensorweld.library.tensor import Tensor

_PROGRAM_SECONDS = 0.3
_LAYER_SECONDS = 0.01


def compare(
    original: Source,
    other: Source,
    batches: Sequence[Batch],
    threads: int | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Comparison:
    """Errors are over all the batches. The rest is for the first one, and the layers for its shape."""
    if [x.dtype for x in original.parameters] != [x.dtype for x in other.parameters]:
        raise _unlike(f"one takes ({original.signature}) and the other ({other.signature})")
    errors, seconds, graphs = Errors(), list[float](), list[Graph]()
    found = trials(original, batches)
    for trial in found:
        progress("comparing the programs")
        pair = [trial.graph, other.specialise(trial.batches[0])[0]]
        types = [(list(x.parameter_types), list(x.result_types)) for x in pair]
        if types[0] != types[1]:
            raise _unlike("one takes {} to {}, and the other {} to {}".format(*types[0], *types[1]))
        before, after = (compiled(graph, threads) for graph in pair)
        for batch in trial.batches:
            errors.add(after(*batch), before(*batch))
        if not graphs:
            graphs = pair
            seconds = seconds_a_call([partial(x, *batches[0]) for x in (before, after)], _PROGRAM_SECONDS)
    layers: tuple[Comparison, ...] = ()
    if isinstance(other, CompressedSource):
        progress("comparing the layers")
        first = found[0] if other.original is original else trials(other.original, found[0].batches)[0]
        layers = _layers(other, first, threads)
    return _row("whole program", "", graphs, seconds, errors.worst, layers)


def _unlike(problem: str) -> ArgumentError:
    return ArgumentError(f"the programs cannot be compared: {problem}")


def _row(
    name: str,
    how: str,
    graphs: Sequence[Graph],
    seconds: Sequence[float],
    error: float | None,
    layers: tuple[Comparison, ...] = (),
) -> Comparison:
    before, after = graphs
    sizes, work = (weight_bytes(before), weight_bytes(after)), (multiply_adds(before), multiply_adds(after))
    return Comparison(name, how, sizes, work, (seconds[0], seconds[1]), error, layers)


def _layers(source: CompressedSource, trial: Trial, threads: int | None) -> tuple[Comparison, ...]:
    changes = source.transform(trial.graph).changes
    replacements = {change.node: change.alone() for change in changes if change.alone}
    errors = _own_errors(trial, replacements)
    timings: dict[Hashable, list[float]] = {}
    rows = []
    for change in changes:
        before = _alone(change.node)
        graphs = before, replacements.get(change.node, before)
        kind = change.how, *map(_outline, graphs)
        if kind not in timings:
            timings[kind] = _timed(graphs, threads)
        name = name_of(change.node, source.origins)
        rows.append(_row(name, change.how, graphs, timings[kind], _error(change, errors)))
    return tuple(rows)


def _error(change: Change, measured: dict[Node, float]) -> float | None:
    return measured.get(change.node, change.error) if change.alone else 0.0


def _inputs(node: Node) -> list[Value]:
    return [x for x in node.operands if not isinstance(x.op, ops.Constant)]


def _alone(node: Node) -> Graph:
    b = Builder()
    return b.finish([isolated(b, node)])


def _outline(graph: Graph) -> Hashable:
    """Layers that differ only in their weights' values are timed once."""
    kinds = (x.op.type if isinstance(x.op, ops.Constant) else x.op for x in graph.nodes)
    return graph.parameter_types, *kinds, multiply_adds(graph)


def _timed(graphs: Sequence[Graph], threads: int | None) -> list[float]:
    calls = {
        graph: partial(compiled(graph, threads), *(np.ones(x.shape, x.dtype.numpy) for x in graph.parameters))
        for graph in dict.fromkeys(graphs)
    }
    seconds = dict(zip(calls, seconds_a_call([*calls.values()], _LAYER_SECONDS), strict=True))
    return [seconds[graph] for graph in graphs]


def _own_errors(trial: Trial, replacements: dict[Node, Graph]) -> dict[Node, float]:
    """Runs each new layer beside the old one, on the old one's input."""
    nodes = [
        node
        for node in trial.graph.nodes
        if (new := replacements.get(node))
        and [*new.parameter_types, *new.result_types] == [x.type for x in (*_inputs(node), *node.results)]
    ]

    def watch(b: Builder) -> list[Value]:
        sums = []
        for node in nodes:
            pair = node.results[0], b.inline(replacements[node], _inputs(node))[0]
            old, new = (Tensor(b, x).astype(DType.F32) for x in pair)
            sums += [(x * x).sum(tuple(range(x.rank))).value for x in (new - old, old)]
        return sums

    if not nodes:
        return {}
    call = compiled(watching(trial.graph, watch))
    totals = np.sum([call(*batch) for batch in trial.batches], axis=0, dtype=float).reshape(-1, 2)
    return {node: ratio(*sums) ** 0.5 for node, sums in zip(nodes, totals, strict=True)}
