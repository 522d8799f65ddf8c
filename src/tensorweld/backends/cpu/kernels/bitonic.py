"""A bitonic sort of any length, in place. Its time does not depend on the keys.

Level n merges pairs of runs into runs of 2**n keys, by comparing keys whose positions differ in bit
n - 1, then n - 2, down to 0. Three choices keep that cheap:

- Positions run down the lanes of a block of vectors, and only then across. So most comparisons are
  between whole vectors, with no shuffle, and one transposition at the end puts the keys in a line.
- A run that has to descend holds its keys negated. Every comparison then goes the same way.
- The last run always ascends, so that keys past the end can be taken as infinite, and skipped.

Each kind of pass over memory is generated once, and a table says in which order they run.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from tensorweld.backends.cpu.kernels import sorting
from tensorweld.backends.cpu.kernels.loops import LoopEmitter
from tensorweld.backends.cpu.kernels.sorting import Keys, Row
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.context import CodegenContext, Point, transposed
from tensorweld.codegen.expr import INDEX, Expr, any_lane, constant, lookup, minimum, select, vector
from tensorweld.ir import ops
from tensorweld.ir.types import DType, Kind
from tensorweld.schedule.plan import Stage
from tensorweld.target import Target

_STRIDED_BITS = 3  # More than eight vectors a power of two apart would evict each other from the cache.
_SHUFFLING = 0.04  # What halving the blocks adds to the time: one more level has to compare across lanes.

_FEW = 8  # Up to this many winners are kept in registers while a row goes by.
_SHORT = 32  # Up to this length, a whole network is written out.
_MIN_POOL = 128  # Candidates that are collected before they are sorted.
_SIFTED = 2  # Vectors that are tested for candidates at once.


def emit_lowest_k(ctx: CodegenContext, stage: Stage) -> None:
    """The least keys of each row, in order. Lanes run along one row, or each lane has a row of its own."""
    nest, op = stage.nest, stage.nest.node.op
    assert isinstance(op, ops.LowestK)
    along = nest.vector == nest.inner
    for (point,) in LoopEmitter(ctx, stage).over(nest.outer, [Point()]):
        row = Row(ctx, nest, point, op.axis)
        keys = _sort_along(row) if along else _sort_across(row)
        if op.ties:
            _mend_ties(row, keys, op.ties)
        with row.runs(row.count, keys.lanes // point.lanes) as (first, run):
            row.write(first, keys.read(first * point.lanes, run * point.lanes))


class _Kind(Enum):
    START = auto()  # Sorts each group of neighbouring vectors.
    STRIDED = auto()  # Compares vectors that are far apart.
    LANES = auto()  # Compares the lanes of each vector, and then the halves of each block.
    FINISH = auto()  # Compares within each group, which ends a level.


class _Pass(NamedTuple):
    kind: _Kind
    bits: int  # How many bits of the position it deals with.
    argument: int = 0  # The log of a strided pass's stride, or the level that a pass ends.

    @property
    def span(self) -> int:
        """It works within blocks, or aligned runs of this many vectors."""
        return 1 << self.bits + self.argument * (self.kind is _Kind.STRIDED)


@dataclass(frozen=True, slots=True)
class Bitonic:
    """Sorts the first `vectors` of `unsorted` into `result`: as one row, or else each lane on its own."""

    result: Keys
    vectors: int
    block: int
    one_row: bool
    target: Target

    @staticmethod
    def allocate(
        b: LoopBuilder, dtype: DType, vectors: int, lanes: int, one_row: bool, target: Target
    ) -> "Bitonic":
        """The number of vectors is rounded up to whole blocks, and the caller pads them."""
        group = _group(target)
        blocks = [group << k for k in range(16) if group << k <= _cached(target) // 2]
        block = min(blocks, key=lambda size: (vectors + -vectors % size) * size**-_SHUFFLING)
        vectors += -vectors % block
        keys = Keys.allocate(b, dtype, vectors + block * (1 + one_row), lanes)
        return Bitonic(keys, vectors, block, one_row, target)

    @property
    def unsorted(self) -> Keys:
        """A row starts a block late, so that each block can be transposed into the place before it."""
        return self.result.after(self.block * self.one_row)

    def run(self) -> None:
        b, cached = self.result.b, _cached(self.target)
        passes = list(self._passes())
        if self.vectors.bit_count() > 1:
            self.unsorted.pad(self.vectors, self.vectors + self.block)
        # Successive passes that stay within a cache's worth of keys all run on one such part at a time.
        whole = 1 << (self.vectors - 1).bit_length()
        parts = [min(whole, cached) if step.span <= cached else whole for step in passes]
        phases = [(_log(part), len(list(steps))) for part, steps in itertools.groupby(parts)]
        bounds = [0, *itertools.accumulate(count for _, count in phases)]
        with b.loop(0, len(phases)) as phase:
            shift = lookup([shift for shift, _ in phases], INDEX, phase)
            with b.loop(0, (constant(self.vectors - 1) >> shift) + 1) as part:
                start, stop = part << shift, minimum(part + 1 << shift, self.vectors)
                with b.loop(lookup(bounds, INDEX, phase), lookup(bounds, INDEX, phase + 1)) as number:
                    self._dispatch(passes, number, start, stop)
        if self.one_row:
            self._line_up()

    @property
    def _lane_bits(self) -> int:
        return _log(self.result.lanes) * self.one_row

    def _passes(self) -> Iterator[_Pass]:
        group, block = _log(_group(self.target)), _log(self.block)
        yield _Pass(_Kind.START, group, group)
        for level in range(group + 1, (self.vectors - 1).bit_length() + self._lane_bits + 1):
            if self._lane_bits and level > block:
                yield from _strided_passes(level - self._lane_bits, block)
                yield _Pass(_Kind.LANES, min(level - block, self._lane_bits))
                yield from _strided_passes(block - 1, group)
            else:
                yield from _strided_passes(level, group)
            yield _Pass(_Kind.FINISH, group, level)

    def _dispatch(self, passes: list[_Pass], number: Expr, start: Expr, stop: Expr) -> None:
        routines = list(dict.fromkeys((step.kind, step.bits) for step in passes))
        chosen = lookup([routines.index((step.kind, step.bits)) for step in passes], INDEX, number)
        argument = lookup([step.argument for step in passes], INDEX, number)
        for index, (kind, bits) in enumerate(routines):
            with self.result.b.when(chosen.eq(index)):
                if kind is _Kind.STRIDED:
                    self._strided(bits, argument, start, stop)
                elif kind is _Kind.LANES:
                    self._lanes(bits, start, stop)
                else:
                    self._groups(kind is _Kind.START, argument, start, stop)

    def _strided(self, bits: int, shift: Expr, start: Expr, stop: Expr) -> None:
        """Works in pieces that never straddle the end. Those past it all use the one block of padding."""
        keys, b, stride = self.unsorted, self.result.b, constant(1) << shift
        piece = minimum(shift, _log(self.block))
        spans = (stop - 1 >> shift + bits) + 1
        with b.loop(start >> bits + piece, spans << shift - piece) as number:
            packed = number << piece
            first = (packed >> shift << shift + bits) + (packed & stride - 1)
            rows = [keys.after(minimum(first + stride * k, self.vectors)) for k in range(1 << bits)]
            with b.when(first + stride < self.vectors), b.loop(0, constant(1) << piece) as offset:
                merged = sorting.merge_vectors([row[offset] for row in rows], self.target)
                for row, ordered in zip(rows, merged, strict=True):
                    row[offset] = ordered

    def _lanes(self, bits: int, start: Expr, stop: Expr) -> None:
        keys, half = self.unsorted, self.block // 2
        with keys.b.loop(start, stop, self.block) as first, keys.b.loop(first, first + half) as at:
            pair = sorting.merge_lanes(keys[at], keys[at + half], bits, self.target)
            keys[at], keys[at + half] = sorting.merge_vectors(pair, self.target)

    def _groups(self, unordered: bool, level: Expr, start: Expr, stop: Expr) -> None:
        """Ends a level, and negates the runs that the next one takes the other way."""
        group = _group(self.target)
        with self.result.b.loop(start, stop, group) as first:
            keys = self.unsorted.after(first)
            vectors = [keys[k] for k in range(group)]
            now, following = self._descends(first, level), self._descends(first, level + 1)
            if unordered:
                vectors = sorting.sort_vectors([_negated(x, now) for x in vectors], self.target)
            else:
                vectors = sorting.merge_vectors(vectors, self.target)
            for k, ordered in enumerate(vectors):
                keys[k] = _negated(ordered, now ^ following)

    def _descends(self, index: Expr, level: Expr) -> Expr:
        """All ones in the lanes of this vector whose run goes down at this level."""
        dtype, lanes = DType.sized(Kind.SIGNED, self.result.dtype.bits), self.result.lanes
        apart = index ^ self.vectors - 1  # The bits in which a position differs from the last.
        if self._lane_bits:
            apart = (apart & -self.block) << self._lane_bits | apart & self.block - 1
            apart = apart.cast(dtype) | vector([k * self.block for k in reversed(range(lanes))], dtype)
        return -(apart.cast(dtype) >> level.cast(dtype) & 1)

    def _line_up(self) -> None:
        b, lanes = self.result.b, self.result.lanes
        with b.loop(0, self.vectors, self.block) as block, b.loop(0, self.block // lanes) as square:
            source, destination = (
                self.unsorted.after(block + square * lanes),
                self.result.after(block + square),
            )
            for lane, row in enumerate(transposed([source[k] for k in range(lanes)])):
                destination[lane * self.block // lanes] = row


def _strided_passes(high: int, low: int) -> Iterator[_Pass]:
    """Covers the bits of a vector's index from below `high` down to `low`."""
    while high > low:
        bits = min(high - low, _STRIDED_BITS)
        high -= bits
        yield _Pass(_Kind.STRIDED, bits, high)


