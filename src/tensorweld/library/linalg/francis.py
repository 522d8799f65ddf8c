"""The formulas of Francis's QR iteration: when to deflate, how to shift, and how to finish a real block.

They are those of LAPACK's lahqr, so eigenvalues come in its order. They are elementwise, and so serve both
for all rows at once and for a back end that goes row by row.
"""

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, TypeAlias

from tensorweld.ir.types import DType
from tensorweld.library.linalg import matrices
from tensorweld.library.linalg.matrices import scaled
from tensorweld.library.linalg.spectral import Rotation, hypot
from tensorweld.library.tensor import (
    Tensor,
    conj,
    copysign,
    imag,
    maximum,
    minimum,
    real,
    sign_bit,
    sqrt,
    where,
)

# `h(i, j)` is the element i rows down and j columns across from one on the diagonal, or zero past the edge.
Near: TypeAlias = Callable[[int, int], Tensor]

_PATIENCE: Final = 10  # After this many sweeps with no eigenvalue found, one has an exceptional shift.
_SWEEPS_PER_ROW: Final = 30


def has_failed(stalled: Tensor, n: Tensor) -> Tensor:
    """Whether to give up, after so many sweeps of `n` rows that found no eigenvalue."""
    return stalled > _SWEEPS_PER_ROW * maximum(n, 10)


def taxicab(x: Tensor) -> Tensor:
    return abs(real(x)) + abs(imag(x)) if x.dtype.is_complex else abs(x)


def negligible_size(dtype: DType, n: Tensor) -> Tensor:
    """Below this, an element of a matrix of `n` rows is negligible whatever is beside it."""
    return n.astype(dtype.real) * (float(dtype.real.finfo.tiny) / float(dtype.real.finfo.eps))


def deflates(h: Near, n: Tensor, stalled: Tensor) -> Tensor:
    """Whether `h(0, -1)` may become zero, by Ahues and Tisseur's test, which spares small eigenvalues.

    If elements differ so much that the bulge underflows, that test may never pass, and LAPACK then fails.
    Here it gives way to one that only keeps the result backward stable.
    """
    size, across, own, gap = map(taxicab, (h(0, -1), h(-1, 0), h(0, 0), h(-1, -1) - h(0, 0)))
    ulp, least = float(size.dtype.finfo.eps), negligible_size(size.dtype, n)
    beside = own + taxicab(h(-1, -1))
    is_stuck = stalled > 10 * _PATIENCE
    beside += where(is_stuck | (beside == 0), taxicab(h(-1, -2)) + taxicab(h(1, 0)), 0)
    total = maximum(size, across) + maximum(own, gap)
    coupling, spacing = (minimum(x, y) * (maximum(x, y) / total) for x, y in ((size, across), (own, gap)))
    is_harmless = is_stuck | (coupling <= maximum(ulp * spacing, least))
    return (size <= least) | ((size <= ulp * beside) & is_harmless)


def shift(first: Near, last: Near, stalled: Tensor) -> list[Tensor]:
    """For the block between two rows: a complex shift, or the two parts of a real matrix's conjugate pair."""
    usual = Block(last(-1, -1), last(-1, 0), last(0, -1), last(0, 0))
    at_end, dtype = stalled % (2 * _PATIENCE) == 0, usual.a.dtype
    size = taxicab(where(at_end, last(0, -1), first(1, 0))).astype(dtype)
    if not dtype.is_complex:
        size += abs(where(at_end, last(-1, -2), first(2, 1)))
    centre = where(at_end, last(0, 0), first(0, 0)) + 0.75 * size
    exceptional = Block(centre, size * (0 if dtype.is_complex else -0.4375), size, centre)
    corner = (where(stalled % _PATIENCE == 0, x, y) for x, y in zip(exceptional, usual, strict=True))
    return (_single_shift if dtype.is_complex else _double_shift)(*corner)


