"""The factorisations of `np.linalg`. As in NumPy, they are computed in double precision and then rounded."""

import importlib
import math
import operator
from typing import Any

from tensorweld.frontends.numpy.context import as_tensor, current
from tensorweld.frontends.numpy.functions.operands import arrays, inexact, only, positions, scaled, static
from tensorweld.frontends.numpy.functions.products import matmul
from tensorweld.frontends.numpy.functions.registry import implements
from tensorweld.frontends.numpy.functions.selection import diagonal, triu
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.ops.control import BadMatrixError
from tensorweld.ir.types import DType
from tensorweld.library import indexing, linalg
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_shapes, broadcast_to
from tensorweld.library.tensor import Tensor

# NumPy's own classes, which it does not export.
_RESULTS = importlib.import_module("numpy.linalg._linalg")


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


def _succeeds(info: Value, problem: str) -> None:
    current().require(Tensor(current().builder, info) == 0, Fault.MATRIX, problem)


def adjoint(x: Tensor) -> Tensor:
    return t.conj(x).transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _identity(like: Tensor) -> Tensor:
    return (positions(like.shape, -1) == positions(like.shape, -2)).astype(like.dtype)


@implements("linalg.solve")
def solve(a: Any, b: Any) -> Tensor:
    given, known = arrays(inexact(a), inexact(b))
    x, dtype = matrices(given)
    rhs = known.reshape((*known.shape, 1)) if known.rank == 1 else known
    if rhs.rank < 2 or rhs.shape[-2] != x.shape[-1]:
        raise ValueError(f"a right-hand side of shape {known.shape} does not fit matrices of shape {x.shape}")
    batch = broadcast_shapes(x.shape[:-2], rhs.shape[:-2])
    lu = linalg.lu(x.b, x.value)
    _succeeds(lu.info, "the matrix is singular")
    factors = broadcast_to(x.wrap(lu.factors), batch + x.shape[-2:]).value
    rhs = broadcast_to(rhs.astype(x.dtype), batch + rhs.shape[-2:])
    if 0 not in rhs.shape:
        rows = broadcast_to(x.wrap(lu.permutation).reshape((*x.shape[:-1], 1)), rhs.shape)
        halfway = linalg.triangular_solve(
            x.b, factors, indexing.take_along(rhs, rows, rhs.rank - 2).value, unit_diagonal=True
        )
        rhs = x.wrap(linalg.triangular_solve(x.b, factors, halfway, lower=False))
    return (rhs.at(-1, 0) if known.rank == 1 else rhs).astype(dtype)


@implements("linalg.inv")
def inv(a: Any) -> Tensor:
    x, dtype = matrices(a)
    return solve(x, _identity(x)).astype(dtype)


def _pivots(x: Tensor) -> tuple[Tensor, Tensor]:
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
    sign, sizes = _pivots(x)
    size = t.where(sign == 0, -math.inf, t.log(sizes).sum((sizes.rank - 1,)))
    return _RESULTS.SlogdetResult(sign.astype(dtype), size.astype(dtype.real))


@implements("linalg.det")
def det(a: Any) -> Tensor:
    """By way of the logarithm, as in NumPy, so that no partial product overflows."""
    x, dtype = matrices(a)
    sign, size = slogdet(x)
    return scaled(sign, t.exp(size)).astype(dtype)


@implements("linalg.cholesky")
def cholesky(a: Any, /, *, upper: bool = False) -> Tensor:
    x, dtype = matrices(a)
    factor, info = linalg.cholesky(x.b, x.value, lower=not upper)
    _succeeds(info, "the matrix is not positive definite")
    return x.wrap(factor).astype(dtype)


@implements("linalg.qr")
def qr(a: Any, mode: str = "reduced") -> Any:
    only("mode", mode, "reduced", "complete", "r")
    x, dtype = matrices(a, square=False)
    rows, columns = x.shape[-2:]
    size = rows if mode == "complete" else min(rows, columns)
    packed, taus = map(x.wrap, linalg.qr(x.b, x.value))
    r = triu(packed.slice(-2, 0, size)).astype(dtype)
    if mode == "r":
        return r
    vectors = packed.slice(-1, 0, min(size, columns)).pad(-1, 0, max(size - columns, 0))
    return _RESULTS.QRResult(
        x.wrap(linalg.householder_product(x.b, vectors.value, taus.value)).astype(dtype), r
    )


@implements("linalg.eigh")
def eigh(a: Any, UPLO: str = "L") -> Any:
    only("UPLO", UPLO, "L", "U", "l", "u")
    x, dtype = matrices(a)
    vectors, values, info = linalg.eigh(x.b, x.value, lower=UPLO in "Ll")
    _succeeds(info, "the eigenvalues did not converge")
    return _RESULTS.EighResult(x.wrap(values).astype(dtype.real), x.wrap(vectors).astype(dtype))


@implements("linalg.eigvalsh")
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return eigh(a, UPLO).eigenvalues


@implements("linalg.svdvals")
def svdvals(x: Any, /) -> Tensor:
    a, dtype = matrices(x, square=False)
    values, info = linalg.singular_values(a.b, a.value)
    _succeeds(info, "the SVD did not converge")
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
    _succeeds(info, "the SVD did not converge")
    return _RESULTS.SVDResult(x.wrap(u).astype(dtype), x.wrap(s).astype(dtype.real), x.wrap(vh).astype(dtype))


@implements("linalg.matrix_power")
def matrix_power(a: Any, n: int) -> Tensor:
    x = as_tensor(a)
    _check_shape(x, square=True)
    if operator.index(static(n, "n")) < 0:
        return matrix_power(inv(x), -n)
    if n < 2:
        return x if n else _identity(x)
    root = matrix_power(x, n // 2)
    return matmul(matmul(root, root), x) if n % 2 else matmul(root, root)
