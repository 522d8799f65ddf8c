"""Lists of keys, the steps that sorting networks take in registers, and a sort by any comparator."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from tensorweld.backends.cpu.kernels.loops import LoopEmitter
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.context import CodegenContext, Point, facing
from tensorweld.codegen.expr import INDEX, Expr, Prim, apply, constant, maximum, minimum, select, shuffle
from tensorweld.codegen.formula import Formula, call_region
from tensorweld.ir import ops
from tensorweld.ir.sizes import Size, least, most
from tensorweld.ir.types import DType
from tensorweld.schedule.buffer import Buffer
from tensorweld.schedule.index import Index, Var
from tensorweld.schedule.nest import Nest
from tensorweld.schedule.plan import Stage
from tensorweld.target import Target

_XOR_OF_THREE = 0x96


@dataclass(frozen=True, slots=True)
class Keys:
    """Indexed in whole vectors of `lanes` keys, from the key at `origin`."""

    b: LoopBuilder
    buffer: Buffer
    dtype: DType
    lanes: int = 1
    origin: Expr | int = 0

    @staticmethod
    def allocate(b: LoopBuilder, dtype: DType, count: int, lanes: int = 1) -> "Keys":
        return Keys(b, b.allocate(count * lanes * dtype.itemsize), dtype, lanes)

    def __getitem__(self, index: Expr | int) -> Expr:
        return self.read(index * self.lanes, self.lanes)

    def __setitem__(self, index: Expr | int, keys: Expr) -> None:
        self.write(index * self.lanes, keys.splat(self.lanes))

    def read(self, first: Expr | int, lanes: int = 1) -> Expr:
        """`first` counts single keys, here and in `write`."""
        return self.b.load(self.buffer, self.dtype, self.origin + first, lanes)

    def write(self, first: Expr | int, keys: Expr) -> None:
        self.b.store(self.buffer, self.origin + first, keys)

    def after(self, vectors: Expr | int) -> "Keys":
        return replace(self, origin=self.origin + vectors * self.lanes)

    def pad(self, start: Expr | int, stop: Expr | int) -> None:
        """Fills these vectors with a key that sorts last."""
        with self.b.loop(start, stop) as index:
            self[index] = greatest(self.dtype)


def greatest(dtype: DType) -> Expr:
    return constant(math.inf if dtype.is_float else dtype.limits[1], dtype)


def bit_length(number: Expr) -> Expr:
    return number.dtype.bits - apply(Prim.CLZ, number)


def spans(b: LoopBuilder, size: Expr, lanes: int) -> Iterator[tuple[Expr, int]]:
    """Loops over the start and length of whole vectors, and then of single keys, that cover `size`."""
    whole = size & -lanes
    for start, stop, length in (0, whole, lanes), (whole, size, 1):
        with b.loop(start, stop, length) as offset:
            yield offset, length


def in_order(x: Expr, y: Expr, target: Target) -> tuple[Expr, Expr]:
    """The lesser and the greater in each lane."""
    if x.dtype.is_float:  # One instruction each, where MIN and MAX would look for NaN.
        return select(x < y, x, y), select(y < x, x, y)
    lesser = minimum(x, y)
    if target.has("avx512f") and x.lanes * x.dtype.itemsize == 64:
        # Intel has one port for the minimum and maximum of such vectors, and two for logic.
        return lesser, Expr(Prim.LOGIC, x.dtype, x.lanes, (x, y, lesser), _XOR_OF_THREE)
    return lesser, maximum(x, y)


def sort_vectors(vectors: Sequence[Expr], target: Target) -> list[Expr]:
    """Sorts each lane, across any number of vectors."""
    return _compare(vectors, _odd_even_sort(range(1 << (len(vectors) - 1).bit_length())), target)


def merge_vectors(vectors: Sequence[Expr], target: Target) -> list[Expr]:
    """Sorts each lane of a power of two of vectors, given that it is bitonic: it turns at most twice."""
    gaps = [len(vectors) >> shift for shift in range(1, len(vectors).bit_length())]
    return _compare(
        vectors, ((k, k + gap) for gap in gaps for k in range(len(vectors)) if not k & gap), target
    )


def _compare(vectors: Sequence[Expr], pairs: Iterator[tuple[int, int]], target: Target) -> list[Expr]:
    result = list(vectors)
    for low, high in pairs:
        if high < len(result):
            result[low], result[high] = in_order(result[low], result[high], target)
    return result


def _odd_even_sort(places: range) -> Iterator[tuple[int, int]]:
    """The comparisons of Batcher's network."""
    if half := len(places) // 2:
        yield from _odd_even_sort(places[:half])
        yield from _odd_even_sort(places[half:])
        yield from _odd_even_merge(places)


def _odd_even_merge(places: range) -> Iterator[tuple[int, int]]:
    if len(places) == 2:
        yield places[0], places[1]
    else:
        yield from _odd_even_merge(places[::2])
        yield from _odd_even_merge(places[1::2])
        yield from zip(places[1:-1:2], places[2::2], strict=True)


