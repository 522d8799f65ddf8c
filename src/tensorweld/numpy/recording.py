"""Traces one call of a function: its graph, and how to get from a call to the graph and back."""

import contextlib
import inspect
import operator
import re
import reprlib
from collections import deque
from collections.abc import Iterator, Mapping, MappingView, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np

from tensorweld.driver.history import Ranges
from tensorweld.driver.variants import Count, Opening, Variants, observe_with
from tensorweld.errors import LimitError, Location, TensorweldError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.graph import Aliases, Graph, mentioned
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import Relation, UndecidedError, moduli, symbols_in
from tensorweld.ir.sizes import Role as SymbolRole
from tensorweld.ir.types import Shape
from tensorweld.numpy import purity, trees
from tensorweld.numpy.arguments import Role, Unusable, is_leaf, parameter, role, shaped
from tensorweld.numpy.array import Traced
from tensorweld.numpy.context import tracing
from tensorweld.numpy.conversion import is_symbolic
from tensorweld.numpy.dispatch import DispatchingTrace
from tensorweld.numpy.effects import Effects, effects_of
from tensorweld.numpy.errors import BadTypeError, raised_at, raising_caught_refusals, refuse
from tensorweld.numpy.flow.failures import is_programs
from tensorweld.numpy.operators import Operators
from tensorweld.numpy.outer import History, Outer, Source, outer_of
from tensorweld.numpy.performing import Performance, Script
from tensorweld.numpy.proxies import special
from tensorweld.numpy.rebinding import Rebinder
from tensorweld.numpy.results import Output, Results
from tensorweld.numpy.scalar_guards import ScalarGuards
from tensorweld.numpy.texts import Formatter, holds_traced, raise_later
from tensorweld.numpy.trace import TWINS, Trace, active
from tensorweld.numpy.watched import realised, write_back
from tensorweld.runtime.sizing import Dimension

# They never change, but may hold a symbolic size where it cannot be seen.
_HOLDERS: Final = (BaseException, operator.itemgetter, operator.methodcaller)


@dataclass(frozen=True, slots=True)
class Recording:
    graph: Graph
    positional: tuple[trees.Tree, ...]
    named: dict[str, trees.Tree]
    paths: dict[int, str]  # Of the leaves.
    inputs: tuple[int, ...]  # The leaf that each of the graph's parameters is.
    guards: ScalarGuards
    outer: Outer  # It holds the leaves.
    effect: tuple[str, Location | None] | None  # Why it is good for this call only, if it is.
    shown: dict[str, str]  # What it holds for, by path.
    written: Aliases  # The last results are the new contents of inputs.
    result: trees.Tree  # Its leaves are in `outputs`. It may hold branches of the arguments.
    outputs: tuple[Output | Source, ...]
    changes: dict[trees.Branch, trees.Branch]  # New parts for lists, dicts and objects in the arguments.
    script: Script | None  # Set if the program draws or prints.
    rehearsal: Performance
    error: Exception | None  # What the function raises, unless the graph fails first. It is for one call.
    opening: Opening | None = None  # Its symbols. None for a Program.

    @property
    def called_back(self) -> list[str]:
        return list(self.script.called_back) if self.script else []

    @property
    def names(self) -> list[str]:
        return [self.paths.get(leaf, f"drawn{leaf}") for leaf in self.inputs]


def parameter_names(function: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"arg{at}" for at in range(len(names), count))][:count]


def record(
    function: Any,
    arguments: Sequence[Any],
    named: dict[str, Any],
    history: History | None,
    variants: Variants[Any] | None = None,
    ranges: Ranges | None = None,
) -> Recording:
    """With no `history`, what the function reads from outside is constant. `variants` decides the symbols."""
    try:
        if history is None or variants is None:
            return _recorded(function, arguments, named, None, {})
        with history.lock():
            return history.deferral.tracing(
                lambda: _with_symbols(function, arguments, named, history, variants, ranges)
            )
    except TensorweldError as error:
        error.where = error.where or _definition(function)
        raise
    except RecursionError:
        raise LimitError(
            "the function, or one of its arguments, is nested too deeply", where=_definition(function)
        ) from None


class _SizesNeeded(Exception):
    """Python needed the values of some symbols. It holds why, by their numbers."""


