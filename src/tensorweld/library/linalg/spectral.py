"""Eigenvalues of Hermitian matrices, and singular values.

Reflectors give a real tridiagonal or bidiagonal matrix, and the implicit QR iteration finishes: for singular
values, Golub and Kahan's. The bases are products of reflectors and rotations, so are orthonormal at any rank.
"""

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, TypeAlias

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library.linalg import matrices
from tensorweld.library.linalg.composites import composite
from tensorweld.library.linalg.factors import apply_all, qr, reflect_columns, reflector, unpack
from tensorweld.library.linalg.matrices import ROW, index, spread, take, zeros
from tensorweld.library.loops import UNBLOCKED, counter, loop, loop_while, read, read_span, write, write_span
from tensorweld.library.tensor import Tensor, conj, copysign, maximum, minimum, sqrt, where

SWEEPS_PER_VALUE: Final = 30  # LAPACK's limit. Two or three are usual.
_PATIENT_SWEEPS: Final = 10  # For each value. `_deflate` says what they are for.
_LONG_COLUMN: Final = 512


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor

    def apply(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.cos * x + self.sin * y, self.cos * y - self.sin * x


class Entries(NamedTuple):
    """What step i reads and writes: d[i], d[i + 1], e[i] and e[i + 1]."""

    top: Tensor
    bottom: Tensor
    between: Tensor
    after: Tensor


# (d, e, a block's first row, its last row) -> the rotation that starts a sweep.
Start: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Rotation]
# (entries, rotation) -> the new entries, the next rotation, and the rotation for each basis.
ChaseStep: TypeAlias = Callable[[Entries, Rotation], tuple[Entries, Rotation, Sequence[Rotation]]]


class SVD(NamedTuple):
    u: Value
    s: Value  # Real, in descending order.
    vh: Value  # a = u @ diag(s) @ vh.
    info: Value  # Positive if the matrix is not finite. The other results are then NaN.


def eigh(b: Builder, a: Value, *, lower: bool = True, sort: bool = True) -> tuple[Value, Value, Value]:
    """The eigenvectors as columns, the eigenvalues in ascending order, and `info`.

    Only one triangle of `a` is used. If it is not finite, `info` is positive and the results are NaN.
    Without `sort`, each diagonal block of `a` keeps its eigenvalues in its own places. JAX's
    divide-and-conquer solver pads its subproblems, and relies on that.
    """
    batch = matrices.Batch.of(b, a, "a Hermitian eigendecomposition", square=True)
    if not a.type.size:
        return a, batch.zeros(a.dtype.real, a.shape[-1]), batch.zeros(DType.I32)
    matrix, unit, finite = matrices.normalise(hermitian(batch.flatten(a), lower))
    d, e, vectors, taus = tridiagonalise(matrix)
    d, basis, unconverged = (_tridiagonal_eigh if sort else _unsorted_eigh)(d, e)
    eigenvectors = apply_all(vectors, taus, matrices.transposed(basis).astype(matrix.dtype))
    info = where(finite, unconverged, 1)
    results = eigenvectors, d * spread(unit, d)
    columns, values = (batch.restore(matrices.nan_where(info > 0, x)) for x in results)
    return columns, values, batch.restore(info)


def eigenvalues(b: Builder, a: Value, *, lower: bool = True) -> tuple[Value, Value]:
    """The eigenvalues and `info` of `eigh`, for less work."""
    batch = matrices.Batch.of(b, a, "a Hermitian eigendecomposition", square=True)
    if not a.type.size:
        return batch.zeros(a.dtype.real, a.shape[-1]), batch.zeros(DType.I32)
    matrix, unit, finite = matrices.normalise(hermitian(batch.flatten(a), lower))
    d, e, *_ = _tridiagonal_form(matrix)
    d, _, unconverged = diagonalise(d, e, [], _start_tridiagonal, _step_tridiagonal)
    info = where(finite, unconverged, 1)
    values = -matrices.descending(-d)[0] * spread(unit, d)
    return batch.restore(matrices.nan_where(info > 0, values)), batch.restore(info)


def svd(b: Builder, a: Value, *, full_matrices: bool = True) -> SVD:
    """With `full_matrices`, `u` and `vh` are square. Otherwise they have a vector for each value."""
    batch = matrices.Batch.of(b, a, "a singular value decomposition")
    m, n = a.shape[-2:]
    matrix = batch.flatten(a)
    if not a.type.size:
        count, k = matrix.shape[0], min(m, n)
        shapes = [(count, m, m), (count, n, n)] if full_matrices else [(count, m, k), (count, k, n)]
        left, right = (batch.restore(matrices.eye(zeros(matrix, shape))) for shape in shapes)
        return SVD(left, batch.zeros(a.dtype.real, k), right, batch.zeros(DType.I32))
    tall, unit, finite = matrices.normalise(matrix if m >= n else matrices.adjoint(matrix))
    u, s, v, unconverged = _decompose(tall, max(m, n) if full_matrices else min(m, n))
    if m < n:
        u, v = v, u
    info = where(finite, unconverged, 1)
    results = [matrices.nan_where(info > 0, x) for x in (u, s * spread(unit, s), matrices.adjoint(v))]
    return SVD(*map(batch.restore, (*results, info)))


