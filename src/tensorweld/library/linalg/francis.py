"""The Schur form of a general matrix, by Francis's implicit QR iteration on its Hessenberg form.

The shifts and the tests for convergence are those of LAPACK's lahqr, so eigenvalues come in its order. A real
matrix takes two shifts at once, and is left with a block of two rows for each pair of complex eigenvalues.
A batch goes in lockstep: outside its own unfinished block, a matrix gets reflectors that do nothing.
"""

from typing import Final, NamedTuple

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library.linalg import balancing, matrices
from tensorweld.library.linalg.factors import Reflector, apply_all, reflect_columns, reflector, unpack
from tensorweld.library.linalg.matrices import COLUMN, ROW, along, index, resize, scaled, spread, take
from tensorweld.library.linalg.reductions import to_hessenberg
from tensorweld.library.linalg.spectral import Rotation, hypot
from tensorweld.library.loops import counter, loop_while, read, read_span, write_span
from tensorweld.library.tensor import (
    Tensor,
    conj,
    copysign,
    imag,
    make_complex,
    maximum,
    minimum,
    real,
    sign_bit,
    sqrt,
    stack,
    where,
)

PATIENCE: Final = 10  # After this many sweeps with no eigenvalue found, one has an exceptional shift.
SWEEPS_PER_ROW: Final = 30  # With at least ten rows' worth, this many find an eigenvalue or the matrix fails.


class Schur(NamedTuple):
    form: Value  # Upper triangular. A real one also has blocks [[a, b], [c, a]] with b * c < 0.
    vectors: Value  # a = vectors @ form @ vectors^H.
    values: Value  # Complex. Of a pair, the one above the real axis is first.
    info: Value  # Positive if the matrix is not finite. The other results are then NaN.


def schur(b: Builder, a: Value) -> Schur:
    """As LAPACK's gees, without sorting."""
    batch = matrices.Batch.of(b, a, "a Schur decomposition", square=True)
    if not a.type.size:
        return Schur(a, a, batch.zeros(complex_type(a.dtype), a.shape[-1]), batch.zeros(DType.I32))
    matrix, unit, finite = balancing.into_range(batch.flatten(a))
    order = balancing.isolate(matrix).order
    form, vectors, failed = decompose(balancing.permuted(matrix, order))
    form, info = scaled(form, spread(unit, form)), (failed | ~finite).astype(DType.I32)
    results = form, unpermuted(vectors, order), eigenvalues(form)
    return Schur(*(batch.restore(x) for x in (*(matrices.nan_where(info > 0, x) for x in results), info)))


def complex_type(dtype: DType) -> DType:
    return DType.C128 if dtype.real is DType.F64 else DType.C64


def unpermuted(rows: Tensor, order: Tensor) -> Tensor:
    """Undoes `take(rows, order)`."""
    return take(
        rows, where(along(order, COLUMN, rows) == index(rows, ROW), index(rows, COLUMN), 0).sum((COLUMN,))
    )


def eigenvalues(form: Tensor) -> Tensor:
    if form.dtype.is_complex:
        return matrices.diagonal(form)
    d, left, above = Bands.of(form)
    height = sqrt(abs(left)) * sqrt(abs(above))
    return make_complex(d, ahead(height, 1) - height)


