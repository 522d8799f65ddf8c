"""Prints the loop IR for people to read. Nothing parses it.

for x1 in range(0, 1000, 8):
  x2: f32x8 = load(parameter0, x1)
  parameter1[x1] = x2
"""

from collections.abc import Iterator

import numpy as np

from tensorweld.ir.types import DType
from tensorweld.kernels.loops import statements as s
from tensorweld.kernels.loops.expr import Expr, Prim
from tensorweld.memory.buffer import Buffer
from tensorweld.memory.printer import buffer_name


def print_loops(body: s.Block) -> str:
    """The program, then its kernels in order of first launch, then the routines that they call."""
    kernels: list[s.Kernel] = []
    routines: dict[s.Routine, int] = {}
    lines = ["program:", *_Printer(kernels, routines).block(body, "  ")]
    for number, kernel in enumerate(kernels):
        printer = _Printer(kernels, routines)
        how = "parallel" if kernel.parallel else "inlined" if kernel.inline else "serial"
        task = f"{printer.name(kernel.task)} in range({kernel.tasks})"
        lines += ["", f"kernel{number}, {how}, {kernel.local_bytes} local bytes, for {task}:"]
        lines += printer.block(kernel.body, "  ")
    for routine, number in list(routines.items()):
        printer = _Printer(kernels, routines)
        lines += ["", f"routine{number}({', '.join(map(printer.name, routine.parameters))}):"]
        lines += [*printer.block(routine.body, "  "), f"  return {printer.name(routine.result)}"]
    return "\n".join([*lines, ""])


def _numbers(bits: tuple[int, ...], dtype: DType) -> str:
    values = np.array(bits, f"u{dtype.itemsize}").view(dtype.numpy)
    return str(values[0]) if len(bits) == 1 else f"[{' '.join(map(str, values))}]"


class _Printer:
    """Prints one function, and adds what that launches and calls to `kernels` and `routines`."""

    def __init__(self, kernels: list[s.Kernel], routines: dict[s.Routine, int]) -> None:
        self._kernels = kernels
        self._routines = routines
        self._names: dict[Expr | s.Variable, str] = {}

    def name(self, item: Expr | s.Variable) -> str:
        if isinstance(item, Expr) and item.prim is Prim.CONSTANT and isinstance(item.attr, tuple):
            return _numbers(item.attr, item.dtype)
        return self._names.setdefault(item, f"{'x' if isinstance(item, Expr) else 'var'}{len(self._names)}")

    def block(self, block: s.Block, indent: str) -> Iterator[str]:
        for statement in block:
            match statement:
                case s.Let(expr) if expr.prim is Prim.CONSTANT:
                    pass  # It is written out where it is used.
                case s.Communicate(sent, received):
                    yield f"{indent}exchange {buffer_name(sent)} for {buffer_name(received)}"
                case s.For(counter, start, stop, step, body):
                    bounds = f"{self.name(start)}, {self.name(stop)}, {step}"
                    yield f"{indent}for {self.name(counter)} in range({bounds}):"
                    yield from self.block(body, indent + "  ")
                case s.Repeat(body):
                    yield f"{indent}repeat:"
                    yield from self.block(body, indent + "  ")
                case s.If(condition, body):
                    yield f"{indent}if {self.name(condition)}:"
                    yield from self.block(body, indent + "  ")
                case _:
                    yield indent + self._simple(statement)

    def _simple(self, statement: s.Statement) -> str:
        match statement:
            case s.Let(expr):
                lanes = f"x{expr.lanes}" if expr.lanes > 1 else ""
                return f"{self.name(expr)}: {expr.dtype}{lanes} = {self._formula(expr)}"
            case s.Store(buffer, index, value, mask):
                where = "" if mask is None else f" where {self.name(mask)}"
                return f"{buffer_name(buffer)}[{self.name(index)}] = {self.name(value)}{where}"
            case s.Prefetch(buffer, offset):
                return f"prefetch byte {self.name(offset)} of {buffer_name(buffer)}"
            case s.Assign(variable, value):
                return f"{self.name(variable)} = {self.name(value)}"
            case s.ReadClock(variable):
                return f"{self.name(variable)} = clock()"
            case s.Exchange(variable, value, distance):
                return f"{self.name(variable)} = {self.name(value)} of thread ^ {distance}"
            case s.TileLoad(words, buffer, index, transposed):
                tiles = f"tiles at {buffer_name(buffer)}[{self.name(index)}]{', transposed' * transposed}"
                return f"({', '.join(map(self.name, words))}) = {tiles}"
            case s.TileProduct(dtype, sums, left, right):
                total, x, y = (", ".join(map(self.name, part)) for part in (sums, left, right))
                return f"({total}) += ({x}) @ ({y}) as {dtype}"
            case s.Break(condition):
                return f"break if {self.name(condition)}"
            case s.Launch(kernel, buffers):
                if kernel not in self._kernels:
                    self._kernels.append(kernel)
                return f"kernel{self._kernels.index(kernel)}({', '.join(map(buffer_name, buffers))})"
            case s.Copy(source, destination):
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
            case s.Variable() as variable:
                parts.insert(0, self.name(variable))
            case s.Routine() as routine:
                parts.insert(0, f"routine{self._routines.setdefault(routine, len(self._routines))}")
            case tuple() as table if expr.prim in (Prim.LOOKUP, Prim.PERMUTE):
                parts.append(_numbers(table, expr.dtype))
            case other:
                parts.append(str(other))
        return f"{expr.prim.name.lower()}({', '.join(parts)})"