def singular_values(b: Builder, a: Value) -> tuple[Value, Value]:
    """The `s` and `info` of `svd`, for much less work."""
    batch = matrices.Batch.of(b, a, "a singular value decomposition")
    m, n = a.shape[-2:]
    if not a.type.size:
        return batch.zeros(a.dtype.real, min(m, n)), batch.zeros(DType.I32)
    matrix = batch.flatten(a)
    tall, unit, finite = matrices.normalise(matrix if m >= n else matrices.adjoint(matrix))
    d, e, *_ = _bidiagonal_form(_triangularise(tall)[0] if _is_tall(tall) else tall)
    d, _, unconverged = diagonalise(d, e, [], _start_bidiagonal, _step_bidiagonal)
    info = where(finite, unconverged, 1)
    s = matrices.descending(abs(d))[0] * spread(unit, d)
    return batch.restore(matrices.nan_where(info > 0, s)), batch.restore(info)


def hermitian(a: Tensor, lower: bool) -> Tensor:
    row, column = index(a, ROW), index(a, matrices.COLUMN)
    mirrored = where(row > column if lower else row < column, a, matrices.adjoint(a))
    return (
        where(row == column, matrices.real_part(a).astype(a.dtype), mirrored)
        if a.dtype.is_complex
        else mirrored
    )


