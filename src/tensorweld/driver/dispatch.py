"""Finds the code for a call: matches its arguments with a program's inputs, and keeps the specialisations."""

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Generic, TypeAlias, TypeVar

import numpy as np

from tensorweld.driver.compile import Specialisation, compile_source, imported
from tensorweld.errors import ArgumentError, listed, unknown_input, warn
from tensorweld.formats.source import GraphSource, Parameter, Source
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.runtime.arguments import check_argument, check_arguments
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.forks import ProcessLock

MAX_SPECIALISATIONS: Final = 32
WARN_AT_COMPILATION: Final = 8
_LONGEST_SHOWN: Final = 40  # Characters of a value, in the warning.
_LAST_USED: Final = operator.attrgetter("last_used")
_CLOCK: Final = itertools.count()

T = TypeVar("T")
Facts: TypeAlias = Mapping[str, object]  # What a specialisation is for, such as {"dimension 0 of 'x'": 8}.
_Shapes: TypeAlias = tuple[Shape | None, ...]
_Key: TypeAlias = tuple[Any, ...]  # The shapes, then the position, dtype and bytes of each fixed argument.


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
        if facts is not None and len(self._seen) < WARN_AT_COMPILATION and facts not in self._seen:
            self._seen.append(facts)
            if len(self._seen) == WARN_AT_COMPILATION:
                warn(self._warning())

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
            f"({', '.join(shown)}); {self._advice}"
        )


class Dispatcher:
    """The code of an Executable. A static program is compiled at once, and autotuned at its first call.

    One with open dimensions is compiled for each set of shapes that it is called with. Where a shape depends
    on the values in an argument, those are part of what it is compiled for.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self.source = source = imported(source) if source.is_static else source
        self.scratch_bytes = 0
        self._options = options
        self._cache: SpecialisationCache[Specialisation] = SpecialisationCache()
        self._fixed: tuple[int, ...] = ()  # The arguments whose values some graph has depended on.
        self._lock = ProcessLock()
        if source.is_static:
            if not (first := self._compile_static(None)).awaits_tuning:
                self._cache.add((), first)
        elif options.pins:
            from tensorweld.driver.pins import resolve_pins

            resolve_pins(options.pins, source.origins)  # A wrong name is an error now, not at the first call.

    @property
    def call(self) -> Callable[..., tuple[Array, ...]]:
        if not self.source.is_static:
            return self._call_open
        return ready.call if (ready := self._cache.find(())) else self._call_once_tuned

    def specialisation(self, arguments: Sequence[object]) -> Specialisation:
        if self.source.is_static:
            return self._cache.find(()) or self._cache.make((), lambda: self._compile_static(arguments))
        return self._specialise(tuple(map(_shape, arguments)), arguments)

    def _compile_static(self, arguments: Sequence[object] | None) -> Specialisation:
        made = compile_source(self.source, self._options, arguments)
        self.scratch_bytes = made.scratch_bytes
        return made

    def _call_once_tuned(self, *arguments: object) -> tuple[Array, ...]:
        return (self._cache.find(()) or self.specialisation(arguments)).call(*arguments)

    def _call_open(self, *arguments: object) -> tuple[Array, ...]:
        found_shapes = []
        for x in arguments:  # Until Python 3.12, a comprehension costs a call.
            found_shapes.append(x.shape if type(x) is np.ndarray else _shape(x))
        shapes = tuple(found_shapes)
        found = self._cache.find(self._key(shapes, arguments) if self._fixed else shapes)
        return (found or self._specialise(shapes, arguments)).call(*arguments)

    @ieee_mode()
    def _specialise(self, shapes: _Shapes, arguments: Sequence[object]) -> Specialisation:
        types = argument_types(self.source, shapes)
        arguments = self._readable(arguments)
        arrays = check_arguments(types, arguments)  # A wrong dtype should not cost a compilation.
        if found := self._cache.find(self._key(shapes, arrays)):
            return found
        with self._lock.own():  # The key is known only once the graph is made, so `make` will not do.
            if found := self._cache.find(self._key(shapes, arrays)):
                return found
            graph, fixed = self.source.specialise(arrays)
            self._fixed = tuple(sorted({*self._fixed, *fixed}))
            static = GraphSource(graph, self.source.names, self.source.origins)
            made = compile_source(static, self._options_for(arrays), arguments)
            self.scratch_bytes = max(self.scratch_bytes, made.scratch_bytes)
            self._cache.add(self._key(shapes, arrays), made, self._facts(arrays))
            return made

    def _facts(self, arrays: Sequence[Array]) -> Facts:
        names = self.source.names
        values = {f"a shape depends on {names[at]!r}, whose value": arrays[at].tolist() for at in self._fixed}
        return {**shape_facts(names, [x.shape for x in arrays]), **values}

    def _key(self, shapes: _Shapes, arguments: Sequence[Any]) -> _Key:
        fixed = self._fixed
        if len(arguments) != len(self.source.names) or not all(_is_plain(arguments[at]) for at in fixed):
            arguments = list(arguments)
            types = argument_types(self.source, shapes)
            for at, x in zip(fixed, self._readable([arguments[at] for at in fixed]), strict=True):
                arguments[at] = check_argument(at, types[at], x)
        return (*shapes, *[(at, arguments[at].dtype, arguments[at].tobytes()) for at in fixed])

    def _readable(self, arguments: Sequence[object]) -> Sequence[object]:
        """NumPy cannot read another library's array on a GPU, but it can read ours."""
        if self._options.backend != "cuda":
            return arguments
        from tensorweld.backends.gpu.runtime.arrays import cuda_ordinal, to_device

        return [x if cuda_ordinal(x) is None else to_device(x) for x in arguments]

    def _options_for(self, arrays: Sequence[Array]) -> Options:
        """Each specialisation is dumped to a folder named after its open sizes and fixed values."""
        if self._options.dump is None:
            return self._options
        sizes = [
            size
            for each, array in zip(self.source.parameters, arrays, strict=True)
            for at, size in enumerate(array.shape)
            if not each.has_rank or each.shape[at] is None
        ]
        parts = ["x".join(map(str, sizes)), *(",".join(map(str, arrays[at].flat)) for at in self._fixed)]
        return replace(self._options, dump=self._options.dump / "_".join(filter(None, parts))[:200])


def shape_facts(names: Sequence[str], shapes: Sequence[Shape]) -> Facts:
    facts: dict[str, object] = {}
    for name, shape in zip(names, shapes, strict=True):
        facts |= {f"dimension {axis} of {name!r}": size for axis, size in enumerate(shape)}
        facts[f"the rank of {name!r}"] = len(shape)
    return facts


def _is_plain(argument: object) -> bool:
    return type(argument) is np.ndarray and argument.dtype.isnative


def _shape(argument: Any) -> Shape | None:
    """None if it has no shape. `check_arguments` then says what is wrong with it."""
    if not isinstance(argument, int | float | complex | list | tuple) and not any(
        hasattr(argument, protocol) for protocol in ("__array__", "__array_interface__")
    ):
        return None
    try:
        return tuple(np.shape(argument))
    except (TypeError, ValueError, RuntimeError):
        return None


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
