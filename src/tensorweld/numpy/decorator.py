"""`tw.jit`: traces a function for each kind of call, compiles it, and keeps the code."""

import functools
import inspect
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Final, Generic, ParamSpec, TypeVar, overload

import numpy as np

from tensorweld import api
from tensorweld.driver.compile import Specialisation, check_option_names, compile_options
from tensorweld.driver.dispatch import Facts, SpecialisationCache
from tensorweld.driver.history import Ranges
from tensorweld.driver.saving import Picklable, reduce_wrapper
from tensorweld.driver.variants import Variants, why_fixed
from tensorweld.errors import ArgumentError, warn
from tensorweld.formats.source import GraphSource, TracedOrigins
from tensorweld.ir import ops
from tensorweld.ir.digest import graph_digest, plain
from tensorweld.ir.graph import Aliases, Graph
from tensorweld.ir.sizes import same
from tensorweld.ir.types import Array
from tensorweld.numpy.arguments import Role, as_input, role
from tensorweld.numpy.caller import MISS, make_attempt, with_fallback
from tensorweld.numpy.outer import History
from tensorweld.numpy.performing import Surprise
from tensorweld.numpy.rebinding import Compiled
from tensorweld.numpy.recording import Recording, parameter_names, record
from tensorweld.numpy.results import Output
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
_PATIENCE: Final = 8  # Calls that none of those serves, for each change of their order.
_RETRIES: Final = 8  # Another thread may change what a function reads while it is being traced.
_ADVICE: Final = (
    "use a number or a size that changes only to compute, count or index, "
    "and pass an int of more than 30 bits as a NumPy integer"
)


