"""The loop IR of a whole program: launches and copies inside its loops and branches."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorweld.ir.types import DType
from tensorweld.kernels.kernel import build_kernel
from tensorweld.kernels.loops import statements as s
from tensorweld.kernels.loops.builder import LoopBuilder
from tensorweld.kernels.loops.expr import constant, minimum
from tensorweld.memory.actions import Action, Branch, Loop, Move, Run
from tensorweld.plan.steps import Fusion
from tensorweld.target.cpu import Target

_POLL_CYCLES = 2_000_000  # Estimated work between two looks for an interrupt.


@dataclass(frozen=True, slots=True)
class Code:
    body: s.Block
    local_bytes: int  # What each thread needs.
    parallel: bool
    cycles: float  # An estimate; infinite if there is a loop.


def build_program(actions: Sequence[Action], target: Target) -> Code:
    writer = _Writer(target)
    cycles = writer.write(actions)
    local_bytes = max((kernel.local_bytes for kernel in writer.kernels.values()), default=0)
    parallel = any(kernel.parallel for kernel in writer.kernels.values())
    return Code(writer.b.body, local_bytes, parallel, float("inf") if writer.loops else cycles)


class _Writer:
    def __init__(self, target: Target) -> None:
        self.b = LoopBuilder()
        self.kernels: dict[Fusion, s.Kernel] = {}
        self.loops = False
        self._target = target
        self._until_poll = self.b.variable(constant(_POLL_CYCLES))

    def write(self, actions: Sequence[Action]) -> float:
        """Returns the cycles that the actions take, without their loops, which count for themselves."""
        cycles = 0.0
        for action in actions:
            match action:
                case Run(fusion, slots):
                    if fusion not in self.kernels:  # Under a memory limit, a kernel may run again.
                        self.kernels[fusion] = build_kernel(fusion, list(slots), self._target)
                    self.b.emit(s.Launch(self.kernels[fusion], tuple(slot.buffer for slot in slots.values())))
                    cycles += fusion.cycles
                case Move(source, destination) if source.nbytes:
                    self.b.emit(s.Copy(source.buffer, destination.buffer))
                    cycles += source.nbytes / 8
                case Loop():
                    self._loop(action)
                case Branch():
                    cycles += self._branch(action)
        return cycles

    def _loop(self, loop: Loop) -> None:
        b, self.loops = self.b, True
        with b.repeat():
            cycles = self.write(loop.condition)
            b.break_if(b.load(loop.flag.buffer, DType.U8, 0).eq(0))
            cycles += self.write(loop.body)
            b.set(self._until_poll, b.get(self._until_poll) - min(int(cycles) + 10, _POLL_CYCLES))
            with b.when(b.get(self._until_poll) <= 0):
                b.emit(s.Poll())
                b.set(self._until_poll, constant(_POLL_CYCLES))

    def _branch(self, branch: Branch) -> float:
        # Read as unsigned, a negative index is past the end too.
        index = minimum(self.b.load(branch.index.buffer, DType.U32, 0), len(branch.branches) - 1)
        cycles = 0.0
        for number, actions in enumerate(branch.branches):
            with self.b.when(index.eq(number)):
                cycles = max(cycles, self.write(actions))
        return cycles
