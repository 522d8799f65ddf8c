"""A bitonic sort of any length, in place. Its time does not depend on the keys.

Level n merges pairs of runs into runs of 2**n keys, by comparing keys whose positions differ in bit
n - 1, then n - 2, down to 0. Three choices keep that cheap:

- Positions run down the lanes of a block of vectors, and only then across. So most comparisons are
  between whole vectors, with no shuffle, and one transposition at the end puts the keys in a line.
- A run that has to descend holds its keys negated. Every comparison then goes the same way.
- The last run always ascends, so that keys past the end can be taken as infinite, and skipped.

Each kind of pass over memory is generated once, and a table says in which order they run.
"""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from tensorweld.backends.cpu.kernels import sorting
from tensorweld.backends.cpu.kernels.sorting import Keys, Row
from tensorweld.codegen.context import CodegenContext, transposed
from tensorweld.codegen.expr import INDEX, Expr, any_lane, constant, lookup, minimum, select, vector
from tensorweld.ir import ops
from tensorweld.ir.sizes import MOST, Size, ceiling, estimate, larger, least, most, smaller, surely_lt
from tensorweld.ir.types import DType, Kind
from tensorweld.schedule.plan import Stage
from tensorweld.target import Target

_STRIDED_BITS = 3  # More than eight vectors a power of two apart would evict each other from the cache.
_SHUFFLING = 0.04  # What halving the blocks adds to the time: one more level has to compare across lanes.
_COST_SCALE = 1024  # Generated code compares the costs of blocks as integers.

_FEW = 8  # Up to this many winners are kept in registers while a row goes by.
_SHORT = 32  # Up to this length, a whole network is written out.
_MIN_POOL = 128  # Candidates that are collected before they are sorted.
_SIFTED = 2  # Vectors that are tested for candidates at once.


