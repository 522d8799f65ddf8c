"""Turns one fusion into one grid."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tensorweld.errors import LimitError
from tensorweld.ir.graph import Value
from tensorweld.kernels.frame import Window
from tensorweld.kernels.gpu.folds import emit_fold, emit_scan
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.gpu.grid import Grid
from tensorweld.kernels.gpu.maps import copy_box, emit_map
from tensorweld.kernels.gpu.products import emit_product
from tensorweld.kernels.gpu.scatters import emit_scatter
from tensorweld.kernels.gpu.sorts import emit_sort
from tensorweld.memory.buffer import Buffer, Space
from tensorweld.plan.bounds import Reaches
from tensorweld.plan.gpu.blocks import Block, Held, is_spread
from tensorweld.plan.index import ZERO, Index, Indices, unflatten
from tensorweld.plan.nest import Pattern
from tensorweld.plan.steps import Fusion, Stage
from tensorweld.target.gpu import Gpu, in_vectors

_EMITTERS: Mapping[Pattern, Callable[[GridFrame, Stage], None]] = {
    Pattern.MAP: emit_map,
    Pattern.UPDATE: emit_map,
    Pattern.SCATTER: emit_scatter,
    Pattern.FOLD: emit_fold,
    Pattern.PRODUCT: emit_product,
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
    block, tiles = Block(fusion.stages, Reaches(), gpu), math.prod(tile.extent for tile in fusion.tiles)
    spread = is_spread([stage.nest for stage in fusion.stages])
    frame = GridFrame(gpu, block.threads, None if spread else tiles)
    parameters = _open_parameters(frame, fusion)
    emit_tile(frame, fusion, block, frame.bind(frame.block, 0, tiles - 1))
    return frame.grid(parameters, block.shared_bytes, keeps_sums(fusion))


def emit_tile(frame: GridFrame, fusion: Fusion, block: Block, number: Index) -> None:
    """The frame has a window on each of the fusion's parameters."""
    numbers = unflatten(number, tuple(tile.extent for tile in fusion.tiles))
    for tile, each in zip(fusion.tiles, numbers, strict=True):
        frame.define(tile, frame.scalar(each))
    frame.windows.update((value, _shared(value, held)) for value, held in block.staged.items())
    for stage in fusion.stages:
        if stage is not fusion.stages[0]:
            frame.barrier()
        _emit_stage(frame, stage, block)


def keeps_sums(fusion: Fusion) -> bool:
    return any(stage.nest.pattern is Pattern.PRODUCT for stage in fusion.stages)


def _open_parameters(frame: GridFrame, fusion: Fusion) -> int:
    offsets = crowded(fusion, frame.gpu)
    apart = [value for value in fusion.parameters if value not in offsets]
    for at, value in enumerate(apart):
        buffer = Buffer(Space.PARAMETER, at, value.type.nbytes)
        frame.windows[value] = Window(buffer, (ZERO,) * value.rank, value.shape)
    for value, offset in offsets.items():
        buffer = Buffer(Space.PARAMETER, len(apart), offset + value.type.nbytes)
        frame.windows[value] = _Crowded(
            buffer, (ZERO,) * value.rank, value.shape, offset // value.dtype.itemsize
        )
    return len(apart) + bool(offsets)


def _shared(value: Value, held: Held) -> Window:
    buffer = Buffer(Space.SHARED, held.offset, math.prod(held.shape) * value.dtype.itemsize)
    return Window(buffer, tuple(span.start for span in held.box), held.shape)


def _emit_stage(frame: GridFrame, stage: Stage, block: Block) -> None:
    frame.epoch, frame.scratch_at, windows = frame.b.epoch(), block.scratch[stage], frame.windows
    if cached := block.cached[stage]:
        copies = {value: _shared(value, held) for value, held in cached.items()}
        for value, held in cached.items():
            copy_box(frame, value, held.box, copies[value])
        frame.barrier()
        frame.windows = windows | copies
    _EMITTERS[stage.nest.pattern](frame, stage)
    frame.windows = windows
