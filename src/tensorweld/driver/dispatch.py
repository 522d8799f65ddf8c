"""Compiles a program with open dimensions for each set of shapes that it is called with.

Where a shape depends on the values in an argument, those are part of what it is compiled for.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np

from tensorweld.driver.compile import Variant, make_variant
from tensorweld.driver.options import Settings
from tensorweld.errors import ArgumentError, listed, unknown_input, warn
from tensorweld.formats.source import Parameter, Source
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.runtime.arguments import check_argument, check_arguments
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.forks import ProcessLock

T = TypeVar("T")

MAX_SPECIALISATIONS: Final = 32
WARN_AT_COMPILATION: Final = 8

_Shapes: TypeAlias = tuple[Shape | None, ...]
_Key: TypeAlias = tuple[Any, ...]  # The shapes, then the position, dtype and bytes of each fixed argument.


@dataclass(slots=True)
class _Entry:
    call: Callable[..., tuple[Array, ...]]
    last_used: int
    variant: Variant


class Specialiser:
    """Keeps the most recently used specialisations. A call that finds its own takes no lock."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self.scratch_bytes = 0
        self.source = source
        self._settings = settings
        self._entries: dict[_Key, _Entry] = {}
        self._fixed: tuple[int, ...] = ()  # The arguments whose values some graph has depended on.
        self._clock = itertools.count()
        self._compilations = 0
        self._lock = ProcessLock()

    def call(self, *arguments: object) -> tuple[Array, ...]:
        shapes = tuple([x.shape if type(x) is np.ndarray else _shape(x) for x in arguments])
        entry = self._entries.get(self._key(shapes, arguments) if self._fixed else shapes)
        if entry is None:
            entry = self._specialise(shapes, arguments)
        entry.last_used = next(self._clock)
        return entry.call(*arguments)

    def variant(self, arguments: Sequence[object]) -> Variant:
        return self._specialise(tuple(map(_shape, arguments)), arguments).variant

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
        if self._settings.backend != "cuda":
            return arguments
        from tensorweld.backends.gpu.runtime.arrays import cuda_ordinal, to_device

        return [x if cuda_ordinal(x) is None else to_device(x) for x in arguments]

    def _settings_for(self, arrays: Sequence[Array]) -> Settings:
        """Each specialisation is dumped to a folder named after its open sizes and fixed values."""
        if self._settings.dump is None:
            return self._settings
        sizes = [
            size
            for each, array in zip(self.source.parameters, arrays, strict=True)
            for at, size in enumerate(array.shape)
            if not each.has_rank or each.shape[at] is None
        ]
        parts = ["x".join(map(str, sizes)), *(",".join(map(str, arrays[at].flat)) for at in self._fixed)]
        return replace(self._settings, dump=self._settings.dump / "_".join(filter(None, parts))[:200])

    @ieee_mode()
    def _specialise(self, shapes: _Shapes, arguments: Sequence[object]) -> _Entry:
        types = argument_types(self.source, shapes)
        arguments = self._readable(arguments)
        arrays = check_arguments(types, arguments)  # A wrong dtype should not cost a compilation.
        with self._lock.own():
            if entry := self._entries.get(self._key(shapes, arrays)):
                return entry
            graph, fixed = self.source.specialise(arrays)
            self._fixed = tuple(sorted({*self._fixed, *fixed}))
            key = self._key(shapes, arrays)
            variant = make_variant(graph, self._settings_for(arrays), arguments)
            compiled = variant.compiled
            self.scratch_bytes = max(self.scratch_bytes, compiled.scratch_bytes)
            if len(self._entries) >= MAX_SPECIALISATIONS:
                del self._entries[min(self._entries, key=lambda key: self._entries[key].last_used)]
            entry = self._entries[key] = _Entry(compiled.call, next(self._clock), variant)
            self._compilations += 1
            if self._compilations == WARN_AT_COMPILATION:
                warn(self._recompiling())
            return entry

    def _recompiling(self) -> str:
        """Names the dimension that has taken the most sizes, or the argument with the most values."""
        start = f"tensorweld has compiled this program {self._compilations} times"
        count = len(self.source.names)
        sizes: dict[tuple[str, int], set[int]] = {}
        for key in self._entries:
            for name, shape in zip(self.source.names, key[:count], strict=True):
                for axis, size in enumerate(shape or ()):
                    sizes.setdefault((name, axis), set()).add(size)
        (name, axis), seen = max(sizes.items(), key=lambda item: len(item[1]), default=(("", 0), set()))
        values = Counter(at for at, _, _ in {value for key in self._entries for value in key[count:]})
        for at, distinct in values.most_common(1):
            if distinct > len(seen):
                name = self.source.names[at]
                return f"{start}, because a shape depends on {name!r}, whose value keeps changing"
        return (
            f"{start}, because dimension {axis} of "
            f"{name!r} keeps changing ({', '.join(map(str, sorted(seen)))}); pad it to a few fixed sizes"
        )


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
        shape = tuple(1 if size is None else size for size in declared)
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
