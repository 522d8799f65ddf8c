"""Compiles a program for one set of shapes: from the user's options and a Source to a function.

A program that is in the disk cache is loaded without importing the parser, the passes or even the ops. Hence
the imports inside functions.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

import numpy as np

from tensorweld.backends import find_backend
from tensorweld.driver.cache import CachedSource, compile_cached, signature_of
from tensorweld.driver.store import open_store
from tensorweld.errors import ArgumentError, LimitError, listed, warn
from tensorweld.formats.source import GraphSource, Source
from tensorweld.ir.graph import Aliases, Graph, Types
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.runtime.arguments import check_count
from tensorweld.runtime.backend import Backend, Compiled, load_sized
from tensorweld.runtime.options import OPTIONS, Observer, Options, parse_options
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.machine import memory_bytes

_SMALLER: Final = "use smaller shapes, such as a smaller batch"


@dataclass(frozen=True, slots=True)
class Specialisation(Compiled):
    """The code for some shapes. Compiling `graph` with `options` again gives the same code."""

    source: Source
    options: Options
    awaits_tuning: bool  # Autotuning was asked for, but needs the arguments of a call.
    pure: "Specialisation | None" = None  # For a program that draws random numbers: what takes the seed too.
    notes: tuple[str, ...] = ()  # Which dimensions are symbols, and why others that change are not.

    @property
    def is_static(self) -> bool:
        """Whether `call` raises an error for other shapes, and never gives None."""
        return self.accepts is None

    def serving(self, shapes: Sequence[Shape]) -> "Specialisation | None":
        """The code that a call runs: some that was planned again for such sizes, or else this, or none."""
        replanner = self.options.binding and self.options.binding.replanner
        for code in *(replanner.made if replanner else ()), self:
            if code.accepts(shapes) if code.accepts else [x.shape for x in code.graph.parameters] == shapes:
                return code
        return None

    @property
    def graph(self) -> Graph:
        return self.source.graph()


def compile_options(inputs: Sequence[str] = (), /, **given: object) -> Options:
    """Checks the options of `tensorweld.compile`, for a program whose inputs have these names."""
    return parse_options(given, find_backend(given.get("backend", "cpu")).kind, inputs)


def check_option_names(
    given: Mapping[str, Any], own: Sequence[str] = (), without: Sequence[str] = ()
) -> None:
    """For a front end that takes its `own` options, and those of `tensorweld.compile` but for some."""
    known = [*own, *(name for name in OPTIONS if name not in without)]
    for name in given:
        if name not in known:
            raise ArgumentError(
                f"there is no option {name!r}", fix=f"choose from {listed(known, len(known))}"
            )


def compile_source(source: Source, options: Options, arguments: Sequence[object] | None) -> Specialisation:
    """`source` has one graph. Autotuning calls it with `arguments`, if there are any yet."""
    source = imported(source)
    if _has_seed(source):
        return _compile_with_seeds(source, options, arguments)
    if options.pins:
        from tensorweld.driver.pins import place_pins

        source = place_pins(source, options.pins)
    if options.donate:
        options = replace(options, aliases=_donations(source, options.donate))
    awaits_tuning = False
    if options.autotune:
        from tensorweld.driver.autotune import autotune

        tuning = autotune(source.graph(), options, arguments, compile_uncached)
        options, awaits_tuning = replace(options, tuning=tuning or options.tuning), tuning is None
    compiled = _load_or_compile(source, options)
    made = Specialisation(compiled.call, compiled.scratch_bytes, source, options, awaits_tuning)
    return replace(made, accepts=compiled.accepts, used_scratch=compiled.used_scratch)


def imported(source: Source) -> Source:
    """A static program, whose graph is now made once at most, and which lets go of what it was read from."""
    if isinstance(source, CachedSource | GraphSource):
        return source
    return GraphSource(source.graph(), source.names, source.origins)


def compile_uncached(graph: Graph, options: Options) -> Compiled:
    """Passes by the disk cache. It is for comparing programs, so each call draws the same random numbers."""
    from tensorweld.ir.ops.control import has_seed

    if has_seed(graph):
        from tensorweld.passes.seeds import seed_as_parameter

        pure = compile_uncached(seed_as_parameter(graph), options)
        return replace(pure, call=_seeded(pure, graph.parameter_types, lambda: 0))
    return _within_memory(graph.result_types, partial(_backend(options).compile, graph, options))


def _backend(options: Options) -> Backend:
    backend = find_backend(options.backend)
    return replace(backend, load=partial(load_sized, options.binding)) if options.binding else backend


def _load_or_compile(source: Source, options: Options) -> Compiled:
    notices: list[str] = []
    options = replace(options, observe=_observer(options, notices))
    backend = _backend(options)
    if backend.target and not options.dump and (store := open_store()):
        compile = partial(compile_cached, store, backend, source, options, notices)
        compiled = _within_memory(signature_of(source).result_types, compile)
    else:
        compiled = compile_uncached(source.graph(), options)
    for notice in notices:
        warn(notice)
    return compiled


def _observer(options: Options, notices: list[str]) -> Observer:
    """It dumps what each stage makes, and adds a notice for each pin that the plan does not obey."""
    if options.dump:
        from tensorweld.driver.dump import Dump

        dump = Dump(options.dump)

    def observe(stage: str, made: object) -> None:
        if options.dump:
            dump(stage, made)
        if options.pins:
            from tensorweld.driver.pins import broken_pins

            notices.extend(broken_pins(made, options.pins))

    return observe


def _donations(source: Source, donated: Sequence[int]) -> Aliases:
    """Gives each donated argument, in order, to the first result of its type that has none."""
    signature = signature_of(source)
    unpaired: dict[TensorType, list[int]] = {}
    for position in reversed(donated):
        unpaired.setdefault(signature.parameter_types[position], []).append(position)
    types = enumerate(signature.result_types)
    return tuple((result, unpaired[type].pop()) for result, type in types if unpaired.get(type))


def _has_seed(source: Source) -> bool:
    if isinstance(source, CachedSource):  # The cache remembers no text that has one.
        return False
    from tensorweld.ir.ops.control import has_seed

    return has_seed(source.graph())


def _compile_with_seeds(
    source: Source, options: Options, arguments: Sequence[object] | None
) -> Specialisation:
    """Seeds come from the system, so no thread, process or fork can repeat another's."""
    from tensorweld.passes.seeds import seed_as_parameter

    graph = source.graph()
    if arguments is not None:
        check_count(graph.parameter_types, arguments)
        arguments = (*arguments, 0)
    with_seed = GraphSource(seed_as_parameter(graph), (*source.names, "seed"), source.origins)
    pure = compile_source(with_seed, options, arguments)
    call = _seeded(pure, graph.parameter_types, lambda: int.from_bytes(os.urandom(8)))
    accepts = pure.accepts
    return replace(
        pure, call=call, source=source, pure=pure, accepts=accepts and (lambda x: accepts([*x, ()]))
    )


