"""A layer as one matrix product: rows of inputs times a matrix of weights, with a window's taps as inputs."""

import math

import numpy as np

from tensorweld.compress.layers import Layer
from tensorweld.compress.pruning.tracks import Track
from tensorweld.ir import ops
from tensorweld.ir.types import Array, Axes, DType, other_axes, pick
from tensorweld.reference.products import input_windows


def is_grouped(layer: Layer) -> bool:
    op = layer.convolution
    return op is not None and max(op.feature_groups, op.batch_groups) > 1


def matrix_of(layer: Layer, weights: ops.Constant | None = None) -> Array:
    """In single or double precision, whichever holds the weights exactly."""
    return _widened(layer, _as_matrix(layer, (weights or layer.weights).array))


def weights_from(layer: Layer, matrix: Array) -> Array:
    """The inverse of `matrix_of`."""
    order, type = _order(layer), layer.weights.type
    array = matrix.reshape(pick(type.shape, order)).transpose(np.argsort(order))
    return np.ascontiguousarray(array, type.dtype.numpy)


def along_rows(layer: Layer, track: Track, values: Array) -> Array:
    """Takes a value for each index along an axis of the weights, and gives that of each row of the matrix."""
    return _spread(layer, track, values, _order(layer)[: _depth(layer)])


def along_columns(layer: Layer, track: Track, values: Array) -> Array:
    return _spread(layer, track, values, _order(layer)[_depth(layer) :])


def output_axes(layer: Layer) -> Axes:
    """Those of the result that the matrix's columns run along."""
    count, rank = layer.weights.type.rank - _depth(layer), layer.output.rank
    return tuple(range(rank - count, rank) if layer.side else range(count))


def over_output(layer: Layer, values: Array) -> Array:
    """A value for each column, shaped to broadcast against the result."""
    axes = output_axes(layer)
    return values.reshape([size if axis in axes else 1 for axis, size in enumerate(layer.output.shape)])


def sample_rows(layer: Layer, x: Array, share: float, seed: int, with_taps: bool = True) -> Array:
    """This share of the rows of an input. The same seed picks the same places."""
    if (op := layer.convolution) and with_taps:
        window = layer.weights.type.shape[:-2]
        views = input_windows(x, window, op.sliding).squeeze((0, len(window) + 1))
        inner = (*range(len(window)), views.ndim - 1)
    else:
        views, inner = x, layer.channel_axes
    places = other_axes(views.ndim, inner)
    views = views.transpose(places + inner)[None]
    shape = views.shape[: 1 + len(places)]
    count = math.prod(shape)
    if share < 1:
        chosen = np.random.default_rng(seed).choice(count, math.ceil(share * count), replace=False)
        views, count = views[np.unravel_index(chosen, shape)], len(chosen)
    return _widened(layer, views).reshape(count, -1)


def _widened(layer: Layer, array: Array) -> Array:
    return np.ascontiguousarray(array, np.float64 if layer.output.dtype is DType.F64 else np.float32)


def _summed(layer: Layer) -> Axes:
    op = layer.node.op
    if isinstance(op, ops.Dot):
        return (op.lhs_contract, op.rhs_contract)[layer.side]
    return tuple(range(layer.weights.type.rank - 1))


def _depth(layer: Layer) -> int:
    return len(_summed(layer))


def _order(layer: Layer) -> Axes:
    return _summed(layer) + other_axes(layer.weights.type.rank, _summed(layer))


def _as_matrix(layer: Layer, weights: Array) -> Array:
    return weights.transpose(_order(layer)).reshape(-1, layer.outputs)


def _spread(layer: Layer, track: Track, values: Array, axes: Axes) -> Array:
    lined_up = values.reshape([-1 if axis == track.axis else 1 for axis in axes])
    return np.broadcast_to(lined_up, pick(layer.weights.type.shape, axes)).reshape(-1)
