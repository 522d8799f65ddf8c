"""Runs a program that draws, prints or calls back: it gets the call's generators, with their locks held.

The compiled code knows its Python functions only by number, so it can be shared and kept on disk.
"""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Final, TypeAlias

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.ir.callbacks import register
from tensorweld.ir.ops.effects import PYTHON, REPEATABLE
from tensorweld.ir.types import Array
from tensorweld.runtime.builder import WORD
from tensorweld.runtime.native.generators import Stream, bits_of, stream_record

Function: TypeAlias = Callable[..., Sequence[Any] | None]  # It takes an array for each operand.
START: Final = REPEATABLE + "start"
SAMPLE: Final = REPEATABLE + "sample"
OUTPUT: Final = REPEATABLE + "output"
CALL: Final = REPEATABLE + "call"
_THREAD: Final = threading.local()


class Surprise(UnsupportedError):
    """A function that is called back gave another type or shape than the program was made for."""


class Performance:
    """One call. A program that stops at a size from the data starts again, so it must be able to rewind."""

    def __init__(self, generators: list[Any], functions: Sequence[Function], first_live: int | None) -> None:
        """Output is held back until a function numbered `first_live` or more is called. None drops it all."""
        self.generators, self._functions, self._first_live = generators, functions, first_live
        self.is_rehearsal = first_live is None
        self.called: set[Function] = set()
        self._locks: list[Any] = []
        self._states: list[Any] = []
        self._held: list[Callable[[], object]] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        outer, _THREAD.performance = getattr(_THREAD, "performance", None), self
        try:
            yield
        finally:
            _THREAD.performance = outer

    def run(self, program: Callable[..., Any], arrays: Sequence[Any]) -> Any:
        """A program that gives None was not for this call, and leaves no trace."""
        try:
            if (results := self._locked(program, arrays)) is None:
                self._rewind()
            return results
        except Surprise:
            self._rewind()
            raise
        finally:
            while self._held:
                self._held.pop(0)()

    def _locked(self, program: Callable[..., Any], arrays: Sequence[Any]) -> Any:
        outer, _THREAD.performance = getattr(_THREAD, "performance", None), self
        try:
            # Always in one order, so that two calls cannot wait for each other.
            self._acquire(sorted({bits_of(x).lock for x in self.generators}, key=id))
            return program(*arrays)
        finally:
            self._release()
            _THREAD.performance = outer

    def _acquire(self, locks: Sequence[Any]) -> None:
        for lock in locks:
            lock.acquire()
            self._locks.append(lock)

    def _release(self) -> None:
        while self._locks:
            self._locks.pop().release()

    def unlocked(self, function: Callable[..., Any], /, *arguments: Any) -> Any:
        """NumPy takes the locks itself, and in some versions they are not re-entrant."""
        locks = self._locks[:]
        self._release()
        try:
            return function(*arguments)
        finally:
            self._acquire(locks)

    def start(self) -> None:
        self._rewind()
        self._states += map(_state_of, self.generators[len(self._states) :])

    def _rewind(self) -> None:
        self._held.clear()
        for generator, state in zip(self.generators, self._states, strict=False):
            if isinstance(generator, np.random.RandomState):
                generator.set_state(state)
            else:
                generator.bit_generator.state = state

    def sample(self, number: Array, *arrays: Array) -> Any:
        return self.unlocked(self._functions[int(number)], *arrays)

    def output(self, number: Array, *arrays: Array) -> None:
        if self._first_live is None:
            return
        self._held.append(lambda: self._functions[int(number)](*arrays))
        while number >= self._first_live and self._held:
            self.unlocked(self._held.pop(0))


def _state_of(x: Any) -> Any:
    return x.get_state(legacy=False) if isinstance(x, np.random.RandomState) else x.bit_generator.state


def performance() -> Performance:
    found: Performance = _THREAD.performance
    return found


def generator_of(record: Array) -> Any:
    return performance().generators[record[Stream.NUMBER // WORD]]


register(START.removeprefix(PYTHON), lambda: performance().unlocked(performance().start))
register(SAMPLE.removeprefix(PYTHON), lambda *arrays: performance().sample(*arrays))
register(CALL.removeprefix(PYTHON), lambda *arrays: performance().sample(*arrays))
register(OUTPUT.removeprefix(PYTHON), lambda *arrays: performance().output(*arrays))


@dataclass(slots=True)
class Slot:
    """An input of the program that stands for a generator."""

    position: int
    leaf: int  # Where the generator is among the trace's leaves.
    is_copied: bool = False  # The function made and seeded it, so each call starts from the same state.
    is_new: bool = False  # The function made it with no seed, or the program seeds it.
    _latest: tuple[Any, Any, Array | None] = None, None, None

    def record(self, generator: Any, number: int) -> Array:
        known, bits, record = self._latest
        if record is None or known is not generator or bits is not bits_of(generator):
            self._latest = generator, bits_of(generator), (record := stream_record(generator, number))
        return record


@dataclass(slots=True)
class Script:
    """What a trace's program needs in order to draw, print and call back."""

    slots: list[Slot] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)
    first_live: int = 0
    called_back: dict[str, None] = field(default_factory=dict)  # Each function, and where.
    is_outdated: bool = False  # A later trace has room for the shapes that surprised this one.
    may_miss: bool = True  # Whether the function can be traced again for the same call.

    def run(self, program: Callable[..., Any], given: Sequence[Any], *arrays: Any) -> Any:
        """`given` has this call's leaf for each slot."""
        if self.is_outdated:
            return None
        generators, inputs = list(given), list(arrays)
        copies: dict[int, Any] = {}  # Generators that share a bit generator go on sharing it.
        for number, slot in enumerate(self.slots):
            if slot.is_new:
                generators[number] = np.random.default_rng()
            elif slot.is_copied:
                generators[number] = copy.deepcopy(generators[number], copies)
            inputs[slot.position] = slot.record(generators[number], number)
        try:
            return Performance(generators, self.functions, self.first_live).run(program, inputs)
        except Surprise:
            if self.may_miss:
                return None
            raise
