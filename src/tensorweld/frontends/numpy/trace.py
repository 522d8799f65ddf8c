"""The state of a trace: the graphs being built, and the memory that the traced code thinks it has."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np

from tensorweld.errors import LimitError
from tensorweld.frontends.checks import Checks
from tensorweld.frontends.numpy.context import CURRENT, as_tensor
from tensorweld.frontends.numpy.errors import leaked, refuse, users_line
from tensorweld.frontends.numpy.ranges import Range, value_range
from tensorweld.frontends.numpy.tape import Tape
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import Array, Shape
from tensorweld.library.tensor import Tensor

MAX_OPS: Final = 50_000


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory. It holds a C-contiguous array until a traced value is written to it."""

    contents: Tensor | Array
    scope: "Scope | None"  # Where it was made. None if it belongs to a global, and so cannot be written.
    is_ordered: bool = True  # Whether NumPy would lay the elements out in this order too.
    twins: "set[Buffer] | None" = None  # With NumPy, these might all be one block.
    doubt: tuple[str, str] | None = None  # Why the contents might not be NumPy's, and the fix.

    @property
    def shape(self) -> Shape:
        return self.contents.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype = self.contents.dtype
        return dtype if isinstance(dtype, np.dtype) else dtype.numpy

    def entangle(self, other: "Buffer") -> None:
        group = (self.twins or {self}) | (other.twins or {other})
        for buffer in group:
            buffer.twins = group


@dataclass(eq=False, slots=True)
class Scope:
    """The function, or a loop body or branch in it. What it needs from outside becomes a parameter."""

    builder: Builder
    parent: "Scope | None" = None
    status: Value | None = None
    captured: dict[Value, Value] = field(default_factory=dict)  # The parameter for each outer value.
    borrowed: dict[Buffer, tuple[Tensor, Tensor]] = field(default_factory=dict)  # Outer, and parameter.
    written: dict[Buffer, Tensor] = field(default_factory=dict)  # What the borrowed hold at the end.
    is_stale: bool = False  # It changed something that it may already have read as a constant.

    def outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


_TWINS: Final = (
    "with NumPy this array may or may not share memory with another one, which has been written to",
    "make it certain: call `.copy()` on the array before reshaping it, or on the result of tw.cond",
)


class Trace:
    def __init__(self) -> None:
        self.scope = Scope(Builder())
        self.checks = Checks()
        self.tape = Tape()
        self.ranges: dict[Value, Range] = {}  # Of loop counters, and of positions such as argmax gives.
        self.is_seeded = False
        self.numpy: Any = np  # What the traced code has for the module.

    @property
    def builder(self) -> Builder:
        return self.scope.builder

    def require(self, holds: Tensor, fault: ops.Fault, problem: str, fix: str = "") -> None:
        failure = ops.Failure(fault, problem, self.builder.where, fix)
        self.scope.status = self.checks.require(self.scope.status, holds, failure)

    def locate(self) -> None:
        """Called before each of the user's operations."""
        self.builder.where = users_line()
        if len(self.builder.nodes) > MAX_OPS:
            raise LimitError(
                f"the function has unrolled to more than {MAX_OPS:,} operations",
                where=self.builder.where,
                fix="write its longest Python loop with tw.fori_loop or tw.scan, or on whole arrays",
            )

    @contextmanager
    def nested(self) -> Iterator[Scope]:
        outer = self.scope
        self.scope = scope = Scope(Builder(outer.builder.where), outer)
        try:
            yield scope
        finally:
            self.scope = outer
            for buffer, (before, parameter) in scope.borrowed.items():
                if buffer.contents is not parameter and isinstance(buffer.contents, Tensor):
                    scope.written[buffer] = buffer.contents
                buffer.contents = before

    def local(self, x: Tensor, scope: Scope | None = None) -> Tensor:
        """The same value, in the innermost graph."""
        scope = scope or self.scope
        if x.b is scope.builder:
            return x
        if scope.parent is None:
            raise leaked()
        outer = self.local(x, scope.parent).value
        if outer not in scope.captured:
            scope.captured[outer] = scope.builder.parameter(outer.type)
            if known := value_range(outer, self.ranges):
                self.ranges[scope.captured[outer]] = known
        return Tensor(scope.builder, scope.captured[outer])

    def load(self, buffer: Buffer, scope: Scope | None = None) -> Tensor:
        """What a buffer holds now, in the innermost graph."""
        scope, contents = scope or self.scope, buffer.contents
        if buffer.doubt:
            raise refuse(*buffer.doubt)
        if not isinstance(contents, Tensor):
            return as_tensor(contents)
        if contents.b is scope.builder:
            return contents
        if scope.parent is None:
            raise leaked()
        outer = self.load(buffer, scope.parent)
        buffer.contents = parameter = Tensor(scope.builder, scope.builder.parameter(outer.value.type))
        scope.borrowed[buffer] = outer, parameter
        return parameter

    def open(self, buffer: Buffer) -> Tensor:
        """Like `load`, for a buffer that is about to get new contents."""
        if buffer.scope is None:
            raise refuse(
                "this writes to an array from outside the function, which is frozen when it is traced",
                "pass the array as an argument, or write to a copy of it",
            )
        if buffer.scope not in self.scope.outwards():
            raise leaked()
        if not isinstance(buffer.contents, Tensor):
            inner, self.scope = self.scope, buffer.scope
            try:
                buffer.contents = as_tensor(buffer.contents)
            finally:
                self.scope = inner
            self._outdate(buffer)
        for twin in (buffer.twins or set()) - {buffer}:
            self.distrust(twin, _TWINS)
        return self.load(buffer)

    def distrust(self, buffer: Buffer, doubt: tuple[str, str]) -> None:
        """From now on it is an error to read the buffer."""
        if buffer.scope is None:
            self.open(buffer)
        if not buffer.doubt:
            buffer.doubt = doubt
            self._outdate(buffer)

    def _outdate(self, buffer: Buffer) -> None:
        for scope in self.scope.outwards():
            if scope is buffer.scope:
                break
            scope.is_stale = True


def running() -> Trace | None:
    trace = CURRENT.get()
    return trace if isinstance(trace, Trace) else None


def active() -> Trace:
    if trace := running():
        return trace
    raise leaked()
