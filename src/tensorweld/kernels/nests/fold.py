"""Reductions."""

import math
from collections.abc import Callable

from tensorweld.ir import ops
from tensorweld.ir.patterns import identity, monoid
from tensorweld.ir.types import DType
from tensorweld.kernels.elements import register_dtype, scalar
from tensorweld.kernels.formula import Formula, call_region, combine
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.loops.expr import Expr, select, shuffle
from tensorweld.kernels.loops.statements import Variable
from tensorweld.kernels.sweep import Sweep
from tensorweld.plan.nest import Term
from tensorweld.plan.steps import Stage

_CHAINS = 4  # Independent running values that hide the latency of an addition.
_LONG_SUM = 1024  # Terms in one chain. Past this, an f32 sum is kept in f64.
_LONG_FORMULA = 24  # Terms. From here on the formula hides it.


def emit_fold(frame: Frame, stage: Stage) -> None:
    nest = stage.nest
    fn = monoid(nest.node.regions[0])
    if fn and nest.vector and nest.vector[0] in nest.inner:
        _across_lanes(frame, stage, fn)
    else:
        _in_order(frame, stage, fn)


def _in_order(frame: Frame, stage: Stage, fn: ops.Fn | None) -> None:
    """Each lane makes a result of its own, taking the elements from first to last."""
    b, nest, sweep = frame.b, stage.nest, Sweep(frame, stage)
    elements, initial = nest.inputs[: len(nest.results)], nest.inputs[len(nest.results) :]
    unroll = 2 * _CHAINS if fn and len(nest.terms) < _LONG_FORMULA // 2 else 2 if fn else 1
    # Lowering left a sum this long in one piece, expecting lanes to share it.
    long = fn is ops.Fn.ADD and math.prod(var.extent for var in nest.inner) > _LONG_SUM
    widen = long and nest.results[0].dtype is DType.F32

    def start(point: Point, term: Term) -> Variable:
        value = Formula(frame, point).value(term).splat(point.lanes)
        return b.variable(value.cast(DType.F64) if widen else value)

    for points in sweep.over(nest.outer, [Point()], frame.copies(unroll)):
        totals = [[start(point, term) for term in initial] for point in points]
        for inner_points in sweep.over(nest.inner, points):
            for point, variables in zip(inner_points, totals, strict=True):
                formula, old = Formula(frame, point), [b.get(variable) for variable in variables]
                if widen:
                    new = [old[0] + formula.value(elements[0]).cast(DType.F64)]
                elif fn:
                    new = [formula.combine(fn, old[0], elements[0])]
                else:
                    new = call_region(
                        nest.node.regions[0], [*old, *map(formula.value, elements)], frame.target
                    )
                for variable, value in zip(variables, new, strict=True):
                    b.set(variable, value)
        for point, variables in zip(points, totals, strict=True):
            at = Formula(frame, point).indices(nest.writes)
            for result, variable in zip(nest.results, variables, strict=True):
                frame.store(result, at, b.get(variable).cast(register_dtype(result.dtype)), point)


def _across_lanes(frame: Frame, stage: Stage, fn: ops.Fn) -> None:
    """Lanes take the elements of one result in turn, and are combined as a tree at the end."""
    b, nest, sweep = frame.b, stage.nest, Sweep(frame, stage)
    (result,), (element, initial) = nest.results, nest.inputs
    chains = max(1, _CHAINS // math.prod(nest.jammed.values())) if len(nest.terms) < _LONG_FORMULA else 1
    is_long = math.prod(var.extent for var in nest.inner) > _LONG_SUM
    if is_long and fn is ops.Fn.ADD and result.dtype is DType.F32:
        # Lowering has relied on several running sums for accuracy.
        chains = max(chains, _CHAINS // nest.lanes)
    else:
        chains = frame.copies(chains)
    neutral = scalar(identity(fn, result.dtype)).splat(nest.lanes)

    def pair(x: Expr, y: Expr) -> Expr:
        return combine(fn, x, y, result.dtype, frame.target)

    for points in sweep.over(nest.outer, [Point()]):
        totals = [b.variable(neutral) for _ in range(chains * len(points))]
        used = 0
        for inner_points in sweep.over(nest.inner, points, chains):
            used = max(used, len(inner_points))
            for inner, total in zip(inner_points, totals, strict=False):
                old = b.get(total)
                new = Formula(frame, inner).combine(fn, old, element)
                b.set(total, new if inner.mask is None else select(inner.mask, new, old))
        for number, point in enumerate(points):
            folded = _tree(pair, [b.get(total) for total in totals[number : used : len(points)]])
            formula = Formula(frame, point)
            frame.store(result, formula.indices(nest.writes), pair(formula.value(initial), folded), point)


def _tree(pair: Callable[[Expr, Expr], Expr], parts: list[Expr]) -> Expr:
    """Combines every lane of every part."""
    while len(parts) > 1:
        parts = [*parts[2:], pair(*parts[:2])]
    (lanes,) = parts
    while half := lanes.lanes // 2:
        lanes = pair(shuffle(lanes, range(half)), shuffle(lanes, range(half, 2 * half)))
    return lanes
