"""Builds the copies into, between and out of stacks."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import Shape, other_axes, pick
from tensorweld.passes.merge.batching import Side
from tensorweld.passes.splats import splat_constant

_FAN_IN: Final = 8  # A concatenation may read every piece for every element, so a long one is a tree.


def stack(b: Builder, members: Sequence[Value], side: Side) -> Value:
    """Members are copied whole and then transposed together, which takes less code than a copy each."""
    shape = members[0].shape
    if all(x is members[0] for x in members):
        return repeat(b, members[0], len(members), side)
    scalars = [constant.array for x in members if (constant := splat_constant(x))]
    if len(scalars) == len(members):
        whole = side.extend(shape, len(members))
        return b.broadcast(b.constant(np.stack(scalars)), whole, (side.axis(len(shape)),))
    rows = [b.reshape(x, (1, *shape)) for x in members]
    while len(rows) > 1:
        rows = [concatenate(b, rows[at : at + _FAN_IN], Side.FIRST) for at in range(0, len(rows), _FAN_IN)]
    return from_first(b, rows[0], side)


def unstack(b: Builder, x: Value, index: int, side: Side) -> Value:
    axis = side.axis(x.rank - 1)
    return b.reshape(b.slice_axis(x, axis, index, index + 1), member_shape(x, side))


def member_shape(x: Value, side: Side) -> Shape:
    return pick(x.shape, other_axes(x.rank, (side.axis(x.rank - 1),)))


def repeat(b: Builder, member: Value, count: int, side: Side) -> Value:
    return b.broadcast(member, side.extend(member.shape, count), side.shift(tuple(range(member.rank))))


def from_first(b: Builder, x: Value, side: Side) -> Value:
    """Takes a stack whose new axis is first."""
    return x if side is Side.FIRST else b.transpose(x, (*range(1, x.rank), 0))


def to_first(b: Builder, x: Value, side: Side) -> Value:
    return x if side is Side.FIRST else b.transpose(x, (x.rank - 1, *range(x.rank - 1)))


def concatenate(b: Builder, stacks: Sequence[Value], side: Side) -> Value:
    return stacks[0] if len(stacks) == 1 else b.add(ops.Concatenate(side.axis(stacks[0].rank - 1)), *stacks)


def every(b: Builder, x: Value, start: int, step: int, count: int, side: Side) -> Value:
    """Evenly spaced members of a stack."""
    if step == 0:
        return repeat(b, unstack(b, x, start, side), count, side)
    axis, end = side.axis(x.rank - 1), start + (count - 1) * step
    part = b.slice_axis(x, axis, min(start, end), max(start, end) + 1, abs(step))
    return part if step > 0 else b.add(ops.Reverse((axis,)), part)


def gather(b: Builder, x: Value, indices: Sequence[int], side: Side) -> Value:
    shape = member_shape(x, side)
    axis = side.axis(len(shape))
    axes = ops.IndexAxes(side.shift(tuple(range(len(shape)))), (axis,), (axis,), 1)
    return b.add(ops.Gather(axes, side.extend(shape, 1)), x, b.constant(np.array(indices, np.int32)))


def stored(b: Builder, x: Value) -> Value:
    """Inlined, a stack would be computed member by member again, and a gather in every inner loop."""
    return b.add(ops.Pin(ops.Placement.STORE), x) if x.operands else x
