"""Follows each output channel of each layer to every place that reads it.

A value has at most one tracked axis, with a label for each index along it. Where an op needs two indices to
stay or go together, as a residual sum does, their labels are coupled. Where it needs them all, as a softmax
does, they are held. Splitting an axis couples what lands in one slice of the outer part, and that is how
attention heads and the groups of a group norm become units.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from tensorweld.formats.importing import Constants
from tensorweld.ir import ops
from tensorweld.ir.axes import operand_axes, result_axis
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.sizes import Size, is_symbolic, multiple_of, same
from tensorweld.ir.types import Array

_UNMADE: Final = "they are combined with values that no layer makes"
_CROSSED: Final = "they meet another layer's channels along a different axis"
_MIXED: Final = "they are normalised or reduced together, as by a softmax or a layer norm"


@dataclass(frozen=True, slots=True)
class Track:
    axis: int
    labels: Array

    def along(self, axis: int) -> "Track":
        return Track(axis, self.labels)


class Tracks:
    """`weights` gives, for each layer, the position of its weights among its operands."""

    def __init__(self, graph: Graph, weights: Mapping[Node, int]) -> None:
        self.values: dict[Value, Track] = {}
        self.reads: dict[Node, Track] = {}  # The axes in these two are those of the layer's weights.
        self.writes: dict[Node, Track] = {}
        self.cuts: dict[tuple[Node, int], Track] = {}  # Other operands that lose entries, such as biases.
        self.count = 1  # Label 0 is for what no layer makes.
        self.coupled: list[tuple[Array, Array]] = []
        self.held: list[tuple[Array, str]] = [(np.zeros(1, int), _UNMADE)]
        self.constants = Constants()
        for node in graph.nodes:
            if node in weights:
                track = self._layer(node, weights[node])
            else:
                track = self._follow(node) if any(x in self.values for x in node.operands) else None
            if track:
                self.values.update(dict.fromkeys(node.results, track))
        self._hold(graph.results, "they are a result of the program")

    def _hold(self, values: Sequence[Value], reason: str) -> Track | None:
        self.held += [(self.values[x].labels, reason) for x in values if x in self.values]
        return None

    def _layer(self, node: Node, position: int) -> Track | None:
        op, weights, x = node.op, node.operands[position], node.operands[1 - position]
        if isinstance(op, ops.Dot):
            sides = op.lhs_contract, op.rhs_contract
            summed = dict(zip(sides[1 - position], sides[position], strict=True))
            outputs = [(axis, result_axis(node, position, axis)) for axis in range(weights.rank)]
        else:
            assert isinstance(op, ops.Convolution)
            if max(op.feature_groups, op.batch_groups) > 1:
                return self._grouped(node, op)
            summed, outputs = {x.rank - 1: x.rank - 2}, [(x.rank - 1, x.rank - 1)]
        if (track := self.values.get(x)) and track.axis in summed:
            self.reads[node] = track.along(summed[track.axis])
        else:
            self._hold([x], _CROSSED)
        for axis, output_axis in outputs:
            if output_axis is not None and (size := weights.shape[axis]) > 1:
                self.writes[node] = Track(axis, np.arange(self.count, self.count + size))
                self.count += size
                return self.writes[node].along(output_axis)
        return None

    def _grouped(self, node: Node, op: ops.Convolution) -> Track | None:
        """A depthwise convolution passes its channels on."""
        x, weights = node.operands
        track = self.values.get(x)
        if not track or track.axis != x.rank - 1 or op.feature_groups != x.shape[-1]:
            return self._hold([x], "a grouped convolution reads them")
        self.writes[node] = Track(track.axis, track.labels.repeat(weights.shape[-1] // op.feature_groups))
        return self.writes[node]

    def _follow(self, node: Node) -> Track | None:
        position = next(at for at, x in enumerate(node.operands) if x in self.values)
        x, op = node.operands[position], node.op
        track = self.values[x]
        axis = result_axis(node, position, track.axis)
        match op:
            case ops.Concatenate() if op.axis == track.axis:
                return self._concatenate(node, op.axis)
            case ops.Reshape():
                return self._reshape(x, op, track)
            case ops.Slice() if op.strides[track.axis] == 1 and node.results[0].shape[track.axis] > 1:
                return Track(track.axis, track.labels[op.starts[track.axis] : op.limits[track.axis]])
            case ops.Dot() if axis is None or (
                axis >= len(op.lhs_batch) and all(each in self.values for each in node.operands)
            ):
                return self._hold(node.operands, "a product that is not a layer uses them, as inside a head")
            case _ if axis is not None:
                return self._join(node, track.along(axis))
            case ops.Reduce() | ops.ReduceWindow():
                return self._hold(node.operands, _MIXED)
        return self._hold(node.operands, f"an op ({type(op).__name__}) depends on their positions")

    def _join(self, node: Node, track: Track) -> Track | None:
        """`track` is that of the results. All the operands that run along its axis must lose the same."""
        axes = {at: k for at, k in enumerate(operand_axes(node, track.axis) or ()) if k is not None}
        for position, axis in axes.items():
            x = node.operands[position]
            if x not in self.values and not self._can_cut(x, axis):
                return self._hold(node.operands, _UNMADE)
            if x in self.values and self.values[x].axis != axis:
                return self._hold(node.operands, _CROSSED)
        for position, axis in axes.items():
            if (other := self.values.get(node.operands[position])) is None:
                self.cuts[node, position] = track.along(axis)
            elif other.labels is not track.labels:
                self.coupled.append((other.labels, track.labels))
        return track

    def _can_cut(self, x: Value, axis: int) -> bool:
        if x.node and isinstance(x.op, ops.Broadcast):
            (inner,) = operand_axes(x.node, axis) or ()
            return inner is None or self._can_cut(x.operands[0], inner)
        return isinstance(x.op, ops.Constant) or self.constants.evaluate(x) is not None

    def _concatenate(self, node: Node, axis: int) -> Track | None:
        tracks = [self.values.get(x) or Track(axis, np.zeros(x.shape[axis], int)) for x in node.operands]
        if any(track.axis != axis for track in tracks):
            return self._hold(node.operands, _CROSSED)
        return Track(axis, np.concatenate([track.labels for track in tracks]))

    def _reshape(self, x: Value, op: ops.Reshape, track: Track) -> Track | None:
        """Finds the new axis that holds the old one's outermost part. Steps and spans are in elements."""
        old_step = math.prod(x.shape[track.axis + 1 :])
        for axis, size in enumerate(op.shape):
            step, new_step = _without_symbols(old_step, math.prod(op.shape[axis + 1 :]))
            if is_symbolic((step, new_step, size)):
                continue
            span, coarser, finer = step * len(track.labels), max(step, new_step), min(step, new_step)
            if new_step < span and not (new_step * size % span or span % coarser or coarser % finer):
                slices = track.labels.reshape(-1, coarser // step)
                if coarser > step:
                    self.coupled.append((track.labels, slices[:, 0].repeat(coarser // step)))
                return Track(axis, np.tile(slices[:, 0].repeat(coarser // new_step), new_step * size // span))
        return self._hold([x], "a reshape cuts across them")


def _without_symbols(x: int, y: int) -> tuple[int, int]:
    """Two ints in the same ratio, if there are such."""
    if isinstance(x, Size) and same(x * multiple_of(y), y * multiple_of(x)):
        return multiple_of(x), multiple_of(y)
    return x, y


class Units:
    """A unit is channels that stay or go together, and is named by the least of their labels.

    A group is the units that pass through the same values. Any units of a group can stand in for each other
    as far as shapes go, and no axis is empty while each group keeps one.
    """

    def __init__(self, tracks: Tracks) -> None:
        self._unit = _components(tracks.count, tracks.coupled)
        self.reasons: dict[int, str] = {}  # Why a unit must stay.
        for labels, reason in reversed(tracks.held):
            self.reasons.update(dict.fromkeys(self._unit[labels].tolist(), reason))
        is_free = np.zeros(tracks.count, bool)
        for track in tracks.reads.values():
            is_free[self.of(track)] = True
        is_free[list(self.reasons)] = False
        free = np.flatnonzero(is_free)
        kinds = self._kinds(tracks)[free]
        self.groups: list[Array] = [free[kinds == kind] for kind in dict.fromkeys(kinds.tolist())]
        self._group = np.full(tracks.count, -1)
        for number, members in enumerate(self.groups):
            self._group[members] = number

    def of(self, track: Track) -> Array:
        """The unit at each index."""
        return np.asarray(self._unit[track.labels])

    def groups_in(self, track: Track) -> dict[int, int]:
        """For each group that the track holds, how many indices one of its units takes."""
        numbers, counts = np.unique(self._group[self.of(track)], return_counts=True)
        pairs = zip(numbers.tolist(), counts.tolist(), strict=True)
        return {number: count // len(self.groups[number]) for number, count in pairs if number >= 0}

    def _kinds(self, tracks: Tracks) -> Array:
        """Equal for units that every value holds equally often."""
        kinds, unused = np.zeros(tracks.count, int), 1
        for track in {id(track.labels): track for track in tracks.values.values()}.values():
            units, counts = np.unique(self.of(track), return_counts=True)
            refined = np.unique(kinds[units] * (counts.max() + 1) + counts, return_inverse=True)[1]
            kinds[units] = unused + refined
            unused += int(refined.max()) + 1
        return kinds


def _components(count: int, coupled: list[tuple[Array, Array]]) -> Array:
    parents = list(range(count))

    def root(label: int) -> int:
        while parents[label] != label:
            parents[label] = parents[parents[label]]
            label = parents[label]
        return label

    for left, right in coupled:
        for pair in zip(left.tolist(), right.tolist(), strict=True):
            low, high = sorted(map(root, pair))
            parents[high] = low
    return np.array([root(label) for label in range(count)])
