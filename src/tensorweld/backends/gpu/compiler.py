"""Runs the stages from a graph to a GPU's source and script."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorweld.analysis.trip_counts import step_count
from tensorweld.backends.gpu.costs import MOST_SERIAL_STEPS, serial_copy_cycles
from tensorweld.backends.gpu.kernels.context import Grid
from tensorweld.backends.gpu.kernels.kernel import SerialKernel, build_grid, crowded
from tensorweld.backends.gpu.lowering import lower
from tensorweld.backends.gpu.planner import make_plan
from tensorweld.backends.gpu.render import render
from tensorweld.backends.gpu.runtime.script import Case, Copy, Function, Launch, Repeat, Script, Step, While
from tensorweld.backends.gpu.target import Gpu
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph
from tensorweld.ir.ops.effects import refuse_custom_calls
from tensorweld.passes.pipeline import prepare_with
from tensorweld.passes.rewrite import expand_ops
from tensorweld.runtime.options import Options
from tensorweld.schedule.actions import Action, Branch, Loop, Move, Run, Slot, every_action, halves
from tensorweld.schedule.arena import Layout, assign_memory
from tensorweld.schedule.buffer import Buffer, Space, aligned
from tensorweld.schedule.order import reorder
from tensorweld.schedule.plan import Plan
from tensorweld.schedule.signature import kernel_signature

_LONGEST_CYCLES = 2e7  # Of a serial kernel. Ctrl-C cannot stop one, and a display's driver ends a long one.
_MOST_IN_A_ROW = 24  # Actions outside a loop. Longer kernels save little more, and compile slowly.


@dataclass(frozen=True, slots=True)
class GpuCode:
    """What each stage made of a graph."""

    plan: Plan
    layout: Layout
    written: Mapping[int, Sequence[Launch | Copy]]  # What each action of the layout became, by its `id`.
    grids: Mapping[str, Grid]
    script: Script
    source: str


def compile_graph(graph: Graph, gpu: Gpu, options: Options | None = None) -> GpuCode:
    options = options or Options(threads=1)
    progress, observe = options.progress, options.observe
    refuse_custom_calls(graph, f"the {gpu.dialect} back end")
    progress("optimising")
    graph = prepare_with(
        graph, lambda x: lower(expand_ops(x, ops.For), gpu, options.tf32), observe, options.exact
    )
    progress("planning kernels")
    plan = reorder(make_plan(graph, gpu, options.tuning, options.aliases))
    observe("plan", plan)
    layout = assign_memory(plan)
    observe("buffers", layout)
    progress("generating loops")
    writer = ScriptWriter(layout, gpu)
    source = render(writer.grids, gpu)
    observe(gpu.dialect, source)
    return GpuCode(plan, layout, writer.written, writer.grids, writer.script, source)


class ScriptWriter:
    """Writes a plan's actions as a script, with one kernel for all that have the same signature.

    A parallel fusion is a kernel. The small actions between those run in one block, as many as can in one
    kernel.
    """

    def __init__(self, layout: Layout, gpu: Gpu) -> None:
        self._gpu = gpu
        self._spare_at = aligned(layout.arena_bytes)  # For what a launch needs beyond the plan's slots.
        self._arena_bytes = layout.arena_bytes
        self._by_signature: dict[Hashable, Function] = {}
        self.written: dict[int, list[Launch | Copy]] = {}  # By the `id` of a Run or Move.
        self.grids: dict[str, Grid] = {}
        steps = self._block(layout.actions)
        self.script = Script(tuple(self._by_signature.values()), steps, self._arena_bytes)

    def _block(self, actions: Sequence[Action]) -> tuple[Step, ...]:
        steps: list[Step] = []
        for is_brief, group in itertools.groupby(actions, self._is_brief):
            while row := list(itertools.islice(group, _MOST_IN_A_ROW if is_brief else 1)):
                steps += self._together(row) if is_brief else self._alone(row[0])
        return tuple(steps)

    def _is_brief(self, action: Action) -> bool:
        can_run = self._gpu.has_serial_loops or isinstance(action, Run | Move)
        return can_run and _cycles([action]) <= _LONGEST_CYCLES

    def _together(self, actions: Sequence[Action]) -> list[Step]:
        if len(actions) == 1 and isinstance(actions[0], Move):
            return list(self._alone(actions[0]))
        if (kernel := SerialKernel(actions, self._gpu)).fits:
            return [self._serial(actions, kernel)]
        if len(actions) == 1:
            return list(self._alone(actions[0]))
        return self._together(actions[: len(actions) // 2]) + self._together(actions[len(actions) // 2 :])

    def _alone(self, action: Action) -> Iterator[Step]:
        match action:
            case Run(fusion) if any(value.type.size for value in fusion.results):
                yield from self.written.setdefault(id(action), list(self._launch(action)))
            case Move(source, destination) if source.nbytes:
                yield from self.written.setdefault(id(action), [Copy(source.buffer, destination.buffer)])
            case Loop():
                yield from self._loop_on_device(action) or self._loop_on_host(action)
            case Branch(_, index, branches):
                yield Case(index.buffer, tuple(map(self._block, branches)))

    def _function(self, signature: Hashable, kind: str, build: Callable[[], Grid]) -> Function:
        if signature not in self._by_signature:
            name = f"{kind}{len(self.grids)}"
            grid = self.grids[name] = build()
            self._by_signature[signature] = Function(name, grid.blocks, grid.threads, grid.shared_bytes)
        return self._by_signature[signature]

    def _spare(self, offset: int, nbytes: int) -> Buffer:
        self._arena_bytes = max(self._arena_bytes, self._spare_at + offset + nbytes)
        return Buffer(Space.ARENA, self._spare_at + offset, nbytes)

    def _launch(self, run: Run) -> Iterator[Launch | Copy]:
        fusion, offsets = run.fusion, crowded(run.fusion, self._gpu)
        buffers = [run.slots[value].buffer for value in fusion.parameters if value not in offsets]
        for value, offset in offsets.items():
            if nbytes := value.type.nbytes:
                yield Copy(run.slots[value].buffer, self._spare(offset, nbytes))
        if offsets:
            buffers.append(self._spare(0, max(at + value.type.nbytes for value, at in offsets.items())))
        kind = fusion.stages[-1].nest.pattern.name.lower()
        function = self._function(kernel_signature(fusion), kind, lambda: build_grid(fusion, self._gpu))
        yield Launch(function, tuple(buffers))

    def _serial(
        self, actions: Sequence[Action], kernel: SerialKernel, most_steps: int | None = None
    ) -> Launch:
        signature = _signature(actions, {slot: at for at, slot in enumerate(kernel.slots)}), most_steps
        buffers = [slot.buffer for slot in kernel.slots] + ([self._spare(0, 1)] if most_steps else [])
        launch = Launch(self._function(signature, "serial", lambda: kernel.grid(most_steps)), tuple(buffers))
        self.written.update((id(x), [launch]) for x in every_action(actions) if isinstance(x, Run | Move))
        return launch

    def _loop_on_device(self, loop: Loop) -> list[Step]:
        """One that may be long takes some of its steps in each launch. Empty if its steps are not small."""
        cycles = _step_cycles(loop) if self._gpu.has_serial_loops else math.inf
        if cycles > _LONGEST_CYCLES or not (kernel := SerialKernel([loop], self._gpu)).fits:
            return []
        most_steps = int(_LONGEST_CYCLES // max(1, cycles))
        launch = self._serial([loop], kernel, most_steps)
        if (count := step_count(loop.node)) is None:
            return [While((launch,), launch.buffers[-1], ())]
        return [Repeat(-(-count // most_steps), (launch,))]

    def _loop_on_host(self, loop: Loop) -> Iterator[Step]:
        """Only a loop that is not counted makes the host wait for the device at each step."""
        if (count := step_count(loop.node)) is None:
            yield While(self._block(loop.condition), loop.flag.buffer, self._block(loop.body))
        elif (alternating := halves(loop)) is None:
            yield Repeat(count, self._block(loop.body))
        else:
            first, second, saved = alternating
            yield Repeat(count // 2, self._block(first + second))
            yield from self._block(first + saved) if count % 2 else ()


def _cycles(actions: Sequence[Action]) -> float:
    """In one block. They are infinite for what should not run there, or may not end."""
    total = 0.0
    for action in actions:
        match action:
            case Run(fusion) if not fusion.parallel:
                total += fusion.cycles
            case Move(source):
                total += serial_copy_cycles(source.nbytes)
            case Loop(node) if (count := step_count(node)) is not None:
                total += max(1, count) * _step_cycles(action)
            case Branch(_, _, branches):
                total += max(map(_cycles, branches))
            case _:
                return math.inf
    return total


def _step_cycles(loop: Loop) -> float:
    is_short = sum(isinstance(x, Run) for x in every_action([loop])) <= 2 * MOST_SERIAL_STEPS
    return _cycles(loop.condition) + _cycles(loop.body) if is_short else math.inf


def _signature(actions: Sequence[Action], numbers: dict[Slot, int]) -> Hashable:
    def slots(*some: Slot) -> Hashable:
        return tuple((numbers.get(slot.root), slot.nbytes) for slot in some)

    def parts(action: Action) -> Iterator[Hashable]:
        match action:
            case Run(fusion):
                yield kernel_signature(fusion), slots(*action.slots.values())
            case Move(source, destination):
                yield slots(source, destination)
            case Loop(_, condition, flag, body, carries):
                yield _signature(condition, numbers), slots(flag, *carries), _signature(body, numbers)
            case Branch(_, index, branches):
                yield slots(index), *(_signature(branch, numbers) for branch in branches)

    return tuple([(type(action).__name__, *parts(action)) for action in actions])
