"""Eigenvalues and eigenvectors of general matrices, from the Schur form of the balanced matrix."""

from typing import NamedTuple

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library import arrays
from tensorweld.library.linalg import balancing, matrices
from tensorweld.library.linalg.francis import negligible_size, taxicab
from tensorweld.library.linalg.matrices import COLUMN, ROW, along, index, scaled, spread
from tensorweld.library.linalg.reductions import lengths
from tensorweld.library.linalg.schur_form import (
    ahead,
    bands,
    complex_type,
    decompose,
    eigenvalues,
    mix,
    unpermuted,
)
from tensorweld.library.loops import counter, loop, read, write
from tensorweld.library.tensor import Tensor, conj, copysign, imag, make_complex, maximum, real, sqrt, where


class Eigen(NamedTuple):
    """All but `info` are complex. The vectors are columns of length 1, whose largest elements are real."""

    values: Value  # A real matrix's conjugate pairs are together, with the one above the real axis first.
    left: Value  # left^H @ a = values[:, None] * left^H. They are zero unless they were asked for.
    right: Value  # a @ right = right * values. So are these.
    info: Value  # Positive if the matrix is not finite. The other results are then NaN.


def eig(b: Builder, a: Value, *, left: bool = False, right: bool = True) -> Eigen:
    """As LAPACK's geev."""
    batch = matrices.Batch.of(b, a, "an eigendecomposition", square=True)
    n, dtype = a.shape[-1], complex_type(a.dtype)
    unwanted = batch.zeros(dtype, n, n)
    if not a.type.size:
        return Eigen(batch.zeros(dtype, n), unwanted, unwanted, batch.zeros(DType.I32))
    matrix, unit, finite = balancing.into_range(batch.flatten(a))
    order, start, stop = balancing.isolate(matrix)
    matrix, scales = balancing.balance(balancing.permuted(matrix, order), start, stop)
    form, basis, failed = decompose(matrix)
    values, failed = eigenvalues(form), failed | ~finite
    triangle, basis = (form, basis) if a.dtype.is_complex else _triangularise(form, basis, values)

    def restore(x: Tensor) -> Value:
        return batch.restore(matrices.nan_where(failed, x))

    def finish(solutions: Tensor, scales: Tensor) -> Value:
        columns = unpermuted(scaled(matrices.matmul(basis, solutions), along(scales, ROW, basis)), order)
        rows = _normalise(matrices.transposed(columns), keep_sign=not a.dtype.is_complex)
        return restore(matrices.transposed(rows if a.dtype.is_complex else _paired(rows, values)))

    return Eigen(
        restore(scaled(values, spread(unit, values))),
        finish(_flipped(_solve(_flipped(matrices.adjoint(triangle)))), 1 / scales) if left else unwanted,
        finish(_solve(triangle), scales) if right else unwanted,
        batch.restore(failed.astype(DType.I32)),
    )


def _flipped(a: Tensor) -> Tensor:
    return a.reverse(ROW).reverse(COLUMN)


def _triangularise(form: Tensor, basis: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The complex Schur form and its basis, from the real ones. Each block is rotated by its eigenvector."""
    left, above = bands(form)(0, -1), bands(form)(-1, 0)
    ends, total = left != 0, sqrt(abs(left) + abs(above))
    sign = where(abs(above) >= abs(left), 1, copysign(1, above))  # It gives the vectors LAPACK's signs.
    cos, sin = (
        sign * sqrt(abs(above)) / total,
        where(ends, sign * copysign(sqrt(abs(left)), above) / total, 0),
    )
    own = where(ends, cos, where(ahead(ends, 1), ahead(cos, 1), 1)).astype(values.dtype)
    other = make_complex(sin.like(0), sin)
    form, basis = (mix(x.astype(values.dtype), COLUMN, own, other, ahead(other, 1)) for x in (form, basis))
    form = mix(form, ROW, own, -other, -ahead(other, 1))
    depth = index(form, ROW) - index(form, COLUMN)
    return where(depth < 0, form, where(depth == 0, along(values, ROW, form), 0)), basis


def _solve(triangle: Tensor) -> Tensor:
    """The eigenvectors of an upper triangular matrix, by back substitution in all columns at once.

    As in LAPACK's trevc, equal eigenvalues are moved a rounding error apart. A defective matrix's vectors
    then grow very fast, so each is scaled down whenever an element would exceed 1.
    """

    def step(i: Tensor, x: Tensor, triangle: Tensor, values: Tensor, least: Tensor) -> list[Tensor]:
        known = matrices.combine_rows(read(triangle, ROW, i), x)
        gap = values - spread(read(values, 1, i), values)
        gap = where(taxicab(gap) < least, -least.astype(gap.dtype), gap)
        is_open = index(gap) > i
        shrink = where(is_open & (taxicab(known) > taxicab(gap)), taxicab(gap) / taxicab(known), 1)
        size = maximum(taxicab(known), taxicab(gap))
        found = scaled(known, 1 / size) / scaled(gap, 1 / taxicab(gap))
        row = where(is_open, found, (index(gap) == i).astype(gap.dtype))
        return [write(scaled(x, along(shrink, COLUMN, x)), ROW, i, row)]

    n, values = triangle.shape[ROW], matrices.diagonal(triangle)
    dtype = values.dtype.real
    least = maximum(taxicab(values) * float(dtype.finfo.eps), negligible_size(dtype, counter(values, n)))
    return loop(range(n - 1, -1, -1), step, [triangle.like(0)], [triangle, values, least])[0]


def _normalise(rows: Tensor, keep_sign: bool) -> Tensor:
    """Gives each row length 1, and makes its largest element real: positive, or of its real part's sign."""
    rows = scaled(rows, along(1 / lengths(rows), ROW, rows))
    place = arrays.arg_extreme(Fn.MAXIMUM, matrices.squared(rows), COLUMN).astype(DType.I32)
    is_peak = index(rows, COLUMN) == along(place, ROW, rows)
    peak = where(is_peak, rows, 0).sum((COLUMN,))
    size = sqrt(matrices.squared(peak))
    rows *= along(scaled(conj(peak), 1 / (copysign(size, real(peak)) if keep_sign else size)), ROW, rows)
    return where(is_peak, real(rows).astype(rows.dtype), rows)


def _paired(rows: Tensor, values: Tensor) -> Tensor:
    """A real matrix's vectors are exactly real, or come in exactly conjugate pairs."""
    height = along(imag(values), ROW, rows)
    return where(
        height > 0, rows, where(height < 0, conj(ahead(rows, -1, ROW)), real(rows).astype(rows.dtype))
    )
