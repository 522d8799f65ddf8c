"""Chooses the loops whose steps threads share.

Those are the outermost Fors in which each step writes elements of its own, in place. What a step computes for
itself moves from the arena to the thread's own scratch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias

from tensorweld.analysis.affine import Scope
from tensorweld.analysis.dependence import Carry, SerialError, roles
from tensorweld.backends.cpu.costs import HAND_OFF
from tensorweld.ir import ops
from tensorweld.ir.graph import Node
from tensorweld.ir.sizes import estimate
from tensorweld.schedule.actions import Action, Advance, Branch, Loop, Move, Perform, Run, Slot, every_action
from tensorweld.schedule.arena import place_together
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.schedule.nest import Pattern

LEAST_SHARED: Final = 6 * HAND_OFF  # Cycles of all the steps. They are a rougher guess than a kernel's.
_USUAL_STEPS: Final = 8  # Of a loop that the data ends.
_MANY_STEPS: Final = 16  # With fewer, kernels that have threads of their own keep more cores busy.
_SCALAR_CYCLES: Final = 2  # A kernel of one element is inlined, and costs far less than its estimate.


@dataclass(frozen=True, slots=True)
class Sharing:
    step_cycles: int  # An estimate.
    own: frozenset[Slot]  # What each thread has a copy of.


Choices: TypeAlias = dict[Node, Sharing | str]


def choose_shared(actions: Sequence[Action]) -> Choices:
    """For each loop that is not inside a shared one, how it is shared, or else why it is not."""
    return dict(_choices(actions, Scope()))


def _choices(actions: Sequence[Action], scope: Scope) -> Iterator[tuple[Node, Sharing | str]]:
    for action in actions:
        if isinstance(action, Loop):
            try:
                yield action.node, _sharing(action, scope)
            except SerialError as reason:
                yield action.node, str(reason)
                yield from _choices(action.body, scope.inside(action.node, action.node.regions[-1]))
        elif isinstance(action, Branch) and isinstance(action.node.op, ops.Case):
            for region, branch in zip(action.node.regions, action.branches, strict=True):
                yield from _choices(branch, scope.inside(action.node, region))


def _sharing(loop: Loop, scope: Scope) -> Sharing:
    if not isinstance(op := loop.node.op, ops.For):
        raise SerialError("its number of steps is not known when it starts")
    found = roles(loop.node, scope)
    if not {Carry.ELEMENTS, Carry.TOKEN}.issuperset(found):
        raise SerialError("its steps accumulate into one value in order, or replace it")
    if any(isinstance(x.op, ops.WithSize) and x.op.guards for x in loop.node.regions[0].all_nodes()):
        raise SerialError("a step may find that the code is not for these sizes")
    cycles, count = _cycles(loop.body, scope.inside(loop.node, loop.node.regions[0])), op.most_steps
    if count is not None and count * cycles < LEAST_SHARED:
        raise SerialError("it is too short")
    runs = [action for action in every_action(loop.body) if isinstance(action, Run)]
    if count is not None and count < _MANY_STEPS and any(run.fusion.parallel for run in runs):
        raise SerialError("it has few steps, and threads share the kernels in each")
    arrays = {slot.root for slot, role in zip(loop.carries, found, strict=True) if role is Carry.ELEMENTS}
    if not _is_in_place(loop, arrays):
        raise SerialError("its arrays are tiny, or are copied at each step")
    (advance,) = loop.condition
    assert isinstance(advance, Advance)
    used = {slot.root for action in every_action([loop]) for slot in _slots(action)}
    return Sharing(max(int(cycles), 1), frozenset(x for x in used if x.first >= advance.counter.first))


def _is_in_place(loop: Loop, arrays: set[Slot]) -> bool:
    """Whether updates are all that write to the arrays. A scalar nest works on a copy of a private one."""
    for action in every_action(loop.body):
        if isinstance(action, Move) and not arrays.isdisjoint(slot.root for slot in _slots(action)):
            return False
        if isinstance(action, Run):
            nests = (stage.nest for stage in action.fusion.stages if stage.staged is None)
            made = (x for nest in nests if nest.pattern is not Pattern.UPDATE for x in nest.results)
            if any(action.slots[x].root in arrays for x in made):
                return False
    return all(slot.buffer.space is not Space.PRIVATE for slot in arrays)


def _slots(action: Action) -> Sequence[Slot]:
    match action:
        case Run(_, slots):
            return list(slots.values())
        case Move(source, destination):
            return source, destination
        case Advance(upcoming, stop, counter, flag):
            return upcoming, stop, counter, flag
        case Loop():
            return action.flag, *action.carries
        case Branch():
            return (action.index,)
        case Perform(_, operands, results):
            return *operands, *results


def _cycles(actions: Sequence[Action], scope: Scope) -> float:
    total = 0.0
    for action in actions:
        match action:
            case Run(fusion):
                is_scalar = all(stage.nest.points == 1 for stage in fusion.stages)
                total += _SCALAR_CYCLES if is_scalar else fusion.cycles + fusion.saved
            case Loop(node):
                total += _steps(node, scope) * _cycles(action.body, scope.inside(node, node.regions[-1]))
            case Branch(node, _, branches):
                total += max(_cycles(branch, scope) for branch in branches)
            case Perform(node) if isinstance(node.op, ops.Procedural):
                total += estimate(node.op.cycles)
    return total


def _steps(loop: Node, scope: Scope) -> float:
    """Bounds that follow an outer counter are taken to make a triangle."""
    if not isinstance(loop.op, ops.For):
        return _USUAL_STEPS
    if (count := scope.steps(loop)) is not None:
        return estimate(count)
    most = loop.op.most_steps
    return most / 2 if most is not None and most < LEAST_SHARED else _USUAL_STEPS


def give_own_memory(sharing: Sharing) -> tuple[frozenset[Buffer], int]:
    """Moves a thread's own slots out of the arena. Gives their buffers, and the scratch that they take."""
    moved = [slot for slot in sharing.own if slot.buffer.space is Space.ARENA]
    nbytes = place_together(
        sorted(moved, key=lambda slot: (slot.first, slot.last, str(slot.buffer))), Space.LOCAL
    )
    return frozenset(slot.buffer for slot in sharing.own), nbytes
