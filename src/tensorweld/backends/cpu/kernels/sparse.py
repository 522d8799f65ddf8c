"""Products with sparse constants.

A slab of a panel of rows is copied to a buffer that stays in the first-level cache. Each output then adds up
the inputs that it has weights for, so a weight costs one broadcast, and a load and an FMA for each vector.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorweld.backends.cpu.kernels.loops import Range, clipped, indices_below, leftover, steps
from tensorweld.codegen.context import CodegenContext, Point, transposed
from tensorweld.codegen.expr import INDEX, Expr, Prim, constant, load, load_run, minimum, shuffle, vector
from tensorweld.codegen.formula import Formula, multiply_add
from tensorweld.codegen.statements import Variable
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.sizes import smaller, surely_le
from tensorweld.ir.types import DType, Kind
from tensorweld.schedule.buffer import Buffer
from tensorweld.schedule.index import ZERO, Index, Indices, Var
from tensorweld.schedule.nest import Read, Term
from tensorweld.schedule.plan import Stage

_LONG_DEPTH = 4096  # Beyond this each slab is summed by itself, for accuracy.


def emit_sparse(ctx: CodegenContext, stage: Stage) -> None:
    _Product(ctx, stage).emit()


def least(ctx: CodegenContext, x: Index, y: Index) -> Index:
    if (is_first := surely_le(0, (y - x).low)) or surely_le(0, (x - y).low):
        return x if is_first else y
    return ctx.bind(minimum(ctx.scalar(x), ctx.scalar(y)), smaller(x.low, y.low), smaller(x.high, y.high))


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
    """The two buffers that a sparse product works in, and the copies into one and out of the other.

    Only these copies know about edges and layouts. What is computed past a panel's last row is not used.

    Both have their rows last if lanes run along those. A tensor that is like one is used in place.
    """

    def __init__(self, ctx: CodegenContext, stage: Stage, op: ops.SparseMatmul, outputs: int) -> None:
        self.ctx, self.nest, self.op = ctx, stage.nest, op
        self.row, self.output = self.nest.outer[:: -1 if op.rows_last else 1]
        x, (result,) = self.nest.inputs[0], self.nest.results
        self.dtype = result.dtype
        self.lanes = self.nest.lanes if op.along_rows else ctx.target.lanes(self.dtype)
        has_panels = op.rows_last and _is_cut_at(stage, self.row, op.width)
        has_chunks = _is_cut_at(stage, self.output, op.chunk * self.nest.inner[-1].extent)
        is_read = has_panels and op.packed and isinstance(x.form, Read)
        reads = is_read and self._suits(x.value, x.at, self.nest.inner[0])
        writes = has_panels and has_chunks and self._suits(result, self.nest.writes, self.output)
        self._slab = None if reads else self._allocate(op.slab)
        self._sums = None if writes else self._allocate(outputs)
        if self._slab and op.rows_last and not has_panels:  # Stray bits could be subnormal, and slow.
            with ctx.b.loop(0, op.slab * op.width, self.lanes) as at:
                ctx.b.store(self._slab.buffer, at, constant(0, self.dtype).splat(self.lanes))

    def _suits(self, value: Value, at: Indices, feature: Var) -> bool:
        address = self.ctx.windows[value].address(at)
        return (address.stride(feature), address.stride(self.row)) == (self.op.width, 1)

    def _allocate(self, features: int) -> Matrix:
        # A last vector is moved whole, though only part of it is wanted.
        buffer = self.ctx.b.allocate((features + self.lanes - 1) * self.op.width * self.dtype.itemsize)
        return (
            Matrix(buffer, ZERO, self.op.width, 1)
            if self.op.along_rows
            else Matrix(buffer, ZERO, 1, features)
        )

    def _in_place(self, value: Value, at: Indices, corner: dict[Var, Index]) -> Matrix:
        window = self.ctx.windows[value]
        first = window.address(Formula(self.ctx, Point(corner)).indices(at))
        return Matrix(window.buffer, first, self.op.width, 1)

    def slab(self, panel: Range, depths: Range) -> Matrix:
        """Filled with these inputs."""
        ctx, depth, x, slab = self.ctx, self.nest.inner[0], self.nest.inputs[0], self._slab
        if slab is None:
            return self._in_place(x.value, x.at, {self.row: panel.start, depth: depths.start})
        for first, row, points in self._squares(panel, depth, depths):
            parts = [Formula(ctx, point).value(x).splat(self.lanes) for point in points]
            for k, part in enumerate(transposed(parts)):
                ctx.b.store(slab.buffer, ctx.scalar(slab.address(first - depths.start + k, row)), part)
        return slab

    def sums(self, panel: Range, origin: Index) -> Matrix:
        """For the outputs from `origin` on."""
        corner = {self.row: panel.start, self.output: origin}
        return self._sums or self._in_place(self.nest.results[0], self.nest.writes, corner)

    def finish(self, panel: Range, outputs: Range, origin: Index) -> None:
        """Writes these of the sums to the result."""
        ctx, sums = self.ctx, self._sums
        if sums is None:
            return
        for first, row, points in self._squares(panel, self.output, outputs):
            places = (ctx.scalar(sums.address(first - origin + k, row)) for k in range(len(points)))
            parts = [ctx.b.load(sums.buffer, self.dtype, at, self.lanes) for at in places]
            for point, part in zip(points, transposed(parts), strict=True):
                at = Formula(ctx, point).indices(self.nest.writes)
                ctx.store(self.nest.results[0], at, part, point)

    def _squares(self, panel: Range, var: Var, over: Range) -> Iterator[tuple[Index, Index, list[Point]]]:
        """A tensor's vectors, singly or in squares to transpose, after the `var` and row they start at."""
        ctx, op = self.ctx, self.op
        if op.rows_last:
            for index in steps(ctx, over, 1):
                for first, point in self._vectors(self.row, panel):
                    yield index, first - panel.start, [point.at({var: index})]
            return
        together = self.lanes if op.along_rows else 1
        for offset in steps(ctx, Range(ZERO, Index(op.width), 0), together):
            rows = [least(ctx, panel.start + offset + k, panel.stop - 1) for k in range(together)]
            for first, point in self._vectors(var, over):
                yield first, offset, [point.at({self.row: row}) for row in rows]

    def _vectors(self, var: Var, over: Range) -> Iterator[tuple[Index, Point]]:
        ctx, lanes, lane = self.ctx, self.lanes, Var(0, self.lanes - 1)
        for first in steps(ctx, over, lanes, unrolled=var is self.row):
            yield first, Point({var: first + Index.of(lane)}, lanes, lane)
        is_even = over.alignment % lanes == over.stop.alignment % lanes == 0
        if is_even or not (rest := leftover(ctx, over, lanes)):
            return
        count = ctx.scalar(rest.stop - rest.start)
        with ctx.only_if(count > 0):
            mask = vector(range(lanes), DType.I32) < count.cast(DType.I32)
            yield rest.start, Point({var: rest.start + Index.of(lane)}, lanes, lane, mask)


