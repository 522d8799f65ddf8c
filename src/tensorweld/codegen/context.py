"""The state of one kernel as it is generated: where values are, and how indices become addresses.

Strided and transposed vectors are moved as whole runs of memory, which is quicker than lane by lane.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import (
    INDEX,
    Expr,
    constant,
    floor_divide,
    from_bits,
    load,
    maximum,
    pick,
    select,
    shuffle,
    size_of,
    vector,
)
from tensorweld.codegen.storage import from_memory, memory_dtype, register_dtype, to_memory
from tensorweld.ir.graph import Value
from tensorweld.ir.sizes import MOST, Size, estimate, is_symbolic, larger, least, surely_le
from tensorweld.ir.types import DType, Kind, Shape
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.schedule.index import Atom, Division, Index, Indices, Var, flatten
from tensorweld.target import Target

MAX_SHUFFLED_STRIDE = 4  # Up to here, a strided vector is moved whole and shuffled instead of gathered.
_PAGE_ELEMENTS = 1024
_MOST_LIFT = 1 << 20
BLOCK = 4  # A transpose reads this many neighbours at once.


@dataclass(frozen=True)
class Window:
    """A box of a tensor, held in row-major order. `origin` is the index of its first element."""

    buffer: Buffer
    origin: Indices
    shape: Shape

    def address(self, at: Indices) -> Index:
        return flatten(at, self.shape) - self._start

    @cached_property
    def _start(self) -> Index:
        return flatten(self.origin, self.shape)


@dataclass(frozen=True, slots=True)
class Point:
    """One step of a nest's loops. In a vector step, indices contain `lane`, and `mask` turns lanes off.

    Except in the stores of a matrix product, the first lane is always on. In a block of neighbouring
    steps, indices contain `across`, which stands for `column`.
    """

    indices: dict[Var, Index] = field(default_factory=dict)
    lanes: int = 1
    lane: Var = field(default_factory=lambda: Var(0, 0))
    mask: Expr | None = None
    across: Var | None = None
    column: int = 0

    def at(self, indices: dict[Var, Index]) -> "Point":
        return Point(self.indices | indices, self.lanes, self.lane, self.mask, self.across, self.column)


class CodegenContext:
    def __init__(self, target: Target, tiny: bool = False) -> None:
        # A masked store cannot be forwarded to a load, nor kept in a register.
        self._avoid_masks = tiny or not target.masks
        self.b = LoopBuilder()
        self.target = target
        self.windows: dict[Value, Window] = {}
        self.epoch = self.b.epoch()
        self.part: dict[Var, set[int]] = {}  # If it makes only some pieces of a concatenation, their bounds.
        self._bound: dict[Var, Expr] = {}
        self._sizes: dict[int, Expr] = {}
        self._start = self.epoch
        self.reusable: dict[int, Buffer] = {}  # The kernel's `temporaries`, for all of its functions.

    @contextmanager
    def only_if(self, condition: Expr) -> Iterator[None]:
        """A branch that no load is hoisted out of."""
        outer = self.epoch
        with self.b.when(condition):
            self.epoch = self.b.epoch()
            yield
        self.epoch = outer

    def copies(self, count: int) -> int:
        """How far to unroll a loop that is quickest with this many copies of its body."""
        return 1 if self.target.small_code else count

    def temporaries(self, sizes: Sequence[int]) -> list[Buffer]:
        """Buffers of at least so many bytes, which the next stage may take over."""
        for at, nbytes in enumerate(sizes):
            known = self.reusable.get(at)
            if not (known and known.space is Space.LOCAL and known.nbytes >= nbytes):
                self.reusable[at] = self.b.allocate(nbytes)
        return [self.reusable[at] for at in range(len(sizes))]

    def bind(self, expr: Expr, low: int, high: int, point: Point | None = None) -> Index:
        """An index that stands for an integer known to be in this range. A vector needs its `point`."""
        var = Var(low, high)
        if point and expr.lanes > 1:
            var.variables |= {point.lane}
        if point and point.across:
            var.variables |= {point.across}
        self.define(var, expr)
        return Index.of(var)

    def define(self, var: Var, expr: Expr) -> None:
        self._bound[var] = expr

    def size(self, size: int) -> Expr:
        if not isinstance(size, Size):
            return constant(size)
        if size not in self._sizes:
            self._sizes[size] = size_of(size, self._start, self.target.pointer_bytes < 8)
        return self._sizes[size]

    def scalar(self, index: Index) -> Expr:
        return self.number(index, _SCALAR)

    def number(self, index: Index, point: Point) -> Expr:
        """An i64 scalar, or a vector if lanes differ: of i32 where that is wide enough."""
        uniform = varying = None
        narrow = DType.I32 if is_narrow(index.low) and is_narrow(index.high) else INDEX
        for atom, scale in index.terms.items():
            part = self._atom(atom, point)
            part = part.cast(narrow if part.lanes > 1 else INDEX)
            part = (
                part
                if scale == 1
                else part * (self.size(scale).cast(part.dtype) if type(scale) is Size else scale)
            )
            if part.lanes > 1:
                varying = part if varying is None else varying + part
            else:
                uniform = part if uniform is None else uniform + part
        # The offset comes last, so that the addresses in an unrolled loop share all but one addition.
        if index.offset or not index.terms:
            uniform = self.size(index.offset) if uniform is None else uniform + self.size(index.offset)
        if varying is None:
            assert uniform is not None
            return uniform
        return varying if uniform is None else varying + uniform.cast(narrow)

    def _atom(self, atom: Atom, point: Point) -> Expr:
        if isinstance(atom, Division):
            low = least(atom.dividend.low)
            if isinstance(atom.divisor, Size) or (low < -_MOST_LIFT and isinstance(atom.dividend.low, Size)):
                return self._floor_division(atom, point)
            lift = max(0, -(low // atom.divisor))  # Unsigned division is floor division.
            dividend = self.number(atom.dividend + lift * atom.divisor, point)
            unsigned = _unsigned(dividend)
            if atom.is_remainder:
                return (unsigned % atom.divisor).cast(dividend.dtype)
            return (unsigned / atom.divisor).cast(dividend.dtype) - lift
        if atom is point.across:
            return constant(point.column)
        return vector(range(point.lanes), DType.I32) if atom is point.lane else self._bound[atom]

    def _floor_division(self, atom: Division, point: Point) -> Expr:
        dividend = self.number(atom.dividend, point)
        dividend = dividend.cast(DType.I32) if self.target.pointer_bytes < 8 else dividend
        divisor = self.size(atom.divisor).cast(dividend.dtype)
        whole = floor_divide(dividend, maximum(divisor, 1))
        return dividend - whole * divisor if atom.is_remainder else whole

    def inside(self, index: Index, size: int, point: Point) -> Expr | None:
        """Whether 0 <= index < size; None if it always is."""
        if index.within(size):
            return None
        number = _unsigned(self.number(index, point))
        if is_symbolic((size, index.high)):
            return number < self.size(larger(size, 0)).cast(number.dtype)
        return number < max(0, min(size, index.high + 1))

    def inside_all(self, at: Indices, shape: Shape, point: Point) -> Expr | None:
        condition = None
        for index, size in zip(at, shape, strict=True):
            condition = both(condition, self.inside(index, size, point))
        return condition

    def load(
        self, value: Value, at: Indices, point: Point, epoch: Expr | None = None, is_inside: bool = False
    ) -> Expr:
        """Reads elements. Those out of range are not touched, and give anything.

        With `is_inside`, a branch that `epoch` lies in has tested the range.
        """
        if any(index.outside(size) for index, size in zip(at, value.shape, strict=True)):
            return from_bits(0, register_dtype(value.dtype))
        window, dtype = self.windows[value], memory_dtype(value.dtype)
        epoch = self.epoch if epoch is None else epoch
        address, valid = window.address(at), None if is_inside else self.inside_all(at, value.shape, point)
        stride = address.stride(point.lane)
        if point.lanes == 1:
            stride, valid = 0, both(valid, point.mask)
        if stride == 0 and (valid is None or valid.lanes == 1):
            first = self.number(address, point)
            loaded = load(window.buffer, dtype, first if valid is None else select(valid, first, 0), epoch)
            return from_memory(loaded, value.dtype)
        mask = both(valid, point.mask)
        if valid is not None:
            address = window.address(self._kept_near(window, at, value.shape, point))
        if stride == 1 and valid is None and (count := self._exact_lanes(point)):
            part = load(
                window.buffer, dtype, self.number(address - Index.of(point.lane), point), epoch, count
            )
            loaded = shuffle(part, [min(lane, count) for lane in range(point.lanes)], constant(0, dtype))
        elif stride == 1 and valid is not None and self._is_all_or_nothing(valid, point, window, dtype):
            first = self.number(address - Index.of(point.lane), point)
            loaded = load(window.buffer, dtype, select(valid, first, 0), epoch, point.lanes)
        elif stride and is_near(stride):
            first = self.number(address - Index.of(point.lane) * stride, point)
            loaded = strided_load(window.buffer, dtype, first, stride, point.lanes, mask, epoch)
        elif stride and mask is None and point.across and address.stride(point.across) == 1:
            first = self.scalar(address - Index.of(point.lane) * stride - Index.of(point.across))
            block_load = transposed_load if point.across.extent == BLOCK else square_load
            step = self.size(stride) if isinstance(stride, Size) else stride
            loaded = block_load(window.buffer, dtype, first, step, point.lanes, point.column, epoch)
        elif valid is None and (entry := table_entry(address, point.lane, point.lanes, dtype, self.target)):
            first, each = self.number(address - entry, point), self.number(entry, point)
            loaded = table_load(window.buffer, dtype, first, entry.high + 1, each, epoch, self.target)
        else:
            each = self.number(address, point).splat(point.lanes)
            loaded = load(window.buffer, dtype, each, epoch, mask=mask)
        return from_memory(loaded, value.dtype)

    def store(self, value: Value, at: Indices, element: Expr, point: Point, when: Expr | None = None) -> None:
        window = self.windows[value]
        address = window.address(at)
        stride = address.stride(point.lane)
        # A stride of 0 means that only the first lane is on.
        first = address - Index.of(point.lane) * stride if stride in (0, 1) else address
        stored = to_memory(element, value.dtype).splat(point.lanes)
        mask = both(when, point.mask)
        if stride in (0, 1) and (when is None or when.lanes == 1) and (count := self._exact_lanes(point)):
            stored, mask = shuffle(stored, range(count)), when
        self.b.store(window.buffer, self.number(first, point), stored, mask)

    def _kept_near(self, window: Window, at: Indices, shape: Shape, point: Point) -> Indices:
        """Puts the window's start for an index that is far out of range in every lane.

        A load from a page that is not mapped takes hundreds of cycles, even if it is masked off.
        """
        near = list(at)
        for axis, (index, size, origin) in enumerate(zip(at, shape, window.origin, strict=True)):
            if point.lane in index.variables or point.across in index.variables:
                continue
            beyond = estimate(larger(-index.low, index.high + 1 - size))
            is_far = beyond > 1 and beyond * estimate(math.prod(window.shape[axis + 1 :])) >= _PAGE_ELEMENTS
            if is_far and (inside := self.inside(index, size, point)) is not None:
                offset = select(inside, self.scalar(index - origin), 0)
                near[axis] = origin + self.bind(offset, 0, larger(window.shape[axis], 2) - 1)
        return tuple(near)

    def _is_all_or_nothing(self, valid: Expr, point: Point, window: Window, dtype: DType) -> bool:
        """Whether to spare a load an emulated mask: when out of range, it reads the first vector."""
        is_whole = valid.lanes == 1 and point.mask is None
        has_room = surely_le(point.lanes * dtype.itemsize, window.buffer.nbytes)
        return is_whole and has_room and not self.target.has_masked_moves

    def _exact_lanes(self, point: Point) -> int:
        """The length of a partial vector, if it is known and better moved as a short vector than masked."""
        return point.lane.extent if self._avoid_masks and point.lane.extent < point.lanes else 0


def is_near(stride: int) -> bool:
    """Whether a vector with this stride is moved whole and shuffled."""
    return not isinstance(stride, Size) and abs(stride) <= MAX_SHUFFLED_STRIDE


def is_narrow(end: int) -> bool:
    """Whether i32 is wide enough for an index with this bound. No tensor of symbolic size is beyond that."""
    return isinstance(end, Size) or abs(end) < MOST


def strided_load(
    buffer: Buffer, dtype: DType, first: Expr, stride: int, lanes: int, mask: Expr | None, epoch: Expr
) -> Expr:
    """Loads the run of memory that the lanes lie in, and picks them out of it."""
    if stride == 1:
        return load(buffer, dtype, first, epoch, lanes, mask)
    lowest = min(0, stride * (lanes - 1))
    places = [stride * lane - lowest for lane in range(lanes)]
    width = 1 << max(places).bit_length()
    wanted = vector([k <= max(places) for k in range(width)], DType.BOOL)
    if mask is not None:
        owners = [places.index(k) if k in places else lanes for k in range(width)]
        wanted = shuffle(mask.splat(lanes), owners, constant(0, DType.BOOL))
    return shuffle(load(buffer, dtype, first + lowest, epoch, width, wanted), places)


def table_entry(address: Index, lane: Var, lanes: int, dtype: DType, target: Target) -> Index | None:
    """The place of each lane's element in a table that is small enough for registers, if there is one."""
    varying = {atom: scale for atom, scale in address.terms.items() if lane in atom.variables}
    if lane in varying or not all(isinstance(atom, Var) for atom in varying):
        return None
    entry = Index(0, varying)
    if is_symbolic((entry.low, entry.high)):
        return None
    if target.has("avx512f") and target.vector_bytes == 64:
        registers = min(lanes, 64 // max(dtype.itemsize, 4))
    else:
        registers = min(lanes, 8) // 2 if target.has("avx2") and dtype.itemsize <= 4 else 0
    room = registers * target.vector_bytes // max(dtype.itemsize, 4)
    return entry - entry.low if 0 < entry.high - entry.low < room else None


def table_load(
    buffer: Buffer, dtype: DType, first: Expr, size: int, index: Expr, epoch: Expr, target: Target
) -> Expr:
    """Element `first + index` in each lane, picked from registers that hold all `size` candidates."""
    bits, word = (DType.sized(Kind.UNSIGNED, width) for width in (dtype.bits, max(dtype.bits, 32)))
    lanes = target.lanes(word)
    registers = []
    for start in range(0, size, lanes):
        mask = None if start + lanes <= size else vector([start + k < size for k in range(lanes)], DType.BOOL)
        registers.append(load(buffer, dtype, first + start, epoch, lanes, mask).bitcast(bits).cast(word))
    return pick(registers, index.cast(word), 2 if target.vector_bytes == 64 else 1).cast(bits).bitcast(dtype)


def transposed_load(
    buffer: Buffer, dtype: DType, first: Expr, stride: Expr | int, lanes: int, column: int, epoch: Expr
) -> Expr:
    """Element `first + column + lane * stride` in each lane. All BLOCK columns share loads and shuffles."""
    rows = [load(buffer, dtype, first + lane * stride, epoch, BLOCK) for lane in range(lanes)]
    a, b, c, d = (_joined(rows[k::BLOCK]) for k in range(BLOCK))

    def within_blocks(x: Expr, y: Expr, picks: Sequence[int]) -> Expr:
        return shuffle(x, [start + pick for start in range(0, lanes, BLOCK) for pick in picks], y)

    half, part = column // 2 * 2, column % 2 * 2
    zipped = half, lanes + half, half + 1, lanes + half + 1
    pairs = within_blocks(a, b, zipped), within_blocks(c, d, zipped)
    return within_blocks(*pairs, (part, part + 1, lanes + part, lanes + part + 1))


def facing(lanes: int, gap: int) -> tuple[list[int], list[int]]:
    """Two shuffles of a pair of vectors that bring lanes `gap` apart face to face."""
    low = [lanes + lane - gap if lane & gap else lane for lane in range(lanes)]
    return low, [lane + gap for lane in low]


def transposed(vectors: Sequence[Expr]) -> list[Expr]:
    """A square of vectors. Each round swaps one bit of the vector's number with that bit of the lane's."""
    square, lanes = list(vectors), len(vectors)
    for bit in (1 << k for k in range(lanes.bit_length() - 1)):
        low, high = facing(lanes, bit)
        for first in (number for number in range(lanes) if not number & bit):
            x, y = square[first], square[first + bit]
            square[first], square[first + bit] = shuffle(x, low, y), shuffle(x, high, y)
    return square


def square_load(
    buffer: Buffer, dtype: DType, first: Expr, stride: Expr | int, lanes: int, column: int, epoch: Expr
) -> Expr:
    """As `transposed_load`, for a block of as many columns as lanes. Each cache line is read only once."""
    rows = [load(buffer, dtype, first + lane * stride, epoch, lanes) for lane in range(lanes)]
    return transposed(rows)[column]


def woven(vectors: Sequence[Expr]) -> list[Expr]:
    """The first lane of each vector, then the second of each, and so on, in as many vectors again."""
    count, lanes = len(vectors), vectors[0].lanes
    joined = _joined([*vectors, vectors[0]] if count == 3 else vectors)
    order = [k % count * lanes + k // count for k in range(count * lanes)]
    return [shuffle(joined, order[start : start + lanes]) for start in range(0, len(order), lanes)]


def _joined(parts: Sequence[Expr]) -> Expr:
    while len(parts) > 1:
        parts = [shuffle(x, range(2 * x.lanes), y) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def both(first: Expr | None, second: Expr | None) -> Expr | None:
    """The conjunction of two conditions, with None for "always"."""
    return first if second is None else second if first is None else first & second


_SCALAR = Point()


def _unsigned(x: Expr) -> Expr:
    return x.cast(DType.sized(Kind.UNSIGNED, x.dtype.bits))
