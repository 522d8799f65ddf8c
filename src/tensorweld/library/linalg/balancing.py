"""What LAPACK does to a general matrix before it looks for eigenvalues. None of it rounds.

A matrix near the ends of the range is scaled. A permutation exposes the eigenvalues that need no arithmetic.
A diagonal similarity then makes each row about as long as its column, which lowers the norm and the errors.
"""

import math
from collections.abc import Sequence
from typing import Final

from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library.linalg import matrices
from tensorweld.library.linalg.composites import composite
from tensorweld.library.linalg.matrices import COLUMN, ROW, along, index, scaled, spread, take
from tensorweld.library.linalg.reductions import lengths, swapping
from tensorweld.library.loops import loop, loop_while, read, write
from tensorweld.library.tensor import Tensor, is_finite, maximum, minimum, sqrt, where

_WORTHWHILE: Final = 0.95  # A row and its column are scaled if that leaves less than this of their lengths.


def _safe_size(dtype: DType) -> float:
    """A power of two. Between it and its inverse, products of elements are far from the range's ends."""
    return float(dtype.finfo.eps) / math.sqrt(dtype.finfo.tiny)


def _largest_scale(dtype: DType) -> float:
    """What balancing may take an element or a factor up to."""
    return float(dtype.finfo.eps) / float(dtype.finfo.tiny) / 2


def into_range(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `matrices.normalise`, but a large matrix is scaled no further than it must be, to keep its least."""
    largest = matrices.magnitude(a).reduce(Fn.MAXIMUM, (1, 2))
    finite, limit = is_finite(largest), _safe_size(largest.dtype)
    unit, inverse = matrices.powers_of_two(where(largest < 1 / limit, largest, maximum(largest / limit, 1)))
    return where(spread(finite, a), scaled(a, spread(inverse, a)), 0), unit, finite


@composite("nn -> nn i:n r:n", "scale")
def balanced(a: Tensor, scale: bool) -> list[Tensor]:
    """The new matrix, where each row went, and the scales. Without `scale`, it is only permuted."""
    n = a.shape[ROW]
    links = (a != 0) & (index(a, ROW) != index(a, COLUMN))
    order = index(links.at(COLUMN, 0))
    order, stop = _sink_rows(links, order, order.at(1, 0).like(0))
    # Columns rise as rows sink, seen from the other corner.
    order, rest = _sink_rows(matrices.transposed(links), order.reverse(1), n - stop)
    order, scales = order.reverse(1), order.astype(a.dtype.real).like(1)
    a = _permuted(a, order)
    if scale:
        a, scales = _balance(a, scales, n - rest, stop)
    return [a, where(along(order, COLUMN, a) == index(a, ROW), index(a, COLUMN), 0).sum((COLUMN,)), scales]


def _permuted(a: Tensor, order: Tensor) -> Tensor:
    """Rows and columns alike."""
    return matrices.transposed(take(matrices.transposed(take(a, order)), order))


def _sink_rows(links: Tensor, order: Tensor, start: Tensor) -> list[Tensor]:
    """Swaps to the end each row from `start` on that has no link to the rest. Gives where the rest stops."""

    def step(
        _: Tensor, order: Tensor, stop: Tensor, last: Tensor, links: Tensor, start: Tensor
    ) -> list[Tensor]:
        place = index(order)
        is_open = (place >= spread(start, order)) & (place < spread(stop, order))
        is_linked = (_permuted(links, order) & along(is_open, COLUMN, links)).reduce(Fn.OR, (COLUMN,))
        is_free = is_open & ~is_linked
        # The search goes on upwards from the last row that it found, and then starts again.
        row = matrices.last_true(is_free & (place < spread(last, order)))
        row = where(row < 0, matrices.last_true(is_free), row)
        stop = where(row < 0, stop, stop - 1)
        order = take(order, swapping(order, where(row < 0, stop, row), stop))
        return [(row >= 0).reduce(Fn.OR, (0,)), order, stop, row]

    end = start.like(order.shape[1])
    state = [order.wrap(order.b.full(True, DType.BOOL)), order, end, end]
    return loop_while(lambda moved, *_: moved, step, state, [links, start])[1:3]


def _balance(a: Tensor, ones: Tensor, start: Tensor, stop: Tensor) -> list[Tensor]:
    """`a * scales / scales[:, None]`, and the scales. Only those from `start` to `stop` may differ from 1."""

    def step(i: Tensor, changed: Tensor, a: Tensor, scales: Tensor, is_open: Tensor) -> list[Tensor]:
        column, row, scale = read(a, COLUMN, i), read(a, ROW, i), read(scales, 1, i)
        sizes = map(lengths, (where(is_open, column, 0), where(is_open, row, 0), column, row))
        factor = where(read(is_open, 1, i), factor_for(list(sizes), scale), 1)
        factors = where(index(row) == i, 1, spread(factor, row))
        a = write(write(a, COLUMN, i, scaled(column, factors)), ROW, i, scaled(row, 1 / factors))
        return [changed | (factor != 1).reduce(Fn.OR, (0,)), a, write(scales, 1, i, scale * factor)]

    def sweep(changed: Tensor, a: Tensor, scales: Tensor, is_open: Tensor) -> list[Tensor]:
        return loop(range(a.shape[ROW]), step, [changed.like(False), a, scales], [is_open])

    is_open = (index(ones) >= spread(start, ones)) & (index(ones) < spread(stop, ones))
    state = [a.wrap(a.b.full(True, DType.BOOL)), a, ones]
    return loop_while(lambda changed, *_: changed, sweep, state, [is_open])[1:]


def factor_for(sizes: Sequence[Tensor], scale: Tensor) -> Tensor:
    """The power of two that brings a column's length within a factor of two of its row's, or 1.

    `sizes` are those lengths in the block that is being balanced, and then in the whole matrix.
    """
    (down, across), (tallest, widest) = sizes[:2], (maximum(x, 1) for x in sizes[2:])
    limit, nearly_two = _largest_scale(scale.dtype), 2 - 16 * matrices.roundoff(scale.dtype)
    wanted = sqrt(across * nearly_two) / sqrt(down)
    wanted = minimum(maximum(wanted, maximum(widest, 1 / scale) / limit), limit / maximum(tallest, scale))
    factor, inverse = matrices.powers_of_two(wanted)
    pays = down * factor + across * inverse < _WORTHWHILE * (down + across)
    return where(pays & (down > 0) & (across > 0), factor, 1)
