"""Fits a layer's remaining weights to its original outputs, and chooses the weights to set to zero.

Zeros are made one input at a time, each passing its error on to the inputs that follow, as in SparseGPT.
Conjugate gradients then bring the rest closer to their least-squares values.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np

from tensorweld.compress.pruning.algebra import centred, damped_covariance, inverse_factor, normalised, parts
from tensorweld.ir.types import Array

_PANEL: Final = 128  # Inputs whose zeros are chosen together, and whose errors are passed on in one product.
_MOST_STEPS: Final = 12
_POLISH_WORK: Final = 2e10  # Multiply-adds.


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
