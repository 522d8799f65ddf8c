"""Eigenvalues and eigenvectors of general matrices, from the Schur form of the balanced matrix."""

from typing import NamedTuple

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library import arrays
from tensorweld.library.linalg import balancing, matrices
from tensorweld.library.linalg.composites import composite
from tensorweld.library.linalg.francis import negligible_size, taxicab
from tensorweld.library.linalg.matrices import COLUMN, ROW, along, index, scaled, spread, take
from tensorweld.library.linalg.schur_form import (
    ahead,
    bands,
    complex_type,
    decompose,
    eigenvalues,
    only_eigenvalues,
    partners,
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
    matrix, places, scales = balancing.balanced(matrix, scale=True)
    if left or right:
        form, basis, failed = decompose(matrix)
        values = eigenvalues(form)
    else:
        values, failed = only_eigenvalues(matrix)
    info = where(finite, failed, 1)

    def restore(x: Tensor) -> Value:
        return batch.restore(matrices.nan_where(info > 0, x))

    def vectors(is_left: bool) -> Value:
        columns = _vectors(form, basis, values, is_left)
        columns = take(scaled(columns, along(1 / scales if is_left else scales, ROW, columns)), places)
        columns = _with_real_peaks(columns, keep_sign=not a.dtype.is_complex)
        columns = columns if a.dtype.is_complex else _paired(columns, values)
        return restore(
            scaled(columns, along(1 / sqrt(matrices.squared(columns).sum((ROW,))), COLUMN, columns))
        )

    sides = vectors(is_left=True) if left else unwanted, vectors(is_left=False) if right else unwanted
    return Eigen(restore(scaled(values, spread(unit, values))), *sides, batch.restore(info))


def _vectors(form: Tensor, basis: Tensor, values: Tensor, is_left: bool) -> Tensor:
    """A real form is first made complex and triangular, by rotating each block by its eigenvector."""
    if form.dtype.is_complex:
        return matrices.matmul(basis, _solve(form, is_left))
    left, above = bands(form)(0, -1), bands(form)(-1, 0)
    ends, total = left != 0, sqrt(abs(left) + abs(above))
    sign = where(abs(above) >= abs(left), 1, copysign(1, above))  # It gives the vectors LAPACK's signs.
    cos = sign * sqrt(abs(above)) / total
    sin = where(ends, sign * copysign(sqrt(abs(left)), above) / total, 0)
    own = where(ends, cos, where(ahead(ends, 1), ahead(cos, 1), 1))

    def rotated(x: Tensor, axis: int, sin: Tensor) -> Tensor:
        """By [[cos, i sin], [i sin, cos]]."""
        kept, added = scaled(x, along(own, axis, x)), partners(x, axis, sin, ahead(sin, 1))
        return (
            kept + make_complex(-imag(added), real(added))
            if x.dtype.is_complex
            else make_complex(kept, added)
        )

    form = rotated(rotated(form, COLUMN, sin), ROW, -sin)
    form = where(index(form, ROW) == index(form, COLUMN), along(values, ROW, form), form)
    x = rotated(_solve(form, is_left), ROW, sin)
    return make_complex(matrices.matmul(basis, real(x)), matrices.matmul(basis, imag(x)))


def _solve(triangle: Tensor, is_left: bool) -> Tensor:
    if not is_left:
        return _triangular_eigenvectors(triangle)[0]
    flipped = matrices.adjoint(triangle).reverse(ROW).reverse(COLUMN)
    return _triangular_eigenvectors(flipped)[0].reverse(ROW).reverse(COLUMN)


@composite("nn -> nn")
def _triangular_eigenvectors(triangle: Tensor) -> list[Tensor]:
    """For the upper triangle of a complex matrix, by back substitution in all columns at once."""

    def step(i: Tensor, x: Tensor, triangle: Tensor, values: Tensor) -> list[Tensor]:
        known = matrices.combine_rows(read(triangle, ROW, i), x)
        found, shrink = substitution(known, spread(read(values, 1, i), values), values, counter(x, n))
        is_open = index(values) > i
        row = where(is_open, found, (index(values) == i).astype(x.dtype))
        return [write(scaled(x, along(where(is_open, shrink, 1), COLUMN, x)), ROW, i, row)]

    n = triangle.shape[ROW]
    return loop(range(n - 1, -1, -1), step, [triangle.like(0)], [triangle, matrices.diagonal(triangle)])


def substitution(known: Tensor, diagonal: Tensor, value: Tensor, n: Tensor) -> tuple[Tensor, Tensor]:
    """`known / (value - diagonal)`, after the vector is scaled so that this is at most 1, and that factor.

    As in LAPACK's trevc, equal eigenvalues are moved a rounding error apart. A defective matrix's vectors
    then grow fast enough to overflow.
    """
    least = maximum(taxicab(value) * float(value.dtype.real.finfo.eps), negligible_size(value.dtype, n))
    gap = where(taxicab(value - diagonal) < least, -least.astype(value.dtype), value - diagonal)
    size, direction = maximum(taxicab(known), taxicab(gap)), scaled(gap, 1 / taxicab(gap))
    found = scaled(scaled(known, 1 / size) * conj(direction), 1 / matrices.squared(direction))
    return found, taxicab(gap) / size


def _with_real_peaks(x: Tensor, keep_sign: bool) -> Tensor:
    """Makes each column's largest element real and near 1, either positive or of its real part's sign."""
    _, inverse = matrices.powers_of_two(matrices.magnitude(x).reduce(Fn.MAXIMUM, (ROW,)))
    x = scaled(x, along(inverse, COLUMN, x))
    place = arrays.arg_extreme(Fn.MAXIMUM, matrices.squared(x), ROW).astype(DType.I32)
    is_peak = index(x, ROW) == along(place, COLUMN, x)
    peak = where(is_peak, x, 0).sum((ROW,))
    x *= along(conj(where(real(peak) < 0, -peak, peak) if keep_sign else peak), COLUMN, x)
    return where(is_peak, real(x).astype(x.dtype), x)


def _paired(x: Tensor, values: Tensor) -> Tensor:
    """A real matrix's vectors are exactly real, or come in exactly conjugate pairs."""
    height = along(imag(values), COLUMN, x)
    return where(height > 0, x, where(height < 0, conj(ahead(x, -1, COLUMN)), real(x).astype(x.dtype)))
