"""Rules for broadcasts and the other ops that only move elements."""

from typing import Final

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Op, Value
from tensorweld.ir.sizes import Size, larger, smaller, surely_le, surely_lt
from tensorweld.ir.types import Axes, Shape, pick
from tensorweld.passes.rewrite import fill, full_like, splat_constant
from tensorweld.passes.rules import Rules

# Keeps splats canonical, and moves broadcasts after the ops that use them, so less is computed.
#
# None of these changes which function is applied to which elements, so all are exact.

RULES: Final = Rules()


def _long_axes(shape: Shape) -> Axes:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _varying_axes(op: ops.Broadcast, source: Value) -> Axes:
    """The axes of a broadcast's result that its source runs along, in the source's order."""
    return pick(op.axes, _long_axes(source.shape))


def _spread(b: Builder, source: Value, shape: Shape, varying: Axes) -> Value:
    """Broadcasts `source`, given where its axes longer than 1 go."""
    return b.broadcast(b.reshape(source, _squeezed(source.shape)), shape, varying)


def _repeated_scalar(x: Value) -> Value | None:
    return x.operands[0] if isinstance(x.op, ops.Broadcast) and not x.operands[0].shape else None


@RULES.on(ops.Constant)
def find_splat(b: Builder, op: ops.Constant, node: Node) -> Value | None:
    """Compares bits, so that 0.0 and -0.0 differ."""
    if not op.type.shape or op.is_deferred:
        return None
    flat = op.array.reshape(-1)
    if flat[:1].tobytes() != flat[-1:].tobytes():
        return None
    words = flat.view(f"u{min(flat.itemsize, 8)}").reshape(flat.size, -1)
    return full_like(b, flat[0], node.results[0]) if np.all(words == words[0]) else None


@RULES.on(ops.SizeValue)
def know_size(b: Builder, op: ops.SizeValue, node: Node) -> Value | None:
    return None if isinstance(op.size, Size) else full_like(b, op.size, node.results[0])


@RULES.on(ops.Iota)
def count_to_one(b: Builder, op: ops.Iota, node: Node) -> Value | None:
    return full_like(b, 0, node.results[0]) if op.type.shape[op.axis] == 1 else None


@RULES.on(ops.View, ops.DynamicSlice, ops.Gather)
def read_one_value(b: Builder, op: Op, node: Node) -> Value | None:
    scalar = _repeated_scalar(node.operands[0])
    return None if scalar is None else fill(b, scalar, node.results[0])


@RULES.on(ops.Pad, ops.Concatenate)
def join_one_value(b: Builder, op: Op, node: Node) -> Value | None:
    scalar = _repeated_scalar(node.operands[0])
    if scalar is None or not all(x is scalar or _repeated_scalar(x) is scalar for x in node.operands):
        return None
    return fill(b, scalar, node.results[0])


@RULES.on(ops.Elementwise)
def compute_before_broadcasting(b: Builder, op: Op, node: Node) -> Value | None:
    """f(broadcast(x), broadcast(y)) -> broadcast(f(x, y)), on the axes along which x or y varies."""
    sources = []
    for x in node.operands:
        if not isinstance(x.op, ops.Broadcast):
            return None
        sources.append((x.operands[0], _varying_axes(x.op, x.operands[0])))
    shape = node.results[0].shape
    varying = tuple(sorted({axis for _, axes in sources for axis in axes}))
    if len(varying) == len(shape):
        return None
    small = [_spread(b, x, pick(shape, varying), tuple(map(varying.index, axes))) for x, axes in sources]
    return b.broadcast(b.add(op, *small), shape, varying)


@RULES.on(ops.Broadcast)
def broadcast_once(b: Builder, op: ops.Broadcast, node: Node) -> Value | None:
    (x,) = node.operands
    if x.shape == op.shape and op.axes == tuple(range(x.rank)):
        return x
    match x.op:
        case ops.Broadcast(axes=inner):
            return b.broadcast(x.operands[0], op.shape, pick(op.axes, inner))
        case ops.Reshape() if x.operands[0].shape == _squeezed(x.shape):
            return b.broadcast(x.operands[0], op.shape, _varying_axes(op, x))
    return None


@RULES.on(ops.Transpose)
def transpose_broadcast(b: Builder, op: ops.Transpose, node: Node) -> Value | None:
    (x,) = node.operands
    if not isinstance(x.op, ops.Broadcast):
        return None
    return b.broadcast(x.operands[0], node.results[0].shape, tuple(map(op.axes.index, x.op.axes)))


@RULES.on(ops.Reshape)
def reshape_broadcast(b: Builder, op: ops.Reshape, node: Node) -> Value | None:
    """Fires if the reshape, or else the broadcast, only adds and removes axes of size 1."""
    (x,) = node.operands
    if not isinstance(x.op, ops.Broadcast):
        return None
    source = x.operands[0]
    varying = _varying_axes(x.op, source)
    if _squeezed(x.shape) == _squeezed(op.shape):
        moved = dict(zip(_long_axes(x.shape), _long_axes(op.shape), strict=True))
        return _spread(b, source, op.shape, tuple(moved[axis] for axis in varying))
    return b.reshape(source, op.shape) if varying == _long_axes(x.shape) else None


@RULES.on(ops.Slice)
def slice_before_broadcasting(b: Builder, op: ops.Slice, node: Node) -> Value | None:
    (x,) = node.operands
    if not isinstance(x.op, ops.Broadcast):
        return None
    source = x.operands[0]
    ranges = [
        (0, 1, 1) if size == 1 else (op.starts[axis], op.limits[axis], op.strides[axis])
        for size, axis in zip(source.shape, x.op.axes, strict=True)
    ]
    starts, limits, strides = (tuple(entry[part] for entry in ranges) for part in range(3))
    return b.broadcast(b.add(ops.Slice(starts, limits, strides), source), node.results[0].shape, x.op.axes)


# Collapses chains of ops that only move elements. Each result element stays the same element.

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
        if surely_le(0, first) and surely_lt(first + reach, part.shape[axis]):
            return _slice(b, part, (*op.starts[:axis], first, *op.starts[axis + 1 :]), shape, op.strides)
        first -= part.shape[axis]
    return None


@RULES.on(ops.Pad)
def crop(b: Builder, op: ops.Pad, node: Node) -> Value | None:
    """A pad that adds no element is a slice."""
    x = node.operands[0]
    has_gaps = any(gap and size != 1 for gap, size in zip(op.interior, x.shape, strict=True))
    if has_gaps or not all(surely_le(edge, 0) for edge in op.low + op.high):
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
        starts.append(0 if constant is None else larger(0, smaller(int(constant.array), whole - size)))
    return _slice(b, x, tuple(starts), op.sizes, (1,) * x.rank)


@RULES.on(ops.DynamicUpdateSlice)
def update_everything(b: Builder, op: ops.DynamicUpdateSlice, node: Node) -> Value | None:
    x, update = node.operands[:2]
    return update if update.shape == x.shape else None
