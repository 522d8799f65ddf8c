"""The Cholesky and LU factorisations."""

from typing import NamedTuple

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library.linalg.matrices import (
    COLUMN,
    ROW,
    Batch,
    adjoint,
    along,
    combine_rows,
    diagonal,
    first_failure,
    first_true,
    index,
    matmul,
    nan_where,
    outer,
    real_part,
    resize,
    scaled,
    spread,
    take,
    zeros,
)
from tensorweld.library.linalg.solves import solve_lower
from tensorweld.library.loops import (
    block_size,
    counter,
    loop,
    read,
    read_span,
    whole_blocks,
    write,
    write_span,
)
from tensorweld.library.tensor import Tensor, conj, imag, iota, is_nan, real, sqrt, where

# The Cholesky factorisation, blocked. It finds the upper factor, whose rows lie along memory.


def cholesky(b: Builder, a: Value, *, lower: bool = True) -> tuple[Value, Value]:
    """The factor, with zeros in its other triangle, and `info`. Only one triangle of `a` is used.

    If a leading minor is not positive definite, `info` is its order and the factor is all NaN.
    """
    batch = Batch.of(b, a, "a Cholesky factorisation", square=True)
    if not a.type.size:
        return a, batch.zeros(DType.I32)
    matrix = batch.flatten(a)
    upper = _upper_factor(adjoint(matrix) if lower else matrix)
    info = first_failure(is_nan(real_part(diagonal(upper))))
    return batch.restore(nan_where(info > 0, adjoint(upper) if lower else upper)), batch.restore(info)


def _upper_factor(a: Tensor) -> Tensor:
    n = a.shape[ROW]
    block, padded = block_size(n), whole_blocks(n)
    if block == n:
        return _factor_rows(a, counter(a, 0))

    def step(start: Tensor, upper: Tensor, a: Tensor) -> list[Tensor]:
        known = matmul(adjoint(read_span(upper, COLUMN, start, block)), upper)
        return [write_span(upper, ROW, start, _factor_rows(read_span(a, ROW, start, block) - known, start))]

    # The padding fails, but it comes last, so no real row depends on it.
    a = resize(a, padded, padded)
    return resize(loop(range(0, padded, block), step, [a.like(0)], [a])[0], n, n)


def _factor_rows(rows: Tensor, start: Tensor) -> Tensor:
    """The factor's rows from `start` on, given the matrix's less what earlier rows account for."""

    def step(i: Tensor, upper: Tensor, rows: Tensor, start: Tensor) -> list[Tensor]:
        j = start + i
        row = read(rows, ROW, i) - combine_rows(conj(read(upper, COLUMN, j)), upper)
        pivot = real_part(read(row, 1, j))
        root = sqrt(where(pivot > 0, pivot, float("nan")))
        beyond = where(index(row) > j, scaled(row, spread(1 / root, row)), 0)
        return [write(upper, ROW, i, where(index(row) == j, spread(root.astype(row.dtype), row), beyond))]

    return loop(range(rows.shape[ROW]), step, [rows.like(0)], [rows, start])[0]


# The LU factorisation with partial pivoting, blocked.


class LU(NamedTuple):
    factors: Value  # U, and below the diagonal L without its ones.
    pivots: Value  # Step i swapped rows i and pivots[i]. They count from 0.
    permutation: Value  # a[permutation] = L @ U.
    info: Value  # The first zero on U's diagonal, counting from 1. The factors are valid even so.


def lu(b: Builder, a: Value) -> LU:
    batch = Batch.of(b, a, "an LU factorisation")
    m, n = a.shape[-2:]
    if not a.type.size:
        unmoved = iota(b, DType.I32, (*batch.shape, m), -1).value
        return LU(a, batch.zeros(DType.I32, min(m, n)), unmoved, batch.zeros(DType.I32))
    factors, pivots, permutation = _factor(batch.flatten(a))
    info = first_failure(diagonal(factors) == 0)
    return LU(*map(batch.restore, (factors, pivots, permutation, info)))


def _factor(a: Tensor) -> list[Tensor]:
    count, m, n = a.shape
    steps = min(m, n)
    block, padded = block_size(steps), whole_blocks(steps)
    if block == steps:
        return _factor_panel(a, counter(a, 0))

    def step(start: Tensor, a: Tensor, pivots: Tensor, permutation: Tensor) -> list[Tensor]:
        panel, swaps, order = _factor_panel(read_span(a, COLUMN, start, block), start)
        a = _eliminate(write_span(take(a, order), COLUMN, start, panel), panel, start)
        return [a, write_span(pivots, 1, start, swaps), take(permutation, order)]

    # Ties go to the first row, so a row of padding never replaces a real one.
    a = resize(a, max(m, padded), max(n, padded))
    state = [a, zeros(a, (count, padded), DType.I32), iota(a.b, DType.I32, a.shape[:2], 1)]
    a, pivots, permutation = loop(range(0, padded, block), step, state)
    return [resize(a, m, n), resize(pivots, steps), resize(permutation, m)]


def _eliminate(a: Tensor, panel: Tensor, start: Tensor) -> Tensor:
    """Brings the columns to the right of a factored panel up to date."""
    block = panel.shape[COLUMN]
    end = start + block
    rows = read_span(a, ROW, start, block)
    upper = solve_lower(read_span(panel, ROW, start, block), rows, unit_diagonal=True)
    a = where((index(a, ROW) >= end) & (index(a, COLUMN) >= end), a - matmul(panel, upper), a)
    return write_span(a, ROW, start, where(index(rows, COLUMN) >= end, upper, rows))


def _factor_panel(panel: Tensor, start: Tensor) -> list[Tensor]:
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
        reduced = where(below & (index(a, COLUMN) > j), reduced - outer(multipliers, take(a, pivot)), reduced)
        reduced = where(below & (index(a, COLUMN) == j), along(multipliers, ROW, a), reduced)
        return [reduced, write(pivots, 1, j, pivot), _swap(order, i, pivot)]

    count, m, n = panel.shape
    state = [panel, zeros(panel, (count, min(m, n)), DType.I32), iota(panel.b, DType.I32, (count, m), 1)]
    return loop(range(min(m, n)), step, state, [start])


def _choose_pivot(column: Tensor, first: Tensor) -> Tensor:
    """The row of the largest element from `first` on, by the measure that LAPACK uses."""
    size = abs(real(column)) + abs(imag(column)) if column.dtype.is_complex else abs(column)
    size = where(index(size) < first, -1, where(is_nan(size), 0, size))
    return first_true(size == spread(size.reduce(Fn.MAXIMUM, (1,)), size))


def _swap(x: Tensor, i: Tensor, others: Tensor) -> Tensor:
    """Swaps row or element `i` with another in each matrix or vector, as an elementwise update."""
    axes = (0, *range(2, x.rank))
    mine, theirs = read(x, 1, i).broadcast(x.shape, axes), take(x, others).broadcast(x.shape, axes)
    return where(index(x) == i, theirs, where(index(x) == spread(others, x), mine, x))
