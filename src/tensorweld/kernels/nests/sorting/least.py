"""The least keys of each row, in order. Lanes run along one row, or each lane has a row of its own."""

from dataclasses import replace

from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.loops.expr import INDEX, Expr, any_lane, constant, lookup, minimum, select, vector
from tensorweld.kernels.nests.sorting.bitonic import Bitonic
from tensorweld.kernels.nests.sorting.keys import Keys, greatest, in_order, sort_vectors
from tensorweld.kernels.nests.sorting.rows import Row
from tensorweld.kernels.sweep import Sweep
from tensorweld.plan.steps import Stage

_FEW = 8  # Up to this many winners are kept in registers while a row goes by.
_SHORT = 32  # Up to this length, a whole network is written out.
_MIN_POOL = 128  # Candidates that are collected before they are sorted.
_SIFTED = 2  # Vectors that are tested for candidates at once.


def emit_least(frame: Frame, stage: Stage) -> None:
    nest, op = stage.nest, stage.nest.node.op
    assert isinstance(op, ops.Least)
    along = nest.vector == nest.inner
    for (point,) in Sweep(frame, stage).over(nest.outer, [Point()]):
        row = Row(frame, nest, point, op.axis)
        keys = _sort_along(row) if along else _sort_across(row)
        if op.ties:
            _mend_ties(row, keys, op.ties)
        with row.runs(row.count, keys.lanes // point.lanes) as (first, run):
            row.write(first, keys.read(first * point.lanes, run * point.lanes))


def _sort_across(row: Row) -> Keys:
    b, target = row.frame.b, row.frame.target
    dtype, lanes = row.nest.results[0].dtype, row.point.lanes
    if row.count <= min(_FEW, row.length // 2):
        return _keep_few(row)
    if row.length <= _SHORT:
        keys = Keys.allocate(b, dtype, row.length + 1, lanes)
        _fill(row, keys)
        for place, ordered in enumerate(sort_vectors([keys[k] for k in range(row.length)], target)):
            keys[place] = ordered
        return keys
    network = Bitonic.allocate(b, dtype, row.length, lanes, False, target)
    network.unsorted.pad(row.length, network.vectors)
    _fill(row, network.unsorted)
    network.run()
    return network.result


def _sort_along(row: Row) -> Keys:
    dtype, target = row.nest.results[0].dtype, row.frame.target
    lanes = target.lanes(dtype)
    pool = max(_MIN_POOL, 3 * row.count)
    sifts = row.length >= 3 * pool
    vectors = -(-(pool if sifts else row.length) // lanes)
    network = Bitonic.allocate(row.frame.b, dtype, vectors, lanes, True, target)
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
    b, dtype, lanes = row.frame.b, row.nest.results[0].dtype, row.point.lanes
    winners = [b.variable(greatest(dtype).splat(lanes)) for _ in range(row.count)]
    with b.loop(0, row.length) as position:
        key = row.read(position)
        for winner in winners:
            kept, key = in_order(b.get(winner), key, row.frame.target)
            b.set(winner, kept)
    keys = Keys.allocate(b, dtype, row.count, lanes)
    for place, winner in enumerate(winners):
        keys[place] = b.get(winner)
    return keys


def _sift(row: Row, network: Bitonic) -> None:
    """Collects the keys that beat the last winner so far, and sorts them in whenever the pool is full."""
    b, pool, winners = row.frame.b, network.unsorted, network.result
    run, room = _SIFTED * pool.lanes, network.vectors * pool.lanes
    # The end of the row goes first. Otherwise, in a row that is sorted the other way, every key would pass.
    tail = row.count + -row.count % run
    stop = row.length - tail
    position, filled = b.variable(constant(-tail)), b.variable(constant(0))
    bar = b.variable(greatest(pool.dtype))
    with b.repeat():
        with b.repeat():
            start = b.get(position)
            b.break_if((start >= stop) | (b.get(filled) > room - run))
            first = minimum(start, stop - run)
            keys = row.read(select(first < 0, first + row.length, first), run)
            with b.when(any_lane(keys < b.get(bar))):
                b.set(filled, _append(pool, b.get(filled), keys, start - first, b.get(bar)))
            b.set(position, start + run)
        pool.write(b.get(filled), greatest(pool.dtype).splat(pool.lanes))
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
