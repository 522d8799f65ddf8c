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
from tensorweld.library.linalg.composites import composite
from tensorweld.library.linalg.matrices import COLUMN, ROW, spread
from tensorweld.library.loops import loop, read, write
from tensorweld.library.tensor import Tensor, conj, maximum, where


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
    flips = (transpose is not Transpose.NONE) == left_side
    known = known if left_side else matrices.transposed(known)
    (x,) = _solve_triangular(known, matrix, lower=lower != flips, unit=unit_diagonal, transposed=flips)
    return batch.restore(x if left_side else matrices.transposed(x))


@composite("nk nn -> nk", "lower", "unit", "transposed")
def _solve_triangular(rhs: Tensor, a: Tensor, lower: bool, unit: bool, transposed: bool) -> list[Tensor]:
    """`lower` is of the matrix after it is transposed."""
    solve = solve_lower if lower else solve_upper
    return [solve(matrices.transposed(a) if transposed else a, rhs, unit_diagonal=unit)]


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
    # The rows go first, so that each step reads and writes one run of memory for the whole batch.
    *upper, reduced = _eliminate(*map(_rows_first, (left, middle, right, batch.flatten(rhs))))
    if perturb:
        upper[0] = _perturbed(upper)
    diagonals = list(map(_rows_first, upper))
    info = matrices.first_failure(diagonals[0] == 0)
    x = matrices.nan_where(info > 0, _rows_first(_substitute_back(upper, reduced)))
    return TridiagonalSolution(*map(batch.restore, (*diagonals, x, info)))


def _rows_first(x: Tensor) -> Tensor:
    """Swaps the batch axis and the rows' axis, either way."""
    return x.transpose((1, 0, *range(2, x.rank)))


def _perturbed(upper: list[Tensor]) -> Tensor:
    pivots, limits = upper[0], upper[0].dtype.real.finfo
    size, near, far = map(matrices.magnitude, upper)
    largest = maximum(size, maximum(near, far)).reduce(Fn.MAXIMUM, (0,))
    error = maximum(largest * float(limits.eps), float(limits.tiny)).astype(pivots.dtype)
    return where(size < float(limits.tiny), error.broadcast(pivots.shape, (1,)), pivots)


def _eliminate(*system: Tensor) -> list[Tensor]:
    """From the three diagonals and the right-hand side, those of U and the side that goes with it."""

    def step(i: Tensor, *state: Tensor) -> list[Tensor]:
        done, (pivot, above, known), given = state[:4], state[4:7], state[7:]
        row, following = [pivot, above, pivot.like(0), known], [read(x, 0, i + 1) for x in given]
        swap = matrices.magnitude(pivot) < matrices.magnitude(following[0])
        row, following = _chosen(swap, following, row), _chosen(swap, row, following)
        factor = following[0] / where(row[0] == 0, 1, row[0])
        rest = [y - spread(factor, x) * x for x, y in zip(row[1:], following[1:], strict=True)]
        return [*(write(x, 0, i, part) for x, part in zip(done, row, strict=True)), *rest]

    n, start = system[0].shape[0], [*(x.like(0) for x in system), *(x.at(0, 0) for x in system[1:])]
    pivots, near, far, reduced, pivot, above, known = loop(range(n - 1), step, start, system)
    last = loops.counter(pivot, n - 1)
    return [write(pivots, 0, last, pivot), write(near, 0, last, above), far, write(reduced, 0, last, known)]


def _chosen(condition: Tensor, first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    return [where(spread(condition, x), x, y) for x, y in zip(first, second, strict=True)]


def _substitute_back(upper: list[Tensor], rhs: Tensor) -> Tensor:
    def step(i: Tensor, x: Tensor, near: Tensor, far: Tensor, rhs: Tensor, *upper: Tensor) -> list[Tensor]:
        pivot, above, far_above = (spread(read(band, 0, i), near) for band in upper)
        solved = (read(rhs, 0, i) - above * near - far_above * far) / pivot
        return [write(x, 0, i, solved), solved, near]

    nothing = rhs.at(0, 0).like(0)
    return loop(range(rhs.shape[0] - 1, -1, -1), step, [rhs.like(0), nothing, nothing], [rhs, *upper])[0]
