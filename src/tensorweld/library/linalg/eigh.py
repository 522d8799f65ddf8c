"""Hermitian eigenproblems: reflectors give a real tridiagonal matrix, and the QR iteration finishes."""

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType
from tensorweld.library.linalg.batch import Batch
from tensorweld.library.linalg.chase import Rotation, Window, diagonalise, givens, hypot
from tensorweld.library.linalg.loops import loop, read, write
from tensorweld.library.linalg.matrices import (
    COLUMN,
    ROW,
    adjoint,
    combine_rows,
    descending,
    diagonal,
    eye,
    index,
    nan_where,
    outer,
    real_part,
    spread,
    take,
    transposed,
    zeros,
)
from tensorweld.library.linalg.reflectors import apply_all, reflector
from tensorweld.library.linalg.scaling import normalise
from tensorweld.library.tensor import Tensor, conj, copysign, where


def eigh(b: Builder, a: Value, *, lower: bool = True, sort: bool = True) -> tuple[Value, Value, Value]:
    """The eigenvectors as columns, the eigenvalues in ascending order, and `info`.

    Only one triangle of `a` is used. If it is not finite, `info` is positive and the results are NaN.
    Without `sort`, each diagonal block of `a` keeps its eigenvalues in its own places. JAX's
    divide-and-conquer solver pads its subproblems, and relies on that.
    """
    batch = Batch.of(b, a, "a Hermitian eigendecomposition", square=True)
    if not a.type.size:
        return a, batch.zeros(a.dtype.real, a.shape[-1]), batch.zeros(DType.I32)
    matrix, unit, finite = normalise(_hermitian(batch.flatten(a), lower))
    d, e, vectors, taus = _tridiagonalise(matrix)
    identity = eye(zeros(d, matrix.shape))
    d, (basis,), unconverged = diagonalise(d, e, [identity], _start_tridiagonal, _step_tridiagonal)
    if sort:
        negated, order = descending(-d)
        d, basis = -negated, take(basis, order)
    eigenvectors = apply_all(vectors, taus, transposed(basis).astype(matrix.dtype))
    info = where(finite, unconverged, 1)
    results = eigenvectors, d * spread(unit, d)
    columns, values = (batch.restore(nan_where(info > 0, x)) for x in results)
    return columns, values, batch.restore(info)


def _hermitian(a: Tensor, lower: bool) -> Tensor:
    row, column = index(a, ROW), index(a, COLUMN)
    mirrored = where(row > column if lower else row < column, a, adjoint(a))
    return where(row == column, real_part(a).astype(a.dtype), mirrored) if a.dtype.is_complex else mirrored


def _tridiagonalise(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The diagonal and off-diagonal of `Q^H a Q`, and the vectors and taus of Q's reflectors."""

    def step(j: Tensor, a: Tensor, e: Tensor, vectors: Tensor, taus: Tensor) -> list[Tensor]:
        # Rows lie along memory, and are the conjugates of the columns.
        v, tau, beta = reflector(conj(read(a, ROW, j)), j + 1)
        p = spread(tau, v) * conj(combine_rows(conj(v), a))
        w = p - spread(0.5 * tau * (conj(p) * v).sum((1,)), v) * v
        a = a - (outer(v, conj(w)) + outer(w, conj(v)))
        return [a, write(e, 1, j, beta), write(vectors, ROW, j, v), write(taus, 1, j, tau)]

    count, n, _ = a.shape
    state = [a, zeros(a, (count, n), a.dtype.real), a.like(0), zeros(a, (count, n))]
    a, e, vectors, taus = loop(range(n - 1), step, state)
    return real_part(diagonal(a)), e, transposed(vectors), taus


def _start_tridiagonal(d: Tensor, e: Tensor, first: Tensor, last: Tensor) -> Rotation:
    """Wilkinson's shift, with which the iteration always converges."""
    corner, coupling = take(d, last), take(e, last - 1)
    half_gap = (take(d, last - 1) - corner) * 0.5
    shift = corner - coupling * (coupling / (half_gap + copysign(hypot(half_gap, coupling), half_gap)))
    return givens(take(d, first) - shift, take(e, first))[0]


def _step_tridiagonal(window: Window, rotation: Rotation) -> tuple[Window, Rotation, list[Rotation]]:
    """Rotates two rows and the same two columns. The diagonal moves by a correction, which rounds less."""
    top, bottom, between, after = window
    cos, sin = rotation
    mixed = sin * (bottom - top) + 2 * cos * between
    following, between = givens(cos * mixed - between, sin * after)
    moved = sin * mixed
    return Window(top + moved, bottom - moved, between, cos * after), following, [rotation]