def tridiagonalise(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The diagonal and off-diagonal of `Q^H a Q`, and the vectors and taus of Q's reflectors."""
    d, e, vectors, taus = _tridiagonal_form(a)
    return d, e, matrices.transposed(vectors), taus


@composite("nn -> r:n r:n nn n")
def _tridiagonal_form(a: Tensor) -> list[Tensor]:
    """Here the vectors are rows."""

    def step(j: Tensor, a: Tensor, e: Tensor, vectors: Tensor, taus: Tensor) -> list[Tensor]:
        # Rows lie along memory, and are the conjugates of the columns.
        v, tau, beta = reflector(conj(read(a, ROW, j)), j + 1)
        p = spread(tau, v) * conj(matrices.combine_rows(conj(v), a))
        w = p - spread(0.5 * tau * (conj(p) * v).sum((1,)), v) * v
        a = a - (matrices.outer(v, conj(w)) + matrices.outer(w, conj(v)))
        return [a, write(e, 1, j, beta), write(vectors, ROW, j, v), write(taus, 1, j, tau)]

    count, n, _ = a.shape
    state = [a, zeros(a, (count, n), a.dtype.real), a.like(0), zeros(a, (count, n))]
    a, e, vectors, taus = loop(range(n - 1), step, state)
    return [matrices.real_part(matrices.diagonal(a)), e, vectors, taus]


@composite("n n -> n nn i:")
def _tridiagonal_eigh(d: Tensor, e: Tensor) -> list[Tensor]:
    """The values in ascending order, their vectors as rows, and the count of failures."""
    d, basis, unconverged = _unsorted_eigh(d, e)
    negated, order = matrices.descending(-d)
    return [-negated, take(basis, order), unconverged]


def _unsorted_eigh(d: Tensor, e: Tensor) -> list[Tensor]:
    identity = matrices.eye(zeros(d, (*d.shape, d.shape[1])))
    d, (basis,), unconverged = diagonalise(d, e, [identity], _start_tridiagonal, _step_tridiagonal)
    return [d, basis, unconverged]


def _start_tridiagonal(d: Tensor, e: Tensor, first: Tensor, last: Tensor) -> Rotation:
    """Wilkinson's shift, with which the iteration always converges."""
    corner, coupling = take(d, last), take(e, last - 1)
    half_gap = (take(d, last - 1) - corner) * 0.5
    shift = corner - coupling * (coupling / (half_gap + copysign(hypot(half_gap, coupling), half_gap)))
    return givens(take(d, first) - shift, take(e, first))[0]


def _step_tridiagonal(entries: Entries, rotation: Rotation) -> tuple[Entries, Rotation, list[Rotation]]:
    """Rotates two rows and the same two columns. The diagonal moves by a correction, which rounds less."""
    top, bottom, between, after = entries
    cos, sin = rotation
    mixed = sin * (bottom - top) + 2 * cos * between
    following, between = givens(cos * mixed - between, sin * after)
    moved = sin * mixed
    return Entries(top + moved, bottom - moved, between, cos * after), following, [rotation]


def _decompose(a: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For a matrix that is not wide: `width` columns of U, the values, V and the count of failures."""
    _, m, n = a.shape
    if _is_tall(a):
        r, vectors, taus = _triangularise(a)
        u, s, v, unconverged = _decompose(r, n)
        return apply_all(vectors, taus, _completed(u, m, width)), s, v, unconverged
    d, e, left_vectors, left_taus, right_vectors, right_taus = _bidiagonal_form(a)
    s, left, right, unconverged = _bidiagonal_svd(d, e)
    u, v = (matrices.transposed(basis).astype(a.dtype) for basis in (left, right))
    u = apply_all(matrices.transposed(left_vectors), left_taus, _completed(u, m, width))
    return u, s, apply_all(matrices.transposed(right_vectors), right_taus, v), unconverged


@composite("n n -> n nn nn i:")
def _bidiagonal_svd(d: Tensor, e: Tensor) -> list[Tensor]:
    """The values in descending order, their left and right vectors as rows, and the count of failures."""
    identity = matrices.eye(zeros(d, (*d.shape, d.shape[1])))
    d, (left, right), unconverged = diagonalise(
        d, e, [identity, identity], _start_bidiagonal, _step_bidiagonal
    )
    s, order = matrices.descending(abs(d))
    right = where(matrices.along(d < 0, ROW, right), -right, right)
    return [s, take(left, order), take(right, order), unconverged]


def _completed(u: Tensor, rows: int, columns: int) -> Tensor:
    """A square matrix in the corner of an identity."""
    larger = matrices.resize(u, rows, columns)
    return where(index(larger, matrices.COLUMN) < u.shape[ROW], larger, matrices.eye(larger))


def _is_tall(a: Tensor) -> bool:
    """Whether to start with a QR factorisation, which is mostly matrix products, and sums in blocks."""
    _, m, n = a.shape
    return m >= 2 * n and (n > UNBLOCKED or m > _LONG_COLUMN)


def _triangularise(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """R, and the vectors and taus of Q."""
    packed, taus = map(a.wrap, qr(a.b, a.value))
    r = packed.slice(ROW, 0, a.shape[matrices.COLUMN])
    return where(index(r, ROW) <= index(r, matrices.COLUMN), r, 0), unpack(packed, counter(a, 0)), taus


@composite("mn -> r:n r:n nm n nn n")
def _bidiagonal_form(a: Tensor) -> list[Tensor]:
    """The two diagonals of `Q^H a P`, then the vectors (as rows) and taus of Q, and those of P."""

    def step(j: Tensor, a: Tensor, *records: Tensor) -> list[Tensor]:
        left = reflector(read(a, matrices.COLUMN, j), j)
        a = reflect_columns(a, left)
        row = read(a, ROW, j)
        v, tau, beta = reflector(conj(row), j + 1)
        # The last row has nothing to the right of its diagonal.
        tau, beta = (where(j + 1 < n, x, 0) for x in (tau, beta))
        a = a - matrices.outer(matrices.combine_columns(a, v * spread(tau, v)), conj(v))
        found = left.beta, beta, left.vector, left.tau, v, tau
        return [a, *(write(record, 1, j, x) for record, x in zip(records, found, strict=True))]

    count, m, n = a.shape
    records = [zeros(a, (count, n), a.dtype.real)] * 2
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
    return givens(where(least <= matrices.roundoff(d.dtype) * largest, top, shifted), take(e, first))[0]


def _step_bidiagonal(entries: Entries, right: Rotation) -> tuple[Entries, Rotation, list[Rotation]]:
    """Rotating two columns makes a bulge below the diagonal. Rotating two rows moves it above."""
    top, between = right.apply(entries.top, entries.between)
    left, top = givens(top, right.sin * entries.bottom)
    between, bottom = left.apply(between, right.cos * entries.bottom)
    following, between = givens(between, left.sin * entries.after)
    return Entries(top, bottom, between, left.cos * entries.after), following, [left, right]


def diagonalise(
    d: Tensor, e: Tensor, bases: Sequence[Tensor], start: Start, step: ChaseStep
) -> tuple[Tensor, list[Tensor], Tensor]:
    """The implicit QR iteration on a real band matrix.

    The matrix is its diagonal `d` and the off-diagonal `e`, which ends in a zero to be as long. A sweep
    starts with a shifted rotation at the top of the last block that zeros in `e` have not split up. That
    makes a bulge outside the band, which further rotations chase off the bottom of the block.

    A batch goes in lockstep, so that indices are scalars and the batch can be vectorised. Outside its own
    block a matrix has no bulge, so its rotations are exactly the identity.

    It gives the final diagonal, the bases with their rows rotated, and how much of `e` failed to vanish.

    The matrix must have been scaled to a norm near 1.
    """
    n = d.shape[1]
    if n == 1:
        return d, list(bases), _remaining(e)

    def unfinished(sweeps: Tensor, d: Tensor, e: Tensor, *bases: Tensor) -> Tensor:
        return (sweeps < (_PATIENT_SWEEPS + SWEEPS_PER_VALUE) * n) & (e != 0).reduce(Fn.OR, (0, 1))

    def sweep(sweeps: Tensor, d: Tensor, e: Tensor, *bases: Tensor) -> list[Tensor]:
        last = matrices.last_true(e != 0) + 1
        first = matrices.last_true((e == 0) & (index(e) < spread(last, e))) + 1
        opening = start(d, e, first, last)
        d, e, *rotated = _chase([d, e, *bases], opening, where(last > 0, first, n), last, step)
        return [sweeps + 1, d, _deflate(d, e, sweeps), *rotated]

    none = counter(d, 0)
    _, d, e, *rotated = loop_while(unfinished, sweep, [none, d, _deflate(d, e, none), *bases])
    return d, rotated, _remaining(e)


def _remaining(e: Tensor) -> Tensor:
    return (e != 0).astype(DType.I32).sum((1,))


def _deflate(d: Tensor, e: Tensor, sweeps: Tensor) -> Tensor:
    """Zeroes what is negligible beside its neighbours, or is close to underflow.

    A bulge among tiny elements may underflow, and stall the iteration. So after many sweeps, whatever is
    far below a rounding of the norm goes too.
    """
    epsilon = matrices.roundoff(d.dtype)
    neighbours = abs(d) + abs(d).slice(1, 1, d.shape[1]).pad(1, 0, 1)
    is_patient = (sweeps < _PATIENT_SWEEPS * d.shape[1]).broadcast(d.shape, ())
    floor = where(is_patient, d.like(float(d.dtype.finfo.tiny) / epsilon), epsilon * epsilon)
    return where(abs(e) <= epsilon * neighbours + floor, 0, e)


def _chase(
    state: list[Tensor], opening: Rotation, first: Tensor, last: Tensor, step: ChaseStep
) -> list[Tensor]:
    """One sweep over `state`, which is d, e and the bases."""

    def body(i: Tensor, cos: Tensor, sin: Tensor, d: Tensor, e: Tensor, *rest: Tensor) -> list[Tensor]:
        *bases, opening_cos, opening_sin, first, _ = rest
        opens, j = first == i, i + 1
        rotation = Rotation(where(opens, opening_cos, cos), where(opens, opening_sin, sin))
        entries = Entries(read(d, 1, i), read(d, 1, j), read(e, 1, i), read(e, 1, j))
        entries, following, turns = step(entries, rotation)
        d = write(write(d, 1, i, entries.top), 1, j, entries.bottom)
        e = write(write(e, 1, i, entries.between), 1, j, entries.after)
        rotated = [_rotate_rows(basis, i, turn) for basis, turn in zip(bases, turns, strict=False)]
        return [j, *following, d, e, *rotated]

    # The clamps change nothing, but they prove that the loop is short.
    start = maximum(first.reduce(Fn.MINIMUM, (0,)), 0)
    stop = minimum(last.reduce(Fn.MAXIMUM, (0,)), state[0].shape[1])
    carried = [start, opening.cos.like(1), opening.sin.like(0), *state]
    fixed = [*opening, first, stop]
    return loop_while(lambda i, *rest: i < rest[-1], body, carried, fixed)[3:]


def _rotate_rows(basis: Tensor, i: Tensor, rotation: Rotation) -> Tensor:
    pair = read_span(basis, ROW, i, 2)
    sin = spread(rotation.sin, pair)
    mixed = spread(rotation.cos, pair) * pair + where(index(pair, ROW) == 0, sin, -sin) * pair.reverse(ROW)
    return write_span(basis, ROW, i, mixed)


def givens(x: Tensor, y: Tensor) -> tuple[Rotation, Tensor]:
    """The rotation that takes (x, y) to (r, 0), and r. It is exactly the identity if y is zero."""
    unit, inverse = matrices.powers_of_two(maximum(abs(x), abs(y)))
    near, far = x * inverse, y * inverse
    length = copysign(sqrt(near * near + far * far), x)
    idle = y == 0
    rotation = Rotation(where(idle, 1, near / length), where(idle, 0, far / length))
    return rotation, where(idle, x, length * unit)


def hypot(x: Tensor, y: Tensor) -> Tensor:
    return abs(givens(x, y)[1])
