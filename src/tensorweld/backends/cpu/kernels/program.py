"""The loop IR of a whole program: launches and copies inside its loops and branches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensorweld.backends.cpu.costs import HAND_OFF
from tensorweld.backends.cpu.kernels.kernel import Kernels
from tensorweld.backends.cpu.kernels.polls import LONG_CYCLES
from tensorweld.codegen import statements as s
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import INDEX, constant, minimum
from tensorweld.ir import ops
from tensorweld.ir.types import DType, Kind
from tensorweld.schedule.actions import Action, Branch, Loop, Move, Post, Run
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.target import Target

# Lets independent kernels that are each too small for threads share one launch, a task apiece.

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


_MAX_INLINED = 64  # Kernels, and only in loops: LLVM is slow on one huge function.
_EXCHANGE_CYCLES = 50_000  # It may wait for another rank, and so a call must not keep the GIL.
_POLL_CYCLES = 2_000_000  # Estimated work between two looks for an interrupt.


@dataclass(frozen=True, slots=True)
class Code:
    body: s.Block
    local_bytes: int  # What each thread needs.
    parallel: bool
    cycles: float  # An estimate; infinite if there is a loop.


def build_program(
    actions: Sequence[Action], target: Target, bundles: bool = True, polls: bool = True
) -> Code:
    writer = _Writer(target, bundles, polls)
    cycles = writer.write(actions)
    return Code(writer.b.body, writer.local_bytes, writer.parallel, float("inf") if writer.loops else cycles)


class _Writer:
    def __init__(self, target: Target, bundles: bool, polls: bool = True) -> None:
        self._bundles = bundles
        self._polls = polls
        self.b = LoopBuilder()
        self.local_bytes = 0
        self.parallel = self.loops = False
        self._kernels = Kernels(target, polls)
        self._outlined: dict[s.Kernel, s.Kernel] = {}
        self._depth = self._inlined = 0
        self._until_poll = self.b.variable(constant(_POLL_CYCLES))

    def write(self, actions: Sequence[Action]) -> float:
        """Returns their cycles, without the steps of their loops, which count for themselves."""
        cycles = polled_at = 0.0
        for action in bundled(actions) if self._bundles else actions:
            match action:
                case Run(fusion):
                    self._launch(self._kernel(action))
                    cycles += fusion.cycles
                case list():
                    self._launch(bundle([self._kernel(run) for run in action]))
                    cycles += sum(run.fusion.cycles for run in action)
                case Move(source, destination) if source.nbytes:
                    self.b.emit(s.Copy(source.buffer, destination.buffer, self._polls))
                    cycles += source.nbytes / 8
                case Post():
                    self._communicate(action)
                    cycles += action.received.nbytes + _EXCHANGE_CYCLES
                case Loop():
                    cycles += self._loop(action)
                case Branch():
                    cycles += self._branch(action)
            if self._polls and cycles - polled_at >= LONG_CYCLES:
                self.b.emit(s.Poll())
                polled_at = cycles
        return cycles

    def _kernel(self, run: Run) -> s.Launch:
        buffers = tuple(run.slots[value].buffer for value in run.fusion.parameters)
        return s.Launch(self._kernels.of(run.fusion), buffers)

    def _launch(self, launch: s.Launch) -> None:
        kernel = launch.kernel
        if kernel.inline and self._depth and self._inlined < _MAX_INLINED:
            self._inlined += 1
        elif kernel.inline:
            kernel = self._outlined.setdefault(kernel, replace(kernel, inline=False))
        self.local_bytes = max(self.local_bytes, kernel.local_bytes)
        self.parallel |= kernel.parallel
        self.b.emit(s.Launch(kernel, launch.buffers))
        if kernel.polls:
            self.b.emit(s.Poll())

    def _communicate(self, post: Post) -> None:
        op, buffers = post.node.op, (x.buffer for x in (post.sent, post.received, post.peers, post.token))
        assert isinstance(op, ops.Exchange)
        row_bytes, peers = post.received.nbytes // op.receives, post.node.operands[2].shape[1]
        sent, received, table, rank = buffers
        numbers = op.receives, peers, row_bytes, row_bytes * op.deals, op.tag
        self.b.emit(s.Communicate(sent, received, table, rank, numbers))

    def _loop(self, loop: Loop) -> float:
        """Returns the cycles of the last test of the condition, which no step of the loop counts."""
        b, self.loops = self.b, True
        self._depth += 1
        with b.repeat():
            testing = self.write(loop.condition)
            b.break_if(b.load(loop.flag.buffer, DType.U8, 0).eq(0))
            cycles = testing + self.write(loop.body)
            if self._polls:
                self._poll_when_due(cycles)
        self._depth -= 1
        return testing

    def _poll_when_due(self, cycles: float) -> None:
        b = self.b
        b.set(self._until_poll, b.get(self._until_poll) - min(int(cycles) + 10, _POLL_CYCLES))
        with b.when(b.get(self._until_poll) <= 0):
            b.emit(s.Poll())
            b.set(self._until_poll, constant(_POLL_CYCLES))

    def _branch(self, branch: Branch) -> float:
        # Read as unsigned, a negative index is past the end too.
        dtype = DType.sized(Kind.UNSIGNED, 8 * branch.index.nbytes)
        index = minimum(self.b.load(branch.index.buffer, dtype, 0), len(branch.branches) - 1)
        cycles = 0.0
        for number, actions in enumerate(branch.branches):
            with self.b.when(index.eq(number)):
                cycles = max(cycles, self.write(actions))
        return cycles
