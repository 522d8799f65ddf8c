"""Reductions, scans and sorts: the nests in which threads work together."""

import itertools
from collections.abc import Iterator, Sequence

from tensorweld.backends.gpu.blocks import sorted_at_once
from tensorweld.backends.gpu.kernels.context import GpuContext
from tensorweld.backends.gpu.kernels.maps import widened
from tensorweld.backends.gpu.kernels.walk import Step, Walk
from tensorweld.backends.gpu.target import in_vectors
from tensorweld.codegen.context import Point, both
from tensorweld.codegen.expr import Expr, constant, lookup, select
from tensorweld.codegen.formula import Formula, call_region, combine
from tensorweld.codegen.statements import Exchange, Variable
from tensorweld.codegen.storage import from_memory, memory_dtype, scalar, to_memory
from tensorweld.ir import ops
from tensorweld.ir.patterns import identity, monoid
from tensorweld.ir.types import DType
from tensorweld.schedule.buffer import Buffer
from tensorweld.schedule.index import Index
from tensorweld.schedule.nest import Nest
from tensorweld.schedule.plan import Stage


class Team:
    """Threads that share one result. Along a row they are neighbours, and down columns the teams are."""

    def __init__(self, ctx: GpuContext, nest: Nest) -> None:
        self._ctx = ctx
        self._dtype = nest.results[0].dtype
        self.size = nest.team
        self.along_rows = bool(nest.vector) and nest.vector[0] in nest.inner
        self._teams = ctx.threads // self.size
        self._spacing = 1 if self.along_rows else self._teams
        self.member = ctx.own // self._spacing % self.size
        self._seat = ctx.own // self.size if self.along_rows else ctx.own % self._teams

    def rounds(self, count: int) -> Iterator[tuple[Index, Expr | None]]:
        return self._ctx.rounds(count, self._seat, self._teams)

    def butterfly(self, variables: Sequence[Variable]) -> Iterator[tuple[list[Expr], Expr]]:
        """Pairs members ever further apart. Gives the partner's values, and whether it is the earlier one.

        If each member combines those into its own every time, all end with the team's total.
        """
        ctx, b = self._ctx, self._ctx.b
        distances = [self._spacing << k for k in range(self.size.bit_length() - 1)]
        far = [distance for distance in distances if distance >= ctx.gpu.warp]
        for distance in distances[: len(distances) - len(far)]:
            theirs = [Variable(variable.dtype, 1) for variable in variables]
            for received, variable in zip(theirs, variables, strict=True):
                b.emit(Exchange(received, b.get(variable), distance))
            yield [b.get(x) for x in theirs], (ctx.thread & distance).ne(0)
        for level in ctx.count(len(far)):
            apart = constant(far[0], DType.I32) << ctx.scalar(level)
            yield self._through_memory(variables, apart), (ctx.thread & apart).ne(0)

    def _through_memory(self, variables: Sequence[Variable], distance: Expr) -> list[Expr]:
        ctx, b, dtype = self._ctx, self._ctx.b, self._dtype
        buffer = ctx.scratch(0, len(variables) * ctx.threads * dtype.itemsize)
        for k, variable in enumerate(variables):
            b.store(buffer, ctx.thread + k * ctx.threads, to_memory(b.get(variable), dtype))
        ctx.barrier()
        places = [(ctx.thread ^ distance) + k * ctx.threads for k in range(len(variables))]
        theirs = [b.load(buffer, memory_dtype(dtype), place) for place in places]
        ctx.barrier()
        return [from_memory(x, dtype) for x in theirs]


def emit_reduction(ctx: GpuContext, stage: Stage) -> None:
    if fn := monoid(stage.nest.node.regions[0]):
        _as_a_team(ctx, stage, fn)
    else:
        _in_order(ctx, stage)


def _walks(ctx: GpuContext, stage: Stage, team: Team) -> tuple[Walk, Walk]:
    nest = stage.nest
    outer, inner = (Walk.of(stage, loops, nest.vector) for loops in (nest.outer, nest.inner))
    if team.along_rows:
        return outer, widened(ctx, inner, nest.lanes, nest.reads, outer)
    return widened(ctx, outer, nest.lanes, nest.reads, inner), inner


