"""Runs small fusions, copies, loops and branches as one kernel of one block, with barriers between them.

A launch takes as long as some thousands of instructions, and asking the device for a loop's condition takes
several launches. What a loop writes stays in shared memory while there is room.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorweld.ir.types import DType, Kind
from tensorweld.kernels.frame import Window
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.gpu.grid import Grid
from tensorweld.kernels.gpu.kernel import emit_tile, keeps_sums
from tensorweld.kernels.loops.expr import Expr, constant, minimum
from tensorweld.memory.actions import Action, Branch, Loop, Move, Run, Slot, every_action
from tensorweld.memory.buffer import Buffer, Space
from tensorweld.plan.bounds import Reaches
from tensorweld.plan.gpu.blocks import Block, serial_threads
from tensorweld.plan.index import ZERO
from tensorweld.target.gpu import Gpu, in_vectors


class SerialKernel:
    """It takes a buffer for each of `slots`."""

    def __init__(self, actions: Sequence[Action], gpu: Gpu) -> None:
        self._actions, self._gpu = actions, gpu
        self.slots = slots_of(actions)
        self._fusions = [x.fusion for x in every_action(actions) if isinstance(x, Run)]
        moved = [x.source.nbytes // 8 for x in every_action(actions) if isinstance(x, Move)]
        self._threads = serial_threads(
            [s for x in self._fusions for s in x.stages], gpu, max(moved, default=1)
        )
        self._blocks = {x: Block(x.stages, Reaches(), gpu, self._threads) for x in self._fusions}
        self._scratch_bytes = max((block.shared_bytes for block in self._blocks.values()), default=0)

    @property
    def fits(self) -> bool:
        return len(self.slots) < self._gpu.max_parameters and self._scratch_bytes <= self._gpu.shared_bytes

    def grid(self, most_steps: int | None = None) -> Grid:
        """With `most_steps`, the one action is a loop that pauses after so many, and can be launched again.

        A last buffer then gets a byte that says whether it paused.
        """
        self._frame = frame = GridFrame(self._gpu, self._threads, 1)
        self._buffers = {slot: Buffer(Space.PARAMETER, at, slot.nbytes) for at, slot in enumerate(self.slots)}
        self._shared_bytes = self._scratch_bytes
        for action in self._actions:
            if isinstance(action, Loop):
                with self._in_shared_memory(action):
                    self._loop(action, most_steps)
            else:
                self._emit([action])
        parameters = len(self.slots) + (most_steps is not None)
        return frame.grid(parameters, self._shared_bytes, any(map(keeps_sums, self._fusions)))

    def _emit(self, actions: Sequence[Action]) -> None:
        for action in actions:
            match action:
                case Run(fusion) if any(value.type.size for value in fusion.results):
                    self._run(action)
                case Move(source, destination):
                    self._copy(self._buffers[source.root], self._buffers[destination.root])
                    self._frame.barrier()
                case Loop():
                    self._loop(action)
                case Branch(_, index, branches):
                    chosen = minimum(self._read(index), len(branches) - 1)
                    for number, branch in enumerate(branches):
                        with self._frame.only_if(chosen.eq(number)):
                            self._emit(branch)

    def _run(self, run: Run) -> None:
        frame, fusion = self._frame, run.fusion
        frame.windows = {
            value: Window(self._buffers[slot.root], (ZERO,) * value.rank, value.shape)
            for value, slot in run.slots.items()
        }
        for tile in frame.count(math.prod(tile.extent for tile in fusion.tiles)):
            emit_tile(frame, fusion, self._blocks[fusion], tile)
            frame.barrier()

    def _copy(self, source: Buffer, destination: Buffer) -> None:
        frame, word = self._frame, DType.sized(Kind.UNSIGNED, 8 * math.gcd(source.nbytes, 8))
        for at in map(frame.scalar, frame.deal(source.nbytes // word.itemsize)):
            frame.b.store(destination, at, frame.b.load(source, word, at))

    def _read(self, slot: Slot) -> Expr:
        """The same in every thread, since none can go on to overwrite it until all have read it."""
        word = DType.sized(Kind.UNSIGNED, 8 * slot.nbytes)
        number = self._frame.b.load(self._buffers[slot.root], word, 0)
        self._frame.barrier()
        return number

    def _loop(self, loop: Loop, most_steps: int | None = None) -> None:
        frame, b = self._frame, self._frame.b
        steps = b.variable(constant(0, DType.I32))
        with b.repeat():
            self._emit(loop.condition)
            b.break_if(self._read(loop.flag).eq(0))
            self._emit(loop.body)
            if most_steps is not None:
                b.set(steps, b.get(steps) + 1)
                b.break_if(b.get(steps).eq(most_steps))
        if most_steps is not None:
            paused = b.get(steps).eq(most_steps).cast(DType.U8)
            b.store(Buffer(Space.PARAMETER, len(self.slots), 1), 0, paused, frame.thread.eq(0))

    @contextmanager
    def _in_shared_memory(self, loop: Loop) -> Iterator[None]:
        """What it only reads stays in the first-level cache anyway, but a store goes through that."""
        outside, end, inside = self._buffers, self._scratch_bytes, {}
        for slot in sorted(_written([loop]), key=lambda slot: slot.nbytes):
            if slot.nbytes and end + in_vectors(slot.nbytes) <= self._gpu.shared_bytes:
                inside[slot], end = Buffer(Space.SHARED, end, slot.nbytes), end + in_vectors(slot.nbytes)
        self._shared_bytes = max(self._shared_bytes, end)
        carries = [slot.root for slot in loop.carries if slot.root in inside]
        for slot in carries:
            self._copy(outside[slot], inside[slot])
        self._frame.barrier()
        self._buffers = outside | inside
        yield
        self._buffers = outside
        for slot in carries:
            self._copy(inside[slot], outside[slot])
        self._frame.barrier()


def slots_of(actions: Sequence[Action]) -> list[Slot]:
    slots: list[Slot] = []
    for action in every_action(actions):
        match action:
            case Run():
                slots += action.slots.values()
            case Move(source, destination):
                slots += source, destination
            case Loop(flag=slot) | Branch(index=slot):
                slots.append(slot)
    return list(dict.fromkeys(slot.root for slot in slots))


def _written(actions: Sequence[Action]) -> list[Slot]:
    slots: list[Slot] = []
    for action in every_action(actions):
        if isinstance(action, Run):
            slots += (action.slots[value] for value in action.fusion.results)
        elif isinstance(action, Move):
            slots.append(action.destination)
    return list(dict.fromkeys(slot.root for slot in slots))
