"""The Cholesky, LU and QR factorisations, blocked.

Cholesky finds the upper factor, whose rows lie along memory. LU pivots by rows. QR is by Householder
reflectors `I - tau v v^H`, chosen as LAPACK chooses them.
"""

from typing import Final, NamedTuple

from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library.linalg import matrices
from tensorweld.library.linalg.composites import composite
from tensorweld.library.linalg.matrices import COLUMN, ROW, index, resize, spread
from tensorweld.library.linalg.solves import solve_lower, solve_upper
from tensorweld.library.loops import (
    block_size,
    counter,
    loop,
    loop_while,
    read,
    read_span,
    whole_blocks,
    write,
    write_span,
)
from tensorweld.library.tensor import Tensor, conj, copysign, imag, iota, is_nan, maximum, real, sqrt, where

_TILES: Final = 4  # Along each side of a matrix. It divides the block size.


def cholesky(b: Builder, a: Value, *, lower: bool = True) -> tuple[Value, Value]:
    """The factor, with zeros in its other triangle, and `info`. Only one triangle of `a` is used.

    If a leading minor is not positive definite, `info` is its order and the factor is all NaN.
    """
    batch = matrices.Batch.of(b, a, "a Cholesky factorisation", square=True)
    if not a.type.size:
        return a, batch.zeros(DType.I32)
    matrix = batch.flatten(a)
    (upper,) = _upper_factor(matrices.adjoint(matrix) if lower else matrix)
    info = matrices.first_failure(is_nan(matrices.real_part(matrices.diagonal(upper))))
    upper = where(index(upper, ROW) <= index(upper, COLUMN), upper, 0)
    return batch.restore(
        matrices.nan_where(info > 0, matrices.adjoint(upper) if lower else upper)
    ), batch.restore(info)


@composite("nn -> nn")
def _upper_factor(a: Tensor) -> list[Tensor]:
    """Only the upper triangles count. From a minor that is not positive definite on, the diagonal is NaN."""
    n = a.shape[ROW]
    block, padded = block_size(n), whole_blocks(n)
    if block == n:
        return [_factor_rows(a, counter(a, 0))]

    def step(start: Tensor, upper: Tensor, a: Tensor) -> list[Tensor]:
        rows = _less_known(read_span(a, ROW, start, block), upper, start)
        return [write_span(upper, ROW, start, _factor_rows(rows, start))]

    # The padding fails, but it comes last, so no real row depends on it.
    a = resize(a, padded, padded)
    return [resize(loop(range(0, padded, block), step, [a.like(0)], [a])[0], n, n)]


def _less_known(rows: Tensor, upper: Tensor, start: Tensor) -> Tensor:
    """Subtracts what the factor's earlier rows account for. Most of its tiles are zero, or are not needed."""
    block, n = rows.shape[ROW], upper.shape[ROW]
    side = n // _TILES

    def step(k: Tensor, j: Tensor, rows: Tensor, upper: Tensor, start: Tensor) -> list[Tensor]:
        earlier = read_span(upper, ROW, k, side)
        left, right = read_span(earlier, COLUMN, start, block), read_span(earlier, COLUMN, j, side)
        less = read_span(rows, COLUMN, j, side) - matrices.matmul(matrices.adjoint(left), right)
        is_last = j + side >= n
        following = where(is_last, k + side, k), where(is_last, start / side * side, j + side)
        return [*following, write_span(rows, COLUMN, j, less)]

    state = [counter(rows, 0), start / side * side, rows]
    return loop_while(lambda k, *rest: k < rest[-1], step, state, [upper, start])[2]


def _factor_rows(rows: Tensor, start: Tensor) -> Tensor:
    """The factor's rows from `start` on, given the matrix's less what earlier rows account for."""

    def step(i: Tensor, upper: Tensor, rows: Tensor, start: Tensor) -> list[Tensor]:
        j = start + i
        row = read(rows, ROW, i) - matrices.combine_rows(conj(read(upper, COLUMN, j)), upper)
        pivot = matrices.real_part(read(row, 1, j))
        root = sqrt(where(pivot > 0, pivot, float("nan")))
        beyond = where(index(row) > j, matrices.scaled(row, spread(1 / root, row)), 0)
        return [write(upper, ROW, i, where(index(row) == j, spread(root.astype(row.dtype), row), beyond))]

    return loop(range(rows.shape[ROW]), step, [rows.like(0)], [rows, start])[0]


class LU(NamedTuple):
    factors: Value  # U, and below the diagonal L without its ones.
    pivots: Value  # Step i swapped rows i and pivots[i]. They count from 0.
    permutation: Value  # a[permutation] = L @ U.
    info: Value  # The first zero on U's diagonal, counting from 1. The factors are valid even so.


