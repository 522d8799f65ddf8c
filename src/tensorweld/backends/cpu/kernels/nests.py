"""Generates maps, updates, reductions and scans."""

import math
from collections.abc import Callable

from tensorweld.backends.cpu.kernels.loops import LoopEmitter
from tensorweld.codegen.context import CodegenContext, Point, woven
from tensorweld.codegen.expr import Expr, select, shuffle
from tensorweld.codegen.formula import Formula, call_region, combine
from tensorweld.codegen.statements import Variable
from tensorweld.codegen.storage import register_dtype, scalar, to_memory
from tensorweld.ir import ops
from tensorweld.ir.patterns import identity, monoid
from tensorweld.ir.types import DType
from tensorweld.schedule.index import Index, Var
from tensorweld.schedule.nest import Term
from tensorweld.schedule.plan import Stage
from tensorweld.target import Target

_SHORT_FORMULA = 8  # Terms. Below this, the loop's own instructions count.

_CHAINS = 4  # Independent running values that hide the latency of an addition.
_LONG_SUM = 1024  # Terms in one chain. Past this, an f32 sum is kept in f64.
_LONG_FORMULA = 24  # Terms. From here on the formula hides it.

_SIDE_BY_SIDE = 8  # Vectors, when the lanes run along another axis.


def emit_map(ctx: CodegenContext, stage: Stage) -> None:
    """Nests that write one element for each point of their loops."""
    nest = stage.nest
    if nest.interleaved:
        _emit_interleaved(ctx, stage, nest.interleaved)
        return
    unroll = ctx.copies(2) if len(nest.terms) < _SHORT_FORMULA and not nest.across else 1
    for points in LoopEmitter(ctx, stage).over(nest.variables, [Point()], unroll):
        for point in points:
            formula = Formula(ctx, point)
            ctx.store(nest.results[0], formula.indices(nest.writes), formula.value(nest.inputs[0]), point)


def _emit_interleaved(ctx: CodegenContext, stage: Stage, last: Var) -> None:
    nest = stage.nest
    (result,) = nest.results
    window = ctx.windows[result]
    for (point,) in LoopEmitter(ctx, stage).over(
        [var for var in nest.variables if var is not last], [Point()]
    ):
        formulas = [Formula(ctx, point.at({last: Index(k)})) for k in range(last.extent)]
        columns = [
            to_memory(formula.value(nest.inputs[0]), result.dtype).splat(point.lanes) for formula in formulas
        ]
        vectors = [ctx.b.place(vector) for vector in woven(columns)]  # All is read before any is written.
        masks = [None] * last.extent if point.mask is None else woven([point.mask] * last.extent)
        first = window.address(formulas[0].indices(nest.writes)) - Index.of(point.lane) * last.extent
        for k, (vector, mask) in enumerate(zip(vectors, masks, strict=True)):
            ctx.b.store(window.buffer, ctx.scalar(first + k * point.lanes), vector, mask)


def emit_scatter(ctx: CodegenContext, stage: Stage) -> None:
    nest = stage.nest
    for (point,) in LoopEmitter(ctx, stage).over(nest.variables, [Point()]):
        formula = Formula(ctx, point)
        at = formula.indices(nest.writes)
        updates = [formula.value(term) for term in nest.inputs]
        now = ctx.b.epoch()
        old = [ctx.b.place(ctx.load(result, at, point, now)) for result in nest.results]
        new = call_region(nest.node.regions[0], old + updates, ctx.target)
        inside = ctx.inside_all(at, nest.results[0].shape, point)
        for result, element in zip(nest.results, new, strict=True):
            ctx.store(result, at, element, point, inside)


def emit_reduction(ctx: CodegenContext, stage: Stage) -> None:
    nest = stage.nest
    fn = monoid(nest.node.regions[0])
    if fn and nest.vector and nest.vector[0] in nest.inner:
        _across_lanes(ctx, stage, fn)
    else:
        _in_order(ctx, stage, fn)


def _in_order(ctx: CodegenContext, stage: Stage, fn: ops.Fn | None) -> None:
    """Each lane makes a result of its own, taking the elements from first to last."""
    b, nest, emitter = ctx.b, stage.nest, LoopEmitter(ctx, stage)
    elements, initial = nest.inputs[: len(nest.results)], nest.inputs[len(nest.results) :]
    unroll = 2 * _CHAINS if fn and len(nest.terms) < _LONG_FORMULA // 2 else 2 if fn else 1
    # Lowering left a sum this long in one piece, expecting lanes to share it.
    long = fn is ops.Fn.ADD and math.prod(var.extent for var in nest.inner) > _LONG_SUM
    widen = long and nest.results[0].dtype is DType.F32

    def start(point: Point, term: Term) -> Variable:
        value = Formula(ctx, point).value(term).splat(point.lanes)
        return b.variable(value.cast(DType.F64) if widen else value)

    for points in emitter.over(nest.outer, [Point()], ctx.copies(unroll)):
        totals = [[start(point, term) for term in initial] for point in points]
        for inner_points in emitter.over(nest.inner, points):
            for point, variables in zip(inner_points, totals, strict=True):
                formula, old = Formula(ctx, point), [b.get(variable) for variable in variables]
                if widen:
                    new = [old[0] + formula.value(elements[0]).cast(DType.F64)]
                elif fn:
                    new = [formula.combine(fn, old[0], elements[0])]
                else:
                    new = call_region(nest.node.regions[0], [*old, *map(formula.value, elements)], ctx.target)
                for variable, value in zip(variables, new, strict=True):
                    b.set(variable, value)
        for point, variables in zip(points, totals, strict=True):
            at = Formula(ctx, point).indices(nest.writes)
            for result, variable in zip(nest.results, variables, strict=True):
                ctx.store(result, at, b.get(variable).cast(register_dtype(result.dtype)), point)


