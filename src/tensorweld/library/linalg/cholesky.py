"""The Cholesky factorisation, blocked. It finds the upper factor, whose rows lie along memory."""

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType
from tensorweld.library.linalg.batch import Batch
from tensorweld.library.linalg.loops import (
    block_size,
    counter,
    loop,
    read,
    read_span,
    whole_blocks,
    write,
    write_span,
)
from tensorweld.library.linalg.matrices import (
    COLUMN,
    ROW,
    adjoint,
    combine_rows,
    diagonal,
    first_failure,
    index,
    matmul,
    nan_where,
    real_part,
    resize,
    spread,
)
from tensorweld.library.linalg.scaling import scaled
from tensorweld.library.tensor import Tensor, conj, is_nan, sqrt, where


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
