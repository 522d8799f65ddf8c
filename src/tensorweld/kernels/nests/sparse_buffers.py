"""The two buffers that a sparse product works in, and the copies into one and out of the other.

Only these copies know about edges and layouts. What is computed past a panel's last row is not used.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType
from tensorweld.kernels.formula import Formula
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.loops.expr import constant, minimum, vector
from tensorweld.kernels.shuffles import transposed
from tensorweld.kernels.sweep import Range, leftover, steps
from tensorweld.memory.buffer import Buffer
from tensorweld.plan.index import ZERO, Index, Indices, Var
from tensorweld.plan.nest import Read
from tensorweld.plan.steps import Stage


def least(frame: Frame, x: Index, y: Index) -> Index:
    if (y - x).low >= 0 or (x - y).low >= 0:
        return x if (y - x).low >= 0 else y
    return frame.bind(minimum(frame.scalar(x), frame.scalar(y)), min(x.low, y.low), min(x.high, y.high))


@dataclass(frozen=True, slots=True)
class Matrix:
    """Where a panel's inputs or sums are. Both are counted from the first that it holds."""

    buffer: Buffer
    first: Index
    feature_step: int
    row_step: int

    def address(self, feature: Index, row: Index | int) -> Index:
        return self.first + feature * self.feature_step + row * self.row_step


class Buffers:
    """Both have their rows last if lanes run along those. A tensor that is like one is used in place."""

    def __init__(self, frame: Frame, stage: Stage, op: ops.SparseMatmul, outputs: int) -> None:
        self.frame, self.nest, self.op = frame, stage.nest, op
        self.row, self.output = self.nest.outer[:: -1 if op.rows_last else 1]
        x, (result,) = self.nest.inputs[0], self.nest.results
        self.dtype = result.dtype
        self.lanes = self.nest.lanes if op.along_rows else frame.target.lanes(self.dtype)
        has_panels = op.rows_last and _is_cut_at(stage, self.row, op.width)
        has_chunks = _is_cut_at(stage, self.output, op.chunk * self.nest.inner[-1].extent)
        is_read = has_panels and op.packed and isinstance(x.form, Read)
        reads = is_read and self._suits(x.value, x.at, self.nest.inner[0])
        writes = has_panels and has_chunks and self._suits(result, self.nest.writes, self.output)
        self._slab = None if reads else self._allocate(op.slab)
        self._sums = None if writes else self._allocate(outputs)
        if self._slab and op.rows_last and not has_panels:  # Stray bits could be subnormal, and slow.
            with frame.b.loop(0, op.slab * op.width, self.lanes) as at:
                frame.b.store(self._slab.buffer, at, constant(0, self.dtype).splat(self.lanes))

    def _suits(self, value: Value, at: Indices, feature: Var) -> bool:
        address = self.frame.windows[value].address(at)
        return (address.stride(feature), address.stride(self.row)) == (self.op.width, 1)

    def _allocate(self, features: int) -> Matrix:
        # A last vector is moved whole, though only part of it is wanted.
        buffer = self.frame.b.allocate((features + self.lanes - 1) * self.op.width * self.dtype.itemsize)
        return (
            Matrix(buffer, ZERO, self.op.width, 1)
            if self.op.along_rows
            else Matrix(buffer, ZERO, 1, features)
        )

    def _in_place(self, value: Value, at: Indices, corner: dict[Var, Index]) -> Matrix:
        window = self.frame.windows[value]
        first = window.address(Formula(self.frame, Point(corner)).indices(at))
        return Matrix(window.buffer, first, self.op.width, 1)

    def slab(self, panel: Range, depths: Range) -> Matrix:
        """Filled with these inputs."""
        frame, depth, x, slab = self.frame, self.nest.inner[0], self.nest.inputs[0], self._slab
        if slab is None:
            return self._in_place(x.value, x.at, {self.row: panel.start, depth: depths.start})
        for first, row, points in self._squares(panel, depth, depths):
            parts = [Formula(frame, point).value(x).splat(self.lanes) for point in points]
            for k, part in enumerate(transposed(parts)):
                frame.b.store(slab.buffer, frame.scalar(slab.address(first - depths.start + k, row)), part)
        return slab

    def sums(self, panel: Range, origin: Index) -> Matrix:
        """For the outputs from `origin` on."""
        corner = {self.row: panel.start, self.output: origin}
        return self._sums or self._in_place(self.nest.results[0], self.nest.writes, corner)

    def finish(self, panel: Range, outputs: Range, origin: Index) -> None:
        """Writes these of the sums to the result."""
        frame, sums = self.frame, self._sums
        if sums is None:
            return
        for first, row, points in self._squares(panel, self.output, outputs):
            places = (frame.scalar(sums.address(first - origin + k, row)) for k in range(len(points)))
            parts = [frame.b.load(sums.buffer, self.dtype, at, self.lanes) for at in places]
            for point, part in zip(points, transposed(parts), strict=True):
                at = Formula(frame, point).indices(self.nest.writes)
                frame.store(self.nest.results[0], at, part, point)

    def _squares(self, panel: Range, var: Var, over: Range) -> Iterator[tuple[Index, Index, list[Point]]]:
        """A tensor's vectors, singly or in squares to transpose, after the `var` and row they start at."""
        frame, op = self.frame, self.op
        if op.rows_last:
            for index in steps(frame, over, 1):
                for first, point in self._vectors(self.row, panel):
                    yield index, first - panel.start, [point.at({var: index})]
            return
        together = self.lanes if op.along_rows else 1
        for offset in steps(frame, Range(ZERO, Index(op.width), 0), together):
            rows = [least(frame, panel.start + offset + k, panel.stop - 1) for k in range(together)]
            for first, point in self._vectors(var, over):
                yield first, offset, [point.at({self.row: row}) for row in rows]

    def _vectors(self, var: Var, over: Range) -> Iterator[tuple[Index, Point]]:
        frame, lanes, lane = self.frame, self.lanes, Var(0, self.lanes - 1)
        for first in steps(frame, over, lanes, unrolled=var is self.row):
            yield first, Point({var: first + Index.of(lane)}, lanes, lane)
        is_even = over.alignment % lanes == over.stop.alignment % lanes == 0
        if is_even or not (rest := leftover(frame, over, lanes)):
            return
        count = frame.scalar(rest.stop - rest.start)
        with frame.only_if(count > 0):
            mask = vector(range(lanes), DType.I32) < count.cast(DType.I32)
            yield rest.start, Point({var: rest.start + Index.of(lane)}, lanes, lane, mask)


def _is_cut_at(stage: Stage, var: Var, size: int) -> bool:
    """Whether each tile has whole pieces of this size."""
    start, extent = stage.loops[var]
    return start.alignment % size == extent % size == var.extent % size == 0
