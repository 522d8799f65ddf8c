"""Rough cycles for ops apart and merged, and for the copies that merging adds."""

import math
from collections.abc import Sequence
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import pick
from tensorweld.passes.merge.batching import Side
from tensorweld.passes.merge.stacks import Rows, Run, Stack, length, needs_gather

_VECTOR_BYTES: Final = 32
_CODE: Final = 0.5  # Fetching an op's instructions, when each member has its own.
_KERNEL: Final = 16  # Starting loops, storing a result and waiting to load it again.
_ACROSS_LANES: Final = 3  # Summing the lanes of a vector.
_PIECE: Final = 4  # Each part of a concatenation.
_SLOW: Final = 12
_QUICK: Final = (
    ops.MONOIDS
    | {Fn.SUBTRACT, Fn.NEGATE, Fn.ABS, Fn.SIGN, Fn.NOT, Fn.FLOOR, Fn.CEIL, Fn.ROUND_EVEN, Fn.IS_FINITE}
    | {Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT, Fn.SHIFT_RIGHT_SIGNED, Fn.FMA}
)


def apart(node: Node) -> float:
    """One member, left as it is."""
    if isinstance(node.op, ops.Reshape):
        return 0
    return _CODE + _overhead(node) + _alone(node)


def merged(node: Node, count: int, side: Side) -> float:
    """`count` members like this one."""
    result = node.results[0]
    if isinstance(node.op, ops.Reshape):
        return 0
    if isinstance(node.op, ops.Elementwise):
        flat = _vectors(count * result.type.size, node.operands[-1])
        # Fused with a broadcast or a sum, it runs row by row and not as one flat loop.
        rows = count * _row_by_row(result) if side is Side.FIRST else result.type.size * _row(count, result)
        return _weight(node) * (flat + rows) / 2 if result.shape else _weight(node) * flat
    if side is Side.FIRST:  # Each member still starts and finishes short loops of its own.
        return (count + 1) * _overhead(node) / 2 + count * _alone(node)
    steps = node.operands[0].type.size if isinstance(node.op, ops.Reduce) else result.type.size
    if isinstance(node.op, ops.Dot):
        steps *= math.prod(pick(node.operands[0].shape, node.op.lhs_contract))
        if steps > max(x.type.size for x in node.operands):
            steps *= 2  # Apart, a product of two matrices would have had a register tile.
    return _overhead(node) + steps * _row(count, result)


def storing(member: Value, count: int = 1) -> float:
    """Writing `count` values like `member` side by side."""
    return _PIECE + _vectors(count * member.type.size, member)


def unstacking(member: Value, side: Side) -> float:
    return 1 + (member.type.size if side is Side.LAST else _vectors(member.type.size, member))


def stacking(member: Value, runs: Sequence[Run], side: Side) -> float:
    """Putting together a column of values like `member`."""
    count, size = sum(run.count for run in runs), member.type.size
    cycles, sources = 0.0, dict.fromkeys(run.source for run in runs)
    for source in sources:
        if side is Side.LAST and not isinstance(source, Stack) and (len(runs) > 1 or length(source) > 1):
            cycles += length(source) * size * (size > 1)  # It is transposed.
        if len(runs) > 1 and not isinstance(source, Stack | Rows):
            cycles += storing(member)
    if needs_gather(runs):
        table = _vectors(sum(map(length, sources)) * size, member) if len(sources) > 1 else 0
        return cycles + _KERNEL + table + count * unstacking(member, side)
    if len(runs) > 1:
        return cycles + _KERNEL + _vectors(count * size, member)
    return cycles + (0 if runs[0].step in (0, 1) else count * unstacking(member, side) / 2)


def _vectors(elements: int, like: Value) -> int:
    """Narrow types are mostly computed in 32 bits, or mask values that are."""
    return -(-elements * max(like.dtype.itemsize, 4) // _VECTOR_BYTES)


def _row(elements: int, like: Value) -> int:
    """A row that ends within a vector has a masked tail, and puts the rows after it out of line."""
    vectors = _vectors(elements, like)
    return vectors + (vectors > 1 and _vectors(elements + 1, like) == vectors)


def _row_by_row(x: Value) -> int:
    row = next((size for size in reversed(x.shape) if size > 1), 1)
    return x.type.size // row * _row(row, x)


def _weight(node: Node) -> int:
    return _SLOW if isinstance(node.op, ops.Apply) and node.op.fn not in _QUICK else 1


def _overhead(node: Node) -> int:
    return _KERNEL if isinstance(node.op, ops.Dot | ops.Reduce | ops.DynamicUpdateSlice) else 0


def _alone(node: Node) -> float:
    x, result = node.operands[0], node.results[0]
    match node.op:
        case ops.Elementwise():
            return _weight(node) * _vectors(result.type.size, node.operands[-1])
        case ops.Reduce(axes):
            return _row_by_row(x) + (x.rank - 1 in axes) * _ACROSS_LANES * result.type.size
        case ops.Dot(lhs_contract):  # Lanes run along the result or the depth, whichever is quicker.
            depth = math.prod(pick(x.shape, lhs_contract))
            return min(depth * _row_by_row(result), result.type.size * (_row(depth, x) + _ACROSS_LANES))
    return _row_by_row(result)
