"""Traces one call of a function: its graph, and how to get from a call to the graph and back."""

import inspect
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, MappingView, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tensorweld.errors import LimitError, Location, TensorweldError
from tensorweld.frontends.numpy import trees
from tensorweld.frontends.numpy.arguments import Role, Unusable, parameter, role
from tensorweld.frontends.numpy.array import Traced
from tensorweld.frontends.numpy.context import tracing
from tensorweld.frontends.numpy.conversion import as_array, is_symbolic
from tensorweld.frontends.numpy.errors import BadTypeError, raised_at, raising_caught_refusals, refuse
from tensorweld.frontends.numpy.layout import Layout
from tensorweld.frontends.numpy.operators import Operators
from tensorweld.frontends.numpy.rebinding import Rebinder
from tensorweld.frontends.numpy.selection import Selection
from tensorweld.frontends.numpy.tape import Tape
from tensorweld.frontends.numpy.trace import Trace, active
from tensorweld.ir.graph import Aliases, Graph, Value


class Output(NamedTuple):
    """Where a returned array or number comes from: a leaf of the arguments, or a result of the graph."""

    is_argument: bool
    position: int
    role: Role = Role.ARRAY
    view: Layout | None = None


@dataclass(frozen=True, slots=True)
class Recording:
    graph: Graph
    positional: tuple[trees.Tree, ...]
    named: dict[str, trees.Tree]
    paths: tuple[str, ...]  # Of the leaves of the arguments.
    inputs: tuple[int, ...]  # The leaf that each of the graph's parameters is.
    statics: dict[str, Any]
    tape: Tape
    written: Aliases  # The last results are the new contents of arguments.
    result: trees.Tree  # Its leaves are in `outputs`. It may hold branches of the arguments.
    outputs: tuple[Output, ...]
    changes: dict[trees.Branch, trees.Branch]  # New parts for lists, dicts and objects in the arguments.
    restore: Callable[[Any], Any]  # For the classes and static values of results.

    @property
    def names(self) -> list[str]:
        return [self.paths[leaf] for leaf in self.inputs]


def parameter_names(function: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"arg{at}" for at in range(len(names), count))][:count]


def record(function: Any, arguments: Sequence[Any], named: dict[str, Any]) -> tuple[Recording, list[Any]]:
    """Also gives the leaves of the arguments."""
    try:
        with tracing(Trace()):
            return _record(function, arguments, named)
    except TensorweldError as error:
        error.where = error.where or _definition(function)
        raise
    except RecursionError:
        raise LimitError(
            "the function, or one of its arguments, is nested too deeply", where=_definition(function)
        ) from None
    except (ValueError, TypeError) as error:
        if isinstance(error.__cause__, TensorweldError):  # NumPy wraps what `float(x)` raises.
            raise error.__cause__ from None
        if re.search(r"\bTraced\b", str(error)):
            problem = f"code that is not traced was given a traced value: {error}"
            fix = "use a NumPy function, or move this out of the compiled function"
            raise BadTypeError(problem, where=raised_at(error), fix=fix) from None
        raise


def _definition(function: Any) -> Location | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code else None


def _record(function: Any, arguments: Sequence[Any], named: dict[str, Any]) -> tuple[Recording, list[Any]]:
    trace = active()
    inputs = trees.Flattener(lambda x: role(x) is not None)
    positional = tuple(map(inputs.flatten, arguments, parameter_names(function, len(arguments))))
    keywords = {name: inputs.flatten(x, name) for name, x in named.items()}
    given = [parameter(x, at, inputs.paths[at]) for at, x in enumerate(inputs.leaves)]
    rebinder = Rebinder({id(branch.marker) for branch in inputs.seen.values() if branch.marker is not None})
    made: dict[trees.Branch, Any] = {}
    own = [trees.build(tree, given, rebinder.adapt, made) for tree in positional]
    own_named = {name: trees.build(tree, given, rebinder.adapt, made) for name, tree in keywords.items()}
    before = {
        branch: trees.parts(x) or ((), ()) for branch, x in made.items() if trees.is_mutable(branch.kind)
    }

    trace.numpy = rebinder.adapt(np)
    with raising_caught_refusals():
        returned = rebinder.adapt(function)(*own, **own_named)

    trace.builder.where = _definition(function)
    try:
        rebinder.close()
        outputs = trees.Flattener(_is_output)
        outputs.seen = {id(x): branch for branch, x in made.items()}
        result = outputs.flatten(returned)
        changes = {
            branch: _refilled(outputs, made[branch])
            for branch, parts in before.items()
            if trees.has_changed(made[branch], *parts)
        }
        results = _Results(given, outputs.leaves)
        written = results.add_written()
    except TensorweldError as error:
        error.where = trace.builder.where  # The user's innermost line is now the caller's.
        raise
    graph = trace.checks.finish(trace.builder, trace.scope.status, results.values)
    used = tuple(at for at, x in enumerate(given) if isinstance(x, Traced))
    recording = Recording(
        graph, positional, keywords, tuple(inputs.paths), used, inputs.statics, trace.tape,
        written, result, results.outputs, changes, rebinder.restore,
    )  # fmt: skip
    return recording, inputs.leaves


