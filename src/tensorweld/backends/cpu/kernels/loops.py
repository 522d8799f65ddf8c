"""Generates a stage's loops: clipped to the tensor, cut at padding, vectorised and unrolled.

Each generator here yields from inside the loops that it opens, once for each copy of their body.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from tensorweld.backends.cpu.lanes import block_steps, vectors_in_step
from tensorweld.codegen.context import BLOCK, CodegenContext, Point
from tensorweld.codegen.expr import Expr, constant, maximum, minimum, vector
from tensorweld.codegen.formula import Formula
from tensorweld.ir import ops
from tensorweld.ir.sizes import (
    Size,
    ceiling,
    estimate,
    is_symbolic,
    larger,
    least,
    most,
    multiple_of,
    smaller,
    surely_le,
    surely_lt,
)
from tensorweld.ir.types import DType
from tensorweld.schedule.bounds import Span
from tensorweld.schedule.index import ZERO, Index, Var, unflatten
from tensorweld.schedule.nest import Choose, Nest, Pattern
from tensorweld.schedule.plan import Stage

_CODE_BUDGET = 400  # Terms, summed over the copies that cutting or unrolling makes.
_SMALL_CODE_BUDGET = 12
# Of their vectors, only the last may be masked.
_WHOLE_VECTORS = Pattern.SCAN, Pattern.RANK, Pattern.MERGE, Pattern.SORT, Pattern.FFT
_BLOCK_GRANULE = 64
_WORTH_CUTTING = 500  # Cycles.


@dataclass(frozen=True, slots=True)
class Range:
    """From `start` up to `stop`. `alignment` always divides the start."""

    start: Index
    stop: Index
    alignment: int

    @property
    def length(self) -> int | None:
        """None if it differs from tile to tile, or from call to call."""
        difference = self.stop - self.start
        return None if difference.terms or isinstance(difference.offset, Size) else difference.offset


def clipped(ctx: CodegenContext, start: Index, extent: int, low: int, high: int) -> Range | None:
    """The part of a span that lies in [low, high); None if there never is any."""
    stop, alignment = start + extent, start.alignment
    if surely_le(stop.high, low) or surely_le(high, start.low) or surely_le(high, low):
        return None
    if not surely_le(low, start.low):
        alignment = math.gcd(alignment, multiple_of(low))
        start = ctx.bind(maximum(ctx.scalar(start), ctx.size(low)), low, larger(low, start.high))
        alignment = alignment if start.terms else start.alignment
    if not surely_le(stop.high, high):
        highest = high if stop.terms else smaller(high, stop.high)
        stop = ctx.bind(minimum(ctx.scalar(stop), ctx.size(high)), min(least(high), least(stop.low)), highest)
    return Range(start, stop, alignment)


def steps(ctx: CodegenContext, over: Range, width: int, unrolled: bool = False) -> Iterator[Index]:
    """The first index of each whole run of `width` in the range."""
    length = over.length
    if length is not None and (unrolled or length < 2 * width):
        yield from (over.start + offset for offset in range(0, length - width + 1, width))
    elif not surely_lt(over.stop.high - over.start.low, width):
        yield from _counted(ctx, over, width, width)


def indices_below(ctx: CodegenContext, count: int) -> Iterator[Index]:
    return steps(ctx, Range(ZERO, Index(count), 0), 1)


def _counted(ctx: CodegenContext, over: Range, step: int, room: int) -> Iterator[Index]:
    """Steps through the range while `room` indices are left. Counting in units keeps alignment evident."""
    unit = math.gcd(over.alignment, step)
    last = (over.stop - room) // unit
    start, stop, first = ctx.scalar(over.start // unit), ctx.scalar(last + 1), ceiling(over.start.low, unit)
    most_steps = max(0, most((over.stop - over.start).high)) // step + 1
    # The counter's range, which keeps loads in bounds, holds only if the loop runs at all.
    runs = surely_le(room, (over.stop - over.start).low)
    with (
        nullcontext() if runs else ctx.only_if(start < stop),
        ctx.b.loop(start, stop, step // unit, most_steps) as counter,
    ):
        yield ctx.bind(counter, first, first if surely_le(last.high, first) else last.high) * unit


def leftover(ctx: CodegenContext, over: Range, width: int) -> Range | None:
    """What `steps` does not cover."""
    length, alignment = over.length, math.gcd(over.alignment, width)
    if length is not None:
        return Range(over.stop - length % width, over.stop, alignment) if length % width else None
    if (over.stop - over.start).alignment % width == 0:
        return None
    covered = maximum(ctx.scalar(over.stop - over.start), 0) / width * width
    start = ctx.bind(
        ctx.scalar(over.start) + covered, over.start.low, larger(over.stop.high, over.start.high)
    )
    return Range(start, over.stop, alignment)


class LoopEmitter:
    def __init__(self, ctx: CodegenContext, stage: Stage) -> None:
        self._ctx = ctx
        self._nest = stage.nest
        self._loops = stage.loops
        budget = _SMALL_CODE_BUDGET if ctx.target.small_code else _CODE_BUDGET
        self._cuts = ctx.part or _cuts(stage.nest, budget)

    def over(self, variables: Sequence[Var], points: list[Point], unroll: int = 1) -> Iterator[list[Point]]:
        """Extends `points` by these loops. A step of the vector loop gives up to `unroll` points."""
        if not variables:
            yield points
            return
        var, run = variables[0], self._nest.vector
        if var in run[1:]:
            yield from self.over(variables[1:], points, unroll)
            return
        unrolled = self._is_short(variables) and len(points) <= BLOCK
        for piece in self._pieces(var):
            if var in run and self._is_flat(var, piece, points):
                groups = self._within_edges(piece, points[0], unroll)
            elif var in run and (count := vectors_in_step(self._nest, self._ctx.target)) > 1:
                groups = self._wide_vectors(piece, points, count)
            elif var in run:
                groups = self._vectors(piece, points, unroll, unrolled)
            elif var is self._nest.across:
                groups = self._blocks(var, piece, points[0])
            elif var in self._nest.jammed:
                groups = self._jammed(var, piece, points)
            else:
                groups = ([p.at({var: i}) for p in points] for i in steps(self._ctx, piece, 1, unrolled))
            for group in groups:
                yield from self.over(variables[1:], group, unroll)

    def whole_vectors(self, point: Point) -> Iterator[tuple[Point, Expr]]:
        """The vector loop in as few copies as may be, for a long body. Gives how many lanes are on."""
        ctx, lanes, (var,) = self._ctx, self._nest.lanes, self._nest.vector
        rest = clipped(ctx, *self._loops[var], 0, var.extent)
        if rest and (not ctx.target.masks or (rest.length and not rest.length % lanes)):
            yield from (
                (self._vector(point, first, lanes), constant(lanes)) for first in steps(ctx, rest, lanes)
            )
            rest = leftover(ctx, rest, lanes) if lanes > 1 else None
        for first in _counted(ctx, rest, lanes, 1) if rest else ():
            assert rest is not None
            yield self._vector(point, first, rest.stop - first), minimum(ctx.scalar(rest.stop - first), lanes)

    def blocks(self, limit: int) -> Iterator["LoopEmitter"]:
        """Takes the inner loops in blocks of about `limit` steps, whatever their symbolic lengths are."""
        inner = self._nest.inner
        *others, last = [var for var in inner if isinstance(var.extent, Size)]
        fixed = math.prod(var.extent for var in inner if var is not last and var not in others)
        size = -(-max(1, limit // fixed) // _BLOCK_GRANULE) * _BLOCK_GRANULE
        return self._blocks_along([*((var, 1) for var in others), (last, size)])

    def _blocks_along(self, sizes: Sequence[tuple[Var, int]]) -> Iterator["LoopEmitter"]:
        if not sizes:
            yield self
            return
        var, size = sizes[0]
        for block in indices_below(self._ctx, ceiling(var.extent, size)):
            yield from self.within(var, block * size, size)._blocks_along(sizes[1:])

    def within(self, var: Var, start: Index, extent: int) -> "LoopEmitter":
        """Takes only this span of one loop."""
        narrowed = copy.copy(self)
        narrowed._loops = {**self._loops, var: Span(start, extent)}
        return narrowed

    def _is_short(self, variables: Sequence[Var]) -> bool:
        """Whether to write these loops out. Constant addresses let small tensors stay in registers."""
        nest = self._nest
        if nest.pattern in (Pattern.RANK, Pattern.FFT):
            return False  # Each copy would hold a whole sorting network, or loops of its own.
        inside = set(variables) | (set(nest.inner) if variables[0] in nest.outer else set())
        if is_symbolic(self._loops[var].extent for var in inside):
            return False
        trips = math.prod(self._loops[var].extent for var in inside if var not in nest.vector)
        trips *= -(-math.prod(self._loops[var].extent for var in inside if var in nest.vector) // nest.lanes)
        if self._ctx.target.small_code:
            return trips * len(nest.terms) <= _SMALL_CODE_BUDGET
        return trips <= 8 and trips * len(nest.terms) <= _CODE_BUDGET // (1 if trips <= 3 else 4)

    def _pieces(self, var: Var) -> Iterator[Range]:
        start, extent = self._loops[var]
        cuts, scale, run = self._cuts.get(var, set()), 1, self._nest.vector
        if var in run:
            scale = math.prod(inner.extent for inner in run[1:])
            cuts = {cut * scale for cut in cuts}
            if not start.terms and not isinstance(start.offset, Size):
                cuts = {
                    end for cut in cuts for end in _whole_vectors(cut, start.offset * scale, self._nest.lanes)
                }
        ends = sorted(self._ctx.part[var]) if var in self._ctx.part else [0, var.extent]
        low, last = ends[0] * scale, ends[-1] * scale
        inside = (cut for cut in cuts if not (surely_le(cut, low) or surely_le(last, cut)))
        for cut in [*sorted(inside, key=lambda cut: (estimate(cut), str(cut))), last]:
            if piece := clipped(self._ctx, start * scale, extent * scale, low, smaller(cut, last)):
                yield piece
            low = larger(low, cut)  # At other sizes the cuts may come in another order.

    def _jammed(self, var: Var, over: Range, points: list[Point]) -> Iterator[list[Point]]:
        size = self._nest.jammed[var]
        for first in steps(self._ctx, over, size):
            yield [p.at({var: first + k}) for p in points for k in range(size)]
        if rest := leftover(self._ctx, over, size):
            yield from ([p.at({var: index}) for p in points] for index in steps(self._ctx, rest, 1))

    def _blocks(self, var: Var, over: Range, point: Point) -> Iterator[list[Point]]:
        rest: Range | None = over
        for size in dict.fromkeys([block_steps(self._nest), BLOCK]):
            across = Var(0, size - 1)
            for first in steps(self._ctx, rest, size) if rest else ():
                block = point.at({var: first + Index.of(across)})
                yield [replace(block, across=across, column=column) for column in range(size)]
            rest = rest and leftover(self._ctx, rest, size)
        if rest:
            yield from ([point.at({var: index})] for index in steps(self._ctx, rest, 1))

    def _is_flat(self, var: Var, over: Range, points: list[Point]) -> bool:
        """Whether this is a long row, and a mask makes its elements alike towards one end or both."""
        nest = self._nest
        if not nest.edges or nest.vector != (var,) or var is not nest.variables[-1]:
            return False
        is_long = estimate((over.stop - over.start).high) >= 4 * nest.lanes
        return is_long and len(points) == 1 and not nest.across and not self._ctx.target.small_code

    def _within_edges(self, over: Range, row: Point, unroll: int) -> Iterator[list[Point]]:
        """Goes only just beyond each edge. A map then repeats the element that it has found there."""
        ctx, var, granule = self._ctx, self._nest.variables[-1], self._nest.lanes * unroll
        start, length = ctx.scalar(over.start), ctx.scalar(over.stop - over.start)
        first, last = constant(0), length - 1
        for edge in self._nest.edges:
            at_start = ctx.scalar(edge.substitute((row.indices | {var: over.start}).__getitem__))
            if edge.stride(var) == 1:
                last = minimum(last, 1 - at_start)
            else:
                first = maximum(first, at_start - 1)
        last = maximum(last, 0)
        most_runs = ceiling(larger((over.stop - over.start).high, 1), granule)
        low, high = over.start, over.stop
        if any(edge.stride(var) == -1 for edge in self._nest.edges):
            low += ctx.bind(minimum(first, last) / granule, 0, most_runs - 1) * granule
        if any(edge.stride(var) == 1 for edge in self._nest.edges):
            high = over.start + ctx.bind(last / granule + 1, 1, most_runs) * granule
            if over.length is None or over.length % granule:
                lowest = min(least(over.start.low), least(over.stop.low))
                high = ctx.bind(minimum(ctx.scalar(high), start + length), lowest, over.stop.high)
        alignment = math.gcd(over.alignment, granule)
        yield from self._vectors(Range(low, high, alignment), [row], unroll, False)
        if self._nest.pattern is Pattern.MAP:
            self._repeat(row, low, Range(over.start, low, over.alignment))
            self._repeat(row, high - 1, Range(high, over.stop, alignment))

    def _repeat(self, row: Point, source: Index, over: Range) -> None:
        """Copies one element of a map's row over this range."""
        ctx, nest = self._ctx, self._nest
        if over.length == 0:
            return
        with ctx.only_if(ctx.scalar(over.stop - over.start) > 0):
            at = Formula(ctx, row.at({nest.variables[-1]: source})).indices(nest.writes)
            element = ctx.b.place(ctx.load(nest.results[0], at, row))
            for (point,) in self._vectors(over, [row], 1, False):
                ctx.store(nest.results[0], Formula(ctx, point).indices(nest.writes), element, point)

    def _vectors(
        self, over: Range, points: list[Point], unroll: int, unrolled: bool
    ) -> Iterator[list[Point]]:
        ctx, lanes = self._ctx, self._nest.lanes
        if (
            over.length is None
            and unroll > 1
            and surely_lt(over.stop.high - over.start.low, 2 * unroll * lanes)
        ):
            unroll = 1
        for first in steps(ctx, over, lanes * unroll, unrolled):
            yield [self._vector(p, first + k * lanes, lanes) for k in range(unroll) for p in points]
        rest = leftover(ctx, over, lanes * unroll)
        if rest and (length := rest.length):
            offsets = range(0, length, lanes)
            yield [self._vector(p, rest.start + k, min(lanes, length - k)) for k in offsets for p in points]
        elif rest:
            yield from self._masked_vectors(rest, points)

    def _wide_vectors(self, over: Range, points: list[Point], count: int) -> Iterator[list[Point]]:
        """Vectors that fill up to `count` registers. LLVM splits each op on them into neighbouring ones."""
        width = self._nest.lanes * count
        while width > self._nest.lanes and estimate((over.stop - over.start).high) < width:
            width //= 2
        for first in steps(self._ctx, over, width):
            yield [self._vector(p, first, width, width) for p in points]
        rest = leftover(self._ctx, over, width)
        if rest and rest.length is None and self._ctx.target.has_masked_moves:
            yield from self._masked_vectors(rest, points)  # That spares one copy of a long formula.
        elif rest:
            yield from self._vectors(rest, points, 1, False)

    def _masked_vectors(self, over: Range, points: list[Point]) -> Iterator[list[Point]]:
        for first in _counted(self._ctx, over, self._nest.lanes, 1):
            yield [self._vector(p, first, over.stop - first) for p in points]

    def _vector(self, point: Point, first: Index, active: int | Index, width: int = 0) -> Point:
        lanes, run = width or self._nest.lanes, self._nest.vector
        active = 1 if lanes == 1 else active
        if isinstance(active, int):
            lane = Var(0, active - 1)
            mask = None if active == lanes else vector([k < active for k in range(lanes)], DType.BOOL)
        else:
            lane = Var(0, lanes - 1)
            mask = vector(range(lanes), DType.I32) < minimum(self._ctx.scalar(active), lanes).cast(DType.I32)
        at = unflatten(first + Index.of(lane), tuple(var.extent for var in run))
        return replace(point.at(dict(zip(run, at, strict=True))), lanes=lanes, lane=lane, mask=mask)


