"""Matches a call's arguments with a program's inputs, and keeps the code that was made for earlier calls."""

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Generic, TypeAlias, TypeVar

from tensorweld.errors import ArgumentError, listed, unknown_input, warn
from tensorweld.formats.source import Parameter, Source
from tensorweld.ir.types import Shape, TensorType
from tensorweld.runtime.os.forks import ProcessLock

MAX_SPECIALISATIONS: Final = 32
WARN_AT_COMPILATION: Final = 8
_LONGEST_SHOWN: Final = 40  # Characters of a value, in the warning.
_LAST_USED: Final = operator.attrgetter("last_used")
_CLOCK: Final = itertools.count()

T = TypeVar("T")
Facts: TypeAlias = Mapping[str, object]  # What a specialisation is for, such as {"dimension 0 of 'x'": 8}.


@dataclass(slots=True)
class _Entry(Generic[T]):
    key: Hashable
    value: T
    last_used: int


class SpecialisationCache(Generic[T]):
    """The most recently used code of one program or function. Every front end keeps its code in one.

    Only `make` takes a lock, so a thread that is compiling holds up no call whose code is ready. All else is
    made of single operations on a dict, which no thread or fork can see half done.

    Args:
        work: Completes "tensorweld has ... 8 times", in the warning.
        advice: Ends the warning.
    """

    def __init__(
        self, work: str = "compiled this program", advice: str = "pad the inputs to a few fixed sizes"
    ) -> None:
        self.made = 0  # By `make`, evicted ones included.
        self._work, self._advice = work, advice
        self._entries: dict[Hashable, _Entry[T]] = {}
        self._seen: list[Facts] = []  # Those of the first few.
        self._lock = ProcessLock()

    @property
    def is_full(self) -> bool:
        return len(self._entries) >= MAX_SPECIALISATIONS

    def find(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.last_used = next(_CLOCK)
        return entry.value

    def make(self, key: Hashable, compile: Callable[[], T], facts: Facts | None = None) -> T:
        """For a key that `find` missed. Of the threads that race here, one compiles and the rest wait."""
        with self._lock.own():
            if (value := self.find(key)) is None:
                value = compile()
                self.made += 1
                self.add(key, value, facts)
        return value

    def add(self, key: Hashable, value: T, facts: Facts | None = None) -> None:
        """One that has no `facts` does not count towards the warning."""
        self._entries[key] = _Entry(key, value, next(_CLOCK))
        for entry in self._by_use()[MAX_SPECIALISATIONS:]:
            self._entries.pop(entry.key, None)
        if facts is not None:
            self.count(facts)

    def count(self, facts: Facts, advice: str = "") -> None:
        """Counts code towards the warning. `advice` replaces the usual one."""
        if len(self._seen) < WARN_AT_COMPILATION and facts not in self._seen:
            self._seen.append(facts)
            if len(self._seen) == WARN_AT_COMPILATION:
                warn(f"{self._warning()}; {advice or self._advice}")

    def values(self) -> list[T]:
        """The most recently used come first."""
        return [entry.value for entry in self._by_use()]

    def clear(self) -> None:
        self._entries.clear()

    def _by_use(self) -> list[_Entry[T]]:
        return sorted(self._entries.values(), key=_LAST_USED, reverse=True)

    def _warning(self) -> str:
        """Names what has taken the most values."""
        values: dict[str, set[str]] = {}
        for what, value in (item for facts in self._seen for item in facts.items()):
            values.setdefault(what, set()).add(str(value))
        what = max(values, key=lambda what: len(values[what]))
        in_order = sorted(values[what], key=lambda text: (len(text), text))
        shown = (text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..." for text in in_order)
        return (
            f"tensorweld has {self._work} {len(self._seen)} times, because {what} keeps changing "
            f"({', '.join(shown)})"
        )


def shape_facts(names: Sequence[str], shapes: Sequence[Shape]) -> Facts:
    facts: dict[str, object] = {}
    for name, shape in zip(names, shapes, strict=True):
        facts |= {f"dimension {axis} of {name!r}": size for axis, size in enumerate(shape)}
        facts[f"the rank of {name!r}"] = len(shape)
    return facts


def argument_types(source: Source, shapes: Sequence[Shape | None]) -> list[TensorType]:
    """The declared types, with their open dimensions filled in from `shapes`."""
    count = len(source.parameters)
    if len(shapes) != count:
        problem = f"the program takes {count} argument{'s' * (count != 1)}, but got {len(shapes)}"
        raise ArgumentError(problem, fix=f"pass {source.signature}")
    return [_filled(parameter, shape) for parameter, shape in zip(source.parameters, shapes, strict=True)]


def _filled(parameter: Parameter, shape: Shape | None) -> TensorType:
    declared = parameter.shape
    if shape is None:
        shape = parameter.smallest_type.shape
    fits = len(shape) == len(declared) and all(a in (None, b) for a, b in zip(declared, shape, strict=True))
    if parameter.has_rank and not fits:
        problem = f"the input {parameter.name!r} must be {parameter.declared_type}, but has shape {shape}"
        raise ArgumentError(problem)
    return TensorType(parameter.dtype, shape)


def bind_names(names: Sequence[str], leading: Sequence[T], named: Mapping[str, T]) -> tuple[T, ...]:
    """Every argument, in the order of `names`. `leading` are those given by position."""
    rest = names[len(leading) :]
    if named.keys() != set(rest):
        raise _mismatch(names, rest, named)
    return (*leading, *[named[name] for name in rest])


def _mismatch(names: Sequence[str], rest: Sequence[str], named: Mapping[str, object]) -> ArgumentError:
    for name in named:
        if name not in names:
            return unknown_input(name, names)
        if name not in rest:
            return ArgumentError(f"the input {name!r} is given both by position and by name")
    return ArgumentError(f"no value is given for {listed([name for name in rest if name not in named])}")
