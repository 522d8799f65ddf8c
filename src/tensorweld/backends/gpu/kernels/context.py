"""The state of one GPU kernel as it is generated: its threads, and how they reach memory."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from tensorweld.backends.gpu.kernels.walk import Guards, Step
from tensorweld.backends.gpu.target import VECTOR_BYTES, Gpu
from tensorweld.backends.gpu.teams import NEAR_STRIDE
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.context import CodegenContext, Point, both
from tensorweld.codegen.expr import INDEX, Expr, Prim, constant, from_bits, load, select, shuffle
from tensorweld.codegen.statements import Barrier, Block
from tensorweld.codegen.storage import from_memory, known_bits, memory_dtype, register_dtype, to_memory
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, Kind
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.schedule.index import Index, Indices, Var


@dataclass(frozen=True, slots=True, eq=False)
class Grid:
    """Runs `body` in each of `threads` threads of each of `blocks` blocks. Their numbers are I32 symbols.

    Buffers are PARAMETER or SHARED, aligned to 16 bytes. Parameters may be the same memory as each other.
    Nothing is masked, and every expression is a scalar but for two: a LOAD of 2 or 4 lanes, of which a
    SHUFFLE picks one, and the PACK that a Store takes. Their lanes have 32 or 64 bits, and they move at most
    16 bytes, aligned to their size. Indices are I32 or I64.
    """

    block: Expr
    thread: Expr
    blocks: int
    threads: int
    parameters: int
    shared_bytes: int
    body: Block
    keeps_sums: bool = False  # In many registers. Fewer blocks at once are then better than spilling them.


# Moves a chunk of neighbouring elements with one instruction. Narrow ones travel in 32-bit words.

_WORD_BYTES = 4


def chunk_of(dtype: DType, aligned: int) -> int:
    """The most elements that can move together from a multiple of `aligned`, a power of two."""
    chunk = min(aligned, VECTOR_BYTES // dtype.itemsize)
    return chunk if chunk * dtype.itemsize >= _WORD_BYTES else 1


def load_lane(buffer: Buffer, dtype: DType, number: Expr, chunk: int, lane: int, epoch: Expr) -> Expr:
    """One element of the chunk with this number, as it is in memory."""
    held, in_word = memory_dtype(dtype), max(1, _WORD_BYTES // dtype.itemsize)
    words = chunk // in_word
    loaded = load(buffer, DType.U32 if in_word > 1 else held, _first(buffer, number, words), epoch, words)
    word = shuffle(loaded, [lane // in_word])
    return (word >> lane % in_word * held.bits).cast(held) if in_word > 1 else word


def store_chunk(b: LoopBuilder, buffer: Buffer, number: Expr, elements: Sequence[Expr]) -> None:
    in_word = max(1, _WORD_BYTES // elements[0].dtype.itemsize)
    words = [_word(elements[at : at + in_word]) for at in range(0, len(elements), in_word)]
    packed = Expr(Prim.PACK, words[0].dtype, len(words), tuple(words)) if len(words) > 1 else words[0]
    b.store(buffer, _first(buffer, number, len(words)), packed)


def _first(buffer: Buffer, number: Expr, words: int) -> Expr:
    """A constant stays last, where the renderer can move it into the instruction."""
    if buffer.nbytes >= 1 << 31:
        return number.cast(INDEX) * words
    if number.prim is Prim.ADD and (bits := known_bits(number.args[1])) is not None:
        return number.args[0] * words + bits * words
    return number * words


def _word(elements: Sequence[Expr]) -> Expr:
    if len(elements) == 1:
        return elements[0]
    bits = elements[0].dtype.bits
    parts = (
        x.cast(DType.sized(Kind.UNSIGNED, bits)).cast(DType.U32) << k * bits for k, x in enumerate(elements)
    )
    return functools.reduce(Expr.__or__, parts)


_MOST_THREADS = 1 << 30  # In a grid, so that their numbers fit an I32.


class GpuContext(CodegenContext):
    """If `blocks` is None the kernel is spread: it gets as many as its first loop can fill."""

    def __init__(self, gpu: Gpu, threads: int, blocks: int | None) -> None:
        super().__init__(gpu.thread)
        self.gpu = gpu
        self.threads = threads
        self.blocks = blocks or 0
        self._is_spread = blocks is None
        self.block, self.thread = self.b.symbol(DType.I32), self.b.symbol(DType.I32)
        self.own = self.bind(self.thread, 0, threads - 1)  # The thread's number, as an index.
        self.scratch_at = 0  # Where the current stage's working memory starts.

    def grid(self, parameters: int, shared_bytes: int, keeps_sums: bool = False) -> Grid:
        shape = self.block, self.thread, self.blocks, self.threads
        return Grid(*shape, parameters, shared_bytes, self.b.body, keeps_sums)

    def scratch(self, offset: int, nbytes: int) -> Buffer:
        return Buffer(Space.SHARED, self.scratch_at + offset, nbytes)

    def barrier(self) -> None:
        self.b.emit(Barrier())

    def guard(self, condition: Expr | None) -> AbstractContextManager[None]:
        """No barrier may be inside it."""
        return nullcontext() if condition is None else self.only_if(condition)

    def holds(self, guards: Guards, point: Point | None = None) -> Expr | None:
        condition = None
        for index, size in guards:
            condition = both(condition, self.inside(index, size, point or Point()))
        return condition

    def count(
        self, stop: int, start: Index | None = None, step: int = 1, unrolled: int | None = None
    ) -> Iterator[Index]:
        """A loop that a thread runs by itself. As it yields only once, `for` opens and closes it."""
        if stop == 1 and not (start and start.terms):
            yield Index()
        elif stop > 0:
            dtype = _counter(stop + step)
            first, last = self.scalar(start or Index()).cast(dtype), constant(stop, dtype)
            with self.b.loop(first, last, step, unrolled=unrolled) as counter:
                yield self.bind(counter, 0, stop - 1)

    def rounds(self, count: int, seat: Index, seats: int) -> Iterator[tuple[Index, Expr | None]]:
        """Deals out numbers to a block's seats. Gives this thread's number, and whether it has one.

        Every thread goes through every round, so there may be barriers. The number may be used to reach
        memory only under the condition.
        """
        if self._is_spread and count:
            self.blocks = self.blocks or min(-(-count // seats), _MOST_THREADS // self.threads)
            seat += self.bind(self.block, 0, self.blocks - 1) * seats
            seats *= self.blocks
        for turn in self.count(-(-count // seats)):
            number = turn * seats + seat
            if number.within(count):
                yield number, None
            else:
                yield self.bind(self.scalar(number), 0, count - 1), self.inside(number, count, Point())

    def deal(self, count: int) -> Iterator[Index]:
        """Each number goes to one thread, and neighbours get neighbours. No barrier may be inside it."""
        for number, has_one in self.rounds(count, self.own, self.threads):
            with self.guard(has_one):
                yield number

    def bind(self, expr: Expr, low: int, high: int, point: Point | None = None) -> Index:
        return super().bind(expr, low, high)  # Each lane has a formula of its own, and binds its own.

    def number(self, index: Index, point: Point) -> Expr:
        """An I32 if that is wide enough, as a GPU takes two instructions for an I64."""
        index = _in_lane(index, point)
        reach = sum(abs(scale) * max(-atom.low, atom.high) for atom, scale in index.terms.items())
        dtype, total = _counter(reach + abs(index.offset)), None
        for atom, scale in index.terms.items():
            part = self._atom(atom, point).cast(dtype)
            part = part if scale == 1 else part * scale
            total = part if total is None else total + part
        if total is None:
            return constant(index.offset, dtype)
        return total + index.offset if index.offset else total

    def load(
        self, value: Value, at: Indices, point: Point, epoch: Expr | None = None, is_inside: bool = False
    ) -> Expr:
        """Out of range it reads some other element of the same buffer."""
        window = self.windows[value]
        if not window.buffer.nbytes:
            return from_bits(0, register_dtype(value.dtype))
        return self.read(window.buffer, value.dtype, window.address(at), point, epoch)

    def read(
        self, buffer: Buffer, dtype: DType, address: Index, point: Point, epoch: Expr | None = None
    ) -> Expr:
        """Lanes that are near each other load the same vector, which the builder then loads once."""
        epoch, size = self.epoch if epoch is None else epoch, buffer.nbytes // dtype.itemsize
        chunk = self.chunk_read(buffer, dtype, address, point.across) if point.across else 1
        address = _in_lane(address, point)
        lane = address.offset % chunk
        first = address - lane
        if chunk == 1:
            loaded = load(buffer, memory_dtype(dtype), self._clamped(first, size), epoch)
        else:
            loaded = load_lane(
                buffer, dtype, self._clamped(first // chunk, size // chunk), chunk, lane, epoch
            )
        return from_memory(loaded, dtype)

    def chunk_read(self, buffer: Buffer, dtype: DType, address: Index, lane: Var) -> int:
        """How many elements a load of this address takes at once."""
        if not 0 < abs(address.stride(lane) or 0) <= NEAR_STRIDE:
            return 1
        scales = [scale for atom, scale in address.terms.items() if atom is not lane]
        size = buffer.nbytes // dtype.itemsize
        chunk = chunk_of(dtype, math.gcd(lane.extent, *scales))
        return chunk if address.high < size - size % chunk else chunk_of(dtype, math.gcd(chunk, size))

    def _clamped(self, index: Index, size: int) -> Expr:
        inside = self.inside(index, size, Point())
        return self.scalar(index) if inside is None else select(inside, self.scalar(index), 0)

    def store_lanes(self, value: Value, at: Indices, elements: Sequence[Expr], step: Step) -> None:
        """The caller has tested the step's `guards`."""
        window = self.windows[value]
        self.write(window.buffer, value.dtype, window.address(at), elements, step)

    def write(
        self, buffer: Buffer, dtype: DType, address: Index, elements: Sequence[Expr], step: Step
    ) -> None:
        # All is read before any is written, which may be in the same place.
        stored = [self.b.place(to_memory(element, dtype)) for element in elements]
        chunk = chunk_written(dtype, address, step)
        for point in step.points[::chunk]:
            first = _in_lane(address, point)
            if chunk > 1:
                lanes = stored[point.column : point.column + chunk]
                store_chunk(self.b, buffer, self.scalar(first // chunk), lanes)
            else:
                self.b.store(
                    buffer, self.scalar(first), stored[point.column], self.holds(step.lane_guards, point)
                )


def chunk_written(dtype: DType, address: Index, step: Step) -> int:
    if step.lane_guards or address.stride(step.lane) != 1:
        return 1
    return chunk_of(dtype, math.gcd(step.lane.extent, (address - Index.of(step.lane)).alignment))


def _in_lane(index: Index, point: Point) -> Index:
    if point.across not in index.variables:
        return index
    return index.substitute(lambda var: Index(point.column) if var is point.across else Index.of(var))


def _counter(reach: int) -> DType:
    return DType.I32 if reach < (1 << 31) - 1 else INDEX