def _whole_vectors(cut: int, origin: int, lanes: int) -> tuple[int, ...]:
    """The vector that a cut falls in becomes a piece. At a symbolic cut, a masked vector ends the piece."""
    return (cut,) if isinstance(cut, Size) else (cut - (cut - origin) % lanes, cut + (origin - cut) % lanes)


def _cuts(nest: Nest, budget: int) -> dict[Var, set[int]]:
    """Where to split loops so that padding and concatenation need no test inside each piece."""
    found: dict[Var, set[int]] = defaultdict(set)
    for term in nest.terms:
        if isinstance(choice := term.form, Choose) and len(choice.position.terms) == 1:
            ((var, scale),) = choice.position.terms.items()
            is_loop = var in nest.variables and var not in nest.vector[1:]
            if isinstance(var, Var) and is_loop and not isinstance(scale, Size):
                distances = (bound - choice.position.offset for bound in choice.bounds)
                cuts = (-(-d // scale) if scale > 0 else d // scale + 1 for d in distances)
                found[var].update(cut for cut in cuts if _is_usable(cut, var, nest))
    op, size = nest.node.op, len(nest.terms)
    chosen: dict[Var, set[int]] = {}
    if isinstance(op, ops.Concatenate):  # Its pieces have no code in common, so these cuts are free.
        var = nest.variables[op.axis]
        free = found.pop(var, set())
        chosen[var] = set() if var in nest.jammed else free
    for var in sorted(found, key=nest.variables.index, reverse=True):
        if nest.cycles >= _WORTH_CUTTING and size * (len(found[var]) + 1) <= budget:
            chosen[var] = found[var]
            size *= len(found[var]) + 1
    return chosen


def _is_usable(cut: int, var: Var, nest: Nest) -> bool:
    if isinstance(cut, Size) and nest.pattern in _WHOLE_VECTORS and var in nest.vector:
        return False
    return not (surely_le(cut, 0) or surely_le(var.extent, cut))
