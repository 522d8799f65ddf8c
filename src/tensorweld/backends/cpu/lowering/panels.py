"""A product over panels: packs its right operand to suit a register tile.

Packing is written as a pad, a reshape and a transpose. So constant weights are packed by the constant
folder, loop-invariant ones are hoisted, and the planner may stage the rest.
"""

import functools
import math
from dataclasses import dataclass

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import Size, estimate, multiple_of
from tensorweld.ir.types import DType, other_axes
from tensorweld.library.tensor import Tensor, concatenate
from tensorweld.passes.compressed import is_compressed, rearranged
from tensorweld.passes.lower.integers import corrected, narrowed
from tensorweld.passes.lower.reduce import reduce_monoid
from tensorweld.target import DotStep, Target

MANY_ROWS = 5040  # Most heights of a register tile divide it.
_MAX_HEIGHT = 14
_SMALL_HEIGHT, _SMALL_REGISTERS = 4, 11  # For small code. That leaves tiles of up to two vectors.
_FMA_LATENCY = 4
_WAYS, _WAY_BYTES = 7, 4096
_L2_BYTES_A_CYCLE = 28

_FEW_RESULTS = 1 << 15
_FEWEST_ROWS = 24  # That shared panels are made for, or a batch of tiny images would be slow.
_DEPTH_BLOCK = 1024
_LARGE_WEIGHTS = 1 << 16  # Elements.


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


