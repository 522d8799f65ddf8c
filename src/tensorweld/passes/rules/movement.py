"""Collapses chains of ops that only move elements. Each result element stays the same element."""

from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Op, Value
from tensorweld.ir.types import Shape, pick
from tensorweld.passes.rules.table import Rules
from tensorweld.passes.splats import splat_constant

RULES: Final = Rules()

# Each slice searches the parts, which would be quadratic without a bound.
_MOST_PARTS_SEARCHED: Final = 256


def _slice(b: Builder, x: Value, starts: Shape, shape: Shape, strides: Shape) -> Value:
    limits = tuple(at + (size - 1) * step + 1 for at, size, step in zip(starts, shape, strides, strict=True))
    return b.add(ops.Slice(starts, limits, strides), x)


@RULES.on(ops.Reshape, ops.Slice, ops.DynamicSlice, ops.Concatenate)
def keep_everything(b: Builder, op: Op, node: Node) -> Value | None:
    """For these ops, only the identity keeps the shape. A dynamic slice's starts are clamped to 0."""
    return node.operands[0] if node.operands[0].shape == node.results[0].shape else None


@RULES.on(ops.Reshape)
def reshape_once(b: Builder, op: ops.Reshape, node: Node) -> Value | None:
    (x,) = node.operands
    return b.reshape(x.operands[0], op.shape) if isinstance(x.op, ops.Reshape) else None


@RULES.on(ops.Transpose)
def transpose_once(b: Builder, op: ops.Transpose, node: Node) -> Value | None:
    (x,) = node.operands
    match x.op:
        case ops.Transpose(axes=inner):
            return b.transpose(x.operands[0], pick(inner, op.axes))
        case ops.Iota(axis=axis):
            return b.add(ops.Iota(node.results[0].type, op.axes.index(axis)))
    return x if op.axes == tuple(range(x.rank)) else None


@RULES.on(ops.Reverse)
def reverse_once(b: Builder, op: ops.Reverse, node: Node) -> Value | None:
    (x,) = node.operands
    if isinstance(x.op, ops.Reverse):
        return b.add(ops.Reverse(tuple(sorted({*op.axes} ^ {*x.op.axes}))), x.operands[0])
    return x if all(x.shape[axis] == 1 for axis in op.axes) else None


@RULES.on(ops.Windows)
def drop_identity_windows(b: Builder, op: ops.Windows, node: Node) -> Value | None:
    (x,) = node.operands
    return x if op == ops.Windows(x.shape, tuple(range(x.rank)), (1,) * x.rank) else None


@RULES.on(ops.Slice)
def slice_once(b: Builder, op: ops.Slice, node: Node) -> Value | None:
    (x,) = node.operands
    if not isinstance(inner := x.op, ops.Slice):
        return None
    starts = tuple(inner.starts[axis] + op.starts[axis] * inner.strides[axis] for axis in range(x.rank))
    strides = tuple(inner.strides[axis] * op.strides[axis] for axis in range(x.rank))
    return _slice(b, x.operands[0], starts, node.results[0].shape, strides)


@RULES.on(ops.Slice)
def slice_one_part(b: Builder, op: ops.Slice, node: Node) -> Value | None:
    """A slice that lies within one operand of a concatenation reads that operand."""
    (x,), shape = node.operands, node.results[0].shape
    if not isinstance(x.op, ops.Concatenate) or len(x.operands) > _MOST_PARTS_SEARCHED:
        return None
    axis = x.op.axis
    first, reach = op.starts[axis], (shape[axis] - 1) * op.strides[axis]
    for part in x.operands:
        if first >= 0 and first + reach < part.shape[axis]:
            return _slice(b, part, (*op.starts[:axis], first, *op.starts[axis + 1 :]), shape, op.strides)
        first -= part.shape[axis]
    return None


@RULES.on(ops.Pad)
def crop(b: Builder, op: ops.Pad, node: Node) -> Value | None:
    """A pad that adds no element is a slice."""
    x = node.operands[0]
    has_gaps = any(gap and size > 1 for gap, size in zip(op.interior, x.shape, strict=True))
    if has_gaps or any(edge > 0 for edge in op.low + op.high):
        return None
    return _slice(b, x, tuple(-edge for edge in op.low), node.results[0].shape, (1,) * x.rank)


@RULES.on(ops.DynamicSlice)
def slice_at_known_starts(b: Builder, op: ops.DynamicSlice, node: Node) -> Value | None:
    """A start is known if it is constant, or if clamping leaves it no room."""
    x, starts = node.operands[0], []
    for start, size, whole in zip(node.operands[1:], op.sizes, x.shape, strict=True):
        constant = splat_constant(start)
        if constant is None and size != whole:
            return None
        starts.append(0 if constant is None else max(0, min(int(constant.array), whole - size)))
    return _slice(b, x, tuple(starts), op.sizes, (1,) * x.rank)


@RULES.on(ops.DynamicUpdateSlice)
def update_everything(b: Builder, op: ops.DynamicUpdateSlice, node: Node) -> Value | None:
    x, update = node.operands[:2]
    return update if update.shape == x.shape else None