def _single_shift(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    """Wilkinson's: the block's eigenvalue that is nearer to `d`."""
    half_gap = (a - d) * 0.5
    unit, inverse = matrices.powers_of_two(maximum(taxicab(half_gap), sqrt(taxicab(b)) * sqrt(taxicab(c))))
    half_gap, product = scaled(half_gap, inverse), scaled(b, inverse) * scaled(c, inverse)
    root = sqrt(half_gap * half_gap + product)
    root = where(real(conj(half_gap) * root) < 0, -root, root)
    return [where((b == 0) | (product == 0), d, d - scaled(product / (half_gap + root), unit))]


def _double_shift(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    """The block's two eigenvalues. If they are real, the one that is nearer to `d` is used twice."""
    unit, inverse = matrices.powers_of_two(abs(a) + abs(b) + abs(c) + abs(d))
    half_gap = (a - d) * inverse * 0.5
    discriminant = half_gap * half_gap + (b * inverse) * (c * inverse)
    root, middle = sqrt(abs(discriminant)) * unit, (a + d) * 0.5
    centre = where(discriminant > 0, middle + where(half_gap > 0, -root, root), middle)
    return [centre, where(discriminant > 0, 0, root)]


def opening(h: Near, shift: Sequence[Tensor]) -> list[Tensor]:
    """If a block began here: the first column of `h - shift`, or a multiple of that for a pair of shifts."""
    gap, below = h(0, 0) - shift[0], h(1, 0)
    if gap.dtype.is_complex:
        return [gap, below]
    centre, height = shift
    _, inverse = matrices.powers_of_two(abs(gap) + height + abs(below))
    below *= inverse
    head = below * h(0, 1) + gap * (gap * inverse) + height * (height * inverse)
    return [head, below * (gap + (h(1, 1) - centre)), below * h(2, 1)]


def may_open(h: Near, shift: Sequence[Tensor]) -> Tensor:
    """Whether a sweep can start here, because what that spills to the left is negligible."""
    head, *tail = map(taxicab, opening(h, shift))
    rest, beside = sum(tail[1:], tail[0]), taxicab(h(-1, -1)) + taxicab(h(0, 0)) + taxicab(h(1, 1))
    _, inverse = matrices.powers_of_two(head + rest)
    return taxicab(h(0, -1)) * (rest * inverse) <= float(head.dtype.finfo.eps) * (head * inverse) * beside


def height(h: Near) -> Tensor:
    """The imaginary part of a row's eigenvalue, in a real Schur form."""
    return sqrt(abs(h(1, 0))) * sqrt(abs(h(0, 1))) - sqrt(abs(h(0, -1))) * sqrt(abs(h(-1, 0)))


class Block(NamedTuple):
    """[[a, b], [c, d]]."""

    a: Tensor
    b: Tensor
    c: Tensor
    d: Tensor


Rotated: TypeAlias = tuple[Block, Rotation]


def standard_block(block: Block) -> Rotated:
    """As LAPACK's lanv2, for a `c` that is not zero."""
    a, b, c, d = block
    is_ready = (b == 0) | ((a == d) & (sign_bit(b) != sign_bit(c)))
    equal, first = _choose(is_ready, (block, Rotation(a.like(1), a.like(0))), _equalise(block))
    is_real = (equal.c != 0) & ((equal.b == 0) | (sign_bit(equal.b) == sign_bit(equal.c)))
    close = _choose(is_real, _split_equal(equal, first), (equal, first))
    are_apart, apart = _split_apart(block)
    return _choose(are_apart & ~is_ready, apart, close)


def _choose(condition: Tensor, x: Rotated, y: Rotated) -> Rotated:
    chosen = [where(condition, p, q) for p, q in zip((*x[0], *x[1]), (*y[0], *y[1]), strict=True)]
    return Block(*chosen[:4]), Rotation(*chosen[4:])


def _split_apart(block: Block) -> tuple[Tensor, Rotated]:
    """Whether the eigenvalues are clearly real, and the triangular block if so."""
    a, b, c, d = block
    half_gap, greater = (a - d) * 0.5, maximum(abs(b), abs(c))
    lesser = minimum(abs(b), abs(c)) * copysign(1, b) * copysign(1, c)
    scale = maximum(abs(half_gap), greater)
    discriminant = half_gap / scale * half_gap + greater / scale * lesser
    move = half_gap + copysign(sqrt(scale) * sqrt(discriminant), half_gap)
    length = hypot(c, move)
    split = Block(d + move, b - c, c.like(0), d - greater / move * lesser)
    return discriminant >= 8 * matrices.roundoff(a.dtype), (split, Rotation(move / length, c / length))


def _equalise(block: Block) -> Rotated:
    a, b, c, d = block
    _, inverse = matrices.powers_of_two(maximum(abs(b + c), abs(a - d)))
    total, gap = (b + c) * inverse, (a - d) * inverse
    length = sqrt(total * total + gap * gap)
    cos = sqrt(0.5 + 0.5 * abs(total) / length)
    turn = Rotation(cos, gap * copysign(0.5, -total) / (length * cos))
    (a, b), (c, d) = turn.apply(a, b), turn.apply(c, d)
    (a, c), (b, d) = turn.apply(a, c), turn.apply(b, d)
    return Block((a + d) * 0.5, b, c, (a + d) * 0.5), turn


def _split_equal(block: Block, earlier: Rotation) -> Rotated:
    """For a block with real eigenvalues, whose diagonal elements are equal unless `b` is zero."""
    a, b, c, d = block
    above, below, length = sqrt(abs(b)), sqrt(abs(c)), sqrt(abs(b + c))
    move = copysign(above * below, c)
    sin, cos = earlier.apply(below / length, above / length)
    return Block(d + move, b - c, c.like(0), a - move), Rotation(cos, sin)
