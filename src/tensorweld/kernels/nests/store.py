"""Nests that write one element for each point of their loops."""

from tensorweld.kernels.elements import to_memory
from tensorweld.kernels.formula import Formula, call_region
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.shuffles import woven
from tensorweld.kernels.sweep import Sweep
from tensorweld.plan.index import Index, Var
from tensorweld.plan.steps import Stage

_SHORT_FORMULA = 8  # Terms. Below this, the loop's own instructions count.


def emit_map(frame: Frame, stage: Stage) -> None:
    nest = stage.nest
    if nest.interleaved:
        _emit_interleaved(frame, stage, nest.interleaved)
        return
    unroll = frame.copies(2) if len(nest.terms) < _SHORT_FORMULA and not nest.across else 1
    for points in Sweep(frame, stage).over(nest.variables, [Point()], unroll):
        for point in points:
            formula = Formula(frame, point)
            frame.store(nest.results[0], formula.indices(nest.writes), formula.value(nest.inputs[0]), point)


def _emit_interleaved(frame: Frame, stage: Stage, last: Var) -> None:
    nest = stage.nest
    (result,) = nest.results
    window = frame.windows[result]
    for (point,) in Sweep(frame, stage).over([var for var in nest.variables if var is not last], [Point()]):
        formulas = [Formula(frame, point.at({last: Index(k)})) for k in range(last.extent)]
        columns = [
            to_memory(formula.value(nest.inputs[0]), result.dtype).splat(point.lanes) for formula in formulas
        ]
        vectors = [frame.b.place(vector) for vector in woven(columns)]  # All is read before any is written.
        masks = [None] * last.extent if point.mask is None else woven([point.mask] * last.extent)
        first = window.address(formulas[0].indices(nest.writes)) - Index.of(point.lane) * last.extent
        for k, (vector, mask) in enumerate(zip(vectors, masks, strict=True)):
            frame.b.store(window.buffer, frame.scalar(first + k * point.lanes), vector, mask)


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
