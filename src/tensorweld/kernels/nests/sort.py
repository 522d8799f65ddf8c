"""Stable sorts. Each finds the order of one row as a list of positions, in the thread's own memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from tensorweld.ir.types import DType
from tensorweld.kernels.formula import Formula, call_region
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.loops.builder import LoopBuilder
from tensorweld.kernels.loops.expr import INDEX, Expr, any_lane, constant, maximum, minimum, select
from tensorweld.kernels.sweep import Sweep
from tensorweld.memory.buffer import Buffer
from tensorweld.plan.index import Index
from tensorweld.plan.steps import Stage

_Before: TypeAlias = Callable[[Expr, Expr], Expr]
_FEW = 64  # Up to this many winners are kept in order by insertion.
_SHORT = 24  # Rows up to this long are sorted that way too.


@dataclass(frozen=True, slots=True)
class _List:
    b: LoopBuilder
    dtype: DType
    buffer: Buffer

    @staticmethod
    def of(b: LoopBuilder, dtype: DType, length: int) -> "_List":
        return _List(b, dtype, b.allocate(length * dtype.itemsize))

    def __getitem__(self, index: Expr | int) -> Expr:
        return self.b.load(self.buffer, self.dtype, index if isinstance(index, int) else index.cast(INDEX))

    def __setitem__(self, index: Expr | int, value: Expr) -> None:
        self.b.store(
            self.buffer, index if isinstance(index, int) else index.cast(INDEX), value.cast(self.dtype)
        )


def emit_sort(frame: Frame, stage: Stage) -> None:
    """Any comparator: a merge sort that reads the operands where they are."""
    b, nest = frame.b, stage.nest
    (axis,) = nest.inner
    order = _List.of(b, DType.I32, 2 * axis.extent)
    for (row,) in Sweep(frame, stage).over(nest.outer, [Point()]):

        def at(position: Expr, row: Point = row) -> Formula:
            return Formula(frame, row.at({axis: frame.bind(position.cast(INDEX), 0, axis.high)}))

        def before(first: Expr, second: Expr) -> Expr:
            pair = at(first), at(second)
            elements = [formula.value(term) for term in nest.inputs for formula in pair]
            return call_region(nest.node.regions[0], elements, frame.target)[0]

        start = _merge_sort(b, order, axis.extent, before)
        with b.loop(0, axis.extent) as place:
            source, destination = at(order[start + place]), at(place).indices(nest.writes)
            for result, term in zip(nest.results, nest.inputs, strict=True):
                frame.store(result, destination, source.value(term), row)


def emit_ranking(frame: Frame, stage: Stage) -> None:
    """Unsigned keys: insertion if few are wanted, otherwise a radix sort."""
    b, nest, sweep = frame.b, stage.nest, Sweep(frame, stage)
    (axis,), (key,), (result,) = nest.inner, nest.inputs, nest.results
    length, count = axis.extent, result.shape[-1]
    keys, order = _List.of(b, key.value.dtype, 2 * length), _List.of(b, DType.I32, 2 * length)
    for (row,) in sweep.over(nest.outer, [Point()]):
        for (point,) in sweep.over(nest.inner, [row]):
            first = point.indices[axis] - Index.of(point.lane)
            b.store(
                keys.buffer,
                frame.scalar(first),
                Formula(frame, point).value(key).splat(point.lanes),
                point.mask,
            )
        if length <= _SHORT or count <= min(_FEW, length // 4):
            _insert_least(b, keys, order, length, count, nest.lanes)
        else:
            _radix_sort(b, keys, order, length)
        with b.loop(0, count) as place:
            at = (*Formula(frame, row).indices(nest.writes[:-1]), frame.bind(place, 0, count - 1))
            frame.store(result, at, order[place], row)


def _merge_sort(b: LoopBuilder, order: _List, length: int, before: _Before) -> int:
    """Merges runs back and forth between the halves of `order`, and returns where the result starts."""
    with b.loop(0, length) as place:
        order[place] = place
    rounds = (length - 1).bit_length()
    with b.loop(0, rounds) as doubling:
        run, source = constant(1) << doubling, (doubling & 1) * length
        with b.loop(0, (constant(length - 1) >> doubling + 1) + 1) as pair:
            start = pair * 2 * run
            middle, end = minimum(start + run, length), minimum(start + 2 * run, length)
            lefts, rights = b.variable(start), b.variable(middle)
            with b.loop(start, end) as place:
                left, right = b.get(lefts), b.get(rights)
                x, y = order[source + minimum(left, middle - 1)], order[source + minimum(right, end - 1)]
                take_right = (right < end) & ((left >= middle) | before(y, x))
                order[length - source + place] = select(take_right, y, x)
                b.set(lefts, left + (~take_right).cast(INDEX))
                b.set(rights, right + take_right.cast(INDEX))
    return rounds % 2 * length


def _insert_least(b: LoopBuilder, keys: _List, order: _List, length: int, count: int, lanes: int) -> None:
    """Keeps the least keys so far, in order, in the second half of `keys`."""

    def offer(position: Expr) -> None:
        key, last = keys[position], minimum(position, count - 1)
        with b.when((position < count) | (key < keys[last + length])):
            holes = b.variable(last)
            with b.repeat():
                hole = b.get(holes)
                b.break_if(hole.eq(0))
                neighbour = keys[hole + (length - 1)]
                b.break_if(neighbour <= key)
                keys[hole + length], order[hole] = neighbour, order[hole - 1]
                b.set(holes, hole - 1)
            keys[b.get(holes) + length], order[b.get(holes)] = key, position

    with b.loop(0, count) as place:
        keys[place + length] = constant(0)  # `offer` reads one entry before it is filled.
    with b.loop(0, length, lanes) as first:
        # Most vectors hold nothing better than the worst that is kept. The last one is moved back to fit.
        fitted = maximum(minimum(first, length - lanes), 0)
        promising = b.load(keys.buffer, keys.dtype, fitted, lanes) < keys[length + count - 1]
        with (
            b.when((first < count) | any_lane(promising)),
            b.loop(first, minimum(first + lanes, length)) as place,
        ):
            offer(place)


def _radix_sort(b: LoopBuilder, keys: _List, order: _List, length: int) -> None:
    """Least digit first, back and forth between the halves of both lists, ending in the first."""
    bits = 4 if length < 96 else 8
    rounds, digits = keys.dtype.bits // bits, 1 << bits
    counts = _List.of(b, DType.I32, rounds * digits)
    with b.loop(0, rounds * digits, 4) as entry:
        b.store(counts.buffer, entry, constant(0, DType.I32).splat(4))
    with b.loop(0, length) as place:
        key, order[place] = keys[place], place
        for digit in range(rounds):
            entry = ((key >> digit * bits) & digits - 1).cast(INDEX) + digit * digits
            counts[entry] = counts[entry] + 1
    with b.loop(0, rounds) as number:
        source, table = (number & 1) * length, number * digits
        total = b.variable((length - source).cast(DType.I32))
        with b.loop(table, table + digits) as entry:
            counts[entry], following = b.get(total), b.get(total) + counts[entry]
            b.set(total, following)
        with b.loop(source, source + length) as place:
            key = keys[place]
            entry = ((key >> (number * bits).cast(key.dtype)) & digits - 1).cast(INDEX) + table
            destination = counts[entry]
            counts[entry] = destination + 1
            keys[destination], order[destination] = key, order[place]
