"""Runs one call of a converted function, from the first loop or traced test to its end.

Blocks are run by Python wherever the next one is known. A *region* is the blocks that one arm of a branch or
one step of a loop may run. When several blocks may come next, as after a `break`, the earliest is traced
under a branch on whether it is the one.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final, NamedTuple

from tensorweld.errors import InternalError, LimitError, Location, UnsupportedError
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.conversion import tensor
from tensorweld.numpy.errors import (
    NotKnownError,
    caught_by_user,
    raising_caught_refusals,
    uncatchable,
)
from tensorweld.numpy.flow.blocks import RESULT, TEST, Block
from tensorweld.numpy.flow.branches import Arm, Unlike, branch
from tensorweld.numpy.flow.failures import passing
from tensorweld.numpy.flow.iteration import Steps
from tensorweld.numpy.flow.loops import Body, Count
from tensorweld.numpy.flow.states import Site, State, Variables
from tensorweld.numpy.flow.structure import Blocks, Loop, Structure, stack_variable
from tensorweld.numpy.trace import active, running

_SHORT: Final = 8  # A loop of no more steps is unrolled, if it has no loop in it.
_SHORT_AROUND_LOOPS: Final = 2
_MOST_PEELED: Final = 2  # Steps that are taken before a loop, to let types and aliases settle.
_MOST_IN_PYTHON: Final = 1000  # Steps that are left to Python where it might do what the program cannot.
_MOST_GUARDED: Final = 1000  # Unrolled steps that a `break` may skip.
_MOST_SPLITS: Final = 32


@dataclass(slots=True)
class _Attempts:
    """How compiling a loop has gone since it was entered."""

    left: int = 1 + _MOST_PEELED
    wait: int | None = None  # Steps for Python to take before the next attempt.
    guarded: int = 0
    obstacle: Exception | None = None


class _Way(NamedTuple):
    """One arm of a branch. If it has `begin`, that takes it from its state into its region."""

    test: Tensor
    state: State
    region: Blocks = frozenset()
    begin: Callable[[], State] | None = None


class Frame:
    def __init__(self, structure: Structure, resume: Callable[..., Any], closure: tuple[Any, ...]) -> None:
        self._structure, self._resume, self._closure = structure, resume, closure
        self._attempts: dict[Loop, _Attempts] = {}
        self._may_split = False  # Whether the region is an arm that could be traced again with more blocks.
        self._splits = 0

    def finish(self, place: int, values: list[Any]) -> Any:
        """Takes the place and the variables at which the function's entry stopped."""
        region = frozenset(self._structure.blocks[:-1])
        try:
            return self._run(self._stopped(place, values, region), region).variables[RESULT]
        except LimitError as error:
            found = [x.obstacle for x in self._attempts.values() if isinstance(x.obstacle, UnsupportedError)]
            if found and not error.__cause__:
                error.problem += f", because at {found[-1].where} {found[-1].problem}"
                error.fix, error.__cause__ = found[-1].fix, found[-1]
            raise

    def _run(self, state: State, region: Blocks) -> State:
        """Until every block that may be next is outside the region."""
        while inside := [block for block in state.exits if block in region]:
            block = min(inside, key=lambda x: x.number)
            if len(state.exits) > 1:
                state = self._handled(partial(self._guarded, state, block), block, state.variables, region)
            else:
                state = self._step(block, state.variables, region)
        return state

    def _step(self, block: Block, variables: Variables, region: Blocks) -> State:
        structure = self._structure
        if block in structure.entries:
            self._attempts[structure.loops[block]] = _Attempts()
        if (loop := structure.loops.get(block) or structure.latches.get(block)) in self._attempts:
            return self._handled(partial(self._enter, variables, loop, False), loop.header, variables, region)
        trying = {loop.latch for loop, attempts in self._attempts.items() if attempts.left}
        stops = (structure.all - region) | structure.entries | trying
        place, values = self._resume(*variables.values(), block, stops)
        return self._stopped(place, values, region)

    def _stopped(self, place: int, values: list[Any], region: Blocks) -> State:
        blocks, variables = self._structure.blocks, dict(zip(self._structure.variables, values, strict=True))
        if place >= 0:
            return State.at(blocks[place], variables)
        return self._handled(
            partial(self._test, variables, blocks[~place]), blocks[~place], variables, region
        )

    def _handled(
        self, go: Callable[[Blocks], State], block: Block, variables: Variables, region: Blocks
    ) -> State:
        """An error that is raised here must still pass through the function's own `with` and `finally`."""
        try:
            return go(region)
        except Exception as error:
            if not (handler := block.handler) or handler.block not in region:
                raise
            caught_by_user(error)
            top = len(handler.block.stack) - 1
            pushed = {stack_variable(handler.depth): 0, stack_variable(top): error}
            return State.at(handler.block, variables | pushed)

    def _enclosed(self, begin: Callable[[], State], region: Blocks, may_split: bool = False) -> State:
        """Runs a region that is traced into a scope, and so must stay inside any `with` that is around it."""
        outer, self._may_split = self._may_split, may_split
        try:
            state = self._run(begin(), region)
        finally:
            self._may_split = outer
        for block in state.exits:
            if block in self._structure.with_handlers:
                stack = [state.variables[stack_variable(at)] for at in range(len(block.stack))]
                raise passing(stack[-1], stack[-1 - block.stack[::-1].index("exit")])
        return state

    # Branches.

    def _test(self, variables: Variables, block: Block, region: Blocks) -> State:
        structure, answer = self._structure, variables[TEST]
        test = tensor(answer, bool)
        ways = [
            _Way(taken, State.at(target, variables), structure.arm(target, region, block))
            for taken, target in zip((test, ~test), block.exits, strict=True)
        ]
        ways.sort(key=lambda way: structure.doomed.isdisjoint(way.state.exits))
        try:
            with _undone_if_it_fails():
                return self._fork(block, ways, region)
        except UnsupportedError as error:
            with contextlib.suppress(NotKnownError):  # It may follow from constants, or from sizes.
                return State.at(block.exits[not answer], variables)
            raise uncatchable(error) from error.__cause__

    def _guarded(self, state: State, block: Block, region: Blocks) -> State:
        """Goes on from one of the blocks that may be next."""
        structure, test, variables = self._structure, state.exits[block], state.variables
        assert test is not None
        others = {each: flag for each, flag in state.exits.items() if each is not block}
        otherwise = _Way(~test, State(variables, others if len(others) > 1 else dict.fromkeys(others)))
        if not (loop := structure.latches.get(block)):
            way = _Way(test, State.at(block, variables), structure.arm(block, region))
            if block not in way.region:
                fix = "assign the result to a variable, and leave after the `with`"
                problem = "the data decides where the function leaves a `with` statement"
                raise uncatchable(UnsupportedError(problem, where=structure.where(block), fix=fix))
            return self._fork(block, [way, otherwise], region)
        inside = structure.step(loop, region)
        way = _Way(
            test, State.at(block, variables), inside, partial(self._enter, variables, loop, True, inside)
        )
        return self._branch(structure.where_loop(loop), [way, otherwise])

    def _fork(self, block: Block, ways: list[_Way], region: Blocks) -> State:
        """Arms that leave unlike values are kept apart, and each traces the rest of the region."""
        where = self._structure.where(block)
        try:
            with _undone_if_it_fails():
                return self._branch(where, ways, may_split=self._splits < _MOST_SPLITS)
        except Unlike:
            if self._may_split:
                raise
        self._splits += 1
        return self._branch(where, [way._replace(region=self._structure.rest(block, region)) for way in ways])

    def _branch(self, where: Location, ways: list[_Way], may_split: bool = False) -> State:
        active().builder.where = where
        site = Site(self._structure, ways[0].state, ways[0].region | ways[1].region, self._closure, where)
        first, second = (
            Arm(
                x.test,
                x.state,
                partial(self._enclosed, x.begin or partial(replace, x.state), x.region, may_split),
            )
            for x in ways
        )
        return branch(site, first, second, may_split)

    # Loops.

    def _enter(self, variables: Variables, loop: Loop, is_guarded: bool, region: Blocks) -> State:
        """At the start of a step: compiles the rest of the loop, or else begins to unroll that step."""
        attempts, header = self._attempts.get(loop) or _Attempts(0), loop.header
        count = self._count(loop, variables) if running() else None
        attempts.guarded += is_guarded
        if attempts.guarded > _MOST_GUARDED:
            raise LimitError(
                "a loop with a `break` has unrolled too far", where=self._structure.where_loop(loop)
            )
        if not running() or (header.is_for and not count):
            attempts.left = 0
            return State.at(header, variables)
        if count and count.has_steps() is False:
            return State.at(loop.done, variables)
        if count and loop.is_single:
            return self._peeled(variables, loop, count, region)
        is_forced = active().unrolls and not count.is_known() if count else is_guarded
        if attempts.wait and not is_forced:
            attempts.wait -= 1
            if count and count.constant is None:
                return self._peeled(variables, loop, count, region)
        elif is_forced or (attempts.left and not active().unrolls):
            return self._attempt(variables, loop, count, region, is_forced)
        return State.at(header, variables)

    def _count(self, loop: Loop, variables: Variables) -> Count | None:
        """None unless it is a `for` that is worth compiling."""
        steps = variables[stack_variable(len(loop.header.stack) - 1)] if loop.header.is_for else None
        if type(steps) is not Steps or steps.is_lost or loop.entry not in self._structure.entries:
            return None
        count, is_nest = Count(steps), not loop.blocks.isdisjoint(self._structure.entries)
        is_named = any(x is steps and name[0] != "." for name, x in variables.items())
        if count.constant is None:
            return count
        return None if is_named or count.constant <= (_SHORT_AROUND_LOOPS if is_nest else _SHORT) else count

    def _attempt(
        self, variables: Variables, loop: Loop, count: Count | None, region: Blocks, is_forced: bool
    ) -> State:
        attempts = self._attempts[loop]
        try:
            state = _with_windows(partial(self._compiled, variables, loop, count, region, is_forced))
        except (InternalError, LimitError, RecursionError):  # Unrolling would not help.
            raise
        except Exception as error:
            attempts.obstacle, attempts.left = error, max(attempts.left - 1, 0)
            if not attempts.left and (not count.is_known() if count else is_forced):
                if isinstance(error, UnsupportedError):
                    uncatchable(error)
                raise
        else:
            if not state.exits:  # This ends the path. No call gets here, since a check in the loop fails.
                raise LookupError("the loop has ended without its error")
            return state
        if count and count.constant is None and attempts.left:
            return self._peeled(variables, loop, count, region)
        return State.at(loop.header, variables)

    def _compiled(
        self, variables: Variables, loop: Loop, count: Count | None, region: Blocks, is_forced: bool
    ) -> State:
        structure, trace, attempts = self._structure, active(), self._attempts[loop]
        inside, top = structure.step(loop, region), loop.header.exits[0] if count else loop.header
        where = trace.builder.where = structure.where_loop(loop)
        site = Site(structure, start := State.at(loop.header, variables), inside, self._closure, where)

        def run(given: Variables) -> State:
            with raising_caught_refusals():
                return self._enclosed(partial(State.at, top, given), inside)

        mark, body = len(trace.journal), Body(site, loop, count, run)
        # The steps in which a slice may be cut short are unrolled.
        first, last = body.outcome.scope.overruns
        if count and first and attempts.wait is None and count.has_steps():
            trace.undo(mark)
            attempts.wait = first - 1
            return self._peeled(variables, loop, count, region)
        if count and last and (shorter := count.without_last(last)):
            trace.undo(mark)
            body = Body(site, loop, shorter, run)
        steps = 0 if is_forced else (body.count.constant or 0) if body.count else _MOST_IN_PYTHON
        steps = steps if steps <= _MOST_IN_PYTHON else 0
        if steps and attempts.wait is None and body.is_plain_python:
            attempts.wait = _MOST_IN_PYTHON
            return start
        state = body.add(steps)
        trace.has_loops |= not is_forced
        if body.count is not count:
            attempts.left = 0
        if count:
            count.steps.is_lost = True
        return state

    def _peeled(self, variables: Variables, loop: Loop, count: Count, region: Blocks) -> State:
        """Begins the first step of a `for` whose length may be traced."""
        steps, header = count.steps, loop.header
        rest, steps.is_lost = Steps(steps.start + 1, steps.stop, steps.item), True
        iterator, item = (stack_variable(len(header.stack) + at) for at in (-1, 0))

        def begin() -> State:
            return State.at(header.exits[0], variables | {iterator: rest, item: steps.item(steps.start)})

        if count.has_steps():
            return begin()
        test, inside = count.tensors[0] < count.tensors[1], self._structure.step(loop, region)
        if loop.is_single:
            inside = self._structure.arm(header.exits[0], region, header)
        ways = [
            _Way(test, State.at(header, variables), inside, begin),
            _Way(~test, State.at(loop.done, variables)),
        ]
        return self._branch(self._structure.where_loop(loop), ways)


def _with_windows(trace_loop: Callable[[], State]) -> State:
    """A body that needs the length of a slice such as `x[i : i + 3]` is traced again, with that one fixed."""
    trace = active()
    outer = trace.windows
    windows = trace.windows = dict(outer or {})
    try:
        while True:
            try:
                with _undone_if_it_fails():
                    return trace_loop()
            except Exception:
                if not (own := [x for x, is_cut in windows.items() if is_cut and x not in (outer or {})]):
                    raise
                windows[own[-1]] = False
    finally:
        trace.windows = outer


@contextlib.contextmanager
def _undone_if_it_fails() -> Iterator[None]:
    trace = active()
    mark, texts = len(trace.journal), dict(trace.texts)
    try:
        with raising_caught_refusals():
            yield
    except BaseException:
        trace.undo(mark)
        trace.texts = texts
        raise
