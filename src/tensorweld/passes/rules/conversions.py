"""Shortens chains of conversions, where the step that is dropped loses nothing."""

from functools import cache
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.types import DType
from tensorweld.passes.rules.table import Rules

RULES: Final = Rules()


@cache
def _holds(target: DType, source: DType) -> bool:
    """Whether every value of `source`, special ones included, is a value of `target`."""
    if target is source:
        return True
    if source.is_complex or target.is_complex:
        return False
    if not target.is_float:
        least, greatest = target.limits
        return not source.is_float and least <= source.limits[0] and source.limits[1] <= greatest
    if target.bits < 16:  # Most 8-bit floats lack infinities or a zero.
        return False
    room = target.finfo
    if not source.is_float:
        return source.bits <= int(room.nmant) + 1
    needed = source.finfo
    return bool(needed.nmant <= room.nmant and needed.maxexp <= room.maxexp and needed.minexp >= room.minexp)


@RULES.on(ops.Convert)
def convert_once(b: Builder, op: ops.Convert, node: Node) -> Value | None:
    (x,) = node.operands
    if x.dtype is op.dtype:
        return x
    if not isinstance(x.op, ops.Convert) or not _holds(x.dtype, (source := x.operands[0]).dtype):
        return None
    # By way of a float, an integer that does not fit saturates. Converted directly, it wraps.
    saturates = source.dtype.is_integer and x.dtype.is_float and op.dtype.is_integer
    return None if saturates and not _holds(op.dtype, source.dtype) else b.convert(source, op.dtype)


@RULES.on(ops.Bitcast)
def bitcast_once(b: Builder, op: ops.Bitcast, node: Node) -> Value | None:
    (x,) = node.operands
    if x.dtype is op.dtype:
        return x
    return b.add(op, x.operands[0]) if isinstance(x.op, ops.Bitcast) else None
