"""The text of an LLVM module as it is being written: names, types, constants and memory."""

import functools
import struct
from collections.abc import Callable, Iterable, Sequence

from tensorweld.codegen.expr import Expr
from tensorweld.codegen.statements import Kernel, Procedure, Routine, Variable
from tensorweld.ir.sizes import Size, before_call, least
from tensorweld.ir.types import DType
from tensorweld.runtime.abi import CONTEXT_SIZES, context_offset
from tensorweld.schedule.buffer import ALIGNMENT, Buffer, Space
from tensorweld.target import Target


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    element = ("float" if dtype is DType.F32 else "double") if dtype.is_float else f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_of(expr: Expr | Variable) -> str:
    return type_name(expr.dtype, expr.lanes)


def suffix(expr: Expr) -> str:
    """How the expression's type is spelt in an intrinsic's name."""
    element = f"{'f' if expr.dtype.is_float else 'i'}{expr.dtype.bits}"
    return element if expr.lanes == 1 else f"v{expr.lanes}{element}"


def literal(bits: int, dtype: DType) -> str:
    if dtype is DType.F64:
        return f"0x{bits:016X}"
    if dtype is not DType.F32:
        return str(bits)
    # LLVM spells a float as the double of the same value. Widening a NaN in hardware could change it.
    if bits >> 23 & 0xFF == 0xFF:
        return f"0x{bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29:016X}"
    return "0x" + struct.pack(">d", *struct.unpack(">f", bits.to_bytes(4))).hex().upper()


@functools.lru_cache(maxsize=1 << 10)
def literals(entries: tuple[int, ...], dtype: DType) -> str:
    return ", ".join(f"{type_name(dtype)} {literal(bits, dtype)}" for bits in entries)


def _listed(pairs: Sequence[tuple[str, str]]) -> str:
    return ", ".join(" ".join(pair) for pair in pairs)


class ModuleWriter:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self.routines: dict[Routine | Procedure, str] = {}
        self.kernels: dict[Kernel, str] = {}
        self.texts: dict[str, str] = {}  # The definitions by name, each after those that it uses.
        self._names: dict[tuple[str, str], str] = {}

    def define(self, before_name: str, after_name: str, prefix: str = "k") -> str:
        """Names a private function or table. Identical ones are defined once."""
        if (name := self._names.get((before_name, after_name))) is None:
            name = self._names[before_name, after_name] = f"@{prefix}{len(self._names)}"
            self.add(name, f"{before_name}{name}{after_name}")
        return name

    def add(self, name: str, text: str) -> None:
        self.texts[name] = text

    def expect_more(self) -> None:
        """Says that a kernel will now be built, so there is time to compile those that are written."""


