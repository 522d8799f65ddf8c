"""`tw.jit`: traces a function for each kind of call, compiles it, and keeps the code."""

import functools
import inspect
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Final, ParamSpec, Protocol, TypeVar, overload

import numpy as np

from tensorweld import api
from tensorweld.driver.notices import warn
from tensorweld.driver.settings import check_settings
from tensorweld.driver.specialise import MAX_SPECIALISATIONS, WARN_AT_COMPILATION
from tensorweld.driver.variant import Variant, make_variant
from tensorweld.errors import ArgumentError
from tensorweld.frontends.numpy.arguments import Role, role
from tensorweld.frontends.numpy.rebinding import JITTED
from tensorweld.frontends.numpy.recording import Recording, parameter_names, record
from tensorweld.frontends.numpy.trace import running
from tensorweld.frontends.numpy.trees import is_record
from tensorweld.frontends.origins import TracedOrigins
from tensorweld.frontends.source import GraphSource
from tensorweld.ir.graph import Aliases
from tensorweld.numpy_jit.caller import MISS, Attempt, make_attempt
from tensorweld.runtime.locks import ProcessLock

if TYPE_CHECKING:
    from tensorweld.explain.report import Report

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

_TRIED_FIRST: Final = 4


class Jitted(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> api.Program: ...

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> "Report": ...

    def __get__(self, instance: Any, owner: Any = None) -> Any: ...


@overload
def jit(function: Callable[P, R], /, **options: Any) -> Jitted[P, R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, **options: Any) -> Any:
    """Compiles a function of NumPy arrays, at its first call with each set of shapes. See docs/numpy.md.

    It takes the options of `compile`. `f.lower(*args)` gives the Program, and `f.explain(*args)` a report.
    """
    known = list(inspect.signature(api.compile).parameters)[1:]
    if unknown := sorted(options.keys() - set(known)):
        raise ArgumentError(f"jit has no option {unknown[0]!r}", fix=f"choose from {', '.join(known)}")
    if function is None:
        return functools.partial(jit, **options)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(jit(function.__func__, **options))
    if not callable(function):
        raise ArgumentError(f"jit takes a function, but got {function!r}", fix="give options by name")
    if inspect.ismethod(function):  # Its object is an argument, so a changed attribute is noticed.
        return _bound(jit(function.__func__, **options), function.__self__)
    if is_record(type(function)):
        return _bound(jit(type(function).__call__, **options), function)
    traces = _Traces(function, options)

    # A function, not an object: it is quicker to call, and binds as a method does.
    @functools.wraps(function)
    def jitted(*args: Any, **kwargs: Any) -> Any:
        for attempt in traces.recent:
            result = attempt(args, kwargs)
            if result is not MISS:
                return result
        return traces.call(args, kwargs)

    vars(jitted).update(lower=traces.lower, explain=traces.explain)
    JITTED[jitted] = function
    return jitted


def _bound(jitted: Any, instance: Any) -> Any:
    bound = functools.partial(jitted, instance)
    vars(bound).update(
        {name: functools.partial(getattr(jitted, name), instance) for name in ("lower", "explain")}
    )
    return bound


class _Traces:
    """Keeps the most recently used. A call that finds its own among the first few takes no lock."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        self.recent: tuple[Attempt, ...] = ()
        self._all: tuple[Attempt, ...] = ()
        self._function, self._options = function, options
        self._lock = ProcessLock()
        self._seen: list[dict[str, str]] = []  # The arguments of the first few traces.
        self._count = 0
        names = parameter_names(function, _positional_count(function))
        self._donated = {names[at] for at in check_settings(names, **options).donated}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if running():
            return self._function(*args, **kwargs)
        tried: set[Attempt] = set()
        while True:
            for attempt in self._all:
                if attempt not in tried and (result := attempt(args, kwargs)) is not MISS:
                    self._put_first(attempt)
                    return result
                tried.add(attempt)
            with self._lock.own():
                if tried.issuperset(self._all):  # Otherwise another thread has just compiled one.
                    self._put_first(attempt := self._compile(args, kwargs))
                    break
        if (result := attempt(args, kwargs)) is MISS:
            raise ArgumentError("an argument changed while the function was being compiled")
        return result

    def _put_first(self, attempt: Attempt) -> None:
        with self._lock.own():
            self._all = (attempt, *(each for each in self._all if each is not attempt))[:MAX_SPECIALISATIONS]
            self.recent = self._all[:_TRIED_FIRST]

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Attempt:
        recording, leaves = record(self._function, args, kwargs)
        attempt = make_attempt(recording, leaves, self._variant(recording, leaves).compiled.call)
        self._count += 1
        if self._count <= WARN_AT_COMPILATION:
            self._seen.append(_described(recording, leaves))
        if self._count == WARN_AT_COMPILATION:
            warn(self._recompiling())
        return attempt

    def _variant(self, recording: Recording, leaves: Sequence[Any]) -> Variant:
        options = {**self._options, "donate": ()}
        settings = check_settings(recording.names, origins=TracedOrigins(recording.graph), **options)
        if settings.dump and self._count:
            settings = replace(settings, dump=settings.dump / str(self._count + 1))
        settings = settings.with_options(aliases=recording.written + self._donations(recording))
        copies = [np.array(leaves[leaf]) for leaf in recording.inputs] if settings.autotune else None
        return make_variant(recording.graph, settings, copies)

    def _donations(self, recording: Recording) -> Aliases:
        """Gives each donated array that is no longer needed to the first result of its type."""
        graph, pairs = recording.graph, dict(recording.written)
        kept = {output.position for output in recording.outputs if output.is_argument}
        for at, leaf in enumerate(recording.inputs):
            is_free = leaf not in kept and at not in pairs.values()
            if is_free and recording.paths[leaf].partition(".")[0] in self._donated:
                fitting = (
                    k for k, type in enumerate(graph.result_types) if type == graph.parameters[at].type
                )
                if (result := next((k for k in fitting if k not in pairs), None)) is not None:
                    pairs[result] = at
        return tuple(pairs.items())[len(recording.written) :]

    def _recompiling(self) -> str:
        """Names the argument that has changed most."""
        values: dict[str, dict[str, None]] = {}
        for path, value in (item for each in self._seen for item in each.items()):
            values.setdefault(path, {})[value] = None
        path, seen = max(values.items(), key=lambda item: len(item[1]), default=("", {}))
        name = getattr(self._function, "__qualname__", "this function")
        return (
            f"tensorweld has compiled {name} {self._count} times, because `{path}` keeps changing "
            f"({', '.join(seen)}); pad arrays to a few fixed sizes, and pass a number that changes "
            "as a float or a NumPy scalar that no shape, range or `if` depends on"
        )

    def lower(self, /, *args: Any, **kwargs: Any) -> api.Program:
        """The Program for these arguments. Its last results are the new contents of those that it writes."""
        recording, _ = record(self._function, args, kwargs)
        return api.Program(GraphSource(recording.graph, recording.names))

    def explain(self, /, *args: Any, **kwargs: Any) -> "Report":
        """Runs the program several times, and reports on each of its kernels. No argument is written."""
        from tensorweld.explain.report import Report

        recording, leaves = record(self._function, args, kwargs)
        arrays = [np.asarray(leaves[leaf]) for leaf in recording.inputs]
        return Report(self._variant(recording, leaves), TracedOrigins(recording.graph), arrays)


def _positional_count(function: Any) -> int:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_argcount if code else 0


def _described(recording: Recording, leaves: Sequence[Any]) -> dict[str, str]:
    found = {path: reprlib.repr(x) for path, x in recording.statics.items()}
    for at in recording.inputs:
        x = leaves[at]
        if role(x) is Role.ARRAY:
            found[recording.paths[at]] = f"{x.dtype}{list(x.shape)}"
        else:
            found[recording.paths[at]] = repr(x) if recording.tape.was_asked else type(x).__name__
    return found
