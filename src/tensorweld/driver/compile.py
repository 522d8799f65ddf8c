"""A program compiled for one set of shapes, with the user's pins, autotuning and dump."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tensorweld.driver.backends import find_backend
from tensorweld.driver.build import build, with_seeds, within_memory
from tensorweld.driver.cache import Outline, compile_cached
from tensorweld.driver.options import Settings
from tensorweld.driver.store import open_store
from tensorweld.errors import warn
from tensorweld.ir.graph import Aliases, Graph
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.arguments import check_count
from tensorweld.runtime.backend import Compiled, Observer
from tensorweld.runtime.os.forks import ProcessLock


@dataclass(frozen=True, slots=True)
class Variant:
    """Building `graph` with `settings` again gives the same code."""

    outline: Outline
    settings: Settings
    compiled: Compiled
    awaits_tuning: bool
    pure: "Variant | None" = None  # For a program that draws random numbers: what takes the seed as well.

    @property
    def graph(self) -> Graph:
        return self.outline.graph()


def make_variant(
    program: Graph | Outline, settings: Settings, arguments: Sequence[object] | None = None
) -> Variant:
    """`program` is as the front end made it. Autotuning calls it with `arguments`."""
    outline = Outline.of(program) if isinstance(program, Graph) else program
    if _has_seed(outline):
        return _drawing(outline, settings, arguments)
    if settings.pins:
        from tensorweld.driver.pins import place_pins

        outline = Outline.of(place_pins(outline.graph(), settings.pins))
    if settings.donated:
        settings = settings.with_options(aliases=_paired(outline, settings.donated))
    awaits_tuning = False
    if settings.autotune is not None:
        from tensorweld.driver.autotune import autotune
        from tensorweld.ir.ops.collective import refuse_collectives

        refuse_collectives(outline.graph(), "autotuning")
        tuning = autotune(outline.graph(), settings, arguments)
        awaits_tuning = tuning is None
        settings = settings.with_options(tuning=tuning or settings.options.tuning)
    return Variant(outline, settings, _compile(outline, settings), awaits_tuning)


def _has_seed(outline: Outline) -> bool:
    if outline.known_digest:  # The cache of texts remembers no program that has one.
        return False
    from tensorweld.ir.ops.control import has_seed

    return has_seed(outline.graph())


def _drawing(outline: Outline, settings: Settings, arguments: Sequence[object] | None) -> Variant:
    """Seeds come from the system, so no thread, process or fork can repeat another's."""
    from tensorweld.passes.seeds import seed_as_parameter

    if arguments is not None:
        check_count(outline.parameter_types, arguments)
        arguments = (*arguments, 0)
    pure = make_variant(seed_as_parameter(outline.graph()), settings, arguments)
    compiled = with_seeds(pure.compiled, outline.parameter_types, lambda: int.from_bytes(os.urandom(8)))
    return replace(pure, outline=outline, compiled=compiled, pure=pure)


def _compile(outline: Outline, settings: Settings) -> Compiled:
    notices: list[str] = []
    dump = settings.dump and _dump(settings.dump)

    def observe(stage: str, made: object) -> None:
        if dump:
            dump(stage, made)
        if settings.pins:
            from tensorweld.driver.pins import broken_pins

            notices.extend(broken_pins(made, settings.pins))

    observed = settings.with_options(observe=observe)
    images = find_backend(settings.backend).images
    if images and not dump and (store := open_store()):
        compiled = within_memory(
            outline.result_types, partial(compile_cached, store, images, outline, observed, notices)
        )
    else:
        compiled = build(outline.graph(), observed)
    for notice in notices:
        warn(notice)
    return compiled


def _paired(outline: Outline, donated: Sequence[int]) -> Aliases:
    """Gives each donated argument, in order, to the first result of its type that has none."""
    unpaired: dict[TensorType, list[int]] = {}
    for position in reversed(donated):
        unpaired.setdefault(outline.parameter_types[position], []).append(position)
    types = enumerate(outline.result_types)
    return tuple((result, unpaired[type].pop()) for result, type in types if unpaired.get(type))


def _dump(folder: Path) -> Observer:
    from tensorweld.driver.dump import Dump

    return Dump(folder)


class Fixed:
    """A program with no open dimensions. It is compiled at once, and autotuned at its first call."""

    def __init__(self, program: Graph | Outline, settings: Settings) -> None:
        self._program = program
        self._settings = settings
        self._variant = make_variant(program, settings)
        self._lock = ProcessLock()

    @property
    def call(self) -> Callable[..., tuple[Array, ...]]:
        return self._call_once_tuned if self._variant.awaits_tuning else self._variant.compiled.call

    @property
    def graph(self) -> Graph:
        """As the front end made it."""
        return self._program if isinstance(self._program, Graph) else self._program.graph()

    @property
    def scratch_bytes(self) -> int:
        return self._variant.compiled.scratch_bytes

    def variant(self, arguments: Sequence[object]) -> Variant:
        if self._variant.awaits_tuning:
            with self._lock.own():
                if self._variant.awaits_tuning:
                    self._variant = make_variant(self._program, self._settings, arguments)
        return self._variant

    def _call_once_tuned(self, *arguments: object) -> tuple[Array, ...]:
        return self.variant(arguments).compiled.call(*arguments)
