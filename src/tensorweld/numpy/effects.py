"""Leaves draws and prints to the program, which then makes them in order at each call.

They are *deferred*: they happen after the trace, and so after anything that the traced Python really does. A
function that mixes the two, or that needs a drawn value in Python, is traced again with less deferred.
"""

import copy
import enum
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Final, TypeVar

import numpy as np

from tensorweld.errors import LimitError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.callbacks import call_back
from tensorweld.ir.graph import Graph, Node, Types, Value
from tensorweld.ir.ops.effects import DRAW, PYTHON
from tensorweld.ir.types import DType
from tensorweld.library.tensor import Tensor
from tensorweld.numpy import purity
from tensorweld.numpy.errors import refuse
from tensorweld.numpy.performing import (
    CALL,
    OUTPUT,
    SAMPLE,
    START,
    Function,
    Performance,
    Script,
    Slot,
    Surprise,
)
from tensorweld.numpy.trace import Trace
from tensorweld.passes.rewrite import rewrite
from tensorweld.runtime.native.generators import stream_record

T = TypeVar("T")
DRAWS: Final = (DRAW, SAMPLE)
PRINTS: Final = (OUTPUT,)
_MOST_UNROLLED: Final = 256  # More draws take longer to compile than Python takes over many calls.
_VERBS: Final[dict[tuple[str, ...], str]] = {DRAWS: "draw", PRINTS: "print"}
# Packages that use none of NumPy's generators, and those of them that write no text either.
_SILENT: Final = frozenset(
    [
        "collections",
        "datetime",
        "itertools",
        "queue",
        "random",
        "secrets",
        "thread",
        "threading",
        "time",
        "uuid",
    ]
)
_UNRANDOM: Final = _SILENT | {"contextlib", "io", "logging", "posix", "sys", "warnings"}


class Deferring(enum.IntEnum):
    ALL = enum.auto()
    NEEDED = (
        enum.auto()
    )  # Only what is in a compiled loop or branch, or has traced operands, or follows such.
    NONE = enum.auto()


@dataclass(slots=True)
class _Attempt:
    deferring: Deferring
    effects: "Effects | None" = None  # Those of its latest trace.


_ATTEMPT: Final[ContextVar[_Attempt | None]] = ContextVar("attempt", default=None)


class Deferral:
    """Finds how much one function can defer."""

    def __init__(self, is_allowed: bool) -> None:
        self._first = self._latest = Deferring.ALL if is_allowed else Deferring.NONE

    def tracing(self, trace_it: Callable[[], T]) -> T:
        attempt, failure = _Attempt(self._first), None
        token = _ATTEMPT.set(attempt)
        try:
            while True:
                try:
                    made = trace_it()
                    break
                except Exception as error:
                    if isinstance(error, Surprise) and attempt.effects and attempt.effects.may_repeat:
                        attempt.effects = None  # The next trace knows better.
                    elif following := attempt.effects and attempt.effects.fallback():
                        attempt.deferring, attempt.effects, failure = following, None, error
                    elif failure and attempt.deferring is Deferring.NONE and _is_refusal(error):
                        raise failure from None
                    else:
                        raise
        finally:
            _ATTEMPT.reset(token)
        if attempt.deferring is self._latest:  # The first time, the function may only have filled a cache.
            self._first = attempt.deferring
        self._latest = attempt.deferring
        return made


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, UnsupportedError | LimitError)


