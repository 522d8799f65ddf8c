"""Runs one call of a converted function, from the first loop or traced test to its end.

Blocks are run by Python wherever the next one is known. A *region* is the blocks that one arm of a branch or
one step of a loop may run. When several blocks may come next, as after a `break`, the earliest is traced
under a branch on whether it is the one.
"""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final

from tensorweld.errors import LimitError, Location, TensorweldError, UnsupportedError
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.conversion import tensor
from tensorweld.numpy.errors import (
    NotKnownError,
    caught_by_user,
    raising_caught_refusals,
    refuse,
    uncatchable,
)
from tensorweld.numpy.flow.blocks import RESULT, TEST, Block
from tensorweld.numpy.flow.branches import Arm, branch
from tensorweld.numpy.flow.failures import fail_unless, is_programs
from tensorweld.numpy.flow.iteration import Steps
from tensorweld.numpy.flow.loops import Body, Count
from tensorweld.numpy.flow.states import Site, State, Variables
from tensorweld.numpy.flow.structure import Blocks, Loop, Structure, stack_variable
from tensorweld.numpy.trace import active, running

_SHORT: Final = 8  # A loop of no more steps is unrolled, if it has no loop in it.
_SHORT_AROUND_LOOPS: Final = 2
_MOST_PEELED: Final = 2  # Steps that are taken before a loop, to let types and aliases settle.
_MOST_IN_PYTHON: Final = 1000  # Steps of a loop that depends on nothing, whose ints may then be of any size.


@dataclass(slots=True)
class _Attempts:
    """How compiling a loop has gone since it was entered."""

    left: int = 1 + _MOST_PEELED
    wait: int = 0  # Steps for Python to take before the next attempt.
    has_waited: bool = False
    obstacle: Exception | None = None