def emit_lowest_k(ctx: CodegenContext, stage: Stage) -> None:
    """The least keys of each row, in order. Lanes run along one row, or each lane has a row of its own."""
    nest, op = stage.nest, stage.nest.node.op
    assert isinstance(op, ops.LowestK)
    along = nest.vector == nest.inner
    for row in sorting.each_row(ctx, stage, op.axis):
        keys = _sort_along(row) if along else _sort_across(row)
        if op.ties:
            _mend_ties(row, keys, op.ties)
        step = row.point.lanes
        for first, run in row.runs(row.count, keys.lanes // step):
            row.write(first, keys.read(first * step, run * step))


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
    """Sorts the first `vectors` of `unsorted` into `result`: as one row, or else each lane on its own.

    If the number of vectors is known only at run time, so is the size of a block. The table then has the
    passes for each of `blocks`, up to the most `levels`, and a sort takes as many of them as it needs.
    """

    result: Keys
    vectors: Expr
    block_bits: Expr
    blocks: tuple[int, ...]  # Each is twice the one before.
    levels: range  # The last level is one of these, less those that compare across lanes.
    one_row: bool
    target: Target

    @staticmethod
    def allocate(ctx: CodegenContext, dtype: DType, vectors: int, lanes: int, one_row: bool) -> "Bitonic":
        """The number of vectors is rounded up to whole blocks, and the caller pads them."""
        group, highest = _group(ctx.target), min(most(vectors), MOST)
        largest = max(group, min(_cached(ctx.target) // 2, 1 << (highest - 1).bit_length()))
        blocks = tuple(1 << bits for bits in range(_log(group), _log(largest) + 1))
        if isinstance(vectors, Size) and highest > group:
            bits = _best_block_bits(ctx.size(vectors), blocks)
            count, room = (ctx.size(vectors - 1) >> bits) + 1 << bits, vectors + largest
            levels = range(_log(group), (highest - 1).bit_length() + 1)
        else:
            blocks = (min(blocks, key=lambda block: ceiling(highest, block) * _block_cost(block)),)
            room = ceiling(highest, blocks[0]) * blocks[0]
            bits, count = constant(_log(blocks[0])), constant(room)
            levels = range((room - 1).bit_length(), (room - 1).bit_length() + 1)
        keys = Keys.allocate(ctx.b, dtype, room + blocks[-1] * (1 + one_row), lanes)
        return Bitonic(keys, count, bits, blocks, levels, one_row, ctx.target)

    @property
    def block(self) -> Expr:
        return constant(1) << self.block_bits

    @property
    def unsorted(self) -> Keys:
        """A row starts a block late, so that each block can be transposed into the place before it."""
        return self.result.after(self.blocks[-1] * self.one_row)

    def run(self) -> None:
        b, cached, whole = self.result.b, _cached(self.target), 1 << self.levels[-1]
        passes = [step for block in self.blocks for step in self._passes(_log(block))]
        with b.when((self.vectors & self.vectors - 1).ne(0)):
            self.unsorted.pad(self.vectors, self.vectors + self.block)
        # Successive passes that stay within a cache's worth of keys all run on one such part at a time.
        shifts = [_log(min(whole, cached) if step.span <= cached else whole) for step in passes]
        starts = [
            k for k, step in enumerate(passes) if step.kind is _Kind.START or shifts[k] != shifts[k - 1]
        ]
        first, last, end = self._phases(passes, starts)
        with b.loop(first, last + 1) as phase:
            shift = lookup([shifts[k] for k in starts], INDEX, phase)
            begin, following = (lookup([*starts, len(passes)], INDEX, phase + k) for k in range(2))
            with b.loop(0, (self.vectors - 1 >> shift) + 1) as part:
                start, stop = part << shift, minimum(part + 1 << shift, self.vectors)
                with b.loop(begin, minimum(following, end)) as number:
                    self._dispatch(passes, number, start, stop)
        if self.one_row:
            self._line_up()

    def _phases(self, passes: list[_Pass], starts: list[int]) -> tuple[Expr | int, Expr | int, Expr | int]:
        """The first and the last phase that this sort needs, and the pass before which it ends."""
        if len(self.levels) == 1:
            return 0, len(starts) - 1, len(passes)
        firsts = [phase for phase, k in enumerate(starts) if passes[k].kind is _Kind.START]
        ends = [
            k + 1
            for k, step in enumerate(passes)
            if step.kind in (_Kind.START, _Kind.FINISH) and step.argument - self._lane_bits in self.levels
        ]
        block = self.block_bits - _log(self.blocks[0])
        entry = block * len(self.levels) + sorting.bit_length(self.vectors - 1) - self.levels[0]
        lasts = [bisect.bisect_left(starts, end) - 1 for end in ends]
        return lookup(firsts, INDEX, block), lookup(lasts, INDEX, entry), lookup(ends, INDEX, entry)

    @property
    def _lane_bits(self) -> int:
        return _log(self.result.lanes) * self.one_row

    def _passes(self, block: int) -> Iterator[_Pass]:
        """For blocks of this many bits."""
        group = _log(_group(self.target))
        yield _Pass(_Kind.START, group, group)
        for level in range(group + 1, self.levels[-1] + self._lane_bits + 1):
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
        piece = minimum(shift, self.block_bits)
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
        keys, half = self.unsorted, self.block >> 1
        with keys.b.loop(start >> self.block_bits, stop >> self.block_bits) as number:
            first = number << self.block_bits
            with keys.b.loop(first, first + half) as at:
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
            apart = apart.cast(dtype) | vector(range(lanes)[::-1], dtype) << self.block_bits.cast(dtype)
        return -(apart.cast(dtype) >> level.cast(dtype) & 1)

    def _line_up(self) -> None:
        b, lanes = self.result.b, self.result.lanes
        squares = self.block >> _log(lanes)
        with b.loop(0, self.vectors >> self.block_bits) as number, b.loop(0, squares) as square:
            first = number << self.block_bits
            source, destination = (
                self.unsorted.after(first + square * lanes),
                self.result.after(first + square),
            )
            for lane, row in enumerate(transposed([source[k] for k in range(lanes)])):
                destination[squares * lane] = row


def _block_cost(block: int) -> int:
    return round(_COST_SCALE * math.pow(block, 1 - _SHUFFLING))


def _best_block_bits(vectors: Expr, blocks: Sequence[int]) -> Expr:
    """Finds the least of the costs, each with its block's bits packed below it."""
    costs = (((vectors - 1 >> _log(block)) + 1) * (_block_cost(block) << 5) | _log(block) for block in blocks)
    return functools.reduce(minimum, costs) & 31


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
    b, target, length = row.ctx.b, row.ctx.target, row.number(row.length)
    dtype, lanes, longest = row.nest.results[0].dtype, row.point.lanes, most(row.length)
    if most(row.count) <= _FEW and row.count != row.length and estimate(row.length - 2 * row.count) >= 0:
        return _keep_few(row)
    if longest <= _SHORT:
        keys = Keys.allocate(b, dtype, longest + 1, lanes)
        if isinstance(length, Expr):
            keys.pad(length, longest)
        _fill(row, keys)
        for place, ordered in enumerate(sorting.sort_vectors([keys[k] for k in range(longest)], target)):
            keys[place] = ordered
        return keys
    network = Bitonic.allocate(row.ctx, dtype, row.length, lanes, False)
    network.unsorted.pad(length, network.vectors)
    _fill(row, network.unsorted)
    network.run()
    return network.result


def _sort_along(row: Row) -> Keys:
    dtype = row.nest.results[0].dtype
    lanes, pool = row.ctx.target.lanes(dtype), larger(_MIN_POOL, 3 * row.count)
    sifts = row.count != row.length and not surely_lt(row.length, 3 * pool)
    keys = smaller(pool, row.length) if sifts else row.length
    network = Bitonic.allocate(row.ctx, dtype, ceiling(keys, lanes), lanes, True)
    if sifts:
        _sift(row, network, row.length - pool)
    else:
        _take_whole(row, network)
        network.run()
    return network.result


def _take_whole(row: Row, network: Bitonic) -> None:
    network.unsorted.pad(row.number(row.length // network.result.lanes), network.vectors)
    _fill(row, network.unsorted)


def _fill(row: Row, keys: Keys) -> None:
    for first, run in row.runs(row.length, keys.lanes // row.point.lanes):
        keys.write(first * row.point.lanes, row.read(first, run))


def _keep_few(row: Row) -> Keys:
    """Passes each key down the winners so far, and drops what comes out at the end."""
    b, dtype, lanes = row.ctx.b, row.nest.results[0].dtype, row.point.lanes
    winners = [b.variable(sorting.greatest(dtype).splat(lanes)) for _ in range(most(row.count))]
    with b.loop(0, row.number(row.length)) as position:
        key = row.read(position)
        for winner in winners:
            kept, key = sorting.in_order(b.get(winner), key, row.ctx.target)
            b.set(winner, kept)
    keys = Keys.allocate(b, dtype, len(winners), lanes)
    for place, winner in enumerate(winners):
        keys[place] = b.get(winner)
    return keys


def _sift(row: Row, network: Bitonic, excess: int) -> None:
    """Collects the keys that beat the last winner so far, and sorts them in whenever the pool is full.

    `excess` is how many keys the row has beyond the pool. If it is negative, they are all sorted at once.
    """
    b, pool, winners, count = row.ctx.b, network.unsorted, network.result, row.ctx.size(row.count)
    run, length = _SIFTED * pool.lanes, row.ctx.size(row.length)
    # The end of the row goes first. Otherwise, in a row that is sorted the other way, every key would pass.
    tail = count + run - 1 & -run
    stop = length - tail
    position, filled = b.variable(-tail), b.variable(constant(0))
    bar = b.variable(sorting.greatest(pool.dtype))
    with b.repeat():
        if least(excess) < 0:
            with row.unless_negative(-excess - 1):
                _take_whole(row, network)
                b.set(position, stop)
        with row.unless_negative(excess):
            with b.repeat():
                start = b.get(position)
                b.break_if((start >= stop) | (b.get(filled) > network.vectors * pool.lanes - run))
                first = minimum(start, stop - run)
                keys = row.read(select(first < 0, first + length, first), run)
                with b.when(any_lane(keys < b.get(bar))):
                    b.set(filled, _append(pool, b.get(filled), keys, start - first, b.get(bar)))
                b.set(position, start + run)
            pool.write(b.get(filled), sorting.greatest(pool.dtype).splat(pool.lanes))
            pool.pad(b.get(filled) / pool.lanes + 1, network.vectors)
        network.run()
        b.break_if(b.get(position) >= stop)
        b.set(bar, winners.read(count - 1))
        b.set(filled, count)
        last = row.number((row.count - 1) // pool.lanes)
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
    for first, run in row.runs(row.length - 1, keys.lanes // step):
        key, following = (keys.read((first + k) * step, run * step) for k in range(2))
        b.set(found, b.get(found) | any_lane((key >= low) & (key < following) & (following <= high)))
    return b.get(found)


def _restore_order(row: Row, keys: Keys, low: Expr, high: Expr) -> None:
    """Writes the keys of this range over their part of the sorted row, in the order that they came in."""
    b, lanes = keys.b, keys.lanes
    lane, length = vector(range(lanes), INDEX), row.number(row.length)
    place = b.variable(constant(0).splat(lanes))
    with b.loop(0, length) as position:
        b.set(place, b.get(place) + (keys[position] < low).cast(INDEX))
    with b.loop(0, length) as position:
        key = row.read(position)
        tied = (key >= low) & (key <= high)
        # The others go past the end: a branch would be hard to predict.
        keys.write(select(tied, b.get(place), length) * lanes + lane, key)
        b.set(place, b.get(place) + tied.cast(INDEX))
