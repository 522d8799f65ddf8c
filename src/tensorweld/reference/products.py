"""What dots and convolutions mean. Floats are summed in double precision and rounded once."""

import math

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.types import Array, Axes, TensorType, other_axes, pick
from tensorweld.reference.movement import sliding_windows
from tensorweld.reference.numbers import dtype_of, narrow, wide


def _grouped(x: Array, *groups: Axes) -> Array:
    """Merges each group of axes into one."""
    sizes = [math.prod(pick(x.shape, group)) for group in groups]
    return np.ascontiguousarray(wide(x).transpose(sum(groups, ()))).reshape(sizes)


def dot(op: ops.Dot, lhs: Array, rhs: Array) -> Array:
    (result,) = op.infer([TensorType.of(lhs), TensorType.of(rhs)], ())
    rows = other_axes(lhs.ndim, op.lhs_batch, op.lhs_contract)
    columns = other_axes(rhs.ndim, op.rhs_batch, op.rhs_contract)
    left = _grouped(lhs, op.lhs_batch, rows, op.lhs_contract)
    right = _grouped(rhs, op.rhs_batch, op.rhs_contract, columns)
    total = np.zeros((), left.dtype) + left @ right  # A sum starts from +0, so it is never -0.
    return narrow(total, result.dtype).reshape(result.shape)


def matmul(op: ops.Matmul, lhs: Array, rhs: Array) -> Array:
    if op.group:
        lhs, rhs = lhs.astype(np.int32), rhs.astype(np.int32).swapaxes(-1, -2)
        rhs = rhs.reshape(*rhs.shape[:-3], lhs.shape[-1], rhs.shape[-1])
    batch, depth = op.batch_rank, rhs.ndim - op.batch_rank - 2
    panels = np.moveaxis(rhs, batch, -2)
    columns = panels.reshape(*panels.shape[:-2], math.prod(panels.shape[-2:]))[..., : op.columns]
    lhs_depth, rhs_depth = tuple(range(lhs.ndim - depth, lhs.ndim)), tuple(range(batch, batch + depth))
    return dot(ops.Dot(lhs_depth, rhs_depth, tuple(range(batch)), tuple(range(batch))), lhs, columns)


def product(op: ops.Product, lhs: Array, rhs: Array) -> Array:
    batch, left = tuple(range(op.batch_rank)), tuple(range(lhs.ndim - op.depth_rank, lhs.ndim))
    right = tuple(range(op.batch_rank, op.batch_rank + op.depth_rank))
    return dot(ops.Dot(left, right, batch, batch), lhs.astype(op.dtype.numpy), rhs.astype(op.dtype.numpy))


def convolution(op: ops.Convolution, x: Array, kernel: Array) -> Array:
    (result,) = op.infer([TensorType.of(x), TensorType.of(kernel)], ())
    if not result.size or not kernel.size:
        return np.zeros(result.shape, x.dtype)
    groups, (*window, features, outputs) = op.feature_groups * op.batch_groups, kernel.shape
    views = input_windows(wide(x), tuple(window), op.sliding)
    weights = np.moveaxis(wide(kernel).reshape(*window, features, groups, outputs // groups), -2, -3)
    total = np.zeros((groups, result.size // outputs, outputs // groups), weights.dtype)
    for offset in np.ndindex(*window):
        patch = views[(0, *offset, 0)].reshape(op.batch_groups, -1, op.feature_groups, features)
        total += patch.swapaxes(1, 2).reshape(groups, -1, features) @ weights[offset]
    return narrow(total.swapaxes(0, 1), dtype_of(x)).reshape(result.shape)


def input_windows(x: Array, window: tuple[int, ...], space: ops.Sliding) -> Array:
    """A view of shape [1, *window, 1, batch, *positions, features]."""
    sliding = ops.Sliding(
        strides=(1, *space.strides, 1),
        low=(0, *space.low, 0),
        high=(0, *space.high, 0),
        input_dilation=(1, *space.input_dilation, 1),
        window_dilation=(1, *space.window_dilation, 1),
    )
    return sliding_windows(x, np.zeros((), x.dtype), (1, *window, 1), sliding)
