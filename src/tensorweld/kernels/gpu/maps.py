"""Nests that write one element for each point of their loops."""

import math
from dataclasses import replace

from tensorweld.ir.graph import Value
from tensorweld.kernels.formula import Formula
from tensorweld.kernels.frame import Window
from tensorweld.kernels.gpu.frame import GridFrame, chunk_written
from tensorweld.kernels.gpu.lanes import address_in, bytes_saved, sample
from tensorweld.kernels.gpu.walk import Step, Walk
from tensorweld.plan.bounds import Box
from tensorweld.plan.index import Index, Var, flatten
from tensorweld.plan.nest import Nest
from tensorweld.plan.steps import Stage
from tensorweld.target.gpu import VECTOR_BYTES


def emit_map(frame: GridFrame, stage: Stage) -> None:
    nest, single = stage.nest, Walk.of(stage, stage.nest.variables)
    if not single.size:
        return
    wide = (replace(single, width=nest.lanes, padded=padded) for padded in (False, True) if nest.lanes > 1)
    walk = max((single, *wide), key=lambda walk: _merit(frame, nest, walk))
    for number in frame.deal(walk.steps):
        _emit_step(frame, nest, walk.step(number))
    for number in frame.deal(walk.size % walk.width):
        _emit_step(frame, nest, single.at(number + walk.steps * walk.width))


def _emit_step(frame: GridFrame, nest: Nest, step: Step) -> None:
    with frame.guard(frame.holds(step.guards)):
        formulas = [Formula(frame, point) for point in step.points]
        elements = [formula.value(nest.inputs[0]) for formula in formulas]
        frame.store_lanes(nest.results[0], formulas[0].indices(nest.writes), elements, step)


def _merit(frame: GridFrame, nest: Nest, walk: Walk) -> float:
    if walk.width == 1:
        return 0
    if not walk.steps or walk.size > 1.25 * math.prod(span.extent for span in walk.loops.values()):
        return -1
    (result,), step = nest.results, sample(walk)
    chunk = chunk_written(result.dtype, address_in(frame, result, nest.writes, step), step)
    written = flatten(nest.writes, result.shape)
    is_whole = chunk == min(walk.width, VECTOR_BYTES // result.dtype.itemsize)
    if not is_whole and any(flatten(term.at, term.value.shape) == written for term in nest.reads):
        return -1  # It may run in place, and a vector would take in what other threads are writing.
    return bytes_saved(frame, nest.reads, step) + (chunk - 1) * result.dtype.itemsize / 2


def copy_box(frame: GridFrame, value: Value, box: Box, window: Window) -> None:
    """Into shared memory, along the value's own rows."""
    loops = {Var(0, size - 1): span for size, span in zip(value.shape, box, strict=True)}
    source, walk = frame.windows[value], Walk(loops)
    wide = replace(walk, width=min(4, VECTOR_BYTES // value.dtype.itemsize))
    if wide.shape[-1] % wide.width == 0 and not (step := sample(wide)).lane_guards:
        address = address_in(frame, value, tuple(map(Index.of, loops)), step)
        walk = wide if frame.chunk_read(source.buffer, value.dtype, address, step.lane) > 1 else walk
    for number in frame.deal(walk.steps):
        step = walk.step(number)
        at = tuple(step.indices[var] for var in loops)
        with frame.guard(frame.holds(step.guards)):
            elements = [frame.load(value, at, point) for point in step.points]
            frame.write(window.buffer, value.dtype, window.address(at), elements, step)
