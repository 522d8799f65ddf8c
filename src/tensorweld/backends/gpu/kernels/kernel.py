"""Turns a fusion, or a row of small actions, into one grid."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensorweld.backends.gpu.blocks import Block, Held, is_spread, serial_threads
from tensorweld.backends.gpu.kernels.context import GpuContext, Grid
from tensorweld.backends.gpu.kernels.maps import copy_box, emit_map, emit_scatter
from tensorweld.backends.gpu.kernels.matmul import emit_product
from tensorweld.backends.gpu.kernels.reductions import emit_reduction, emit_scan, emit_sort
from tensorweld.backends.gpu.target import Gpu, in_vectors
from tensorweld.codegen.context import Window
from tensorweld.codegen.expr import Expr, constant, minimum
from tensorweld.errors import LimitError
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, Kind
from tensorweld.schedule.actions import Action, Branch, Loop, Move, Run, Slot, every_action
from tensorweld.schedule.bounds import Reaches
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.schedule.index import ZERO, Index, Indices, unflatten
from tensorweld.schedule.nest import Pattern
from tensorweld.schedule.plan import Fusion, Stage

_EMITTERS: Mapping[Pattern, Callable[[GpuContext, Stage], None]] = {
    Pattern.MAP: emit_map,
    Pattern.UPDATE: emit_map,
    Pattern.SCATTER: emit_scatter,
    Pattern.REDUCE: emit_reduction,
    Pattern.GPU_MATMUL: emit_product,
    Pattern.SCAN: emit_scan,
    Pattern.SORT: emit_sort,
}


@dataclass(frozen=True, slots=True)
class _Crowded(Window):
    """One of several values in a buffer."""

    first: int

    def address(self, at: Indices) -> Index:
        return Window.address(self, at) + self.first


def crowded(fusion: Fusion, gpu: Gpu) -> dict[Value, int]:
    """A kernel takes only so many buffers. These operands are copied to these offsets in one last buffer."""
    excess = len(fusion.parameters) - gpu.max_parameters
    if excess <= 0:
        return {}
    if excess >= len(fusion.reads):
        raise LimitError(
            f"this op has {len(fusion.results)} results, but a kernel takes {gpu.max_parameters} buffers",
            where=fusion.stages[-1].nest.node.where,
            fix='split it into several, or use backend="cpu"',
        )
    offsets, end = {}, 0
    for value in sorted(fusion.reads, key=lambda value: value.type.nbytes)[: excess + 1]:
        offsets[value], end = end, end + in_vectors(value.type.nbytes)
    return offsets


def build_grid(fusion: Fusion, gpu: Gpu) -> Grid:
    """Its parameters are `fusion.parameters` that are not `crowded`, and then any buffer for those."""
    block, tiles = Block(fusion.stages, Reaches(), gpu), fusion.tasks
    spread = is_spread([stage.nest for stage in fusion.stages])
    ctx = GpuContext(gpu, block.threads, None if spread else tiles)
    parameters = _open_parameters(ctx, fusion)
    emit_tile(ctx, fusion, block, ctx.bind(ctx.block, 0, tiles - 1))
    return ctx.grid(parameters, block.shared_bytes, keeps_sums(fusion))


def emit_tile(ctx: GpuContext, fusion: Fusion, block: Block, number: Index) -> None:
    """The context has a window on each of the fusion's parameters."""
    numbers = unflatten(number, tuple(tile.extent for tile in fusion.tiles))
    for tile, each in zip(fusion.tiles, numbers, strict=True):
        ctx.define(tile, ctx.scalar(each))
    ctx.windows.update((value, _shared(value, held)) for value, held in block.staged.items())
    for stage in fusion.stages:
        if stage is not fusion.stages[0]:
            ctx.barrier()
        _emit_stage(ctx, stage, block)


def keeps_sums(fusion: Fusion) -> bool:
    return any(stage.nest.pattern is Pattern.GPU_MATMUL for stage in fusion.stages)


