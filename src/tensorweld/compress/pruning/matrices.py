"""A layer as one matrix product: rows of inputs times a matrix of weights, with a window's taps as inputs."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from tensorweld.compress.layers import Layer, find_layers, name_of
from tensorweld.compress.pruning.tracks import Track
from tensorweld.compress.source import Trial
from tensorweld.errors import BadValueError
from tensorweld.formats.source import Origins
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, Axes, DType, other_axes, pick
from tensorweld.passes.rewrite import rewrite
from tensorweld.reference.evaluate import evaluate_node
from tensorweld.reference.movement import broadcast
from tensorweld.reference.reduction import input_windows


def is_grouped(layer: Layer) -> bool:
    op = layer.convolution
    return op is not None and max(op.feature_groups, op.batch_groups) > 1


def matrix_of(layer: Layer, weights: ops.Constant | None = None) -> Array:
    """In single or double precision, whichever holds the weights exactly."""
    return _widened(layer, _as_matrix(layer, (weights or layer.weights).array))


def weights_from(layer: Layer, matrix: Array) -> Array:
    """The inverse of `matrix_of`."""
    order, type = _order(layer), layer.weights.type
    array = matrix.reshape(pick(type.shape, order)).transpose(np.argsort(order))
    return np.ascontiguousarray(array, type.dtype.numpy)


def along_rows(layer: Layer, track: Track, values: Array) -> Array:
    """Takes a value for each index along an axis of the weights, and gives that of each row of the matrix."""
    return _spread(layer, track, values, _order(layer)[: _depth(layer)])


def along_columns(layer: Layer, track: Track, values: Array) -> Array:
    return _spread(layer, track, values, _order(layer)[_depth(layer) :])


def output_axes(layer: Layer) -> Axes:
    """Those of the result that the matrix's columns run along."""
    count, rank = layer.weights.type.rank - _depth(layer), layer.output.rank
    return tuple(range(rank - count, rank) if layer.side else range(count))


def over_output(layer: Layer, values: Array) -> Array:
    """A value for each column, shaped to broadcast against the result."""
    axes = output_axes(layer)
    return values.reshape([size if axis in axes else 1 for axis, size in enumerate(layer.output.shape)])


def sample_rows(layer: Layer, x: Array, share: float, seed: int, with_taps: bool = True) -> Array:
    """This share of the rows of an input. The same seed picks the same places."""
    if (op := layer.convolution) and with_taps:
        window = layer.weights.type.shape[:-2]
        views = input_windows(x, window, op.sliding).squeeze((0, len(window) + 1))
        inner = (*range(len(window)), views.ndim - 1)
    else:
        views, inner = x, layer.channel_axes
    places = other_axes(views.ndim, inner)
    views = views.transpose(places + inner)[None]
    shape = views.shape[: 1 + len(places)]
    count = math.prod(shape)
    if share < 1:
        chosen = np.random.default_rng(seed).choice(count, math.ceil(share * count), replace=False)
        views, count = views[np.unravel_index(chosen, shape)], len(chosen)
    return _widened(layer, views).reshape(count, -1)


def _widened(layer: Layer, array: Array) -> Array:
    return np.ascontiguousarray(array, np.float64 if layer.output.dtype is DType.F64 else np.float32)


def _summed(layer: Layer) -> Axes:
    op = layer.node.op
    if isinstance(op, ops.Dot):
        return (op.lhs_contract, op.rhs_contract)[layer.side]
    return tuple(range(layer.weights.type.rank - 1))


def _depth(layer: Layer) -> int:
    return len(_summed(layer))


def _order(layer: Layer) -> Axes:
    return _summed(layer) + other_axes(layer.weights.type.rank, _summed(layer))


def _as_matrix(layer: Layer, weights: Array) -> Array:
    return weights.transpose(_order(layer)).reshape(-1, layer.outputs)


def _spread(layer: Layer, track: Track, values: Array, axes: Axes) -> Array:
    lined_up = values.reshape([-1 if axis == track.axis else 1 for axis in axes])
    return np.broadcast_to(lined_up, pick(layer.weights.type.shape, axes)).reshape(-1)


# Puts new weights, and shifts of their outputs, into a graph. No shape changes.


@dataclass(frozen=True, slots=True)
class Edit:
    """What becomes of a layer, in whichever specialisation of its program."""

    weights: ops.Constant
    shift: Array | None = None  # Added to each output.
    unread: Array | None = None  # Marks the matrix's rows that are zero so that their channels can go.
    error: float | None = None


def edited(
    graph: Graph, layers: Sequence[Layer], edits: Mapping[Hashable, Edit]
) -> tuple[Graph, dict[Node, Node]]:
    """The new graph, and each layer's node in it. A shift joins the layer's bias, if it has one."""
    by_node, biases = {layer.node: layer for layer in layers}, find_biases(graph, layers)
    with_bias = {layer for layer, _ in biases.values()}
    moved: dict[Node, Node] = {}

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if layer := by_node.get(node):
            edit = edits.get(layer.key)
            if edit:
                operands[layer.side] = b.add(edit.weights)
            y = b.add(node.op, *operands)
            moved[node] = b.nodes[-1]
            return [shifted(b, layer, y, edit.shift) if edit and layer not in with_bias else y]
        if node in biases:
            layer, bias = biases[node]
            if (edit := edits.get(layer.key)) and edit.shift is not None:
                return [shifted(b, layer, operands[node.operands.index(layer.output)], bias + edit.shift)]
        return None

    return rewrite(graph, rule), moved


def shifted(b: Builder, layer: Layer, y: Value, shift: Array | None) -> Value:
    if shift is None:
        return y
    axes = output_axes(layer)
    constant = b.constant(shift.reshape(pick(y.shape, axes)).astype(y.dtype.numpy))
    return b.apply(Fn.ADD, y, b.broadcast(constant, y.shape, axes))


def find_biases(graph: Graph, layers: Sequence[Layer]) -> dict[Node, tuple[Layer, Array]]:
    """The sums of a layer's result, which nothing else reads, and a constant for each of its outputs."""
    users = Counter([*graph.results, *(x for node in graph.nodes for x in node.operands)])
    outputs = {layer.output: layer for layer in layers if users[layer.output] == 1}
    found = {}
    for node in graph.nodes:
        if node.op == ops.Apply(Fn.ADD):
            for y, other in (node.operands, node.operands[::-1]):
                if y in outputs and (bias := _per_output(outputs[y], other)) is not None:
                    found[node] = outputs[y], bias
    return found


def _per_output(layer: Layer, x: Value) -> Array | None:
    """For a constant of the result's shape that varies only from output to output, the value at each."""
    source = x.operands[0] if isinstance(x.op, ops.Broadcast) else x
    if not isinstance(source.op, ops.Constant):
        return None
    axes = x.op.axes if isinstance(x.op, ops.Broadcast) else tuple(range(x.rank))
    shape = over_output(layer, np.empty(layer.outputs)).shape
    if any(size > shape[axis] for size, axis in zip(source.shape, axes, strict=True)):
        return None
    return broadcast(ops.Broadcast(shape, axes), source.op.array).astype(np.float64).reshape(-1)


# Runs a program on all its calibration data together, stopping at each layer.
#
# So a layer can be pruned before those after it have run, and the whole costs one pass over the data.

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
