"""Triangular and tridiagonal systems of equations."""

from enum import Enum
from typing import NamedTuple

from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library import loops
from tensorweld.library.linalg import matrices
from tensorweld.library.linalg.matrices import COLUMN, ROW, spread
from tensorweld.library.loops import loop, read, write
from tensorweld.library.tensor import Tensor, concatenate, conj, maximum, stack, where


class Transpose(Enum):
    """What is done to the matrix before it is used. The values are StableHLO's names."""

    NONE = "NO_TRANSPOSE"
    TRANSPOSE = "TRANSPOSE"
    ADJOINT = "ADJOINT"


def triangular_solve(
    b: Builder,
    a: Value,
    rhs: Value,
    *,
    left_side: bool = True,
    lower: bool = True,
    unit_diagonal: bool = False,
    transpose: Transpose = Transpose.NONE,
) -> Value:
    """The `x` for which `op(a) @ x`, or else `x @ op(a)`, is `rhs`. Only one triangle of `a` is used."""
    batch = matrices.Batch.of(b, a, "a triangular solve", square=True)
    sizes = rhs.shape[-2:]
    if rhs.rank != a.rank or not batch.holds(rhs, *sizes) or sizes[0 if left_side else 1] != a.shape[-1]:
        raise ShapeError(
            f"cannot solve for {rhs.type} with {a.type} on the {'left' if left_side else 'right'}"
        )
    if not rhs.type.size:
        return rhs
    matrix, known = batch.flatten(a), batch.flatten(rhs)
    if transpose is Transpose.ADJOINT:
        matrix = conj(matrix)
    # x @ a = rhs is a.T @ x.T = rhs.T.
    if (transpose is not Transpose.NONE) == left_side:
        matrix, lower = matrices.transposed(matrix), not lower
    solve = solve_lower if lower else solve_upper
    x = solve(matrix, known if left_side else matrices.transposed(known), unit_diagonal=unit_diagonal)
    return batch.restore(x if left_side else matrices.transposed(x))


def solve_upper(a: Tensor, rhs: Tensor, *, unit_diagonal: bool) -> Tensor:
    flipped = a.reverse(ROW).reverse(COLUMN)
    return solve_lower(flipped, rhs.reverse(ROW), unit_diagonal=unit_diagonal).reverse(ROW)


def solve_lower(a: Tensor, rhs: Tensor, *, unit_diagonal: bool) -> Tensor:
    """Blocked forward substitution. Every other case is a view of this one."""
    _, n, columns = rhs.shape
    block, padded = loops.block_size(n), loops.whole_blocks(n)
    if block == n:
        return _substitute(a, rhs, unit_diagonal)

    def step(start: Tensor, x: Tensor, a: Tensor, rhs: Tensor) -> list[Tensor]:
        rows = loops.read_span(a, ROW, start, block)
        solved = matrices.matmul(where(matrices.index(rows, COLUMN) < start, rows, 0), x)
        rest = loops.read_span(rhs, ROW, start, block) - solved
        part = _substitute(loops.read_span(rows, COLUMN, start, block), rest, unit_diagonal)
        return [loops.write_span(x, ROW, start, part)]

    # The padding solves to NaN, but it comes last, so no real row depends on it.
    a, rhs = matrices.resize(a, padded, padded), matrices.resize(rhs, padded, columns)
    (x,) = loop(range(0, padded, block), step, [rhs.like(0)], [a, rhs])
    return matrices.resize(x, n, columns)


def _substitute(a: Tensor, rhs: Tensor, unit_diagonal: bool) -> Tensor:
    """Solves row by row. Unsolved rows are zero, so that an infinity cannot reach an earlier row."""

    def step(i: Tensor, x: Tensor, a: Tensor, rhs: Tensor) -> list[Tensor]:
        weights = read(a, ROW, i)
        row = read(rhs, ROW, i) - matrices.combine_rows(where(matrices.index(weights) < i, weights, 0), x)
        return [write(x, ROW, i, row if unit_diagonal else row / spread(read(weights, 1, i), row))]

    return loop(range(a.shape[ROW]), step, [rhs.like(0)], [a, rhs])[0]


class TridiagonalSolution(NamedTuple):
    """The first three are the diagonals of the factor U, each by the row that an element is in."""

    diagonal: Value
    above: Value
    far_above: Value  # Nonzero only where rows were swapped.
    x: Value
    info: Value  # The first zero on U's diagonal, counting from 1. If there is one, `x` is NaN.