def _is_cut_at(stage: Stage, var: Var, size: int) -> bool:
    """Whether each tile has whole pieces of this size."""
    start, extent = stage.loops[var]
    return start.alignment % size == extent % size == var.extent % size == 0


class _Product:
    def __init__(self, ctx: CodegenContext, stage: Stage) -> None:
        nest, op = stage.nest, stage.nest.node.op
        assert isinstance(op, ops.SparseMatmul)
        self.ctx, self.b, self.loops, self.op = ctx, ctx.b, stage.loops, op
        self.row, self.output = nest.outer[:: -1 if op.rows_last else 1]
        self.depth, self.group, self.step, self.member, self.in_block = nest.inner
        _, self.weights, self.inputs, self.starts, self.ends, self.owners = nest.inputs
        self.dtype, self.lanes = nest.results[0].dtype, nest.lanes
        self.per_chunk = op.chunk * self.in_block.extent  # Outputs.
        start, extent = stage.loops[self.output]
        chunks = -(-(extent + (start % self.per_chunk).high) // self.per_chunk)
        fitting = ctx.target.l2_bytes // 2 // (self.per_chunk * op.width * self.dtype.itemsize)
        self.held = -(-chunks // -(-chunks // max(1, fitting)))  # Chunks whose sums are kept at once.
        self.buffers = Buffers(ctx, stage, op, self.held * self.per_chunk)
        # The row, and the output within its block, at which each of a member's vectors of sums starts.
        rows, outputs = (self.lanes, 1) if op.along_rows else (1, self.lanes)
        self.rows = range(0, op.width, rows)
        self.parts = [(row, k) for k in range(0, self.in_block.extent, outputs) for row in self.rows]

    def emit(self) -> None:
        ctx, op, size = self.ctx, self.op, self.per_chunk
        rows, outputs = (clipped(ctx, *self.loops[var], 0, var.extent) for var in (self.row, self.output))
        if rows is None or outputs is None:
            return
        chunks = Range(outputs.start // size, (outputs.stop - 1) // size + 1, 1)
        for panel in self._pieces(rows, op.width):
            for held in self._pieces(chunks, self.held):
                self.sums = self.buffers.sums(panel, held.start * size)
                for depths in self._pieces(Range(ZERO, Index(self.depth.extent), 0), op.slab):
                    self.slab = self.buffers.slab(panel, depths)
                    self._add_slab(depths.start // op.slab, held)
                start = least(ctx, held.start * -size, outputs.start * -1) * -1
                done = Range(start, least(ctx, held.stop * size, outputs.stop), start.alignment)
                self.buffers.finish(panel, done, held.start * size)

    def _pieces(self, whole: Range, size: int) -> Iterator[Range]:
        """Cuts a range into pieces, none of them empty, in one loop."""
        ctx, length = self.ctx, whole.stop - whole.start
        for count in steps(ctx, Range(ZERO, (length + (size - 1)) // size, 0), 1):
            start = whole.start + count * size
            is_even = whole.length is not None and whole.length % size == 0
            stop = start + size if is_even else least(ctx, start + size, whole.stop)
            yield Range(start, stop, start.alignment)

    def _entry(self, table: Term, indices: dict[Var, Index]) -> Expr:
        return Formula(self.ctx, Point(indices)).value(table).cast(INDEX)

    def _add_slab(self, slab: Index, held: Range) -> None:
        ctx, groups = self.ctx, self.op.chunk // self.member.extent  # In a chunk.
        chunks = -(-self.output.extent // self.per_chunk)
        for chunk in steps(ctx, held, 1):
            for number in indices_below(ctx, groups):
                position = ctx.scalar((slab * chunks + chunk) * groups + number)
                group = {self.group: ctx.bind(position, 0, self.group.high)}
                self._add_group(group, (chunk - held.start) * self.per_chunk, slab)

    def _add_group(self, group: dict[Var, Index], first_output: Index, slab: Index) -> None:
        ctx, b, buffer = self.ctx, self.b, self.sums.buffer
        zero, is_long = constant(0, self.dtype).splat(self.lanes), self.depth.extent > _LONG_DEPTH
        totals = [b.variable(zero) for _ in range(self.member.extent) for _ in self.parts]

        def take_up_earlier_slabs() -> None:
            with ctx.only_if(ctx.scalar(slab) > 0):
                for at, total in zip(self._places(group, first_output), totals, strict=True):
                    earlier = b.load(buffer, self.dtype, at, self.lanes)
                    b.set(total, b.get(total) + earlier if is_long else earlier)

        if slab.high and not is_long:
            take_up_earlier_slabs()
        with b.loop(self._entry(self.starts, group), self._entry(self.ends, group)) as step:
            self._take_step(ctx.bind(step, 0, self.step.high), iter(totals))
        if is_long:
            take_up_earlier_slabs()
        for at, total in zip(self._places(group, first_output), totals, strict=True):
            b.store(buffer, at, b.get(total))

    def _places(self, group: dict[Var, Index], first_output: Index) -> Iterator[Expr]:
        """Where each vector of the group's sums is kept."""
        for member in range(self.member.extent):
            owner = self._entry(self.owners, group | {self.member: Index(member)})
            block = first_output + self.ctx.bind(owner, 0, self.op.chunk - 1) * self.in_block.extent
            for row, output in self.parts:
                yield self.ctx.scalar(self.sums.address(block + output, row))

    def _take_step(self, step: Index, totals: Iterator[Variable]) -> None:
        ctx, b, now = self.ctx, self.b, self.b.epoch()
        for member, number in enumerate(self._input_numbers(step)):
            inputs = self._inputs(ctx.bind(number, 0, self.op.slab - 1), now)
            for (row, output), total in zip(self.parts, totals, strict=False):
                weight = self._weight(step, member, output)
                b.set(total, multiply_add(inputs[row], weight, b.get(total), self.dtype, ctx.target))

    def _inputs(self, depth: Index, now: Expr) -> dict[int, Expr]:
        """One input, by the row at which each vector of it starts."""
        lanes, buffer = self.lanes if self.op.along_rows else 1, self.slab.buffer
        places = {row: self.ctx.scalar(self.slab.address(depth, row)) for row in self.rows}
        if lanes > 1 and len(places) > 1:
            vectors = load_run(buffer, self.dtype, places[0], now, len(places), lanes)
            return dict(zip(places, vectors, strict=True))
        return {row: load(buffer, self.dtype, at, now, lanes) for row, at in places.items()}

    def _input_numbers(self, step: Index) -> list[Expr]:
        """Loads are what a step is short of, so all the members' numbers are read as one word."""
        members, bits = self.member.extent, self.inputs.value.dtype.bits
        if members * bits not in (16, 32, 64) or members == 1 or not self.ctx.target.vector_bytes:
            entries = ({self.step: step, self.member: Index(member)} for member in range(members))
            return [self._entry(self.inputs, entry) for entry in entries]
        lane = Var(0, members - 1)
        point = Point({self.step: step, self.member: Index.of(lane)}, members, lane)
        numbers = Formula(self.ctx, point).value(self.inputs).splat(members)
        word = Expr(Prim.BITCAST, DType.sized(Kind.UNSIGNED, members * bits), 1, (numbers,)).cast(DType.U64)
        return [(word >> k * bits & (1 << bits) - 1).cast(INDEX) for k in range(members)]

    def _weight(self, step: Index, member: int, output: int) -> Expr:
        """One for all lanes, or one for each. Several are read at once to widen them, or to spare loads."""
        block, position = self.in_block.extent, member * self.in_block.extent + output
        is_short_of_loads = block == 1 and self.op.width >= 4 * self.lanes
        is_spread = self.op.along_rows and (is_short_of_loads or self.weights.value.dtype is not self.dtype)
        lanes = 1 if self.op.along_rows else self.lanes
        if is_spread:
            lanes = math.gcd(self.lanes, self.member.extent * block)
        lane = Var(0, lanes - 1)
        flat = Index.of(lane) + position // lanes * lanes
        at = {self.step: step, self.member: flat // block, self.in_block: flat % block}
        weights = Formula(self.ctx, Point(at, lanes, lane)).value(self.weights).cast(self.dtype)
        if self.op.signs:
            weights = (weights > 0).cast(self.dtype) - (weights < 0).cast(self.dtype)
        return shuffle(weights, [position % lanes] * self.lanes) if is_spread else weights
