"""What `tensorweld.compare` does: measures a compressed program against its original, layer by layer."""

import math
import time
import timeit
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import final

import numpy as np

from tensorweld.compress.layers import isolated, name_of
from tensorweld.compress.source import Batch, Change, CompressedSource, Trial, compiled, trials, watching
from tensorweld.errors import ArgumentError
from tensorweld.explain import findings
from tensorweld.formats.saved.program import stored_size
from tensorweld.formats.source import Source
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import Array, DType, Kind, pick
from tensorweld.library.tensor import Tensor

_SAMPLE_SECONDS = 1e-4  # Briefer calls are timed in batches, or reading the clock would show.
_LEAST_SAMPLES = 5

_PROGRAM_SECONDS = 0.3
_LAYER_SECONDS = 0.01

_HEADINGS = ("layer", "became", "size", "multiply-adds", "time", "error")


@final
@dataclass(frozen=True, slots=True, repr=False)
class Comparison:
    """Of two programs or two layers. In each pair the original comes first. It prints as a table."""

    name: str
    how: str
    bytes: tuple[int, int]
    multiply_adds: tuple[int, int]
    seconds: tuple[float, float]
    error: float | None  # Relative. None where it cannot be measured, as for a layer inside a loop.
    layers: tuple["Comparison", ...] = ()

    def __repr__(self) -> str:
        lines = findings.aligned([_HEADINGS, *map(_cells, (*self.layers, self))])
        (before, after), (slow, quick) = self.bytes, self.seconds
        summary = f"{after / max(before, 1):.0%} of the size, and {slow / quick:.2f} times the speed."
        note = " Each layer's time and error are for that layer alone." if self.layers else ""
        return "\n".join([*lines, "", summary + note])


def _cells(row: Comparison) -> Sequence[str]:
    return (
        findings.printable(row.name),
        row.how,
        " -> ".join(map(findings.size, row.bytes)),
        " -> ".join(findings.scaled(x, 1000, ("", "k", "M", "G", "T")).strip() for x in row.multiply_adds),
        " -> ".join(map(findings.duration, row.seconds)),
        "-" if row.error is None else f"{row.error:.2%}",
    )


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
            seconds = _least_seconds([partial(x, *batches[0]) for x in (before, after)], _PROGRAM_SECONDS)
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
    seconds = dict(zip(calls, _least_seconds([*calls.values()], _LAYER_SECONDS), strict=True))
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


def weight_bytes(graph: Graph) -> int:
    """What the constants take in a saved program."""
    nodes = graph.all_nodes()
    return sum(stored_size(op.array) for op in {x.op for x in nodes if isinstance(x.op, ops.Constant)})


def multiply_adds(graph: Graph) -> int:
    """In products and convolutions. Zero weights do not count, and a loop's body counts once."""
    return sum(_multiply_adds(node) for node in graph.all_nodes())


def _multiply_adds(node: Node) -> int:
    if isinstance(node.op, ops.Dot):
        depth = math.prod(pick(node.operands[0].shape, node.op.lhs_contract))
    elif isinstance(node.op, ops.Convolution):
        depth = math.prod(node.operands[1].shape[:-1])
    else:
        return 0
    return round(node.results[0].type.size * depth * min(map(_density, node.operands)))


def _density(x: Value) -> float:
    """The share of a weight that was not pruned. Rounding alone makes a few zeros, which save no work."""
    while isinstance(x.op, ops.Convert | ops.Reshape | ops.Transpose):
        x = x.operands[0]
    if not isinstance(x.op, ops.Constant) or not x.type.size:
        return 1.0
    share = int(np.count_nonzero(x.op.array)) / x.type.size
    return share if share <= 0.5 else 1.0


def _least_seconds(calls: Sequence[Callable[[], object]], budget: float) -> list[float]:
    """The least for each. They take turns, so that a busy machine slows them alike."""
    timers = [timeit.Timer(call) for call in calls]
    counts = [max(1, int(_SAMPLE_SECONDS / min(timer.repeat(2, 1)))) for timer in timers]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + budget
    while len(rounds) < _LEAST_SAMPLES or time.perf_counter() < deadline:
        rounds.append([timer.timeit(count) / count for timer, count in zip(timers, counts, strict=True)])
    return [min(samples) for samples in zip(*rounds, strict=True)]


class Errors:
    """The relative error of each result, over any number of batches.

    For floats it is the norm of the difference over that of the original, and otherwise the share of
    elements that differ. An infinity or a NaN that is not matched makes it infinite.
    """

    def __init__(self) -> None:
        self._sums: dict[int, Array] = {}
        self._is_float: dict[int, bool] = {}

    def add(self, actual: Sequence[Array], expected: Sequence[Array]) -> None:
        for at, (got, want) in enumerate(zip(actual, expected, strict=True)):
            self._is_float[at] = is_float = DType.of(want.dtype).kind in Kind.INEXACT
            sums = _squares(got, want) if is_float else (np.count_nonzero(got != want), want.size)
            self._sums[at] = self._sums.get(at, 0.0) + np.array(sums, float)

    @property
    def each(self) -> list[float]:
        return [ratio(*sums) ** (0.5 if self._is_float[at] else 1) for at, sums in self._sums.items()]

    @property
    def worst(self) -> float:
        return max(self.each, default=0.0)


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.inf if part else 0.0


def _squares(got: Array, want: Array) -> tuple[float, float]:
    got, want = (np.ravel(x).astype(complex if np.iscomplexobj(x) else float) for x in (got, want))
    finite = np.isfinite(want)
    if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf, 1.0
    with np.errstate(over="ignore"):
        return float(np.sum(abs(got[finite] - want[finite]) ** 2)), float(np.sum(abs(want[finite]) ** 2))
