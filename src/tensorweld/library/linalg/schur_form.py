"""The Schur form of a general matrix, by Francis's implicit QR iteration on its Hessenberg form.

A real matrix takes two shifts at once, and is left with a block of two rows for each pair of complex
eigenvalues. A batch goes in lockstep: outside its own unfinished block, a matrix gets idle reflectors.
"""

from typing import NamedTuple

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library.linalg import balancing, francis, matrices
from tensorweld.library.linalg.composites import composite
from tensorweld.library.linalg.factors import apply_all, reflect_columns, reflector, unpack
from tensorweld.library.linalg.matrices import (
    COLUMN,
    ROW,
    adjoint,
    along,
    index,
    resize,
    scaled,
    spread,
    take,
)
from tensorweld.library.linalg.reductions import hessenberg_form
from tensorweld.library.loops import counter, loop_while, read, read_span, write_span
from tensorweld.library.tensor import Tensor, make_complex, maximum, minimum, real, stack, where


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
    matrix, places, _ = balancing.balanced(matrix)
    form, vectors, failed = decompose(matrix)
    form, info = scaled(form, spread(unit, form)), where(finite, failed, 1)
    results = form, take(vectors, places), eigenvalues(form)
    return Schur(*(batch.restore(x) for x in (*(matrices.nan_where(info > 0, x) for x in results), info)))


def complex_type(dtype: DType) -> DType:
    return DType.C128 if dtype.real is DType.F64 else DType.C64


def eigenvalues(form: Tensor) -> Tensor:
    diagonal = matrices.diagonal(form)
    return diagonal if form.dtype.is_complex else make_complex(diagonal, francis.height(bands(form)))


def decompose(a: Tensor) -> list[Tensor]:
    """The form, the vectors, and 1 for each matrix that failed to converge."""
    packed, taus = hessenberg_form(a)
    return _schur_form(packed, apply_all(unpack(packed, counter(a, 1)), taus, matrices.eye(a)))


def only_eigenvalues(a: Tensor) -> list[Tensor]:
    """The values, and the failures."""
    diagonal, heights, failed = _hessenberg_eigenvalues(hessenberg_form(a)[0])
    return [diagonal if a.dtype.is_complex else make_complex(diagonal, heights), failed]


@composite("nn nn -> nn nn i:")
def _schur_form(packed: Tensor, q: Tensor) -> list[Tensor]:
    """What is below the subdiagonal is ignored. The vectors are multiplied by `q`."""
    # The basis is kept as its adjoint, which changes by rows as the matrix does.
    h, basis, failed = _iterate(where(index(q, ROW) > index(q, COLUMN) + 1, 0, packed), adjoint(q))
    if not q.dtype.is_complex:
        h, basis = _standardise(h, basis)
    return [h, adjoint(basis), failed.astype(DType.I32)]


@composite("nn -> n r:n i:")
def _hessenberg_eigenvalues(packed: Tensor) -> list[Tensor]:
    """The form's diagonal, and for a real matrix the values' imaginary parts."""
    form, _, failed = _schur_form.function(packed, packed)
    diagonal = matrices.diagonal(form)
    return [
        diagonal,
        real(diagonal).like(0) if form.dtype.is_complex else francis.height(bands(form)),
        failed,
    ]


def ahead(x: Tensor, distance: int, axis: int = 1) -> Tensor:
    """`x[i + distance]` at each `i`, or zero past either end."""
    start = max(distance, 0)
    return x.pad(axis, start - distance, start).slice(axis, start, start + x.shape[axis])


def bands(h: Tensor, rows: Tensor | None = None) -> francis.Near:
    """What is near each element of the diagonal, or near that in one row of each matrix."""
    count, n, _ = h.shape

    def near(i: int, j: int) -> Tensor:
        if abs(j - i) >= n:
            return near(0, 0).like(0)
        first, length = max(j - i, (i - j) * n), n - abs(j - i)
        band = h.reshape((count, n * n)).slice(1, first, first + (length - 1) * (n + 1) + 1, n + 1)
        band = ahead(resize(band, n), min(i, j))
        return band if rows is None else take(band, rows)

    return near


