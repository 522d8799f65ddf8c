"""Takes out the channels that no layer reads any more, from every value and constant that holds them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorweld.compress.pruning.tracks import Track, Tracks, source_axis
from tensorweld.compress.pruning.units import Units
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Op, Value
from tensorweld.ir.types import Array, Shape


class Shrinker:
    """`is_kept` has an entry for each unit."""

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
        if isinstance(x.op, ops.Broadcast):
            shape = tuple(int(masks[at].sum()) if at in masks else size for at, size in enumerate(x.shape))
            inner = {at: kept for axis, kept in masks.items() if (at := source_axis(x, axis)) is not None}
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
            case ops.Broadcast() | ops.Reshape():
                return replace(op, shape=_with(op.shape, track.axis, int(self._kept(track).sum())))
            case ops.Slice():
                kept, axis = self._kept(tracks[node.operands[0]]), track.axis
                start, limit = (int(kept[: ends[axis]].sum()) for ends in (op.starts, op.limits))
                return replace(op, starts=_with(op.starts, axis, start), limits=_with(op.limits, axis, limit))
            case ops.Convolution() if op.feature_groups > 1:
                return replace(op, feature_groups=operands[0].shape[-1])
        return op


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
