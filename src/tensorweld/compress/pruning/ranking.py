"""Orders a group's units from the least needed to the most, with the error that each removal adds.

With calibration data this is Optimal Brain Surgeon: a unit costs only what the remaining ones cannot make up
for. So of two that repeat each other, one goes early and the other is then dear.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Final

import numpy as np

from tensorweld.compress.pruning.algebra import centred, damped_covariance, inverse_factor, normalised, parts
from tensorweld.ir.types import Array

_BATCHES: Final = 16


@dataclass(frozen=True, slots=True)
class Ranking:
    order: Array  # Positions in the group.
    costs: Array  # In that order. Only their proportions matter.

    @staticmethod
    def of(scores: Array) -> "Ranking":
        order = np.argsort(scores, kind="stable")
        return Ranking(order, scores[order])


@dataclass(frozen=True, slots=True)
class Reader:
    """Some inputs of a layer."""

    units: Array  # That of each input.
    inverse: Array  # Of the inputs' covariance.
    gram: Array  # weights @ weights.T, over the variance of the layer's output.

    def costs(self, size: int) -> Array:
        each = np.maximum(self.gram.diagonal(), 0) / np.maximum(self.inverse.diagonal(), 1e-30)
        return np.bincount(self.units, each, size)

    def only(self, chosen: Array) -> "Reader":
        """What ranks these units against each other while the rest stay. It numbers them from 0."""
        rows = np.flatnonzero(np.isin(self.units, chosen))
        units = np.searchsorted(chosen, self.units[rows])
        return Reader(units, _block(self.inverse, rows, rows), _block(self.gram, rows, rows))

    def without(self, chosen: Array) -> "Reader":
        """After the chosen units are removed and the others' weights are refitted."""
        gone, rest = np.flatnonzero(chosen[self.units]), np.flatnonzero(~chosen[self.units])
        if not len(gone):
            return self
        link = _block(self.inverse, rest, gone)
        takeover = link @ np.linalg.inv(_block(self.inverse, gone, gone))
        inverse, gram = _block(self.inverse, rest, rest), _block(self.gram, rest, rest)
        inverse -= takeover @ link.T
        change = _block(self.gram, rest, gone) - takeover @ _block(self.gram, gone, gone) / 2
        gram -= np.hstack([takeover, change]) @ np.hstack([change, takeover]).T
        return Reader(self.units[rest], inverse, gram)


def _block(matrix: Array, rows: Array, columns: Array) -> Array:
    if len(columns) < len(rows):
        return matrix.take(columns, 1).take(rows, 0)
    return matrix.take(rows, 0).take(columns, 1)


def readers(units: Array, inputs: Array, weights: Array) -> list[Reader]:
    """Takes [samples, inputs] and [inputs, outputs]."""
    x, weights = centred(inputs)[0], normalised(weights)[0]
    found, total = [], 0.0
    for span in parts(len(units)):
        covariance, gram = damped_covariance(x[:, span]), weights[span] @ weights[span].T
        total += float(np.vdot(covariance, gram))
        factor = inverse_factor(covariance)
        found.append((units[span], factor.T @ factor, gram))
    return [Reader(own, inverse, gram / np.float32(total or 1)) for own, inverse, gram in found]


def rank(readers: Sequence[Reader], size: int) -> Ranking:
    steps = _removals(readers, size, batch=max(1, size // _BATCHES))
    return Ranking(*map(np.array, zip(*steps, strict=True)))


def _removals(readers: Sequence[Reader], size: int, batch: int) -> Iterator[tuple[int, float]]:
    """Each unit with its cost. The matrices are updated once a batch, which is chosen on a short list."""
    left = np.ones(size, bool)
    while left.any():
        readers = [reader.without(~left) for reader in readers]
        costs = _costs(readers, left)
        listed = np.argsort(costs, kind="stable")[: min(2 * batch, left.sum())]
        if batch == 1:
            steps: Iterable[tuple[int, float]] = [(0, costs[listed[0]])]
        else:
            listed.sort()
            short = [reader.only(listed) for reader in readers]
            steps = islice(_removals(short, len(listed), max(1, batch // _BATCHES)), batch)
        for position, cost in steps:
            left[listed[position]] = False
            yield listed[position], cost


def _costs(readers: Sequence[Reader], among: Array) -> Array:
    return np.where(among, sum(reader.costs(len(among)) for reader in readers), np.inf)
