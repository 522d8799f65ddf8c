"""Merges sorted runs of keys, several vectors at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorweld.backends.cpu.kernels import sorting
from tensorweld.backends.cpu.kernels.sorting import Keys, Row
from tensorweld.codegen.context import CodegenContext
from tensorweld.codegen.expr import INDEX, Expr, constant, maximum, minimum, select, shuffle
from tensorweld.ir import ops
from tensorweld.ir.sizes import ceiling, most
from tensorweld.ir.types import DType, Kind
from tensorweld.schedule.plan import Stage
from tensorweld.target import Target


@dataclass(frozen=True, slots=True)
class Runs:
    """Sorted runs, in the first half of `keys`. Each is padded to whole groups of vectors."""

    keys: Keys
    half: Expr  # This and `starts` count vectors.
    starts: Keys  # Of each run, and then the end of the last.
    count: Expr
    target: Target

    @staticmethod
    def allocate(ctx: CodegenContext, dtype: DType, length: int, count: int) -> "Runs":
        """For `count` runs that have `length` keys in all."""
        lanes, group = ctx.target.lanes(dtype), _group(ctx.target)
        half = (ceiling(length, group * lanes) + count) * group
        keys, starts = Keys.allocate(ctx.b, dtype, 2 * half, lanes), Keys.allocate(ctx.b, INDEX, count + 1)
        starts[0] = constant(0)
        return Runs(keys, ctx.size(half), starts, ctx.size(count), ctx.target)

    def room(self, run: Expr, size: Expr) -> Keys:
        """Where to put the keys of the next run."""
        group, lanes, start = _group(self.target), self.keys.lanes, self.starts[run]
        self.starts[run + 1] = end = start + ((size + (lanes - 1)) / lanes + (group - 1) & -group)
        self.keys.pad(start + size / lanes, end)
        return self.keys.after(start)

    def merged(self) -> Keys:
        """Merges pairs back and forth between the two halves."""
        b, rounds = self.keys.b, sorting.bit_length(self.count - 1)
        with b.loop(0, rounds) as doubling:
            source, width = (doubling & 1) * self.half, constant(1) << doubling
            with b.loop(0, (self.count - 1 >> doubling + 1) + 1) as pair:
                start, middle, end = (
                    self.starts[minimum((2 * pair + k) * width, self.count)] for k in range(3)
                )
                with b.when(start < end):
                    self._merge_pair(
                        self.keys.after(source), self.keys.after(self.half - source), start, middle, end
                    )
        return self.keys.after((rounds & 1) * self.half)

    def _merge_pair(self, source: Keys, result: Keys, start: Expr, middle: Expr, end: Expr) -> None:
        """Keeps one group in registers. Each step merges that with the group whose first key is least."""
        b, group = source.b, _group(self.target)
        lefts, rights = b.variable(start), b.variable(middle)

        def take() -> list[Expr]:
            left, right = b.get(lefts), b.get(rights)
            x, y = (source.read(minimum(at, end - group) * source.lanes) for at in (left, right))
            is_right = ((right < end) & ((left >= middle) | (y < x))).cast(INDEX)
            b.set(lefts, left + (is_right ^ 1) * group)
            b.set(rights, right + is_right * group)
            taken = source.after(left + (right - left & -is_right))  # A branch would be hard to predict.
            return [taken[k] for k in range(group)]

        kept = [b.variable(vector) for vector in take()]
        with b.loop(start, end - group, group) as place:
            merged = _merge_groups([b.get(variable) for variable in kept], take(), self.target)
            for k, variable in enumerate(kept):
                result[place + k] = merged[k]
                b.set(variable, merged[group + k])
        for k, variable in enumerate(kept):
            result[end - group + k] = b.get(variable)


def _group(target: Target) -> int:
    """Two groups take half of the registers."""
    return 8 if target.vector_bytes and target.registers >= 32 else 4


def _merge_groups(first: Sequence[Expr], second: Sequence[Expr], target: Target) -> list[Expr]:
    lanes = first[0].lanes
    falling = [shuffle(vector, range(lanes)[::-1]) for vector in reversed(second)]
    vectors = sorting.merge_vectors([*first, *falling], target)
    if lanes == 1:
        return vectors
    pairs = zip(vectors[::2], vectors[1::2], strict=True)
    return [x for pair in pairs for x in sorting.merge_lanes(*pair, lanes.bit_length() - 1, target)]


def emit_merge(ctx: CodegenContext, stage: Stage) -> None:
    """Each part of the result finds its own share of every run, so threads can split the parts."""
    b, nest, op = ctx.b, stage.nest, stage.nest.node.op
    assert isinstance(op, ops.Merge)
    (result,), cuts = nest.results, Keys.allocate(b, INDEX, 2 * most(op.parts))
    firsts, ends, parts = cuts, cuts.after(most(op.parts)), ctx.size(op.parts)
    runs, lanes = Runs.allocate(ctx, result.dtype, result.shape[-1], op.parts), ctx.target.lanes(result.dtype)
    for row in sorting.each_row(ctx, stage, len(nest.outer)):
        part, count = ctx.scalar(row.point.indices[nest.outer[-1]]), ctx.size(row.count)
        with b.loop(0, 2) as end:
            _cut(row, op, (part + end) * count, cuts.after(end * most(op.parts)))
        with b.loop(0, parts) as run:
            first, size = firsts[run], ends[run] - firsts[run]
            room = runs.room(run, size)
            for offset, length in sorting.spans(b, size, lanes):
                room.write(offset, row.read(first + offset, length))
        merged = runs.merged()
        _restore_ties(row, op, merged, firsts, ends)
        for first, length in row.runs(row.count, lanes):
            row.write(first, merged.read(first, length))


def _cut(row: Row, op: ops.Merge, rank: Expr, lows: Keys) -> None:
    """Sets `lows` to where each run's share of the `rank` least keys ends. Bisects on their values."""
    b, parts, count = row.ctx.b, row.number(op.parts), row.ctx.size(row.count)
    highs = Keys.allocate(b, INDEX, most(op.parts))  # Each run's answer lies between its low and its high.
    with b.loop(0, parts) as run:
        lows[run], highs[run] = run * count, run * count + count
    with b.repeat():
        bottom, top = _extremes(row, op, lows, highs)
        b.break_if(bottom >= top)
        bar = (bottom & top) + ((bottom ^ top) >> 1)
        for low, high in op.ties:
            bar = select((bar >= low) & (bar < high), constant(low, bar.dtype) - 1, bar)
        guesses = _search(row, op, lows, highs, bar)
        enough = _total(row, op, guesses) >= rank
        with b.loop(0, parts) as run:
            lows[run] = select(enough, lows[run], guesses[run])
            highs[run] = select(enough, guesses[run], highs[run])
    missing = b.variable(rank - _total(row, op, lows))
    with b.loop(0, parts) as run:  # What is left is all equal, so earlier runs go first.
        taken = minimum(b.get(missing), highs[run] - lows[run])
        lows[run] += taken
        b.set(missing, b.get(missing) - taken)


