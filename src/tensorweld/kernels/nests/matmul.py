"""Matrix products: a register tile of a few rows, run down one panel of columns at a time."""

import math
from collections.abc import Iterator

from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.kernels.formula import Formula, multiply_add
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.loops.expr import Expr, constant, minimum, vector
from tensorweld.kernels.loops.statements import Prefetch, Variable
from tensorweld.kernels.sweep import Range, Sweep, clipped, leftover, steps
from tensorweld.memory.buffer import Space
from tensorweld.plan.index import ZERO, Index, Var
from tensorweld.plan.nest import Read
from tensorweld.plan.steps import Stage

_MAX_BLOCK_DEPTH = 2048  # Longer sums are taken in blocks, for accuracy as much as for the cache.
_UNROLL = 2
_LINE = 64  # Bytes.
_MANY_GROUPS = 64  # Of rows. With more, waiting for a panel in the first group hardly shows.


def emit_matmul(frame: Frame, stage: Stage) -> None:
    _Product(frame, stage).emit()


class _Product:
    def __init__(self, frame: Frame, stage: Stage) -> None:
        nest, op = stage.nest, stage.nest.node.op
        assert isinstance(op, ops.Matmul)
        self.frame, self.nest, self.loops, self.height = frame, nest, stage.loops, op.height
        self.sweep = Sweep(frame, stage)
        self.batch, self.outer_rows = nest.outer[: op.batch_rank], nest.outer[op.batch_rank : -2]
        self.row, self.column = nest.outer[-2:]
        self.depth, self.in_panel = nest.inner[:-1], nest.inner[-1]
        self.width = self.in_panel.extent
        self.lane = Var(0, nest.lanes - 1)
        self.result = nest.results[0]
        self.pace = self._pace() if op.streamed else 0

    def _pace(self) -> float:
        """Bytes to prefetch at each step of depth, so that all the groups of rows together fetch a panel."""
        rhs = self.nest.inputs[1]
        groups = math.prod(self.loops[var].extent for var in self.outer_rows)
        groups *= -(-self.loops[self.row].extent // self.height)
        is_whole = (
            isinstance(rhs.form, Read) and self.frame.windows[rhs.value].buffer.space is Space.PARAMETER
        )
        return self.width * rhs.value.dtype.itemsize / groups if is_whole and groups <= _MANY_GROUPS else 0

    def emit(self) -> None:
        rows, columns = (
            clipped(self.frame, *self.loops[var], 0, var.extent) for var in (self.row, self.column)
        )
        if not rows or not columns:
            return
        panels = Range(columns.start // self.width, (columns.stop - 1) // self.width + 1, 1)
        for (point,) in self.sweep.over(self.batch, [Point()]):
            for panel in steps(self.frame, panels, 1):
                for block in self._depth_blocks():
                    self._aim_ahead(point.at({self.column: panel * self.width}), block)
                    for (start,) in self.sweep.over(self.outer_rows, [point]):
                        corner = start.at({self.column: panel * self.width})
                        for group in self._row_groups(rows):
                            totals = self._multiply(corner, group, block)
                            self._store(corner, group, block, columns, totals)

    def _depth_blocks(self) -> Iterator[Range]:
        """Cuts the outermost depth loop so that a block of the panel stays in the second-level cache."""
        extent, inner = self.depth[0].extent, math.prod(var.extent for var in self.depth[1:])
        fitting = self.frame.target.l2_bytes * 2 // 5 // (self.width * self.result.dtype.itemsize)
        count = -(-extent // max(1, min(fitting, _MAX_BLOCK_DEPTH) // inner))
        size = -(-extent // count)
        for block in steps(self.frame, Range(ZERO, Index(-(-extent // size)), 1), 1):
            piece = clipped(self.frame, block * size, size, 0, extent)
            assert piece is not None
            yield piece

    def _aim_ahead(self, corner: Point, block: Range) -> None:
        """Starts the prefetches where this block of the panel ends, which is where the next one begins."""
        if self.pace:
            rhs = self.nest.inputs[1]
            end = corner.at(dict.fromkeys(self.nest.inner, ZERO) | {self.depth[0]: block.stop})
            address = self.frame.windows[rhs.value].address(Formula(self.frame, end).indices(rhs.at))
            self.ahead = self.frame.b.variable(self.frame.scalar(address * rhs.value.dtype.itemsize))

    def _prefetch(self, steps: int) -> None:
        if self.pace:
            b, buffer = self.frame.b, self.frame.windows[self.nest.inputs[1].value].buffer
            ahead, nbytes = b.get(self.ahead), math.ceil(steps * self.pace)
            for offset in range(0, nbytes, _LINE):
                b.emit(Prefetch(buffer, b.place(ahead + offset)))
            b.set(self.ahead, ahead + nbytes)

    def _row_groups(self, rows: Range) -> Iterator[list[Index]]:
        frame = self.frame
        for first in steps(frame, rows, self.height):
            yield [first + k for k in range(self.height)]
        rest = leftover(frame, rows, self.height) if self.height > 1 else None
        if rest and (length := rest.length):
            yield [rest.start + k for k in range(length)]
        elif rest:  # How many are left depends on the tile: take them in half groups, repeating the last.
            half, last = -(-self.height // 2), frame.scalar(rest.stop - 1)
            with frame.b.loop(frame.scalar(rest.start), last + 1, half) as start:
                yield [frame.bind(minimum(start + k, last), 0, self.row.high) for k in range(half)]

    def _depths(self, corner: Point, block: Range) -> Iterator[Point]:
        ranges = [block, *(Range(ZERO, Index(var.extent), 0) for var in self.depth[1:])]

        def walk(level: int, point: Point) -> Iterator[Point]:
            var, over = self.depth[level], ranges[level]
            if level + 1 < len(ranges):
                for index in steps(self.frame, over, 1):
                    yield from walk(level + 1, point.at({var: index}))
                return
            unroll = _UNROLL if over.length and over.length % _UNROLL == 0 else 1
            for index in steps(self.frame, over, unroll, unrolled=var.extent <= 2 * _UNROLL):
                self._prefetch(unroll)
                yield from (point.at({var: index + k}) for k in range(unroll))

        return walk(0, corner)

    def _multiply(self, corner: Point, rows: list[Index], block: Range) -> list[list[Variable]]:
        frame, b, lanes, (lhs, rhs) = self.frame, self.frame.b, self.nest.lanes, self.nest.inputs
        offsets = [Index.of(self.lane) + k for k in range(0, self.width, lanes)]
        zero = constant(0, self.result.dtype).splat(lanes)
        totals = [[b.variable(zero) for _ in offsets] for _ in rows]
        for point in self._depths(corner, block):
            across = [Point(point.indices | {self.in_panel: offset}, lanes, self.lane) for offset in offsets]
            right = [b.place(Formula(frame, part).value(rhs)) for part in across]
            for row, row_totals in zip(rows, totals, strict=True):
                left = Formula(frame, point.at({self.row: row})).value(lhs)
                for factor, total in zip(right, row_totals, strict=True):
                    b.set(total, multiply_add(left, factor, b.get(total), self.result.dtype, frame.target))
        return totals

    def _store(
        self, corner: Point, rows: list[Index], block: Range, columns: Range, totals: list[list[Variable]]
    ) -> None:
        frame, b, lanes = self.frame, self.frame.b, self.nest.lanes
        places = []
        for k, offset in enumerate(range(0, self.width, lanes)):
            first = corner.indices[self.column] + offset
            mask = self._column_mask(first, columns)
            for row, row_totals in zip(rows, totals, strict=True):
                indices = {self.row: row, self.column: first + Index.of(self.lane)}
                point = Point(corner.indices | indices, lanes, self.lane, mask)
                places.append((Formula(frame, point).indices(self.nest.writes), point, row_totals[k]))
        if block.start.high > 0:
            with b.when(frame.scalar(block.start) > 0):
                now = b.epoch()
                for at, point, total in places:
                    b.set(total, b.get(total) + frame.load(self.result, at, point, now))
        for at, point, total in places:
            frame.store(self.result, at, b.get(total), point)

    def _column_mask(self, first: Index, columns: Range) -> Expr | None:
        """Which lanes from column `first` belong to this tile."""
        start, extent = self.loops[self.column]
        if start.alignment % self.width == extent % self.width == self.column.extent % self.width == 0:
            return None
        lanes = self.nest.lanes
        if (first - columns.start).low >= 0 and (columns.stop - first).low >= lanes:
            return None
        narrow = DType.I32 if self.column.extent < 1 << 30 else DType.I64
        low, high = (self.frame.scalar(end - first).cast(narrow) for end in (columns.start, columns.stop))
        lane = vector(range(lanes), narrow)
        return (lane >= low) & (lane < high)
