"""Chooses the neurons, channels and heads to remove."""

from collections.abc import Hashable, Sequence

import numpy as np

from tensorweld.compress.layers import Layer
from tensorweld.compress.pruning.algebra import normalised
from tensorweld.compress.pruning.budget import Budget
from tensorweld.compress.pruning.matrices import along_columns, along_rows, matrix_of
from tensorweld.compress.pruning.ranking import Ranking, Reader, rank, readers
from tensorweld.compress.pruning.tracks import Tracks
from tensorweld.compress.pruning.units import Units
from tensorweld.compress.pruning.walk import Walk
from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array


def unread_rows(
    graph: Graph, layers: Sequence[Layer], plain: Sequence[Layer], sparsity: float, walk: Walk | None
) -> dict[Hashable, Array]:
    """For the layers that lose inputs, a mask of their matrices' rows. Only the plain ones may shrink."""
    tracks = Tracks(graph, {layer.node: layer.side for layer in plain})
    units = Units(tracks)
    if not units.groups:
        reasons = "; ".join(dict.fromkeys(units.reasons[x] for x in sorted(units.reasons) if x))
        raise UnsupportedError(
            f"no layer's channels can be removed: {reasons or 'no layer feeds another'}",
            fix='use the structure "blocks" or "unstructured"',
        )
    budget = Budget(layers, tracks, units, sparsity)
    reading = [layer for layer in plain if layer.node in tracks.reads]
    rankings = _by_effect(reading, tracks, units, walk) if walk else _by_magnitude(plain, tracks, units)
    is_removed = np.zeros(tracks.count, bool)
    for group, ranking, count in zip(units.groups, rankings, budget.counts(rankings), strict=True):
        is_removed[group[ranking.order[:-count]]] = True
    masks = {layer.key: is_removed[row_units(layer, tracks, units)] for layer in reading}
    return {key: mask for key, mask in masks.items() if mask.any()}


def row_units(layer: Layer, tracks: Tracks, units: Units) -> Array:
    """The unit that each row of the layer's matrix reads."""
    track = tracks.reads[layer.node]
    return along_rows(layer, track, units.of(track))


def _by_effect(layers: Sequence[Layer], tracks: Tracks, units: Units, walk: Walk) -> list[Ranking]:
    """A group is ranked once its last reader has been seen, so that few covariances are held at a time."""
    read = {layer: units.groups_in(tracks.reads[layer.node]) for layer in layers}
    last = {group: layer for layer in layers for group in read[layer]}
    found: dict[int, list[Reader]] = {group: [] for group in last}
    rankings = {}
    for layer in filter(read.get, layers):
        # A convolution's taps count as more outputs of the same channels, which keeps the matrices small.
        weights = matrix_of(layer).reshape(-1, layer.channels, layer.outputs).swapaxes(0, 1)
        own = row_units(layer, tracks, units)[: layer.channels]
        parts = readers(own, walk.rows(layer, with_taps=False), weights.reshape(layer.channels, -1))
        for group in read[layer]:
            found[group] += [part.only(units.groups[group]) for part in parts]
            if last[group] is layer:
                rankings[group] = rank(found.pop(group), len(units.groups[group]))
    return [rankings[group] for group in range(len(units.groups))]


def _by_magnitude(layers: Sequence[Layer], tracks: Tracks, units: Units) -> list[Ranking]:
    """A unit is as large as the weights that make it, times those that read it."""
    sizes, scores = np.zeros(tracks.count), np.zeros(tracks.count)
    gains = _gains(layers, tracks)
    for layer in layers:
        squares = np.square(normalised(matrix_of(layer))[0])
        if layer.node in tracks.reads:
            rows = row_units(layer, tracks, units)
            scores += np.bincount(rows, _layer_shares(sizes[rows] * squares.sum(axis=1)), tracks.count)
        if track := tracks.writes.get(layer.node):
            columns = along_columns(layer, track, units.of(track))
            made = squares.sum(axis=0) * along_columns(layer, track, gains[layer.node]) ** 2
            sizes += np.bincount(columns, _layer_shares(made) * len(made), tracks.count)
    return [Ranking.of(scores[group]) for group in units.groups]


def _layer_shares(sizes: Array) -> Array:
    return np.asarray(sizes / (sizes.sum() or 1))


def _gains(layers: Sequence[Layer], tracks: Tracks) -> dict[Node, Array]:
    """What each layer's channels are multiplied by straight afterwards, as by a batch norm."""
    gains = {x.node: np.ones(len(tracks.writes[x.node].labels)) for x in layers if x.node in tracks.writes}
    makers = {node.results[0]: node for node in gains}
    for (node, position), track in tracks.cuts.items():
        if not isinstance(node.op, ops.Apply) or node.op.fn.arity != 2:
            continue
        if (maker := makers.get(node.operands[1 - position])) is None:
            continue
        makers[node.results[0]] = maker
        x, fn = node.operands[position], node.op.fn
        scale = tracks.constants.evaluate(x.operands[0] if isinstance(x.op, ops.Broadcast) else x)
        if scale is not None and scale.size == len(track.labels) and np.isfinite(scale).all():
            factor = scale.astype(np.float64).reshape(-1)
            if fn is Fn.MULTIPLY or (fn is Fn.DIVIDE and position and factor.all()):
                gains[maker] *= factor if fn is Fn.MULTIPLY else 1 / factor
    return gains