class FunctionWriter:
    def __init__(self, module: ModuleWriter) -> None:
        self.module = module
        self.names: dict[Expr, str] = {}
        self.block = "start"
        self.lines: list[str] = []
        self.prologue: list[str] = []
        self.tables = {Space.INPUT: "%inputs", Space.OUTPUT: "%outputs", Space.WEIGHT: "%weights"}
        self._addresses: dict[Buffer | Variable, str] = {}
        self._count = 0

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def value(self, instruction: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self.block = name

    def typed(self, expr: Expr) -> str:
        return f"{type_of(expr)} {self.names[expr]}"

    def intrinsic(self, returns: str, name: str, *arguments: tuple[str, str]) -> str:
        """Calls `llvm.<name>` with (type, value) pairs."""
        types = ", ".join(type for type, _ in arguments)
        self.module.declarations[name] = f"declare {returns} @llvm.{name}({types})"
        return self._call(returns, f"@llvm.{name}", arguments)

    def outlined_intrinsic(self, returns: str, name: str, *arguments: tuple[str, str]) -> str:
        """As `intrinsic`, through a function that such calls share. An alignment may precede a value."""
        inner = FunctionWriter(self.module)
        alignments = [
            value.rpartition(" ")[0] if value.startswith("align ") else "" for _, value in arguments
        ]
        parameters = [
            (type, f"{x} {inner.fresh()}") for (type, _), x in zip(arguments, alignments, strict=True)
        ]
        inner.lines.append(f"ret {returns} {inner.intrinsic(returns, name, *parameters)}")
        body = f"({_listed(parameters)}) noinline #0 {inner.text()}"
        return self._call(returns, self.module.define(f"define internal {returns} ", body), arguments)

    def _call(self, returns: str, function: str, arguments: Sequence[tuple[str, str]]) -> str:
        call = f"call {returns} {function}({_listed(arguments)})"
        if returns != "void":
            return self.value(call)
        self.lines.append(call)
        return ""

    def at_start(self, instruction: str) -> str:
        name = self.fresh()
        self.prologue.append(f"{name} = {instruction}")
        return name

    def place(self, buffer: Buffer, address: str) -> None:
        self._addresses[buffer] = address

    def address(self, place: Buffer | Variable) -> str:
        if place not in self._addresses:
            self._addresses[place] = self._locate(place)
        return self._addresses[place]

    def address_here(self, buffer: Buffer) -> str:
        """As `address`, but one that is the caller's or in the arena is found here, not at the start."""
        if buffer in self._addresses or buffer.space not in (Space.ARENA, *self.tables):
            return self.address(buffer)
        return self._find(buffer, self.value)

    def _find(self, buffer: Buffer, write: Callable[[str], str]) -> str:
        if buffer.space is Space.ARENA:
            return write(f"getelementptr i8, ptr %scratch, i64 {self.size_at_start(buffer.at)}")
        entry = write(f"getelementptr ptr, ptr {self.tables[buffer.space]}, i64 {buffer.at}")
        pointer, room = write(f"load ptr, ptr {entry}"), before_call(buffer.nbytes)
        if buffer.space is Space.PARAMETER or not isinstance(buffer.nbytes, Size) or least(room) > 0:
            return pointer
        # A load that is out of range reads the first element, which an empty array lacks.
        is_empty = write(f"icmp sle i64 {self.size_at_start(room)}, 0")
        return write(f"select i1 {is_empty}, ptr %scratch, ptr {pointer}")

    def size_at_start(self, size: int) -> str:
        """Takes a size that is the same throughout the function."""
        raise NotImplementedError

    def service(self, offset: int, write: Callable[[str], str] | None = None) -> str:
        """A pointer of the context."""
        write, offset = write or self.value, context_offset(offset, self.module.target.pointer_bytes)
        return write(f"load ptr, ptr {write(f'getelementptr i8, ptr %context, i64 {offset}')}")

    def _locate(self, place: Buffer | Variable) -> str:
        if isinstance(place, Variable):
            return self.at_start(f"alloca {type_of(place)}")
        match place.space:
            case Space.PARAMETER if place.space not in self.tables:
                return f"%p{place.at}"
            case Space.PRIVATE:
                alignment = min(ALIGNMENT, 1 << max(place.nbytes, 8).bit_length() - 1)
                return self.at_start(f"alloca [{place.nbytes} x i8], align {alignment}")
            case Space.LOCAL:
                return self.at_start(f"getelementptr i8, ptr %local, i64 {self.size_at_start(place.at)}")
            case Space.SIZES:
                return self.service(CONTEXT_SIZES, self.at_start)
        return self._find(place, self.at_start)

    def element(self, base: str, dtype: DType, index: Expr) -> tuple[str, str]:
        """The type and value of a pointer to an element, or of a vector of pointers."""
        pointer = self.value(f"getelementptr {type_name(dtype)}, ptr {base}, {self.typed(index)}")
        return ("ptr" if index.lanes == 1 else f"<{index.lanes} x ptr>"), pointer

    def text(self) -> str:
        return "\n".join(["{", "start:", *self.prologue, *self.lines, "}"])


def cut(w: FunctionWriter, x: Expr, start: int, lanes: int) -> str:
    """A run of lanes of `x`, padded past its end."""
    if x.lanes == lanes:
        return w.names[x]
    if x.lanes == 1:
        return w.value(f"insertelement {type_name(x.dtype, lanes)} poison, {w.typed(x)}, i32 0")
    chosen = picks(range(start, start + lanes), x.lanes)
    return w.value(f"shufflevector {w.typed(x)}, {type_of(x)} poison, {chosen}")


def picks(lanes: Iterable[int], limit: int) -> str:
    """A shuffle's mask. Lanes from `limit` on are padding."""
    entries = [f"i32 {lane if lane < limit else 'poison'}" for lane in lanes]
    return f"<{len(entries)} x i32> <{', '.join(entries)}>"