def _as_a_team(ctx: GpuContext, stage: Stage, fn: ops.Fn) -> None:
    b, nest, team = ctx.b, stage.nest, Team(ctx, stage.nest)
    (result,), (element, initial) = nest.results, nest.inputs
    outer, inner = _walks(ctx, stage, team)

    def pair(x: Expr, y: Expr) -> Expr:
        return combine(fn, x, y, result.dtype, ctx.target)

    for number, has_one in team.rounds(outer.steps):
        row = outer.step(number)
        is_on = both(has_one, ctx.holds(row.guards))
        totals = [b.variable(scalar(identity(fn, result.dtype))) for _ in range(outer.width * inner.width)]
        with ctx.guard(is_on):
            for k in ctx.count(inner.steps, team.member, team.size):
                for point, total in zip(inner.step(k, row).points, totals, strict=True):
                    b.set(total, Formula(ctx, point).combine(fn, b.get(total), element))
        while len(totals) > outer.width:
            totals = [*totals[2:], b.variable(pair(b.get(totals[0]), b.get(totals[1])))]
        for theirs, _ in team.butterfly(totals):
            for total, other in zip(totals, theirs, strict=True):
                b.set(total, pair(b.get(total), other))
        with ctx.guard(both(is_on, ctx.inside(team.member, 1, Point()))):
            formulas = [Formula(ctx, point) for point in row.points]
            ends = [pair(f.value(initial), b.get(total)) for f, total in zip(formulas, totals, strict=True)]
            ctx.store_lanes(result, formulas[0].indices(nest.writes), ends, row)


def _in_order(ctx: GpuContext, stage: Stage) -> None:
    """Nothing is known of the combiner, so one thread takes all the elements of a result."""
    b, nest = ctx.b, stage.nest
    elements, initial = nest.inputs[: len(nest.results)], nest.inputs[len(nest.results) :]
    outer, inner = Walk.of(stage, nest.outer, nest.vector), Walk.of(stage, nest.inner)
    for number in ctx.deal(outer.steps):
        row = outer.step(number)
        with ctx.guard(ctx.holds(row.guards)):
            start = Formula(ctx, row.points[0])
            totals = [b.variable(start.value(term)) for term in initial]
            for k in ctx.count(inner.steps):
                formula = Formula(ctx, inner.step(k, row).points[0])
                arguments = [*map(b.get, totals), *map(formula.value, elements)]
                for total, new in zip(
                    totals, call_region(nest.node.regions[0], arguments, ctx.target), strict=True
                ):
                    b.set(total, new)
            for result, total in zip(nest.results, totals, strict=True):
                ctx.store_lanes(result, start.indices(nest.writes), [b.get(total)], row)


