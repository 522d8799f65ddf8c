"""Evaluates a nest's terms at one point of its loops."""

import bisect
from collections.abc import Generator, Sequence
from typing import TypeAlias

from tensorweld.codegen.context import CodegenContext, Point, is_narrow
from tensorweld.codegen.elements import compute
from tensorweld.codegen.expr import INDEX, Expr, Prim, apply, constant, maximum, minimum, select
from tensorweld.codegen.storage import scalar
from tensorweld.ir import ops, sizes
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import DType
from tensorweld.schedule.index import Index, Indices, Var
from tensorweld.schedule.masks import difference
from tensorweld.schedule.nest import Choose, Combine, Compute, Count, Literal, Lookup, Term, lookups
from tensorweld.target import Target

# Yields each term that must be evaluated before it can go on. Formulas are too deep to recurse on.
_Evaluation: TypeAlias = Generator[Term, None, Expr]


class Formula:
    def __init__(self, ctx: CodegenContext, point: Point) -> None:
        self._ctx = ctx
        self._point = point
        self._indices = dict(point.indices)
        self._substituted: dict[Index, Index] = {}
        self._values: dict[Term, Expr] = {}

    def value(self, wanted: Term) -> Expr:
        pending = [] if wanted in self._values else [(wanted, self._evaluate(wanted))]
        while pending:
            term, evaluation = pending[-1]
            try:
                needed = next(evaluation)
                if needed not in self._values:
                    pending.append((needed, self._evaluate(needed)))
            except StopIteration as finished:
                self._values[term] = finished.value
                pending.pop()
        return self._values[wanted]

    def indices(self, at: Indices) -> Indices:
        for lookup in lookups(at):
            self.value(lookup.source)
        return tuple(map(self._index, at))

    def combine(self, fn: ops.Fn, total: Expr, term: Term, fuse: bool = True) -> Expr:
        """One step of a reduction. A sum takes a product in without rounding it."""
        dtype, form = term.value.dtype, term.form
        element = self.value(term)
        if fuse and fn is ops.Fn.ADD and isinstance(form, Compute) and form.op == ops.Apply(ops.Fn.MULTIPLY):
            x, y = (self._values[factor] for factor in form.operands)
            return multiply_add(x, y, total, dtype, self._ctx.target)
        return combine(fn, total, element, dtype, self._ctx.target)

    def _index(self, index: Index) -> Index:
        if (known := self._substituted.get(index)) is None:
            known = self._substituted[index] = index.substitute(self._variable)
        return known

    def _variable(self, var: Var) -> Index:
        if isinstance(var, Lookup) and var not in self._indices:
            number = self._values[var.source]
            (least, greatest), low, high = number.dtype.limits, *_outer_bounds(var)
            if var.needs_clamp and high < greatest:
                number = minimum(number, high)
            if var.needs_clamp and low > least:
                number = maximum(number, low)
            clamped = number.cast(DType.I32 if number.lanes > 1 and is_narrow(var.high) else INDEX)
            for clamp, end in (minimum, var.high), (maximum, var.low):
                if var.needs_clamp and isinstance(end, sizes.Size):
                    clamped = clamp(clamped, self._ctx.size(end).cast(clamped.dtype))
            self._indices[var] = self._ctx.bind(clamped, var.low, var.high, self._point)
        return self._indices[var]

    def _evaluate(self, term: Term) -> _Evaluation:
        ctx, values = self._ctx, self._values
        match term.form:
            case Compute(ops.Compare() as op, _) if (gap := difference(term)) is not None and _is_small(gap):
                yield from (lookup.source for lookup in lookups([gap]))
                number = ctx.number(self._index(gap), self._point)  # Vectors of indices have 32 bits.
                return compute(op, [number, constant(0, number.dtype)], [number.dtype] * 2, ctx.target)
            case Compute(op, operands):
                yield from operands
                dtypes = [operand.value.dtype for operand in operands]
                return compute(op, [values[operand] for operand in operands], dtypes, ctx.target)
            case Literal(array):
                return scalar(array)
            case Combine(fn, operands):
                yield from operands
                total = values[operands[0]]
                for operand in operands[1:]:
                    # Seen through a view, a product could be inlined in one copy and stored in another.
                    total = self.combine(fn, total, operand, fuse=operand.value is term.value.operands[0])
                return total
            case Count(index):
                yield from (lookup.source for lookup in lookups([index]))
                number = ctx.number(self._index(index), self._point)
                return compute(ops.Convert(term.value.dtype), [number], [number.dtype], ctx.target)
            case Choose() as choice:
                return (yield from self._choose(choice))
        yield from (lookup.source for lookup in lookups(term.at))
        return ctx.load(term.value, tuple(map(self._index, term.at)), self._point)

    def _choose(self, choice: Choose) -> _Evaluation:
        """Evaluates only the operands that the position can reach from this point."""
        yield from (lookup.source for lookup in lookups([choice.position]))
        position, bounds = self._index(choice.position), choice.bounds
        first, last = _reached(position, bounds)
        yield from choice.operands[first : last + 1]
        chosen = self._values[choice.operands[last]]
        for piece in reversed(range(first, last)):
            if piece == first and choice.operands[piece] is choice.operands[last]:
                break  # Padding: the test of the middle piece has ruled out both sides.
            start = bounds[piece - 1] if piece else sizes.smaller(0, position.low)
            here = self._ctx.inside(position - start, bounds[piece] - start, self._point)
            value = self._values[choice.operands[piece]]
            chosen = value if here is None else select(here, value, chosen)
        return chosen


