"""The numerics of pruning, from a layer's input covariance. A matrix of weights is [inputs, outputs].

`refitted` makes zeros one input at a time, each passing its error on to the inputs that follow, as in
SparseGPT. Conjugate gradients then bring the other weights closer to their least-squares values.

`rank` orders a group's units from the least needed to the most, by Optimal Brain Surgeon: a unit costs only
what the remaining ones cannot make up for. So of two that repeat each other, one goes early and the other is
then dear.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Final

import numpy as np

from tensorweld.ir.types import Array

_WIDEST: Final = 5000  # Inputs. The correlations of more are kept only within parts.
_DAMPING: Final = 0.01
_DAMPING_WHEN_SQUARE: Final = 0.1  # With as many inputs as samples, a plain fit learns them by heart.
_LEAST: Final = 1e-3
_DIRECT: Final = 64

_PANEL: Final = 128  # Inputs whose zeros are chosen together, and whose errors are passed on in one product.
_MOST_STEPS: Final = 12
_POLISH_WORK: Final = 2e10  # Multiply-adds.

_BATCHES: Final = 16


@dataclass(frozen=True, slots=True)
class Zeros:
    """At least this share of a matrix is to be zero, in aligned runs of `block` outputs."""

    share: float = 0.0
    block: int = 1

    def count(self, size: int) -> int:
        return int(np.ceil(self.share * size - 1e-6))


def by_magnitude(weights: Array, zeros: Zeros) -> Array:
    """The weights without their smallest blocks."""
    scores = np.square(normalised(weights)[0])
    return np.where(_cheapest(scores, zeros.block, zeros.count(weights.size)), weights.dtype.type(0), weights)


def refitted(weights: Array, inputs: Array, shortfall: Array, zeros: Zeros) -> Array:
    """Weights that add about `shortfall` to `inputs @ weights`, but for a constant. Zeros stay zero."""
    (x, x_scale), (start, scale) = centred(inputs), normalised(weights)
    missing, missing_scale = centred(shortfall)
    spans = parts(len(weights))
    missing *= missing_scale / x_scale / scale / (len(x) * len(spans)) if x.any() and missing.any() else 0
    fitted = [_fit(start[span], x[:, span], missing, zeros) for span in spans]
    return np.asarray(np.concatenate(fitted).astype(weights.dtype) * scale)


def _fit(start: Array, x: Array, missing: Array, zeros: Zeros) -> Array:
    covariance = damped_covariance(x)
    factor = inverse_factor(covariance)
    best: Array = start + factor.T @ (factor @ (x.T @ missing))
    if not zeros.share and start.all():
        return best
    weights, dropped = _sweep(best, factor, start == 0, zeros)
    return _polished(weights, ~dropped, best, covariance)


def _sweep(best: Array, factor: Array, were_zero: Array, zeros: Zeros) -> tuple[Array, Array]:
    """The weights with their zeros, and where those are."""
    pivots = factor.diagonal()[:, None]

    def costs(weights: Array, rows: slice) -> Array:
        return np.where(were_zero[rows], np.float32(0), np.square(weights / pivots[rows]))

    # A first choice over the whole matrix says only how many zeros each panel gets.
    dropped = _cheapest(costs(best, slice(None)), zeros.block, zeros.count(best.size))
    weights, errors = best.copy(), np.zeros_like(best)
    for first in range(0, len(best), _PANEL):
        rows = slice(first, min(first + _PANEL, len(best)))
        weights[rows] -= factor[:first, rows].T @ errors[:first]
        chosen = _cheapest(costs(weights[rows], rows), zeros.block, int(dropped[rows].sum()))
        dropped[rows] = chosen | were_zero[rows]
        for row in range(rows.start, rows.stop):
            weights[row] -= factor[first:row, row] @ errors[first:row]
            errors[row] = weights[row] * dropped[row] / pivots[row]
    weights[dropped] = 0
    return weights, dropped


def _polished(weights: Array, kept: Array, best: Array, covariance: Array) -> Array:
    """Each output is a least-squares problem of its own. They all take their steps together."""
    steps = min(_MOST_STEPS, int(_POLISH_WORK / (len(weights) * weights.size)))
    if not steps:
        return weights
    scaling = kept / covariance.diagonal()[:, None]
    residual = covariance @ (best - weights)
    direction, previous = np.zeros_like(weights), np.zeros_like(weights[0])
    for _ in range(steps):
        slope = residual * scaling
        size = np.einsum("io,io->o", residual, slope)
        direction = slope + _ratio(size, previous) * direction
        response = covariance @ direction
        length = _ratio(size, np.einsum("io,io->o", direction, response))
        weights += length * direction
        residual -= length * response
        previous = size
    return np.where(kept, weights, np.float32(0))


def _ratio(top: Array, bottom: Array) -> Array:
    return np.asarray(np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 1e-30))


def _cheapest(costs: Array, block: int, count: int) -> Array:
    """A mask of the blocks with the least mean cost, covering at least `count` elements."""
    lefts = np.arange(0, costs.shape[1], block)
    widths = np.diff(lefts, append=costs.shape[1])
    means = costs if block == 1 else np.add.reduceat(costs, lefts, axis=1) / widths
    chosen = np.zeros(means.shape, bool)
    while (short := count - int(chosen.sum(axis=0) @ widths)) > 0:  # The last block of a row may be narrow.
        more = -(-short // block)
        chosen.flat[np.argpartition(np.where(chosen, np.inf, means), more - 1, axis=None)[:more]] = True
    return chosen if block == 1 else chosen.repeat(widths, axis=1)


@dataclass(frozen=True, slots=True)
class Ranking:
    order: Array  # Positions in the group.
    costs: Array  # In that order. Only their proportions matter.

    @staticmethod
    def of(scores: Array) -> "Ranking":
        order = np.argsort(scores, kind="stable")
        return Ranking(order, scores[order])


@dataclass(frozen=True, slots=True)
class LayerInputs:
    """Some inputs of a layer."""

    units: Array  # That of each input.
    inverse: Array  # Of the inputs' covariance.
    gram: Array  # weights @ weights.T, over the variance of the layer's output.

    def costs(self, size: int) -> Array:
        each = np.maximum(self.gram.diagonal(), 0) / np.maximum(self.inverse.diagonal(), 1e-30)
        return np.bincount(self.units, each, size)

    def only(self, chosen: Array) -> "LayerInputs":
        """What ranks these units against each other while the rest stay. It numbers them from 0."""
        rows = np.flatnonzero(np.isin(self.units, chosen))
        units = np.searchsorted(chosen, self.units[rows])
        return LayerInputs(units, _block(self.inverse, rows, rows), _block(self.gram, rows, rows))

    def without(self, chosen: Array) -> "LayerInputs":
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
        return LayerInputs(self.units[rest], inverse, gram)


def _block(matrix: Array, rows: Array, columns: Array) -> Array:
    if len(columns) < len(rows):
        return matrix.take(columns, 1).take(rows, 0)
    return matrix.take(rows, 0).take(columns, 1)


def readers(units: Array, inputs: Array, weights: Array) -> list[LayerInputs]:
    """Takes [samples, inputs] and [inputs, outputs]."""
    x, weights = centred(inputs)[0], normalised(weights)[0]
    found, total = [], 0.0
    for span in parts(len(units)):
        covariance, gram = damped_covariance(x[:, span]), weights[span] @ weights[span].T
        total += float(np.vdot(covariance, gram))
        factor = inverse_factor(covariance)
        found.append((units[span], factor.T @ factor, gram))
    return [LayerInputs(own, inverse, gram / np.float32(total or 1)) for own, inverse, gram in found]


def rank(readers: Sequence[LayerInputs], size: int) -> Ranking:
    steps = _removals(readers, size, batch=max(1, size // _BATCHES))
    return Ranking(*map(np.array, zip(*steps, strict=True)))


def _removals(readers: Sequence[LayerInputs], size: int, batch: int) -> Iterator[tuple[int, float]]:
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


def _costs(readers: Sequence[LayerInputs], among: Array) -> Array:
    return np.where(among, sum(reader.costs(len(among)) for reader in readers), np.inf)


def parts(inputs: int) -> list[slice]:
    """Runs of inputs that are narrow enough to invert."""
    count = -(-inputs // _WIDEST)
    return [slice(inputs * part // count, inputs * (part + 1) // count) for part in range(count)]


def damped_covariance(x: Array) -> Array:
    """Of centred [samples, inputs]. Damping charges for moving a weight, so that the fit is not all noise.

    An input is damped by the geometric mean of its own variance and the typical one. So a rarely active one
    is not fitted to its few samples, and yet a constant one costs nothing to remove.
    """
    samples, inputs = x.shape
    covariance: Array = x.T @ x / np.float32(samples)
    typical = float(np.trace(covariance)) / inputs or 1.0
    scales = np.sqrt(covariance.diagonal() * typical) + _LEAST * typical
    covariance.flat[:: inputs + 1] += scales * (_DAMPING + _DAMPING_WHEN_SQUARE * inputs / samples)
    return covariance


def inverse_factor(covariance: Array) -> Array:
    """The upper triangle U for which U.T @ U is the inverse.

    Row i of U says how the inputs after i best make up for a change to i, while those before it stay.
    """
    return _inverse_factor(covariance.astype(np.float64)).astype(np.float32)


def _inverse_factor(h: Array) -> Array:
    """By halves, so that the work is matrix products. NumPy has no triangular solver."""
    if len(h) <= _DIRECT:
        return np.triu(np.linalg.inv(np.linalg.cholesky(h[::-1, ::-1])[::-1, ::-1]))
    half = len(h) // 2
    factor = np.zeros_like(h)
    factor[half:, half:] = last = _inverse_factor(h[half:, half:])
    link = h[:half, half:] @ last.T
    factor[:half, :half] = first = _inverse_factor(h[:half, :half] - link @ link.T)
    factor[:half, half:] = -(first @ link) @ last
    return factor


def normalised(x: Array) -> tuple[Array, float]:
    """In single precision, divided by the power of two that keeps squares and their sums in range."""
    scale = 2.0 ** int(np.frexp(max(float(x.max(initial=0)), -float(x.min(initial=0))))[1])
    wide = x if x.dtype == np.float32 and 1e-30 < scale < 1e30 else x.astype(np.float64)
    return np.asarray(wide / scale, np.float32), scale


def centred(samples: Array) -> tuple[Array, float]:
    """Normalised, once each column's mean is taken off."""
    return normalised(samples - samples.mean(axis=0, dtype=np.float64).astype(samples.dtype))
