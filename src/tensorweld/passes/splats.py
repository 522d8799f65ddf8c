"""Splats: tensors of one repeated constant. The canonical form is a Broadcast of a scalar Constant."""

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import Array


def splat_constant(value: Value) -> ops.Constant | None:
    """The scalar of a canonical splat. Unlike `patterns.splat`, this never walks a chain of views."""
    node = value.node
    if node and isinstance(node.op, ops.Broadcast):
        node = node.operands[0].node
    return node.op if node and isinstance(node.op, ops.Constant) and not node.op.type.shape else None


def fill(b: Builder, scalar: Value, like: Value) -> Value:
    return b.broadcast(scalar, like.shape, ())


def full_like(b: Builder, number: complex | Array, like: Value) -> Value:
    return b.full(number, like.dtype, like.shape)
