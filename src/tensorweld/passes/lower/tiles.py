"""Chooses the register tile of a product."""

import functools
from dataclasses import dataclass

from tensorweld.ir.types import DType
from tensorweld.target.cpu import Target

_MAX_HEIGHT = 14
_SMALL_HEIGHT, _SMALL_REGISTERS = 4, 11  # For small code. That leaves tiles of up to two vectors.
_FMA_LATENCY = 4
_WAYS, _WAY_BYTES = 7, 4096
_L2_BYTES_A_CYCLE = 28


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