def _seeded(pure: Compiled, types: Types, seed: Callable[[], int]) -> Callable[..., tuple[Array, ...]]:
    """`pure` takes arguments of these types, and then a seed."""
    run = pure.call

    def call(*arguments: object) -> tuple[Array, ...]:
        check_count(types, arguments)
        return run(*arguments, np.array(seed(), np.uint64))

    return call


@ieee_mode()
def _within_memory(result_types: Types, compile: Callable[[], Compiled]) -> Compiled:
    """Linux grants memory that it does not have, and kills the process that touches it. So check first."""
    available = memory_bytes()
    result_bytes = sum(type.nbytes for type in result_types if type.is_static)
    if result_bytes > available:
        raise _too_large(f"{result_bytes:,} bytes for its results", available)
    try:
        compiled = compile()
    except MemoryError:
        raise LimitError("there is not enough memory to compile the program", fix=_SMALLER) from None
    scratch_bytes = compiled.scratch_bytes
    if compiled.accepts is None and scratch_bytes + result_bytes > available:  # Or else each call checks.
        raise _too_large(
            f"{scratch_bytes:,} bytes of scratch and {result_bytes:,} for its results", available
        )
    return compiled


def _too_large(needs: str, available: int) -> LimitError:
    return LimitError(
        f"a call needs {needs}, but this machine has {available:,} bytes of memory", fix=_SMALLER
    )
