"""Compiles a program with open dimensions for each set of shapes that it is called with."""

import itertools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, TypeAlias

import numpy as np

from tensorweld.driver.settings import Settings
from tensorweld.driver.variant import Variant, make_variant
from tensorweld.errors import ArgumentError
from tensorweld.frontends.source import Parameter, Source
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.runtime.arguments import check_arguments

MAX_SPECIALISATIONS: Final = 32
WARN_AT_COMPILATION: Final = 8

_Shapes: TypeAlias = tuple[Shape | None, ...]


@dataclass(slots=True)
class _Entry:
    call: Callable[..., tuple[Array, ...]]
    last_used: int
    variant: Variant


class Specialiser:
    """Keeps the most recently used specialisations. A call that finds its own takes no lock."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self.scratch_bytes = 0
        self._source = source
        self._settings = settings
        self._entries: dict[_Shapes, _Entry] = {}
        self._clock = itertools.count()
        self._compilations = 0
        self._locks: dict[int, threading.RLock] = {}

    def call(self, *arguments: object) -> tuple[Array, ...]:
        shapes = tuple([x.shape if type(x) is np.ndarray else _shape(x) for x in arguments])
        entry = self._entries.get(shapes)
        if entry is None:
            entry = self._specialise(shapes, arguments)
        entry.last_used = next(self._clock)
        return entry.call(*arguments)

    def variant(self, arguments: Sequence[object]) -> Variant:
        return self._specialise(tuple(map(_shape, arguments)), arguments).variant

    def _settings_for(self, types: Sequence[TensorType]) -> Settings:
        """Each specialisation is dumped to a folder named after the sizes of its open dimensions."""
        if self._settings.dump is None:
            return self._settings
        pairs = zip(self._source.parameters, types, strict=True)
        sizes = [size for each, type in pairs for at, size in enumerate(type.shape) if each.shape[at] is None]
        return replace(self._settings, dump=self._settings.dump / "x".join(map(str, sizes))[:200])

    def _specialise(self, shapes: _Shapes, arguments: Sequence[object]) -> _Entry:
        types = argument_types(self._source, shapes)
        check_arguments(types, arguments)  # A wrong dtype should not cost a compilation.
        # Each process has its own lock: a fork may copy one that a thread it leaves behind is holding.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if entry := self._entries.get(shapes):
                return entry
            variant = make_variant(self._source.graph(types), self._settings_for(types), arguments)
            compiled = variant.compiled
            self.scratch_bytes = max(self.scratch_bytes, compiled.scratch_bytes)
            if len(self._entries) >= MAX_SPECIALISATIONS:
                del self._entries[min(self._entries, key=lambda key: self._entries[key].last_used)]
            entry = self._entries[shapes] = _Entry(compiled.call, next(self._clock), variant)
            self._compilations += 1
            if self._compilations == WARN_AT_COMPILATION:
                warnings.warn(self._recompiling(), RuntimeWarning, stacklevel=4)
            return entry

    def _recompiling(self) -> str:
        """Names the dimension that has taken the most sizes."""
        sizes: dict[tuple[str, int], set[int]] = {}
        for shapes in self._entries:
            for name, shape in zip(self._source.names, shapes, strict=True):
                for axis, size in enumerate(shape or ()):
                    sizes.setdefault((name, axis), set()).add(size)
        (name, axis), seen = max(sizes.items(), key=lambda item: len(item[1]))
        return (
            f"tensorweld has compiled this program {self._compilations} times, because dimension {axis} of "
            f"{name!r} keeps changing ({', '.join(map(str, sorted(seen)))}); pad it to a few fixed sizes"
        )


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
    if len(shape) != len(declared) or any(a not in (None, b) for a, b in zip(declared, shape, strict=True)):
        problem = f"the input {parameter.name!r} must be {parameter.declared_type}, but has shape {shape}"
        raise ArgumentError(problem)
    return TensorType(parameter.dtype, shape)
