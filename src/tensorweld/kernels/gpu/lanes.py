"""Finds how many lanes a tile's loops really allow: only aligned addresses can be moved as vectors."""

from collections.abc import Iterable
from dataclasses import replace

from tensorweld.ir.graph import Value
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.gpu.walk import Step, Walk
from tensorweld.plan.index import Index, Indices, Var
from tensorweld.plan.nest import Term


def sample(walk: Walk, within: Step | None = None) -> Step:
    """Stands for any step of a walk."""
    return walk.step(Index.of(Var(0, max(0, walk.steps - 1))), within)


def address_in(frame: GridFrame, value: Value, at: Indices, step: Step) -> Index:
    indices = tuple(index.substitute(lambda var: step.indices.get(var) or Index.of(var)) for index in at)
    return frame.windows[value].address(indices)


def bytes_saved(frame: GridFrame, reads: Iterable[Term], step: Step) -> int:
    """How many bytes of each point come with a neighbour's load, times the lanes."""
    saved = 0
    for term in reads:
        value = term.value
        address = address_in(frame, value, term.at, step)
        chunk = frame.chunk_read(frame.windows[value].buffer, value.dtype, address, step.lane)
        saved += (chunk - 1) * value.dtype.itemsize
    return saved


def widened(frame: GridFrame, walk: Walk, lanes: int, reads: Iterable[Term], around: Walk) -> Walk:
    """With as many lanes as divide its rows evenly, if that gives vectors to load."""
    reads = list(reads)
    while lanes > 1:
        wide = replace(walk, width=lanes)
        if wide.steps and wide.shape[-1] % lanes == 0:
            step = sample(wide, sample(around))
            if not step.lane_guards and bytes_saved(frame, reads, step):
                return wide
        lanes //= 2
    return walk