def lu(b: Builder, a: Value) -> LU:
    batch = matrices.Batch.of(b, a, "an LU factorisation")
    m, n = a.shape[-2:]
    if not a.type.size:
        unmoved = iota(b, DType.I32, (*batch.shape, m), -1).value
        return LU(a, batch.zeros(DType.I32, min(m, n)), unmoved, batch.zeros(DType.I32))
    factors, pivots, permutation = _lu_blocked(batch.flatten(a))
    info = matrices.first_failure(matrices.diagonal(factors) == 0)
    return LU(*map(batch.restore, (factors, pivots, permutation, info)))


@composite("mn -> mn i:k i:m")
def _lu_blocked(a: Tensor) -> list[Tensor]:
    count, m, n = a.shape
    steps = min(m, n)
    block, padded = block_size(steps), whole_blocks(steps)
    if block == steps:
        return _lu_panel(a, counter(a, 0))

    def step(start: Tensor, a: Tensor, pivots: Tensor, permutation: Tensor) -> list[Tensor]:
        panel, swaps, order = _lu_panel(read_span(a, COLUMN, start, block), start)
        a = _eliminate(write_span(matrices.take(a, order), COLUMN, start, panel), panel, start)
        return [a, write_span(pivots, 1, start, swaps), matrices.take(permutation, order)]

    # Ties go to the first row, so a row of padding never replaces a real one.
    a = resize(a, max(m, padded), max(n, padded))
    state = [a, matrices.zeros(a, (count, padded), DType.I32), iota(a.b, DType.I32, a.shape[:2], 1)]
    a, pivots, permutation = loop(range(0, padded, block), step, state)
    return [resize(a, m, n), resize(pivots, steps), resize(permutation, m)]


def _eliminate(a: Tensor, panel: Tensor, start: Tensor) -> Tensor:
    """Brings the columns to the right of a factored panel up to date."""
    block = panel.shape[COLUMN]
    end = start + block
    rows = read_span(a, ROW, start, block)
    upper = solve_lower(read_span(panel, ROW, start, block), rows, unit_diagonal=True)
    a = where((index(a, ROW) >= end) & (index(a, COLUMN) >= end), a - matrices.matmul(panel, upper), a)
    return write_span(a, ROW, start, where(index(rows, COLUMN) >= end, upper, rows))


def _lu_panel(panel: Tensor, start: Tensor) -> list[Tensor]:
    """Factors columns whose diagonal begins in row `start`. Returns them, the pivots and the row order."""

    def step(j: Tensor, a: Tensor, pivots: Tensor, order: Tensor, start: Tensor) -> list[Tensor]:
        i = start + j
        column = read(a, COLUMN, j)
        pivot = _choose_pivot(column, i)
        column = _swap(column, i, pivot)
        divisor = read(column, 1, i)
        multipliers = column / spread(where(divisor == 0, 1, divisor), column)
        reduced = _swap(a, i, pivot)
        below = index(a, ROW) > i
        reduced = where(
            below & (index(a, COLUMN) > j),
            reduced - matrices.outer(multipliers, matrices.take(a, pivot)),
            reduced,
        )
        reduced = where(below & (index(a, COLUMN) == j), matrices.along(multipliers, ROW, a), reduced)
        return [reduced, write(pivots, 1, j, pivot), _swap(order, i, pivot)]

    count, m, n = panel.shape
    state = [
        panel,
        matrices.zeros(panel, (count, min(m, n)), DType.I32),
        iota(panel.b, DType.I32, (count, m), 1),
    ]
    return loop(range(min(m, n)), step, state, [start])


def _choose_pivot(column: Tensor, first: Tensor) -> Tensor:
    """The row of the largest element from `first` on, by the measure that LAPACK uses."""
    size = abs(real(column)) + abs(imag(column)) if column.dtype.is_complex else abs(column)
    size = where(index(size) < first, -1, where(is_nan(size), 0, size))
    return matrices.first_true(size == spread(size.reduce(Fn.MAXIMUM, (1,)), size))


def _swap(x: Tensor, i: Tensor, others: Tensor) -> Tensor:
    """Swaps row or element `i` with another in each matrix or vector, as an elementwise update."""
    axes = (0, *range(2, x.rank))
    mine, theirs = read(x, 1, i).broadcast(x.shape, axes), matrices.take(x, others).broadcast(x.shape, axes)
    return where(index(x) == i, theirs, where(index(x) == spread(others, x), mine, x))


