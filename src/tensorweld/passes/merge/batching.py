"""What each op becomes when its operands and results get one more axis, with an entry for each member."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.axes import Order, reordered
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Value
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

    def order(self, member_rank: int) -> Order:
        return (None, *range(member_rank)) if self is Side.FIRST else (*range(member_rank), None)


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
    if isinstance(op := node.op, ops.Dot):
        if side is Side.LAST:
            return [_dot_across_lanes(b, op, node.results[0].shape, *operands)]
        batches = (0, *side.shift(op.lhs_batch)), (0, *side.shift(op.rhs_batch))
        return b.node(ops.Dot(side.shift(op.lhs_contract), side.shift(op.rhs_contract), *batches), operands)
    if isinstance(op, ops.DynamicSlice | ops.DynamicUpdateSlice):
        at = stacked_count(node) + axis
        dtype = operands[-1].dtype if rank else DType.I32
        operands = [*operands[:at], b.full(0, dtype), *operands[at:]]
    op = reordered(op, side.order(rank), side.order(node.results[0].rank), operands[0].shape[axis])
    return b.node(op, operands, node.regions)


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
