"""`np.linalg`. As in NumPy, factorisations are computed in double precision and then rounded."""

import importlib
import math
import operator
from typing import Any, Final

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorweld.errors import UnsupportedError
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.ops.effects import BadMatrixError
from tensorweld.ir.types import Axes, DType, other_axes
from tensorweld.library import arrays as library
from tensorweld.library import linalg
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_shapes, broadcast_to
from tensorweld.library.linalg.matrices import squared
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import as_tensor, current
from tensorweld.numpy.functions import operands
from tensorweld.numpy.functions.operands import implements, inexact, only, positions
from tensorweld.numpy.functions.products import matmul
from tensorweld.numpy.functions.reductions import count_nonzero, kept, reduce
from tensorweld.numpy.functions.selection import diagonal, triu, vander
from tensorweld.numpy.functions.ufuncs import call, divide, multiply

# NumPy's own classes, which it does not export.
_RESULTS = importlib.import_module("numpy.linalg._linalg")
_LARGEST_GENERAL: Final = 512  # Rows. LAPACK may be faster for more.


def _check_shape(x: Tensor, square: bool) -> None:
    if x.rank < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise BadMatrixError(f"an array of shape {x.shape} does not hold {'square ' * square}matrices")


def matrices(a: Any, square: bool = True) -> tuple[Tensor, DType]:
    """In double precision, and the type of the results."""
    x = inexact(a)
    _check_shape(x, square)
    if x.dtype.is_narrow_float:
        raise TypeError(f"arrays of {x.dtype.numpy} are unsupported in linalg")
    return x.astype(DType.C128 if x.dtype.is_complex else DType.F64), x.dtype


def succeeds(info: Value, problem: str) -> None:
    current().require(Tensor(current().builder, info) == 0, Fault.MATRIX, problem)


def adjoint(x: Tensor) -> Tensor:
    return t.conj(x).transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _identity(like: Tensor) -> Tensor:
    return (positions(like.shape, -1) == positions(like.shape, -2)).astype(like.dtype)


@implements("linalg.solve")
def solve(a: Any, b: Any) -> Tensor:
    given, known = operands.arrays(inexact(a), inexact(b))
    x, dtype = matrices(given)
    rhs = known.reshape((*known.shape, 1)) if known.rank == 1 else known
    if rhs.rank < 2 or rhs.shape[-2] != x.shape[-1]:
        raise ValueError(f"a right-hand side of shape {known.shape} does not fit matrices of shape {x.shape}")
    batch = broadcast_shapes(x.shape[:-2], rhs.shape[:-2])
    lu = linalg.lu(x.b, x.value)
    succeeds(lu.info, "the matrix is singular")
    factors = broadcast_to(x.wrap(lu.factors), batch + x.shape[-2:]).value
    rhs = broadcast_to(rhs.astype(x.dtype), batch + rhs.shape[-2:])
    if 0 not in rhs.shape:
        rows = broadcast_to(x.wrap(lu.permutation).reshape((*x.shape[:-1], 1)), rhs.shape)
        halfway = linalg.triangular_solve(
            x.b, factors, library.take_along(rhs, rows, rhs.rank - 2).value, unit_diagonal=True
        )
        rhs = x.wrap(linalg.triangular_solve(x.b, factors, halfway, lower=False))
    return (rhs.at(-1, 0) if known.rank == 1 else rhs).astype(dtype)


@implements("linalg.inv")
def inv(a: Any) -> Tensor:
    x, dtype = matrices(a)
    return solve(x, _identity(x)).astype(dtype)