def _with_symbols(
    function: Any,
    arguments: Sequence[Any],
    named: dict[str, Any],
    history: History,
    variants: Variants[Any],
    ranges: Ranges | None,
) -> Recording:
    """A symbol that turns out to have one value is traced again as an int, so that constants fold as ever."""
    inputs = _flattened(function, arguments, named)[0]
    leaves = shaped(inputs.leaves, not history.needs_ints)
    arrays, names = list(leaves.values()), [inputs.paths[at] for at in leaves]
    fixed: dict[Dimension, str] = {}

    def importer(shapes: list[Shape]) -> Recording | dict[int, str]:
        try:
            return _recorded(function, arguments, named, history, dict(zip(leaves, shapes, strict=True)))
        except _SizesNeeded as needed:
            return dict(needed.args[0])
        except Exception:  # The arrays may keep their symbols, if it is an int's that does not suit.
            kept = mentioned(
                tuple(x for x, each in zip(shapes, arrays, strict=True) if type(each) is not Count)
            )
            if not kept or not (ints := mentioned(tuple(shapes)) - kept):
                raise
            return {x.number: "the function cannot do without its value" for x in ints}

    while True:
        opening, made = variants.imported(arrays, importer, names, ranges, fixed)
        if isinstance(made, Recording):
            return replace(made, opening=opening)
        fixed |= {opening.places[number][0]: reason for number, reason in made.items()}


def _check_symbols(trace: Trace) -> None:
    reasons = {x: f"Python needs it at {where}" for x, where in trace.guards.fixed.items()}
    for guard in guards.recorded if trace.guards.places and (guards := Guards.current()) else ():
        symbol, *others = symbols_in(guard.size)
        if guard.relation is Relation.ZERO and not others and not moduli(guard.size):
            reasons.setdefault(symbol, f"{guard.asker} must know it")
    if reasons := {x: why for x, why in reasons.items() if x in trace.guards.places}:
        raise _SizesNeeded({x.number: why for x, why in reasons.items()})


def _recorded(
    function: Any,
    arguments: Sequence[Any],
    named: dict[str, Any],
    history: History | None,
    shapes: Mapping[int, Shape],
    splits: bool = False,
    unrolls: bool = False,
) -> Recording:
    with tracing(trace := DispatchingTrace()):
        trace.splits, trace.unrolls = splits, unrolls
        observe_with(trace.examples)
        recorder = _Recorder(function, arguments, named, history, shapes)
        try:
            with _naming_untraced_code(), effects_of(trace).rehearsal.current():
                recording = recorder.record()
        except Exception as error:
            _check_symbols(trace)
            may_help = trace.is_tentative or isinstance(error, TypeError | UnsupportedError)
            may_help &= outer_of(trace).has_number_inputs and not trace.guards.places
            if history is None or trace.effect or not may_help:
                _explain_sizes(error)
                for remedy in _remedies(trace, error):
                    with contextlib.suppress(UnsupportedError, LimitError):
                        return _recorded(function, arguments, named, history, shapes, **remedy)
                raise
        else:
            _check_symbols(trace)
            return recording
    history.is_literal = True  # Some code needs a real number where one that changes had become an input.
    try:
        return _recorded(function, arguments, named, history, shapes)
    except Exception:
        history.is_literal = False
        raise


def _remedies(trace: Trace, error: Exception) -> Iterator[dict[str, bool]]:
    """Other ways to trace Python's own control flow, where what it left was found wanting later on."""
    if isinstance(error, UnsupportedError) and not (trace.effect or trace.splits or trace.unrolls):
        if is_shared := error.problem == TWINS[0]:
            yield {"splits": True}
        if trace.has_loops:
            yield {"splits": is_shared, "unrolls": True}


def _explain_sizes(error: Exception) -> None:
    """The names of symbols mean nothing to the user."""
    if not isinstance(error, TensorweldError) or not (guards := Guards.current()):
        return
    if isinstance(error, UndecidedError) and any(x.role is SymbolRole.LOCAL for x in error.symbols):
        error.problem = "this needs to know more of a size that changes inside a loop or a branch"
        error.fix = (
            "slice all the operands alike, or work on whole arrays and mask them with `np.arange(n) < i`"
        )
    values = {x.name: str(x.typical) for x in guards.symbols if x.role is SymbolRole.DATA}
    error.problem = re.sub(r"\bsize\d+\b", lambda name: values.get(name[0], name[0]), error.problem)


