"""Makes each layer's edit, from the program's inputs towards its results."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Final

import numpy as np

from tensorweld.compress.layers import Layer, find_layers, name_of
from tensorweld.compress.pruning.matrices import Edit, matrix_of, sample_rows, weights_from
from tensorweld.compress.pruning.refit import Zeros, by_magnitude, refitted
from tensorweld.compress.report import ratio
from tensorweld.compress.source import Trial
from tensorweld.errors import BadValueError, TensorweldError
from tensorweld.formats.source import Origins
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import Array
from tensorweld.reference.evaluate import evaluate_node

_ROWS_FOR_AN_ERROR: Final = 512

_MOST_ROWS: Final = 16384  # Of one layer's input.


def without_smallest(layer: Layer, zeros: Zeros) -> Edit:
    return Edit(_constant(layer, by_magnitude(matrix_of(layer), zeros)))


def without_rows(
    graph: Graph, origins: Origins, layers: Sequence[Layer], unread: Mapping[Hashable, Array]
) -> dict[Hashable, Edit]:
    """With no data, a removed unit is taken to stay at the value that it has when every input is zero.

    That is right for a unit whose weights are tiny, which is the kind that goes first. Zeros are not
    typical of tokens and masks, so a program with such inputs gets no shifts.
    """
    zeros = tuple(np.zeros(x.shape, x.dtype.numpy) for x in graph.parameters)
    run, edits = LayerwiseRun([Trial(graph, [zeros])], origins, {}), {}
    takes_floats = all(x.dtype.is_float for x in graph.parameters)
    for layer in layers:
        if (rows := unread.get(layer.key)) is not None:
            matrix = matrix_of(layer)
            try:
                shift = _mean(run.rows(layer))[rows] @ matrix[rows] if takes_floats else None
            except TensorweldError:  # Such as a logarithm of the input.
                shift = None
            edits[layer.key] = Edit(_constant(layer, np.where(rows[:, None], 0, matrix)), shift, rows)
    return edits


def fitted(
    trials: Sequence[Trial],
    origins: Origins,
    layers: Sequence[Layer],
    zeros: Mapping[Hashable, Zeros],
    unread: Mapping[Hashable, Array],
    decided: Mapping[Hashable, Edit],
) -> dict[Hashable, Edit]:
    """Each layer gets the pruned program's activations and aims at the original's, to undo earlier errors."""
    edits = dict(decided)
    original, pruned = LayerwiseRun(trials, origins, {}), LayerwiseRun(trials, origins, edits)
    for layer in layers:
        before, after = original.rows(layer), pruned.rows(layer)
        own_zeros, rows = zeros.get(layer.key, Zeros()), unread.get(layer.key)
        if own_zeros.share or rows is not None or not np.array_equal(before, after):
            edits[layer.key] = replace(_fitted(layer, before, after, own_zeros, rows), unread=rows)
    original.finish()
    return edits


def _fitted(layer: Layer, before: Array, after: Array, zeros: Zeros, unread: Array | None) -> Edit:
    old = matrix_of(layer)
    new, read = np.zeros_like(old), slice(None) if unread is None else ~unread
    lost = before.copy()
    lost[:, read] -= after[:, read]
    new[read] = refitted(old[read], after[:, read], lost @ old, zeros)
    shift = _mean(before) @ old - _mean(after) @ new
    few = before[:: -(-len(before) // _ROWS_FOR_AN_ERROR)]
    error = None if unread is None else _error(few @ new + shift, few @ old)
    return Edit(_constant(layer, new), shift, error=error)


def _error(actual: Array, wanted: Array) -> float:
    return ratio(*(float(np.linalg.norm(x)) for x in (actual - wanted, wanted.astype(np.float64))))


def _mean(rows: Array) -> Array:
    return np.asarray(rows.mean(axis=0, dtype=np.float64))


def _constant(layer: Layer, matrix: Array) -> ops.Constant:
    return ops.Constant.of(weights_from(layer, matrix))


class LayerwiseRun:
    """Runs a program on all its calibration data together, stopping at each layer.

    So a layer can be pruned before those after it have run, and the whole costs one pass over the data.
    A layer is run as `edits` has it at the time when the run moves past it.
    """

    def __init__(self, trials: Sequence[Trial], origins: Origins, edits: Mapping[Hashable, Edit]) -> None:
        self._runs = [_TrialRun(trial, edits) for trial in trials]
        self._origins = origins

    def rows(self, layer: Layer, with_taps: bool = True) -> Array:
        """Samples of the layer's input. Ask for layers in order. Two runs sample the same places."""
        inputs = [pair for run in self._runs for pair in run.inputs(layer.key)]
        total = sum(x.output.type.size // x.outputs if with_taps else y.size // x.channels for x, y in inputs)
        share = _MOST_ROWS / total
        rows = np.concatenate(
            [sample_rows(*pair, share, seed, with_taps) for seed, pair in enumerate(inputs)]
        )
        if not np.isfinite(rows).all():
            name = name_of(layer.node, self._origins)
            raise BadValueError(
                f"on the calibration data, the input of the layer {name} holds NaN or infinity",
                where=layer.node.where,
                fix="calibrate on inputs for which the program gives finite results",
            )
        return rows

    def finish(self) -> None:
        """Runs the rest, which raises if one of the program's own checks fails on the data."""
        for run in self._runs:
            run.advance(None)


class _TrialRun:
    """A live value has an array for each batch, or just one if it is the same for all."""

    def __init__(self, trial: Trial, edits: Mapping[Hashable, Edit]) -> None:
        graph = trial.graph
        self._edits = edits
        self._layers = {layer.node: layer for layer in find_layers(graph) if not layer.is_nested}
        self._ahead = {layer.key: layer for layer in reversed(self._layers.values())}
        self._pending = deque(graph.nodes)
        self._last_reader = {x: node for node in graph.nodes for x in node.operands}
        inputs = zip(*trial.batches, strict=True)
        self._live: dict[Value, Sequence[Array]] = dict(zip(graph.parameters, inputs, strict=True))

    def inputs(self, key: Hashable) -> list[tuple[Layer, Array]]:
        """Empty if this specialisation has no such layer left."""
        if (layer := self._ahead.get(key)) is None:
            return []
        self.advance(layer.node)
        return [(layer, x) for x in self._live[layer.input]]

    def advance(self, stop: Node | None) -> None:
        while self._pending and self._pending[0] is not stop:
            node = self._pending.popleft()
            self._live.update(zip(node.results, zip(*self._results(node), strict=True), strict=True))
            for x in (*node.operands, *node.results):
                if self._last_reader.get(x, node) is node:
                    self._live.pop(x, None)

    def _results(self, node: Node) -> list[tuple[Array, ...]]:
        operands = [self._live[x] for x in node.operands]
        if layer := self._layers.get(node):
            self._ahead.pop(layer.key, None)
            edit = self._edits.get(layer.key) or Edit(layer.weights)
            if not layer.is_grouped:
                return [(y,) for y in _outputs(layer, edit, self._live[layer.input])]
            operands[layer.side] = [edit.weights.array]
        batches = range(max(map(len, operands), default=1))
        return [evaluate_node(node, [x[batch % len(x)] for x in operands]) for batch in batches]


def _outputs(layer: Layer, edit: Edit, inputs: Sequence[Array]) -> Iterator[Array]:
    """This is most of the work, and the reference would do it in double precision."""
    read = slice(None) if edit.unread is None else ~edit.unread
    matrix = matrix_of(layer, edit.weights)[read]
    for x in inputs:
        with np.errstate(all="ignore"):
            y = sample_rows(layer, x, share=1, seed=0)[:, read] @ matrix
            y += 0 if edit.shift is None else edit.shift
            y = y.astype(x.dtype, copy=False)
        yield (y if layer.side else y.T).reshape(layer.output.shape)
