"""Nests that write one element for each point of their loops."""

from tensorweld.kernels.formula import Formula, call_region
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.sweep import Sweep
from tensorweld.plan.steps import Stage

_SHORT_FORMULA = 8  # Terms. Below this, the loop's own instructions count.


def emit_map(frame: Frame, stage: Stage) -> None:
    nest = stage.nest
    unroll = 2 if len(nest.terms) < _SHORT_FORMULA else 1
    for points in Sweep(frame, stage).over(nest.variables, [Point()], unroll):
        for point in points:
            formula = Formula(frame, point)
            frame.store(nest.results[0], formula.indices(nest.writes), formula.value(nest.inputs[0]), point)


def emit_scatter(frame: Frame, stage: Stage) -> None:
    nest = stage.nest
    for (point,) in Sweep(frame, stage).over(nest.variables, [Point()]):
        formula = Formula(frame, point)
        at = formula.indices(nest.writes)
        updates = [formula.value(term) for term in nest.inputs]
        now = frame.b.epoch()
        old = [frame.b.place(frame.load(result, at, point, now)) for result in nest.results]
        new = call_region(nest.node.regions[0], old + updates, frame.target)
        inside = frame.inside_all(at, nest.results[0].shape, point)
        for result, element in zip(nest.results, new, strict=True):
            frame.store(result, at, element, point, inside)
