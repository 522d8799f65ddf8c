"""What `np.linalg` reads from the singular values: ranks, pseudo-inverses and least squares."""

from typing import Any

import numpy as np

from tensorweld.frontends.numpy.context import as_tensor, current
from tensorweld.frontends.numpy.functions.linalg import adjoint, matrices, svd
from tensorweld.frontends.numpy.functions.operands import arrays, full, inexact
from tensorweld.frontends.numpy.functions.products import matmul
from tensorweld.frontends.numpy.functions.reductions import count_nonzero, reduce
from tensorweld.frontends.numpy.functions.registry import implements
from tensorweld.frontends.numpy.functions.ufuncs import call, multiply
from tensorweld.ir.ops import Fault
from tensorweld.ir.ops.control import BadMatrixError
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.linalg.scaling import squared
from tensorweld.library.tensor import Tensor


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


@implements("linalg.lstsq")
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    given, known = arrays(inexact(a), inexact(b))
    x, dtype = matrices(given, square=False)
    if x.rank != 2 or known.rank not in (1, 2) or known.shape[0] != x.shape[0]:
        raise BadMatrixError(f"a right-hand side of shape {known.shape} does not fit a matrix of {x.shape}")
    rhs = known.astype(x.dtype).reshape((*known.shape, 1)[:2])
    u, s, vh = svd(x, full_matrices=False)
    limit = as_tensor(_noise(given) if rcond is None else rcond, DType.F64)
    counts = _above(s, t.where((limit > 0) & (limit < 1), limit, 2.0**-53))  # LAPACK's default.
    inverses = t.where(counts, 1 / s, 0).reshape((*s.shape, 1))
    solution = matmul(adjoint(vh), multiply(inverses, matmul(adjoint(u), rhs)))
    residuals = full(0, DType.F64, (0,))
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
