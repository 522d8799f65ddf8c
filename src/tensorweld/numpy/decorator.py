"""`tw.jit`: traces a function for each kind of call, compiles it, and keeps the code."""

import functools
import inspect
import operator
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Final, Generic, ParamSpec, TypeVar, overload

import numpy as np

from tensorweld import api
from tensorweld.driver.compile import Variant, make_variant
from tensorweld.driver.dispatch import MAX_SPECIALISATIONS, WARN_AT_COMPILATION
from tensorweld.driver.options import check_settings
from tensorweld.driver.saving import Picklable, reduce_wrapper
from tensorweld.errors import ArgumentError, warn
from tensorweld.formats.source import GraphSource, TracedOrigins
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import Aliases, Graph, Node, Value
from tensorweld.ir.types import Array
from tensorweld.numpy.arguments import Role, role
from tensorweld.numpy.caller import MISS, Run, make_attempt, with_fallback
from tensorweld.numpy.outer import History
from tensorweld.numpy.rebinding import Compiled
from tensorweld.numpy.recording import Output, Recording, parameter_names, record
from tensorweld.numpy.trace import running
from tensorweld.numpy.trees import is_record
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.forks import ProcessLock

if TYPE_CHECKING:
    from tensorweld.explain.report import Report


# The compiled programs of one function. Tracing it again need not mean compiling it again.
#
# A function with effects is traced at every call, and its graphs may differ in a random number or a count. A
# constant that is seen to differ between graphs that are otherwise alike becomes an input.

T = TypeVar("T")


@dataclass(slots=True)
class _Family:
    """Graphs that differ only in the elements of their constants."""

    first: list[bytes]  # The digests of the first one's.
    varying: set[int] = field(default_factory=set)


class Programs:
    def __init__(self) -> None:
        self.compilations = 0
        self._families: OrderedDict[Hashable, _Family] = OrderedDict()
        self._runs: OrderedDict[Hashable, Run] = OrderedDict()

    def find(
        self, graph: Graph, key: Hashable, may_vary: bool, compile: Callable[[Graph, list[Array]], Run]
    ) -> Run:
        """`key` has what else decides the code. `compile` also gets the arrays for the added inputs."""
        checks = [node.op for node in graph.nodes[-1:] if isinstance(node.op, ops.Check)]
        key = graph_digest(graph, with_elements=False), key, *checks
        constants = _constants(graph)
        digests = [op.digest for op in constants.values()]
        family = _recent(self._families, key, lambda: _Family(digests))
        if may_vary:
            family.varying.update(at for at, first in enumerate(family.first) if digests[at] != first)
        lifted = {node: op.array for at, (node, op) in enumerate(constants.items()) if at in family.varying}
        fixed = tuple(None if at in family.varying else digest for at, digest in enumerate(digests))
        arrays = list(lifted.values())

        def compiled() -> Run:
            run = compile(_with_inputs(graph, list(lifted)) if lifted else graph, arrays)
            self.compilations += 1
            return run

        run = _recent(self._runs, (key, fixed), compiled)
        return (lambda *inputs: run(*inputs, *arrays)) if lifted else run


def _recent(table: OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    if key not in table:
        table[key] = make()
    table.move_to_end(key)
    if len(table) > MAX_SPECIALISATIONS:
        table.popitem(last=False)
    return table[key]


def _is_control(node: Node) -> bool:
    """Whether its regions take its operands, and so can be given more."""
    return isinstance(node.op, ops.While | ops.Case)


def _constants(graph: Graph) -> dict[Node, ops.Constant]:
    found: dict[Node, Any] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Constant):
            found[node] = node.op
        for region in node.regions:
            found |= _constants(region)
    return found


def _with_inputs(graph: Graph, lifted: Sequence[Node]) -> Graph:
    """The same graph, with one more parameter in place of each of these constants."""
    b = Builder()
    copies: dict[Value, Value] = {x: b.parameter(x.type) for x in graph.parameters}
    added = [b.parameter(node.results[0].type) for node in lifted]
    copies.update((node.results[0], x) for node, x in zip(lifted, added, strict=True))
    for node in graph.nodes:
        if not node.results or node.results[0] not in copies:
            b.where, operands, regions = node.where, [copies[x] for x in node.operands], node.regions
            if _is_control(node):
                operands, regions = operands + added, tuple(_with_inputs(each, lifted) for each in regions)
            copies.update(zip(node.results, b.node(node.op, operands, regions), strict=True))
    return b.finish([copies[x] for x in graph.results])


P = ParamSpec("P")
R = TypeVar("R")

_TRIED_FIRST: Final = 4
_RETRIES: Final = 8  # Another thread may change what a function reads while it is being traced.


