"""Reductions and scans."""

from tensorweld.ir import ops
from tensorweld.ir.patterns import identity, monoid
from tensorweld.kernels.elements import scalar
from tensorweld.kernels.formula import Formula, call_region, combine
from tensorweld.kernels.frame import Point, both
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.gpu.lanes import widened
from tensorweld.kernels.gpu.team import Team
from tensorweld.kernels.gpu.walk import Walk
from tensorweld.kernels.loops.expr import Expr, select
from tensorweld.plan.steps import Stage


def emit_fold(frame: GridFrame, stage: Stage) -> None:
    if fn := monoid(stage.nest.node.regions[0]):
        _as_a_team(frame, stage, fn)
    else:
        _in_order(frame, stage)


def _walks(frame: GridFrame, stage: Stage, team: Team) -> tuple[Walk, Walk]:
    nest = stage.nest
    outer, inner = (Walk.of(stage, loops, nest.vector) for loops in (nest.outer, nest.inner))
    if team.along_rows:
        return outer, widened(frame, inner, nest.lanes, nest.reads, outer)
    return widened(frame, outer, nest.lanes, nest.reads, inner), inner


def _as_a_team(frame: GridFrame, stage: Stage, fn: ops.Fn) -> None:
    b, nest, team = frame.b, stage.nest, Team(frame, stage.nest)
    (result,), (element, initial) = nest.results, nest.inputs
    outer, inner = _walks(frame, stage, team)

    def pair(x: Expr, y: Expr) -> Expr:
        return combine(fn, x, y, result.dtype, frame.target)

    for number, has_one in team.rounds(outer.steps):
        row = outer.step(number)
        is_on = both(has_one, frame.holds(row.guards))
        totals = [b.variable(scalar(identity(fn, result.dtype))) for _ in range(outer.width * inner.width)]
        with frame.guard(is_on):
            for k in frame.count(inner.steps, team.member, team.size):
                for point, total in zip(inner.step(k, row).points, totals, strict=True):
                    b.set(total, Formula(frame, point).combine(fn, b.get(total), element))
        while len(totals) > outer.width:
            totals = [*totals[2:], b.variable(pair(b.get(totals[0]), b.get(totals[1])))]
        for theirs, _ in team.butterfly(totals):
            for total, other in zip(totals, theirs, strict=True):
                b.set(total, pair(b.get(total), other))
        with frame.guard(both(is_on, frame.inside(team.member, 1, Point()))):
            formulas = [Formula(frame, point) for point in row.points]
            ends = [pair(f.value(initial), b.get(total)) for f, total in zip(formulas, totals, strict=True)]
            frame.store_lanes(result, formulas[0].indices(nest.writes), ends, row)


def _in_order(frame: GridFrame, stage: Stage) -> None:
    """Nothing is known of the combiner, so one thread takes all the elements of a result."""
    b, nest = frame.b, stage.nest
    elements, initial = nest.inputs[: len(nest.results)], nest.inputs[len(nest.results) :]
    outer, inner = Walk.of(stage, nest.outer, nest.vector), Walk.of(stage, nest.inner)
    for number in frame.deal(outer.steps):
        row = outer.step(number)
        with frame.guard(frame.holds(row.guards)):
            start = Formula(frame, row.points[0])
            totals = [b.variable(start.value(term)) for term in initial]
            for k in frame.count(inner.steps):
                formula = Formula(frame, inner.step(k, row).points[0])
                arguments = [*map(b.get, totals), *map(formula.value, elements)]
                for total, new in zip(
                    totals, call_region(nest.node.regions[0], arguments, frame.target), strict=True
                ):
                    b.set(total, new)
            for result, total in zip(nest.results, totals, strict=True):
                frame.store_lanes(result, start.indices(nest.writes), [b.get(total)], row)


def emit_scan(frame: GridFrame, stage: Stage) -> None:
    """A team takes a stretch of the row at a time. A member scans its lanes, and learns what came before."""
    b, nest, team = frame.b, stage.nest, Team(frame, stage.nest)
    (result,), op = nest.results, nest.node.op
    assert isinstance(op, ops.Cumulative)
    outer, inner = Walk.of(stage, nest.outer, nest.vector), Walk.of(stage, nest.inner)
    inner = widened(frame, inner, nest.lanes if team.along_rows else 1, nest.reads, outer)
    neutral = scalar(identity(op.fn, result.dtype))

    def pair(x: Expr, y: Expr) -> Expr:
        return combine(op.fn, x, y, result.dtype, frame.target)

    for number, has_one in team.rounds(outer.steps):
        row, carry = outer.step(number), b.variable(neutral)
        for stretch in frame.count(-(-inner.steps // team.size)):
            step = inner.step(stretch * team.size + team.member, row)
            is_on = both(has_one, frame.holds(step.guards))
            runs = [b.variable(neutral) for _ in step.points]
            with frame.guard(is_on):
                for k, point in enumerate(step.points):
                    element = Formula(frame, point).value(nest.inputs[0])
                    b.set(runs[k], pair(b.get(runs[k - 1]), element) if k else element)
            before, total = b.variable(neutral), b.variable(b.get(runs[-1]))
            for (theirs,), is_earlier in team.butterfly([total]):
                b.set(before, select(is_earlier, pair(theirs, b.get(before)), b.get(before)))
                b.set(total, pair(b.get(total), theirs))
            with frame.guard(is_on):
                start = pair(b.get(carry), b.get(before))
                at = Formula(frame, step.points[0]).indices(nest.writes)
                frame.store_lanes(result, at, [pair(start, b.get(run)) for run in runs], step)
            b.set(carry, pair(b.get(carry), b.get(total)))