def signed_pivots(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sign of the determinant, and the sizes of its factors."""
    lu = linalg.lu(x.b, x.value)
    pivots, swaps, last = diagonal(x.wrap(lu.factors)), x.wrap(lu.pivots), (x.rank - 2,)
    odd = (swaps.astype(DType.I64) != positions(swaps.shape, -1)).reduce(Fn.XOR, last)
    units = t.sign(pivots) if x.dtype.is_complex else t.where(pivots < 0, -1, pivots.like(1))
    sign = units.reduce(Fn.MULTIPLY, last)
    return t.where(x.wrap(lu.info) == 0, t.where(odd, -sign, sign), 0), abs(pivots)


@implements("linalg.slogdet")
def slogdet(a: Any) -> Any:
    x, dtype = matrices(a)
    sign, sizes = signed_pivots(x)
    size = t.where(sign == 0, -math.inf, t.log(sizes).sum((sizes.rank - 1,)))
    return _RESULTS.SlogdetResult(sign.astype(dtype), size.astype(dtype.real))


@implements("linalg.det")
def det(a: Any) -> Tensor:
    """By way of the logarithm, as in NumPy, so that no partial product overflows."""
    x, dtype = matrices(a)
    sign, size = slogdet(x)
    return operands.scaled(sign, t.exp(size)).astype(dtype)


@implements("linalg.cholesky")
def cholesky(a: Any, /, *, upper: bool = False) -> Tensor:
    x, dtype = matrices(a)
    factor, info = linalg.cholesky(x.b, x.value, lower=not upper)
    succeeds(info, "the matrix is not positive definite")
    return x.wrap(factor).astype(dtype)


@implements("linalg.qr")
def qr(a: Any, mode: str = "reduced") -> Any:
    only("mode", mode, "reduced", "complete", "r")
    x, dtype = matrices(a, square=False)
    packed, taus = map(x.wrap, linalg.qr(x.b, x.value))
    return unpack_qr(packed, taus, mode, dtype)


def unpack_qr(packed: Tensor, taus: Tensor, mode: str, dtype: DType) -> Any:
    rows, columns = packed.shape[-2:]
    size = rows if mode == "complete" else min(rows, columns)
    r = triu(packed.slice(-2, 0, size)).astype(dtype)
    if mode == "r":
        return r
    vectors = packed.slice(-1, 0, min(size, columns)).pad(-1, 0, max(size - columns, 0))
    q = packed.wrap(linalg.householder_product(packed.b, vectors.value, taus.value))
    return _RESULTS.QRResult(q.astype(dtype), r)


def check_general(x: Tensor) -> Tensor:
    """For a routine that, unlike LAPACK's, is neither blocked nor threaded."""
    if max(x.shape[-2:]) > _LARGEST_GENERAL:
        raise UnsupportedError(f"this is compiled only for matrices of up to {_LARGEST_GENERAL} rows")
    return x


def _eigen(a: Any, name: str) -> tuple[Tensor, Tensor]:
    x, dtype = matrices(a)
    if not dtype.is_complex:
        raise UnsupportedError(
            f"np.linalg.{name} cannot be compiled for a real matrix, because its type depends on the data",
            fix=f"for a symmetric matrix use `np.linalg.{name}h`; otherwise convert it to complex",
        )
    values, _, vectors, info = linalg.eig(x.b, check_general(x).value, right=name == "eig")
    succeeds(info, "the matrix is not finite, or its eigenvalues did not converge")
    return x.wrap(values).astype(dtype), x.wrap(vectors).astype(dtype)


@implements("linalg.eig")
def eig(a: Any) -> Any:
    return _RESULTS.EigResult(*_eigen(a, "eig"))


@implements("linalg.eigvals")
def eigvals(a: Any) -> Tensor:
    return _eigen(a, "eigvals")[0]


@implements("linalg.eigh")
def eigh(a: Any, UPLO: str = "L") -> Any:
    only("UPLO", UPLO, "L", "U", "l", "u")
    x, dtype = matrices(a)
    vectors, values, info = linalg.eigh(x.b, x.value, lower=UPLO in "Ll")
    succeeds(info, "the eigenvalues did not converge")
    return _RESULTS.EighResult(x.wrap(values).astype(dtype.real), x.wrap(vectors).astype(dtype))


@implements("linalg.eigvalsh")
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    only("UPLO", UPLO, "L", "U", "l", "u")
    x, dtype = matrices(a)
    values, info = linalg.eigenvalues(x.b, x.value, lower=UPLO in "Ll")
    succeeds(info, "the eigenvalues did not converge")
    return x.wrap(values).astype(dtype.real)


@implements("linalg.svdvals")
def svdvals(x: Any, /) -> Tensor:
    a, dtype = matrices(x, square=False)
    values, info = linalg.singular_values(a.b, a.value)
    succeeds(info, "the SVD did not converge")
    return a.wrap(values).astype(dtype.real)


def _whole(a: Any, hermitian: bool) -> Tensor:
    """Of a Hermitian matrix, NumPy reads only the lower triangle."""
    x = inexact(a)
    if not hermitian:
        return x
    _check_shape(x, square=True)
    rows, columns = positions(x.shape, -2), positions(x.shape, -1)
    return t.where(rows == columns, t.real(x).astype(x.dtype), t.where(rows > columns, x, adjoint(x)))


@implements("linalg.svd")
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    if not compute_uv:
        return svdvals(_whole(a, hermitian))
    x, dtype = matrices(_whole(a, hermitian), square=False)
    u, s, vh, info = linalg.svd(x.b, x.value, full_matrices=full_matrices)
    succeeds(info, "the SVD did not converge")
    return _RESULTS.SVDResult(x.wrap(u).astype(dtype), x.wrap(s).astype(dtype.real), x.wrap(vh).astype(dtype))


@implements("linalg.matrix_power")
def matrix_power(a: Any, n: int) -> Tensor:
    x = as_tensor(a)
    _check_shape(x, square=True)
    if operator.index(operands.static(n, "n")) < 0:
        return matrix_power(inv(x), -n)
    if n < 2:
        return x if n else _identity(x)
    root = matrix_power(x, n // 2)
    return matmul(matmul(root, root), x) if n % 2 else matmul(root, root)


# What `np.linalg` reads from the singular values: ranks, pseudo-inverses and least squares.


def _above(values: Tensor, tolerance: Any, relative: bool = True) -> Tensor:
    """Which singular values count, with a tolerance for each matrix."""
    limit = (
        multiply(reduce("maximum", values, -1, initial=0), tolerance) if relative else as_tensor(tolerance)
    )
    return call("greater", values, limit.reshape((*limit.shape, 1)))


def _noise(x: Tensor) -> float:
    return max(x.shape[-2:]) * float(np.finfo(x.dtype.numpy).eps)


@implements("linalg.pinv")
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = ...) -> Tensor:
    if rcond is not None and rtol is not ...:
        raise ValueError("rtol and rcond cannot both be given")
    x = inexact(a)
    u, s, vh = svd(x, full_matrices=False, hermitian=hermitian)
    if rcond is None:
        rcond = 1e-15 if rtol is ... else _noise(x) if rtol is None else rtol
    inverses = t.where(_above(s, rcond), 1 / s, 0)
    return matmul(adjoint(vh), multiply(inverses.reshape((*s.shape, 1)), adjoint(u)))


@implements("linalg.matrix_rank")
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    if tol is not None and rtol is not None:
        raise ValueError("tol and rtol cannot both be given")
    x = inexact(A)
    if x.rank < 2:
        return reduce("logical_or", x).astype(DType.I64)
    tolerance = tol if tol is not None else _noise(x) if rtol is None else rtol
    return count_nonzero(
        _above(svd(x, compute_uv=False, hermitian=hermitian), tolerance, relative=tol is None), -1
    )


def _least_squares(x: Tensor, rhs: Tensor, rcond: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The solution of least norm, the singular values, and which of them count."""
    (rows, columns), width = x.shape, rhs.shape[1]
    if rows >= 2 * (columns + width) and columns:  # A QR factorisation of both leaves a square problem.
        r = qr(t.concatenate([x, rhs], 1), "r").slice(0, 0, columns)
        x, rhs = r.slice(1, 0, columns), r.slice(1, columns, columns + width)
    u, s, vh = svd(x, full_matrices=False)
    limit = as_tensor(rcond, DType.F64)
    counts = _above(s, t.where((limit > 0) & (limit < 1), limit, 2.0**-53))  # LAPACK's default.
    inverses = t.where(counts, 1 / s, 0).reshape((*s.shape, 1))
    return matmul(adjoint(vh), multiply(inverses, matmul(adjoint(u), rhs))), s, counts


@implements("linalg.lstsq")
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    given, known = operands.arrays(inexact(a), inexact(b))
    x, dtype = matrices(given, square=False)
    if x.rank != 2 or known.rank not in (1, 2) or known.shape[0] != x.shape[0]:
        raise BadMatrixError(f"a right-hand side of shape {known.shape} does not fit a matrix of {x.shape}")
    rhs = known.astype(x.dtype).reshape((*known.shape, 1)[:2])
    solution, s, counts = _least_squares(x, rhs, _noise(given) if rcond is None else rcond)
    residuals = operands.full(0, DType.F64, (0,))
    if x.shape[0] > x.shape[1]:
        problem = "the columns are not independent, which would change the shape of lstsq's residuals"
        current().require(counts, Fault.MATRIX, problem, "use `np.linalg.pinv(a) @ b`")
        residuals = squared(rhs - matmul(x, solution)).sum((0,))
    solution = solution.reshape((x.shape[1], *known.shape[1:])).astype(dtype)
    return (
        solution,
        residuals.astype(dtype.real),
        count_nonzero(counts).astype(DType.I32),
        s.astype(dtype.real),
    )


@implements("polyfit")
def polyfit(x: Any, y: Any, deg: int, rcond: Any = None, *, w: Any = None) -> Tensor:
    """As in NumPy, the powers are scaled to unit length, which improves their condition."""
    points, values, order = inexact(x), inexact(y), int(operands.static(deg, "deg")) + 1
    if deg < 0:
        raise ValueError("expected deg >= 0")
    weights = points.like(1).astype(points.dtype.real) if w is None else inexact(w)
    fits = points.rank == 1 and values.rank in (1, 2) and values.shape[:1] == points.shape == weights.shape
    if not fits or 0 in values.shape or points.dtype.is_narrow_float or weights.dtype.is_complex:
        raise TypeError("x and w must be vectors that are as long as y")
    weights = weights.reshape((*weights.shape, 1))
    powers = vander(points, order)
    powers = multiply(powers, weights).astype(powers.dtype)
    rhs = multiply(values.reshape((*values.shape, 1)[:2]), weights).astype(values.dtype)
    scale = t.sqrt(multiply(powers, powers).sum((0,)))
    given, rhs = operands.arrays(divide(powers, scale), rhs)
    matrix, dtype = matrices(given, square=False)
    noise = points.shape[0] * float(np.finfo(points.dtype.numpy).eps)
    solution = _least_squares(matrix, rhs.astype(matrix.dtype), noise if rcond is None else rcond)[0]
    return divide(solution.astype(dtype), scale.reshape((order, 1))).reshape((order, *values.shape[1:]))


# Norms of vectors and matrices.


def _extreme(x: Tensor, axes: Axes, order: float) -> Tensor:
    return reduce("maximum", x, axes, initial=0) if order > 0 else reduce("minimum", x, axes)


def _of_vectors(x: Tensor, axes: Axes, order: Any) -> Tensor:
    if isinstance(order, str):
        raise ValueError(f"{order!r} is not an order for vectors")
    if isinstance(order, Tensor):
        return _of_any_order(x, axes, order.astype(x.dtype.real))
    if order is None or order == 2:
        return t.sqrt(squared(x).sum(axes))
    if abs(order) == math.inf:
        return _extreme(abs(x), axes, order)
    if order == 0:
        return (x != 0).astype(x.dtype.real).sum(axes)
    return call("power", call("power", abs(x), float(order)).sum(axes), 1 / float(order))


def _of_any_order(x: Tensor, axes: Axes, order: Tensor) -> Tensor:
    """A float that is an argument of the compiled function is not known until it is called."""
    result = (abs(x) ** order).sum(axes) ** divide(1, order)
    result = t.where(order == -math.inf, reduce("minimum", abs(x), axes, initial=math.inf), result)
    for special in (0, math.inf):
        result = t.where(order == special, _of_vectors(x, axes, special), result)
    return result


def _of_matrices(x: Tensor, axes: Axes, order: Any) -> Tensor:
    only("ord", order, None, "fro", "f", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
    if order in (None, "fro", "f"):
        return _of_vectors(x, tuple(sorted(axes)), 2)
    x = x.transpose(other_axes(x.rank, axes) + axes)
    last = (x.rank - 2,)
    if order == "nuc":
        return svdvals(x).sum(last)
    lines = svdvals(x) if abs(order) == 2 else reduce("add", abs(x), -2 if abs(order) == 1 else -1)
    return _extreme(lines, last, order)


@implements("linalg.norm")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    a = inexact(x)
    axes = (
        tuple(range(a.rank)) if axis is None else normalize_axis_tuple(operands.static(axis, "axis"), a.rank)
    )
    if len(axes) == 1 or (axis is None and ord is None):
        return kept(_of_vectors(a, axes, ord), a, axes, keepdims)
    if len(axes) != 2:
        raise ValueError(f"a norm is over one axis or two, not {len(axes)}")
    return kept(_of_matrices(a, axes, ord), a, axes, keepdims)


@implements("linalg.vector_norm")
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    a = inexact(x)
    axes = operands.all_axes(axis, a.rank)
    return kept(_of_vectors(a, axes, ord), a, axes, keepdims)


@implements("linalg.matrix_norm")
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    return norm(x, ord, (-2, -1), keepdims)


@implements("linalg.cond")
def cond(x: Any, p: Any = None) -> Tensor:
    only("p", p, None, 2, -2)
    values = svdvals(x)
    if not values.shape[-1]:
        raise ValueError("an empty matrix has no condition number")
    greatest, least = values.at(-1, 0), values.at(-1, values.shape[-1] - 1)
    ratio = least / greatest if p == -2 else greatest / least
    return t.where(t.is_nan(ratio), math.inf, ratio)