def qr(b: Builder, a: Value) -> tuple[Value, Value]:
    """R with the reflectors' vectors below its diagonal, and their taus, as from LAPACK's geqrf."""
    batch = matrices.Batch.of(b, a, "a QR factorisation")
    if not a.type.size:
        return a, batch.zeros(a.dtype, min(a.shape[-2:]))
    packed, taus = _qr_blocked(batch.flatten(a))
    return batch.restore(packed), batch.restore(taus)


def householder_product(b: Builder, packed: Value, taus: Value) -> Value:
    """The leading columns of Q, as many as `packed` has, as from LAPACK's orgqr."""
    batch = matrices.Batch.of(b, packed, "a product of reflectors")
    m, n = packed.shape[-2:]
    count = taus.shape[-1] if taus.shape else 0
    if not batch.holds(taus, count) or not m >= n >= count:
        raise ShapeError(
            f"the reflectors {packed.type} do not fit the taus {taus.type}",
            fix="give at least as many rows as columns, and at least as many columns as taus",
        )
    a = batch.flatten(packed)
    if not taus.type.size:
        return batch.restore(matrices.eye(a))
    vectors = unpack(resize(a, m, count), counter(a, 0))
    return batch.restore(
        _reflect(matrices.eye(a), matrices.transposed(vectors), batch.flatten(taus), from_identity=True)[0]
    )


def apply_reflectors(b: Builder, packed: Value, taus: Value, c: Value, *, left: bool, inverse: bool) -> Value:
    """`Q @ c` or `c @ Q`, or the same with the inverse of Q, as from LAPACK's ormqr."""
    batch = matrices.Batch.of(b, packed, "a product with reflectors")
    m, n = packed.shape[-2:]
    count = taus.shape[-1] if taus.shape else 0
    fits = c.rank == packed.rank and batch.holds(c, *((m, c.shape[-1]) if left else (c.shape[-2], m)))
    if not (fits and batch.holds(taus, count) and count <= min(m, n)):
        raise ShapeError(f"the reflectors {packed.type} and taus {taus.type} cannot multiply {c.type}")
    if not (taus.type.size and c.type.size):
        return c
    a, x = batch.flatten(packed), batch.flatten(c)
    vectors = unpack(resize(a, m, count), counter(a, 0))
    if left:
        return batch.restore(apply_all(vectors, batch.flatten(taus), x, inverse=inverse))
    product = apply_all(vectors, batch.flatten(taus), matrices.adjoint(x), inverse=not inverse)
    return batch.restore(matrices.adjoint(product))


@composite("mn -> mn k")
def _qr_blocked(a: Tensor) -> list[Tensor]:
    count, m, n = a.shape
    steps = min(m, n)
    block, padded = block_size(steps), whole_blocks(steps)
    if block == steps:
        return _qr_panel(a, counter(a, 0))

    def step(start: Tensor, a: Tensor, taus: Tensor) -> list[Tensor]:
        panel, new_taus = _qr_panel(read_span(a, COLUMN, start, block), start)
        a = _reflect_beyond(a, unpack(panel, start), new_taus, start)
        return [write_span(a, COLUMN, start, panel), write_span(taus, 1, start, new_taus)]

    a = resize(a, max(m, padded), max(n + -n % _TILES, padded))
    a, taus = loop(range(0, padded, block), step, [a, matrices.zeros(a, (count, padded))])
    return [resize(a, m, n), resize(taus, steps)]


def _reflect_beyond(a: Tensor, vectors: Tensor, taus: Tensor, start: Tensor) -> Tensor:
    """Applies a panel's reflectors to the columns on its right, leaving out the tiles that have none."""
    n = a.shape[COLUMN]
    side = n // _TILES

    def step(j: Tensor, a: Tensor, vectors: Tensor, taus: Tensor, start: Tensor) -> list[Tensor]:
        tile = read_span(a, COLUMN, j, side)
        is_changed = (index(tile, ROW) >= start) & (index(tile, COLUMN) >= start - j)
        tile = where(is_changed, apply_block(vectors, taus, tile, inverse=True), tile)
        return [j + side, write_span(a, COLUMN, j, tile)]

    first = (start + vectors.shape[COLUMN]) / side * side
    return loop_while(lambda j, *_: j < n, step, [first, a], [vectors, taus, start])[1]


