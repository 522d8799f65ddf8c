"""Makes each layer's edit, from the program's inputs towards its results."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Final

import numpy as np

from tensorweld.compress.layers import Layer
from tensorweld.compress.pruning.matrices import Edit, Walk, matrix_of, weights_from
from tensorweld.compress.pruning.refit import Zeros, by_magnitude, refitted
from tensorweld.compress.report import ratio
from tensorweld.compress.source import Trial
from tensorweld.errors import TensorweldError
from tensorweld.formats.source import Origins
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import Array

_ROWS_FOR_AN_ERROR: Final = 512


def without_smallest(layer: Layer, zeros: Zeros) -> Edit:
    return Edit(_constant(layer, by_magnitude(matrix_of(layer), zeros)))


def without_rows(
    graph: Graph, origins: Origins, layers: Sequence[Layer], unread: Mapping[Hashable, Array]
) -> dict[Hashable, Edit]:
    """With no data, a removed unit is taken to stay at the value that it has when every input is zero.

    That is right for a unit whose weights are tiny, which is the kind that goes first. Zeros are not
    typical of tokens and masks, so a program with such inputs gets no shifts.
    """
    zeros = tuple(np.zeros(x.shape, x.dtype.numpy) for x in graph.parameters)
    walk, edits = Walk([Trial(graph, [zeros])], origins, {}), {}
    takes_floats = all(x.dtype.is_float for x in graph.parameters)
    for layer in layers:
        if (rows := unread.get(layer.key)) is not None:
            matrix = matrix_of(layer)
            try:
                shift = _mean(walk.rows(layer))[rows] @ matrix[rows] if takes_floats else None
            except TensorweldError:  # Such as a logarithm of the input.
                shift = None
            edits[layer.key] = Edit(_constant(layer, np.where(rows[:, None], 0, matrix)), shift, rows)
    return edits


def fitted(
    trials: Sequence[Trial],
    origins: Origins,
    layers: Sequence[Layer],
    zeros: Mapping[Hashable, Zeros],
    unread: Mapping[Hashable, Array],
    decided: Mapping[Hashable, Edit],
) -> dict[Hashable, Edit]:
    """Each layer gets the pruned program's activations and aims at the original's, to undo earlier errors."""
    edits = dict(decided)
    original, pruned = Walk(trials, origins, {}), Walk(trials, origins, edits)
    for layer in layers:
        before, after = original.rows(layer), pruned.rows(layer)
        own_zeros, rows = zeros.get(layer.key, Zeros()), unread.get(layer.key)
        if own_zeros.share or rows is not None or not np.array_equal(before, after):
            edits[layer.key] = replace(_fitted(layer, before, after, own_zeros, rows), unread=rows)
    original.finish()
    return edits


def _fitted(layer: Layer, before: Array, after: Array, zeros: Zeros, unread: Array | None) -> Edit:
    old = matrix_of(layer)
    new, read = np.zeros_like(old), slice(None) if unread is None else ~unread
    lost = before.copy()
    lost[:, read] -= after[:, read]
    new[read] = refitted(old[read], after[:, read], lost @ old, zeros)
    shift = _mean(before) @ old - _mean(after) @ new
    few = before[:: -(-len(before) // _ROWS_FOR_AN_ERROR)]
    error = None if unread is None else _error(few @ new + shift, few @ old)
    return Edit(_constant(layer, new), shift, error=error)


def _error(actual: Array, wanted: Array) -> float:
    return ratio(*(float(np.linalg.norm(x)) for x in (actual - wanted, wanted.astype(np.float64))))


def _mean(rows: Array) -> Array:
    return np.asarray(rows.mean(axis=0, dtype=np.float64))


def _constant(layer: Layer, matrix: Array) -> ops.Constant:
    return ops.Constant.of(weights_from(layer, matrix))
