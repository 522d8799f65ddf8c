"""Lists of keys in a thread's own memory, and the steps that sorting networks take in registers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensorweld.ir.types import DType
from tensorweld.kernels.loops.builder import LoopBuilder
from tensorweld.kernels.loops.expr import Expr, Prim, constant, maximum, minimum, select, shuffle
from tensorweld.kernels.shuffles import facing
from tensorweld.memory.buffer import Buffer
from tensorweld.target.cpu import Target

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

    def pad(self, start: Expr | int, stop: int) -> None:
        """Fills these vectors with a key that sorts last."""
        with self.b.loop(start, stop) as index:
            self[index] = greatest(self.dtype)


def greatest(dtype: DType) -> Expr:
    return constant(math.inf if dtype.is_float else dtype.limits[1], dtype)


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