def _qr_panel(panel: Tensor, start: Tensor) -> list[Tensor]:
    """Factors columns whose diagonal begins in row `start`. Returns them and their taus."""

    def step(j: Tensor, columns: Tensor, taus: Tensor, start: Tensor) -> list[Tensor]:
        i, column = start + j, read(columns, ROW, j)
        h = reflector(column, i)
        weights = matrices.combine_columns(columns, conj(h.vector * spread(h.tau, h.vector)))
        is_changed = (index(columns, COLUMN) >= i) & (index(columns, ROW) > j)
        columns = where(is_changed, columns - matrices.outer(weights, h.vector), columns)
        head = where(index(column) == i, spread(h.beta.astype(column.dtype), column), column)
        return [write(columns, ROW, j, where(index(column) > i, h.vector, head)), write(taus, 1, j, h.tau)]

    # The columns are the long way, so they are laid along memory.
    count, m, n = panel.shape
    state = [matrices.transposed(panel), matrices.zeros(panel, (count, min(m, n)))]
    columns, taus = loop(range(min(m, n)), step, state, [start])
    return [matrices.transposed(columns), taus]


class Reflector(NamedTuple):
    vector: Tensor  # Zeros, then 1 at the head, then the rest.
    tau: Tensor
    beta: Tensor  # What the head becomes. It is real.


def reflector(x: Tensor, head: Tensor) -> Reflector:
    """The reflector whose adjoint zeroes `x` after index `head`, and leaves it alone before."""
    alpha, tail = read(x, 1, head), where(index(x) > head, x, 0)
    tail_size = matrices.magnitude(tail).reduce(Fn.MAXIMUM, (1,))
    done = (tail_size == 0) & (imag(alpha) == 0) if x.dtype.is_complex else tail_size == 0
    unit, inverse = matrices.powers_of_two(maximum(tail_size, matrices.magnitude(alpha)))
    first, tail = matrices.scaled(alpha, inverse), matrices.scaled(tail, spread(inverse, tail))
    # With the sign opposite to the head's, `gap` suffers no cancellation.
    beta = -copysign(
        sqrt(matrices.squared(first) + matrices.squared(tail).sum((1,))), matrices.real_part(first)
    )
    gap = first - beta.astype(x.dtype)
    rest = where(index(x) > head, tail * spread(where(done, 0, 1 / gap), tail), 0)
    tau = where(done, 0, -gap / beta.astype(x.dtype))
    return Reflector(
        where(index(x) == head, 1, rest), tau, where(done, matrices.real_part(alpha), beta * unit)
    )


def reflect_columns(a: Tensor, h: Reflector) -> Tensor:
    """`H^H @ a`."""
    weights = conj(h.vector * spread(h.tau, h.vector))
    return a - matrices.outer(h.vector, matrices.combine_rows(weights, a))


def unpack(packed: Tensor, start: Tensor) -> Tensor:
    """The vectors that are stored below a diagonal that begins in row `start`."""
    depth = index(packed, ROW) - index(packed, COLUMN)
    return where(depth > start, packed, (depth == start).astype(packed.dtype))


def apply_block(vectors: Tensor, taus: Tensor, c: Tensor, *, inverse: bool = False) -> Tensor:
    """`Q @ c`, or `Q^H @ c`, where Q is the product of the reflectors in the columns of `vectors`.

    Applied one by one, reflector i subtracts `v[i] y[i]`, where `y[i]` is `tau[i] v[i]^H` times what
    those before it left. That is a triangular system for `y`, and the rest is matrix products.
    """
    rows = matrices.adjoint(vectors)
    rows = rows * matrices.along(conj(taus) if inverse else taus, ROW, rows)
    solve = solve_lower if inverse else solve_upper
    return c - matrices.matmul(
        vectors, solve(matrices.matmul(rows, vectors), matrices.matmul(rows, c), unit_diagonal=True)
    )


def apply_all(vectors: Tensor, taus: Tensor, c: Tensor, *, inverse: bool = False) -> Tensor:
    """`Q @ c`, or `Q^H @ c`, for any number of reflectors. Column i of `vectors` is zero above row i."""
    return _reflect(c, matrices.transposed(vectors), taus, inverse=inverse)[0]


@composite("mn km k -> mn", "inverse", "from_identity")
def _reflect(c: Tensor, rows: Tensor, taus: Tensor, inverse: bool, from_identity: bool) -> list[Tensor]:
    (_, count, m), vectors = rows.shape, matrices.transposed(rows)
    block, padded = block_size(count), whole_blocks(count)

    def step(start: Tensor, c: Tensor, vectors: Tensor, taus: Tensor) -> list[Tensor]:
        vectors, taus = read_span(vectors, COLUMN, start, block), read_span(taus, 1, start, block)
        return [apply_block(vectors, taus, c, inverse=inverse)]

    fixed = [resize(vectors, m, padded), resize(taus, padded)]
    starts = range(0, padded, block)
    return loop(starts if inverse else starts[::-1], step, [c], fixed)