def _total(row: Row, op: ops.Merge, ends: Keys) -> Expr:
    """How many keys the runs have before these positions."""
    b, total = row.ctx.b, row.ctx.b.variable(constant(0))
    with b.loop(0, row.number(op.parts)) as run:
        b.set(total, b.get(total) + ends[run] - run * row.ctx.size(row.count))
    return b.get(total)


def _key(row: Row, position: Expr) -> Expr:
    """As an integer, whose order is the same."""
    key = row.read(position)
    return key.bitcast(DType.sized(Kind.SIGNED, key.dtype.bits))


def _extremes(row: Row, op: ops.Merge, lows: Keys, highs: Keys) -> tuple[Expr, Expr]:
    """The least and the greatest key between the positions. A range of ties counts as its last key."""
    b, dtype = row.ctx.b, DType.sized(Kind.SIGNED, row.nest.results[0].dtype.bits)
    top, bottom = (b.variable(constant(limit, dtype)) for limit in dtype.limits)
    with b.loop(0, row.number(op.parts)) as run, row.ctx.only_if(lows[run] < highs[run]):
        b.set(bottom, minimum(b.get(bottom), _key(row, lows[run])))
        b.set(top, maximum(b.get(top), _key(row, highs[run] - 1)))
    least, greatest = b.get(bottom), b.get(top)
    for low, high in op.ties:
        least, greatest = (
            select((x >= low) & (x <= high), constant(high, dtype), x) for x in (least, greatest)
        )
    return least, greatest


def _search(row: Row, op: ops.Merge, lows: Keys, highs: Keys, bar: Expr) -> Keys:
    """In each run, the first position from its low whose key is above the bar, or else its high.

    The runs take each step together, so that their loads overlap.
    """
    b, parts = row.ctx.b, row.number(op.parts)
    found, widths = Keys.allocate(b, INDEX, most(op.parts)), b.variable(constant(0))
    with b.loop(0, parts) as run:
        found[run] = lows[run]
        b.set(widths, b.get(widths) | highs[run] - lows[run])
    bits = sorting.bit_length(b.get(widths))
    with b.loop(0, bits) as step, b.loop(0, parts) as run:
        shift, position, high = bits - 1 - step, found[run], highs[run]
        further = position + (constant(1) << shift)
        is_below = (further <= high) & (_key(row, maximum(minimum(further, high) - 1, 0)) <= bar)
        found[run] = position + (is_below.cast(INDEX) << shift)
    return found


def _restore_ties(row: Row, op: ops.Merge, merged: Keys, firsts: Keys, ends: Keys) -> None:
    """Writes each range of keys that tie over its place in a merged part, one run's after another's."""
    b = row.ctx.b
    for low, high in op.ties:
        is_least = low == merged.dtype.limits[0]
        starts = firsts if is_least else _search(row, op, firsts, ends, constant(low - 1, merged.dtype))
        stops = _search(row, op, starts, ends, constant(high, merged.dtype))
        place = b.variable(_total(row, op, starts) - _total(row, op, firsts))
        with b.loop(0, row.number(op.parts)) as run, b.loop(starts[run], stops[run]) as position:
            merged.write(b.get(place), row.read(position))
            b.set(place, b.get(place) + 1)
