"""The code of an Executable. A static program loads none of the modules for sizes that change."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from tensorweld.driver.compile import Specialisation, compile_source, imported
from tensorweld.driver.dispatch import SpecialisationCache
from tensorweld.formats.source import Source
from tensorweld.ir.types import Array
from tensorweld.runtime.options import Options

if TYPE_CHECKING:
    from tensorweld.driver.open_dispatcher import OpenDispatcher


class StaticDispatcher:
    """The program is compiled at once, and autotuned at its first call."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source, self._options = imported(source), options
        self.scratch_bytes = self.compilations = 0
        self._cache = SpecialisationCache[Specialisation]()
        if not (first := self._compile(None)).awaits_tuning:
            self._cache.add((), first)

    @property
    def call(self) -> Callable[..., tuple[Array, ...]]:
        return ready.call if (ready := self._cache.find(())) else self._call_once_tuned

    @property
    def ready(self) -> Callable[..., tuple[Array, ...] | None]:
        return self.call

    def specialisation(self, arguments: Sequence[object]) -> Specialisation:
        return self._cache.find(()) or self._cache.make((), lambda: self._compile(arguments))

    def _compile(self, arguments: Sequence[object] | None) -> Specialisation:
        made = compile_source(self.source, self._options, arguments)
        self.scratch_bytes, self.compilations = made.scratch_bytes, self.compilations + 1
        return made

    def _call_once_tuned(self, *arguments: object) -> tuple[Array, ...]:
        return self.specialisation(arguments).call(*arguments)


Dispatcher: TypeAlias = "StaticDispatcher | OpenDispatcher"


def dispatcher(source: Source, options: Options, shapes: object = None) -> Dispatcher:
    """`shapes` is the argument of `tensorweld.compile`, unchecked."""
    if source.is_static and shapes is None:
        return StaticDispatcher(source, options)
    from tensorweld.driver.open_dispatcher import OpenDispatcher
    from tensorweld.driver.ranges import read_ranges

    wanted = None if shapes is None else read_ranges(source, shapes)
    if source.is_static:
        return StaticDispatcher(source, options)
    made = OpenDispatcher(source, options)
    if wanted:
        made.cover(wanted)
    return made
