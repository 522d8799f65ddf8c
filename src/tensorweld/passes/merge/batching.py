"""What each op becomes when its operands and results get one more axis, with an entry for each member."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Op, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Axes, DType, Shape, other_axes, pick
from tensorweld.passes.rewrite import splat_constant

LARGEST_MEMBER: Final = 1024  # Elements. A larger tensor fills vectors and repays a kernel by itself.

_ALL_STACKED: Final = (
    ops.Elementwise,
    ops.Broadcast,
    ops.Reshape,
    ops.Transpose,
    ops.Reverse,
    ops.Slice,
    ops.Concatenate,
    ops.Dot,
)
_SOME_STACKED: Final = (ops.Reduce, ops.Pad, ops.DynamicSlice, ops.DynamicUpdateSlice)


class Side(Enum):
    """Where the new axis goes."""

    FIRST = auto()  # Each member stays contiguous, so it is cheap to copy in and out.
    LAST = auto()  # Vector lanes run across the members, however tiny they are.

    def axis(self, member_rank: int) -> int:
        return 0 if self is Side.FIRST else member_rank

    def extend(self, entries: Shape, entry: int) -> Shape:
        """Takes one entry for each axis of a member, and adds that of the new axis."""
        return (entry, *entries) if self is Side.FIRST else (*entries, entry)

    def shift(self, axes: Axes) -> Axes:
        """Where these axes of a member are in the stack."""
        return tuple(axis + 1 for axis in axes) if self is Side.FIRST else axes

    def mapping(self, axes: Axes, member_rank: int) -> Axes:
        """Extends a list of axes of a member, as a broadcast or a transpose has."""
        return self.extend(self.shift(axes), self.axis(member_rank))


def can_stack(x: Value) -> bool:
    """Complex numbers wait until they are split into their parts."""
    return 0 < x.type.size <= LARGEST_MEMBER and not x.dtype.is_complex


def can_batch(node: Node) -> bool:
    return (
        isinstance(node.op, _ALL_STACKED + _SOME_STACKED)
        and all(map(can_stack, node.results + node.operands))
        and splat_constant(node.results[0]) is None
    )


def stacked_count(node: Node) -> int:
    """How many leading operands may differ between members. The rest are scalars that all must share."""
    if isinstance(node.op, ops.DynamicUpdateSlice):
        return 2
    return len(node.results if isinstance(node.op, _SOME_STACKED) else node.operands)


def batch(b: Builder, node: Node, operands: Sequence[Value], side: Side) -> Sequence[Value]:
    """Does what `node` does, for every member of the stacks among `operands`."""
    rank = node.operands[0].rank
    axis = side.axis(rank)
    count = operands[0].shape[axis]
    if isinstance(node.op, ops.Dot) and side is Side.LAST:
        return [_dot_across_lanes(b, node.op, node.results[0].shape, *operands)]
    if isinstance(node.op, ops.DynamicSlice | ops.DynamicUpdateSlice):
        at = stacked_count(node) + axis
        dtype = operands[-1].dtype if rank else DType.I32
        operands = [*operands[:at], b.full(0, dtype), *operands[at:]]
    return b.node(_batched_op(node.op, rank, count, side), operands, node.regions)


def _batched_op(op: Op, rank: int, count: int, side: Side) -> Op:
    match op:
        case ops.Broadcast(shape, axes):
            return ops.Broadcast(side.extend(shape, count), side.mapping(axes, len(shape)))
        case ops.Reshape(shape):
            return ops.Reshape(side.extend(shape, count))
        case ops.Transpose(axes):
            return ops.Transpose(side.mapping(axes, rank))
        case ops.Reverse(axes):
            return ops.Reverse(side.shift(axes))
        case ops.Slice(starts, limits, strides):
            return ops.Slice(side.extend(starts, 0), side.extend(limits, count), side.extend(strides, 1))
        case ops.Pad(low, high, interior):
            return ops.Pad(side.extend(low, 0), side.extend(high, 0), side.extend(interior, 0))
        case ops.Concatenate(axis):
            return ops.Concatenate(*side.shift((axis,)))
        case ops.DynamicSlice(sizes):
            return ops.DynamicSlice(side.extend(sizes, count))
        case ops.Reduce(axes):
            return ops.Reduce(side.shift(axes))
        case ops.Dot(lhs_contract, rhs_contract, lhs_batch, rhs_batch):
            batches = (0, *side.shift(lhs_batch)), (0, *side.shift(rhs_batch))
            return ops.Dot(side.shift(lhs_contract), side.shift(rhs_contract), *batches)
    return op


def _dot_across_lanes(b: Builder, op: ops.Dot, shape: Shape, lhs: Value, rhs: Value) -> Value:
    """A Dot puts its batch axes first, so this is a sum of products over [*depth, *shape, members]."""
    depth, wide = pick(lhs.shape, op.lhs_contract), lhs.dtype.accumulator
    whole = (*depth, *shape, lhs.shape[-1])
    factors = []
    free_at = len(depth) + len(op.lhs_batch)
    for x, paired in (lhs, op.lhs_contract + op.lhs_batch), (rhs, op.rhs_contract + op.rhs_batch):
        free = other_axes(x.rank - 1, paired)
        places = {axis: place for place, axis in enumerate(paired)}
        places |= {axis: place for place, axis in enumerate(free, free_at)}
        free_at += len(free)
        axes = (*(places[axis] for axis in range(x.rank - 1)), len(whole) - 1)
        factors.append(b.broadcast(b.convert(x, wide), whole, axes))
    products = b.apply(Fn.MULTIPLY, *factors)
    return b.convert(b.reduce(Fn.ADD, products, b.full(0, wide), tuple(range(len(depth)))), lhs.dtype)
