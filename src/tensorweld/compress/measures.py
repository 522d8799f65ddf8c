"""A graph's size, arithmetic and speed, and how far its results are from another's."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from tensorweld.frontends.saved.arrays import stored_size
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import Array, DType, Kind, pick

_SAMPLE_SECONDS = 1e-4  # Briefer calls are timed in batches, or reading the clock would show.
_LEAST_SAMPLES = 5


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


def seconds_a_call(calls: Sequence[Callable[[], object]], budget: float) -> list[float]:
    """The least for each. They take turns, so that a busy machine slows them alike."""

    def timed(call: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    counts = [max(1, int(_SAMPLE_SECONDS / min(timed(call, 1), timed(call, 1)))) for call in calls]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + budget
    while len(rounds) < _LEAST_SAMPLES or time.perf_counter() < deadline:
        rounds.append(list(map(timed, calls, counts)))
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
