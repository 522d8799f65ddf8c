"""What the ops that make or move elements mean. A result may be a view of an operand."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorweld.ir import ops
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.reference.numbers import convert


def constant(op: ops.Constant) -> Array:
    return op.array


def iota(op: ops.Iota) -> Array:
    counts = convert(np.arange(op.type.shape[op.axis] if op.type.size else 1), op.type.dtype)
    return broadcast(ops.Broadcast(op.type.shape, (op.axis,)), counts)


def broadcast(op: ops.Broadcast, x: Array) -> Array:
    shape = [1] * len(op.shape)
    for size, axis in zip(x.shape, op.axes, strict=True):
        shape[axis] = size
    in_order = sorted(range(x.ndim), key=op.axes.__getitem__)
    return np.broadcast_to(x.transpose(in_order).reshape(shape), op.shape)


def reshape(op: ops.Reshape, x: Array) -> Array:
    return x.reshape(op.shape)


def transpose(op: ops.Transpose, x: Array) -> Array:
    return x.transpose(op.axes)


def reverse(op: ops.Reverse, x: Array) -> Array:
    return np.flip(x, op.axes)


def strided_slice(op: ops.Slice, x: Array) -> Array:
    return x[tuple(map(slice, op.starts, op.limits, op.strides))]


def pin(op: ops.Pin, x: Array) -> Array:
    return x


def windows(op: ops.Windows, x: Array) -> Array:
    strides = [x.strides[axis] * step for axis, step in zip(op.axes, op.steps, strict=True)]
    raw = x.view(f"V{x.itemsize}")  # as_strided cannot describe the types from ml_dtypes.
    return as_strided(raw, op.shape, strides, writeable=False).view(x.dtype)


def pad(op: ops.Pad, x: Array, fill: Array) -> Array:
    (padded,) = op.infer([TensorType.of(x), TensorType.of(fill)], ())
    result = np.full_like(x, fill, shape=padded.shape)  # In the order that x is in, which is quick to copy.
    sources, targets = [], []
    for size, room, low, gap in zip(x.shape, padded.shape, op.low, op.interior, strict=True):
        step = gap + 1
        first, end = max(0, -(low // step)), min(size, -((low - room) // step))
        if first >= end:
            return result
        sources.append(slice(first, end))
        targets.append(slice(low + first * step, low + (end - 1) * step + 1, step))
    result[tuple(targets)] = x[tuple(sources)]
    return result


def sliding_windows(x: Array, fill: Array, window: Shape, sliding: ops.Sliding) -> Array:
    """A view of shape [*window, *positions] of what each window covers."""
    positions = sliding.positions(x.shape, window)
    gaps = tuple(dilation - 1 for dilation in sliding.input_dilation)
    padded = pad(ops.Pad(sliding.low, sliding.high, gaps), x, fill)
    steps = sliding.window_dilation + sliding.strides
    return windows(ops.Windows(window + positions, tuple(range(x.ndim)) * 2, steps), padded)


def concatenate(op: ops.Concatenate, *parts: Array) -> Array:
    return np.concatenate(parts, op.axis)
