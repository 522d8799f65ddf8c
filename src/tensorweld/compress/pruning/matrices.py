"""A layer as one matrix product: rows of inputs times a matrix of weights, with a window's taps as inputs."""

import math
from dataclasses import dataclass

import numpy as np

from tensorweld.compress.layers import Layer
from tensorweld.compress.pruning.tracks import Track
from tensorweld.ir import ops
from tensorweld.ir.types import Array, Axes, DType, other_axes, pick
from tensorweld.reference.reduction import input_windows


@dataclass(frozen=True, slots=True)
class Edit:
    """What becomes of a layer, in whichever specialisation of its program."""

    weights: ops.Constant
    shift: Array | None = None  # Added to each output.
    unread: Array | None = None  # Marks the matrix's rows that are zero so that their channels can go.
    error: float | None = None


def matrix_of(layer: Layer, weights: ops.Constant | None = None) -> Array:
    return layer.matrix(weights, working_type(layer)).reshape(-1, layer.outputs)


def working_type(layer: Layer) -> DType:
    """Single or double precision, whichever holds the weights exactly."""
    return DType.F64 if layer.output.dtype is DType.F64 else DType.F32


def weights_from(layer: Layer, matrix: Array) -> Array:
    """The inverse of `matrix_of`."""
    order, type = layer.weight_order, layer.weights.type
    array = matrix.reshape(pick(type.shape, order)).transpose(np.argsort(order))
    return np.ascontiguousarray(array, type.dtype.numpy)


def along_rows(layer: Layer, track: Track, values: Array) -> Array:
    """Takes a value for each index along an axis of the weights, and gives that of each row of the matrix."""
    return _spread(layer, track, values, layer.depth_axes)


def along_columns(layer: Layer, track: Track, values: Array) -> Array:
    return _spread(layer, track, values, layer.weight_order[len(layer.depth_axes) :])


def output_axes(layer: Layer) -> Axes:
    """Those of the result that the matrix's columns run along."""
    count, rank = layer.weights.type.rank - len(layer.depth_axes), layer.output.rank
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
    return np.ascontiguousarray(views, working_type(layer).numpy).reshape(count, -1)


def _spread(layer: Layer, track: Track, values: Array, axes: Axes) -> Array:
    lined_up = values.reshape([-1 if axis == track.axis else 1 for axis in axes])
    return np.broadcast_to(lined_up, pick(layer.weights.type.shape, axes)).reshape(-1)