def _is_small(index: Index) -> bool:
    return sizes.surely_le(-sizes.MOST, index.low) and sizes.surely_le(index.high, sizes.MOST)


def _outer_bounds(var: Var) -> tuple[int, int]:
    """Ints that hold its range. A symbolic bound is a tensor's length, give or take its sign."""
    low = max(sizes.least(var.low), -sizes.MOST) if isinstance(var.low, sizes.Size) else var.low
    return low, min(sizes.most(var.high), sizes.MOST) if isinstance(var.high, sizes.Size) else var.high


def _reached(position: Index, bounds: Sequence[int]) -> tuple[int, int]:
    """The first and the last piece that the position may be in."""
    if not sizes.is_symbolic((position.low, position.high, *bounds)):
        return bisect.bisect(bounds, position.low), bisect.bisect(bounds, position.high)
    first = max((k + 1 for k, bound in enumerate(bounds) if sizes.surely_le(bound, position.low)), default=0)
    later = (k for k in range(first, len(bounds)) if sizes.surely_lt(position.high, bounds[k]))
    return first, next(later, len(bounds))


def combine(fn: ops.Fn, x: Expr, y: Expr, dtype: DType, target: Target) -> Expr:
    return compute(ops.Apply(fn), [x, y], [dtype, dtype], target)


def multiply_add(x: Expr, y: Expr, total: Expr, dtype: DType, target: Target) -> Expr:
    if target.has_fma(dtype):
        return apply(Prim.FMA, x, y, total)
    return combine(ops.Fn.ADD, total, combine(ops.Fn.MULTIPLY, x, y, dtype, target), dtype, target)


def call_region(region: Graph, arguments: Sequence[Expr], target: Target) -> list[Expr]:
    """Evaluates a combiner or comparator, in each lane. Lowering has checked that it is this simple."""
    values = dict(zip(region.parameters, arguments, strict=True))
    for node in region.nodes:
        operands = [values[operand] for operand in node.operands]
        if isinstance(node.op, ops.Constant):
            result = scalar(node.op.array.reshape(()))
        elif isinstance(node.op, ops.Elementwise):
            result = compute(node.op, operands, [operand.dtype for operand in node.operands], target)
        else:
            (result,) = operands
        values[node.results[0]] = result
    return [values[result] for result in region.results]
