"""Runs a program on all its calibration data together, stopping at each layer.

So a layer can be pruned before those after it have run, and the whole costs one pass over the data.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Final

import numpy as np

from tensorweld.compress.calibration import Trial
from tensorweld.compress.layers import Layer, find_layers, name_of
from tensorweld.compress.pruning.edits import Edit
from tensorweld.compress.pruning.matrices import is_grouped, matrix_of, sample_rows
from tensorweld.errors import BadValueError
from tensorweld.frontends.origins import Origins
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.types import Array
from tensorweld.reference.evaluate import evaluate_node

_MOST_ROWS: Final = 16384  # Of one layer's input.


class Walk:
    """A layer is run as `edits` has it at the time when the walk moves past it."""

    def __init__(self, trials: Sequence[Trial], origins: Origins, edits: Mapping[Hashable, Edit]) -> None:
        self._runs = [_Run(trial, edits) for trial in trials]
        self._origins = origins

    def rows(self, layer: Layer, with_taps: bool = True) -> Array:
        """Samples of the layer's input. Ask for layers in order. Two walks sample the same places."""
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


class _Run:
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
            if not is_grouped(layer):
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
