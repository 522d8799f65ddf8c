"""Products with sparse constants.

A slab of a panel of rows is copied to a buffer that stays in the first-level cache. Each output then adds up
the inputs that it has weights for, so a weight costs one broadcast, and a load and an FMA for each vector.
"""

import math
from collections.abc import Iterator

from tensorweld.ir import ops
from tensorweld.ir.types import DType, Kind
from tensorweld.kernels.formula import Formula, multiply_add
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.loops.expr import INDEX, Expr, Prim, constant, load, load_run, shuffle
from tensorweld.kernels.loops.statements import Variable
from tensorweld.kernels.nests.sparse_buffers import Buffers, least
from tensorweld.kernels.sweep import Range, clipped, steps
from tensorweld.plan.index import ZERO, Index, Var
from tensorweld.plan.nest import Term
from tensorweld.plan.steps import Stage

_LONG_DEPTH = 4096  # Beyond this each slab is summed by itself, for accuracy.


def emit_sparse(frame: Frame, stage: Stage) -> None:
    _Product(frame, stage).emit()


class _Product:
    def __init__(self, frame: Frame, stage: Stage) -> None:
        nest, op = stage.nest, stage.nest.node.op
        assert isinstance(op, ops.SparseMatmul)
        self.frame, self.b, self.loops, self.op = frame, frame.b, stage.loops, op
        self.row, self.output = nest.outer[:: -1 if op.rows_last else 1]
        self.depth, self.group, self.step, self.member, self.in_block = nest.inner
        _, self.weights, self.inputs, self.starts, self.ends, self.owners = nest.inputs
        self.dtype, self.lanes = nest.results[0].dtype, nest.lanes
        self.per_chunk = op.chunk * self.in_block.extent  # Outputs.
        start, extent = stage.loops[self.output]
        chunks = -(-(extent + (start % self.per_chunk).high) // self.per_chunk)
        fitting = frame.target.l2_bytes // 2 // (self.per_chunk * op.width * self.dtype.itemsize)
        self.held = -(-chunks // -(-chunks // max(1, fitting)))  # Chunks whose sums are kept at once.
        self.buffers = Buffers(frame, stage, op, self.held * self.per_chunk)
        # The row, and the output within its block, at which each of a member's vectors of sums starts.
        rows, outputs = (self.lanes, 1) if op.along_rows else (1, self.lanes)
        self.rows = range(0, op.width, rows)
        self.parts = [(row, k) for k in range(0, self.in_block.extent, outputs) for row in self.rows]

    def emit(self) -> None:
        frame, op, size = self.frame, self.op, self.per_chunk
        rows, outputs = (clipped(frame, *self.loops[var], 0, var.extent) for var in (self.row, self.output))
        if rows is None or outputs is None:
            return
        chunks = Range(outputs.start // size, (outputs.stop - 1) // size + 1, 1)
        for panel in self._pieces(rows, op.width):
            for held in self._pieces(chunks, self.held):
                self.sums = self.buffers.sums(panel, held.start * size)
                for depths in self._pieces(Range(ZERO, Index(self.depth.extent), 0), op.slab):
                    self.slab = self.buffers.slab(panel, depths)
                    self._add_slab(depths.start // op.slab, held)
                start = least(frame, held.start * -size, outputs.start * -1) * -1
                done = Range(start, least(frame, held.stop * size, outputs.stop), start.alignment)
                self.buffers.finish(panel, done, held.start * size)

    def _pieces(self, whole: Range, size: int) -> Iterator[Range]:
        """Cuts a range into pieces, none of them empty, in one loop."""
        frame, length = self.frame, whole.stop - whole.start
        for count in steps(frame, Range(ZERO, (length + (size - 1)) // size, 0), 1):
            start = whole.start + count * size
            is_even = whole.length is not None and whole.length % size == 0
            stop = start + size if is_even else least(frame, start + size, whole.stop)
            yield Range(start, stop, start.alignment)

    def _entry(self, table: Term, indices: dict[Var, Index]) -> Expr:
        return Formula(self.frame, Point(indices)).value(table).cast(INDEX)

    def _add_slab(self, slab: Index, held: Range) -> None:
        frame, groups = self.frame, self.op.chunk // self.member.extent  # In a chunk.
        chunks = -(-self.output.extent // self.per_chunk)
        for chunk in steps(frame, held, 1):
            for number in steps(frame, Range(ZERO, Index(groups), 0), 1):
                position = frame.scalar((slab * chunks + chunk) * groups + number)
                group = {self.group: frame.bind(position, 0, self.group.high)}
                self._add_group(group, (chunk - held.start) * self.per_chunk, slab)

    def _add_group(self, group: dict[Var, Index], first_output: Index, slab: Index) -> None:
        frame, b, buffer = self.frame, self.b, self.sums.buffer
        zero, is_long = constant(0, self.dtype).splat(self.lanes), self.depth.extent > _LONG_DEPTH
        totals = [b.variable(zero) for _ in range(self.member.extent) for _ in self.parts]

        def take_up_earlier_slabs() -> None:
            with frame.only_if(frame.scalar(slab) > 0):
                for at, total in zip(self._places(group, first_output), totals, strict=True):
                    earlier = b.load(buffer, self.dtype, at, self.lanes)
                    b.set(total, b.get(total) + earlier if is_long else earlier)

        if slab.high and not is_long:
            take_up_earlier_slabs()
        with b.loop(self._entry(self.starts, group), self._entry(self.ends, group)) as step:
            self._take_step(frame.bind(step, 0, self.step.high), iter(totals))
        if is_long:
            take_up_earlier_slabs()
        for at, total in zip(self._places(group, first_output), totals, strict=True):
            b.store(buffer, at, b.get(total))

    def _places(self, group: dict[Var, Index], first_output: Index) -> Iterator[Expr]:
        """Where each vector of the group's sums is kept."""
        for member in range(self.member.extent):
            owner = self._entry(self.owners, group | {self.member: Index(member)})
            block = first_output + self.frame.bind(owner, 0, self.op.chunk - 1) * self.in_block.extent
            for row, output in self.parts:
                yield self.frame.scalar(self.sums.address(block + output, row))

    def _take_step(self, step: Index, totals: Iterator[Variable]) -> None:
        frame, b, now = self.frame, self.b, self.b.epoch()
        for member, number in enumerate(self._input_numbers(step)):
            inputs = self._inputs(frame.bind(number, 0, self.op.slab - 1), now)
            for (row, output), total in zip(self.parts, totals, strict=False):
                weight = self._weight(step, member, output)
                b.set(total, multiply_add(inputs[row], weight, b.get(total), self.dtype, frame.target))

    def _inputs(self, depth: Index, now: Expr) -> dict[int, Expr]:
        """One input, by the row at which each vector of it starts."""
        lanes, buffer = self.lanes if self.op.along_rows else 1, self.slab.buffer
        places = {row: self.frame.scalar(self.slab.address(depth, row)) for row in self.rows}
        if lanes > 1 and len(places) > 1:
            vectors = load_run(buffer, self.dtype, places[0], now, len(places), lanes)
            return dict(zip(places, vectors, strict=True))
        return {row: load(buffer, self.dtype, at, now, lanes) for row, at in places.items()}

    def _input_numbers(self, step: Index) -> list[Expr]:
        """Loads are what a step is short of, so all the members' numbers are read as one word."""
        members, bits = self.member.extent, self.inputs.value.dtype.bits
        if members * bits not in (16, 32, 64) or members == 1 or not self.frame.target.vector_bytes:
            entries = ({self.step: step, self.member: Index(member)} for member in range(members))
            return [self._entry(self.inputs, entry) for entry in entries]
        lane = Var(0, members - 1)
        point = Point({self.step: step, self.member: Index.of(lane)}, members, lane)
        numbers = Formula(self.frame, point).value(self.inputs).splat(members)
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
        weights = Formula(self.frame, Point(at, lanes, lane)).value(self.weights).cast(self.dtype)
        if self.op.signs:
            weights = (weights > 0).cast(self.dtype) - (weights < 0).cast(self.dtype)
        return shuffle(weights, [position % lanes] * self.lanes) if is_spread else weights
