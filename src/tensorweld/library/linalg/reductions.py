"""Reductions by reflectors, packed as in LAPACK: to Hessenberg or tridiagonal form, and pivoted QR."""

from typing import NamedTuple

from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library.linalg import matrices
from tensorweld.library.linalg.composites import composite
from tensorweld.library.linalg.factors import Reflector, reflector
from tensorweld.library.linalg.matrices import COLUMN, ROW, index, resize, spread, take
from tensorweld.library.linalg.spectral import hermitian, tridiagonalise
from tensorweld.library.loops import loop, read, write
from tensorweld.library.tensor import Tensor, conj, is_nan, sqrt, where


def hessenberg(b: Builder, a: Value) -> tuple[Value, Value]:
    """`Q^H a Q` with the reflectors' vectors below its subdiagonal, and their taus, as in LAPACK's gehrd."""
    batch = matrices.Batch.of(b, a, "a Hessenberg reduction", square=True)
    steps = max(a.shape[-1] - 1, 0)
    if not a.type.size:
        return a, batch.zeros(a.dtype, steps)
    packed, taus = hessenberg_form(batch.flatten(a))
    return batch.restore(packed), batch.restore(resize(taus, steps))


@composite("nn -> nn n")
def hessenberg_form(a: Tensor) -> list[Tensor]:
    """The packed form, and a tau for each column. The last is zero."""

    def step(j: Tensor, a: Tensor, taus: Tensor) -> list[Tensor]:
        column = read(a, COLUMN, j)
        h = reflector(column, j + 1)
        weighted, is_beyond = h.vector * spread(h.tau, column), index(a, COLUMN) > j
        a = where(is_beyond, a - matrices.outer(matrices.combine_columns(a, weighted), conj(h.vector)), a)
        reflected = a - matrices.outer(h.vector, matrices.combine_rows(conj(weighted), a))
        a = where(is_beyond & (index(a, ROW) > j), reflected, a)
        return [write(a, COLUMN, j, _packed(column, h, j + 1)), write(taus, 1, j, h.tau)]

    return loop(range(a.shape[ROW] - 1), step, [a, matrices.zeros(a, a.shape[:2])])


def _packed(x: Tensor, h: Reflector, head: Tensor) -> Tensor:
    """What the reflector makes of `x`, with its vector in place of the zeros."""
    return where(index(x) > head, h.vector, where(index(x) == head, spread(h.beta.astype(x.dtype), x), x))


class Tridiagonal(NamedTuple):
    packed: Value  # One triangle has the two diagonals and the reflectors' vectors. The other is unchanged.
    diagonal: Value
    beside: Value
    taus: Value


def tridiagonal(b: Builder, a: Value, *, lower: bool = True) -> Tridiagonal:
    """The real tridiagonal form of a Hermitian matrix, as from LAPACK's sytrd. Only one triangle is used."""
    batch = matrices.Batch.of(b, a, "a tridiagonal reduction", square=True)
    n, real = a.shape[-1], a.dtype.real
    steps = max(n - 1, 0)
    if not a.type.size:
        return Tridiagonal(a, batch.zeros(real, n), batch.zeros(real, steps), batch.zeros(a.dtype, steps))

    def facing(x: Tensor) -> Tensor:  # An upper triangle is reduced from its last column.
        return x if lower else x.reverse(ROW) if x.rank == 2 else x.reverse(ROW).reverse(COLUMN)

    matrix = facing(batch.flatten(a))
    d, e, vectors, taus = tridiagonalise(hermitian(matrix, True))
    depth = index(matrix, ROW) - index(matrix, COLUMN)
    bands = where(depth == 0, matrices.along(d, COLUMN, matrix), matrices.along(e, COLUMN, matrix))
    packed = where(depth < 0, matrix, where(depth > 1, vectors, bands.astype(matrix.dtype)))
    return Tridiagonal(
        *(batch.restore(facing(x)) for x in (packed, d, resize(e, steps), resize(taus, steps)))
    )


class PivotedQR(NamedTuple):
    packed: Value  # As from `qr`.
    order: Value  # a[:, order] = Q @ R.
    taus: Value


def pivoted_qr(b: Builder, a: Value, leading: Value) -> PivotedQR:
    """As LAPACK's geqp3, which takes the longest column at each step, after those that `leading` marks."""
    batch = matrices.Batch.of(b, a, "a pivoted QR factorisation")
    m, n = a.shape[-2:]
    if leading.dtype is not DType.I32 or leading.shape != (*batch.shape, n):
        raise ShapeError(f"{leading.type} is not an i32 for each column of {a.type}")
    marks = batch.flatten(leading)
    if not a.type.size:
        return PivotedQR(a, batch.restore(index(marks)), batch.zeros(a.dtype, min(m, n)))
    return PivotedQR(*map(batch.restore, _pivoted_qr(batch.flatten(a), marks)))


@composite("mn i:n -> mn i:n k")
def _pivoted_qr(a: Tensor, marks: Tensor) -> list[Tensor]:
    def step(j: Tensor, columns: Tensor, order: Tensor, taus: Tensor, marks: Tensor) -> list[Tensor]:
        size = lengths(where(index(columns, COLUMN) >= j, columns, 0))
        size = where(take(marks, order) != 0, float("inf"), where(is_nan(size), 0, size))
        size = where(index(size) < j, -1, size)
        pivot = matrices.first_true(size == spread(size.reduce(Fn.MAXIMUM, (1,)), size))
        columns, order = (take(x, swapping(order, j, pivot)) for x in (columns, order))
        column = read(columns, ROW, j)
        h = reflector(column, j)
        weights = matrices.combine_columns(columns, conj(h.vector * spread(h.tau, column)))
        is_changed = (index(columns, COLUMN) >= j) & (index(columns, ROW) > j)
        columns = where(is_changed, columns - matrices.outer(weights, h.vector), columns)
        return [write(columns, ROW, j, _packed(column, h, j)), order, write(taus, 1, j, h.tau)]

    count, m, n = a.shape
    state = [matrices.transposed(a), index(marks), matrices.zeros(a, (count, min(m, n)))]
    columns, order, taus = loop(range(min(m, n)), step, state, [marks])
    return [matrices.transposed(columns), order, taus]


def swapping(like: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The order that swaps two elements of each vector. `first` may be the same for the whole batch."""
    place = index(like)
    first, second = spread(first, like) if first.rank else first, spread(second, like)
    return where(place == first, second, where(place == second, first, place))


def lengths(x: Tensor) -> Tensor:
    """The Euclidean norms along the last axis, with no square overflowing or underflowing."""
    last = x.rank - 1
    unit, inverse = matrices.powers_of_two(matrices.magnitude(x).reduce(Fn.MAXIMUM, (last,)))
    near_one = matrices.scaled(x, inverse.broadcast(x.shape, tuple(range(last))))
    return sqrt(matrices.squared(near_one).sum((last,))) * unit
