"""Shares the sparsity between the layers, and chooses the neurons, channels and heads to remove."""

import math
from collections.abc import Hashable, Sequence
from typing import Final

import numpy as np

from tensorweld.compress.layers import Layer
from tensorweld.compress.pruning.fitting import LayerwiseRun
from tensorweld.compress.pruning.matrices import along_columns, along_rows, matrix_of
from tensorweld.compress.pruning.refit import LayerInputs, Ranking, normalised, rank, readers
from tensorweld.compress.pruning.tracks import Track, Tracks, Units
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array

_LANES: Final = 16
_FEW: Final = (1, 2, 4, 8)
_AT_THE_ENDS: Final = 2


def shares_of_zeros(layers: Sequence[Layer], sparsity: float) -> list[float]:
    """Each layer keeps weights in proportion to its channels plus its outputs, and not to their product.

    So small layers stay denser. The first and the last, whose errors no other layer absorbs, keep more.
    """
    sizes = np.array([layer.weights.type.size for layer in layers], float)
    claims = np.array([layer.channels + layer.outputs for layer in layers], float)
    claims[[0, -1]] *= _AT_THE_ENDS
    is_whole = np.zeros(len(layers), bool)
    while not is_whole.all():
        rate = ((1 - sparsity) * sizes.sum() - sizes[is_whole].sum()) / claims[~is_whole].sum()
        if not (filled := ~is_whole & (rate * claims >= sizes)).any():
            return [
                0.0 if whole else float(x)
                for whole, x in zip(is_whole, 1 - rate * claims / sizes, strict=True)
            ]
        is_whole |= filled
    return [0.0] * len(layers)


def unread_rows(
    graph: Graph, layers: Sequence[Layer], plain: Sequence[Layer], sparsity: float, run: LayerwiseRun | None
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
    rankings = _by_effect(reading, tracks, units, run) if run else _by_magnitude(plain, tracks, units)
    is_removed = np.zeros(tracks.count, bool)
    for group, ranking, count in zip(units.groups, rankings, budget.counts(rankings), strict=True):
        is_removed[group[ranking.order[:-count]]] = True
    masks = {layer.key: is_removed[row_units(layer, tracks, units)] for layer in reading}
    return {key: mask for key, mask in masks.items() if mask.any()}


def row_units(layer: Layer, tracks: Tracks, units: Units) -> Array:
    """The unit that each row of the layer's matrix reads."""
    track = tracks.reads[layer.node]
    return along_rows(layer, track, units.of(track))


class Budget:
    """Decides how many units each group keeps."""

    def __init__(self, layers: Sequence[Layer], tracks: Tracks, units: Units, sparsity: float) -> None:
        """Raises if the sparsity is out of reach."""
        self._sparsity = sparsity
        self._sizes = np.array([len(group) for group in units.groups])
        # For each layer and group, the share of the layer's rows, or columns, that one unit has.
        self._rows = np.array([_shares(units, tracks.reads.get(x.node)) for x in layers])
        self._columns = np.array([_shares(units, tracks.writes.get(x.node)) for x in layers])
        weights = np.array([x.weights.type.size for x in layers], float)
        work = weights * [x.output.type.size / x.outputs for x in layers]
        self._weights, self._work = weights / weights.sum(), work / work.sum()
        self._widths = np.ones_like(self._sizes)
        for track in tracks.writes.values():
            for group, width in units.groups_in(track).items():
                self._widths[group] = max(self._widths[group], width)
        if (most := self._removed(np.ones_like(self._sizes))) < sparsity:
            raise ArgumentError(
                f"removing channels cannot reach a sparsity of {sparsity:g}: "
                f"at most {math.floor(most * 1000) / 1000:g} of this program's weights can go that way",
                fix='ask for less, or use the structure "blocks" or "unstructured"',
            )

    def counts(self, rankings: Sequence[Ranking]) -> Array:
        """Keeps taking the step down that adds the least error for the weights and work it saves."""
        curves = [_curve(ranking.costs) for ranking in rankings]
        counts = self._sizes.copy()
        while (needed := self._sparsity - self._removed(counts)) > 1e-12:
            fewer = np.array(list(map(_next_count, counts.tolist(), self._widths.tolist())))
            costs = np.array([x[after] - x[now] for x, now, after in zip(curves, counts, fewer, strict=True)])
            weights, work = self._savings(counts, fewer)
            useful = (weights + work) * np.minimum(1, needed / np.maximum(weights, 1e-30))
            prices = np.where(fewer < counts, costs / np.maximum(useful, 1e-30), np.inf)
            counts[prices.argmin()] = fewer[prices.argmin()]
        return counts

    def _left(self, counts: Array) -> tuple[Array, Array]:
        gone = self._sizes - counts
        return 1 - self._rows @ gone, 1 - self._columns @ gone

    def _removed(self, counts: Array) -> float:
        rows, columns = self._left(counts)
        return 1 - float(self._weights @ (rows * columns))

    def _savings(self, counts: Array, fewer: Array) -> tuple[Array, Array]:
        """The shares of the weights and of the work that each group's step would save."""
        rows, columns = (x[:, None] for x in self._left(counts))
        step = counts - fewer
        saved = rows * columns - (rows - self._rows * step) * (columns - self._columns * step)
        return self._weights @ saved, self._work @ saved


def _shares(units: Units, track: Track | None) -> Array:
    shares = np.zeros(len(units.groups))
    if track:
        for group, width in units.groups_in(track).items():
            shares[group] = width / len(track.labels)
    return shares


def _curve(costs: Array) -> Array:
    """The error for each count that is kept. It climbs steeply as the last of what a group carries goes."""
    left = np.concatenate([[0], np.cumsum(costs[::-1])])
    return np.asarray(-left[-1] * np.log(np.maximum(left / (left[-1] or 1), 1e-30)))


def _next_count(count: int, width: int) -> int:
    """The next smaller one that fills whole vectors, or is a small power of two."""
    step = _LANES // math.gcd(_LANES, width)
    return max((count - 1) // step * step, *(few for few in _FEW if few < count or few == 1))


def _by_effect(layers: Sequence[Layer], tracks: Tracks, units: Units, run: LayerwiseRun) -> list[Ranking]:
    """A group is ranked once its last reader has been seen, so that few covariances are held at a time."""
    read = {layer: units.groups_in(tracks.reads[layer.node]) for layer in layers}
    last = {group: layer for layer in layers for group in read[layer]}
    found: dict[int, list[LayerInputs]] = {group: [] for group in last}
    rankings = {}
    for layer in filter(read.get, layers):
        # A convolution's taps count as more outputs of the same channels, which keeps the matrices small.
        weights = matrix_of(layer).reshape(-1, layer.channels, layer.outputs).swapaxes(0, 1)
        own = row_units(layer, tracks, units)[: layer.channels]
        parts = readers(own, run.rows(layer, with_taps=False), weights.reshape(layer.channels, -1))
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
