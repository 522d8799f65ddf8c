"""How an axis passes through each op.

An op keeps an axis if each index along it is computed alone, from that same index of the operands. Such an
axis can be cut, shortened, moved or added, and the op still does the same to each index.

    %y = reduce %x : f32[8,100,3] over (1,)      axis 1 of %y is axis 2 of %x; axis 1 of %x is not kept
"""

import math
from dataclasses import replace
from typing import TypeAlias

from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Op
from tensorweld.ir.sizes import most
from tensorweld.ir.types import Shape, other_axes

# For each operand, one of its axes. None if it is the same for every index.
OperandAxes: TypeAlias = tuple[int | None, ...]
# For each axis of a tensor, the one that it was before. None is an axis that has been added.
Order: TypeAlias = tuple[int | None, ...]


def operand_axes(node: Node, axis: int) -> OperandAxes | None:
    """Those that become this axis of the results. None if the op does not keep it."""
    shape = node.results[0].shape
    match op := node.op:
        case ops.Broadcast(axes=axes):
            varies = axis in axes and most(node.operands[0].shape[axes.index(axis)]) > 1
            return (axes.index(axis) if varies else None,)
        case ops.Transpose(axes):
            return (axes[axis],)
        case ops.Reshape():
            before, place = node.operands[0].shape, (math.prod(shape[:axis]), shape[axis])
            return next(
                ((k,) for k, size in enumerate(before) if (math.prod(before[:k]), size) == place), None
            )
        case ops.Reduce(axes):
            return tuple(other_axes(x.rank, axes)[axis] if x.rank else None for x in node.operands)
        case ops.Dot():
            rows = other_axes(node.operands[0].rank, op.lhs_batch, op.lhs_contract)
            columns = other_axes(node.operands[1].rank, op.rhs_batch, op.rhs_contract)
            batch = zip(op.lhs_batch, op.rhs_batch, strict=True)
            return [*batch, *((k, None) for k in rows), *((None, k) for k in columns)][axis]
    return tuple(axis if x.rank else None for x in node.operands) if _stays_in_place(node, axis) else None


def _stays_in_place(node: Node, axis: int) -> bool:
    match node.op:
        case ops.Elementwise() | ops.Iota():
            return True
        case ops.Concatenate(joined):
            return axis != joined
        case ops.Reverse(axes):
            return axis not in axes
        case ops.Slice():
            return node.results[0].shape[axis] == node.operands[0].shape[axis]
        case ops.Pad(low, high, interior):
            return not (low[axis] or high[axis] or interior[axis])
        case ops.ReduceWindow(window, how):
            is_unpadded = not how.low[axis] and not how.high[axis]
            return is_unpadded and window[axis] == how.strides[axis] == how.input_dilation[axis] == 1
    return False


def result_axis(node: Node, position: int, axis: int) -> int | None:
    """What this axis of the operand at `position` becomes. None if the op does not keep it."""
    for candidate in range(node.results[0].rank if node.results else 0):
        if (axes := operand_axes(node, candidate)) and axes[position] == axis:
            return candidate
    return None


def resized(op: Op, axis: int, size: int) -> Op:
    """The op for when a kept axis of its results has another size, as have those that it comes from."""
    match op:
        case ops.Broadcast() | ops.Reshape():
            return replace(op, shape=with_entry(op.shape, axis, size))
        case ops.Iota(type):
            return replace(op, type=replace(type, shape=with_entry(type.shape, axis, size)))
        case ops.Slice():
            return replace(op, limits=with_entry(op.limits, axis, op.starts[axis] + size))
    return op


def with_entry(entries: Shape, axis: int, entry: int) -> Shape:
    return (*entries[:axis], entry, *entries[axis + 1 :])


def reordered(op: Op, order: Order, result_order: Order = (), added: int = 1) -> Op:
    """The op for operands whose axes are now in `order`. An axis that has been added has the size `added`.

    A broadcast, reshape or transpose gives its result in `result_order`. Any other op keeps the new order.
    """

    def listed(entries: Shape, new: int, order: Order = order) -> Shape:
        return tuple(new if axis is None else entries[axis] for axis in order)

    match op:
        case ops.Elementwise() | ops.DynamicUpdateSlice():
            return op
        case ops.Broadcast(shape, axes):
            places = (result_order.index(None if axis is None else axes[axis]) for axis in order)
            return ops.Broadcast(listed(shape, added, result_order), tuple(places))
        case ops.Reshape(shape):  # Right only if both orders just add an axis, at the same end.
            return ops.Reshape(listed(shape, added, result_order))
        case ops.Transpose(axes):
            return ops.Transpose(tuple(order.index(None if k is None else axes[k]) for k in result_order))
        case ops.Slice(starts, limits, strides):
            return ops.Slice(listed(starts, 0), listed(limits, added), listed(strides, 1))
        case ops.DynamicSlice(sizes):
            return ops.DynamicSlice(listed(sizes, added))
        case ops.Pad(low, high, interior):
            return ops.Pad(listed(low, 0), listed(high, 0), listed(interior, 0))
        case ops.Concatenate(axis):
            return ops.Concatenate(order.index(axis))
        case ops.Reduce(axes) | ops.Reverse(axes):
            return type(op)(tuple(sorted(map(order.index, axes))))
    raise InternalError(f"the axes of {type(op).__name__} cannot be reordered")
