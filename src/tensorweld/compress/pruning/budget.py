"""Shares the sparsity that was asked for between the layers."""

import math
from collections.abc import Sequence
from typing import Final

import numpy as np

from tensorweld.compress.layers import Layer
from tensorweld.compress.pruning.ranking import Ranking
from tensorweld.compress.pruning.tracks import Track, Tracks
from tensorweld.compress.pruning.units import Units
from tensorweld.errors import ArgumentError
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