def _open_parameters(ctx: GpuContext, fusion: Fusion) -> int:
    offsets = crowded(fusion, ctx.gpu)
    apart = [value for value in fusion.parameters if value not in offsets]
    for at, value in enumerate(apart):
        buffer = Buffer(Space.PARAMETER, at, value.type.nbytes)
        ctx.windows[value] = Window(buffer, (ZERO,) * value.rank, value.shape)
    for value, offset in offsets.items():
        buffer = Buffer(Space.PARAMETER, len(apart), offset + value.type.nbytes)
        ctx.windows[value] = _Crowded(
            buffer, (ZERO,) * value.rank, value.shape, offset // value.dtype.itemsize
        )
    return len(apart) + bool(offsets)


def _shared(value: Value, held: Held) -> Window:
    buffer = Buffer(Space.SHARED, held.offset, math.prod(held.shape) * value.dtype.itemsize)
    return Window(buffer, tuple(span.start for span in held.box), held.shape)


def _emit_stage(ctx: GpuContext, stage: Stage, block: Block) -> None:
    ctx.epoch, ctx.scratch_at, windows = ctx.b.epoch(), block.scratch[stage], ctx.windows
    if cached := block.cached[stage]:
        copies = {value: _shared(value, held) for value, held in cached.items()}
        for value, held in cached.items():
            copy_box(ctx, value, held.box, copies[value])
        ctx.barrier()
        ctx.windows = windows | copies
    _EMITTERS[stage.nest.pattern](ctx, stage)
    ctx.windows = windows


class SerialKernel:
    """Runs small fusions, copies, loops and branches as one kernel of one block, with barriers between them.

    A launch takes as long as some thousands of instructions, and asking the device for a loop's condition
    takes several launches. What a loop writes stays in shared memory while there is room.

    It takes a buffer for each of `slots`.
    """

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
        self._ctx = ctx = GpuContext(self._gpu, self._threads, 1)
        self._buffers = {slot: Buffer(Space.PARAMETER, at, slot.nbytes) for at, slot in enumerate(self.slots)}
        self._shared_bytes = self._scratch_bytes
        for action in self._actions:
            if isinstance(action, Loop):
                with self._in_shared_memory(action):
                    self._loop(action, most_steps)
            else:
                self._emit([action])
        parameters = len(self.slots) + (most_steps is not None)
        return ctx.grid(parameters, self._shared_bytes, any(map(keeps_sums, self._fusions)))

    def _emit(self, actions: Sequence[Action]) -> None:
        for action in actions:
            match action:
                case Run(fusion) if any(value.type.size for value in fusion.results):
                    self._run(action)
                case Move(source, destination):
                    self._copy(self._buffers[source.root], self._buffers[destination.root])
                    self._ctx.barrier()
                case Loop():
                    self._loop(action)
                case Branch(_, index, branches):
                    chosen = minimum(self._read(index), len(branches) - 1)
                    for number, branch in enumerate(branches):
                        with self._ctx.only_if(chosen.eq(number)):
                            self._emit(branch)

    def _run(self, run: Run) -> None:
        ctx, fusion = self._ctx, run.fusion
        ctx.windows = {
            value: Window(self._buffers[slot.root], (ZERO,) * value.rank, value.shape)
            for value, slot in run.slots.items()
        }
        for tile in ctx.count(fusion.tasks):
            emit_tile(ctx, fusion, self._blocks[fusion], tile)
            ctx.barrier()

    def _copy(self, source: Buffer, destination: Buffer) -> None:
        ctx, word = self._ctx, DType.sized(Kind.UNSIGNED, 8 * math.gcd(source.nbytes, 8))
        for at in map(ctx.scalar, ctx.deal(source.nbytes // word.itemsize)):
            ctx.b.store(destination, at, ctx.b.load(source, word, at))

    def _read(self, slot: Slot) -> Expr:
        """The same in every thread, since none can go on to overwrite it until all have read it."""
        word = DType.sized(Kind.UNSIGNED, 8 * slot.nbytes)
        number = self._ctx.b.load(self._buffers[slot.root], word, 0)
        self._ctx.barrier()
        return number

    def _loop(self, loop: Loop, most_steps: int | None = None) -> None:
        ctx, b = self._ctx, self._ctx.b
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
            b.store(Buffer(Space.PARAMETER, len(self.slots), 1), 0, paused, ctx.thread.eq(0))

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
        self._ctx.barrier()
        self._buffers = outside | inside
        yield
        self._buffers = outside
        for slot in carries:
            self._copy(inside[slot], outside[slot])
        self._ctx.barrier()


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