class Frame:
    def __init__(
        self, structure: Structure, resume: Callable[..., Any], closure: tuple[types.CellType, ...]
    ) -> None:
        self._structure, self._resume, self._closure = structure, resume, closure
        self._attempts: dict[Loop, _Attempts] = {}

    def finish(self, place: int, values: list[Any]) -> Any:
        """Takes the place and the variables at which the function's entry stopped."""
        region = frozenset(self._structure.blocks[:-1])
        try:
            return self._run(self._stopped(place, values, region), region).variables[RESULT]
        except LimitError as error:
            obstacles = [
                x.obstacle for x in self._attempts.values() if isinstance(x.obstacle, TensorweldError)
            ]
            if obstacles and not error.__cause__:
                error.problem += f", because at {obstacles[-1].where} {obstacles[-1].problem}"
                error.fix, error.__cause__ = obstacles[-1].fix, obstacles[-1]
            raise

    def _run(self, state: State, region: Blocks) -> State:
        """Until every block that may be next is outside the region."""
        while inside := [block for block in state.exits if block in region]:
            block = min(inside, key=lambda x: x.number)
            if len(state.exits) > 1:
                state = self._handling(
                    block, state.variables, region, functools.partial(self._guarded, state)
                )
            else:
                state = self._step(block, state.variables, region)
        return state

    def _step(self, block: Block, variables: Variables, region: Blocks) -> State:
        structure = self._structure
        if (loop := structure.loops.get(block)) and not loop.is_comprehension:
            self._attempts[loop] = _Attempts()
        if (loop := loop or structure.latches.get(block)) in self._attempts:
            enter = functools.partial(self._enter, variables, loop, False)
            return self._handling(loop.header, variables, region, lambda _, region: enter(region))
        trying = {loop.latch for loop, attempts in self._attempts.items() if attempts.left}
        stops = (structure.all - region) | structure.entries | trying
        place, values = self._resume(*variables.values(), block, stops)
        return self._stopped(place, values, region)

    def _stopped(self, place: int, values: list[Any], region: Blocks) -> State:
        structure = self._structure
        variables = dict(zip(structure.variables, values, strict=True))
        if place >= 0:
            return State.at(structure.blocks[place], variables)
        return self._handling(
            structure.blocks[~place], variables, region, functools.partial(self._test, variables)
        )

    def _handling(
        self, block: Block, variables: Variables, region: Blocks, go: Callable[[Block, Blocks], State]
    ) -> State:
        """An error of ours must still pass through the function's own `with` and `finally`."""
        try:
            return go(block, region)
        except Exception as error:
            if not (handler := block.handler) or handler.block not in region:
                raise
            caught_by_user(error)
            names = map(stack_variable, range(handler.depth, len(handler.block.stack)))
            return State.at(
                handler.block,
                variables | dict(zip(names, [0, error][-1 - handler.has_offset :], strict=True)),
            )

    # Branches.

    def _test(self, variables: Variables, block: Block, region: Blocks) -> State:
        structure, answer = self._structure, variables[TEST]
        test = tensor(answer, bool)
        arms = [
            (taken, State.at(target, variables), self._arm_region(target, region, block))
            for taken, target in zip((test, ~test), block.exits, strict=True)
        ]
        arms.sort(key=lambda arm: structure.doomed.isdisjoint(arm[1].exits))
        try:
            with _undone_if_it_fails():
                return self._branch(structure.where(block), arms[0], arms[1])
        except UnsupportedError as error:
            with contextlib.suppress(NotKnownError):  # It may follow from constants, or from sizes.
                return State.at(block.exits[not answer], variables)
            raise uncatchable(error) from error.__cause__

    def _guarded(self, state: State, block: Block, region: Blocks) -> State:
        """Goes on from one of the blocks that may be next."""
        structure, test, variables = self._structure, state.exits[block], state.variables
        assert test is not None
        others = {each: flag for each, flag in state.exits.items() if each is not block}
        otherwise = (
            ~test,
            State(variables, others if len(others) > 1 else dict.fromkeys(others)),
            frozenset[Block](),
        )
        if not (loop := structure.latches.get(block)):
            own = test, State.at(block, variables), self._arm_region(block, region)
            return self._branch(structure.where(block), own, otherwise)
        inside = self._step_region(loop, region)
        begin = functools.partial(self._enter, variables, loop, True, inside)
        own = test, State.at(block, variables), inside
        return self._branch(
            structure.where_loop(loop),
            own,
            otherwise,
            begin if loop in self._attempts else lambda: State.at(loop.header, variables),
        )

    def _branch(
        self,
        where: Location,
        first: tuple[Tensor, State, Blocks],
        second: tuple[Tensor, State, Blocks],
        begin: Callable[[], State] | None = None,
    ) -> State:
        """Each arm has a test, a state and a region. `begin` takes the first arm into its region."""
        active().builder.where = where
        site = Site(self._structure, first[1].variables, first[2] | second[2], self._closure, where)
        arms = [
            Arm(
                test,
                start,
                functools.partial(self._enclosed, own or functools.partial(_itself, start), region),
            )
            for (test, start, region), own in ((first, begin), (second, None))
        ]
        return branch(site, *arms)

    def _enclosed(self, begin: Callable[[], State], region: Blocks) -> State:
        """Runs a region that is traced into a scope, and so must stay inside any `with` that is around it."""
        state = begin()
        stack = next(iter(state.exits)).stack
        state = self._run(state, region)
        for block in state.exits:
            if block in self._structure.with_handlers:
                raise state.variables[stack_variable(len(block.stack) - 1)]
            if block.stack.count("exit") < stack.count("exit") and region:
                fix = "assign the result to a variable, and leave after the `with`"
                raise refuse("a branch on traced data leaves a `with` statement", fix)
        return state

    def _with_cold(self, blocks: Blocks, top: Block, region: Blocks) -> Blocks:
        structure, depth = self._structure, top.stack.count("exit")
        outer = {x for x in structure.with_handlers if x.stack.count("exit") <= depth}
        latches = {
            x for x, loop in structure.latches.items() if loop.entry not in blocks and top in loop.blocks
        }
        return ((blocks | structure.cold) & region) - outer - latches

    def _arm_region(self, top: Block, region: Blocks, source: Block | None = None) -> Blocks:
        """An arm that leads straight to a block which others lead to as well is empty."""
        structure = self._structure
        is_shared = source is not None and structure.predecessors[top] != [source]
        if top not in region or top in structure.latches or (is_shared and top not in structure.cold):
            return frozenset()
        return self._with_cold(structure.dominated(top), top, region)

    def _step_region(self, loop: Loop, region: Blocks) -> Blocks:
        return self._with_cold(loop.blocks, loop.header, region | loop.blocks) - {loop.entry}

    # Loops.

    def _enter(self, variables: Variables, loop: Loop, is_guarded: bool, region: Blocks) -> State:
        """At the start of a step: compiles the rest of the loop, or else lets Python take that step."""
        attempts, trace, header = self._attempts[loop], running(), loop.header
        steps = variables[stack_variable(len(header.stack) - 1)] if header.is_for else None
        count = Count(steps) if type(steps) is Steps and not steps.is_lost else None
        if trace is None or (header.is_for and (count is None or self._is_short(loop, count))):
            attempts.left = 0
            return State.at(header, variables)
        is_forced = not _are_known(count) if count and trace.unrolls else is_guarded and not count
        if attempts.wait and not is_forced:
            attempts.wait -= 1
            return State.at(header, variables)
        if count and count.has_steps() is False:
            return State.at(header.exits[1].exits[0], variables)
        if is_forced or (attempts.left and not trace.unrolls):
            try:
                with _undone_if_it_fails():
                    if state := self._compiled(variables, loop, count, region, is_forced):
                        return state
                return State.at(header, variables)
            except Exception as error:
                if count and count.has_steps() is None and is_programs(error):
                    fail_unless(count.tensors[0] >= count.tensors[1], error)
                    return State.at(header.exits[1].exits[0], variables)
                attempts.obstacle, attempts.left = error, attempts.left - 1
            if attempts.left <= 0 and (not _are_known(count) if count else is_guarded):
                raise (
                    uncatchable(attempts.obstacle)
                    if isinstance(attempts.obstacle, UnsupportedError)
                    else attempts.obstacle
                )
            attempts.left = max(attempts.left, 0)
        if count and count.constant is None and attempts.left and (is_forced or not trace.unrolls):
            return self._peeled(variables, loop, count, region)
        return State.at(header, variables)

    def _is_short(self, loop: Loop, count: Count) -> bool:
        is_nest = not loop.blocks.isdisjoint(self._structure.entries)
        return count.constant is not None and count.constant <= (_SHORT_AROUND_LOOPS if is_nest else _SHORT)

    def _compiled(
        self, variables: Variables, loop: Loop, count: Count | None, region: Blocks, is_forced: bool
    ) -> State | None:
        """None if it is better left to Python for now."""
        structure, trace, attempts = self._structure, active(), self._attempts[loop]
        inside, top = self._step_region(loop, region), loop.header.exits[0] if count else loop.header
        where = trace.builder.where = structure.where_loop(loop)
        site = Site(structure, variables, inside, self._closure, where)
        body = Body(site, loop, count, lambda given: self._enclosed(lambda: State.at(top, given), inside))
        is_brief = not count or (count.constant is not None and count.constant <= _MOST_IN_PYTHON)
        if is_brief and not is_forced and not attempts.has_waited and body.is_plain_python:
            attempts.wait, attempts.has_waited = _MOST_IN_PYTHON, True
            return None
        state = body.add()
        trace.has_loops |= not is_forced
        if count:
            count.steps.is_lost = True
        return state

    def _peeled(self, variables: Variables, loop: Loop, count: Count, region: Blocks) -> State:
        """Starts the first step of a `for` whose length is traced."""
        steps, header = count.steps, loop.header
        rest, steps.is_lost = Steps(steps.start + 1, steps.stop, steps.item), True
        iterator, item = (stack_variable(len(header.stack) + at) for at in (-1, 0))

        def begin() -> State:
            return State.at(header.exits[0], variables | {iterator: rest, item: steps.item(steps.start)})

        if count.has_steps():
            return begin()
        test = count.tensors[0] < count.tensors[1]
        own = test, State.at(loop.latch, variables), self._step_region(loop, region)
        otherwise = ~test, State.at(header.exits[1].exits[0], variables), frozenset[Block]()
        return self._branch(self._structure.where_loop(loop), own, otherwise, begin)


def _itself(state: State) -> State:
    return state


def _are_known(count: Count) -> bool:
    try:
        for x in count.steps.start, count.steps.stop:
            operator.index(x)
    except NotKnownError:
        return False
    return True


@contextlib.contextmanager
def _undone_if_it_fails() -> Iterator[None]:
    trace = active()
    mark, texts = len(trace.journal), dict(trace.texts)
    try:
        with raising_caught_refusals():
            yield
    except Exception:
        trace.undo(mark)
        trace.texts = texts
        raise
