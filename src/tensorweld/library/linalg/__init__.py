"""Batched linear algebra in the IR's primitives, real and complex, with LAPACK's conventions.

The last two axes of an operand are a matrix, and any before them are a batch. Floats narrower than
f32 are computed in f32. Every algorithm is a loop, so the op count is bounded whatever the size.
A failure is reported for each matrix, in an i32 `info` that is 0 on success.
"""

from tensorweld.library.linalg.eigen import eig
from tensorweld.library.linalg.factors import apply_reflectors, cholesky, householder_product, lu, qr
from tensorweld.library.linalg.reductions import hessenberg, pivoted_qr, tridiagonal
from tensorweld.library.linalg.schur_form import schur
from tensorweld.library.linalg.solves import Transpose, triangular_solve, tridiagonal_solve
from tensorweld.library.linalg.spectral import eigenvalues, eigh, singular_values, svd
