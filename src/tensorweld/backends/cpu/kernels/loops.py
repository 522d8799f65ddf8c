"""Generates a stage's loops: clipped to the tensor, cut at padding, vectorised and unrolled.

Each generator here yields from inside the loops that it opens, once for each copy of their body.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from tensorweld.backends.cpu.lanes import block_steps
from tensorweld.codegen.context import BLOCK, CodegenContext, Point
from tensorweld.codegen.expr import maximum, minimum, vector
from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.schedule.index import Index, Var, unflatten
from tensorweld.schedule.nest import Choose, Nest, Pattern
from tensorweld.schedule.plan import Stage

_CODE_BUDGET = 400  # Terms, summed over the copies that cutting or unrolling makes.
_SMALL_CODE_BUDGET = 12
_WORTH_CUTTING = 500  # Cycles.


@dataclass(frozen=True, slots=True)
class Range:
    """From `start` up to `stop`. `alignment` always divides the start."""

    start: Index
    stop: Index
    alignment: int

    @property
    def length(self) -> int | None:
        """None if it differs from tile to tile."""
        difference = self.stop - self.start
        return None if difference.terms else difference.offset


def clipped(ctx: CodegenContext, start: Index, extent: int, low: int, high: int) -> Range | None:
    """The part of a span that lies in [low, high); None if there never is any."""
    stop, alignment = start + extent, start.alignment
    if stop.high <= low or start.low >= high:
        return None
    if start.low < low:
        start = ctx.bind(maximum(ctx.scalar(start), low), low, max(low, start.high))
        alignment = math.gcd(alignment, low) if start.terms else low
    if stop.high > high:
        stop = ctx.bind(minimum(ctx.scalar(stop), high), min(high, stop.low), high)
    return Range(start, stop, alignment)


def steps(ctx: CodegenContext, over: Range, width: int, unrolled: bool = False) -> Iterator[Index]:
    """The first index of each whole run of `width` in the range."""
    length = over.length
    if length is not None and (unrolled or length < 2 * width):
        yield from (over.start + offset for offset in range(0, length - width + 1, width))
    elif over.stop.high - over.start.low >= width:
        yield from _counted(ctx, over, width, width)


def _counted(ctx: CodegenContext, over: Range, step: int, room: int) -> Iterator[Index]:
    """Steps through the range while `room` indices are left. Counting in units keeps alignment evident."""
    unit = math.gcd(over.alignment, step)
    last = (over.stop - room) // unit
    start, stop, least = ctx.scalar(over.start // unit), ctx.scalar(last + 1), -(-over.start.low // unit)
    most = max(0, (over.stop - over.start).high) // step + 1
    # The counter's range, which keeps loads in bounds, holds only if the loop runs at all.
    runs = (over.stop - over.start).low >= room
    with (
        nullcontext() if runs else ctx.only_if(start < stop),
        ctx.b.loop(start, stop, step // unit, most) as counter,
    ):
        yield ctx.bind(counter, least, max(last.high, least)) * unit


def leftover(ctx: CodegenContext, over: Range, width: int) -> Range | None:
    """What `steps` does not cover."""
    length, alignment = over.length, math.gcd(over.alignment, width)
    if length is not None:
        return Range(over.stop - length % width, over.stop, alignment) if length % width else None
    covered = maximum(ctx.scalar(over.stop - over.start), 0) / width * width
    start = ctx.bind(ctx.scalar(over.start) + covered, over.start.low, max(over.stop.high, over.start.high))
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
            if var in run:
                groups = self._vectors(piece, points, unroll, unrolled)
            elif var is self._nest.across:
                groups = self._blocks(var, piece, points[0])
            elif var in self._nest.jammed:
                groups = self._jammed(var, piece, points)
            else:
                groups = ([p.at({var: i}) for p in points] for i in steps(self._ctx, piece, 1, unrolled))
            for group in groups:
                yield from self.over(variables[1:], group, unroll)

    def _is_short(self, variables: Sequence[Var]) -> bool:
        """Whether to write these loops out. Constant addresses let small tensors stay in registers."""
        nest = self._nest
        if nest.pattern is Pattern.RANK:
            return False  # Each copy would hold a whole sorting network.
        inside = set(variables) | (set(nest.inner) if variables[0] in nest.outer else set())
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
            if not start.terms:  # Keep vectors whole: the one that a cut falls in becomes a piece.
                lanes, origin = self._nest.lanes, start.offset * scale
                cuts = {
                    cut + move for cut in cuts for move in (-((cut - origin) % lanes), (origin - cut) % lanes)
                }
        ends = self._ctx.part.get(var, {0, var.extent})
        first, last = min(ends) * scale, max(ends) * scale
        for low, high in itertools.pairwise([first, *sorted(x for x in cuts if first < x < last), last]):
            if piece := clipped(self._ctx, start * scale, extent * scale, low, high):
                yield piece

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

    def _vectors(
        self, over: Range, points: list[Point], unroll: int, unrolled: bool
    ) -> Iterator[list[Point]]:
        ctx, lanes = self._ctx, self._nest.lanes
        if over.length is None and unroll > 1 and over.stop.high - over.start.low < 2 * unroll * lanes:
            unroll = 1
        for first in steps(ctx, over, lanes * unroll, unrolled):
            yield [self._vector(p, first + k * lanes, lanes) for k in range(unroll) for p in points]
        rest = leftover(ctx, over, lanes * unroll)
        if rest and (length := rest.length):
            offsets = range(0, length, lanes)
            yield [self._vector(p, rest.start + k, min(lanes, length - k)) for k in offsets for p in points]
        elif rest:
            for first in _counted(ctx, rest, lanes, 1):
                yield [self._vector(p, first, rest.stop - first) for p in points]

    def _vector(self, point: Point, first: Index, active: int | Index) -> Point:
        lanes, run = self._nest.lanes, self._nest.vector
        active = 1 if lanes == 1 else active
        if isinstance(active, int):
            lane = Var(0, active - 1)
            mask = None if active == lanes else vector([k < active for k in range(lanes)], DType.BOOL)
        else:
            lane = Var(0, lanes - 1)
            mask = vector(range(lanes), DType.I32) < minimum(self._ctx.scalar(active), lanes).cast(DType.I32)
        at = unflatten(first + Index.of(lane), tuple(var.extent for var in run))
        return replace(point.at(dict(zip(run, at, strict=True))), lanes=lanes, lane=lane, mask=mask)


def _cuts(nest: Nest, budget: int) -> dict[Var, set[int]]:
    """Where to split loops so that padding and concatenation need no test inside each piece."""
    found: dict[Var, set[int]] = defaultdict(set)
    for term in nest.terms:
        if isinstance(choice := term.form, Choose) and len(choice.position.terms) == 1:
            ((var, scale),) = choice.position.terms.items()
            if isinstance(var, Var) and var in nest.variables and var not in nest.vector[1:]:
                distances = (bound - choice.position.offset for bound in choice.bounds)
                cuts = (-(-d // scale) if scale > 0 else d // scale + 1 for d in distances)
                found[var].update(cut for cut in cuts if 0 < cut < var.extent)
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
