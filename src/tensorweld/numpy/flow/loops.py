"""Traces the body of a loop until the forms of its variables are steady, and adds the loop to the graph."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np

from tensorweld.analysis.ranges import counter_range, value_range
from tensorweld.ir import ops
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor
from tensorweld.numpy import regions
from tensorweld.numpy.array import Traced
from tensorweld.numpy.conversion import tensor
from tensorweld.numpy.errors import NotKnownError, refuse
from tensorweld.numpy.flow import forms
from tensorweld.numpy.flow.blocks import Block
from tensorweld.numpy.flow.foresight import is_sure_to_fail
from tensorweld.numpy.flow.forms import DEAD, Array, Atom, Fixed, Form
from tensorweld.numpy.flow.iteration import Steps
from tensorweld.numpy.flow.mixed import Number
from tensorweld.numpy.flow.sharing import Carry, Sharing
from tensorweld.numpy.flow.states import Outcome, Site, Slot, State, Variables
from tensorweld.numpy.flow.structure import Loop, stack_variable
from tensorweld.numpy.lengths import counter
from tensorweld.numpy.trace import active
from tensorweld.numpy.trees import within

_MOST_PASSES: Final = 16
# An int that starts within this, and moves by no more than the drift in a step, would take years to overflow.
_SMALL: Final = 1 << 61
_DRIFT: Final = 1 << 10
_FLAG: Final = TensorType(DType.BOOL)


class Count:
    """The bounds of a `for`."""

    def __init__(self, steps: Steps, rest: Steps | None = None) -> None:
        self.steps, self.rest = steps, rest  # Python takes the rest afterwards.
        self.low, self.high = (
            x.size_value if isinstance(x, Traced) else x for x in (steps.start, steps.stop)
        )

    @property
    def constant(self) -> int | None:
        return max(self.high - self.low, 0) if type(self.low) is int and type(self.high) is int else None

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return [tensor(x, np.int64) for x in (self.steps.start, self.steps.stop)]

    def has_steps(self) -> bool | None:
        """None if only the program can tell."""
        if self.low is not None and self.high is not None:
            return bool(self.low < self.high)
        start, stop = (value_range(x.value, active().ranges) for x in self.tensors)
        return True if start[1] < stop[0] else None

    def is_known(self) -> bool:
        """Whether Python can have the bounds, although that may fix the sizes of the arguments."""
        try:
            for x in self.steps.start, self.steps.stop:
                operator.index(x)
        except NotKnownError:
            return False
        return True

    def without_last(self, spared: int) -> "Count | None":
        """None unless it is sure to have more steps than those."""
        steps, middle = self.steps, self.steps.stop - spared
        rest = Steps(0, spared, lambda i: steps.item(middle + i))
        made = Count(Steps(steps.start, middle, steps.item), rest)
        if (has_steps := made.has_steps()) is False:
            raise refuse("a slice in this loop may be cut short at any step", "pad the array")
        return made if has_steps else None

    def item(self, i: Tensor) -> Any:
        trace = active()
        trace.ranges[i.value] = counter_range(*(value_range(x.value, trace.ranges) for x in self.tensors))
        return self.steps.item(counter(i, self.tensors[0], self.steps.start, self.steps.stop))


def _widened(atom: Atom) -> Atom:
    """So that it can hold in every step."""
    if type(atom) is not Number:
        return atom
    is_small = atom.kinds == {int} and atom.range and max(map(abs, atom.range)) <= _SMALL + _DRIFT
    return replace(atom, range=(-_SMALL, _SMALL) if is_small else None)


@dataclass(slots=True)
class _Passed:
    """An atom that goes round the loop."""

    atom: Atom
    parameters: list[Tensor]
    given: Any  # What the body got for it. DEAD if the body only sets it.
    first: Any = DEAD  # Before the loop.
    end: Any = DEAD  # After a step.


class Body:
    """Traces a loop. `run` traces one step from these variables."""

    def __init__(
        self, site: Site, loop: Loop, count: Count | None, run: Callable[[Variables], State]
    ) -> None:
        self._site, self._loop, self.count, self._run = site, loop, count, run
        self._item = stack_variable(len(loop.header.stack))
        self._forms: dict[Slot, Form] = {}  # Of what the body both reads and changes.
        self._left: dict[Slot, Form] = {}  # Of all that it leaves.
        self._atoms: list[_Passed] = []
        self._is_sure = not count or bool(count.has_steps())
        self._bounds = count.tensors if count else []
        trace = active()
        for _ in range(_MOST_PASSES):
            mark = len(trace.journal)
            self._trace_step()
            if not self._settle():
                trace.undo(mark, only_doubts=True)
            elif not self.outcome.scope.is_stale and self._prepare():
                return
        raise refuse("the variables of this loop change their types at every step", "keep each of one type")

    def _trace_step(self) -> None:
        with active().nested(is_converted=True) as scope:
            self._state = [_parameter(x.value.type) for x in self._bounds]
            self._passed = {slot: list(_parameters(form)) for slot, form in self._forms.items()}
            self._given = {
                slot: forms.assembled(form, (x.given for x in self._passed[slot]))
                for slot, form in self._forms.items()
            }
            item = {self._item: self.count.item(self._state[0])} if self.count else {}
            self.outcome = Outcome(
                self._site, scope, lambda: self._run(self._site.assigned(self._given) | item)
            )

    def _is_read(self, slot: Slot) -> bool:
        """Whether the next step may read what this one leaves."""
        header = self._loop.header
        live = self._site.structure.live[header.exits[0] if self.count else header]
        is_live = not isinstance(slot, str) or (slot in live and slot != self._item)
        return is_live and self._loop.latch in self.outcome.exits

    def _settle(self) -> bool:
        """Whether the forms that the body was traced with hold for the next step too."""
        is_steady = True
        for slot in filter(self._is_read, self._forms | self.outcome.changes):
            old = self._forms[slot] if slot in self._forms else Fixed(self._site.first(slot))
            joined = self._site.checked(slot, forms.joined(old, self.outcome.form(slot)))
            new = forms.changed(joined, _widened)
            if not forms.is_steady(old, new):
                self._forms[slot], is_steady = new, False
        return is_steady

    @property
    def is_plain_python(self) -> bool:
        """Whether it only computes numbers from constants, with no loop inside it."""
        scope, firsts = self.outcome.scope, [self._site.first(slot) for slot in self._forms]
        if scope.captured or scope.borrowed or any(map(_is_traced, firsts)):
            return False
        if any(type(x.atom) is Array for x in self._atoms):
            return False
        nodes = scope.builder.block([]).graph.all_nodes()
        return not any(isinstance(node.op, ops.Loop | ops.Composite | ops.CustomCall) for node in nodes)

    def _prepare(self) -> bool:
        """Lists the atoms. False if the body must be traced again, since arrays are no longer constants."""
        outcome, self._left, self._atoms = self.outcome, {}, []
        for slot in self._forms | outcome.changes:
            first = self._site.first(slot) if slot in self._forms or self._is_kept(slot) else DEAD
            form = self._left[slot] = self._forms[slot] if slot in self._forms else self._output(slot, first)
            with self._inside():
                atoms = self._passed.get(slot) or list(_parameters(form, is_read=False))
                ends = list(forms.split(form, outcome.value(slot)))
            for x, (_, start), (_, end) in zip(atoms, forms.split(form, first), ends, strict=True):
                self._atoms.append(replace(x, first=start, end=end))
        carries = [
            Carry(x.first, x.given, x.parameters[0], x.end) for x in self._atoms if type(x.atom) is Array
        ]
        self._sharing = Sharing(outcome.scope, carries, self._is_sure)
        for buffer in (unseen := self._sharing.unseen()):
            active().open(buffer)
        return not unseen

    def add(self, steps: int) -> State:
        """Adds the loop to the graph, and gives the state after it. So many steps could be unrolled."""
        site, outcome, all_forms = self._site, self.outcome, self._left
        active().builder.where = site.where
        finals, exits = self._add_while(steps)
        made = [x.atom.holding([next(finals) for _ in x.parameters]) for x in self._atoms]
        arrays = [x for x, each in zip(made, self._atoms, strict=True) if type(each.atom) is Array]
        self._sharing.finish(arrays, list(finals))
        atoms = iter(made)
        values = {slot: forms.assembled(form, atoms) for slot, form in all_forms.items()}
        if self._is_sure:
            values = {slot: forms.narrowed(x, outcome.form(slot)) for slot, x in values.items()}
        if self.count and self.count.rest:
            values[stack_variable(len(self._loop.header.stack) - 1)] = self.count.rest
        return State(site.assigned(values), exits)

    def _is_kept(self, slot: Slot) -> bool:
        """Whether its value from before the loop is needed after it, if there is no step."""
        return not self._is_sure and (
            not isinstance(slot, str) or slot in self._site.structure.live[self._loop.done]
        )

    def _output(self, slot: Slot, first: Any) -> Form:
        return self._site.checked(slot, forms.joined(Fixed(first), self.outcome.form(slot)))

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        with active().entered(self.outcome.scope):
            active().builder.where = self._site.where
            yield

    def _add_while(self, steps: int) -> tuple[Iterator[Tensor], dict[Block, Tensor | None]]:
        """Gives the last values of the atoms and of what `sharing` carries, and the ways on."""
        scope, exits, latch = self.outcome.scope, self.outcome.exits, self._loop.latch
        ways = [] if self.count and list(exits) == [latch] else list(dict.fromkeys([latch, *exits]))
        carried, flags = self._carried(ways), len(self._bounds)
        if steps and is_sure_to_fail(scope, carried, exits.get(latch), steps):
            raise refuse("a step of this loop needs what only Python can do", "take it out of the loop")

        def test(*state: Tensor) -> Tensor:
            if not self.count:
                return state[flags]
            return (state[0] < state[1]) & state[flags] if ways else state[0] < state[1]

        finals = iter(regions.add_while(scope, carried, test, not ways)[flags:])
        return finals, self._exits({block: next(finals) for block in ways})

    def _carried(self, ways: list[Block]) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The bounds, a flag for each way that a step can end, the atoms, and what `sharing` needs."""
        atoms, exits = self._atoms, self.outcome.exits
        starts = [*self._bounds, *(tensor(block is self._loop.latch) for block in ways)]
        starts += [part for x in atoms for part in forms.parts(x.atom, x.first)]
        with self._inside():
            parameters = [*self._state, *(_parameter(_FLAG) for _ in ways)]
            parameters += [each for x in atoms for each in x.parameters]
            results = [self._state[0] + 1, self._state[1]] if self.count else []
            results += [tensor(x in exits) if (flag := exits.get(x)) is None else flag for x in ways]
            results += [part for x in atoms for part in forms.parts(x.atom, x.end)]
            own, following = self._sharing.carried()
            wrapped = (x.end.wrapped for x in atoms if isinstance(x.end, Traced))
            self.outcome.scope.avoidable += [(~active().local(x)).value for x in wrapped if x is not None]
        return list(zip(starts + self._sharing.starts(), parameters + own, results + following, strict=True))

    def _exits(self, flags: dict[Block, Tensor]) -> dict[Block, Tensor | None]:
        """A `for` whose last step would have gone on has run out of items."""
        loop, exits = self._loop, dict[Block, Tensor | None](flags)
        goes_on = exits.pop(loop.latch, None)
        if self.count and self.count.rest:
            exits |= {loop.latch: goes_on} if loop.latch in self.outcome.exits else {}
        elif self.count and (loop.latch in self.outcome.exits or not self._is_sure):
            exits[loop.done] = flags[loop.latch] | flags[loop.done] if loop.done in flags else goes_on
        if not exits and (self.outcome.scope.builder.token is None or active().outer.history is None):
            raise refuse("this loop never ends, except by an error", "leave it with `break` or `return`")
        return exits if len(exits) > 1 else dict.fromkeys(exits)


def _is_traced(x: Any) -> bool:
    return any(isinstance(each, Traced) for each in within(x))


def _parameter(type: TensorType) -> Tensor:
    b = active().builder
    return Tensor(b, b.parameter(type))


def _parameters(form: Form, is_read: bool = True) -> Iterator[_Passed]:
    for atom, _ in forms.split(form, DEAD):
        parameters = list(map(_parameter, atom.types))
        yield _Passed(atom, parameters, atom.holding(parameters) if is_read else DEAD)