def merge_lanes(x: Expr, y: Expr, bits: int, target: Target) -> tuple[Expr, Expr]:
    """Sorts each bitonic run of `2**bits` lanes. Two vectors share the work, so that no lane idles."""
    lanes = x.lanes
    homes = list(range(2 * lanes))  # Where the key in each lane of x and y belongs.
    for bit in reversed(range(bits)):
        low, high = facing(lanes, 1 << bit)
        x, y = in_order(shuffle(x, low, y), shuffle(x, high, y), target)
        homes = [homes[lane] for lane in low + high]
    back = [homes.index(lane) for lane in range(2 * lanes)]
    return shuffle(x, back[:lanes], y), shuffle(x, back[lanes:], y)


@dataclass(frozen=True, slots=True)
class Row:
    """Reads and writes the row that a sorting nest is at, by position.

    If `point` is a vector step, each lane has a row of its own. Otherwise lanes may run along this one.
    """

    ctx: CodegenContext
    nest: Nest
    point: Point
    axis: int

    @property
    def length(self) -> int:
        return self.nest.inner[-1].extent

    @property
    def count(self) -> int:
        return self.nest.results[0].shape[self.axis]

    def read(self, first: Expr, run: int = 1, operand: int = 0) -> Expr:
        """The elements at `run` positions from `first`, which must all be in the row."""
        point = self._at(first, run, self.length)
        return Formula(self.ctx, point).value(self.nest.inputs[operand]).splat(point.lanes)

    def write(self, first: Expr, elements: Expr, result: int = 0) -> None:
        point = self._at(first, elements.lanes // self.point.lanes, self.count)
        writes, along = self.nest.writes, point.indices[self.nest.inner[-1]]
        others = Formula(self.ctx, point).indices(writes[: self.axis] + writes[self.axis + 1 :])
        at = (*others[: self.axis], along, *others[self.axis :])
        self.ctx.store(self.nest.results[result], at, elements, point)

    def number(self, size: int) -> Expr | int:
        """A fixed size stays an int, by which a loop knows how many steps it takes."""
        return self.ctx.size(size) if isinstance(size, Size) else size

    def unless_negative(self, size: int) -> AbstractContextManager[None]:
        return nullcontext() if least(size) >= 0 else self.ctx.only_if(self.ctx.size(size) >= 0)

    def runs(self, length: int, lanes: int) -> Iterator[tuple[Expr, int]]:
        """Loops over the start and size of runs that cover `length`. The last is moved back to fit."""
        run, stop = min(lanes, 1 << max(most(length), 1).bit_length() - 1), self.number(length)
        with self.unless_negative(length - run), self.ctx.b.loop(0, stop, run) as first:
            yield minimum(first, stop - run) if length % run else first, run
        if run > 1 and least(length) < run:
            with self.unless_negative(run - 1 - length), self.ctx.b.loop(0, stop, most_steps=run) as first:
                yield first, 1

    def _at(self, first: Expr, run: int, length: int) -> Point:
        start, var = self.ctx.bind(first, 0, length - run), self.nest.inner[-1]
        if run == 1:
            return self.point.at({var: start})
        lane = Var(0, run - 1)
        return replace(self.point.at({var: start + Index.of(lane)}), lanes=run, lane=lane)


def each_row(ctx: CodegenContext, stage: Stage, axis: int) -> Iterator[Row]:
    """Loops over the rows, unless nothing is wanted of them."""
    for (point,) in LoopEmitter(ctx, stage).over(stage.nest.outer, [Point()]):
        row = Row(ctx, stage.nest, point, axis)
        with row.unless_negative(row.count - 1):
            yield row


def emit_sort(ctx: CodegenContext, stage: Stage) -> None:
    """A stable merge sort of positions, for a comparator that is not a comparison of keys."""
    b, nest, op = ctx.b, stage.nest, stage.nest.node.op
    assert isinstance(op, ops.Sort)
    order = Keys.allocate(b, DType.I32, 2 * nest.inner[0].extent)
    for row in each_row(ctx, stage, op.axis):
        start = _merge_sort(order, ctx.size(row.length), partial(_goes_before, row))
        with b.loop(0, row.number(row.length)) as place:
            source = order[start + place].cast(INDEX)
            for index in range(len(nest.results)):
                row.write(place, row.read(source, operand=index), index)


def _goes_before(row: Row, first: Expr, second: Expr) -> Expr:
    operands = range(len(row.nest.inputs))
    elements = [row.read(at.cast(INDEX), operand=index) for index in operands for at in (first, second)]
    return call_region(row.nest.node.regions[0], elements, row.ctx.target)[0]


def _merge_sort(order: Keys, length: Expr, before: Callable[[Expr, Expr], Expr]) -> Expr:
    """Merges runs back and forth between the halves of `order`, and returns where the result starts."""
    b = order.b
    with b.loop(0, length) as place:
        order[place] = place.cast(order.dtype)
    rounds = bit_length(length - 1)
    with b.loop(0, rounds) as doubling:
        run, source = constant(1) << doubling, (doubling & 1) * length
        with b.loop(0, (length - 1 >> doubling + 1) + 1) as pair:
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
    return (rounds & 1) * length
