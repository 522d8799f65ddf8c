"""Lets independent kernels that are each too small for threads share one launch, a task apiece."""

from collections.abc import Iterator, Sequence

from tensorweld.kernels.loops import statements as s
from tensorweld.kernels.loops.builder import LoopBuilder
from tensorweld.kernels.loops.expr import INDEX
from tensorweld.memory.actions import Action, Run
from tensorweld.memory.buffer import Buffer, Space
from tensorweld.plan.estimate import HAND_OFF

_MAX_MEMBERS = 32


def bundled(actions: Sequence[Action]) -> Iterator[Action | list[Run]]:
    """The actions in order, with each stretch of runs that is worth sharing out as one list."""
    stretch: list[Run] = []
    for action in actions:
        small = isinstance(action, Run) and not (action.fusion.parallel or action.fusion.at_home)
        if isinstance(action, Run) and small and len(stretch) < _MAX_MEMBERS and _joins(action, stretch):
            stretch.append(action)
            continue
        yield from _settled(stretch)
        stretch = [action] if isinstance(action, Run) and small else []
        if not stretch:
            yield action
    yield from _settled(stretch)


def _settled(stretch: list[Run]) -> Sequence[Run | list[Run]]:
    cycles = [run.fusion.cycles for run in stretch]
    return [stretch] if cycles and min(sum(cycles) / 2, sum(cycles) - max(cycles)) > 2 * HAND_OFF else stretch


def _joins(run: Run, stretch: Sequence[Run]) -> bool:
    return not any(_writes_into(run, other) or _writes_into(other, run) for other in stretch)


def _writes_into(writer: Run, other: Run) -> bool:
    written = [writer.slots[value].buffer for value in writer.fusion.results]
    return any(_overlap(buffer, slot.buffer) for slot in other.slots.values() for buffer in written)


def _overlap(a: Buffer, b: Buffer) -> bool:
    if a.space is not b.space:
        return False
    return a.at < b.at + b.nbytes and b.at < a.at + a.nbytes if a.space is Space.ARENA else a.at == b.at


def bundle(launches: Sequence[s.Launch]) -> s.Launch:
    b = LoopBuilder()
    task = b.symbol(INDEX)
    buffers = tuple(dict.fromkeys(buffer for launch in launches for buffer in launch.buffers))
    parameter = {buffer: Buffer(Space.PARAMETER, at, buffer.nbytes) for at, buffer in enumerate(buffers)}
    for number, launch in enumerate(launches):
        with b.when(task.eq(number)):
            b.emit(s.Launch(launch.kernel, tuple(parameter[buffer] for buffer in launch.buffers)))
    local_bytes = max(launch.kernel.local_bytes for launch in launches)
    polls = any(launch.kernel.polls for launch in launches)
    kernel = s.Kernel(task, len(launches), True, False, len(buffers), local_bytes, b.body, polls)
    return s.Launch(kernel, buffers)
