"""Triangular solves by blocked forward substitution. Every other case is a view of that one."""

from enum import Enum

from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.library.linalg.batch import Batch
from tensorweld.library.linalg.loops import block_size, loop, read, read_span, whole_blocks, write, write_span
from tensorweld.library.linalg.matrices import (
    COLUMN,
    ROW,
    combine_rows,
    index,
    matmul,
    resize,
    spread,
    transposed,
)
from tensorweld.library.tensor import Tensor, conj, where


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
    batch = Batch.of(b, a, "a triangular solve", square=True)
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
        matrix, lower = transposed(matrix), not lower
    solve = solve_lower if lower else solve_upper
    x = solve(matrix, known if left_side else transposed(known), unit_diagonal=unit_diagonal)
    return batch.restore(x if left_side else transposed(x))


def solve_upper(a: Tensor, rhs: Tensor, *, unit_diagonal: bool) -> Tensor:
    flipped = a.reverse(ROW).reverse(COLUMN)
    return solve_lower(flipped, rhs.reverse(ROW), unit_diagonal=unit_diagonal).reverse(ROW)


def solve_lower(a: Tensor, rhs: Tensor, *, unit_diagonal: bool) -> Tensor:
    _, n, columns = rhs.shape
    block, padded = block_size(n), whole_blocks(n)
    if block == n:
        return _substitute(a, rhs, unit_diagonal)

    def step(start: Tensor, x: Tensor, a: Tensor, rhs: Tensor) -> list[Tensor]:
        rows = read_span(a, ROW, start, block)
        solved = matmul(where(index(rows, COLUMN) < start, rows, 0), x)
        rest = read_span(rhs, ROW, start, block) - solved
        part = _substitute(read_span(rows, COLUMN, start, block), rest, unit_diagonal)
        return [write_span(x, ROW, start, part)]

    # The padding solves to NaN, but it comes last, so no real row depends on it.
    a, rhs = resize(a, padded, padded), resize(rhs, padded, columns)
    (x,) = loop(range(0, padded, block), step, [rhs.like(0)], [a, rhs])
    return resize(x, n, columns)


def _substitute(a: Tensor, rhs: Tensor, unit_diagonal: bool) -> Tensor:
    """Solves row by row. Unsolved rows are zero, so that an infinity cannot reach an earlier row."""

    def step(i: Tensor, x: Tensor, a: Tensor, rhs: Tensor) -> list[Tensor]:
        weights = read(a, ROW, i)
        row = read(rhs, ROW, i) - combine_rows(where(index(weights) < i, weights, 0), x)
        return [write(x, ROW, i, row if unit_diagonal else row / spread(read(weights, 1, i), row))]

    return loop(range(a.shape[ROW]), step, [rhs.like(0)], [a, rhs])[0]