def panel_product(
    b: Builder, lhs: Value, rhs: Value, batch_rank: int, packed: bool, machine: Machine, usual_rows: int = 0
) -> Value:
    """[*batch, *rows, *depth] times [*batch, *depth, columns].

    Given `usual_rows`, the panels are made for that many whatever the batch, so specialisations share them.
    """
    *depth, columns = rhs.type.typical.shape[batch_rank:]
    results = math.prod(lhs.type.typical.shape[: -len(depth)]) * columns
    block = max(1, _DEPTH_BLOCK // math.prod(depth[1:]))
    is_deep = depth[0] >= 4 * block and math.prod(depth[1:]) <= 4 * _DEPTH_BLOCK
    is_wide = is_large_weight(rhs) and columns >= 8 * machine.target.lanes(lhs.dtype)
    if results <= _FEW_RESULTS and is_deep and not is_wide:
        # Too few results to share out: the threads take parts of the depth instead.
        block = next(
            (size for size in range(block, block // 2, -1) if multiple_of(rhs.shape[batch_rank]) % size == 0),
            block,
        )
        parts = _depth_first(b, lhs, lhs.rank - len(depth), block), _depth_first(b, rhs, batch_rank, block)
        partial = panel_product(b, *parts, batch_rank + 1, packed, machine)
        return reduce_monoid(b, Fn.ADD, partial, b.full(0, lhs.dtype), (0,))
    if factors := narrowed(b, lhs, rhs, batch_rank, machine.target):
        product = _product(b, factors.lhs, factors.rhs, batch_rank, True, machine, usual_rows, factors.step)
        return corrected(b, product, factors, rhs, batch_rank)
    return _product(b, lhs, rhs, batch_rank, packed, machine, usual_rows, None)


def _product(
    b: Builder,
    lhs: Value,
    rhs: Value,
    batch_rank: int,
    packed: bool,
    machine: Machine,
    usual_rows: int,
    step: DotStep | None,
) -> Value:
    target, last, columns = machine.target, rhs.rank - 1, rhs.shape[-1]
    rows = math.prod(lhs.shape[batch_rank : lhs.rank - last + batch_rank])
    rows = MANY_ROWS if isinstance(rows, Size) else rows  # No height would suit every remainder.
    dtype, instructions = (DType.I32, step.instructions) if step else (lhs.dtype, 1)
    is_widened = step is None and is_compressed(rhs)
    row_bytes = multiple_of(lhs.shape[-1]) * lhs.dtype.itemsize if last == batch_rank + 1 else 1

    def tile_for(rows: int, width: int | None) -> Tile:
        return register_tile(
            rows, estimate(columns), dtype, target, width, instructions, is_widened, row_bytes
        )

    tile = tile_for(
        rows, tile_for(max(estimate(usual_rows), _FEWEST_ROWS), None).width if usual_rows else None
    )
    streamed = packed and machine.is_cold and rhs.type.typical.nbytes >= target.l1_bytes
    order = (*range(batch_rank), last, *range(batch_rank, last), last + 1)

    def arrange(x: Value) -> Value:
        return b.transpose(_in_blocks(b, x, last, tile.width), order)

    if is_widened:  # The planner weighs widening in the kernel against widening a panel at a time.
        rhs = rearranged(b, rhs, arrange, lambda op, x: _widened(Tensor(b, x), op.dtype))
    else:
        rhs = arrange(rhs)
    if step:
        lhs = _filled_up(b, lhs, lhs.rank - 1, step.group)
        rhs = b.transpose(_in_blocks(b, rhs, last, step.group), (*range(last + 1), last + 2, last + 1))
    if packed and not is_widened:
        rhs = b.add(ops.Pin(ops.Placement.STORE), rhs)
    return b.add(ops.Matmul(batch_rank, columns, tile.height, streamed, step.group if step else 0), lhs, rhs)


@functools.lru_cache(maxsize=1 << 10)
def register_tile(
    rows: int,
    columns: int,
    dtype: DType,
    target: Target,
    width: int | None = None,
    instructions: int = 1,
    even: bool = False,
    row_bytes: int = 1,
) -> Tile:
    """`instructions` are those that each vector of sums takes in a step. `even` asks for pairs of vectors.

    `row_bytes` is how far apart the left factor's rows are, if that is known.
    """
    lanes, registers = target.lanes(dtype), target.registers_for(dtype)
    if target.small_code:
        rows_at_most, registers = min(rows, _SMALL_HEIGHT), min(registers, _SMALL_REGISTERS)
    else:
        rows_at_most = min(rows, _MAX_HEIGHT)
    tiles = []
    for vectors in [width // lanes] if width else range(1 + even, registers // 6 + 2, 1 + even):
        spare = vectors + max(instructions, 1 if target.fma else 2)
        spare += 2 * (target.architecture == "aarch64" and dtype.is_float)  # LLVM loads elements early.

        def step(height: int, vectors: int = vectors) -> float:
            streaming = vectors * target.vector_bytes / _L2_BYTES_A_CYCLE
            busiest = max(
                height * vectors * instructions / 2, (height + vectors) / 2, _FMA_LATENCY, streaming
            )
            # Rows that are a power of two apart fall in one set of the cache, which has few ways.
            crowding = max(0, height - _WAYS) / (8 if row_bytes % _WAY_BYTES else 1)
            return busiest + (height + vectors) / 16 + streaming / 8 + crowding if height else 0

        for height in range(1, min(rows_at_most, (registers - spare) // vectors) + 1):
            panel = rows // height * step(height) + step(rows % height)
            tiles.append(Tile(height, vectors * lanes, panel * -(-columns // (vectors * lanes))))
    return min(tiles, key=lambda tile: tile.cycles)


def is_large_weight(x: Value) -> bool:
    """Such a value is packed in one way whatever it multiplies, so that specialisations can share it."""
    source = x
    while isinstance(source.op, ops.Reshape | ops.Transpose | ops.Convert):
        source = source.operands[0]
    return is_compressed(x) or (isinstance(source.op, ops.Constant) and x.type.typical.size >= _LARGE_WEIGHTS)


def _widened(panels: Tensor, dtype: DType) -> Value:
    """Weights of four bits or fewer are stored two to a byte, one from each half of a panel's row."""
    width = panels.shape[-1]
    if not panels.dtype.is_sub_byte or width % 2:
        return panels.astype(dtype).value
    bits = panels.astype(DType.sized(panels.dtype.kind, 4)).view(DType.U4).astype(DType.U8)
    words = (bits.slice(-1, 0, width // 2) | bits.slice(-1, width // 2, width) << 4).astype(DType.I32)
    halves = [words << 28 >> 28, words << 24 >> 28] if panels.dtype.is_signed else [words & 15, words >> 4]
    return concatenate(halves, -1).astype(dtype).value


def _filled_up(b: Builder, x: Value, axis: int, size: int) -> Value:
    """With zeros, to a multiple of `size`."""
    return Tensor(b, x).pad(axis, 0, -x.shape[axis] % size).value


def _in_blocks(b: Builder, x: Value, axis: int, size: int) -> Value:
    """Splits an axis in two."""
    x = _filled_up(b, x, axis, size)
    return b.reshape(x, (*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :]))


def _depth_first(b: Builder, x: Value, axis: int, block: int) -> Value:
    return b.transpose(_in_blocks(b, x, axis, block), (axis, *other_axes(x.rank + 1, (axis,))))
