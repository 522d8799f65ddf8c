"""Singular values: reflectors give a real bidiagonal matrix, and Golub and Kahan's iteration finishes.

Both bases are products of reflectors and rotations, so they are orthonormal whatever the rank.
"""

from typing import NamedTuple

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library.linalg.batch import Batch
from tensorweld.library.linalg.chase import Rotation, Window, diagonalise, givens, hypot
from tensorweld.library.linalg.loops import loop, read, write
from tensorweld.library.linalg.matrices import (
    COLUMN,
    ROW,
    adjoint,
    along,
    combine_columns,
    descending,
    eye,
    index,
    nan_where,
    outer,
    resize,
    spread,
    take,
    transposed,
    zeros,
)
from tensorweld.library.linalg.reflectors import apply_all, reflect_columns, reflector
from tensorweld.library.linalg.scaling import normalise, roundoff
from tensorweld.library.tensor import Tensor, conj, copysign, maximum, where


class SVD(NamedTuple):
    u: Value
    s: Value  # Real, in descending order.
    vh: Value  # a = u @ diag(s) @ vh.
    info: Value  # Positive if the matrix is not finite. The other results are then NaN.


def svd(b: Builder, a: Value, *, full_matrices: bool = True) -> SVD:
    """With `full_matrices`, `u` and `vh` are square. Otherwise they have a vector for each value."""
    batch = Batch.of(b, a, "a singular value decomposition")
    m, n = a.shape[-2:]
    matrix = batch.flatten(a)
    if not a.type.size:
        count, k = matrix.shape[0], min(m, n)
        shapes = [(count, m, m), (count, n, n)] if full_matrices else [(count, m, k), (count, k, n)]
        left, right = (batch.restore(eye(zeros(matrix, shape))) for shape in shapes)
        return SVD(left, batch.zeros(a.dtype.real, k), right, batch.zeros(DType.I32))
    tall, unit, finite = normalise(matrix if m >= n else adjoint(matrix))
    u, s, v, unconverged = _decompose(tall, max(m, n) if full_matrices else min(m, n))
    if m < n:
        u, v = v, u
    info = where(finite, unconverged, 1)
    results = [nan_where(info > 0, x) for x in (u, s * spread(unit, s), adjoint(v))]
    return SVD(*map(batch.restore, (*results, info)))


def singular_values(b: Builder, a: Value) -> tuple[Value, Value]:
    """The `s` and `info` of `svd`, for much less work."""
    batch = Batch.of(b, a, "a singular value decomposition")
    m, n = a.shape[-2:]
    if not a.type.size:
        return batch.zeros(a.dtype.real, min(m, n)), batch.zeros(DType.I32)
    matrix = batch.flatten(a)
    tall, unit, finite = normalise(matrix if m >= n else adjoint(matrix))
    d, e = _bidiagonalise(tall, keep_reflectors=False)
    d, _, unconverged = diagonalise(d, e, [], _start_bidiagonal, _step_bidiagonal)
    info = where(finite, unconverged, 1)
    s = descending(abs(d))[0] * spread(unit, d)
    return batch.restore(nan_where(info > 0, s)), batch.restore(info)


def _decompose(a: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For a matrix that is not wide: `width` columns of U, the values, V and the count of failures."""
    count, m, n = a.shape
    d, e, left_vectors, left_taus, right_vectors, right_taus = _bidiagonalise(a, keep_reflectors=True)
    identity = eye(zeros(d, (count, n, n)))
    d, (left, right), unconverged = diagonalise(
        d, e, [identity, identity], _start_bidiagonal, _step_bidiagonal
    )
    s, order = descending(abs(d))
    right = where(along(d < 0, ROW, right), -right, right)
    u, v = (transposed(take(basis, order)).astype(a.dtype) for basis in (left, right))
    u = resize(u, m, width)
    u = where(index(u, COLUMN) < n, u, eye(u))
    u = apply_all(transposed(left_vectors), left_taus, u)
    return u, s, apply_all(transposed(right_vectors), right_taus, v), unconverged


def _bidiagonalise(a: Tensor, *, keep_reflectors: bool) -> list[Tensor]:
    """The two diagonals of `Q^H a P`, then the vectors (as rows) and taus of Q, and those of P."""

    def step(j: Tensor, a: Tensor, *records: Tensor) -> list[Tensor]:
        left = reflector(read(a, COLUMN, j), j)
        a = reflect_columns(a, left)
        row = read(a, ROW, j)
        v, tau, beta = reflector(conj(row), j + 1)
        # The last row has nothing to the right of its diagonal.
        tau, beta = (where(j + 1 < n, x, 0) for x in (tau, beta))
        a = a - outer(combine_columns(a, v * spread(tau, v)), conj(v))
        found = left.beta, beta, left.vector, left.tau, v, tau
        return [a, *(write(record, 1, j, x) for record, x in zip(records, found, strict=False))]

    count, m, n = a.shape
    records = [zeros(a, (count, n), a.dtype.real)] * 2
    if keep_reflectors:
        records += [zeros(a, shape) for shape in ((count, n, m), (count, n), (count, n, n), (count, n))]
    return loop(range(n), step, [a, *records])[1:]


def _start_bidiagonal(d: Tensor, e: Tensor, first: Tensor, last: Tensor) -> Rotation:
    """Shifts by the lesser singular value of the block's last two rows.

    A zero on the diagonal would stop the bulge. So a block that is singular to working precision gets
    no shift, which moves that zero to the bottom and splits it off.
    """
    above, corner, coupling = abs(take(d, last - 1)), abs(take(d, last)), take(e, last - 1)
    greater = (hypot(above + corner, coupling) + hypot(above - corner, coupling)) * 0.5
    shift = above * (corner / greater)
    inside = (index(d) >= spread(first, d)) & (index(d) <= spread(last, d))
    least = where(inside, abs(d), float("inf")).reduce(Fn.MINIMUM, (1,))
    largest = where(inside, maximum(abs(d), abs(e)), 0).reduce(Fn.MAXIMUM, (1,))
    top = take(d, first)
    shifted = (abs(top) - shift) * (copysign(1, top) + shift / top)  # (top^2 - shift^2) / top.
    return givens(where(least <= roundoff(d.dtype) * largest, top, shifted), take(e, first))[0]


def _step_bidiagonal(window: Window, right: Rotation) -> tuple[Window, Rotation, list[Rotation]]:
    """Rotating two columns makes a bulge below the diagonal. Rotating two rows moves it above."""
    top, between = right.apply(window.top, window.between)
    left, top = givens(top, right.sin * window.bottom)
    between, bottom = left.apply(between, right.cos * window.bottom)
    following, between = givens(between, left.sin * window.after)
    return Window(top, bottom, between, left.cos * window.after), following, [left, right]
