"""Moves strided and transposed vectors as whole runs of memory, which is quicker than lane by lane."""

from collections.abc import Sequence

from tensorweld.ir.types import DType
from tensorweld.kernels.loops.expr import Expr, constant, load, shuffle, vector
from tensorweld.memory.buffer import Buffer

MAX_SHUFFLED_STRIDE = 4  # Up to here, a strided vector is moved whole and shuffled instead of gathered.
BLOCK = 4  # A transpose reads this many neighbours at once.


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


def transposed_load(
    buffer: Buffer, dtype: DType, first: Expr, stride: int, lanes: int, column: int, epoch: Expr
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
    buffer: Buffer, dtype: DType, first: Expr, stride: int, lanes: int, column: int, epoch: Expr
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
