"""A layer over the loop IR for algorithms that work in place, on matrices whose sizes are arguments.

    @procedure
    def scale(p: Code, a: Matrix, factor: Number) -> None:
        for i in p.range(a.rows):
            for at in p.lanes(a[i]):
                a[i][at] *= factor

Calling `scale(p, a[k:, k:], x)` emits a call. The procedure is built once for each combination of element
types and of arguments that are not numbers, such as bools. Unlike NumPy's, a slice is not clipped.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeAlias, TypeVar, cast, overload

from tensorweld.codegen import statements as s
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import (
    INDEX,
    Expr,
    Operand,
    constant,
    minimum,
    select,
    shuffle,
    vector,
)
from tensorweld.codegen.formula import multiply_add
from tensorweld.ir.types import DType
from tensorweld.schedule.buffer import ALIGNMENT, Buffer, Space, aligned
from tensorweld.target import Target

Int: TypeAlias = Expr | int

_WORTH_SHARING = 8000  # Cycles.
_SUMMED = 4096  # Elements in one block of a long sum.
_START = constant(0)


def index(x: Int) -> Expr:
    return x if isinstance(x, Expr) else constant(x)


def known(x: Int) -> int:
    """The value of a size that is a constant, as those of a kernel's own operands are."""
    return x if isinstance(x, int) else cast(tuple[int], x.attr)[0]


@dataclass(frozen=True, slots=True, eq=False)
class Number:
    """A real or complex scalar, or a vector of them. A complex one has two parts."""

    parts: tuple[Expr, ...]

    @property
    def real(self) -> Expr:
        return self.parts[0]

    def map(self, function: Callable[[Expr], Expr]) -> "Number":
        return Number(tuple(map(function, self.parts)))

    def like(self, real: Operand) -> "Number":
        """A real number, with as many parts as this one."""
        zero = constant(0, self.real.dtype).splat(self.real.lanes)
        first = real if isinstance(real, Expr) else constant(real, zero.dtype).splat(zero.lanes)
        return Number((first, zero)[: len(self.parts)])

    def conj(self) -> "Number":
        return Number((self.real, *(-x for x in self.parts[1:])))

    def where(self, condition: Expr, otherwise: "Number") -> "Number":
        pairs = zip(self.parts, otherwise.parts, strict=True)
        return Number(tuple(select(condition, x, y) for x, y in pairs))

    def size(self) -> Expr:
        """The sum of its parts' absolute values."""
        return functools.reduce(Expr.__add__, map(abs, self.parts))

    def squared(self) -> Expr:
        """The square of its absolute value."""
        return (self * self.conj()).real

    def __neg__(self) -> "Number":
        return self.map(lambda x: -x)

    def __add__(self, other: "Number") -> "Number":
        return Number(tuple(x + y for x, y in zip(self.parts, other.parts, strict=True)))

    def __sub__(self, other: "Number") -> "Number":
        return Number(tuple(x - y for x, y in zip(self.parts, other.parts, strict=True)))

    def __mul__(self, other: "Number | Operand") -> "Number":
        if not isinstance(other, Number):
            return self.map(lambda x: x * other)
        if len(self.parts) == 1:
            return other * self.real
        (a, b), (c, d) = self.parts, other.parts
        return Number((a * c - b * d, a * d + b * c))

    def __truediv__(self, other: "Number") -> "Number":
        if len(self.parts) == 1:
            return Number((self.real / other.real,))
        size = larger(*map(abs, other.parts))  # Its square might be out of range.
        near = other.map(lambda x: x / size)
        return (self * (near.conj() * (1.0 / near.squared()))).map(lambda x: x / size)


def larger(x: Operand, y: Expr) -> Expr:
    """The maximum, in one instruction on x86. It is `y` if either is NaN."""
    return select(y < x, x, y)


def smaller(x: Operand, y: Expr) -> Expr:
    return select(y > x, x, y)


