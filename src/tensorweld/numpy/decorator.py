"""`tw.jit`: traces a function for each kind of call, compiles it, and keeps the code."""

import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Final, Generic, ParamSpec, TypeVar, overload

import numpy as np

from tensorweld import api
from tensorweld.driver.compile import Specialisation, check_option_names, compile_options, compile_source
from tensorweld.driver.dispatch import Facts, SpecialisationCache
from tensorweld.driver.saving import Picklable, reduce_wrapper
from tensorweld.errors import ArgumentError, warn
from tensorweld.formats.source import GraphSource, TracedOrigins
from tensorweld.ir import ops
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import Aliases, Graph
from tensorweld.ir.types import Array
from tensorweld.numpy.arguments import Role, role
from tensorweld.numpy.caller import MISS, Run, make_attempt, with_fallback
from tensorweld.numpy.outer import History
from tensorweld.numpy.rebinding import Compiled
from tensorweld.numpy.recording import Output, Recording, parameter_names, record
from tensorweld.numpy.trace import running
from tensorweld.numpy.trees import is_record
from tensorweld.passes.lifting import lift_constants, liftable_constants
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.forks import ProcessLock

if TYPE_CHECKING:
    from tensorweld.explain.report import Report


P = ParamSpec("P")
R = TypeVar("R")

_TRIED_FIRST: Final = 4
_RETRIES: Final = 8  # Another thread may change what a function reads while it is being traced.
_ADVICE: Final = (
    "pad arrays to a few fixed sizes, and give a number that changes "
    "as a float or a NumPy scalar that no shape, range or `if` depends on"
)


@overload
def jit(function: Callable[P, R], /, **options: Any) -> "Jitted[P, R]": ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], "Jitted[P, R]"]: ...
def jit(function: Any = None, /, **options: Any) -> Any:
    """Compiles a function of NumPy arrays, at its first call with each set of shapes. See docs/numpy.md.

    It takes the options of `compile`. `f.lower(*args)` gives the Program, and `f.explain(*args)` a report.
    """
    check_option_names(options)
    if function is None:
        return functools.partial(jit, **options)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(jit(function.__func__, **options))
    if not callable(function):
        raise ArgumentError(f"jit takes a function, but got {function!r}", fix="give options by name")
    if inspect.ismethod(function):  # Its object is an argument, so the function may assign to it.
        return _bound(jit(function.__func__, **options), function.__self__)
    if is_record(type(function)):
        call = functools.update_wrapper(functools.partial(operator.call), type(function).__call__)
        return _bound(jit(call, **options), function)
    return Jitted(function, options)


def _bound(jitted: Any, instance: Any) -> Any:
    bound = functools.partial(jitted, instance)
    vars(bound).update(
        {name: functools.partial(getattr(jitted, name), instance) for name in ("lower", "explain")}
    )
    return bound


