"""Skips the steps at both ends of a product's depth in which a masked factor is zero.

A step is skipped only if the other factor is finite there, since zero times infinity is NaN. Both facts are
tested as the kernel runs, so the mask itself can be of any kind.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from tensorweld.backends.cpu.kernels.loops import Range
from tensorweld.codegen.context import CodegenContext, Point
from tensorweld.codegen.expr import Expr, any_lane, constant, minimum
from tensorweld.codegen.formula import Formula
from tensorweld.codegen.statements import Variable
from tensorweld.schedule.index import Index, Var
from tensorweld.schedule.nest import Nest, Read

_Measure: TypeAlias = Callable[[Expr], Expr]  # Zero for the elements that allow a step to be skipped.


def can_skip_zeros(ctx: CodegenContext, nest: Nest) -> bool:
    """The left factor is searched a vector at a time, so its rows must lie along memory."""
    left, (depth, *others) = nest.inputs[0], nest.inner
    if nest.masked_factor is None or len(others) > 1 or nest.lanes == 1 or ctx.target.small_code:
        return False
    is_along = isinstance(left.form, Read) and ctx.windows[left.value].address(left.at).stride(depth) == 1
    return is_along and left.value.dtype.is_float


class ZeroSkipper:
    """For one block of one panel. What it learns of the panel serves all the groups of rows."""

    def __init__(
        self, ctx: CodegenContext, nest: Nest, block: Range, panel: Callable[[Index], Sequence[Expr]]
    ) -> None:
        """`panel` gives the right factor's vectors at a depth."""
        self._ctx, self._nest, self._block, self._panel = ctx, nest, block, panel
        self._passed = {at_end: ctx.b.variable(constant(0)) for at_end in (True, False)}

    def needed(self, rows: Sequence[Point]) -> Range:
        ctx, (start, stop) = self._ctx, (self._block.start, self._block.stop)
        room = ctx.scalar(stop - start)
        last = self._skipped(rows, True, room)
        first = self._skipped(rows, False, room - last)
        ends = ctx.scalar(start) + first, ctx.scalar(stop) - last
        low, high = (ctx.bind(end, start.low, stop.high) for end in ends)
        return Range(low, high, 1)

    def _skipped(self, rows: Sequence[Point], at_end: bool, room: Expr) -> Expr:
        """How many steps to skip at one end."""
        b, masked = self._ctx.b, self._nest.masked_factor
        searches = [
            (b.variable(constant(0)), lambda first, measure: self._in_rows(rows, first, measure)),
            (self._passed[at_end], self._in_panel),
        ]
        measures: list[_Measure] = [Expr.__abs__, _fault]  # The masked factor comes first.
        for (passed, search), measure in zip(searches[:: -1 if masked else 1], measures, strict=True):
            self._advance(passed, at_end, room, search, measure)
            room = minimum(room, b.get(passed))
        return room

    def _advance(
        self,
        passed: Variable,
        at_end: bool,
        room: Expr,
        search: Callable[[Index, _Measure], Expr],
        measure: _Measure,
    ) -> None:
        ctx, b, block, size = self._ctx, self._ctx.b, self._block, self._nest.lanes
        with b.repeat():
            count = b.get(passed)
            b.break_if(count + size > room)
            first = ctx.scalar(block.stop - size) - count if at_end else ctx.scalar(block.start) + count
            total = search(ctx.bind(first, 0, self._nest.inner[0].extent - size), measure)
            b.break_if(any_lane(total.ne(0.0)))
            b.set(passed, count + size)

    def _in_rows(self, rows: Sequence[Point], first: Index, measure: _Measure) -> Expr:
        nest, lane = self._nest, Var(0, self._nest.lanes - 1)
        along = {nest.inner[0]: first + Index.of(lane)}
        points = (Point(row.indices | along, nest.lanes, lane) for row in rows)
        return reduce(operator.add, [measure(Formula(self._ctx, x).value(nest.inputs[0])) for x in points])

    def _in_panel(self, first: Index, measure: _Measure) -> Expr:
        ctx, b, size = self._ctx, self._ctx.b, self._nest.lanes
        total = b.variable(constant(0.0, self._nest.results[0].dtype).splat(size))
        with b.loop(0, size) as step:
            vectors = self._panel(first + ctx.bind(step, 0, size - 1))
            b.set(total, b.get(total) + reduce(operator.add, map(measure, vectors)))
        return b.get(total)


def _fault(x: Expr) -> Expr:
    """NaN unless x is finite."""
    return x - x