@contextlib.contextmanager
def _naming_untraced_code() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        if isinstance(error, TensorweldError):
            raise
        if isinstance(error.__cause__, TensorweldError):  # NumPy wraps what `float(x)` raises.
            raise error.__cause__ from None
        if re.search(r"\bTraced\b", str(error)):
            problem = f"code that is not traced was given a traced value: {error}"
            fix = "use a NumPy function, or move this out of the compiled function"
            raise BadTypeError(problem, where=raised_at(error), fix=fix) from None
        raise


def _flattened(
    function: Any, arguments: Sequence[Any], named: dict[str, Any]
) -> tuple[trees.Flattener, tuple[trees.Tree, ...], dict[str, trees.Tree]]:
    inputs = trees.Flattener(is_leaf)
    positional = tuple(map(inputs.flatten, arguments, parameter_names(function, len(arguments))))
    return inputs, positional, {name: inputs.flatten(x, name) for name, x in named.items()}


def _definition(function: Any) -> Location | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code else None


class _Recorder:
    def __init__(
        self,
        function: Any,
        arguments: Sequence[Any],
        named: dict[str, Any],
        history: History | None,
        shapes: Mapping[int, Shape],
    ) -> None:
        self._function, self._trace = function, active()
        inputs, self._positional, self._named = _flattened(function, arguments, named)
        self._inputs = inputs
        self._given = [
            special(x) if role(x) is Role.GENERATOR else parameter(x, at, inputs.paths[at], shapes.get(at))
            for at, x in enumerate(inputs.leaves)
        ]
        self._made: dict[trees.Branch, Any] = {}
        self._outer = self._trace.outer = Outer(self._trace, list(inputs.leaves), history)
        self._rebinder = self._outer.adapter = Rebinder(self._outer, self._argument)
        self._effects = self._trace.effects = Effects(self._trace)
        self._trace.formatter = Formatter(self._trace)
        self._passed: dict[int, trees.Tree] = {}
        self._error: Exception | None = None
        if history is not None:  # A Program does not depend on which objects it was lowered with.
            arrays = ((at, x) for at, x in enumerate(inputs.leaves) if type(x) is np.ndarray)
            self._passed.update((id(x), trees.Leaf(at)) for at, x in arrays if role(x) is Role.ARRAY)
            self._passed.update(inputs.seen)

    def _argument(self, x: Any) -> tuple[trees.Tree, Any] | None:
        return (tree, self._built(tree)) if (tree := self._passed.get(id(x))) else None

    def _built(self, tree: trees.Tree) -> Any:
        return trees.build(tree, self._given, self._rebinder.adapt, self._made)

    def record(self) -> Recording:
        trace, outer = self._trace, self._outer
        arguments = [self._built(tree) for tree in self._positional]
        named = {name: self._built(tree) for name, tree in self._named.items()}
        for branch, x in self._made.items():
            outer.stand(branch, self._inputs.objects[branch], x)
        for at, x in enumerate(self._given):
            outer.stand(trees.Leaf(at), outer.leaves[at], x)
        before = {branch: trees.items(x) for branch, x in self._made.items() if trees.is_mutable(branch.kind)}
        trace.numpy = self._rebinder.adapt(np)
        try:
            returned = self._run(arguments, named, before)
            try:
                trace.refuse_texts()
                write_back()
                return self._finish(returned, before)
            except TensorweldError as error:
                error.where = trace.builder.where  # The user's innermost line is now the caller's.
                raise
        finally:
            self._rebinder.close()

    def _run(
        self, arguments: list[Any], named: dict[str, Any], before: dict[trees.Branch, dict[Any, Any]]
    ) -> Any:
        try:
            with raising_caught_refusals():
                return self._rebinder.adapt(self._function)(*arguments, **named)
        except Exception as error:
            if self._may_fail_earlier(error):
                _explain_sizes(error)
                self._error = raise_later(error) if holds_traced(error) else error
                return None
            # Python would have got this far too.
            if not isinstance(error, UnsupportedError) and not self._trace.is_tentative:
                with contextlib.suppress(UnsupportedError):
                    write_back()
                    self._assign_to_arguments(before)
            raise
        finally:
            self._trace.builder.where = _definition(self._function)

    def _may_fail_earlier(self, error: Exception) -> bool:
        """Whether only running the graph so far can tell that Python would get as far as this error."""
        trace, outer = self._trace, self._outer
        is_retried = trace.guards.places or (trace.is_tentative and outer.has_number_inputs)
        is_run = outer.history is not None and trace.builder.token is not None
        return is_run and not is_retried and not isinstance(error, UnsupportedError) and is_programs(error)

    def _assign_to_arguments(self, before: dict[trees.Branch, dict[Any, Any]]) -> None:
        """For a function that raises an error, and so has no program to do that."""
        for branch, parts in before.items():
            if trees.has_changed(made := self._made[branch], parts):
                items = realised(trees.items(made), "an argument")
                trees.refill(self._inputs.objects[branch], tuple(items), list(items.values()))

    def _finish(self, returned: Any, before: dict[trees.Branch, dict[Any, Any]]) -> Recording:
        trace, outer = self._trace, self._outer
        outputs = trees.Flattener(lambda x: self._is_at_hand(x) or _is_output(x))
        outputs.seen = {id(x): branch for branch, x in self._made.items()}
        result = outputs.flatten(returned)
        changes = {
            branch: _refilled(outputs, self._made[branch])
            for branch, parts in before.items()
            if trees.has_changed(self._made[branch], parts)
        }
        trace.formatter.refuse_within(outputs.statics.values())
        for x in map(outer.real, outputs.statics.values()):
            is_own = not purity.is_shareable(x) or (inspect.isfunction(x) and x.__closure__)
            if is_own or isinstance(x, _HOLDERS):
                trace.commit(f"{purity.describe(x)} as a result")
            if is_own:
                trace.effect = trace.effect or (f"{purity.describe(x)} as a result", trace.builder.where)
        arrays = {at: x for at, x in enumerate(self._given) if isinstance(x, Traced)}
        arrays |= {outside.leaf: source.standin for source, outside in outer.arrays}
        results = Results(arrays, outputs.leaves, self._place)
        written = results.add_written()
        # A size from the data is tested only if something comes after it.
        tested = [x.results[0] for x in trace.builder.nodes if isinstance(x.op, ops.DefineSize)]
        graph, script = self._effects.finish(trace.builder.finish(results.values or tested[-1:]))
        paths = {outside.leaf: source.path for source, outside in outer.arrays}
        paths |= {s.tree.position: s.path for s in outer.sources if isinstance(s.tree, trees.Leaf)}
        paths |= enumerate(self._inputs.paths)
        shown = outer.close() | {path: reprlib.repr(x) for path, x in self._inputs.statics.items()}
        shown |= {paths[at]: reprlib.repr(x) for at, x in enumerate(self._given) if type(x) is int}
        return Recording(
            graph, self._positional, self._named, paths, tuple(trace.inputs), trace.guards, outer,
            trace.effect, shown, written, result, results.outputs, changes, script, self._effects.rehearsal,
            self._error,
        )  # fmt: skip

    def _is_at_hand(self, x: Any) -> bool:
        return self._outer_source(x) is not None or isinstance(self._outer.place(x), trees.Leaf)

    def _outer_source(self, x: Any) -> Source | None:
        """For an object from outside, which a call then gives as it is."""
        source = self._outer.place(x)
        is_constant = self._outer.history is None and isinstance(x, Traced)
        return source if isinstance(source, Source) and not is_constant else None

    def _place(self, x: Any) -> Output | Source | None:
        """Where a call finds what it gives without computing it."""
        if isinstance(place := self._outer.place(x), trees.Leaf):
            return Output(True, place.position)
        for source, outside in self._outer.arrays:
            if isinstance(x, Traced) and x.buffer.outside is outside:
                source.need()
        if found := self._outer_source(x):
            found.need()
        return found


def _is_output(x: Any) -> bool:
    is_opaque = isinstance(x, list | dict) or (isinstance(x, slice | tuple) and is_symbolic(x))
    if isinstance(x, Iterator | MappingView | deque) or (is_opaque and trees.parts(x) is None):
        raise refuse(
            f"the function returns an object of type {type(x).__name__}", "return a tuple, list or dict"
        )
    return isinstance(x, Operators | Unusable) or (type(x) is np.ndarray and role(x) is Role.ARRAY)


def _refilled(outputs: trees.Flattener, x: Any) -> trees.Branch:
    keys, values = trees.parts(x) or ((), ())
    return trees.Branch(trees.kind_of(x), keys, tuple(map(outputs.flatten, values)))
