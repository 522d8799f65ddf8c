"""The statements of the loop IR. Every expression they name was computed by an earlier `Let`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorweld.codegen.expr import Expr, Prim
from tensorweld.ir.types import DType
from tensorweld.schedule.buffer import Buffer
from tensorweld.schedule.printer import buffer_name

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
    is_sized: bool = False  # Whether it reads the table of sizes. `tasks` and `local_bytes` may be symbolic.
    shares_if: int = 0  # A parallel kernel stays on the calling thread when this size is negative.
    calls: bool = False  # Whether there is a `Call` in it.

    @property
    def takes_context(self) -> bool:
        return self.polls or self.is_sized or self.calls


@dataclass(frozen=True, slots=True, eq=False)
class Routine:
    """A pure function that is kept out of line."""

    parameters: tuple[Expr, ...]
    body: Block
    result: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Procedure:
    """A function of some buffers, which may overlap, and some scalars."""

    name: str
    buffers: int
    parameters: tuple[Expr, ...]
    body: Block
    polls: bool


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
class ScalarNest:
    """Loops around scalar kernels. They are a function of their own, which gets LLVM's loop passes.

    It uses no expression from outside. Of the private buffers that it writes, only `results` are read later.
    """

    body: Block
    results: frozenset[Buffer]


@dataclass(frozen=True, slots=True)
class Shared:
    """Runs `body` for ranges from `begin` to `end` that together cover the tasks: on threads, if that `pays`.

    The body is a function of its own, and uses no other expression from outside. Of the tasks that fail,
    the first decides how the program ends.
    """

    tasks: Expr
    pays: Expr
    begin: Expr
    end: Expr
    body: Block
    own: frozenset[Buffer]  # Each thread has its own. Those that are not private start its scratch,
    own_bytes: int  # and its kernels' scratch follows.
    symbols: int  # How much of the table of sizes it may use.


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Kernel
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True, slots=True)
class Call:
    """If there is a condition `on_threads`, the first argument counts tasks, and each gets a call."""

    procedure: Procedure
    pointers: tuple[tuple[Buffer, Expr], ...]  # With offsets in bytes.
    arguments: tuple[Expr, ...]
    on_threads: Expr | None = None


@dataclass(frozen=True, slots=True)
class Copy:
    source: Buffer
    destination: Buffer
    polls: bool = False  # Whether a huge one looks for an interrupt between its pieces.
    number: int | None = None  # What the source holds, if that is a constant integer.
    kernel: Kernel | None = None  # If threads share the copy, it takes the source and the destination.


@dataclass(frozen=True, slots=True)
class CallOut:
    """Makes the custom call that has this place in the context's table. Ends the program if that fails."""

    number: int
    buffers: tuple[Buffer, ...]
    draw: str = ""  # The kind of a scalar draw, whose code is inlined.


@dataclass(frozen=True, slots=True)
class Fail:
    """Ends the program with the failure of this number, if the condition holds."""

    condition: Expr
    number: int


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
) | (ScalarNest | Shared | Call | CallOut | Fail | Barrier | Exchange | TileLoad | TileProduct)


def print_loops(body: Block) -> str:
    """Prints the loop IR for people to read. Nothing parses it.

    for x1 in range(0, 1000, 8):
      x2: f32x8 = load(parameter0, x1)
      parameter1[x1] = x2

    The program, then its kernels in order of first launch, then the routines and procedures they call.
    """
    kernels: list[Kernel] = []
    routines: list[Routine | Procedure] = []
    lines = ["program:", *_Printer(kernels, routines).block(body, "  ")]
    for number, kernel in enumerate(kernels):
        printer = _Printer(kernels, routines)
        how = "parallel" if kernel.parallel else "inlined" if kernel.inline else "serial"
        task = f"{printer.name(kernel.task)} in range({kernel.tasks})"
        lines += ["", f"kernel{number}, {how}, {kernel.local_bytes} local bytes, for {task}:"]
        lines += printer.block(kernel.body, "  ")
    for number, routine in enumerate(routines):
        printer = _Printer(kernels, routines)
        name = routine.name if isinstance(routine, Procedure) else "routine"
        lines += ["", f"{name}{number}({', '.join(map(printer.name, routine.parameters))}):"]
        lines += printer.block(routine.body, "  ")
        lines += [f"  return {printer.name(routine.result)}"] if isinstance(routine, Routine) else []
    return "\n".join([*lines, ""])


def _numbers(bits: tuple[int, ...], dtype: DType) -> str:
    values = np.array(bits, f"u{dtype.itemsize}").view(dtype.numpy)
    return str(values[0]) if len(bits) == 1 else f"[{' '.join(map(str, values))}]"


