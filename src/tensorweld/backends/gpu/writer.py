"""The text of a GPU module as it is being written: names, types, constants and memory."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from tensorweld.backends.gpu.dialects import Cuda, Dialect, OpenCl
from tensorweld.backends.gpu.target import VECTOR_BYTES, Gpu
from tensorweld.codegen.expr import Expr, Prim
from tensorweld.codegen.statements import Routine, Variable
from tensorweld.errors import InternalError, UnsupportedError
from tensorweld.ir.types import DType, Kind
from tensorweld.schedule.buffer import Buffer, Space

# Helpers use these.
_ALWAYS_NAMED = (DType.U8, DType.U16, DType.I32, DType.U32, DType.I64, DType.U64, DType.F32)


def stored(dtype: DType) -> DType:
    """The type of whole bytes that holds this one. A narrower integer is held extended by its own sign."""
    return dtype if dtype.bits >= 8 else DType.I8 if dtype.is_signed else DType.U8


def word(dtype: DType) -> DType:
    """The unsigned type that is wide enough for this one, and that C does not promote to `int`."""
    return DType.sized(Kind.UNSIGNED, max(32, dtype.bits))


def number(bits: int, dtype: DType) -> int:
    return bits - (bits >> dtype.bits - 1 << dtype.bits) if dtype.is_signed else bits


def known(x: Expr) -> int | None:
    """The value of an integer constant."""
    return number(cast(tuple[int, ...], x.attr)[0], x.dtype) if x.prim is Prim.CONSTANT else None


class ModuleWriter:
    """Holds only the types and functions that are used, each before its first use."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.dialect: Dialect = Cuda(gpu) if gpu.dialect == "cuda" else OpenCl()
        self.definitions: dict[str, str] = {}
        self.routines: dict[Routine, str] = {}
        self._tables: dict[tuple[DType, tuple[int, ...]], str] = {}
        self._types: dict[tuple[DType, int], str] = {(DType.BOOL, 1): "bool"}
        self._typedefs: list[str] = []
        for dtype in _ALWAYS_NAMED:
            self.type(dtype)

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if (dtype, lanes) not in self._types:
            self._types[dtype, lanes] = self._define_type(dtype, lanes)
        return self._types[dtype, lanes]

    def _define_type(self, dtype: DType, lanes: int) -> str:
        if lanes > 1 and (lanes not in (2, 4) or dtype.bits < 32 or lanes * dtype.itemsize > VECTOR_BYTES):
            raise InternalError(f"a GPU's thread has no vector of {lanes} {dtype}")
        if dtype is DType.F64 and not self.gpu.has_doubles:
            raise UnsupportedError(
                "this device has no 64-bit floats, which sin, cos, tan, power and some conversions use",
                fix='choose another device, or use backend="cpu"',
            )
        if dtype.bits < 8:
            return self.type(stored(dtype))
        name = dtype.name.lower() + (f"x{lanes}" if lanes > 1 else "")
        self._typedefs.append(self.dialect.typedef(name, dtype, lanes))
        return name

    def call(self, function: str, *arguments: str) -> str:
        if function in self.dialect.helpers:
            self.definitions.setdefault(function, self.dialect.helpers[function])
        return f"{self.dialect.builtins.get(function, function)}({', '.join(arguments)})"

    def literal(self, bits: int, dtype: DType) -> str:
        if dtype.is_float:
            return self._real(bits, dtype)
        if dtype is DType.BOOL:
            return "true" if bits else "false"
        value, long = number(bits, dtype), self.dialect.long_suffix if dtype.bits == 64 else ""
        if not dtype.is_signed:
            return f"{hex(value) if value >> 16 else value}{'u' if dtype.bits >= 32 else ''}{long}"
        if value == dtype.limits[0]:  # C has no negative literals, and this one's size does not fit.
            return f"({value + 1}{long} - 1)"
        return f"({value}{long})" if value < 0 else f"{value}{long}"

    def _real(self, bits: int, dtype: DType) -> str:
        single, type = dtype is DType.F32, self.type(dtype)
        (value,) = struct.unpack(">f" if single else ">d", bits.to_bytes(dtype.itemsize))
        if not math.isfinite(value) or 0 < abs(value) < (2.0**-126 if single else 2.0**-1022):
            return self.call(f"{type}_of_bits", self.literal(bits, word(dtype)))
        # Nine digits give the same f32 even to a compiler that first rounds them to a double.
        text = f"{float(f'{value:.9g}')!r}f" if single else repr(value)
        return f"({text})" if text.startswith("-") else text

    def table(self, entries: tuple[int, ...], dtype: DType) -> str:
        """The name of an array of unsigned integers."""
        if (dtype, entries) not in self._tables:
            name = self._tables[dtype, entries] = f"table{len(self._tables)}"
            texts = [self.literal(bits, dtype) for bits in entries]
            rows = "".join(f"  {', '.join(texts[at : at + 4])},\n" for at in range(0, len(texts), 4))
            self.definitions[name] = f"{self.dialect.table} {self.type(dtype)} {name}[] = {{\n{rows}}};"
        return self._tables[dtype, entries]

    def text(self, kernels: list[str]) -> str:
        parts = [self.dialect.prelude, "\n".join(self._typedefs), *self.definitions.values(), *kernels]
        return "\n\n".join(parts) + "\n"


class FunctionWriter:
    def __init__(self, module: ModuleWriter) -> None:
        self.module = module
        self.names: dict[Expr, str] = {}  # Each is a variable or a literal, and needs no brackets.
        self._variables: dict[Variable, str] = {}
        self._lines: list[str] = []
        self._depth = 1
        self._count = 0

    def fresh(self, prefix: str = "v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextmanager
    def inside(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def define(self, expr: Expr, value: str, name: str | None = None) -> None:
        self.names[expr] = name or self.fresh()
        self.line(f"{self.module.type(expr.dtype, expr.lanes)} {self.names[expr]} = {value};")

    def variable(self, variable: Variable) -> str:
        if variable not in self._variables:
            self._variables[variable] = self.fresh("r")
        return self._variables[variable]

    def place(self, buffer: Buffer, dtype: DType, index: Expr) -> tuple[Space, str, str]:
        """Where an element is: its space, a pointer and an offset in bytes."""
        if buffer.space not in (Space.PARAMETER, Space.SHARED):
            raise InternalError(f"a GPU kernel cannot reach {buffer}")
        base, start = ("shared", buffer.at) if buffer.space is Space.SHARED else (f"p{buffer.at}", 0)
        rest, count = _without_constant(index)
        start += count * dtype.itemsize
        terms = [] if rest is None else [f"{dtype.itemsize} * (i64){self.names[rest]}"]
        return buffer.space, base, " + ".join([*terms, str(start)] if start or not terms else terms)

    def text(self, signature: str, first_lines: list[str]) -> str:
        variables = [f"{self.module.type(v.dtype, v.lanes)} {name};" for v, name in self._variables.items()]
        return "\n".join([f"{signature} {{", *(f"  {x}" for x in first_lines + variables), *self._lines, "}"])


def _without_constant(index: Expr) -> tuple[Expr | None, int]:
    """Splits off a constant that an instruction can hold, so that neighbouring accesses share an address.

    The device's compiler cannot, as sums wrap. But adding a positive number wraps only to a negative one,
    which is no index.
    """
    if (count := known(index)) is not None:
        return None, count
    if index.prim is Prim.ADD:
        for rest, other in (index.args, index.args[::-1]):
            if (count := known(other)) is not None and count >= 0:
                return rest, count
    return index, 0
