"""Writes a plan's actions as a script, with one kernel for all the fusions that have the same signature."""

from collections.abc import Hashable, Iterator, Sequence

from tensorweld.kernels.gpu.grid import Grid
from tensorweld.kernels.gpu.kernel import build_grid, crowded
from tensorweld.memory.actions import Action, Branch, Loop, Move, Run
from tensorweld.memory.alternation import halves
from tensorweld.memory.arena import Layout
from tensorweld.memory.buffer import Buffer, Space, aligned
from tensorweld.passes.counted import step_count
from tensorweld.plan.signature import kernel_signature
from tensorweld.plan.steps import Fusion
from tensorweld.runtime.gpu.script import Case, Copy, Function, Launch, Repeat, Script, Step, While
from tensorweld.target.gpu import Gpu


class ScriptWriter:
    def __init__(self, layout: Layout, gpu: Gpu) -> None:
        self._gpu = gpu
        self._spare_at = aligned(layout.arena_bytes)  # Where operands that are too many are brought together.
        self._arena_bytes = layout.arena_bytes
        self._by_signature: dict[Hashable, Function] = {}
        self.written: dict[int, list[Launch | Copy]] = {}  # By the `id` of a Run or Move.
        self.grids: dict[str, Grid] = {}
        steps = self._block(layout.actions)
        self.script = Script(tuple(self._by_signature.values()), steps, self._arena_bytes)

    def _block(self, actions: Sequence[Action]) -> tuple[Step, ...]:
        return tuple(step for action in actions for step in self._steps(action))

    def _steps(self, action: Action) -> Iterator[Step]:
        match action:
            case Run(fusion) if any(value.type.size for value in fusion.results):
                yield from self.written.setdefault(
                    id(action), list(self._launch(action, self._function(fusion)))
                )
            case Move(source, destination) if source.nbytes:
                yield from self.written.setdefault(id(action), [Copy(source.buffer, destination.buffer)])
            case Loop():
                yield from self._loop(action)
            case Branch(_, index, branches):
                yield Case(index.buffer, tuple(map(self._block, branches)))

    def _function(self, fusion: Fusion) -> Function:
        signature = kernel_signature(fusion)
        if signature not in self._by_signature:
            name = f"{fusion.stages[-1].nest.pattern.name.lower()}{len(self.grids)}"
            grid = self.grids[name] = build_grid(fusion, self._gpu)
            self._by_signature[signature] = Function(name, grid.blocks, grid.threads, grid.shared_bytes)
        return self._by_signature[signature]

    def _launch(self, run: Run, function: Function) -> Iterator[Launch | Copy]:
        offsets = crowded(run.fusion, self._gpu)
        buffers = [run.slots[value].buffer for value in run.fusion.parameters if value not in offsets]
        for value, offset in offsets.items():
            if nbytes := value.type.nbytes:
                yield Copy(run.slots[value].buffer, Buffer(Space.ARENA, self._spare_at + offset, nbytes))
        if offsets:
            nbytes = max(offset + value.type.nbytes for value, offset in offsets.items())
            self._arena_bytes = max(self._arena_bytes, self._spare_at + nbytes)
            buffers.append(Buffer(Space.ARENA, self._spare_at, nbytes))
        yield Launch(function, tuple(buffers))

    def _loop(self, loop: Loop) -> Iterator[Step]:
        """Only a loop that is not counted makes the host wait for the device at each step."""
        if (count := step_count(loop.node)) is None:
            yield While(self._block(loop.condition), loop.flag.buffer, self._block(loop.body))
        elif (alternating := halves(loop)) is None:
            yield Repeat(count, self._block(loop.body))
        else:
            first, second, saved = map(self._block, alternating)
            yield Repeat(count // 2, first + second)
            yield from (first + saved) * (count % 2)
