"""The loop IR of a whole program: launches and copies inside its loops and branches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorweld.ir import ops
from tensorweld.ir.types import DType, Kind
from tensorweld.kernels.bundles import bundle, bundled
from tensorweld.kernels.kernel import Kernels
from tensorweld.kernels.loops import statements as s
from tensorweld.kernels.loops.builder import LoopBuilder
from tensorweld.kernels.loops.expr import constant, minimum
from tensorweld.kernels.polls import LONG_CYCLES
from tensorweld.memory.actions import Action, Branch, Loop, Move, Post, Run
from tensorweld.target.cpu import Target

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