def tridiagonal_solve(
    b: Builder, below: Value, diagonal: Value, above: Value, rhs: Value, *, perturb: bool = False
) -> TridiagonalSolution:
    """Gaussian elimination with partial pivoting, as in LAPACK's gtsv.

    Row i of the matrix is `below[i], diagonal[i], above[i]`. `below[0]` and `above[-1]` are unused.
    With `perturb`, a pivot that is zero or subnormal becomes a rounding error, as inverse iteration needs.
    """
    batch = matrices.Batch.of(b, rhs, "a tridiagonal solve")
    n = rhs.shape[-2]
    bands = below, diagonal, above
    if not all(batch.holds(band, n) for band in bands):
        raise ShapeError(f"the diagonals {[band.type for band in bands]} do not fit {rhs.type}")
    if not diagonal.type.size:
        return TridiagonalSolution(diagonal, above, below, rhs, batch.zeros(DType.I32))
    left, middle, right = map(batch.flatten, bands)
    right = where(matrices.index(right) < n - 1, right, 0)
    upper, reduced = _eliminate(stack([left, middle, right], COLUMN), batch.flatten(rhs))
    upper = _perturbed(upper) if perturb else upper
    diagonals = [upper.at(COLUMN, offset) for offset in range(3)]
    info = matrices.first_failure(diagonals[0] == 0)
    x = matrices.nan_where(info > 0, _substitute_back(upper, reduced))
    return TridiagonalSolution(*map(batch.restore, (*diagonals, x, info)))


def _perturbed(upper: Tensor) -> Tensor:
    size, limits = matrices.magnitude(upper), upper.dtype.real.finfo
    error = maximum(size.reduce(Fn.MAXIMUM, (ROW, COLUMN)) * float(limits.eps), float(limits.tiny))
    is_lost = (matrices.index(upper, COLUMN) == 0) & (size < float(limits.tiny))
    return where(is_lost, spread(error.astype(upper.dtype), upper), upper)


def _advance(row: Tensor) -> Tensor:
    """The three elements of a row's band, seen from one column further right."""
    return concatenate([row.slice(1, 1, 3), row.slice(1, 0, 1).like(0)], 1)


def _eliminate(bands: Tensor, rhs: Tensor) -> list[Tensor]:
    """The three elements of each row of U, and the right-hand side that goes with it."""

    def step(
        i: Tensor, upper: Tensor, reduced: Tensor, row: Tensor, known: Tensor, *fixed: Tensor
    ) -> list[Tensor]:
        next_row, next_known = (read(x, ROW, i + 1) for x in fixed)
        swap = matrices.magnitude(row.at(1, 0)) < matrices.magnitude(next_row.at(1, 0))
        row, next_row = _swap_where(swap, row, next_row)
        known, next_known = _swap_where(swap, known, next_known)
        pivot = row.at(1, 0)
        factor = next_row.at(1, 0) / where(pivot == 0, 1, pivot)
        return [
            write(upper, ROW, i, row),
            write(reduced, ROW, i, known),
            _advance(next_row - spread(factor, row) * row),
            next_known - spread(factor, known) * known,
        ]

    n = rhs.shape[ROW]
    state = [bands.like(0), rhs.like(0), _advance(bands.at(ROW, 0)), rhs.at(ROW, 0)]
    upper, reduced, row, known = loop(range(n - 1), step, state, [bands, rhs])
    last = loops.counter(rhs, n - 1)
    return [write(upper, ROW, last, row), write(reduced, ROW, last, known)]


def _swap_where(swap: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return where(spread(swap, x), y, x), where(spread(swap, x), x, y)


def _substitute_back(upper: Tensor, rhs: Tensor) -> Tensor:
    def step(i: Tensor, x: Tensor, near: Tensor, far: Tensor, upper: Tensor, rhs: Tensor) -> list[Tensor]:
        row = read(upper, ROW, i)
        pivot, above, far_above = (spread(row.at(1, offset), near) for offset in range(3))
        solved = (read(rhs, ROW, i) - above * near - far_above * far) / pivot
        return [write(x, ROW, i, solved), solved, near]

    nothing = rhs.at(ROW, 0).like(0)
    return loop(range(rhs.shape[ROW] - 1, -1, -1), step, [rhs.like(0), nothing, nothing], [upper, rhs])[0]