class Effects:
    """Those of one trace."""

    def __init__(self, trace: Trace) -> None:
        self.script, self._trace = Script(), trace
        attempt = _ATTEMPT.get() if trace.outer.history is not None else None
        self._deferring = attempt.deferring if attempt else Deferring.NONE
        if attempt:
            attempt.effects = self
        # What runs the program but is no call, such as `explain`, draws from copies and prints nothing.
        self.rehearsal = Performance([], self.script.functions, None)
        self._copies: dict[int, Any] = {}
        self._parameters: dict[int, Tensor] = {}  # By the leaf of the generator.
        self._leaves: dict[int, int] = {}  # Of the generators that are not arguments, by identity.
        self._new: list[Any] = []
        self._places: list[int] = []  # For each function, how long the outermost graph was.
        self._unrolled = 0
        self._has_relied = self._has_started = self._has_written = False

    @property
    def defers_all(self) -> bool:
        return self._deferring is Deferring.ALL and not self._trace.effect

    @property
    def may_repeat(self) -> bool:
        return not self._trace.effect

    def rely(self) -> None:
        """Called when the trace does something that it would not if it deferred less."""
        self._has_relied = True
        self._trace.is_tentative |= self.defers_all

    def fallback(self) -> Deferring | None:
        """What to try after the trace has failed, if it has done nothing that must not be done twice."""
        if not self._has_relied or self._trace.effect:
            return None
        return Deferring.NEEDED if self.defers_all and self._trace.was_held_back else Deferring.NONE

    def defers(self, kind: tuple[str, ...], is_needed: bool) -> bool:
        """Whether the next of these effects is left to the program."""
        if kind is PRINTS and self._has_written and any(x.is_converted for x in self._trace.scope.outwards()):
            return False  # More may be written after the loop, so it is better unrolled.
        if self._deferring is not Deferring.NONE:
            return self.defers_all or is_needed or self.is_pending(kind)
        if is_needed and self._trace.outer.history is None:
            raise refuse(
                f"this {_VERBS[kind]}s, which a Program cannot do again at each call",
                "pass random numbers as an argument, and return the values that are to be printed",
            )
        return False

    def is_pending(self, kind: tuple[str, ...]) -> bool:
        """Whether the program so far has one. A loop body that was traced and then dropped does not count."""
        scopes = self._trace.scope.outwards() if self._has_started else ()
        return any(_has_call(node, kind) for scope in scopes for node in reversed(scope.builder.nodes))

    def before(self, x: Any, what: str) -> None:
        """Called before the traced code really uses `x`, which would overtake whatever has been deferred."""
        package = purity.package(purity.home(x))
        is_random = package not in _UNRANDOM and x is not print and x is not np.random.default_rng
        may_write = package not in _SILENT and not purity.home(x).startswith("numpy.random")
        for kind, is_affected in (DRAWS, is_random), (PRINTS, may_write):
            if is_affected and self.is_pending(kind):
                raise refuse(
                    f"this uses {what}, which would happen before an earlier {_VERBS[kind]} that is compiled",
                    "move it out of the function",
                )
        self._has_written |= may_write and x is not print

    def made_new(self, generator: Any) -> None:
        """For one that the function makes with no constant seed, so that each call needs another."""
        self.rely()
        self._new.append(generator)

    @property
    def has_own_generators(self) -> bool:
        return any(slot.is_copied for slot in self.script.slots) and self.is_pending(DRAWS)

    def stream(self, generator: Any, leaf: int | None, is_own: bool) -> Tensor:
        """The input that stands for a generator. `leaf` is given for an argument."""
        trace, leaves, slots = self._trace, self._trace.outer.leaves, self.script.slots
        leaf = self._leaves.setdefault(id(generator), len(leaves)) if leaf is None else leaf
        if leaf == len(leaves):
            leaves.append(generator)
        if leaf not in self._parameters:
            self.rehearsal.generators.append(copy.deepcopy(generator, self._copies))
            leaves.append(stream_record(self.rehearsal.generators[-1], len(slots)))
            slots.append(Slot(len(trace.inputs), leaf, is_own, any(generator is x for x in self._new)))
            self._parameters[leaf] = trace.parameter(leaves[-1], len(leaves) - 1)
        return self._parameters[leaf]

    def add(self, target: str, operands: Sequence[Tensor], results: Types) -> list[Tensor]:
        trace = self._trace
        if target != CALL:  # Deferring less would not change it.
            self.rely()
        self._unrolled += target not in (OUTPUT, CALL) and not trace.is_nested
        if self._unrolled > _MOST_UNROLLED and self.defers_all:
            trace.commit("so many draws outside a compiled loop")
        if not self._has_started:
            self._has_started = True
            call_back(trace.top.builder, START.removeprefix(PYTHON), [], [])
        values = [trace.local(x).value for x in operands]
        made = call_back(trace.builder, target.removeprefix(PYTHON), values, results)
        return [Tensor(trace.builder, x) for x in made]

    def call(
        self, target: str, function: Function, operands: Sequence[Tensor], results: Types
    ) -> list[Tensor]:
        """Has the program call any function. The target is SAMPLE if that draws, or OUTPUT if it prints."""
        b, functions = self._trace.builder, self.script.functions
        made = self.add(target, [Tensor(b, b.full(len(functions), DType.I64)), *operands], results)
        functions.append(function)
        self._places.append(len(self._trace.top.builder.nodes))
        return made

    def finish(self, graph: Graph) -> tuple[Graph, Script | None]:
        """Only a program that may stop at a size from the data, after it has started, needs to rewind."""
        if not self._has_started:
            return graph, None
        for slot in self.script.slots if self._trace.effect else ():  # The trace serves only this call.
            slot.is_copied = False
        start = next(at for at, node in enumerate(graph.nodes) if _has_call(node, (START,)))
        last = max((at for at, x in enumerate(graph.nodes) if isinstance(x.op, ops.DefineSize)), default=-1)
        self.script.may_miss = self.may_repeat
        if self.script.called_back:  # Any of those calls may make the program start again.
            self.script.first_live = len(self._places)
            return graph if self.script.slots or last > start else rewrite(graph, _without_start), self.script
        if last < start:
            return rewrite(graph, _without_start), self.script
        self.script.first_live = sum(place <= last for place in self._places)
        return graph, self.script


def _has_call(node: Node, targets: tuple[str, ...]) -> bool:
    ops_inside = (node.op, *(x.op for region in node.regions for x in region.all_nodes()))
    return any(isinstance(op, ops.CustomCall) and op.target.startswith(targets) for op in ops_inside)


def _without_start(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> list[Value] | None:
    return operands if not regions and _has_call(node, (START,)) else None


def effects_of(trace: Trace) -> Effects:
    assert isinstance(trace.effects, Effects)
    return trace.effects
