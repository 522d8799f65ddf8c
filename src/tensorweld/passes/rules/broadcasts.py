"""Keeps splats canonical, and moves broadcasts after the ops that use them, so less is computed.

None of these changes which function is applied to which elements, so all are exact.
"""

from typing import Final

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Op, Value
from tensorweld.ir.types import Axes, Shape, pick
from tensorweld.passes.rules.table import Rules
from tensorweld.passes.splats import fill, full_like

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
