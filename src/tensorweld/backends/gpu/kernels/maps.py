"""Nests that write one element for each point of their loops."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tensorweld.backends.gpu.kernels.context import GpuContext, chunk_written
from tensorweld.backends.gpu.kernels.walk import Step, Walk
from tensorweld.backends.gpu.target import VECTOR_BYTES
from tensorweld.codegen.context import Point, Window, both
from tensorweld.codegen.expr import Expr, constant, maximum, minimum
from tensorweld.codegen.formula import Formula, call_region
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType
from tensorweld.schedule.bounds import Box
from tensorweld.schedule.index import Index, Indices, Var, flatten
from tensorweld.schedule.nest import Nest, Term
from tensorweld.schedule.plan import Stage

# Finds how many lanes a tile's loops really allow: only aligned addresses can be moved as vectors.


def sample(walk: Walk, within: Step | None = None) -> Step:
    """Stands for any step of a walk."""
    return walk.step(Index.of(Var(0, max(0, walk.steps - 1))), within)


def address_in(ctx: GpuContext, value: Value, at: Indices, step: Step) -> Index:
    indices = tuple(index.substitute(lambda var: step.indices.get(var) or Index.of(var)) for index in at)
    return ctx.windows[value].address(indices)


def bytes_saved(ctx: GpuContext, reads: Iterable[Term], step: Step) -> int:
    """How many bytes of each point come with a neighbour's load, times the lanes."""
    saved = 0
    for term in reads:
        value = term.value
        address = address_in(ctx, value, term.at, step)
        chunk = ctx.chunk_read(ctx.windows[value].buffer, value.dtype, address, step.lane)
        saved += (chunk - 1) * value.dtype.itemsize
    return saved


def widened(ctx: GpuContext, walk: Walk, lanes: int, reads: Iterable[Term], around: Walk) -> Walk:
    """With as many lanes as divide its rows evenly, if that gives vectors to load."""
    reads = list(reads)
    while lanes > 1:
        wide = replace(walk, width=lanes)
        if wide.steps and wide.shape[-1] % lanes == 0:
            step = sample(wide, sample(around))
            if not step.lane_guards and bytes_saved(ctx, reads, step):
                return wide
        lanes //= 2
    return walk


def emit_map(ctx: GpuContext, stage: Stage) -> None:
    nest, single = stage.nest, Walk.of(stage, stage.nest.variables)
    if not single.size:
        return
    wide = (replace(single, width=nest.lanes, padded=padded) for padded in (False, True) if nest.lanes > 1)
    walk = max((single, *wide), key=lambda walk: _merit(ctx, nest, walk))
    for number in ctx.deal(walk.steps):
        _emit_step(ctx, nest, walk.step(number))
    for number in ctx.deal(walk.size % walk.width):
        _emit_step(ctx, nest, single.at(number + walk.steps * walk.width))


def _emit_step(ctx: GpuContext, nest: Nest, step: Step) -> None:
    with ctx.guard(ctx.holds(step.guards)):
        formulas = [Formula(ctx, point) for point in step.points]
        elements = [formula.value(nest.inputs[0]) for formula in formulas]
        ctx.store_lanes(nest.results[0], formulas[0].indices(nest.writes), elements, step)


