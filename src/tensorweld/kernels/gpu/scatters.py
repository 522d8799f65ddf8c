"""Scatters. Updates that may collide are taken by one thread, in order, so nothing needs an atomic."""

from dataclasses import replace

from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.kernels.formula import Formula, call_region
from tensorweld.kernels.frame import Point, both
from tensorweld.kernels.gpu.frame import GridFrame, chunk_written
from tensorweld.kernels.gpu.lanes import address_in, sample, widened
from tensorweld.kernels.gpu.walk import Step, Walk
from tensorweld.kernels.loops.expr import Expr, constant, maximum, minimum
from tensorweld.plan.index import Indices
from tensorweld.plan.nest import Nest
from tensorweld.plan.steps import Stage
from tensorweld.target.gpu import VECTOR_BYTES


def emit_scatter(frame: GridFrame, stage: Stage) -> None:
    nest = stage.nest
    if isinstance(nest.node.op, ops.SortedScatter):
        _in_runs(frame, stage)
        return
    apart = Walk.of(stage, (var for var in nest.variables if var not in nest.whole))
    colliding = Walk.of(stage, (var for var in nest.variables if var in nest.whole))
    for number in frame.deal(apart.steps):
        own = apart.step(number)
        with frame.guard(frame.holds(own.guards)):
            for k in frame.count(colliding.steps):
                _one_update(frame, nest, colliding.step(k, own))


def _in_runs(frame: GridFrame, stage: Stage) -> None:
    nest = stage.nest
    walk = widened(frame, Walk.of(stage, nest.variables), nest.lanes, nest.reads, Walk({}))
    step, result = sample(walk), nest.results[0]
    address = address_in(frame, result, nest.writes, step)
    chunks = ((chunk_written(x.dtype, address, step), x.dtype.itemsize) for x in nest.results)
    is_whole = all(chunk == min(walk.width, VECTOR_BYTES // itemsize) for chunk, itemsize in chunks)
    if not is_whole or step.lane in step.indices[nest.variables[0]].variables:
        walk = replace(walk, width=1)
    for number in frame.deal(walk.steps):
        step = walk.step(number)
        with frame.guard(frame.holds(step.guards)):
            _run_of_updates(frame, nest, step)


def _one_update(frame: GridFrame, nest: Nest, step: Step) -> None:
    (point,) = step.points
    formula = Formula(frame, point)
    at = formula.indices(nest.writes)
    with frame.guard(frame.inside_all(at, nest.results[0].shape, point)):
        arguments = [*_current(frame, nest, at, point, frame.b.epoch()), *map(formula.value, nest.inputs)]
        new = call_region(nest.node.regions[0], arguments, frame.target)
        for result, element in zip(nest.results, new, strict=True):
            frame.store_lanes(result, at, [element], step)


def _run_of_updates(frame: GridFrame, nest: Nest, step: Step) -> None:
    """The thread of the first update to an element takes all the others to it too."""
    b, points, var = frame.b, step.points, nest.variables[0]
    at, first = Formula(frame, points[0]).indices(nest.writes), frame.scalar(step.indices[var])

    def formula_at(position: Expr, point: Point) -> Formula:
        return Formula(frame, point.at({var: frame.bind(position, 0, var.high)}))

    def goes_elsewhere(position: Expr) -> Expr:
        differs = constant(0, DType.BOOL)
        for ours, theirs in zip(at, formula_at(position, points[0]).indices(nest.writes), strict=True):
            differs |= frame.scalar(ours - theirs).ne(0)
        return differs

    is_first = first.eq(0) | goes_elsewhere(maximum(first - 1, 0))
    with frame.guard(both(is_first, frame.inside_all(at, nest.results[0].shape, points[0]))):
        lanes = [[b.variable(x) for x in _current(frame, nest, at, point)] for point in points]
        position = b.variable(first)
        with b.repeat():
            now = b.get(position)
            for point, totals in zip(points, lanes, strict=True):
                arguments = [*map(b.get, totals), *map(formula_at(now, point).value, nest.inputs)]
                for total, new in zip(
                    totals, call_region(nest.node.regions[0], arguments, frame.target), strict=True
                ):
                    b.set(total, new)
            b.set(position, now + 1)
            b.break_if(now.eq(var.high) | goes_elsewhere(minimum(now + 1, var.high)))
        for result, *totals in zip(nest.results, *lanes, strict=True):
            frame.store_lanes(result, at, list(map(b.get, totals)), step)


def _current(frame: GridFrame, nest: Nest, at: Indices, point: Point, now: Expr | None = None) -> list[Expr]:
    return [frame.b.place(frame.load(result, at, point, now)) for result in nest.results]
