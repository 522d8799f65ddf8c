"""A product over panels: chooses its register tile, and packs its right operand to suit.

Packing is written as a pad, a reshape and a transpose. So constant weights are packed by the constant
folder, loop-invariant ones are hoisted, and the planner may stage the rest.
"""

import math
from dataclasses import dataclass

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, other_axes
from tensorweld.passes.lower.reduce import reduce_monoid
from tensorweld.target.cpu import Target

_FEW_RESULTS = 1 << 15
_DEPTH_BLOCK = 1024
_MAX_HEIGHT = 14
_FMA_LATENCY = 4
_WAYS = 7
_L2_BYTES_A_CYCLE = 28
_LARGE_WEIGHTS = 1 << 16  # Elements.
_MANY_ROWS = 5040  # Most heights divide it.


@dataclass(frozen=True, slots=True)
class Machine:
    """The target, as one program finds it."""

    target: Target
    is_cold: bool  # Whether the program's weights are too many to stay in the second-level cache.


@dataclass(frozen=True, slots=True)
class Tile:
    height: int
    width: int
    cycles: float  # For one step of depth over the whole result.


def is_large_weight(x: Value) -> bool:
    """Such a value is packed in one way whatever it multiplies, so that specialisations can share it."""
    source = x
    while isinstance(source.op, ops.Reshape | ops.Transpose | ops.Convert):
        source = source.operands[0]
    return isinstance(source.op, ops.Constant) and x.type.size >= _LARGE_WEIGHTS


def register_tile(rows: int, columns: int, dtype: DType, target: Target, width: int | None = None) -> Tile:
    lanes = target.lanes(dtype)
    tiles = []
    for vectors in [width // lanes] if width else range(1, target.registers // 6 + 2):
        spare = vectors + (1 if target.fma else 2)

        def step(height: int, vectors: int = vectors) -> float:
            streaming = vectors * target.vector_bytes / _L2_BYTES_A_CYCLE
            busiest = max(height * vectors / 2, (height + vectors) / 2, _FMA_LATENCY, streaming)
            # Rows that are a power of two apart fall in one set of the cache, which has few ways.
            crowding = max(0, height - _WAYS) / 8
            return busiest + (height + vectors) / 16 + streaming / 8 + crowding if height else 0

        for height in range(1, min(rows, _MAX_HEIGHT, (target.registers - spare) // vectors) + 1):
            panel = rows // height * step(height) + step(rows % height)
            tiles.append(Tile(height, vectors * lanes, panel * -(-columns // (vectors * lanes))))
    return min(tiles, key=lambda tile: tile.cycles)


def panel_product(
    b: Builder, lhs: Value, rhs: Value, batch_rank: int, packed: bool, machine: Machine, shared: bool = False
) -> Value:
    """[*batch, *rows, *depth] times [*batch, *depth, columns]. `shared` panels do not depend on the rows."""
    *leading, columns = rhs.shape
    depth, target = rhs.shape[batch_rank:-1], machine.target
    is_weight = is_large_weight(rhs)
    results = math.prod(lhs.shape[: -len(depth)]) * columns
    block = max(1, _DEPTH_BLOCK // math.prod(depth[1:]))
    is_deep = depth[0] >= 4 * block and math.prod(depth[1:]) <= 4 * _DEPTH_BLOCK
    if results <= _FEW_RESULTS and is_deep and not (is_weight and columns >= 8 * target.lanes(lhs.dtype)):
        # Too few results to share out: the threads take parts of the depth instead.
        block = next((size for size in range(block, block // 2, -1) if depth[0] % size == 0), block)
        parts = _depth_first(b, lhs, lhs.rank - len(depth), block), _depth_first(b, rhs, batch_rank, block)
        partial = panel_product(b, *parts, batch_rank + 1, packed, machine)
        return reduce_monoid(b, Fn.ADD, partial, b.full(0, lhs.dtype), (0,))
    width = register_tile(_MANY_ROWS, columns, lhs.dtype, target).width if shared else None
    tile = register_tile(math.prod(lhs.shape[batch_rank : -len(depth)]), columns, lhs.dtype, target, width)
    streamed = packed and machine.is_cold and rhs.type.nbytes >= target.l1_bytes
    rhs = _in_blocks(b, rhs, len(leading), tile.width)
    order = (*range(batch_rank), len(leading), *range(batch_rank, len(leading)), len(leading) + 1)
    rhs = b.transpose(rhs, order)
    if packed:
        rhs = b.add(ops.Pin(ops.Placement.STORE), rhs)
    return b.add(ops.Matmul(batch_rank, columns, tile.height, streamed), lhs, rhs)


def _in_blocks(b: Builder, x: Value, axis: int, size: int) -> Value:
    """Splits an axis in two, after filling it up with zeros to a multiple of `size`."""
    count, zeros = -(-x.shape[axis] // size), (0,) * x.rank
    if extra := count * size - x.shape[axis]:
        x = b.add(ops.Pad(zeros, (*zeros[:axis], extra, *zeros[axis + 1 :]), zeros), x, b.full(0, x.dtype))
    return b.reshape(x, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))


def _depth_first(b: Builder, x: Value, axis: int, block: int) -> Value:
    return b.transpose(_in_blocks(b, x, axis, block), (axis, *other_axes(x.rank + 1, (axis,))))
