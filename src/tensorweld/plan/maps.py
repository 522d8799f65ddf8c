"""Index maps: which element of its operand an element of an op's result comes from."""

import math
from collections.abc import Callable

from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.types import Shape, other_axes
from tensorweld.plan.index import ZERO, Index, Indices, flatten, unflatten


def through_view(op: ops.View, shape: Shape, at: Indices) -> Indices:
    """`shape` is the operand's, and `at` indexes the result."""
    match op:
        case ops.Broadcast(_, axes):
            return tuple(ZERO if size == 1 else at[axis] for size, axis in zip(shape, axes, strict=True))
        case ops.Transpose(axes):
            return tuple(at[axes.index(axis)] for axis in range(len(axes)))
        case ops.Reverse(axes):
            return tuple(i * -1 + (shape[axis] - 1) if axis in axes else i for axis, i in enumerate(at))
        case ops.Slice(starts, _, strides):
            return tuple(i * stride + start for i, start, stride in zip(at, starts, strides, strict=True))
        case ops.Windows(_, axes, steps):
            source = [ZERO] * len(shape)
            for i, axis, step in zip(at, axes, steps, strict=True):
                source[axis] += i * step
            return tuple(source)
        case ops.Pin():
            return at
        case ops.Reshape(result):
            return _through_reshape(shape, result, at)
    raise InternalError(f"{op} has no index map")


def _through_reshape(shape: Shape, result: Shape, at: Indices) -> Indices:
    """Takes runs of axes with equal products one by one, so that untouched axes keep plain indices."""
    source = [ZERO] * len(shape)
    old = [axis for axis, size in enumerate(shape) if size != 1]
    new = [axis for axis, size in enumerate(result) if size != 1]
    while old:
        split, merged = [old.pop(0)], [new.pop(0)]
        while excess := math.prod(shape[a] for a in split) - math.prod(result[a] for a in merged):
            if excess > 0:
                merged.append(new.pop(0))
            else:
                split.append(old.pop(0))
        position = flatten([at[a] for a in merged], tuple(result[a] for a in merged))
        for axis, index in zip(split, unflatten(position, tuple(shape[a] for a in split)), strict=True):
            source[axis] = index
    return tuple(source)


def through_slices(
    axes: ops.IndexAxes, rank: int, indices_rank: int, at: Indices, start: Callable[[Indices, int], Index]
) -> Indices:
    """For a gather or scatter, the element of the operand that pairs with the slices' element `at`.

    `start(where, axis)` reads the start along an operand axis from element `where` of the indices.
    """
    position = [at[axis] for axis in other_axes(len(at), axes.window)]
    source = [ZERO] * rank
    for axis, window_axis in zip(axes.operand_window(rank), axes.window, strict=True):
        source[axis] = at[window_axis]
    for axis, batch_axis in zip(axes.operand_batch, axes.indices_batch, strict=True):
        source[axis] = position[batch_axis - (batch_axis > axes.vector)]
    for component, axis in enumerate(axes.indexed):
        where = list(position)
        if axes.vector < indices_rank:
            where.insert(axes.vector, Index(component))
        source[axis] += start(tuple(where), axis)
    return tuple(source)
