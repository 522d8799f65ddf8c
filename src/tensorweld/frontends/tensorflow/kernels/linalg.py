"""Rules for products, transforms and factorisations.

XLA solves by QR, which never finds a matrix singular, and its SVD loses small values. These rules reach our
own factorisations instead, through the custom calls that the StableHLO front end knows.
"""

from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import tensorflow as tf

from tensorweld.frontends.tensorflow.kernels.site import (
    Rules,
    Site,
    as_xla,
    custom_call,
    each,
    if_moderate,
    is_empty,
    shape_of,
    where,
)
from tensorweld.ir.ops import Fault

_SAME_PRODUCTS: Final = """
    BatchMatMul BatchMatMulV2 BatchMatMulV3 Cholesky Einsum FFT FFT2D FFT3D IFFT IFFT2D IFFT3D IRFFT IRFFT2D
    IRFFT3D MatMul MatrixTriangularSolve RFFT RFFT2D RFFT3D TridiagonalMatMul TridiagonalSolve
"""
_LAPACK_LETTERS: Final = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_NOISE: Final = 4  # A pivot of so few rounding errors may be exactly zero to TensorFlow.


def _call(target: str, a: Any, results: Sequence[tuple[Any, Sequence[int]]], options: str = "") -> list[Any]:
    """`results` have the dtype of each, and the shape that it has for one matrix."""
    return custom_call(target, a, [(dtype, [*a.shape[:-2], *shape]) for dtype, shape in results], options)


def _lu(a: Any) -> list[Any]:
    """The factors, the row that each step swapped in, and the order of the rows."""
    size = shape_of(a)[-1]
    return _call("LuDecomposition", a, [(a.dtype, [size, size]), (tf.int32, [size]), (tf.int32, [size])])


def _solve(site: Site, a: Any, right: Any) -> Any:
    shape = shape_of(a)
    factors, _, order = _lu(tf.linalg.adjoint(a) if site.attribute("adjoint") else a)
    sizes = tf.abs(factors)
    lower = tf.linalg.band_part(sizes, -1, 0) - tf.linalg.band_part(sizes, 0, 0)
    cancelled = tf.reduce_sum(lower * tf.linalg.matrix_transpose(sizes), -1)
    noise = _NOISE * np.finfo(a.dtype.as_numpy_dtype).eps * cancelled
    site.require((tf.linalg.diag_part(sizes) > noise) | is_empty(right), "a matrix is singular", Fault.MATRIX)
    unit = tf.linalg.set_diag(factors, tf.ones(shape[:-1], a.dtype))
    halfway = tf.linalg.triangular_solve(unit, tf.gather(right, order, axis=-2, batch_dims=len(shape) - 2))
    return tf.linalg.triangular_solve(factors, halfway, lower=False)


def _inverse(site: Site, a: Any) -> Any:
    *batch, size, _ = shape_of(a)
    return _solve(site, a, tf.eye(size, batch_shape=batch or None, dtype=a.dtype))


def _signed_pivots(a: Any) -> Any:
    """Their product is the determinant."""
    factors, swaps, _ = _lu(a)
    pivots = tf.linalg.diag_part(factors)
    return tf.where(tf.equal(swaps, tf.range(a.shape[-1])), pivots, -pivots)


def _log_determinant(site: Site, a: Any) -> Any:
    pivots = _signed_pivots(a)
    site.assume(tf.math.is_finite(tf.abs(pivots)), "a matrix is not finite")
    logarithm = tf.reduce_sum(tf.math.log(tf.abs(pivots)), -1)
    return tf.reduce_prod(tf.sign(pivots), -1) + 0, tf.cast(logarithm, a.dtype)


def _singular_values(site: Site, a: Any) -> Any:
    m, n = shape_of(a)[-2:]
    if a.dtype.is_complex:
        site.assume(tf.math.is_finite(tf.abs(a)), "a matrix is not finite")
    k, is_full = min(m, n), site.attribute("full_matrices")
    mode = "N" if not site.attribute("compute_uv") else "A" if is_full else "S"
    vectors = [(a.dtype, [m, m if is_full else k]), (a.dtype, [n if is_full else k, n])]
    results = [(a.dtype, [m, n]), (a.dtype.real_dtype, [k]), *vectors, (tf.int32, [])]
    target = f"lapack_{_LAPACK_LETTERS[a.dtype.name]}gesdd_ffi"
    _, values, left, right, _ = _call(target, a, results, f"{{mode = {ord(mode)} : ui8}}")
    return tf.cast(values, a.dtype), *_if_wanted(site, "compute_uv", left, tf.linalg.adjoint(right))


def _eigenvalues(site: Site, a: Any) -> Any:
    size = shape_of(a)[-1]
    site.require(
        tf.math.is_finite(tf.linalg.band_part(tf.abs(a), -1, 0)), "a matrix is not finite", Fault.MATRIX
    )
    lower_and_sorted = "1,1,100,1e-6"
    vectors, values = _call(
        "Eigh", a, [(a.dtype, [size, size]), (a.dtype.real_dtype, [size])], lower_and_sorted
    )
    return tf.cast(values, a.dtype), *_if_wanted(site, "compute_v", vectors)


def _if_wanted(site: Site, attribute: str, *vectors: Any) -> list[Any]:
    return [x if site.attribute(attribute) else tf.zeros([0], x.dtype) for x in vectors]


RULES: Rules = {
    **each(_SAME_PRODUCTS, as_xla),
    "LogMatrixDeterminant": _log_determinant,
    "MatrixDeterminant": lambda site, a: tf.reduce_prod(_signed_pivots(a), -1),
    "MatrixInverse": _inverse,
    "MatrixSolve": _solve,
    "Qr": lambda site, a: if_moderate(site, where(tf.equal(a, 0), 0, a)),  # A zero's sign picks a reflection.
    "SelfAdjointEigV2": _eigenvalues,
    "SparseMatMul": if_moderate,
    "Svd": _singular_values,
}