def _negated(keys: Expr, mask: Expr) -> Expr:
    """Reverses the order of keys where the mask is all ones."""
    if keys.dtype.is_float:
        mask &= mask.dtype.limits[0]
    return (keys.bitcast(mask.dtype) ^ mask).bitcast(keys.dtype)


def _group(target: Target) -> int:
    """How many vectors are sorted in registers: at least as many as one has lanes."""
    registers = 8 if target.small_code else target.registers_for(DType.I32)
    return max(1 << _log(registers // 2), target.lanes(DType.I32), 2)


def _cached(target: Target) -> int:
    """How many vectors fit the first-level cache. However small that is, a part must hold whole blocks."""
    return 1 << _log(max(target.l1_bytes // (target.vector_bytes or 8), 2 * _group(target)))


def _log(number: int) -> int:
    return number.bit_length() - 1


def _sort_across(row: Row) -> Keys:
    b, target = row.ctx.b, row.ctx.target
    dtype, lanes = row.nest.results[0].dtype, row.point.lanes
    if row.count <= min(_FEW, row.length // 2):
        return _keep_few(row)
    if row.length <= _SHORT:
        keys = Keys.allocate(b, dtype, row.length + 1, lanes)
        _fill(row, keys)
        for place, ordered in enumerate(sorting.sort_vectors([keys[k] for k in range(row.length)], target)):
            keys[place] = ordered
        return keys
    network = Bitonic.allocate(b, dtype, row.length, lanes, False, target)
    network.unsorted.pad(row.length, network.vectors)
    _fill(row, network.unsorted)
    network.run()
    return network.result


def _sort_along(row: Row) -> Keys:
    dtype, target = row.nest.results[0].dtype, row.ctx.target
    lanes = target.lanes(dtype)
    pool = max(_MIN_POOL, 3 * row.count)
    sifts = row.length >= 3 * pool
    vectors = -(-(pool if sifts else row.length) // lanes)
    network = Bitonic.allocate(row.ctx.b, dtype, vectors, lanes, True, target)
    if sifts:
        _sift(row, network)
    else:
        network.unsorted.pad(row.length // lanes, network.vectors)
        _fill(row, network.unsorted)
        network.run()
    return network.result


def _fill(row: Row, keys: Keys) -> None:
    with row.runs(row.length, keys.lanes // row.point.lanes) as (first, run):
        keys.write(first * row.point.lanes, row.read(first, run))


def _keep_few(row: Row) -> Keys:
    """Passes each key down the winners so far, and drops what comes out at the end."""
    b, dtype, lanes = row.ctx.b, row.nest.results[0].dtype, row.point.lanes
    winners = [b.variable(sorting.greatest(dtype).splat(lanes)) for _ in range(row.count)]
    with b.loop(0, row.length) as position:
        key = row.read(position)
        for winner in winners:
            kept, key = sorting.in_order(b.get(winner), key, row.ctx.target)
            b.set(winner, kept)
    keys = Keys.allocate(b, dtype, row.count, lanes)
    for place, winner in enumerate(winners):
        keys[place] = b.get(winner)
    return keys


def _sift(row: Row, network: Bitonic) -> None:
    """Collects the keys that beat the last winner so far, and sorts them in whenever the pool is full."""
    b, pool, winners = row.ctx.b, network.unsorted, network.result
    run, room = _SIFTED * pool.lanes, network.vectors * pool.lanes
    # The end of the row goes first. Otherwise, in a row that is sorted the other way, every key would pass.
    tail = row.count + -row.count % run
    stop = row.length - tail
    position, filled = b.variable(constant(-tail)), b.variable(constant(0))
    bar = b.variable(sorting.greatest(pool.dtype))
    with b.repeat():
        with b.repeat():
            start = b.get(position)
            b.break_if((start >= stop) | (b.get(filled) > room - run))
            first = minimum(start, stop - run)
            keys = row.read(select(first < 0, first + row.length, first), run)
            with b.when(any_lane(keys < b.get(bar))):
                b.set(filled, _append(pool, b.get(filled), keys, start - first, b.get(bar)))
            b.set(position, start + run)
        pool.write(b.get(filled), sorting.greatest(pool.dtype).splat(pool.lanes))
        pool.pad(b.get(filled) / pool.lanes + 1, network.vectors)
        network.run()
        b.break_if(b.get(position) >= stop)
        b.set(bar, winners.read(row.count - 1))
        b.set(filled, constant(row.count))
        last = (row.count - 1) // pool.lanes
        with b.loop(0, last + 1) as back:  # The two lists overlap.
            pool[last - back] = winners[last - back]


def _append(pool: Keys, filled: Expr, keys: Expr, skipped: Expr, bar: Expr) -> Expr:
    """Adds the keys that are below the bar, but for the first few lanes. Returns the new length."""
    b, spare = pool.b, Keys.allocate(pool.b, keys.dtype, 1, keys.lanes)
    spare[0] = keys
    length = b.variable(filled)
    with b.loop(skipped, keys.lanes) as lane:
        key = spare.read(lane)
        pool.write(b.get(length), key)
        b.set(length, b.get(length) + (key < bar).cast(INDEX))
    return b.get(length)


def _mend_ties(row: Row, keys: Keys, ties: ops.Ties) -> None:
    """The network took keys that tie for different ones. That shows only if a row has more than one kind."""
    with keys.b.loop(0, len(ties)) as number:
        low, high = (lookup(ends, keys.dtype, number) for ends in zip(*ties, strict=True))
        with keys.b.when(_has_unequal(row, keys, low, high)):
            _restore_order(row, replace(keys, lanes=row.point.lanes), low, high)


def _has_unequal(row: Row, keys: Keys, low: Expr, high: Expr) -> Expr:
    """Whether sorting has put different keys of this range next to each other."""
    b, step = keys.b, row.point.lanes
    found = b.variable(constant(0, DType.BOOL))
    with row.runs(row.length - 1, keys.lanes // step) as (first, run):
        key, following = (keys.read((first + k) * step, run * step) for k in range(2))
        b.set(found, b.get(found) | any_lane((key >= low) & (key < following) & (following <= high)))
    return b.get(found)


def _restore_order(row: Row, keys: Keys, low: Expr, high: Expr) -> None:
    """Writes the keys of this range over their part of the sorted row, in the order that they came in."""
    b, lanes = keys.b, keys.lanes
    lane = vector(range(lanes), INDEX)
    place = b.variable(constant(0).splat(lanes))
    with b.loop(0, row.length) as position:
        b.set(place, b.get(place) + (keys[position] < low).cast(INDEX))
    with b.loop(0, row.length) as position:
        key = row.read(position)
        tied = (key >= low) & (key <= high)
        # The others go past the end: a branch would be hard to predict.
        keys.write(select(tied, b.get(place), row.length) * lanes + lane, key)
        b.set(place, b.get(place) + tied.cast(INDEX))