def emit_scan(ctx: GpuContext, stage: Stage) -> None:
    """A team takes a stretch of the row at a time. A member scans its lanes, and learns what came before."""
    b, nest, team = ctx.b, stage.nest, Team(ctx, stage.nest)
    (result,), op = nest.results, nest.node.op
    assert isinstance(op, ops.Cumulative)
    outer, inner = Walk.of(stage, nest.outer, nest.vector), Walk.of(stage, nest.inner)
    inner = widened(ctx, inner, nest.lanes if team.along_rows else 1, nest.reads, outer)
    neutral = scalar(identity(op.fn, result.dtype))

    def pair(x: Expr, y: Expr) -> Expr:
        return combine(op.fn, x, y, result.dtype, ctx.target)

    for number, has_one in team.rounds(outer.steps):
        row, carry = outer.step(number), b.variable(neutral)
        for stretch in ctx.count(-(-inner.steps // team.size)):
            step = inner.step(stretch * team.size + team.member, row)
            is_on = both(has_one, ctx.holds(step.guards))
            runs = [b.variable(neutral) for _ in step.points]
            with ctx.guard(is_on):
                for k, point in enumerate(step.points):
                    element = Formula(ctx, point).value(nest.inputs[0])
                    b.set(runs[k], pair(b.get(runs[k - 1]), element) if k else element)
            before, total = b.variable(neutral), b.variable(b.get(runs[-1]))
            for (theirs,), is_earlier in team.butterfly([total]):
                b.set(before, select(is_earlier, pair(theirs, b.get(before)), b.get(before)))
                b.set(total, pair(b.get(total), theirs))
            with ctx.guard(is_on):
                start = pair(b.get(carry), b.get(before))
                at = Formula(ctx, step.points[0]).indices(nest.writes)
                ctx.store_lanes(result, at, [pair(start, b.get(run)) for run in runs], step)
            b.set(carry, pair(b.get(carry), b.get(total)))


# A bitonic network in shared memory.


def emit_sort(ctx: GpuContext, stage: Stage) -> None:
    nest = stage.nest
    rows, length = sorted_at_once(stage), nest.inner[0].extent
    walk, count = Walk.of(stage, nest.variables), rows * length
    spacing = 1 if nest.vector == nest.inner else rows  # Columns lie side by side, as they do in the tensor.
    sizes = [count * x.dtype.itemsize for x in nest.results]
    offsets = itertools.accumulate(map(in_vectors, sizes), initial=0)
    buffers = [ctx.scratch(offset, size) for offset, size in zip(offsets, sizes, strict=False)]

    def elements(part: Index) -> Iterator[tuple[Index, Step, Formula]]:
        for place in ctx.deal(count):
            step = walk.at(part * count + (place if spacing == 1 else place % rows * length + place // rows))
            with ctx.guard(ctx.holds(step.guards)):
                yield place, step, Formula(ctx, step.points[0])

    for part in ctx.count(-(-walk.size // count)):
        for place, step, formula in elements(part):
            for buffer, term in zip(buffers, nest.inputs, strict=True):
                ctx.write(buffer, term.value.dtype, place, [formula.value(term)], step)
        ctx.barrier()
        _network(ctx, nest, buffers, count, spacing)
        for place, step, formula in elements(part):
            for buffer, result in zip(buffers, nest.results, strict=True):
                element = ctx.read(buffer, result.dtype, place, step.points[0], ctx.b.epoch())
                ctx.store_lanes(result, formula.indices(nest.writes), [element], step)


def _network(ctx: GpuContext, nest: Nest, buffers: Sequence[Buffer], count: int, spacing: int) -> None:
    """An element's partner differs from it in the bits of a mask. A merge starts with its mirror image."""
    b, op, dtypes = ctx.b, nest.node.op, [x.dtype for x in nest.results]
    assert isinstance(op, ops.Bitonic)
    levels = nest.inner[0].extent.bit_length() - 1
    masks = [1 << k for k in reversed(range(levels))]
    if not op.merging:
        masks = [mask for k in range(levels) for mask in ((2 << k) - 1, *masks[levels - k :])]
    masks = [mask * spacing for mask in masks]
    below = [(1 << mask.bit_length() - 1) - 1 for mask in masks]
    for turn in ctx.count(len(masks)):
        mask, low_bits = (lookup(table, DType.I32, ctx.scalar(turn)) for table in (masks, below))
        for pair in map(ctx.scalar, ctx.deal(count // 2)):
            lower = pair + (pair & ~low_bits)
            places = lower ^ mask, lower
            held = [
                [b.load(buffer, memory_dtype(dtype), place) for place in places]
                for buffer, dtype in zip(buffers, dtypes, strict=True)
            ]
            arguments = [from_memory(x, dtype) for xs, dtype in zip(held, dtypes, strict=True) for x in xs]
            with b.when(call_region(nest.node.regions[0], arguments, ctx.target)[0]):
                for buffer, xs in zip(buffers, held, strict=True):
                    for place, x in zip(places, reversed(xs), strict=True):
                        b.store(buffer, place, x)
        ctx.barrier()
