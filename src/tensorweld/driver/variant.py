"""A program compiled for one set of shapes, with the user's pins, autotuning and dump."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorweld.driver.build import build
from tensorweld.driver.notices import warn
from tensorweld.driver.pins import broken_pins, place_pins
from tensorweld.driver.settings import Settings
from tensorweld.ir.graph import Aliases, Graph
from tensorweld.ir.types import Array, TensorType
from tensorweld.plan.steps import Plan
from tensorweld.runtime.backend import Compiled, Observer


@dataclass(frozen=True, slots=True)
class Variant:
    """Building `graph` with `settings` again gives the same code."""

    graph: Graph
    settings: Settings
    compiled: Compiled
    awaits_tuning: bool


def make_variant(graph: Graph, settings: Settings, arguments: Sequence[object] | None = None) -> Variant:
    """`graph` is as the front end made it. Autotuning calls the program with `arguments`."""
    graph = place_pins(graph, settings.pins)
    if settings.donated:
        settings = settings.with_options(aliases=_paired(graph, settings.donated))
    awaits_tuning = False
    if settings.autotune is not None:
        from tensorweld.driver.autotune import autotune

        tuning = autotune(graph, settings, arguments)
        awaits_tuning = tuning is None
        settings = settings.with_options(tuning=tuning or settings.options.tuning)
    dump = settings.dump and _dump(settings.dump)

    def observe(stage: str, made: object) -> None:
        if dump:
            dump(stage, made)
        for problem in broken_pins(made, settings.pins) if isinstance(made, Plan) else ():
            warn(problem)

    return Variant(graph, settings, build(graph, settings.with_options(observe=observe)), awaits_tuning)


def _paired(graph: Graph, donated: Sequence[int]) -> Aliases:
    """Gives each donated argument, in order, to the first result of its type that has none."""
    unpaired: dict[TensorType, list[int]] = {}
    for position in reversed(donated):
        unpaired.setdefault(graph.parameters[position].type, []).append(position)
    types = enumerate(graph.result_types)
    return tuple((result, unpaired[type].pop()) for result, type in types if unpaired.get(type))


def _dump(folder: Path) -> Observer:
    from tensorweld.driver.dump import Dump

    return Dump(folder)


class Fixed:
    """A program with no open dimensions. It is compiled at once, and autotuned at its first call."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._graph = graph
        self._settings = settings
        self._variant = make_variant(graph, settings)
        self._locks: dict[int, threading.RLock] = {}

    @property
    def call(self) -> Callable[..., tuple[Array, ...]]:
        return self._call_once_tuned if self._variant.awaits_tuning else self._variant.compiled.call

    @property
    def scratch_bytes(self) -> int:
        return self._variant.compiled.scratch_bytes

    def variant(self, arguments: Sequence[object]) -> Variant:
        if self._variant.awaits_tuning:
            # Each process has its own lock: a fork may copy one that a thread it leaves behind is holding.
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                if self._variant.awaits_tuning:
                    self._variant = make_variant(self._graph, self._settings, arguments)
        return self._variant

    def _call_once_tuned(self, *arguments: object) -> tuple[Array, ...]:
        return self.variant(arguments).compiled.call(*arguments)
