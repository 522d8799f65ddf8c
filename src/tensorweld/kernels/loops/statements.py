"""The statements of the loop IR. Every expression they name was computed by an earlier `Let`."""

from dataclasses import dataclass
from typing import TypeAlias

from tensorweld.ir.types import DType
from tensorweld.kernels.loops.expr import Expr
from tensorweld.memory.buffer import Buffer

Block: TypeAlias = list["Statement"]


@dataclass(frozen=True, slots=True, eq=False)
class Variable:
    """A register that can be assigned more than once."""

    dtype: DType
    lanes: int


@dataclass(frozen=True, slots=True, eq=False)
class Kernel:
    """Runs `body` for each `task` below `tasks`: in any order and on any thread, if `parallel`."""

    task: Expr
    tasks: int
    parallel: bool
    inline: bool  # So little code that it is better copied into its caller.
    parameters: int
    local_bytes: int
    body: Block
    polls: bool = False  # Whether there is a `Poll` in it, or in a kernel that it launches.


@dataclass(frozen=True, slots=True, eq=False)
class Routine:
    """A pure function that is kept out of line."""

    parameters: tuple[Expr, ...]
    body: Block
    result: Expr


@dataclass(frozen=True, slots=True)
class Let:
    expr: Expr


@dataclass(frozen=True, slots=True)
class Store:
    """Indices and masks are as for a load. Where lanes collide, the highest wins."""

    buffer: Buffer
    index: Expr
    value: Expr
    mask: Expr | None


@dataclass(frozen=True, slots=True)
class Prefetch:
    """A hint that this byte of the buffer will be read after a while. It may be out of range."""

    buffer: Buffer
    offset: Expr


@dataclass(frozen=True, slots=True)
class Assign:
    variable: Variable
    value: Expr


@dataclass(frozen=True, slots=True)
class For:
    counter: Expr
    start: Expr
    stop: Expr
    step: int
    body: Block
    most_steps: int | None = None
    unrolled: int | None = None  # On a GPU, how many copies of the body to ask its compiler for.


@dataclass(frozen=True, slots=True)
class Repeat:
    """Runs `body` again and again, until a `Break` inside it leaves."""

    body: Block


@dataclass(frozen=True, slots=True)
class Break:
    """Leaves the innermost `Repeat` if the condition holds."""

    condition: Expr


@dataclass(frozen=True, slots=True)
class If:
    condition: Expr
    body: Block


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Kernel
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True, slots=True)
class Copy:
    source: Buffer
    destination: Buffer
    polls: bool = False  # Whether a huge one looks for an interrupt between its pieces.


@dataclass(frozen=True, slots=True)
class Communicate:
    """Calls the runtime's `exchange`, which `runtime.abi` describes, and stores its result in `rank`."""

    sent: Buffer
    received: Buffer
    peers: Buffer
    rank: Buffer
    numbers: tuple[int, ...]  # The rest of the arguments.


@dataclass(frozen=True, slots=True)
class ReadClock:
    """Sets an I64 to the processor's counter, which ticks at a steady rate. Only profiling uses it."""

    variable: Variable


@dataclass(frozen=True, slots=True)
class Poll:
    """Ends the program, or the kernel that it is in, if the user has interrupted it."""


@dataclass(frozen=True, slots=True)
class Barrier:
    """Waits for all the threads of a GPU's block, which then see each other's stores to any memory.

    Every thread of the block must reach it, and so it is with the three statements that follow.
    """


@dataclass(frozen=True, slots=True)
class Exchange:
    """A lane shuffle. The variable takes `value` from the thread whose number is this one's ^ `distance`."""

    variable: Variable
    value: Expr
    distance: int  # Less than a warp.


@dataclass(frozen=True, slots=True)
class TileLoad:
    """A warp loads four tiles of 8 rows of 16 bytes from shared memory, as PTX's `ldmatrix` does.

    Thread `8 * t + r` gives the index of the first U32 in row `r` of tile `t`. Thread `4 * r + w` gets word
    `w` of row `r` of each tile, which is first `transposed` if asked, as 8 by 8 elements of two bytes.
    """

    words: tuple[Variable, ...]
    buffer: Buffer
    index: Expr
    transposed: bool


@dataclass(frozen=True, slots=True)
class TileProduct:
    """A warp's tensor cores add a product to a 16 by 8 tile of sums, which are f32, or i32 for I8.

    Each thread holds its fragments as PTX lays them out: four sums, and four and two U32s of the factors.
    For F16 and BF16 that is `mma.m16n8k16`, and for I8 `mma.m16n8k32`. F32 stands for TF32 and
    `mma.m16n8k8`, which ignores the low 13 bits of each factor.
    """

    dtype: DType
    sums: tuple[Variable, ...]
    left: tuple[Expr, ...]
    right: tuple[Expr, ...]


Statement: TypeAlias = (
    Let | Store | Prefetch | Assign | For | Repeat | Break | If | Launch | Copy | ReadClock | Poll
) | (Communicate | Barrier | Exchange | TileLoad | TileProduct)