@overload
def jit(function: Callable[P, R], /, **options: Any) -> "Jitted[P, R]": ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], "Jitted[P, R]"]: ...
def jit(function: Any = None, /, **options: Any) -> Any:
    """Compiles a function of NumPy arrays, at its first call. See docs/numpy.md.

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
        self.__call__ = traces.call

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return reduce_wrapper(self, Jitted, self._traces.options)

    def __repr__(self) -> str:
        return f"<tensorweld.jit of {self.__wrapped__!r}>"

    @property
    def compilations(self) -> int:
        """How many programs it has compiled, or loaded from the disk cache."""
        return self._traces.variants.compilations

    def lower(self, /, *args: P.args, **kwargs: P.kwargs) -> api.Program:
        """The Program for these arguments. Its last results are the new contents of those that it writes."""
        with ieee_mode():
            recording = record(self.__wrapped__, args, kwargs, None)
        recording.outer.release()
        return api.Program(GraphSource(recording.graph, recording.names))

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> "Report":
        """Runs the program several times, and reports on each of its kernels. No argument is written."""
        history = self._traces.new_history()
        for _ in range(_RETRIES):
            with suppress(Surprise):
                return self._report(history, args, kwargs)
        return self._report(history, args, kwargs)

    def _report(self, history: History, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Report":
        from tensorweld.explain.report import Report

        traces, own = self._traces, Variants[None](self._traces.parsed)
        with ieee_mode():  # It has the symbols that a call would have, but is not the first call.
            variants = traces.variants if self.compilations else own
            recording = record(self.__wrapped__, args, kwargs, history, variants)
        if recording.error:
            raise recording.error
        arrays = [as_input(recording.outer.leaves[leaf]) for leaf in recording.inputs]
        code = traces.compile(own, recording, recording.graph)
        with recording.rehearsal.current():
            return Report(code, TracedOrigins(recording.graph), arrays, recording.called_back)


class _Traces:
    """A trace has guards in place of a key, so a call tries each in turn, from the most recently used.

    Exact code is tried before code for symbolic sizes, which would serve the same call more slowly.
    """

    def __init__(self, function: Any, options: dict[str, Any], owner: Any) -> None:
        self.options, self.programs = options, Programs()
        self._function, self._owner = function, weakref.ref(owner)
        self._name = getattr(function, "__qualname__", "this function")
        self._cache = SpecialisationCache[types.FunctionType](f"traced {self._name}", _ADVICE)
        self._attempts: Sequence[types.FunctionType] = ()  # What the cache holds, ready to be tried.
        self._sized = weakref.WeakSet[types.FunctionType]()  # Those that are for more than one shape.
        self._late_hits = itertools.count()
        self._effects = 0  # The latest traces in a row that were good for one call only.
        self._has_warned = self._has_called_back = False
        names = parameter_names(function, _positional_count(function))
        self.parsed = compile_options(names, **options)
        self._donated = {names[at] for at in self.parsed.donate}
        self.variants = Variants[None](self.parsed)
        self._history = self.new_history()

    def new_history(self) -> History:
        options = self.parsed
        return History(ProcessLock().own, options.backend in ("cpu", "reference") and not options.autotune)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call_after((), *args, **kwargs)

    def _call_after(self, tried: Sequence[types.FunctionType], /, *args: Any, **kwargs: Any) -> Any:
        if running():
            return self._function(*args, **kwargs)
        for attempt in (attempts := self._attempts):
            if attempt not in tried and (result := attempt(*args, **kwargs)) is not MISS:
                self._cache.find(attempt)  # That counts as a use.
                if next(self._late_hits) % _PATIENCE == 0:
                    self._try_in_order([attempt, *(other for other in attempts if other is not attempt)])
                return result
        for misses in range(_RETRIES):
            # Symbols would only cost a function with effects a second trace.
            ranges: Ranges | None = {} if self._effects or misses > 1 else None
            with ieee_mode():
                recording = record(self._function, args, kwargs, self._history, self.variants, ranges)
            self._count_effects(recording)
            self._warn_of_calls(recording)
            try:
                if (result := self._first_call(recording, args, kwargs)) is not MISS:
                    if recording.error:
                        raise recording.error
                    return result
            finally:
                recording.outer.release()
            if recording.effect:
                break
        raise ArgumentError(
            "an argument, or something else that the function reads, changed while it was traced"
        )

    def _first_call(self, recording: Recording, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Code from an earlier trace may have had a symbol fixed by the back end, and so may not serve."""
        compile = functools.partial(self.compile, self.variants, recording)
        may_vary, made = bool(recording.effect or self._history.changing), self.variants.compilations
        for may_reuse in True, False:
            code = self.programs.find(recording, self._aliases(recording), may_vary, may_reuse, compile)
            attempt = make_attempt(recording, code.call, code.accepts)
            if not recording.effect and not recording.error:
                self._keep(attempt, recording, code)
            result = attempt(*args, **kwargs)
            if result is not MISS or code.is_static or self.variants.compilations > made:
                break
        return result

    def _keep(self, attempt: types.FunctionType, recording: Recording, code: Specialisation) -> None:
        self._cache.add(attempt, attempt)
        if not code.is_static:
            self._sized.add(attempt)
        self._try_in_order(self._cache.values())
        self._cache.count(_facts(recording), "; ".join(filter(None, (why_fixed(code), _ADVICE))))

    def _try_in_order(self, attempts: Sequence[types.FunctionType]) -> None:
        """It takes no lock. If threads race here, the worst is that a trace is lost and made again."""
        self._attempts, first = attempts, attempts[:_TRIED_FIRST]
        call: Callable[..., Any] = functools.partial(self._call_after, first)
        for attempt in sorted(first, key=self._sized.__contains__)[::-1]:
            call = with_fallback(attempt, call)
        if owner := self._owner():
            owner.__call__ = call

    def compile(
        self, variants: Variants[None], recording: Recording, graph: Graph, added: Sequence[Array] = ()
    ) -> Specialisation:
        assert recording.opening is not None
        options = replace(compile_options(**{**self.options, "donate": ()}), aliases=self._aliases(recording))
        if options.dump and self.variants.compilations:
            options = replace(options, dump=options.dump / str(self.variants.compilations + 1))
        source = GraphSource(graph, [*recording.names, *(f"constant{at}" for at in range(len(added)))])
        inputs = [*(recording.outer.leaves[leaf] for leaf in recording.inputs), *added]
        examples = [np.array(x) for x in inputs] if options.autotune else None
        return variants.compile(recording.opening, source, options, examples)

    def _aliases(self, recording: Recording) -> Aliases:
        """Those of written inputs. A donated array that is no longer needed goes to a result of its type."""
        if recording.called_back:  # The call may have to start again.
            return ()
        graph, pairs = recording.graph, dict(recording.written)
        kept = {each.position for each in recording.outputs if isinstance(each, Output) and each.is_argument}
        choices = (x.choice for x in recording.outputs if isinstance(x, Output) and x.choice)
        kept.update(option.position for choice in choices for _, option in choice.options)
        for at, leaf in enumerate(recording.inputs):
            is_free = leaf not in kept and at not in pairs.values() and recording.outer.is_only_passed(leaf)
            if is_free and recording.paths[leaf].partition(".")[0] in self._donated:
                own = graph.parameters[at]
                fitting = (
                    k
                    for k, x in enumerate(graph.results)
                    if x.dtype is own.dtype and same(x.shape, own.shape)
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

    def _warn_of_calls(self, recording: Recording) -> None:
        if recording.called_back and not self._has_called_back:
            self._has_called_back = True
            warn(
                f"tensorweld cannot compile all of {self._name}, so each call runs "
                f"{', '.join(recording.called_back)} between the compiled parts"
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
        self._runs = SpecialisationCache[Specialisation]()

    def find(
        self,
        recording: Recording,
        key: Hashable,
        may_vary: bool,
        may_reuse: bool,
        compile: Callable[[Graph, list[Array]], Specialisation],
    ) -> Specialisation:
        """`key` has what else decides the code. `compile` also gets the arrays for the added inputs."""
        graph = recording.graph
        checks = [node.op for node in graph.nodes[-1:] if isinstance(node.op, ops.Check)]
        key = _outline(recording), key, *checks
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
        arrays, shapes = list(lifted.values()), [x.shape for x in lifted.values()]

        def make() -> Specialisation:
            return compile(lift_constants(graph, {x: x for x in lifted}) if lifted else graph, arrays)

        code = self._runs.find(key) or self._runs.make(key, make)
        if not may_reuse or (code.is_static and not _has_shapes(code.graph, graph)):
            self._runs.add(key, code := make())
        if not lifted:
            return code
        call, accepts = code.call, code.accepts
        return replace(
            code,
            call=lambda *xs: call(*xs, *arrays),
            accepts=accepts and (lambda xs: accepts([*xs, *shapes])),
        )


def _has_shapes(exact: Graph, traced: Graph) -> bool:
    pairs = zip(exact.parameter_types, traced.parameter_types, strict=False)
    return all(x == y.typical for x, y in pairs)


def _outline(recording: Recording) -> Hashable:
    """The graph and its guards, but for the elements of constants and the sizes of the call at hand."""
    graph, guards = recording.graph, recording.opening and recording.opening.guards
    if not guards or not guards.symbols:
        return graph_digest(graph, with_elements=False)
    from tensorweld.passes.sizes import close

    closed = close(graph, guards, planned=dict.fromkeys(range(len(guards.symbols)), 0))
    return graph_digest(closed.graph, with_elements=False), ascii(
        plain([(x.size, x.relation) for x in closed.guards])
    )