def _merit(ctx: GpuContext, nest: Nest, walk: Walk) -> float:
    if walk.width == 1:
        return 0
    if not walk.steps or walk.size > 1.25 * math.prod(span.extent for span in walk.loops.values()):
        return -1
    (result,), step = nest.results, sample(walk)
    chunk = chunk_written(result.dtype, address_in(ctx, result, nest.writes, step), step)
    written = flatten(nest.writes, result.shape)
    is_whole = chunk == min(walk.width, VECTOR_BYTES // result.dtype.itemsize)
    if not is_whole and any(flatten(term.at, term.value.shape) == written for term in nest.reads):
        return -1  # It may run in place, and a vector would take in what other threads are writing.
    return bytes_saved(ctx, nest.reads, step) + (chunk - 1) * result.dtype.itemsize / 2


def copy_box(ctx: GpuContext, value: Value, box: Box, window: Window) -> None:
    """Into shared memory, along the value's own rows."""
    loops = {Var(0, size - 1): span for size, span in zip(value.shape, box, strict=True)}
    source, walk = ctx.windows[value], Walk(loops)
    wide = replace(walk, width=min(4, VECTOR_BYTES // value.dtype.itemsize))
    if wide.shape[-1] % wide.width == 0 and not (step := sample(wide)).lane_guards:
        address = address_in(ctx, value, tuple(map(Index.of, loops)), step)
        walk = wide if ctx.chunk_read(source.buffer, value.dtype, address, step.lane) > 1 else walk
    for number in ctx.deal(walk.steps):
        step = walk.step(number)
        at = tuple(step.indices[var] for var in loops)
        with ctx.guard(ctx.holds(step.guards)):
            elements = [ctx.load(value, at, point) for point in step.points]
            ctx.write(window.buffer, value.dtype, window.address(at), elements, step)


# Scatters. Updates that may collide are taken by one thread, in order, so nothing needs an atomic.


def emit_scatter(ctx: GpuContext, stage: Stage) -> None:
    nest = stage.nest
    if isinstance(nest.node.op, ops.SortedScatter):
        _in_runs(ctx, stage)
        return
    apart = Walk.of(stage, (var for var in nest.variables if var not in nest.whole))
    colliding = Walk.of(stage, (var for var in nest.variables if var in nest.whole))
    for number in ctx.deal(apart.steps):
        own = apart.step(number)
        with ctx.guard(ctx.holds(own.guards)):
            for k in ctx.count(colliding.steps):
                _one_update(ctx, nest, colliding.step(k, own))


def _in_runs(ctx: GpuContext, stage: Stage) -> None:
    nest = stage.nest
    walk = widened(ctx, Walk.of(stage, nest.variables), nest.lanes, nest.reads, Walk({}))
    step, result = sample(walk), nest.results[0]
    address = address_in(ctx, result, nest.writes, step)
    chunks = ((chunk_written(x.dtype, address, step), x.dtype.itemsize) for x in nest.results)
    is_whole = all(chunk == min(walk.width, VECTOR_BYTES // itemsize) for chunk, itemsize in chunks)
    if not is_whole or step.lane in step.indices[nest.variables[0]].variables:
        walk = replace(walk, width=1)
    for number in ctx.deal(walk.steps):
        step = walk.step(number)
        with ctx.guard(ctx.holds(step.guards)):
            _run_of_updates(ctx, nest, step)


def _one_update(ctx: GpuContext, nest: Nest, step: Step) -> None:
    (point,) = step.points
    formula = Formula(ctx, point)
    at = formula.indices(nest.writes)
    with ctx.guard(ctx.inside_all(at, nest.results[0].shape, point)):
        arguments = [*_current(ctx, nest, at, point, ctx.b.epoch()), *map(formula.value, nest.inputs)]
        new = call_region(nest.node.regions[0], arguments, ctx.target)
        for result, element in zip(nest.results, new, strict=True):
            ctx.store_lanes(result, at, [element], step)


def _run_of_updates(ctx: GpuContext, nest: Nest, step: Step) -> None:
    """The thread of the first update to an element takes all the others to it too."""
    b, points, var = ctx.b, step.points, nest.variables[0]
    at, first = Formula(ctx, points[0]).indices(nest.writes), ctx.scalar(step.indices[var])

    def formula_at(position: Expr, point: Point) -> Formula:
        return Formula(ctx, point.at({var: ctx.bind(position, 0, var.high)}))

    def goes_elsewhere(position: Expr) -> Expr:
        differs = constant(0, DType.BOOL)
        for ours, theirs in zip(at, formula_at(position, points[0]).indices(nest.writes), strict=True):
            differs |= ctx.scalar(ours - theirs).ne(0)
        return differs

    is_first = first.eq(0) | goes_elsewhere(maximum(first - 1, 0))
    with ctx.guard(both(is_first, ctx.inside_all(at, nest.results[0].shape, points[0]))):
        lanes = [[b.variable(x) for x in _current(ctx, nest, at, point)] for point in points]
        position = b.variable(first)
        with b.repeat():
            now = b.get(position)
            for point, totals in zip(points, lanes, strict=True):
                arguments = [*map(b.get, totals), *map(formula_at(now, point).value, nest.inputs)]
                for total, new in zip(
                    totals, call_region(nest.node.regions[0], arguments, ctx.target), strict=True
                ):
                    b.set(total, new)
            b.set(position, now + 1)
            b.break_if(now.eq(var.high) | goes_elsewhere(minimum(now + 1, var.high)))
        for result, *totals in zip(nest.results, *lanes, strict=True):
            ctx.store_lanes(result, at, list(map(b.get, totals)), step)


def _current(ctx: GpuContext, nest: Nest, at: Indices, point: Point, now: Expr | None = None) -> list[Expr]:
    return [ctx.b.place(ctx.load(result, at, point, now)) for result in nest.results]
