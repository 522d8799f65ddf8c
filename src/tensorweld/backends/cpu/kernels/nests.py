"""Generates maps, updates, reductions and scans."""

import math
from collections.abc import Callable

from tensorweld.backends.cpu.kernels.loops import LoopEmitter
from tensorweld.backends.cpu.lanes import sums_side_by_side
from tensorweld.codegen.context import CodegenContext, Point, woven
from tensorweld.codegen.expr import Expr, constant, select, shuffle
from tensorweld.codegen.formula import Formula, call_region, combine
from tensorweld.codegen.statements import Variable
from tensorweld.codegen.storage import register_dtype, scalar, to_memory
from tensorweld.ir import ops
from tensorweld.ir.patterns import identity, monoid
from tensorweld.ir.sizes import Size, surely_le, surely_lt
from tensorweld.ir.types import DType
from tensorweld.schedule.index import Index, Var
from tensorweld.schedule.nest import Nest, Term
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
    unroll = 1 if _is_widened(nest, ctx.target) else min(unroll, sums_side_by_side(nest) or unroll)
    # Lowering left a sum this long in one piece, expecting lanes to share it.
    in_blocks = _takes_blocks(nest, fn, _LONG_SUM)
    widen = _is_f32_sum(nest, fn) and not in_blocks and not surely_le(_length(nest), _LONG_SUM)

    def start(point: Point, term: Term, is_wide: bool) -> Variable:
        value = Formula(ctx, point).value(term).splat(point.lanes)
        return b.variable(value.cast(DType.F64) if is_wide else value)

    def take(part: LoopEmitter, points: list[Point], totals: list[list[Variable]]) -> None:
        for inner_points in part.over(nest.inner, points):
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

    for points in emitter.over(nest.outer, [Point()], ctx.copies(unroll)):
        totals = [[start(point, term, widen or in_blocks) for term in initial] for point in points]
        for part in emitter.blocks(_LONG_SUM // 2) if in_blocks else ():
            sums = [[b.variable(constant(-0.0, DType.F32).splat(point.lanes))] for point in points]
            take(part, points, sums)
            for (total,), (own,) in zip(totals, sums, strict=True):
                b.set(total, b.get(total) + b.get(own).cast(DType.F64))
        if not in_blocks:
            take(emitter, points, totals)
        for point, variables in zip(points, totals, strict=True):
            at = Formula(ctx, point).indices(nest.writes)
            for result, variable in zip(nest.results, variables, strict=True):
                ctx.store(result, at, b.get(variable).cast(register_dtype(result.dtype)), point)


def _is_widened(nest: Nest, target: Target) -> bool:
    """Whether one vector of running values fills enough registers to hide the latency."""
    return nest.lanes >= _CHAINS * target.lanes(nest.results[0].dtype)


def _length(nest: Nest) -> int:
    return math.prod(var.extent for var in nest.inner)


def _is_f32_sum(nest: Nest, fn: ops.Fn | None) -> bool:
    return fn is ops.Fn.ADD and nest.results[0].dtype is DType.F32


def _takes_blocks(nest: Nest, fn: ops.Fn | None, limit: int) -> bool:
    """A sum of symbolic length may be far longer than lowering expected. Its blocks are added up in f64."""
    return _is_f32_sum(nest, fn) and isinstance(_length(nest), Size) and not surely_le(_length(nest), limit)


def _across_lanes(ctx: CodegenContext, stage: Stage, fn: ops.Fn) -> None:
    """Lanes take the elements of one result in turn, and are combined as a tree at the end."""
    b, nest, emitter = ctx.b, stage.nest, LoopEmitter(ctx, stage)
    (result,), (element, initial) = nest.results, nest.inputs
    chains = max(1, _CHAINS // math.prod(nest.jammed.values())) if len(nest.terms) < _LONG_FORMULA else 1
    if _is_widened(nest, ctx.target):
        chains = 1
    elif _is_f32_sum(nest, fn) and not surely_le(_length(nest), _LONG_SUM):
        # Lowering has relied on several running sums for accuracy.
        chains = max(chains, _CHAINS // nest.lanes)
    else:
        chains = ctx.copies(chains)
    neutral, block = scalar(identity(fn, result.dtype)).splat(nest.lanes), _LONG_SUM * nest.lanes

    def pair(x: Expr, y: Expr) -> Expr:
        return combine(fn, x, y, result.dtype, ctx.target)

    def folded(part: LoopEmitter, points: list[Point]) -> list[Expr]:
        totals = [b.variable(neutral) for _ in range(chains * len(points))]
        used = len(points)
        for inner_points in part.over(nest.inner, points, chains):
            used = max(used, len(inner_points))
            for inner, total in zip(inner_points, totals, strict=False):
                old = b.get(total)
                new = Formula(ctx, inner).combine(fn, old, element)
                b.set(total, new if inner.mask is None else select(inner.mask, new, old))
        return [_tree(pair, [b.get(x) for x in totals[k : used : len(points)]]) for k in range(len(points))]

    def in_blocks(points: list[Point]) -> list[Expr]:
        totals = [b.variable(constant(-0.0, DType.F64)) for _ in points]
        for part in emitter.blocks(block):
            for total, own in zip(totals, folded(part, points), strict=True):
                b.set(total, b.get(total) + own.cast(DType.F64))
        return [b.get(total).cast(DType.F32) for total in totals]

    for points in emitter.over(nest.outer, [Point()]):
        totals = in_blocks(points) if _takes_blocks(nest, fn, block) else folded(emitter, points)
        for point, total in zip(points, totals, strict=True):
            formula = Formula(ctx, point)
            ctx.store(result, formula.indices(nest.writes), pair(formula.value(initial), total), point)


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
    widen = _is_f32_sum(nest, op.fn) and not surely_lt(_length(nest), _LONG_SUM)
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
