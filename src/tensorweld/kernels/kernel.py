"""Turns one fusion into one kernel."""

import math
from collections.abc import Callable, Mapping, Sequence

from tensorweld.ir.graph import Value
from tensorweld.kernels.frame import Frame, Window
from tensorweld.kernels.loops.expr import INDEX
from tensorweld.kernels.loops.statements import Kernel
from tensorweld.kernels.nests.fold import emit_fold
from tensorweld.kernels.nests.matmul import emit_matmul
from tensorweld.kernels.nests.scan import emit_scan
from tensorweld.kernels.nests.sort import emit_ranking, emit_sort
from tensorweld.kernels.nests.store import emit_map, emit_scatter
from tensorweld.memory.buffer import Buffer, Space
from tensorweld.plan.index import ZERO
from tensorweld.plan.nest import Pattern
from tensorweld.plan.steps import Fusion, Stage
from tensorweld.target.cpu import Target

_EMITTERS: Mapping[Pattern, Callable[[Frame, Stage], None]] = {
    Pattern.MAP: emit_map,
    Pattern.UPDATE: emit_map,
    Pattern.SCATTER: emit_scatter,
    Pattern.FOLD: emit_fold,
    Pattern.MATMUL: emit_matmul,
    Pattern.SCAN: emit_scan,
    Pattern.RANK: emit_ranking,
    Pattern.SORT: emit_sort,
}
_TINY = 16  # Points in a nest. Up to here a kernel is inlined, so that its values can stay in registers.


def build_kernel(fusion: Fusion, parameters: Sequence[Value], target: Target) -> Kernel:
    frame = Frame(target)
    for at, value in enumerate(parameters):
        buffer = Buffer(Space.PARAMETER, at, value.type.nbytes)
        frame.windows[value] = Window(buffer, (ZERO,) * value.rank, value.shape)
    task, tasks = frame.b.symbol(INDEX), 1
    for tile in reversed(fusion.tiles):
        frame.define(tile, task / tasks % tile.extent)
        tasks *= tile.extent
    for stage in fusion.stages:
        if stage.staged is not None:
            origin, shape = (
                tuple(span.start for span in stage.staged),
                tuple(span.extent for span in stage.staged),
            )
            for value in stage.nest.results:
                buffer = frame.b.allocate(math.prod(shape) * value.dtype.itemsize)
                frame.windows[value] = Window(buffer, origin, shape)
        frame.epoch = frame.b.epoch()
        _EMITTERS[stage.nest.pattern](frame, stage)
    tiny = all(math.prod(var.extent for var in stage.nest.variables) <= _TINY for stage in fusion.stages)
    inline = tiny and not fusion.parallel
    return Kernel(task, tasks, fusion.parallel, inline, len(parameters), frame.b.local_bytes, frame.b.body)
