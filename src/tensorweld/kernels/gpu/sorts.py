"""A bitonic network in shared memory."""

import itertools
from collections.abc import Iterator, Sequence

from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.kernels.elements import from_memory, memory_dtype
from tensorweld.kernels.formula import Formula, call_region
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.gpu.walk import Step, Walk
from tensorweld.kernels.loops.expr import lookup
from tensorweld.memory.buffer import Buffer
from tensorweld.plan.gpu.blocks import sorted_at_once
from tensorweld.plan.index import Index
from tensorweld.plan.nest import Nest
from tensorweld.plan.steps import Stage
from tensorweld.target.gpu import in_vectors


def emit_sort(frame: GridFrame, stage: Stage) -> None:
    nest = stage.nest
    rows, length = sorted_at_once(stage), nest.inner[0].extent
    walk, count = Walk.of(stage, nest.variables), rows * length
    spacing = 1 if nest.vector == nest.inner else rows  # Columns lie side by side, as they do in the tensor.
    sizes = [count * x.dtype.itemsize for x in nest.results]
    offsets = itertools.accumulate(map(in_vectors, sizes), initial=0)
    buffers = [frame.scratch(offset, size) for offset, size in zip(offsets, sizes, strict=False)]

    def elements(part: Index) -> Iterator[tuple[Index, Step, Formula]]:
        for place in frame.deal(count):
            step = walk.at(part * count + (place if spacing == 1 else place % rows * length + place // rows))
            with frame.guard(frame.holds(step.guards)):
                yield place, step, Formula(frame, step.points[0])

    for part in frame.count(-(-walk.size // count)):
        for place, step, formula in elements(part):
            for buffer, term in zip(buffers, nest.inputs, strict=True):
                frame.write(buffer, term.value.dtype, place, [formula.value(term)], step)
        frame.barrier()
        _network(frame, nest, buffers, count, spacing)
        for place, step, formula in elements(part):
            for buffer, result in zip(buffers, nest.results, strict=True):
                element = frame.read(buffer, result.dtype, place, step.points[0], frame.b.epoch())
                frame.store_lanes(result, formula.indices(nest.writes), [element], step)


def _network(frame: GridFrame, nest: Nest, buffers: Sequence[Buffer], count: int, spacing: int) -> None:
    """An element's partner differs from it in the bits of a mask. A merge starts with its mirror image."""
    b, op, dtypes = frame.b, nest.node.op, [x.dtype for x in nest.results]
    assert isinstance(op, ops.Bitonic)
    levels = nest.inner[0].extent.bit_length() - 1
    masks = [1 << k for k in reversed(range(levels))]
    if not op.merging:
        masks = [mask for k in range(levels) for mask in ((2 << k) - 1, *masks[levels - k :])]
    masks = [mask * spacing for mask in masks]
    below = [(1 << mask.bit_length() - 1) - 1 for mask in masks]
    for turn in frame.count(len(masks)):
        mask, low_bits = (lookup(table, DType.I32, frame.scalar(turn)) for table in (masks, below))
        for pair in map(frame.scalar, frame.deal(count // 2)):
            lower = pair + (pair & ~low_bits)
            places = lower ^ mask, lower
            held = [
                [b.load(buffer, memory_dtype(dtype), place) for place in places]
                for buffer, dtype in zip(buffers, dtypes, strict=True)
            ]
            arguments = [from_memory(x, dtype) for xs, dtype in zip(held, dtypes, strict=True) for x in xs]
            with b.when(call_region(nest.node.regions[0], arguments, frame.target)[0]):
                for buffer, xs in zip(buffers, held, strict=True):
                    for place, x in zip(places, reversed(xs), strict=True):
                        b.store(buffer, place, x)
        frame.barrier()
