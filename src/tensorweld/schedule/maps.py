"""Index maps: which element of its operand an element of an op's result comes from.

Indices that a program computes from iotas alone are recognised, and are as good as a view's.
"""

import math
from collections.abc import Callable

from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import splat
from tensorweld.ir.sizes import estimate, surely_le, surely_lt
from tensorweld.ir.types import Shape, other_axes
from tensorweld.schedule.index import ZERO, Index, Indices, flatten, unflatten

_MOST_OPS = 64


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
        while (old or new) and (counts := _counts(shape, split, result, merged))[0] != counts[1]:
            if new and (not old or estimate(counts[0]) > estimate(counts[1])):
                merged.append(new.pop(0))
            else:
                split.append(old.pop(0))
        position = flatten([at[a] for a in merged], tuple(result[a] for a in merged))
        for axis, index in zip(split, unflatten(position, tuple(shape[a] for a in split)), strict=True):
            source[axis] = index
    return tuple(source)


def _counts(shape: Shape, axes: list[int], other: Shape, others: list[int]) -> tuple[int, int]:
    return math.prod([shape[axis] for axis in axes]), math.prod([other[axis] for axis in others])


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


def affine_index(value: Value, at: Indices) -> Index | None:
    """The element of an integer value at `at`, if it is a sum of multiples of the loop variables."""
    budget = iter(range(_MOST_OPS))

    def element(x: Value, at: Indices) -> Index | None:
        inside = all(index.within(size) for index, size in zip(at, x.shape, strict=True))
        found = formula(x, at) if inside and x.dtype.is_integer and next(budget, None) is not None else None
        least, greatest = x.dtype.limits
        return (
            found
            if found is not None and surely_le(least, found.low) and surely_le(found.high, greatest)
            else None
        )

    def formula(x: Value, at: Indices) -> Index | None:
        if (number := splat(x)) is not None:
            return Index(int(number))
        match x.op:
            case ops.Iota(_, axis):
                return at[axis]
            case ops.SizeValue(size):
                return Index(size)
            case ops.View() as op:
                return element(x.operands[0], through_view(op, x.operands[0].shape, at))
            case ops.Convert():
                return element(x.operands[0], at)
            case ops.Concatenate(axis) if not at[axis].terms:
                return piece(x, at, axis)
            case ops.Apply(Fn.ADD | Fn.SUBTRACT | Fn.MULTIPLY as fn):
                first, second = (element(operand, at) for operand in x.operands)
                return None if first is None or second is None else _combined(fn, first, second)
        return None

    def piece(x: Value, at: Indices, axis: int) -> Index | None:
        position = at[axis].offset
        for part in x.operands:
            if surely_lt(position, part.shape[axis]):
                return element(part, (*at[:axis], Index(position), *at[axis + 1 :]))
            if not surely_le(part.shape[axis], position):
                return None
            position -= part.shape[axis]
        return None

    return element(value, at)


def _combined(fn: Fn, first: Index, second: Index) -> Index | None:
    if fn is not Fn.MULTIPLY:
        return first + second if fn is Fn.ADD else first - second
    if first.terms and second.terms:
        return None
    return first * second.offset if first.terms else second * first.offset
