"""Matrix products: a register tile of a few rows, run down one panel of columns at a time."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import TypeAlias

from tensorweld.backends.cpu.kernels.loops import LoopEmitter, Range, clipped, indices_below, leftover, steps
from tensorweld.backends.cpu.kernels.zeros import ZeroSkipper, can_skip_zeros
from tensorweld.codegen.context import CodegenContext, Point, is_narrow
from tensorweld.codegen.expr import INDEX, Expr, constant, dot, floor_divide, maximum, minimum, vector
from tensorweld.codegen.formula import Formula, multiply_add
from tensorweld.codegen.statements import Prefetch, Variable
from tensorweld.ir import ops
from tensorweld.ir.sizes import Size, ceiling, estimate, larger, surely_le
from tensorweld.ir.types import DType
from tensorweld.schedule.buffer import Space
from tensorweld.schedule.index import ZERO, Index, Var, unflatten
from tensorweld.schedule.nest import Read
from tensorweld.schedule.plan import Stage
from tensorweld.target import dot_step

Row: TypeAlias = dict[Var, Index]

_MAX_BLOCK_DEPTH = 2048  # Longer sums are taken in blocks, for accuracy as much as for the cache.
_UNCACHED_BYTES, _MANY_COLUMNS = 24 << 20, 512
_ROW_BYTES = 4096  # Of a block of such a large left factor, so that many of its rows stay in cache together.
_UNROLL = 2
_LINE = 64  # Bytes.
_MANY_GROUPS = 64  # Of rows. With more, waiting for a panel in the first group hardly shows.


def emit_matmul(ctx: CodegenContext, stage: Stage) -> None:
    _Product(ctx, stage).emit()


class Rows:
    """Deals the rows of a product out to register tiles. A tile may span several lines of an image.

    The `joined` loops are counted as one. The caller runs the `outer` ones.
    """

    def __init__(self, ranges: Mapping[Var, Range], height: int) -> None:
        *self.outer, first = ranges
        self._height = height
        self._inner: list[tuple[Var, Index, int]] = []  # Each loop after the first, its start and its length.
        while self.outer and (length := ranges[first].length) and (length * self._stride) % height:
            self._inner.insert(0, (first, ranges[first].start, length))
            first = self.outer.pop()
        self.joined = [first, *(var for var, _, _ in self._inner)]
        self.is_sized = isinstance(first.extent, Size)
        over, stride = ranges[first], self._stride
        self._range = Range(over.start * stride, over.stop * stride, over.alignment * stride)

    @property
    def _stride(self) -> int:
        return math.prod(length for _, _, length in self._inner)

    def groups(self, ctx: CodegenContext) -> Iterator[list[Row]]:
        height = self._height
        for first in steps(ctx, self._range, height):
            yield [self._row(first + k) for k in range(height)]
        rest = leftover(ctx, self._range, height) if height > 1 else None
        if rest and (length := rest.length):
            yield [self._row(rest.start + k) for k in range(length)]
        elif rest:  # How many are left depends on the tile: take them in half groups, repeating the last.
            half, last = -(-height // 2), ctx.scalar(rest.stop - 1)
            few = half // 2 if self.is_sized and not ctx.target.small_code else 0
            with ctx.b.loop(ctx.scalar(rest.start), last + (1 - few), half) as start:
                yield self._clamped(ctx, start, half, last)
            if few:  # Any remainder may come, and one row alone often does.
                start = ctx.scalar(rest.start)
                start += floor_divide(maximum(last - start + (half - few), 0), constant(half)) * half
                with ctx.only_if(start <= last):
                    yield self._clamped(ctx, start, few, last)

    def count(self, ctx: CodegenContext) -> Expr:
        """About how many groups there are."""
        length = maximum(ctx.scalar(self._range.stop - self._range.start), 1)
        return (length + (self._height - 1)).cast(DType.I32) / self._height

    def _clamped(self, ctx: CodegenContext, start: Expr, count: int, last: Expr) -> list[Row]:
        most = self.joined[0].extent * self._stride - 1
        return [self._row(ctx.bind(minimum(start + k, last), 0, most)) for k in range(count)]

    def _row(self, count: Index) -> Row:
        row = {}
        for var, start, length in reversed(self._inner):
            row[var], count = start + count % length, count // length
        return row | {self.joined[0]: count}


class _Product:
    def __init__(self, ctx: CodegenContext, stage: Stage) -> None:
        nest, op = stage.nest, stage.nest.node.op
        assert isinstance(op, ops.Matmul)
        self.ctx, self.nest, self.loops, self.height = ctx, nest, stage.loops, op.height
        self.emitter = LoopEmitter(ctx, stage)
        self.batch, self.rows = nest.outer[: op.batch_rank], nest.outer[op.batch_rank : -1]
        self.column = nest.outer[-1]
        self.depth, self.in_panel = nest.inner[: -2 if op.group else -1], nest.inner[-1]
        self.step = dot_step(ctx.target, op.group) if op.group else None
        self.width = self.in_panel.extent
        self.lane = Var(0, nest.lanes - 1)
        self.result = nest.results[0]
        self.streamed = op.streamed
        # The right factor may be a formula, as when weights are widened. This is most of what it reads.
        along = (
            term
            for term in nest.reads
            if self.in_panel in term.variables and self.depth[-1] in term.variables
        )
        self.panels = max(along, key=lambda term: term.value.type.typical.nbytes, default=None)

    def emit(self) -> None:
        ctx, spans = self.ctx, (*self.rows, self.column)
        ranges = {var: part for var in spans if (part := clipped(ctx, *self.loops[var], 0, var.extent))}
        if len(ranges) < len(spans):
            return
        columns = ranges.pop(self.column)
        rows = Rows(ranges, self.height)
        self.pace = self._pace(rows)
        self.groups = rows.count(ctx) if rows.is_sized and not rows.outer else None
        panels = Range(columns.start // self.width, (columns.stop - 1) // self.width + 1, 1)
        for (point,) in self.emitter.over(self.batch, [Point()]):
            for panel, block, some in self._order(panels, ranges):
                self._run_down(point.at({self.column: panel * self.width}), some or rows, block, columns)

    def _order(
        self, panels: Range, ranges: Mapping[Var, Range]
    ) -> Iterator[tuple[Index, Range, Rows | None]]:
        """Each block of each panel meets all the rows, or a few at a time if they would not stay in cache."""
        ctx, (row, *others) = self.ctx, ranges
        depth = min(self._block_size(), self.depth[0].typical) * math.prod(x.typical for x in self.depth[1:])
        fitting = ctx.target.l2_bytes // (depth * self.result.dtype.itemsize)
        size, columns = fitting // 2 // self.height * self.height, estimate(self.loops[self.column].extent)
        is_large = estimate(self.loops[row].extent) > 2 * fitting and columns >= 4 * self.width
        if not is_large or 2 * size < 3 * self.width or others or self.pace or self.step:
            for panel in steps(ctx, panels, 1):
                yield from ((panel, block, None) for block in self._depth_blocks())
            return
        over = ranges[row]
        for block in self._depth_blocks():
            with ctx.b.loop(ctx.scalar(over.start), stop := ctx.scalar(over.stop), size) as first:
                start = ctx.bind(first, over.start.low, over.stop.high - 1)
                end = ctx.bind(minimum(first + size, stop), over.start.low, over.stop.high)
                some = Rows({row: Range(start, end, 1)}, self.height)
                yield from ((panel, block, some) for panel in steps(ctx, panels, 1))

    def _run_down(self, top: Point, rows: Rows, block: Range, columns: Range) -> None:
        """Multiplies all the rows by one block of a panel."""
        ctx, offsets = self.ctx, range(0, self.width, self.nest.lanes)

        def panel(depth: Index) -> list[Expr]:
            return [self._right(top.at({self.depth[0]: depth}), offset) for offset in offsets]

        self._aim_ahead(top, block)
        zeros = ZeroSkipper(ctx, self.nest, block, panel) if can_skip_zeros(ctx, self.nest) else None
        for (corner,) in self.emitter.over(rows.outer, [top]):
            for group in rows.groups(ctx):
                points = [corner.at(row) for row in group]
                with ctx.only_if(self._is_read(points)) if self.nest.edges else nullcontext():
                    totals = self._multiply(corner, group, zeros.needed(points) if zeros else block)
                    for total in itertools.chain(*totals) if zeros else ():
                        # A sum that has underflowed to -0 must not show which zeros were skipped.
                        ctx.b.set(total, ctx.b.get(total) + 0.0)
                    self._store(corner, group, block, columns, totals)

    def _is_read(self, rows: Sequence[Point]) -> Expr:
        """Whether some of a register tile lies within each of the mask's edges."""
        within = []
        for edge in self.nest.edges:
            nearest = edge - (self.width - 1) if edge.stride(self.column) == -1 else edge
            distances = [self.ctx.scalar(nearest.substitute(row.indices.__getitem__)) for row in rows]
            within.append(reduce(minimum, distances) <= 0)
        return reduce(operator.and_, within)

    def _block_size(self) -> int:
        """Steps of the outermost depth loop, so that a block of a panel stays in the second-level cache."""
        extent, inner = self.depth[0].extent, math.prod(var.typical for var in self.depth[1:])
        room = self.ctx.target.l2_bytes * (3 if self.streamed else 4) // 10
        fitting = room // (self.width * self.result.dtype.itemsize)
        left = math.prod(var.typical for var in (*self.rows, *self.depth)) * self.result.dtype.itemsize
        if left >= _UNCACHED_BYTES and self.column.typical >= _MANY_COLUMNS and not self.streamed:
            fitting = min(fitting, _ROW_BYTES // self.result.dtype.itemsize)
        size = max(1, min(fitting, _MAX_BLOCK_DEPTH) // inner)
        return size if isinstance(extent, Size) else ceiling(extent, ceiling(extent, size))

    def _depth_blocks(self) -> Iterator[Range]:
        extent, size = self.depth[0].extent, self._block_size()
        count = larger(ceiling(extent, size), 1)  # With no depth, there are still zeros to store.
        for block in indices_below(self.ctx, count):
            piece = clipped(self.ctx, block * size, size, 0, extent)
            assert piece is not None
            yield piece

    def _pace(self, rows: Rows) -> float:
        """Bytes to prefetch at each step of depth, so that all the groups of rows together fetch a panel."""
        groups = estimate(math.prod(self.loops[var].extent for var in rows.outer))
        if rows.outer or not rows.is_sized:  # Or else `_prefetch` divides by their number at run time.
            groups *= max(
                1, ceiling(estimate(math.prod(self.loops[x].extent for x in rows.joined)), self.height)
            )
        if not (self.streamed and self.panels and groups <= _MANY_GROUPS):
            return 0
        window = self.ctx.windows[self.panels.value]
        stride = window.address(self.panels.at).stride(self.depth[-1])
        is_whole = window.buffer.space is Space.PARAMETER
        return estimate(stride) * self.panels.value.dtype.itemsize / groups if is_whole and stride else 0

    def _aim_ahead(self, corner: Point, block: Range) -> None:
        """Starts the prefetches where this block of the panel ends, which is where the next one begins."""
        if self.pace and (read := self.panels):
            end = corner.at(dict.fromkeys(self.nest.inner, ZERO) | {self.depth[0]: block.stop})
            address = self.ctx.windows[read.value].address(Formula(self.ctx, end).indices(read.at))
            self.ahead = self.ctx.b.variable(self.ctx.scalar(address * read.value.dtype.itemsize))

    def _prefetch(self, steps: int, height: int) -> None:
        if not (self.pace and self.panels):
            return
        b, buffer = self.ctx.b, self.ctx.windows[self.panels.value].buffer
        ahead, nbytes = b.get(self.ahead), math.ceil(steps * self.pace)
        offsets: Sequence[Expr | int] = range(0, nbytes, _LINE)
        advance: Expr | int = nbytes
        if self.groups is not None:  # A whole group has little time to spare, and is seldom the only one.
            count = ceiling(len(offsets), 2 if height == self.height else 1)
            step = minimum((self.groups + (nbytes // count - 1)) / self.groups, _LINE).cast(INDEX)
            offsets, advance = [step * k for k in range(count)], step * count
        for offset in offsets:
            b.emit(Prefetch(buffer, b.place(ahead + offset)))
        b.set(self.ahead, ahead + advance)

    def _depths(self, corner: Point, block: Range, height: int) -> Iterator[Point]:
        runs: list[tuple[Var, ...]] = [(var,) for var in self.depth]
        ranges = [block, *(Range(ZERO, Index(var.extent), 0) for var in self.depth[1:])]
        if len(runs) > 2 and self._continues(*self.depth[-2:]):  # As a window's row does, over few channels.
            runs[-2:] = [self.depth[-2:]]
            ranges[-2:] = [Range(ZERO, Index(self.depth[-2].extent * self.depth[-1].extent), 0)]
        has_room = self._has_room_to_unroll(height)

        def at(point: Point, run: tuple[Var, ...], index: Index) -> Point:
            return point.at(dict(zip(run, unflatten(index, tuple(var.extent for var in run)), strict=True)))

        def walk(level: int, point: Point) -> Iterator[Point]:
            run, over = runs[level], ranges[level]
            if level + 1 < len(ranges):
                for index in steps(self.ctx, over, 1):
                    yield from walk(level + 1, at(point, run, index))
                return
            unroll = (
                self.ctx.copies(_UNROLL) if has_room and over.length and over.length % _UNROLL == 0 else 1
            )
            is_short = surely_le(math.prod(var.extent for var in run), self.ctx.copies(2 * _UNROLL))
            for index in steps(self.ctx, over, unroll, unrolled=is_short):
                self._prefetch(unroll, height)
                yield from (at(point, run, index + k) for k in range(unroll))

        return walk(0, corner)

    def _has_room_to_unroll(self, height: int) -> bool:
        """LLVM weaves unrolled steps together, and spills sums if their operands do not all fit."""
        target, vectors = self.ctx.target, self.width // self.nest.lanes
        if target.architecture != "x86_64":
            elements = height + _UNROLL  # It loads those of all the rows first.
        elif target.masks:
            elements = 3 * (vectors < 4)  # Wider tiles are not woven.
        else:
            elements = _UNROLL * (height > 8)
        fits = (height + _UNROLL) * vectors + elements <= target.registers_for(self.result.dtype)
        return fits and (not self.step or self.step.instructions == 1)

    def _continues(self, outer: Var, inner: Var) -> bool:
        """Whether these two loops walk through both factors' memory as one."""
        addresses = [self.ctx.windows[term.value].address(term.at) for term in self.nest.reads]
        strides = [(address.stride(outer), address.stride(inner)) for address in addresses]
        is_plain = all(isinstance(term.form, Read) for term in self.nest.inputs) and not isinstance(
            inner.extent, Size
        )
        return is_plain and all(step is not None and jump == step * inner.extent for jump, step in strides)

    def _multiply(self, corner: Point, rows: list[Row], block: Range) -> list[list[Variable]]:
        b, lanes = self.ctx.b, self.nest.lanes
        offsets = range(0, self.width, lanes)
        zero = constant(0, self.result.dtype).splat(lanes)
        totals = [[b.variable(zero) for _ in offsets] for _ in rows]
        for point in self._depths(corner, block, len(rows)):
            right = [b.place(self._right(point, offset)) for offset in offsets]
            for row, row_totals in zip(rows, totals, strict=True):
                left = self._left(point.at(row))
                for factor, total in zip(right, row_totals, strict=True):
                    b.set(total, self._added(b.get(total), left, factor))
        return totals

    def _left(self, point: Point) -> Expr:
        """One element, or one group."""
        if not self.step:
            return Formula(self.ctx, point).value(self.nest.inputs[0])
        group, lane = self.step.group, Var(0, self.step.group - 1)
        point = Point(point.indices | {self.nest.inner[-2]: Index.of(lane)}, group, lane)
        return Formula(self.ctx, point).value(self.nest.inputs[0]).cast(self.step.lhs).splat(group)

    def _right(self, point: Point, column: int) -> Expr:
        """What one vector of sums takes."""
        group = self.step.group if self.step else 1
        lane = self.lane if group == 1 else Var(0, group * self.nest.lanes - 1)
        indices = point.indices | {self.in_panel: Index.of(lane) // group + column}
        if self.step:
            indices[self.nest.inner[-2]] = Index.of(lane) % group
        value = Formula(self.ctx, Point(indices, lane.extent, lane)).value(self.nest.inputs[1])
        return value.cast(self.step.rhs).splat(lane.extent) if self.step else value

    def _added(self, total: Expr, left: Expr, right: Expr) -> Expr:
        if self.step and self.step.group > 1:
            return dot(total, left, right)
        return multiply_add(left, right, total, self.result.dtype, self.ctx.target)

    def _store(
        self, corner: Point, rows: list[Row], block: Range, columns: Range, totals: list[list[Variable]]
    ) -> None:
        ctx, b, lanes = self.ctx, self.ctx.b, self.nest.lanes
        places = []
        for k, offset in enumerate(range(0, self.width, lanes)):
            first = corner.indices[self.column] + offset
            mask = self._column_mask(first, columns)
            for row, row_totals in zip(rows, totals, strict=True):
                indices = row | {self.column: first + Index.of(self.lane)}
                point = Point(corner.indices | indices, lanes, self.lane, mask)
                places.append((Formula(ctx, point).indices(self.nest.writes), point, row_totals[k]))
        if not surely_le(block.start.high, 0):
            with b.when(ctx.scalar(block.start) > 0):
                now = b.epoch()
                for at, point, total in places:
                    b.set(total, b.get(total) + ctx.load(self.result, at, point, now))
        for at, point, total in places:
            ctx.store(self.result, at, b.get(total), point)

    def _column_mask(self, first: Index, columns: Range) -> Expr | None:
        """Which lanes from column `first` belong to this tile."""
        start, extent = self.loops[self.column]
        if start.alignment % self.width == extent % self.width == self.column.extent % self.width == 0:
            return None
        lanes = self.nest.lanes
        if surely_le(0, (first - columns.start).low) and surely_le(lanes, (columns.stop - first).low):
            return None
        narrow = DType.I32 if is_narrow(self.column.extent) else DType.I64
        low, high = (self.ctx.scalar(end - first).cast(narrow) for end in (columns.start, columns.stop))
        lane = vector(range(lanes), narrow)
        return (lane >= low) & (lane < high)
