"""Scatters. Updates that may collide are taken by one thread, in order, so nothing needs an atomic."""

from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.kernels.formula import Formula, call_region
from tensorweld.kernels.frame import Point, both
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.gpu.walk import Step, Walk
from tensorweld.kernels.loops.expr import Expr, constant, maximum, minimum
from tensorweld.plan.index import Indices
from tensorweld.plan.nest import Nest
from tensorweld.plan.steps import Stage


def emit_scatter(frame: GridFrame, stage: Stage) -> None:
    nest = stage.nest
    is_sorted = isinstance(nest.node.op, ops.SortedScatter)
    in_turn = [var for var in nest.variables if var in nest.whole and not is_sorted]
    apart = Walk.of(stage, (var for var in nest.variables if var not in in_turn))
    colliding = Walk.of(stage, in_turn)
    for number in frame.deal(apart.steps):
        own = apart.step(number)
        with frame.guard(frame.holds(own.guards)):
            if is_sorted:
                _run_of_updates(frame, nest, own)
            for k in frame.count(0 if is_sorted else colliding.steps):
                _one_update(frame, nest, colliding.step(k, own))


def _one_update(frame: GridFrame, nest: Nest, step: Step) -> None:
    (point,) = step.points
    formula = Formula(frame, point)
    at = formula.indices(nest.writes)
    with frame.guard(frame.inside_all(at, nest.results[0].shape, point)):
        arguments = [*_current(frame, nest, at), *map(formula.value, nest.inputs)]
        new = call_region(nest.node.regions[0], arguments, frame.target)
        for result, element in zip(nest.results, new, strict=True):
            frame.store_lanes(result, at, [element], step)


def _run_of_updates(frame: GridFrame, nest: Nest, step: Step) -> None:
    """The thread of the first update to an element takes all the others to it too."""
    b, (point,), var = frame.b, step.points, nest.variables[0]
    at, first = Formula(frame, point).indices(nest.writes), frame.scalar(step.indices[var])

    def formula_at(position: Expr) -> Formula:
        return Formula(frame, point.at({var: frame.bind(position, 0, var.high)}))

    def goes_elsewhere(position: Expr) -> Expr:
        differs = constant(0, DType.BOOL)
        for ours, theirs in zip(at, formula_at(position).indices(nest.writes), strict=True):
            differs |= frame.scalar(ours - theirs).ne(0)
        return differs

    is_first = first.eq(0) | goes_elsewhere(maximum(first - 1, 0))
    with frame.guard(both(is_first, frame.inside_all(at, nest.results[0].shape, point))):
        totals, position = [b.variable(x) for x in _current(frame, nest, at)], b.variable(first)
        with b.repeat():
            now = b.get(position)
            arguments = [*map(b.get, totals), *map(formula_at(now).value, nest.inputs)]
            for total, new in zip(
                totals, call_region(nest.node.regions[0], arguments, frame.target), strict=True
            ):
                b.set(total, new)
            b.set(position, now + 1)
            b.break_if(now.eq(var.high) | goes_elsewhere(minimum(now + 1, var.high)))
        for result, total in zip(nest.results, totals, strict=True):
            frame.store_lanes(result, at, [b.get(total)], step)


def _current(frame: GridFrame, nest: Nest, at: Indices) -> list[Expr]:
    now = frame.b.epoch()
    return [frame.b.place(frame.load(result, at, Point(), now)) for result in nest.results]