def _is_output(x: Any) -> bool:
    if isinstance(x, str) and re.search(r"traced \w+\[[0-9,]*\]", x):
        raise refuse(
            "the function returns text made from an array", "return the array, and format it outside"
        )
    is_opaque = isinstance(x, list | dict) or (isinstance(x, slice | tuple) and is_symbolic(x))
    if isinstance(x, Iterator | MappingView | deque) or (is_opaque and trees.parts(x) is None):
        raise refuse(
            f"the function returns an object of type {type(x).__name__}", "return a tuple, list or dict"
        )
    return isinstance(x, Operators | Unusable) or (type(x) is np.ndarray and role(x) is Role.ARRAY)


def _refilled(outputs: trees.Flattener, x: Any) -> trees.Branch:
    keys, values = trees.parts(x) or ((), ())
    return trees.Branch(type(x), keys, tuple(map(outputs.flatten, values)))


class _Results:
    """Arrays that share memory when the function returns them do so after a compiled call too."""

    def __init__(self, given: Sequence[Traced | Unusable], leaves: Sequence[Any]) -> None:
        self.values: list[Value] = []
        self._given = given
        self._found = {id(x): Output(True, at) for at, x in enumerate(given)}
        self._bases = {
            x.buffer: Output(True, at) for at, x in enumerate(given) if _is_array(x) and x.buffer.is_ordered
        }
        leaves = [x.compacted("returning it") if isinstance(x, Selection) else x for x in leaves]
        leaves = [as_array(x) if isinstance(x, np.ndarray) else x for x in leaves]
        self._sharers = Counter(x.buffer for x in {id(x): x for x in leaves}.values() if _is_array(x))
        self.outputs = tuple(map(self._output, leaves))

    def _add(self, value: Value, kind: Role = Role.ARRAY) -> Output:
        self.values.append(value)
        return Output(False, len(self.values) - 1, kind)

    def _output(self, x: Traced) -> Output:
        if id(x) not in self._found:
            self._found[id(x)] = self._new(x)
        return self._found[id(x)]

    def _new(self, x: Traced) -> Output:
        if x.is_scalar:
            return self._add(x.read().value, Role.PYTHON if x.is_weak else Role.SCALAR)
        if x.layout.moves or x.lens or (x.buffer not in self._bases and self._sharers[x.buffer] < 2):
            return self._add(x.read().value)
        if x.buffer not in self._bases:
            self._bases[x.buffer] = self._add(active().load(x.buffer).value)
        return self._bases[x.buffer]._replace(view=x.layout)

    def add_written(self) -> Aliases:
        trace, aliases = active(), []
        traced = [x for x in self._given if isinstance(x, Traced)]
        for at, (x, first) in enumerate(zip(traced, trace.builder.parameters, strict=True)):
            if x.shape != first.shape:
                raise refuse("the function sets the shape of an argument", "use `x = x.reshape(...)`")
            if (last := trace.load(x.buffer).value) is not first:
                aliases.append((self._add(last).position, at))
        return tuple(aliases)


def _is_array(x: Any) -> TypeGuard[Traced]:
    return isinstance(x, Traced) and not x.is_scalar