@overload
def jit(function: Callable[P, R], /, **options: Any) -> "Jitted[P, R]": ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], "Jitted[P, R]"]: ...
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
    """Keeps the most recently used traces. A call that finds its own among the first few takes no lock."""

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
            self._traces.variant(recording, recording.graph), TracedOrigins(recording.graph), arrays
        )


class _Traces:
    def __init__(self, function: Any, options: dict[str, Any], owner: Any) -> None:
        self.options, self.programs = options, Programs()
        self._function, self._owner = function, weakref.ref(owner)
        self._attempts: tuple[types.FunctionType, ...] = ()
        self._history = History(ProcessLock().own)
        self._lock = ProcessLock()
        self._seen: list[dict[str, str]] = []  # What the first few traces held for.
        self._effects = 0  # The latest traces in a row that were good for one call only.
        self._has_warned = False
        names = parameter_names(function, _positional_count(function))
        self._donated = {names[at] for at in check_settings(names, **options).donated}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if running():
            return self._function(*args, **kwargs)
        for at, attempt in enumerate(self._attempts):
            if (result := attempt(*args, **kwargs)) is not MISS:
                if at >= _TRIED_FIRST:
                    self._put_first(attempt)
                return result
        for _ in range(_RETRIES):
            with ieee_mode():
                recording = record(self._function, args, kwargs, self._history)
            attempt = make_attempt(recording, self._run(recording))
            self._report(recording)
            recording.outer.release()
            if not recording.effect:
                self._put_first(attempt)
            if (result := attempt(*args, **kwargs)) is not MISS:
                return result
            if recording.effect:
                break
        raise ArgumentError(
            "an argument, or something else that the function reads, changed while it was traced"
        )

    def _put_first(self, attempt: types.FunctionType) -> None:
        with self._lock.own():
            others = (each for each in self._attempts if each is not attempt)
            self._attempts = (attempt, *others)[:MAX_SPECIALISATIONS]
            if owner := self._owner():
                owner.__call__ = with_fallback(attempt, self.call)

    def _run(self, recording: Recording) -> Run:
        def compile(graph: Graph, added: list[Array]) -> Run:
            return self.variant(recording, graph, added).compiled.call

        may_vary = bool(recording.effect or self._history.changing)
        with self._lock.own():
            return self.programs.find(recording.graph, self._aliases(recording), may_vary, compile)

    def variant(self, recording: Recording, graph: Graph, added: Sequence[Array] = ()) -> Variant:
        options = {**self.options, "donate": ()}
        settings = check_settings(recording.names, origins=TracedOrigins(graph), **options)
        if settings.dump and self.programs.compilations:
            settings = replace(settings, dump=settings.dump / str(self.programs.compilations + 1))
        settings = settings.with_options(aliases=self._aliases(recording))
        inputs = [*(recording.outer.leaves[leaf] for leaf in recording.inputs), *added]
        return make_variant(graph, settings, [np.array(x) for x in inputs] if settings.autotune else None)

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

    def _report(self, recording: Recording) -> None:
        name = getattr(self._function, "__qualname__", "this function")
        self._effects = self._effects + 1 if recording.effect else 0
        if recording.effect:
            if self._effects >= 2 and not self._has_warned:  # The first may only have filled a cache.
                self._has_warned = True
                what, where = recording.effect
                warn(
                    f"tensorweld runs the Python of {name} at every call, which is slow, because of {what} "
                    f"at {where}; move that out of the function, and pass what it gives as an argument"
                )
        elif (
            len(self._seen) < WARN_AT_COMPILATION and (shown := _described(recording)) not in self._seen[-1:]
        ):
            self._seen.append(shown)
            if len(self._seen) == WARN_AT_COMPILATION:
                warn(self._retracing(name))

    def _retracing(self, name: str) -> str:
        """Names what has changed most."""
        values: dict[str, dict[str, None]] = {}
        for path, value in (item for each in self._seen for item in each.items()):
            values.setdefault(path, {})[value] = None
        path, seen = max(values.items(), key=lambda item: len(item[1]), default=("", {}))
        return (
            f"tensorweld has traced {name} {len(self._seen)} times, because `{path}` keeps changing "
            f"({', '.join(seen)}); pad arrays to a few fixed sizes, and give a number that changes "
            "as a float or a NumPy scalar that no shape, range or `if` depends on"
        )


def _positional_count(function: Any) -> int:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_argcount if code else 0


def _described(recording: Recording) -> dict[str, str]:
    found = dict(recording.shown)
    for leaf, path in zip(recording.inputs, recording.names, strict=True):
        x = recording.outer.leaves[leaf]
        if role(x) is Role.ARRAY:
            found.setdefault(path, f"{x.dtype}{list(x.shape)}")
        else:
            found[path] = repr(x) if recording.guards.was_asked else type(x).__name__
    return found