def across_lanes(function: Callable[[Expr, Expr], Expr], x: Expr) -> Expr:
    while x.lanes > 1:
        x = function(shuffle(x, range(x.lanes // 2)), shuffle(x, range(x.lanes // 2, x.lanes)))
    return x


class Lanes(NamedTuple):
    """An index for `width` neighbouring elements. Those that the mask turns off read as zeros."""

    start: Expr
    width: int
    mask: Expr | None = None

    def below(self, limit: Int) -> Expr:
        return vector(range(self.width), DType.I32) < (limit - self.start).cast(DType.I32)

    def within(self, limit: Int) -> "Lanes":
        return Lanes(self.start, self.width, self.below(limit))

    def holds(self, position: Int) -> Expr:
        return vector(range(self.width), DType.I32).eq((position - self.start).cast(DType.I32))


Element = TypeVar("Element", Expr, Number)


@dataclass(frozen=True, slots=True, eq=False)
class Memory:
    """Where an array starts, in elements. The two parts of complex numbers lie apart, in two planes."""

    p: "Code"
    planes: tuple[tuple[Buffer, Expr], ...]
    dtype: DType

    def after(self, count: Int, stride: Expr | None) -> "Memory":
        if isinstance(count, int) and not count:
            return self
        step = index(count) if stride is None else stride * count
        return Memory(
            self.p, tuple((x, step if at is _START else at + step) for x, at in self.planes), self.dtype
        )


@dataclass(frozen=True, slots=True, eq=False)
class Vector(Generic[Element]):
    """Only one without a `stride` can be indexed by Lanes."""

    memory: Memory
    length: Expr
    stride: Expr | None = None
    holds_numbers: bool = True
    conjugated: bool = False

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    def conj(self) -> "Vector[Element]":
        return replace(self, conjugated=len(self.memory.planes) > 1 and not self.conjugated)

    def reals(self) -> "Vector[Expr]":
        return Vector(replace(self.memory, planes=self.memory.planes[:1]), self.length, self.stride, False)

    def strided(self) -> "Vector[Element]":
        """With its stride as a value, so that one procedure serves for any."""
        return replace(self, stride=constant(1)) if self.stride is None else self

    def reversed(self) -> "Vector[Element]":
        last = self.memory.after(self.length - 1, self.stride)
        return replace(self, memory=last, stride=constant(-1) if self.stride is None else -self.stride)

    def zero(self: "Vector[Number]", lanes: int = 1) -> Number:
        return Number((constant(0, self.dtype).splat(lanes),) * len(self.memory.planes))

    @overload
    def __getitem__(self, at: Int | Lanes) -> Element: ...
    @overload
    def __getitem__(self, at: slice) -> "Vector[Element]": ...
    def __getitem__(self, at: Int | Lanes | slice) -> "Expr | Number | Vector[Element]":
        if isinstance(at, slice):
            start, length = _span(at, self.length)
            return replace(self, memory=self.memory.after(start, self.stride), length=length)
        at = at if isinstance(at, Lanes) else Lanes(index(at), 1)
        where = self.memory.after(at.start, self.stride)
        x = Number(tuple(where.p.load(x, self.dtype, k, at.width, at.mask) for x, k in where.planes))
        return x.real if not self.holds_numbers else x.conj() if self.conjugated else x

    def __setitem__(self, at: Int | Lanes, x: Element) -> None:
        at = at if isinstance(at, Lanes) else Lanes(index(at), 1)
        where = self.memory.after(at.start, self.stride)
        parts = (x,) if isinstance(x, Expr) else (x.conj() if self.conjugated else x).parts
        for (buffer, k), part in zip(where.planes, parts, strict=True):
            where.p.store(buffer, k, part.cast(self.dtype).splat(at.width), at.mask)


Numbers: TypeAlias = Vector[Number]
Reals: TypeAlias = Vector[Expr]  # Or integers.


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    memory: Memory
    rows: Expr
    columns: Expr
    row_stride: Expr
    column_stride: Expr | None = None
    conjugated: bool = False

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    @property
    def planes(self) -> list["Matrix"]:
        """The real and imaginary parts as they are stored, which ignores `conj`."""
        parts = (replace(self.memory, planes=(plane,)) for plane in self.memory.planes)
        return [replace(self, memory=part, conjugated=False) for part in parts]

    def conj(self) -> "Matrix":
        return replace(self, conjugated=len(self.memory.planes) > 1 and not self.conjugated)

    def strided(self) -> "Matrix":
        return replace(self, column_stride=constant(1)) if self.column_stride is None else self

    def transposed(self) -> "Matrix":
        across = constant(1) if self.column_stride is None else self.column_stride
        return Matrix(self.memory, self.columns, self.rows, across, self.row_stride, self.conjugated)

    def upside_down(self) -> "Matrix":
        last = self.memory.after(self.rows - 1, self.row_stride)
        return replace(self, memory=last, row_stride=-self.row_stride)

    def column(self, at: Int) -> Numbers:
        return self.transposed()[at]

    @overload
    def __getitem__(self, at: Int) -> Numbers: ...
    @overload
    def __getitem__(self, at: slice | tuple[slice, slice]) -> "Matrix": ...
    def __getitem__(self, at: Int | slice | tuple[slice, slice]) -> "Numbers | Matrix":
        if isinstance(at, Expr | int):
            row = self.memory.after(at, self.row_stride)
            return Vector(row, self.columns, self.column_stride, True, self.conjugated)
        down, across = at if isinstance(at, tuple) else (at, slice(None))
        (top, rows), (left, columns) = _span(down, self.rows), _span(across, self.columns)
        corner = self.memory.after(top, self.row_stride).after(left, self.column_stride)
        return replace(self, memory=corner, rows=rows, columns=columns)


def _span(part: slice, length: Expr) -> tuple[Int, Expr]:
    stop = length if part.stop is None else index(part.stop)
    return (0, stop) if part.start is None else (part.start, stop - part.start)


class Cell(Generic[Element]):
    """A variable."""

    def __init__(self, p: LoopBuilder, initial: Element) -> None:
        self._p, self._holds_number = p, isinstance(initial, Number)
        self._variables = [p.variable(x) for x in _parts(initial)]

    @property
    def value(self) -> Element:
        parts = tuple(map(self._p.get, self._variables))
        return cast(Element, Number(parts) if self._holds_number else parts[0])

    @value.setter
    def value(self, x: Element) -> None:
        for variable, part in zip(self._variables, _parts(x), strict=True):
            self._p.set(variable, part)


def _parts(x: Expr | Number) -> tuple[Expr, ...]:
    return x.parts if isinstance(x, Number) else (x,)


class Code(LoopBuilder):
    """Builds a procedure, or a kernel that calls some. `may_share` is false if it is on a worker."""

    def __init__(self, target: Target, may_poll: bool, may_share: bool | None = None) -> None:
        super().__init__()
        self.target, self.may_poll, self.polls = target, may_poll, False
        self.may_share = self.symbol(DType.BOOL) if may_share is None else constant(may_share, DType.BOOL)

    def range(self, start: Int, stop: Int | None = None, step: int = 1) -> Iterator[Expr]:
        with self.loop(*((0, start) if stop is None else (start, stop)), step) as counter:
            yield counter

    def lanes(self, x: Vector[Element], start: Int = 0, width: int = 0) -> Iterator[Lanes]:
        """Goes along the vector from `start`, by default a register at a time."""
        width = width or self.target.lanes(x.dtype)
        if self.target.masks:
            yield from (Lanes(at, width).within(x.length) for at in self.range(start, x.length, width))
            return
        rest = self.place(x.length - ((x.length - start) & width - 1))
        yield from (Lanes(at, width) for at in self.range(start, rest, width))
        with self.when((rest >= start) & (rest < x.length)):
            yield Lanes(rest, width).within(x.length)

    def blocks(self, start: Int, stop: Expr, sums: Sequence[Cell[Any]]) -> Iterator[tuple[Int, Expr]]:
        """Cuts up a range over which `sums` are taken, from zero, so that their errors grow slowly."""
        if not sums:
            yield start, stop
            return
        zeros = [x.value for x in sums]
        totals = [Cell(self, zero) for zero in zeros]
        for first in self.range(start, stop, _SUMMED):
            yield first, minimum(first + _SUMMED, stop)
            for x, total, zero in zip(sums, totals, zeros, strict=True):
                total.value, x.value = total.value + x.value, zero
        for x, total in zip(sums, totals, strict=True):
            x.value = total.value

    def summing(self, x: Vector[Element], sums: Sequence[Cell[Any]], start: Int = 0) -> Iterator[Lanes]:
        """As `lanes`, but in `blocks`."""
        for first, stop in self.blocks(start, x.length, sums):
            yield from self.lanes(x[:stop], first)

    def multiply_add(self, x: Number, y: Number, total: Number) -> Number:
        sums = list(total.parts)
        for i, left in enumerate(x.parts):
            for j, right in enumerate(y.parts):
                sums[i ^ j] = self.fused(-left if i & j else left, right, sums[i ^ j])
        return Number(tuple(sums))

    def fused(self, x: Expr, y: Expr, total: Expr) -> Expr:
        return multiply_add(x, y, total, x.dtype, self.target)

    def poll(self) -> None:
        if self.may_poll:
            self.polls = True
            self.emit(s.Poll())


P = ParamSpec("P")


def procedure(body: Callable[Concatenate[Code, P], None]) -> Callable[Concatenate[Code, P], None]:
    built: dict[Hashable, s.Procedure] = {}

    def call(p: Code, /, *arguments: P.args, **named: P.kwargs) -> None:
        _emit(p, _Passing(p).call(built, body, arguments, named, p.may_share))

    return call


def shared(
    body: Callable[Concatenate[Code, Expr, P], None],
) -> Callable[Concatenate[Code, Int, Int, P], None]:
    """A procedure that is run for each task, on threads if that pays. The body takes the task's number.

    The caller gives the number of tasks instead, and about how many cycles they take together.
    """
    built: dict[Hashable, s.Procedure] = {}

    def call(p: Code, tasks: Int, cycles: Int, /, *arguments: P.args, **named: P.kwargs) -> None:
        pays = p.may_share & (index(tasks) > 1) & (index(cycles) > _WORTH_SHARING)
        made = _Passing(p).call(built, body, (tasks, *arguments), named, p.may_share & ~pays)
        _emit(p, replace(made, on_threads=p.place(pays)))

    return call


def _emit(p: Code, call: s.Call) -> None:
    p.emit(call)
    if call.procedure.polls:  # It may have left its work unfinished.
        p.poll()


class _Passing:
    """Takes a call's arguments apart into pointers and scalars, and puts the callee's own together."""

    def __init__(self, caller: Code) -> None:
        self._caller, self._callee = caller, Code(caller.target, caller.may_poll)
        self._pointers: list[tuple[Buffer, Expr]] = []
        self._scalars: dict[Expr, Expr] = {}  # The argument for each parameter.
        self._signature: list[Hashable] = [caller.target, caller.may_poll]

    def call(
        self,
        built: dict[Hashable, s.Procedure],
        body: Callable[..., None],
        arguments: Sequence[object],
        named: dict[str, object],
        may_share: Expr,
    ) -> s.Call:
        own, own_named = self._passed(tuple(arguments)), {name: self._passed(named[name]) for name in named}
        callee, signature = self._callee, (*self._signature, *named)
        self._scalars[callee.may_share] = self._caller.place(may_share)
        if signature not in built:
            body(callee, *own, **own_named)
            built[signature] = s.Procedure(
                body.__name__.strip("_"), len(self._pointers), tuple(self._scalars), callee.body, callee.polls
            )
        return s.Call(built[signature], tuple(self._pointers), tuple(self._scalars.values()))

    def _passed(self, x: Any) -> Any:
        if type(x) is int or isinstance(x, Expr):
            x = index(x)
            self._scalars[parameter := self._callee.symbol(x.dtype)] = self._caller.place(x)
            self._signature.append(x.dtype)
            return parameter
        if isinstance(x, Memory):
            first = len(self._pointers)
            self._pointers += [(buffer, self._caller.place(k * x.dtype.itemsize)) for buffer, k in x.planes]
            self._signature.append((x.dtype, len(x.planes)))
            planes = ((Buffer(Space.PARAMETER, at, 0), _START) for at in range(first, len(self._pointers)))
            return Memory(self._callee, tuple(planes), x.dtype)
        if isinstance(x, tuple):
            self._signature.append(len(x))
            return tuple(map(self._passed, x))
        if dataclasses.is_dataclass(kind := type(x)):
            return kind(*[self._passed(getattr(x, name)) for name in kind.__dataclass_fields__])
        self._signature.append(x)
        return x


class Workspace:
    """Deals out the memory of one buffer, from byte `start` on."""

    def __init__(self, p: Code, buffer: Buffer, start: Expr) -> None:
        self._p, self._buffer, self._start = p, buffer, start
        self.nbytes = 0

    def matrix(self, rows: Int, columns: Int, like: Matrix | Numbers) -> Matrix:
        """Each row starts a cache line. An odd number of lines keeps a column out of any one cache set."""
        size = like.dtype.itemsize
        stride = (aligned(known(columns) * size) | ALIGNMENT) // size
        memory = self._take(known(rows) * stride, like.dtype, len(like.memory.planes))
        return Matrix(memory, index(rows), index(columns), index(stride))

    def numbers(self, length: Int, like: Matrix | Numbers) -> Numbers:
        return self.matrix(1, length, like)[0]

    def reals(self, length: Int, dtype: DType = INDEX) -> Reals:
        return Vector(self._take(known(length), dtype, 1), index(length), None, False)

    def _take(self, count: int, dtype: DType, planes: int) -> Memory:
        each = aligned(count * dtype.itemsize)
        starts = [(self._start + (self.nbytes + k * each)) / dtype.itemsize for k in range(planes)]
        self.nbytes += planes * each
        return Memory(self._p, tuple((self._buffer, start) for start in starts), dtype)
