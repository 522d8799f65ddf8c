"""Deals sorted runs out into parts. Each part finds its own share of every run, so threads can split them."""

from collections.abc import Callable

from tensorweld.ir import ops
from tensorweld.ir.types import DType, Kind
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.loops.expr import INDEX, Expr, constant, minimum, select
from tensorweld.kernels.nests.sorting.keys import Keys
from tensorweld.kernels.nests.sorting.rows import Row
from tensorweld.kernels.sweep import Sweep
from tensorweld.plan.steps import Stage


def emit_partition(frame: Frame, stage: Stage) -> None:
    b, nest, op = frame.b, stage.nest, stage.nest.node.op
    assert isinstance(op, ops.Partition)
    cuts = Keys.allocate(b, INDEX, 2 * op.parts)
    for (point,) in Sweep(frame, stage).over(nest.outer, [Point()]):
        row = Row(frame, nest, point, len(nest.outer))
        part = frame.scalar(point.indices[nest.outer[-1]])
        with b.loop(0, 2) as end:
            below = _cut(row, op, (part + end) * row.count)
            with b.loop(0, op.parts) as run:
                cuts[end * op.parts + run] = run * row.count + below[run]
        filled = b.variable(constant(0))
        with b.loop(0, op.parts) as run:
            start, size = cuts[run], cuts[op.parts + run] - cuts[run]
            _copy(row, start, b.get(filled), size)
            b.set(filled, b.get(filled) + size)


def _cut(row: Row, op: ops.Partition, rank: Expr) -> Keys:
    """How many of the `rank` least keys each run holds. Bisects on the value of the last of them."""
    b, dtype = row.frame.b, DType.sized(Kind.SIGNED, row.nest.results[0].dtype.bits)
    # Each run's answer lies between its low and its high.
    lows, highs, guesses = (Keys.allocate(b, INDEX, op.parts) for _ in range(3))
    with b.loop(0, op.parts) as run:
        lows[run], highs[run] = constant(0), constant(row.count)
    least, greatest = (b.variable(constant(limit, dtype)) for limit in dtype.limits)
    with b.loop(0, dtype.bits):
        low, high = b.get(least), b.get(greatest)
        middle, total = (low & high) + ((low ^ high) >> 1), b.variable(constant(0))
        bar = _end_of_ties(middle, op)
        with b.loop(0, op.parts) as run:
            guesses[run] = _search(
                row, lows[run], highs[run], lambda at: row.read(run * row.count + at).bitcast(dtype) <= bar
            )
            b.set(total, b.get(total) + guesses[run])
        enough = b.get(total) >= rank
        with b.loop(0, op.parts) as run:
            lows[run] = select(enough, lows[run], guesses[run])
            highs[run] = select(enough, guesses[run], highs[run])
        b.set(least, select(enough, low, middle + 1))
        b.set(greatest, select(enough, middle, high))
    _share_equals(lows, highs, op.parts, rank)
    return lows


def _end_of_ties(key: Expr, op: ops.Partition) -> Expr:
    for low, high in op.ties:
        key = select((key >= low) & (key <= high), constant(high, key.dtype), key)
    return key


def _search(row: Row, start: Expr, stop: Expr, holds: Callable[[Expr], Expr]) -> Expr:
    """The first position for which `holds` does not, or else `stop`."""
    b = row.frame.b
    lows, highs = b.variable(start), b.variable(stop)
    with b.repeat():
        low, high = b.get(lows), b.get(highs)
        b.break_if(low >= high)
        middle = low + high >> 1
        further = holds(middle)
        b.set(lows, select(further, middle + 1, low))
        b.set(highs, select(further, high, middle))
    return b.get(lows)


def _share_equals(lows: Keys, highs: Keys, runs: int, rank: Expr) -> None:
    """What lies between the lows and highs is all equal. Raises the lows, earlier runs first, to `rank`."""
    b = lows.b
    missing = b.variable(rank)
    with b.loop(0, runs) as run:
        b.set(missing, b.get(missing) - lows[run])
    with b.loop(0, runs) as run:
        taken = minimum(b.get(missing), highs[run] - lows[run])
        lows[run] += taken
        b.set(missing, b.get(missing) - taken)


def _copy(row: Row, source: Expr, destination: Expr, size: Expr) -> None:
    b, lanes = row.frame.b, row.frame.target.lanes(row.nest.results[0].dtype)
    whole = size & -lanes
    for start, stop, run in (0, whole, lanes), (whole, size, 1):
        with b.loop(start, stop, run) as offset:
            row.write(destination + offset, row.read(source + offset, run))
