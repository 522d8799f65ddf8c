"""The elements that a sort would put at a few places, found without moving any.

Each step counts the elements up to a pivot, and so narrows a bracket whose ends are elements. The pivots come
from the Illinois method on that count, which takes about a dozen steps for smooth data. Later steps alternate
with bisection of the floats' bits, which bounds their number for any data.
"""

import math
from typing import Final

from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, clip
from tensorweld.library.loops import counter, loop_while
from tensorweld.library.tensor import Tensor

_PATIENCE: Final = 12


def ranked(rows: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The floats at these places of the sorted rows, and at the next places. NaN counts as infinity.

    The last axes of `places` run over the rows.
    """
    target = places.astype(DType.F64) + 0.5
    excess = target.like(rows.shape[-1]) - target
    ends = target.like(-math.inf), target.like(math.inf)
    start = [counter(rows, 0), *ends, excess, -target, excess, target < 0]
    _, found, _, excess, *_ = loop_while(_is_open, _narrowed, start, [rows, target])
    following = t.where(excess > 1, found, _nearest(rows, found, target > 0))
    return found.astype(rows.dtype), following.astype(rows.dtype)


def _is_open(step: Tensor, low: Tensor, high: Tensor, *rest: Tensor) -> Tensor:
    return (low < high).reduce(Fn.OR, tuple(range(low.rank)))


def _narrowed(
    step: Tensor,
    low: Tensor,
    high: Tensor,
    excess: Tensor,
    below: Tensor,
    above: Tensor,
    rose: Tensor,
    rows: Tensor,
    target: Tensor,
) -> list[Tensor]:
    """`excess` is how far the count up to `high` passes the target. `below` and `above` are the misses at
    both ends as the method has damped them, and `rose` says which end the last step moved.
    """
    first, last = _ordinal(low.view(DType.I64)), _ordinal(high.view(DType.I64))
    guess = t.where(high == math.inf, high, low + (high - low) * (below / (below - above)))
    guess = _ordinal(t.where(t.is_nan(guess), low, guess).view(DType.I64))
    bisects = broadcast_to((step >= _PATIENCE) & (step % 2 == 0), low.shape)
    pivot = _ordinal(clip(t.where(bisects, first / 2 + last / 2, guess), first, last - 1)).view(DType.F64)
    pivot = t.where((low < high) & (pivot < high), pivot, low)  # The two zeros are equal.
    miss = _count(rows, pivot) - target
    rises = miss < 0
    end, damping = _nearest(rows, pivot, rises), t.where(rises == rose, 0.5, miss.like(1))
    return [
        step + 1,
        t.where(rises, end, low),
        t.where(rises, high, end),
        t.where(rises, excess, miss),
        t.where(rises, miss, below * damping),
        t.where(rises, above * damping, miss),
        rises,
    ]


def _ordinal(bits: Tensor) -> Tensor:
    """Turns a float's bits into an integer that rises with the float, and back."""
    return t.where(bits < 0, bits ^ DType.I64.limits[1], bits)


def _beside(rows: Tensor, *others: Tensor) -> list[Tensor]:
    shape, axes = (*others[0].shape, rows.shape[-1]), tuple(range(others[0].rank))
    return [broadcast_to(rows.astype(DType.F64), shape), *(each.broadcast(shape, axes) for each in others)]


def _count(rows: Tensor, pivot: Tensor) -> Tensor:
    x, limit = _beside(rows, pivot)
    return (x <= limit).astype(DType.I64).sum((pivot.rank,)).astype(DType.F64)


def _nearest(rows: Tensor, pivot: Tensor, upwards: Tensor) -> Tensor:
    """The least element above the pivot, or else the greatest that is not above it."""
    sign = t.where(upwards, 1, pivot.like(-1))
    x, limit, signs = _beside(rows, pivot, sign)
    candidates = t.where(((x > limit) == (signs > 0)) & (x == x), x * signs, math.inf)
    return candidates.reduce(Fn.MINIMUM, (pivot.rank,)) * sign
