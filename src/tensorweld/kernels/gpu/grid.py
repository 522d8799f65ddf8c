"""A GPU kernel."""

from dataclasses import dataclass

from tensorweld.kernels.loops.expr import Expr
from tensorweld.kernels.loops.statements import Block


@dataclass(frozen=True, slots=True, eq=False)
class Grid:
    """Runs `body` in each of `threads` threads of each of `blocks` blocks. Their numbers are I32 symbols.

    Buffers are PARAMETER or SHARED, aligned to 16 bytes. Parameters may be the same memory as each other.
    Nothing is masked, and every expression is a scalar but for two: a LOAD of 2 or 4 lanes, of which a
    SHUFFLE picks one, and the PACK that a Store takes. Their lanes have 32 or 64 bits, and they move at most
    16 bytes, aligned to their size. Indices are I32 or I64.
    """

    block: Expr
    thread: Expr
    blocks: int
    threads: int
    parameters: int
    shared_bytes: int
    body: Block
    keeps_sums: bool = False  # In many registers. Fewer blocks at once are then better than spilling them.