def decompose(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The form, the vectors, and which matrices failed to converge."""
    packed, taus = to_hessenberg(a)
    q = apply_all(unpack(packed, counter(a, 1)), taus, matrices.eye(a))
    # The basis is kept as its adjoint, which changes by rows as the matrix does.
    h, basis, failed = _iterate(where(index(a, ROW) > index(a, COLUMN) + 1, 0, packed), matrices.adjoint(q))
    if not a.dtype.is_complex:
        h, basis = _standardise(h, basis)
    return h, matrices.adjoint(basis), failed


def ahead(x: Tensor, distance: int, axis: int = 1) -> Tensor:
    """`x[i + distance]` at each `i`, or zero past either end."""
    start = max(distance, 0)
    return x.pad(axis, start - distance, start).slice(axis, start, start + x.shape[axis])


class Bands(NamedTuple):
    diagonal: Tensor
    left: Tensor  # h[i, i - 1], which is zero in the first row of a block.
    above: Tensor  # h[i - 1, i].

    @staticmethod
    def of(h: Tensor) -> "Bands":
        return Bands(*map(matrices.diagonal, (h, ahead(h, -1, COLUMN), ahead(h, -1, ROW))))


def taxicab(x: Tensor) -> Tensor:
    return abs(real(x)) + abs(imag(x)) if x.dtype.is_complex else abs(x)


def negligible_size(dtype: DType, n: int) -> float:
    """Below this, an element of a matrix of `n` rows is negligible whatever is beside it."""
    return float(dtype.finfo.tiny) * int(n) / float(dtype.finfo.eps)


def _iterate(h: Tensor, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    n, is_complex = h.shape[ROW], h.dtype.is_complex
    limit, width = SWEEPS_PER_ROW * max(n, 10), 2 if is_complex else 3
    if n < width:
        return _deflate(h, n), basis, matrices.zeros(h, h.shape[:1], DType.BOOL)

    def last_unfinished(h: Tensor) -> Tensor:
        is_linked = Bands.of(h).left != 0
        return matrices.last_true(is_linked if is_complex else is_linked & ahead(is_linked, -1))

    def is_busy(last: Tensor, stalled: Tensor) -> Tensor:
        return (last > 0) & (stalled <= limit)

    def sweep(last: Tensor, stalled: Tensor, h: Tensor, basis: Tensor) -> list[Tensor]:
        bands = Bands.of(h)
        corner = _shifting_corner(bands, last, stalled)
        openings = (_single_shift if is_complex else _double_shift)(bands, *corner)
        first = _first_row(bands, openings, last - (width - 1))
        opening = stack([take(x, first) for x in openings], 1)
        busy = is_busy(last, stalled)
        h, basis = _chase(h, basis, opening, where(busy, first, n), where(busy, last, 0))
        h = _deflate(h, n)
        following = last_unfinished(h)
        return [following, where(following == last, stalled + 1, 1), h, basis]

    # The last reflector of a sweep is a row shorter than the rest. Padding lets it be as long.
    h, basis = _deflate(resize(h, n + width - 2, n + width - 2), n), resize(basis, n + width - 2, n)
    last = last_unfinished(h)
    last, _, h, basis = loop_while(
        lambda last, stalled, *_: is_busy(last, stalled).reduce(Fn.OR, (0,)),
        sweep,
        [last, last.like(1), h, basis],
    )
    return resize(h, n, n), resize(basis, n, n), last > 0


def _deflate(h: Tensor, n: int) -> Tensor:
    """Zeroes the subdiagonal where Ahues and Tisseur's test allows, which spares small eigenvalues."""
    d, left, above = Bands.of(h)
    ulp, least = float(h.dtype.real.finfo.eps), negligible_size(h.dtype.real, n)
    size, across, own, gap = map(taxicab, (left, above, d, ahead(d, -1) - d))
    beside = own + ahead(own, -1)
    beside = where(beside == 0, ahead(size, -1) + ahead(size, 1), beside)
    total = maximum(size, across) + maximum(own, gap)
    coupling, spacing = (minimum(x, y) * (maximum(x, y) / total) for x, y in ((size, across), (own, gap)))
    is_small = (size <= least) | ((size <= ulp * beside) & (coupling <= maximum(ulp * spacing, least)))
    return where((index(h, ROW) == index(h, COLUMN) + 1) & along(is_small, ROW, h), 0, h)


def _shifting_corner(bands: Bands, last: Tensor, stalled: Tensor) -> list[Tensor]:
    """The four elements whose eigenvalues are the shifts: usually the block's last, in row order."""
    d, left, above = bands
    usual = take(d, last - 1), take(above, last), take(left, last), take(d, last)
    first = matrices.last_true((left == 0) & (index(d) < spread(last, d)))
    at_end = stalled % (2 * PATIENCE) == 0
    row = where(at_end, last, first + 1)
    size = abs(take(left, row)).astype(d.dtype)
    if not d.dtype.is_complex:
        size += abs(take(left, where(at_end, last - 1, first + 2)))
    centre = take(d, where(at_end, last, first)) + 0.75 * size
    exceptional = centre, size * (0 if d.dtype.is_complex else -0.4375), size, centre
    return [where(stalled % PATIENCE == 0, x, y) for x, y in zip(exceptional, usual, strict=True)]


def _single_shift(bands: Bands, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    """For a block that began at each row, the first column of `h - shift`. The shift is Wilkinson's."""
    half_gap = (a - d) * 0.5
    unit, inverse = matrices.powers_of_two(maximum(taxicab(half_gap), sqrt(taxicab(b)) * sqrt(taxicab(c))))
    half_gap, product = scaled(half_gap, inverse), scaled(b, inverse) * scaled(c, inverse)
    root = sqrt(half_gap * half_gap + product)
    root = where(real(conj(half_gap) * root) < 0, -root, root)
    shift = where(product == 0, d, d - scaled(product / (half_gap + root), unit))
    return [bands.diagonal - spread(shift, bands.diagonal), ahead(bands.left, 1)]


def _double_shift(bands: Bands, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    """The same for `(h - shift) @ (h - conj(shift))`, scaled. Of real shifts, the nearer to `d` is both."""
    unit, inverse = matrices.powers_of_two(abs(a) + abs(b) + abs(c) + abs(d))
    half_gap = (a - d) * inverse * 0.5
    discriminant = half_gap * half_gap + (b * inverse) * (c * inverse)
    root, middle = sqrt(abs(discriminant)) * unit, (a + d) * 0.5
    centre = where(discriminant > 0, middle + where(half_gap > 0, -root, root), middle)
    height = spread(where(discriminant > 0, 0, root), bands.diagonal)
    gap, below = bands.diagonal - spread(centre, height), ahead(bands.left, 1)
    _, inverse = matrices.powers_of_two(abs(gap) + height + abs(below))
    below *= inverse
    head = below * ahead(bands.above, 1) + gap * (gap * inverse) + height * (height * inverse)
    return [head, below * (gap + ahead(gap, 1)), below * ahead(bands.left, 2)]


def _first_row(bands: Bands, openings: list[Tensor], latest: Tensor) -> Tensor:
    """The lowest row at which a sweep can start, because what that spills to the left is negligible."""
    head, *tail = map(taxicab, openings)
    rest, own = sum(tail[1:], tail[0]), taxicab(bands.diagonal)
    _, inverse = matrices.powers_of_two(head + rest)
    allowed = float(own.dtype.finfo.eps) * (head * inverse) * (ahead(own, -1) + own + ahead(own, 1))
    is_quiet = taxicab(bands.left) * (rest * inverse) <= allowed
    return matrices.last_true(is_quiet & (index(own) <= spread(latest, own)))


def _chase(h: Tensor, basis: Tensor, opening: Tensor, first: Tensor, last: Tensor) -> list[Tensor]:
    """One sweep. The first reflector makes a bulge below the subdiagonal, and each other moves it down."""
    width = opening.shape[1]

    def step(k: Tensor, h: Tensor, basis: Tensor, *fixed: Tensor) -> list[Tensor]:
        opening, first, last, _ = fixed
        rows = read_span(h, ROW, k, width)
        bulge = where(spread(first == k, opening), opening, read(rows, COLUMN, k - 1))
        bulge = where(spread((first <= k) & (last > k), bulge), bulge, 0)
        turn = reflector(bulge, counter(h, 0))
        is_cleared = (index(rows, COLUMN) < k) & (index(rows, ROW) > 0)
        h = write_span(h, ROW, k, where(is_cleared, 0, reflect_columns(rows, turn)))
        h = write_span(h, COLUMN, k, _reflect_rows(read_span(h, COLUMN, k, width), turn))
        return [k + 1, h, write_span(basis, ROW, k, reflect_columns(read_span(basis, ROW, k, width), turn))]

    # The clamps change nothing, but they prove that the loop is short.
    start = maximum(first.reduce(Fn.MINIMUM, (0,)), 0)
    stop = minimum(last.reduce(Fn.MAXIMUM, (0,)), h.shape[ROW])
    return loop_while(lambda k, *rest: k < rest[-1], step, [start, h, basis], [opening, first, last, stop])[
        1:
    ]


def _reflect_rows(a: Tensor, h: Reflector) -> Tensor:
    """`a @ H`."""
    return matrices.adjoint(reflect_columns(matrices.adjoint(a), h))


def mix(x: Tensor, axis: int, own: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Each row or column becomes a weighted sum of itself and its two neighbours."""
    kept = along(own, axis, x) * x
    return kept + along(before, axis, x) * ahead(x, -1, axis) + along(after, axis, x) * ahead(x, 1, axis)


def _standardise(h: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates each block of two rows, to be triangular or else to have equal diagonal elements."""
    d, left, above = Bands.of(h)
    (a, b, c, d), (cos, sin) = _standard_block(Block(ahead(d, -1), above, left, d))
    ends = left != 0
    begins, sin = ahead(ends, 1), where(ends, sin, 0)
    weights = where(ends, cos, where(begins, ahead(cos, 1), 1)), -sin, ahead(sin, 1)
    h = mix(mix(h, ROW, *weights), COLUMN, *weights)
    for offset, is_in, element in (
        (0, begins, ahead(a, 1)),
        (1, begins, ahead(b, 1)),
        (-1, ends, c),
        (0, ends, d),
    ):
        h = where(
            (index(h, COLUMN) == index(h, ROW) + offset) & along(is_in, ROW, h), along(element, ROW, h), h
        )
    return where(index(h, ROW) > index(h, COLUMN) + 1, 0, h), mix(basis, ROW, *weights)


class Block(NamedTuple):
    """[[a, b], [c, d]]."""

    a: Tensor
    b: Tensor
    c: Tensor
    d: Tensor


Rotated = tuple[Block, Rotation]


def _standard_block(block: Block) -> Rotated:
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