class Jitted(Compiled, Picklable, Generic[P, R]):
    """A function under `tw.jit`."""

    # With `__call__` in a slot, a call goes straight to the code that was written for the latest trace.
    __slots__ = ("__call__", "__dict__", "__weakref__", "_traces")
    __call__: Callable[P, R]

    def __init__(self, function: Callable[P, R], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._traces = traces = _Traces(function, options, self)
        self.__call__ = lambda *args, **kwargs: traces.call(args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return reduce_wrapper(self, Jitted, self._traces.options)

    def __repr__(self) -> str:
        return f"<tensorweld.jit of {self.__wrapped__!r}>"

    @property
    def compilations(self) -> int:
        """How many programs it has compiled, or loaded from the disk cache."""
        return self._traces.programs.compilations

    def lower(self, /, *args: P.args, **kwargs: P.kwargs) -> api.Program:
        """The Program for these arguments. Its last results are the new contents of those that it writes."""
        with ieee_mode():
            recording = record(self.__wrapped__, args, kwargs, None)
        recording.outer.release()
        return api.Program(GraphSource(recording.graph, recording.names))

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> "Report":
        """Runs the program several times, and reports on each of its kernels. No argument is written."""
        from tensorweld.explain.report import Report

        with ieee_mode():
            recording = record(self.__wrapped__, args, kwargs, History(ProcessLock().own))
        arrays = [np.asarray(recording.outer.leaves[leaf]) for leaf in recording.inputs]
        return Report(
            self._traces.compile(recording, recording.graph), TracedOrigins(recording.graph), arrays
        )


class _Traces:
    """A trace has guards in place of a key, so a call tries each in turn, from the most recently used."""

    def __init__(self, function: Any, options: dict[str, Any], owner: Any) -> None:
        self.options, self.programs = options, Programs()
        self._function, self._owner = function, weakref.ref(owner)
        self._name = getattr(function, "__qualname__", "this function")
        self._cache = SpecialisationCache[types.FunctionType](f"traced {self._name}", _ADVICE)
        self._attempts: Sequence[types.FunctionType] = ()  # What the cache holds, ready to be tried.
        self._history = History(ProcessLock().own)
        self._effects = 0  # The latest traces in a row that were good for one call only.
        self._has_warned = False
        names = parameter_names(function, _positional_count(function))
        self._donated = {names[at] for at in compile_options(names, **options).donate}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if running():
            return self._function(*args, **kwargs)
        for at, attempt in enumerate(attempts := self._attempts):
            if (result := attempt(*args, **kwargs)) is not MISS:
                if at >= _TRIED_FIRST:
                    self._cache.find(attempt)  # That counts as a use.
                    self._try_in_order([attempt, *attempts[:at], *attempts[at + 1 :]])
                return result
        for _ in range(_RETRIES):
            with ieee_mode():
                recording = record(self._function, args, kwargs, self._history)
            attempt = make_attempt(recording, self._run(recording))
            self._count_effects(recording)
            if not recording.effect:
                self._cache.add(attempt, attempt, _facts(recording))
                self._try_in_order(self._cache.values())
            recording.outer.release()
            if (result := attempt(*args, **kwargs)) is not MISS:
                return result
            if recording.effect:
                break
        raise ArgumentError(
            "an argument, or something else that the function reads, changed while it was traced"
        )

    def _try_in_order(self, attempts: Sequence[types.FunctionType]) -> None:
        """It takes no lock. If threads race here, the worst is that a trace is lost and made again."""
        self._attempts = attempts
        if owner := self._owner():
            owner.__call__ = with_fallback(attempts[0], self.call)

    def _run(self, recording: Recording) -> Run:
        def compile(graph: Graph, added: list[Array]) -> Run:
            return self.compile(recording, graph, added).call

        may_vary = bool(recording.effect or self._history.changing)
        return self.programs.find(recording.graph, self._aliases(recording), may_vary, compile)

    def compile(self, recording: Recording, graph: Graph, added: Sequence[Array] = ()) -> Specialisation:
        options = replace(compile_options(**{**self.options, "donate": ()}), aliases=self._aliases(recording))
        if options.dump and self.programs.compilations:
            options = replace(options, dump=options.dump / str(self.programs.compilations + 1))
        source = GraphSource(graph, [*recording.names, *(f"constant{at}" for at in range(len(added)))])
        inputs = [*(recording.outer.leaves[leaf] for leaf in recording.inputs), *added]
        return compile_source(source, options, [np.array(x) for x in inputs] if options.autotune else None)

    def _aliases(self, recording: Recording) -> Aliases:
        """Those of written inputs. A donated array that is no longer needed goes to a result of its type."""
        graph, pairs = recording.graph, dict(recording.written)
        kept = {each.position for each in recording.outputs if isinstance(each, Output) and each.is_argument}
        for at, leaf in enumerate(recording.inputs):
            is_free = leaf not in kept and at not in pairs.values() and recording.outer.is_only_passed(leaf)
            if is_free and recording.paths[leaf].partition(".")[0] in self._donated:
                fitting = (
                    k for k, type in enumerate(graph.result_types) if type == graph.parameters[at].type
                )
                if (result := next((k for k in fitting if k not in pairs), None)) is not None:
                    pairs[result] = at
        return tuple(pairs.items())

    def _count_effects(self, recording: Recording) -> None:
        self._effects = self._effects + 1 if recording.effect else 0
        # The first may only have filled a cache.
        if recording.effect and self._effects >= 2 and not self._has_warned:
            self._has_warned = True
            what, where = recording.effect
            warn(
                f"tensorweld runs the Python of {self._name} at every call, which is slow, because of {what} "
                f"at {where}; move that out of the function, and pass what it gives as an argument"
            )


def _positional_count(function: Any) -> int:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_argcount if code else 0


def _facts(recording: Recording) -> Facts:
    found = dict(recording.shown)
    for leaf, path in zip(recording.inputs, recording.names, strict=True):
        x = recording.outer.leaves[leaf]
        if role(x) is Role.ARRAY:
            found.setdefault(path, f"{x.dtype}{list(x.shape)}")
        else:
            found[path] = repr(x) if recording.guards.was_asked else type(x).__name__
    return {f"`{path}`": value for path, value in found.items()}


@dataclass(slots=True)
class _Family:
    """Graphs that differ only in the elements of their constants."""

    first: list[bytes]  # The digests of the first one's.
    varying: frozenset[int] = frozenset()


class Programs:
    """The compiled programs of one function. Tracing it again need not mean compiling it again.

    A function with effects is traced at every call, and its graphs may differ in a random number or a count.
    A constant that is seen to differ between graphs that are otherwise alike becomes an input.
    """

    def __init__(self) -> None:
        self._families = SpecialisationCache[_Family]()
        self._runs = SpecialisationCache[Run]()

    @property
    def compilations(self) -> int:
        return self._runs.made

    def find(
        self, graph: Graph, key: Hashable, may_vary: bool, compile: Callable[[Graph, list[Array]], Run]
    ) -> Run:
        """`key` has what else decides the code. `compile` also gets the arrays for the added inputs."""
        checks = [node.op for node in graph.nodes[-1:] if isinstance(node.op, ops.Check)]
        key = graph_digest(graph, with_elements=False), key, *checks
        constants = {node: node.op for node in graph.all_nodes() if isinstance(node.op, ops.Constant)}
        digests = [op.digest for op in constants.values()]
        family = self._families.find(key) or self._families.make(key, lambda: _Family(digests))
        if may_vary:
            liftable = liftable_constants(graph)
            places = (at for at, node in enumerate(constants) if node in liftable)
            family.varying |= {at for at in places if digests[at] != family.first[at]}
        varying = family.varying  # Another thread may replace it.
        lifted = {node: op.array for at, (node, op) in enumerate(constants.items()) if at in varying}
        key = key, *[None if at in varying else digest for at, digest in enumerate(digests)]
        arrays = list(lifted.values())
        run = self._runs.find(key) or self._runs.make(
            key, lambda: compile(lift_constants(graph, {x: x for x in lifted}) if lifted else graph, arrays)
        )
        return (lambda *inputs: run(*inputs, *arrays)) if lifted else run
