"""The state of a trace: the graphs being built, and the memory that the traced code thinks it has."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Final, Protocol

import numpy as np

from tensorweld.analysis.ranges import Range, value_range
from tensorweld.errors import LimitError, Location, TensorweldError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Value, mentioned
from tensorweld.ir.guards import Guards
from tensorweld.ir.patterns import alike, is_static
from tensorweld.ir.sizes import Role
from tensorweld.ir.types import Array, DType, Shape, TensorType
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import CURRENT, as_tensor
from tensorweld.numpy.errors import leaked, refuse, uncatchable, users_line
from tensorweld.numpy.handlers import uncaught, would_be_caught
from tensorweld.numpy.layout import Layout
from tensorweld.numpy.purity import Effect, describe
from tensorweld.numpy.scalar_guards import ScalarGuards
from tensorweld.numpy.sizes import decided
from tensorweld.reference.evaluate import evaluate

MAX_OPS: Final = 50_000
TWINS: Final = (
    "with NumPy this array may or may not share memory with another one, which has been written to",
    "call `.copy()` on the array before reshaping it, or after the branch or loop that chose it",
)


@dataclass(eq=False, slots=True)
class Outside:
    """An array that is no argument, but may differ in the next call. The program takes it as an input.

    Its elements are at hand too. Once Python has seen them, the trace is good only while they are the same.
    """

    leaf: int
    contents: Array
    is_steady: bool  # It is small, and has not been seen to change, so Python may as well compute with it.
    parameter: Tensor | None = None
    was_seen: bool = False
    reads: set[Layout] = field(default_factory=set)  # The views of it that were read.

    @property
    def is_constant(self) -> bool:
        return self.was_seen and self.parameter is None


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory. It holds a C-contiguous array until a traced value is written to it."""

    contents: Tensor | Array
    scope: "Scope | None"  # Where it was made. None if it belongs to another, and so cannot be written.
    is_ordered: bool = True  # Whether NumPy would lay the elements out in this order too.
    twins: "set[Buffer] | None" = None  # With NumPy, these might all be one block.
    doubt: tuple[str, str] | None = None  # Why the contents might not be NumPy's, and the fix.
    outside: Outside | None = None
    leaf: int | None = None  # Set if it is the caller's memory.
    # If a branch or loop left it: which of the trace's `choices` it then is, or -1, and where that starts.
    chosen: tuple[Tensor, Tensor] | None = None
    origin: tuple[Any, Callable[..., Array]] | None = None  # A twin, and how NumPy makes of it this shape.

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

    @property
    def aliases(self) -> "set[Buffer]":
        return self.twins or {self}

    def may_be(self, other: "Buffer") -> None:
        """Unlike `entangle`, this says nothing of the twins that either has."""
        self.twins, other.twins = self.aliases | {other}, other.aliases | {self}


@dataclass(eq=False, slots=True)
class Scope:
    """The function, or a loop body or branch in it. What it needs from outside becomes a parameter."""

    builder: Builder
    parent: "Scope | None" = None
    is_converted: bool = False  # It is Python's own loop or branch, which promises more than ours do.
    captured: dict[Value, Value] = field(default_factory=dict)  # The parameter for each outer value.
    borrowed: dict[Buffer, tuple[Tensor, Tensor]] = field(default_factory=dict)  # Outer, and parameter.
    written: dict[Buffer, Tensor] = field(default_factory=dict)  # What the borrowed hold at the end.
    is_stale: bool = False  # It changed something that it may already have read as a constant.
    is_suspect: bool = False  # It ran code that might do otherwise in the next step.
    change: str | None = None  # What it has set up in Python's own state, which the next step must not.
    sizes: list[tuple[Value, tuple[Any, ...], int]] = field(default_factory=list)  # For `Trace.size`.
    avoidable: list[Value] = field(default_factory=list)  # Checks that might not stop Python itself.
    overruns: list[int] = field(default_factory=lambda: [0, 0])  # For `indexing._note_overruns`.
    trusted: set[Value] = field(default_factory=set)  # Borrowed parameters whose elements Python has seen.

    def outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


class Surroundings(Protocol):
    """What a trace and its arrays need to know of the state outside the function. `Outer` has the rest."""

    leaves: list[Any]

    @property
    def history(self) -> object: ...

    def place(self, standin: Any) -> object: ...


