"""Applies the edits to one specialisation of a program, and says what became of each layer."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tensorweld.compress.layers import Layer, find_layers, isolated
from tensorweld.compress.pruning.channels import row_units
from tensorweld.compress.pruning.matrices import Edit, output_axes, over_output
from tensorweld.compress.pruning.tracks import Track, Tracks, Units
from tensorweld.compress.source import Change, Compressed
from tensorweld.ir import ops
from tensorweld.ir.axes import operand_axes, resized, with_entry
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Op, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, pick
from tensorweld.passes.dead_code import remove_dead_code
from tensorweld.passes.rewrite import rewrite
from tensorweld.reference.movement import broadcast


def with_zeros(edits: Mapping[Hashable, Edit], graph: Graph) -> Compressed:
    layers = find_layers(graph)
    result, nodes = edited(graph, layers, edits)
    changes = []
    for layer in layers:
        new, edit = Layer(nodes[layer.node], layer.side, layer.is_nested), edits.get(layer.key)
        share = 1 - np.count_nonzero(new.weights.array) / new.weights.type.size
        how = f"{share:.1%} zeros" if share else "refitted" if edit else "dense"
        changes.append(Change(layer.node, how, partial(_alone, new, edit.shift) if edit else None))
    return Compressed(remove_dead_code(result), changes)


def with_fewer_channels(edits: Mapping[Hashable, Edit], graph: Graph) -> Compressed:
    """A unit goes only if all its readers ignore it, so the result is right whatever this graph's form."""
    layers = find_layers(graph)
    graph, nodes = edited(graph, layers, edits)
    plain = {layer: Layer(nodes[layer.node], layer.side, False) for layer in plain_layers(layers)}
    tracks = Tracks(graph, {layer.node: layer.side for layer in plain.values()})
    units = Units(tracks)
    read = [(new, edits.get(old.key)) for old, new in plain.items() if new.node in tracks.reads]
    shrinker = Shrinker(tracks, units, _kept_units(read, tracks, units))
    result = shrinker.shrunk(graph)
    changes = []
    for layer in layers:
        if layer not in plain:
            why = "it is in a loop or a branch" if layer.is_nested else "its weights are used more than once"
            changes.append(Change(layer.node, f"unchanged: {why}", None))
            continue
        node = plain[layer].node
        written = units.of(tracks.writes[node]).tolist() if node in tracks.writes else []
        reason = next((units.reasons[unit] for unit in written if unit in units.reasons), None)
        new = Layer(shrinker.nodes[node], layer.side, False)
        changes.append(_change(layer, new, edits.get(layer.key), reason))
    return Compressed(remove_dead_code(result), changes)


def plain_layers(layers: Sequence[Layer]) -> list[Layer]:
    """Those that run once, on one input that can be watched."""
    uses = Counter(layer.key for layer in layers)
    return [layer for layer in layers if not layer.is_nested and uses[layer.key] == 1]


def _kept_units(readers: Sequence[tuple[Layer, Edit | None]], tracks: Tracks, units: Units) -> Array:
    is_read, is_kept = np.zeros(tracks.count, bool), np.ones(tracks.count, bool)
    for layer, edit in readers:
        rows = row_units(layer, tracks, units)
        is_read[rows if edit is None or edit.unread is None else rows[~edit.unread]] = True
    for group in units.groups:
        if is_read[group].any():
            is_kept[group] = is_read[group]
    return is_kept


def _change(old: Layer, new: Layer, edit: Edit | None, reason: str | None) -> Change:
    sizes = [("inputs", old.channels, new.channels), ("outputs", old.outputs, new.outputs)]
    notes = [f"{what} {before} -> {after}" for what, before, after in sizes if after < before]
    how = ", ".join(notes) or ("refitted" if edit else "unchanged")
    if reason and new.outputs == old.outputs:
        how += f"; outputs stay: {reason}"
    shift = edit.shift if edit and new.outputs == old.outputs else None
    alone = partial(_alone, new, shift) if edit or notes else None
    return Change(old.node, how, alone, edit.error if edit else 0.0)


def _alone(layer: Layer, shift: Array | None) -> Graph:
    b = Builder()
    return b.finish([shifted(b, layer, isolated(b, layer.node), shift)])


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


class Shrinker:
    """Takes out the channels that no layer reads any more, from every value and constant that holds them.

    `is_kept` has an entry for each unit.
    """

    def __init__(self, tracks: Tracks, units: Units, is_kept: Array) -> None:
        self._tracks, self._units, self._is_kept = tracks, units, is_kept
        self._b = Builder()
        self._new: dict[Value, Value] = {}
        self.nodes: dict[Node, Node] = {}  # The new one for each.

    def shrunk(self, graph: Graph) -> Graph:
        """It keeps the old constants, unused."""
        b = self._b
        self._new.update((x, b.parameter(x.type)) for x in graph.parameters)
        for node in graph.nodes:
            b.where = node.where
            operands = self._operands(node)
            results = b.node(self._op(node, operands), operands, node.regions)
            self._new.update(zip(node.results, results, strict=True))
            self.nodes[node] = b.nodes[-1]
        return b.finish([self._new[x] for x in graph.results])

    def _kept(self, track: Track) -> Array:
        return np.asarray(self._is_kept[self._units.of(track)])

    def _operands(self, node: Node) -> list[Value]:
        tracks, operands = self._tracks, []
        of_weights = [each[node] for each in (tracks.reads, tracks.writes) if node in each]
        for position, x in enumerate(node.operands):
            cut = tracks.cuts.get((node, position))
            cuts = [cut] if cut else of_weights if isinstance(x.op, ops.Constant) else []
            masks = {each.axis: kept for each in cuts if not (kept := self._kept(each)).all()}
            operands.append(self._cut(x, masks) if masks else self._new[x])
        return operands

    def _cut(self, x: Value, masks: dict[int, Array]) -> Value:
        """A value that is constant along these axes, with only the marked indices."""
        if x.node and isinstance(x.op, ops.Broadcast):
            shape = tuple(int(masks[at].sum()) if at in masks else size for at, size in enumerate(x.shape))
            inner = {at: masks[k] for k in masks for at in operand_axes(x.node, k) or () if at is not None}
            (source,) = x.operands
            return self._b.broadcast(
                self._cut(source, inner) if inner else self._new[source], shape, x.op.axes
            )
        array = x.op.array if isinstance(x.op, ops.Constant) else self._tracks.constants.evaluate(x)
        assert array is not None
        for axis, kept in masks.items():
            array = np.compress(kept, array, axis)
        return self._b.constant(array)

    def _op(self, node: Node, operands: Sequence[Value]) -> Op:
        op, tracks = node.op, self._tracks.values
        track = tracks.get(node.results[0]) if node.results else None
        if track is None:
            return op
        match op:
            case ops.Slice():
                before = self._kept(tracks[node.operands[0]])[: op.starts[track.axis]]
                op = replace(op, starts=with_entry(op.starts, track.axis, int(before.sum())))
            case ops.Convolution() if op.feature_groups > 1:
                return replace(op, feature_groups=operands[0].shape[-1])
        return resized(op, track.axis, int(self._kept(track).sum()))
