"""Matrix products and convolutions, in the blocks that `plan.gpu.products` chose."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorweld.backends.gpu.blocks import FRAGMENT_BYTES, FRAGMENT_SIDE, Blocking, blocking, product_loops
from tensorweld.backends.gpu.kernels.context import GpuContext
from tensorweld.backends.gpu.kernels.maps import bytes_saved
from tensorweld.backends.gpu.kernels.walk import Step, Walk
from tensorweld.backends.gpu.target import VECTOR_BYTES
from tensorweld.backends.gpu.teams import consecutive_bytes
from tensorweld.codegen.context import Point
from tensorweld.codegen.elements import compute
from tensorweld.codegen.expr import Expr, Prim, constant, minimum, select
from tensorweld.codegen.formula import Formula, combine, multiply_add
from tensorweld.codegen.statements import TileLoad, TileProduct, Variable
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.schedule.index import Index, Var, flatten, unflatten
from tensorweld.schedule.plan import Stage

_TRANSPOSED_BYTES = 32


class Panel:
    """One factor on its way through shared memory. Its `side` is the left's rows, or the right's columns.

    `fetch` starts the loads of its elements, and `share` computes and stores those. In between, the block can
    use the panel before, so that it does not wait for memory. The two take turns in the halves of `buffer`.
    """

    def __init__(self, ctx: GpuContext, stage: Stage, cut: Blocking, is_right: bool) -> None:
        nest, (_, rows, columns, depth) = stage.nest, product_loops(stage.nest)
        self._ctx, self._cut, self._term = ctx, cut, nest.inputs[is_right]
        self.is_right = is_right
        self._side = cut.columns if is_right else cut.rows
        self.buffer = ctx.scratch(cut.panel_bytes(cut.rows) * is_right, cut.panel_bytes(self._side))
        self._free, self._depth = Walk.of(stage, columns if is_right else rows), Walk.of(stage, depth)
        self._reads = [term for term in nest.reads if not term.variables.isdisjoint(self._free.loops)]
        self._along_depth = self._consecutive(self._depth) >= self._consecutive(self._free)
        # The tensor cores want the depth last, but a warp can transpose two-byte elements as it loads them.
        self.has_depth_last = cut.on_tensor_cores and (self._along_depth or cut.dtype.itemsize != 2)
        self._width = 1

    def address(self, half: Index, free: Index, depth: Index) -> Index:
        cut, start = self._cut, half * (self.buffer.nbytes // 2 // self._cut.dtype.itemsize)
        if self.has_depth_last:
            return start + free * (cut.depth + cut.padding) + depth
        return start + depth * (self._side + cut.padding) + free

    def prepare(self, batch: Step, part: Index) -> None:
        """For the part with this number along the side."""
        self._batch, self._first = batch, part * self._side
        run = self._cut.depth if self._along_depth else self._side
        share = max(1, self._side * self._cut.depth // self._ctx.threads)
        self._width = math.gcd(VECTOR_BYTES // self._term.value.dtype.itemsize, run, share)
        any_turn = Index.of(Var(0, self._cut.turns(self._depth.size) - 1))
        if not bytes_saved(self._ctx, self._reads, self._step(self._places()[0], any_turn)):
            self._width = 1

    def fetch(self, turn: Index) -> list[list[Expr]]:
        runs = [
            [self._element(point, place, turn) for point in self._step(place, turn).points]
            for place in self._places()
        ]
        for load in _loads([element for run in runs for element in run]):
            self._ctx.b.place(load)
        return runs

    def share(self, runs: Sequence[Sequence[Expr]], half: Index) -> None:
        ctx, step = self._ctx, Step(lane=Var(0, self._width - 1))
        lane = Index.of(step.lane)
        for (free, depth), run in zip(self._places(), runs, strict=True):
            at = (free, depth + lane) if self._along_depth else (free + lane, depth)
            with ctx.guard(ctx.inside_all((free, depth), (self._side, self._cut.depth), Point())):
                ctx.write(self.buffer, self._cut.dtype, self.address(half, *at), run, step)

    def _element(self, point: Point, place: tuple[Index, Index], turn: Index) -> Expr:
        ctx, source, dtype = self._ctx, self._term.value.dtype, self._cut.dtype
        element = Formula(ctx, point).value(self._term)
        if source is not dtype:
            element = compute(ops.Convert(dtype), [element], [source], ctx.target)
        depth = turn * self._cut.depth + place[1] + point.column * self._along_depth
        # Rows past the end may hold anything, as they are not stored. But every depth is summed.
        is_real = ctx.inside(depth, self._depth.size, point)
        return element if is_real is None else select(is_real, element, 0)

    def _consecutive(self, walk: Walk) -> int:
        moving = [var for var, span in walk.loops.items() if span.extent > 1]
        return consecutive_bytes(self._reads, moving[-1]) if moving else 0

    def _places(self) -> list[tuple[Index, Index]]:
        """Along the side and the depth, where each of this thread's runs starts."""
        ctx, depth, side = self._ctx, self._cut.depth, self._side
        starts = [(ctx.own + k) * self._width for k in range(0, side * depth // self._width, ctx.threads)]
        run, across = (depth, side) if self._along_depth else (side, depth)
        if self._along_depth != self.has_depth_last:  # Longer runs would be stored in the same few banks.
            run = min(run, max(self._width, _TRANSPOSED_BYTES // self._cut.dtype.itemsize))
        places = [(x // run % across, x // (run * across) * run + x % run) for x in starts]
        return places if self._along_depth else [(along, row) for row, along in places]

    def _step(self, place: tuple[Index, Index], turn: Index) -> Step:
        free, depth = self._first + place[0], turn * self._cut.depth + place[1]
        if self._along_depth:
            return replace(self._depth, width=self._width).at(depth, self._free.at(free, self._batch))
        return replace(self._free, width=self._width).at(free, self._depth.at(depth, self._batch))


def _loads(exprs: Sequence[Expr]) -> list[Expr]:
    pending, seen, loads = list(reversed(exprs)), set(), []
    while pending:
        if (expr := pending.pop()) not in seen:
            seen.add(expr)
            if expr.prim is Prim.LOAD:
                loads.append(expr)
            else:
                pending += reversed(expr.args)
    return loads


# The sums of a product that one thread keeps, and how a pair of panels adds to them.

Run: TypeAlias = tuple[Index, Index, Sequence[Expr]]  # A row, a first column, and neighbouring sums.
_SIDE_BY_SIDE = 8  # Threads. A warp then reads 4 by 8 vectors, which shared memory gives at once.
_UNROLLED = 16  # Steps of the depth.


class ThreadSums:
    """A thread's rows and columns come in vectors, and neighbouring threads take neighbouring ones."""

    def __init__(self, ctx: GpuContext, cut: Blocking) -> None:
        self._ctx, self._cut = ctx, cut
        down, across = cut.rows // cut.unit_rows, cut.columns // cut.unit_columns
        near = min(across, _SIDE_BY_SIDE)
        self.slice, far, row, column = unflatten(ctx.own, (cut.slices, across // near, down, near))
        self._rows = self._vectors(row, cut.rows, cut.unit_rows)
        self._columns = self._vectors(far * near + column, cut.columns, cut.unit_columns)
        zero = constant(0, cut.dtype)
        self._sums = [[ctx.b.variable(zero) for _ in range(cut.unit_columns)] for _ in range(cut.unit_rows)]

    def _vectors(self, place: Index, side: int, own: int) -> list[tuple[Index, int]]:
        width = min(own, VECTOR_BYTES // self._cut.dtype.itemsize)
        return [(place * width + k * (side // own), width) for k in range(0, own, width)]

    def add(self, left: Panel, right: Panel, half: Index) -> None:
        ctx, b, cut = self._ctx, self._ctx.b, self._cut
        for step in ctx.count(cut.depth // cut.slices, unrolled=_UNROLLED):
            depth = step * cut.slices + self.slice
            xs, ys = self._read(left, half, self._rows, depth), self._read(right, half, self._columns, depth)
            for x, sums in zip(xs, self._sums, strict=True):
                for y, total in zip(ys, sums, strict=True):
                    b.set(total, multiply_add(x, y, b.get(total), cut.dtype, ctx.target))

    def _read(
        self, panel: Panel, half: Index, vectors: Sequence[tuple[Index, int]], depth: Index
    ) -> list[Expr]:
        ctx, now, elements = self._ctx, self._ctx.b.epoch(), []
        for first, width in vectors:
            step = Step(lane=Var(0, width - 1))
            address = panel.address(half, first + Index.of(step.lane), depth)
            elements += [ctx.read(panel.buffer, self._cut.dtype, address, p, now) for p in step.points]
        return elements

    def runs(self) -> Iterator[Run]:
        rows = [first + k for first, width in self._rows for k in range(width)]
        for row, sums in zip(rows, self._sums, strict=True):
            for k, (column, width) in enumerate(self._columns):
                yield row, column, [*map(self._ctx.b.get, sums[k * width : (k + 1) * width])]


class WarpSums:
    """On the tensor cores. PTX gives each group of four threads a row, and each of the four its words."""

    def __init__(self, ctx: GpuContext, cut: Blocking) -> None:
        self._ctx, self._cut = ctx, cut
        shape = cut.slices, cut.rows // cut.unit_rows, cut.columns // cut.unit_columns, ctx.gpu.warp
        self.slice, down, across, self._lane = unflatten(ctx.own, shape)
        self._rows = [down * cut.unit_rows + k for k in range(0, cut.unit_rows, FRAGMENT_SIDE)]
        self._columns = [across * cut.unit_columns + k for k in range(0, cut.unit_columns, FRAGMENT_SIDE)]
        zero, tiles = constant(0, cut.sum_dtype), 2 * len(self._rows) * len(self._columns)
        self._sums = [tuple(ctx.b.variable(zero) for _ in range(4)) for _ in range(tiles)]

    def add(self, left: Panel, right: Panel, half: Index) -> None:
        cut, deep = self._cut, FRAGMENT_BYTES // self._cut.dtype.itemsize
        for step in self._ctx.count(cut.depth // cut.slices // deep, unrolled=_UNROLLED):
            depth = (step * cut.slices + self.slice) * deep
            xs = [self._fragment(left, half, row, depth) for row in self._rows]
            pairs = [self._fragment(right, half, column, depth) for column in self._columns]
            ys = [words[k : k + 2] for words in pairs for k in (0, 2)]  # A tile has only eight columns.
            for (x, y), sums in zip(itertools.product(xs, ys), self._sums, strict=True):
                self._ctx.b.emit(TileProduct(cut.dtype, sums, x, y))

    def _fragment(self, panel: Panel, half: Index, free: Index, depth: Index) -> tuple[Expr, ...]:
        ctx, in_vector = self._ctx, VECTOR_BYTES // self._cut.dtype.itemsize
        *corner, row = unflatten(self._lane, (2, 2, 8))
        deeper, further = (
            reversed(corner) if panel.is_right else corner
        )  # As the product wants its registers.
        free, depth = free + further * 8, depth + deeper * in_vector
        at = (free + row, depth) if panel.has_depth_last else (free, depth + row)
        words = tuple(Variable(DType.U32, 1) for _ in range(4))
        first_word = ctx.b.place(ctx.scalar(panel.address(half, *at) // (in_vector // 4)))
        ctx.b.emit(TileLoad(words, panel.buffer, first_word, not panel.has_depth_last))
        return tuple(map(ctx.b.get, words))

    def runs(self) -> Iterator[Run]:
        columns = [column + k for column in self._columns for k in (0, 8)]
        group, member = unflatten(self._lane, (8, 4))
        for (row, column), sums in zip(itertools.product(self._rows, columns), self._sums, strict=True):
            for k in 0, 1:
                yield row + group + 8 * k, column + member * 2, [*map(self._ctx.b.get, sums[2 * k :][:2])]


def emit_product(ctx: GpuContext, stage: Stage) -> None:
    nest, cut = stage.nest, blocking(stage, ctx.threads, ctx.gpu)
    batches, rows, columns, depth = (Walk.of(stage, loops) for loops in product_loops(nest))
    left, right = Panel(ctx, stage, cut, False), Panel(ctx, stage, cut, True)
    parts = batches.size, -(-rows.size // cut.rows), -(-columns.size // cut.columns)
    for part in ctx.count(parts[0] * parts[1] * parts[2]):
        number, down, across = unflatten(part, parts)
        batch = batches.at(number)
        sums = WarpSums(ctx, cut) if cut.on_tensor_cores else ThreadSums(ctx, cut)
        left.prepare(batch, down)
        right.prepare(batch, across)
        _sum(ctx, sums, (left, right), cut.turns(depth.size))
        for row, column, run in sums.runs() if cut.slices == 1 else _joined(ctx, sums, cut):
            step = replace(columns, width=len(run)).at(
                across * cut.columns + column, rows.at(down * cut.rows + row, batch)
            )
            with ctx.guard(ctx.holds(step.guards)):
                at = Formula(ctx, step.points[0]).indices(nest.writes)
                ctx.store_lanes(nest.results[0], at, run, step)


def _sum(ctx: GpuContext, sums: ThreadSums | WarpSums, panels: tuple[Panel, Panel], turns: int) -> None:
    """The loads for the next turn are under way while this one adds. The last turn loads its own again."""
    for panel, elements in [(panel, panel.fetch(Index())) for panel in panels]:
        panel.share(elements, Index())
    ctx.barrier()
    for turn in ctx.count(turns):
        following = ctx.bind(minimum(ctx.scalar(turn + 1), turns - 1), 0, turns - 1)
        fetched = [(panel, panel.fetch(following)) for panel in panels if turns > 1]
        sums.add(*panels, turn % 2)
        for panel, elements in fetched:
            panel.share(elements, (turn + 1) % 2)
        ctx.barrier()


def _joined(ctx: GpuContext, sums: ThreadSums | WarpSums, cut: Blocking) -> Iterator[Run]:
    """Adds up the slices, through shared memory."""
    dtype, shape = cut.sum_dtype, (cut.slices, cut.rows, cut.columns)
    buffer = ctx.scratch(0, cut.slices * cut.rows * cut.columns * dtype.itemsize)
    for row, column, run in sums.runs():
        step = Step(lane=Var(0, len(run) - 1))
        ctx.write(buffer, dtype, flatten((sums.slice, row, column + Index.of(step.lane)), shape), run, step)
    ctx.barrier()
    width = min(cut.columns, VECTOR_BYTES // dtype.itemsize, max(1, cut.rows * cut.columns // ctx.threads))
    step, now = Step(lane=Var(0, width - 1)), ctx.b.epoch()
    for number in ctx.deal(cut.rows * cut.columns // width):
        row, column = unflatten(number * width, shape[1:])
        places = [flatten((Index(k), row, column + Index.of(step.lane)), shape) for k in range(cut.slices)]
        totals = []
        for point in step.points:
            parts = [ctx.read(buffer, dtype, place, point, now) for place in places]
            while len(parts) > 1:
                parts = [*parts[2:], combine(Fn.ADD, parts[0], parts[1], dtype, ctx.target)]
            totals += parts
        yield row, column, totals
    ctx.barrier()