class _Printer:
    """Prints one function, and adds what that launches and calls to `kernels` and `routines`."""

    def __init__(self, kernels: list[Kernel], routines: list[Routine | Procedure]) -> None:
        self._kernels = kernels
        self._routines = routines
        self._names: dict[Expr | Variable, str] = {}

    def name(self, item: Expr | Variable) -> str:
        if isinstance(item, Expr) and item.prim is Prim.CONSTANT and isinstance(item.attr, tuple):
            return _numbers(item.attr, item.dtype)
        return self._names.setdefault(item, f"{'x' if isinstance(item, Expr) else 'var'}{len(self._names)}")

    def _number(self, routine: Routine | Procedure) -> int:
        if routine not in self._routines:
            self._routines.append(routine)
        return self._routines.index(routine)

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for statement in block:
            match statement:
                case Let(expr) if expr.prim is Prim.CONSTANT:
                    pass  # It is written out where it is used.
                case For(counter, start, stop, step, body):
                    bounds = f"{self.name(start)}, {self.name(stop)}, {step}"
                    yield f"{indent}for {self.name(counter)} in range({bounds}):"
                    yield from self.block(body, indent + "  ")
                case Repeat(body) | ScalarNest(body):
                    yield f"{indent}{'repeat' if isinstance(statement, Repeat) else 'scalar nest'}:"
                    yield from self.block(body, indent + "  ")
                case Shared(tasks, pays, begin, end, body):
                    part = f"{self.name(begin)} to {self.name(end)} of {self.name(tasks)}"
                    yield f"{indent}tasks {part}, on threads if {self.name(pays)}:"
                    yield from self.block(body, indent + "  ")
                case If(condition, body):
                    yield f"{indent}if {self.name(condition)}:"
                    yield from self.block(body, indent + "  ")
                case _:
                    yield indent + self._simple(statement)

    def _simple(self, statement: Statement) -> str:
        match statement:
            case Let(expr):
                lanes = f"x{expr.lanes}" if expr.lanes > 1 else ""
                return f"{self.name(expr)}: {expr.dtype}{lanes} = {self._formula(expr)}"
            case Store(buffer, index, value, mask):
                where = "" if mask is None else f" where {self.name(mask)}"
                return f"{buffer_name(buffer)}[{self.name(index)}] = {self.name(value)}{where}"
            case Prefetch(buffer, offset):
                return f"prefetch byte {self.name(offset)} of {buffer_name(buffer)}"
            case Assign(variable, value):
                return f"{self.name(variable)} = {self.name(value)}"
            case ReadClock(variable):
                return f"{self.name(variable)} = clock()"
            case Exchange(variable, value, distance):
                return f"{self.name(variable)} = {self.name(value)} of thread ^ {distance}"
            case TileLoad(words, buffer, index, transposed):
                tiles = f"tiles at {buffer_name(buffer)}[{self.name(index)}]{', transposed' * transposed}"
                return f"({', '.join(map(self.name, words))}) = {tiles}"
            case TileProduct(dtype, sums, left, right):
                total, x, y = (", ".join(map(self.name, part)) for part in (sums, left, right))
                return f"({total}) += ({x}) @ ({y}) as {dtype}"
            case Call(procedure, pointers, arguments, on_threads):
                passed = [f"{buffer_name(x)} + {self.name(at)}" for x, at in pointers]
                passed += map(self.name, arguments)
                call = f"{procedure.name}{self._number(procedure)}({', '.join(passed)})"
                return call if on_threads is None else f"each {call}, on threads if {self.name(on_threads)}"
            case CallOut(number, buffers):
                return f"custom_call{number}({', '.join(map(buffer_name, buffers))})"
            case Fail(condition, number):
                return f"fail with {number} if {self.name(condition)}"
            case Break(condition):
                return f"break if {self.name(condition)}"
            case Launch(kernel, buffers):
                if kernel not in self._kernels:
                    self._kernels.append(kernel)
                return f"kernel{self._kernels.index(kernel)}({', '.join(map(buffer_name, buffers))})"
            case Copy(source, destination):
                return f"copy {source.nbytes} bytes from {buffer_name(source)} to {buffer_name(destination)}"
        return type(statement).__name__.lower()

    def _formula(self, expr: Expr) -> str:
        has_epoch = expr.prim in (Prim.LOAD, Prim.RUN, Prim.READ)
        parts = [self.name(arg) for arg in expr.args[has_epoch:]]
        match expr.attr:
            case None:
                pass
            case Buffer() as buffer:
                parts.insert(0, buffer_name(buffer))
            case Variable() as variable:
                parts.insert(0, self.name(variable))
            case Routine() as routine:
                parts.insert(0, f"routine{self._number(routine)}")
            case tuple() as table if expr.prim in (Prim.LOOKUP, Prim.PERMUTE):
                parts.append(_numbers(table, expr.dtype))
            case other:
                parts.append(str(other))
        return f"{expr.prim.name.lower()}({', '.join(parts)})"