def _iterate(h: Tensor, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    n, is_complex = h.shape[ROW], h.dtype.is_complex
    width, fresh = 2 if is_complex else 3, matrices.zeros(h, h.shape[:1], DType.I32).like(1)
    if n < width:
        return _deflate(h, n, fresh), basis, matrices.zeros(h, h.shape[:1], DType.BOOL)

    def last_unfinished(h: Tensor) -> Tensor:
        is_linked = bands(h)(0, -1) != 0
        return matrices.last_true(is_linked if is_complex else is_linked & ahead(is_linked, -1))

    def is_busy(last: Tensor, stalled: Tensor) -> Tensor:
        return (last > 0) & ~francis.has_failed(stalled, counter(last, n))

    def sweep(last: Tensor, stalled: Tensor, h: Tensor, basis: Tensor) -> list[Tensor]:
        near = bands(h)
        row = index(near(0, 0))
        first = matrices.last_true((near(0, -1) == 0) & (row < spread(last, row)))
        shift = [spread(x, row) for x in francis.shift(bands(h, first), bands(h, last), stalled)]
        start = matrices.last_true(francis.may_open(near, shift) & (row + (width - 1) <= spread(last, row)))
        opening = stack([take(x, start) for x in francis.opening(near, shift)], 1)
        busy = is_busy(last, stalled)
        h, basis = _chase(h, basis, opening, where(busy, start, n), where(busy, last, 0))
        h = _deflate(h, n, stalled)
        following = last_unfinished(h)
        return [following, where(following == last, stalled + 1, 1), h, basis]

    def unfinished(last: Tensor, stalled: Tensor, *_: Tensor) -> Tensor:
        return is_busy(last, stalled).reduce(Fn.OR, (0,))

    # The last reflector of a sweep is a row shorter than the rest. Padding lets it be as long.
    h, basis = _deflate(resize(h, n + width - 2, n + width - 2), n, fresh), resize(basis, n + width - 2, n)
    last = last_unfinished(h)
    last, _, h, basis = loop_while(unfinished, sweep, [last, fresh, h, basis])
    return resize(h, n, n), resize(basis, n, n), last > 0


def _deflate(h: Tensor, n: int, stalled: Tensor) -> Tensor:
    is_small = francis.deflates(bands(h), counter(h, n), spread(stalled, matrices.diagonal(h)))
    return where((index(h, ROW) == index(h, COLUMN) + 1) & along(is_small, ROW, h), 0, h)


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
        h = write_span(h, COLUMN, k, adjoint(reflect_columns(adjoint(read_span(h, COLUMN, k, width)), turn)))
        return [k + 1, h, write_span(basis, ROW, k, reflect_columns(read_span(basis, ROW, k, width), turn))]

    # The clamps change nothing, but they prove that the loop is short.
    start = maximum(first.reduce(Fn.MINIMUM, (0,)), 0)
    stop = minimum(last.reduce(Fn.MAXIMUM, (0,)), h.shape[ROW])
    return loop_while(lambda k, *rest: k < rest[-1], step, [start, h, basis], [opening, first, last, stop])[
        1:
    ]


def partners(x: Tensor, axis: int, before: Tensor, after: Tensor) -> Tensor:
    """For each row or column, a sum of its two neighbours with real weights."""
    return scaled(ahead(x, -1, axis), along(before, axis, x)) + scaled(
        ahead(x, 1, axis), along(after, axis, x)
    )


def _standardise(h: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates each block of two rows, to be triangular or else to have equal diagonal elements."""
    near = bands(h)
    block = francis.Block(near(-1, -1), near(-1, 0), near(0, -1), near(0, 0))
    (a, b, c, d), (cos, sin) = francis.standard_block(block)
    ends = block.c != 0
    begins, sin = ahead(ends, 1), where(ends, sin, 0)
    own = where(ends, cos, where(begins, ahead(cos, 1), 1))

    def rotated(x: Tensor, axis: int) -> Tensor:
        return x * along(own, axis, x) + partners(x, axis, -sin, ahead(sin, 1))

    h = rotated(rotated(h, ROW), COLUMN)
    for offset, is_in, element in (
        (0, begins, ahead(a, 1)),
        (1, begins, ahead(b, 1)),
        (-1, ends, c),
        (0, ends, d),
    ):
        h = where(
            (index(h, COLUMN) == index(h, ROW) + offset) & along(is_in, ROW, h), along(element, ROW, h), h
        )
    return where(index(h, ROW) > index(h, COLUMN) + 1, 0, h), rotated(basis, ROW)