class Deferred(Protocol):
    """The effects that are left to the program. `effects.Effects` documents this."""

    def before(self, x: Any, what: str) -> None: ...


class Formatting(Protocol):
    """Makes text of traced values. `texts.Formatter` documents these."""

    is_showing: bool

    def text(self, x: Any, show: Callable[[Any], str], is_users: bool) -> str: ...

    def refuse_within(self, values: Iterable[Any]) -> None: ...


class Trace(ABC):
    def __init__(self) -> None:
        self.scope = self.top = Scope(Builder())
        self.guards = ScalarGuards()
        self.ranges: dict[Value, Range] = {}  # Of loop counters, and of positions such as argmax gives.
        self.inputs: list[int] = []  # The leaf that each of the program's parameters is.
        self.examples: list[Any] = []  # And its value in this call.
        self.outside: dict[Value, Outside] = {}  # By parameter.
        self.effect: tuple[str, Location | None] | None = None  # The first that forbids reusing the trace.
        self.is_seeded = False  # Whether it has seeded NumPy's global generator.
        self.texts: dict[str, TensorweldError] = {}  # What stands for the text of each array, and why.
        self.is_tentative = False  # It has symbols or defers effects, and is made again without if it fails.
        self.journal: list[tuple[Buffer, Array | None]] = []  # Each that was opened, or with None doubted.
        self.premise: Tensor | None = None  # Checks hold only where this does.
        self.handled = sys.exception()  # The error that was being handled when it began.
        self.has_loops = False  # It has compiled loops of Python's that it could have unrolled.
        self.was_held_back = False  # It wanted to do something that a tentative trace must not.
        self.unrolls = False  # It unrolls them.
        self.splits = False  # It keeps the arms of a branch apart where they leave arrays that may be shared.
        # In Python's own loops: whether the slices of a fixed span on each line may be cut short.
        self.windows: dict[Location | None, bool] | None = None
        self.choices: list[Any] = []  # Views, perhaps of the caller's memory, that a loop or branch left.
        self.outer: Surroundings
        self.effects: Deferred
        self.formatter: Formatting
        self.numpy: Any = np  # What the traced code has for the module.

    @abstractmethod
    def process(self, function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Makes one of the traced code's calls."""

    @property
    def builder(self) -> Builder:
        return self.scope.builder

    @property
    def is_nested(self) -> bool:
        return self.scope is not self.top

    def require(self, holds: Tensor, fault: ops.Fault, problem: str, fix: str = "") -> None:
        self.check(holds, ops.Failure(fault, problem, self.builder.where, fix))

    def check(self, holds: Tensor, failure: ops.Failure) -> None:
        if self.premise is not None:
            holds = holds | ~self.local(self.premise).broadcast(holds.shape, ())
        kind = failure.fault.value if failure.raised is None else type(failure.raised)
        if not failure.fix and would_be_caught(kind) and not value_range(holds.value, self.ranges)[0]:
            raise uncaught(kind)
        if failure.fix and self.scope.is_converted and not holds.rank:  # Python itself might not fail there.
            self.scope.avoidable.append(holds.value)
        self.builder.require(holds.value, failure)

    @contextmanager
    def assuming(self, premise: Tensor) -> Iterator[None]:
        before, self.premise = self.premise, premise
        try:
            yield
        finally:
            self.premise = before

    def note(self, effect: Effect, what: str, x: Any = None) -> None:
        """Called before the traced code does what only running it again can repeat."""
        self.commit(what)
        self.effects.before(x, what)
        if effect > Effect.READ:
            self.refuse_texts()
        for scope in self.scope.outwards():
            scope.is_suspect = True
        is_converted = any(scope.is_converted for scope in self.scope.outwards())
        if effect > (Effect.READ if is_converted else Effect.UNKNOWN) and self.scope.parent:
            raise refuse(
                f"this uses {what}, which would happen once, however often the loop body or branch runs",
                "do it before the loop or after it, and draw random numbers with np.random",
            )
        if effect is Effect.DRAW and self.outer.history is None:
            raise refuse(
                f"this uses {what}, which a Program cannot do again at each call",
                "pass the value as an argument",
            )
        self.effect = self.effect or (what, users_line())

    def commit(self, what: str) -> None:
        """Called before what must not happen twice. So no other code ever meets a symbolic size."""
        if self.is_tentative:
            self.was_held_back = True
            raise refuse(f"the function's Python must run at every call, because of {what}")

    def discard_texts(self, message: Sequence[Any]) -> None:
        """The text of an array is not needed after all if it goes into a message that nobody sees."""
        for text in [text for text in self.texts if any(isinstance(x, str) and text in x for x in message)]:
            del self.texts[text]

    def refuse_texts(self) -> None:
        for error in self.texts.values():
            raise uncatchable(error)

    def parameter(self, x: Any, leaf: int, shape: Shape | None = None) -> Tensor:
        """For this array or number. `shape` may have symbols for its sizes."""
        self.inputs.append(leaf)
        self.examples.append(x)
        type = TensorType(DType.of(x.dtype), shape or x.shape)
        return Tensor(self.top.builder, self.top.builder.parameter(type))

    def _input(self, outside: Outside) -> Tensor:
        if outside.parameter is None:
            outside.parameter = self.parameter(outside.contents, outside.leaf)
            self.outside[outside.parameter.value] = outside
        return outside.parameter

    def locate(self) -> None:
        """Called before each of the user's operations."""
        self.builder.where = users_line()
        if len(self.builder.nodes) > MAX_OPS:
            raise LimitError(
                f"the function has unrolled to more than {MAX_OPS:,} operations",
                where=self.builder.where,
                fix="write its longest loop over a range or an array, or work on whole arrays",
            )

    def nested(self, is_converted: bool = False) -> AbstractContextManager[Scope]:
        return self.entered(Scope(self.builder.nested(), self.scope, is_converted))

    @contextmanager
    def entered(self, scope: Scope) -> Iterator[Scope]:
        """A scope that has been left may be entered again, until it is added to the graph."""
        outer, self.scope = self.scope, scope
        for buffer, (_, parameter) in scope.borrowed.items():
            buffer.contents = scope.written.get(buffer, parameter)
        try:
            yield scope
        finally:
            self.scope = outer
            for buffer, (before, parameter) in scope.borrowed.items():
                if buffer.contents is not parameter and isinstance(buffer.contents, Tensor):
                    scope.written[buffer] = buffer.contents
                buffer.contents = before
        if any(scope.borrowed[buffer][1].value in scope.trusted for buffer in scope.written):
            raise refuse("Python needs the elements of an array that the same loop body writes to")

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        """Adds nodes to an enclosing graph, before the loop or branch that is being traced."""
        if scope not in self.scope.outwards():
            raise leaked()
        inner, self.scope = self.scope, scope
        scope.builder.where = scope.builder.where or inner.builder.where
        try:
            yield
        finally:
            self.scope = inner

    def check_sizes_allowed(self) -> None:
        if Guards.current() is None:
            needs = "the CPU back end, without memory_limit or autotune"
            what = "a Program cannot have" if self.outer.history is None else f"needs {needs}"
            fix = "keep the shape fixed, with `np.where(mask, x, fill)` or a slice such as `x[i : i + 3]`"
            raise refuse(f"a size here depends on the data, which {what}", fix)

    def size(self, source: Tensor, key: tuple[Any, ...], define: Callable[[Tensor], int]) -> int:
        """One that the data decides: `define(source)`, unless an equal key and a like source have one.

        It belongs to the graph of `source`, or to the innermost if the key has a size from a loop or branch.
        """
        self.check_sizes_allowed()
        for scope in self.scope.outwards():
            for value, other, size in scope.sizes:
                if decided(lambda: alike(value, source.value) and other == key, False):  # noqa: B023
                    return size
        is_local = any(symbol.role is Role.LOCAL for symbol in mentioned(key))
        home = next((x for x in self.scope.outwards() if x.builder is source.b and not is_local), self.scope)
        with self.within(home):
            size = define(self.local(source))
        home.sizes.append((source.value, key, size))
        return size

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
            self.ranges[scope.captured[outer]] = value_range(outer, self.ranges)
        return Tensor(scope.builder, scope.captured[outer])

    def load(self, buffer: Buffer, scope: Scope | None = None) -> Tensor:
        """What a buffer holds now, in the innermost graph."""
        scope, contents = scope or self.scope, buffer.contents
        if buffer.doubt:
            raise refuse(*buffer.doubt)
        if not isinstance(contents, Tensor):
            return self.local(self._input(buffer.outside), scope) if buffer.outside else as_tensor(contents)
        if contents.b is scope.builder:
            return contents
        if scope.parent is None:
            raise leaked()
        outer = self.load(buffer, scope.parent)
        buffer.contents = parameter = Tensor(scope.builder, scope.builder.parameter(outer.value.type))
        scope.borrowed[buffer] = outer, parameter
        return parameter

    def borrow(self, buffer: Buffer, scope: Scope) -> Tensor:
        """The parameter for a buffer in a scope that has been left, whether or not that read it."""
        if buffer not in scope.borrowed:
            outer = buffer.contents
            assert isinstance(outer, Tensor)
            scope.borrowed[buffer] = outer, Tensor(scope.builder, scope.builder.parameter(outer.value.type))
        return scope.borrowed[buffer][1]

    def open(self, buffer: Buffer) -> Tensor:
        """Like `load`, for a buffer that is about to get new contents."""
        if buffer.scope is None:
            raise refuse(
                "this writes to an array from outside the function, which is a constant here",
                "pass the array as an argument, or write to a copy of it",
            )
        if buffer.scope not in self.scope.outwards():
            raise leaked()
        if not isinstance(buffer.contents, Tensor):
            self.journal.append((buffer, buffer.contents))
            with self.within(buffer.scope):
                buffer.contents = self.load(buffer)
            self._outdate(buffer)
        for twin in (buffer.twins or set()) - {buffer}:
            self.distrust(twin, TWINS)
        return self.load(buffer)

    def distrust(self, buffer: Buffer, doubt: tuple[str, str]) -> None:
        """From now on it is an error to read the buffer."""
        if buffer.scope is None:
            self.open(buffer)
        if not buffer.doubt:
            buffer.doubt = doubt
            self.journal.append((buffer, None))
            self._outdate(buffer)

    def undo(self, mark: int, only_doubts: bool = False) -> None:
        """Takes back what a scope that is thrown away did, from this length of the journal on."""
        entries, self.journal[mark:] = self.journal[mark:], []
        for buffer, contents in entries:
            if contents is None:
                buffer.doubt = None
            elif only_doubts or buffer.scope is not self.scope:
                self.journal.append((buffer, contents))
            else:
                buffer.contents = contents

    def _outdate(self, buffer: Buffer) -> None:
        scopes = list(self.scope.outwards())
        for scope in scopes[: scopes.index(buffer.scope)] if buffer.scope in scopes else ():
            scope.is_stale = True

    def origins(self, value: Value) -> dict[Node | Value, Value | None] | None:
        """The nodes that compute it, in order, and the parameters that they read, each with the value that it
        is in the enclosing graph. None if it depends on an argument, a symbolic size or a loop's step.
        """
        outer = {inner: x for scope in self.scope.outwards() for x, inner in scope.captured.items()}
        outer |= {p.value: x.value for scope in self.scope.outwards() for x, p in scope.borrowed.values()}
        found: dict[Node | Value, Value | None] = {}
        pending, has_symbols = [value], bool((guards := Guards.current()) and guards.symbols)
        while pending:
            x = pending[-1]
            if x.node is None and x not in outer and x not in self.outside:
                return None
            if has_symbols and not (is_static(x.node) if x.node else x.type.is_static):
                return None
            needs = () if (x.node or x) in found else (outer[x],) if x in outer else x.operands
            if missing := [each for each in needs if (each.node or each) not in found]:
                pending += missing
            else:
                found[x.node or x] = outer.get(pending.pop())
        return found

    def evaluate(self, value: Value) -> Array | None:
        """Its elements, if they follow from constants and from arrays outside the function."""
        origins = self.origins(value)
        if origins is None:
            return None
        b, copies, arrays = Builder(), dict[Value, Value](), []
        for step, outer in origins.items():
            if isinstance(step, Node):
                made = b.node(step.op, [copies[x] for x in step.operands], step.regions)
                copies.update(zip(step.results, made, strict=True))
            elif outer is not None:
                copies[step] = copies[outer]
                for scope in self.scope.outwards():
                    scope.trusted.add(step)
            else:
                copies[step] = b.parameter(step.type)
                self.outside[step].was_seen = True
                arrays.append(self.outside[step].contents)
        return evaluate(b.finish([copies[value]]), arrays)[0]


def running() -> Trace | None:
    trace = CURRENT.get()
    return trace if isinstance(trace, Trace) else None


def active() -> Trace:
    if trace := running():
        return trace
    raise leaked()


def note(effect: Effect | None, x: Any) -> None:
    if effect and (trace := running()):
        trace.note(effect, describe(x), x)