def _across_lanes(ctx: CodegenContext, stage: Stage, fn: ops.Fn) -> None:
    """Lanes take the elements of one result in turn, and are combined as a tree at the end."""
    b, nest, emitter = ctx.b, stage.nest, LoopEmitter(ctx, stage)
    (result,), (element, initial) = nest.results, nest.inputs
    chains = max(1, _CHAINS // math.prod(nest.jammed.values())) if len(nest.terms) < _LONG_FORMULA else 1
    is_long = math.prod(var.extent for var in nest.inner) > _LONG_SUM
    if is_long and fn is ops.Fn.ADD and result.dtype is DType.F32:
        # Lowering has relied on several running sums for accuracy.
        chains = max(chains, _CHAINS // nest.lanes)
    else:
        chains = ctx.copies(chains)
    neutral = scalar(identity(fn, result.dtype)).splat(nest.lanes)

    def pair(x: Expr, y: Expr) -> Expr:
        return combine(fn, x, y, result.dtype, ctx.target)

    for points in emitter.over(nest.outer, [Point()]):
        totals = [b.variable(neutral) for _ in range(chains * len(points))]
        used = 0
        for inner_points in emitter.over(nest.inner, points, chains):
            used = max(used, len(inner_points))
            for inner, total in zip(inner_points, totals, strict=False):
                old = b.get(total)
                new = Formula(ctx, inner).combine(fn, old, element)
                b.set(total, new if inner.mask is None else select(inner.mask, new, old))
        for number, point in enumerate(points):
            folded = _tree(pair, [b.get(total) for total in totals[number : used : len(points)]])
            formula = Formula(ctx, point)
            ctx.store(result, formula.indices(nest.writes), pair(formula.value(initial), folded), point)


def _tree(pair: Callable[[Expr, Expr], Expr], parts: list[Expr]) -> Expr:
    """Combines every lane of every part."""
    while len(parts) > 1:
        parts = [*parts[2:], pair(*parts[:2])]
    (lanes,) = parts
    while half := lanes.lanes // 2:
        lanes = pair(shuffle(lanes, range(half)), shuffle(lanes, range(half, 2 * half)))
    return lanes


def emit_scan(ctx: CodegenContext, stage: Stage) -> None:
    """Running sums, products and extremes."""
    b, nest, emitter, target = ctx.b, stage.nest, LoopEmitter(ctx, stage), ctx.target
    (result,), op = nest.results, nest.node.op
    assert isinstance(op, ops.Cumulative)
    widen = op.fn is ops.Fn.ADD and result.dtype is DType.F32 and nest.inner[0].extent >= _LONG_SUM
    carried = DType.F64 if widen else result.dtype
    for starts in emitter.over(nest.outer, [Point()], ctx.copies(_SIDE_BY_SIDE)):
        carries = [b.variable(scalar(identity(op.fn, carried)).splat(start.lanes)) for start in starts]
        for points in emitter.over(nest.inner, starts):
            for point, carry in zip(points, carries, strict=True):
                formula, before = Formula(ctx, point), b.get(carry)
                last = run = formula.value(nest.inputs[0]).splat(point.lanes)
                if point.lanes > carry.lanes:
                    run = _scan_lanes(op.fn, run, result.dtype, target)
                    last = shuffle(run, [point.lane.high])
                total = combine(op.fn, before.cast(run.dtype), run, result.dtype, target)
                ctx.store(result, formula.indices(nest.writes), total, point)
                b.set(carry, combine(op.fn, before, last.cast(before.dtype), carried, target))


def _scan_lanes(fn: ops.Fn, run: Expr, dtype: DType, target: Target) -> Expr:
    """Scans one vector by doubling."""
    for shift in (1 << k for k in range(run.lanes.bit_length() - 1)):
        earlier = [k - shift if k >= shift else run.lanes for k in range(run.lanes)]
        run = combine(fn, shuffle(run, earlier, scalar(identity(fn, dtype))), run, dtype, target)
    return run
