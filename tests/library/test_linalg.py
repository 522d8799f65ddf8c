"""Linear algebra, by its residuals and against LAPACK."""

import itertools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
from compiling import compile_graph

from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.library import linalg
from tensorweld.library.loops import UNBLOCKED
from tensorweld.passes.rewrite import expand_composites
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options

DTYPES = [np.float32, np.float64, np.complex64, np.complex128]
BLOCKED = UNBLOCKED + 6
SQUARES = [(1, 1), (2, 2), (2, 3, 5, 5)]
RECTANGLES = [*SQUARES, (2, 7, 4), (2, 4, 7), (5, 1), (1, 5)]
LARGE = [(2, BLOCKED, BLOCKED), (BLOCKED + 40, BLOCKED), (BLOCKED, BLOCKED + 40)]

each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def build(function: Callable[..., Any], *arrays: Array, **options: Any) -> Graph:
    b = Builder()
    results = function(b, *(b.parameter(TensorType.of(array)) for array in arrays), **options)
    return b.finish([results] if isinstance(results, Value) else results)


def run(function: Callable[..., Any], *arrays: Array, **options: Any) -> list[Array]:
    return list(evaluate(build(function, *arrays, **options), arrays))


def run_compiled(function: Callable[..., Any], a: Array) -> list[Array]:
    return list(compile_graph(build(function, a), Options(threads=2)).call(a))


def random(shape: Shape, dtype: Any, seed: int = 0) -> Array:
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def wide(a: Array) -> Array:
    return a.astype(np.complex128)


def adjoint(a: Array) -> Array:
    return a.conj().swapaxes(-1, -2)


def positive_definite(shape: Shape, dtype: Any) -> Array:
    a = random(shape, dtype)
    return (a @ adjoint(a) + np.eye(shape[-1])).astype(dtype)


def awkward(n: int, dtype: Any) -> Array:
    """A stack of symmetric matrices that are singular, graded, clustered or near the ends of the range."""
    limits = np.finfo(dtype)
    dense = random((n, n), dtype)
    dense = dense + adjoint(dense)
    grades = np.logspace(0, -12, n)
    neighbours = np.eye(n, k=1) + np.eye(n, k=-1)
    matrices = [
        np.zeros((n, n)),
        np.eye(n),
        np.eye(n)[::-1],
        np.ones((n, n)),
        dense[:, :2] @ adjoint(dense[:, :2]),
        dense * np.outer(grades, grades),
        dense * np.outer(grades, grades)[::-1, ::-1],
        neighbours,
        neighbours + np.diag(abs(np.arange(n) - n // 2)),
        np.eye(n) + dense * limits.eps,
        dense * (limits.max / (16 * n)),
        dense * (limits.tiny * 16),
    ]
    return np.stack(matrices).astype(dtype)


def assert_near(got: Array, expected: Array, dtype: Any, roundings: float = 4) -> None:
    """Each matrix is right to so many roundings of its largest element, for each row or column."""
    assert got.shape == expected.shape
    size = abs(wide(expected)).max(axis=(-1, -2), keepdims=True)
    bound = roundings * max(got.shape[-2:]) * float(np.finfo(dtype).eps) * size
    assert np.all(abs(wide(got) - wide(expected)) <= bound)


def assert_orthonormal(q: Array) -> None:
    gram = adjoint(wide(q)) @ wide(q)
    assert_near(gram, np.broadcast_to(np.eye(q.shape[-1]), gram.shape), q.dtype)


def each_matrix(a: Array) -> list[Shape]:
    return list(np.ndindex(a.shape[:-2]))


@each_dtype
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("shape", [*SQUARES, LARGE[0]])
def test_cholesky_reads_one_triangle(shape: Shape, lower: bool, dtype: Any) -> None:
    a = positive_definite(shape, dtype)
    used = np.tri(shape[-1], dtype=bool)
    factor, info = run(linalg.cholesky, np.where(used if lower else used.T, a, np.nan), lower=lower)
    assert not info.any()
    assert_near(factor, np.linalg.cholesky(wide(a), upper=not lower), dtype)


@pytest.mark.parametrize("n", [4, BLOCKED])
def test_cholesky_fails_only_for_the_indefinite_matrix(n: int) -> None:
    a = positive_definite((3, n, n), np.float32)
    a[1, n - 2, n - 2] = -1
    a[2] = 0
    factor, info = run(linalg.cholesky, a)
    assert info.tolist() == [0, n - 1, 1]
    assert np.isfinite(factor[0]).all()
    assert np.isnan(factor[1:]).all()


@pytest.mark.parametrize(("n", "dtype"), [(1, np.float64), (5, np.complex64), (BLOCKED, np.float32)])
@pytest.mark.parametrize("transpose", list(linalg.Transpose))
def test_triangular_solve_with_every_attribute(transpose: linalg.Transpose, n: int, dtype: Any) -> None:
    full = random((2, n, n), dtype) / n + 2 * np.eye(n, dtype=dtype)
    for left_side, lower, unit in itertools.product([True, False], repeat=3):
        used = np.tri(n, k=-unit, dtype=bool)
        used = used if lower else used.T
        rhs = random((2, n, 3) if left_side else (2, 3, n), dtype, seed=1)
        options = {"left_side": left_side, "lower": lower, "unit_diagonal": unit, "transpose": transpose}
        (x,) = run(linalg.triangular_solve, np.where(used, full, np.nan), rhs, **options)
        a = np.where(used, full, 0) + unit * np.eye(n)
        a = {"NONE": a, "TRANSPOSE": a.swapaxes(1, 2), "ADJOINT": adjoint(a)}[transpose.name]
        assert_near(a @ x if left_side else x @ a, rhs, dtype)


@pytest.mark.parametrize("n", [3, BLOCKED])
def test_a_zero_on_the_diagonal_spoils_no_earlier_row(n: int) -> None:
    a = np.eye(n, dtype=np.float32)
    a[-1, -1] = 0
    (x,) = run(linalg.triangular_solve, a, np.ones((n, 1), np.float32))
    assert x.ravel().tolist() == [1] * (n - 1) + [np.inf]


def check_lu(a: Array, run: Any = run) -> list[Array]:
    factors, _, permutation, _ = results = run(linalg.lu, a)
    k = min(a.shape[-2:])
    lower = np.tril(wide(factors), -1)[..., :k] + np.eye(a.shape[-2], k)
    permuted = np.take_along_axis(a, permutation[..., None], axis=-2)
    assert_near(lower @ np.triu(factors)[..., :k, :], permuted, a.dtype)
    return results


@each_dtype
@pytest.mark.parametrize("shape", RECTANGLES + LARGE)
def test_lu_pivots_as_lapack_does(shape: Shape, dtype: Any) -> None:
    a = random(shape, dtype)
    _, pivots, _, info = check_lu(a)
    assert not info.any()
    for i in each_matrix(a):
        np.testing.assert_array_equal(pivots[i], scipy.linalg.lu_factor(a[i])[1])


@pytest.mark.parametrize("n", [4, BLOCKED])
def test_lu_goes_on_past_a_zero_pivot(n: int) -> None:
    a = random((2, n, n), np.float32)
    a[1, :, 2] = 0
    assert check_lu(a)[3].tolist() == [0, 3]


@pytest.mark.parametrize("shape", [(4, 4), (BLOCKED, BLOCKED + 1)])
def test_lu_of_nan_still_gives_a_permutation(shape: Shape) -> None:
    factors, _, permutation, _ = run(linalg.lu, np.full(shape, np.nan, np.float32))
    assert np.isnan(factors).all()
    assert sorted(permutation) == list(range(shape[0]))


def check_qr(a: Array, run: Any = run) -> list[Array]:
    packed, taus = run(linalg.qr, a)
    m, k = a.shape[-2], taus.shape[-1]
    square = np.zeros((*a.shape[:-1], m), a.dtype)
    square[..., :k] = packed[..., :k]
    (q,) = run(linalg.householder_product, square, taus)
    assert_orthonormal(q)
    assert_near(wide(q) @ np.triu(packed), a, a.dtype)
    assert_near(run(linalg.householder_product, packed[..., :k], taus)[0], q[..., :k], a.dtype)
    return [packed, taus]


@each_dtype
@pytest.mark.parametrize("shape", RECTANGLES + LARGE)
def test_qr_has_lapacks_reflectors(shape: Shape, dtype: Any) -> None:
    a = random(shape, dtype)
    packed, taus = check_qr(a)
    for i in each_matrix(a):
        expected_packed, expected_taus = scipy.linalg.qr(a[i], mode="raw")[0]
        assert_near(packed[i], expected_packed, dtype)
        assert_near(taus[i][None], expected_taus[None], dtype)


def test_qr_leaves_a_triangular_matrix_alone() -> None:
    a = np.triu(random((4, 4), np.float32))
    packed, taus = run(linalg.qr, a)
    np.testing.assert_array_equal(packed, a)
    assert not taus.any()


def check_eigh(a: Array, lower: bool = True) -> None:
    used = np.tri(a.shape[-1], dtype=bool)
    vectors, values, info = run(linalg.eigh, np.where(used if lower else used.T, a, np.nan), lower=lower)
    assert not info.any()
    assert_orthonormal(vectors)
    assert_near(wide(vectors) * values[..., None, :] @ adjoint(vectors), a, a.dtype)
    assert_near(values[..., None], np.linalg.eigvalsh(wide(a))[..., None], a.dtype)


@each_dtype
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("shape", SQUARES)
def test_eigh(shape: Shape, lower: bool, dtype: Any) -> None:
    a = random(shape, dtype)
    a = a + adjoint(a)
    check_eigh(a, lower)
    np.testing.assert_array_equal(
        run(linalg.eigenvalues, a, lower=lower)[0], run(linalg.eigh, a, lower=lower)[1]
    )


def test_unsorted_eigh_keeps_diagonal_blocks_apart() -> None:
    block = random((3, 3), np.float64)
    block = block + block.T
    vectors, values, _ = run(linalg.eigh, scipy.linalg.block_diag(block, np.zeros((2, 2))), sort=False)
    assert_near(vectors[:3, :3] * values[:3] @ vectors[:3, :3].T, block, np.float64)
    np.testing.assert_array_equal(vectors[3:], np.eye(5)[3:])


def check_svd(a: Array, full_matrices: bool = True) -> None:
    u, s, vh, info = run(linalg.svd, a, full_matrices=full_matrices)
    expected = np.linalg.svd(wide(a), full_matrices=full_matrices)
    assert not info.any()
    assert (u.shape, vh.shape) == (expected.U.shape, expected.Vh.shape)
    assert_orthonormal(u)
    assert_orthonormal(adjoint(vh))
    k = s.shape[-1]
    assert_near(wide(u[..., :k]) * s[..., None, :] @ vh[..., :k, :], a, a.dtype)
    assert_near(s[..., None], expected.S[..., None], a.dtype)
    np.testing.assert_array_equal(run(linalg.singular_values, a)[0], s)


@each_dtype
@pytest.mark.parametrize("full_matrices", [True, False])
@pytest.mark.parametrize("shape", RECTANGLES)
def test_svd(shape: Shape, full_matrices: bool, dtype: Any) -> None:
    check_svd(random(shape, dtype), full_matrices)


@each_dtype
def test_svd_with_zeros_anywhere_on_a_bidiagonal(dtype: Any) -> None:
    kept = np.array(list(itertools.product([0, 1], repeat=5)))
    band = random((32, 5, 5), dtype) * (np.eye(5) * kept[:, None] + np.eye(5, k=1))
    check_svd(band.astype(dtype))


@each_dtype
@pytest.mark.parametrize("check", [check_lu, check_qr, check_eigh, check_svd])
def test_awkward_matrices(check: Callable[[Array], object], dtype: Any) -> None:
    check(awkward(7, dtype))


@pytest.mark.parametrize("function", [linalg.eigh, linalg.svd, linalg.singular_values])
def test_a_matrix_that_is_not_finite_fails_alone(function: Callable[..., Any]) -> None:
    a = random((3, 4, 4), np.float32)
    a[0, 2, 1], a[2, 3, 3] = np.nan, np.inf
    *results, info = run(function, a)
    assert info.tolist() == [1, 0, 1]
    for result, alone in zip(results, run(function, a[1]), strict=False):
        assert np.isnan(result[::2]).all()
        np.testing.assert_allclose(result[1], alone, atol=1e-5)


@each_dtype
@pytest.mark.parametrize("n", [1, 2, 9])
def test_tridiagonal_solve_pivots(n: int, dtype: Any) -> None:
    below, diagonal, above = random((3, 2, n), dtype)
    if n > 1:
        diagonal[:, 0] = 0
    below[:, 0] = above[:, -1] = np.nan
    rhs = random((2, n, 3), dtype, seed=1)
    *_, x, info = run(linalg.tridiagonal_solve, below, diagonal, above, rhs)
    assert not info.any()
    for i in range(2):
        a = np.diag(below[i, 1:], -1) + np.diag(diagonal[i]) + np.diag(above[i, :-1], 1)
        assert_near(x[i], np.linalg.solve(wide(a), rhs[i]), dtype, roundings=np.linalg.cond(a) + 1)


def test_a_singular_tridiagonal_matrix_is_reported() -> None:
    ones = np.ones(2, np.float32)
    *_, x, info = run(linalg.tridiagonal_solve, ones, ones, ones, ones[:, None])
    assert info == 2
    assert np.isnan(x).all()


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_matrices(shape: Shape) -> None:
    a = np.zeros(shape, np.complex64)
    *batch, m, n = shape
    for full_matrices in (True, False):
        results = run(linalg.svd, a, full_matrices=full_matrices)
        for got, expected in zip(results, np.linalg.svd(a, full_matrices), strict=False):
            np.testing.assert_array_equal(got, expected, strict=True)
    assert run(linalg.singular_values, a)[0].shape == run(linalg.qr, a)[1].shape == (*batch, min(m, n))
    np.testing.assert_array_equal(run(linalg.lu, a)[2], np.broadcast_to(np.arange(m), (*batch, m)))
    square, band = np.ones((*batch, m, m), a.dtype), np.ones((*batch, m), a.dtype)
    assert run(linalg.triangular_solve, square, a)[0].shape == shape
    assert run(linalg.tridiagonal_solve, band, band, band, a).pop(3).shape == shape
    assert run(linalg.cholesky, square)[0].shape == run(linalg.eigh, square)[0].shape == square.shape
    (q,) = run(linalg.householder_product, square, band[..., :0])
    np.testing.assert_array_equal(q, np.broadcast_to(np.eye(m), square.shape))


FACTORISATIONS = [linalg.cholesky, linalg.lu, linalg.qr, linalg.eigh, linalg.svd]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("function", FACTORISATIONS)
def test_narrow_floats_are_rounded_once(function: Callable[..., Any], dtype: Any) -> None:
    a = positive_definite((4, 4), np.float32).astype(dtype)
    expected = run(function, a.astype(np.float32))[0].astype(dtype)
    np.testing.assert_array_equal(run(function, a)[0], expected, strict=True)


@pytest.mark.parametrize("function", FACTORISATIONS)
def test_generated_code_agrees(function: Callable[..., Any]) -> None:
    a = positive_definite((3, 6, 6), np.complex128)
    for got, expected in zip(run_compiled(function, a), run(function, a), strict=True):
        # One sweep more or less can change a vector's sign.
        np.testing.assert_allclose(abs(got), abs(expected), rtol=0, atol=1e-9, strict=True)


@pytest.mark.parametrize("function", FACTORISATIONS)
def test_the_op_count_does_not_grow_with_the_size(function: Callable[..., Any]) -> None:
    graphs = [expand_composites(build(function, np.empty((n, n), np.float32))) for n in (100, 1000)]
    small, large = (sum(len(region.nodes) for region in graph.walk()) for graph in graphs)
    assert small == large


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "message"),
    [
        (linalg.cholesky, [(2, 3)], np.float32, "needs square matrices"),
        (linalg.lu, [(3,)], np.float32, "needs matrices of floats"),
        (linalg.qr, [(3, 3)], np.int32, "needs matrices of floats"),
        (linalg.triangular_solve, [(3, 3), (2, 3)], np.float32, "on the left"),
        (linalg.householder_product, [(3, 2), (3,)], np.float32, "do not fit the taus"),
        (linalg.tridiagonal_solve, [(2,), (3,), (2,), (3, 1)], np.float32, "the diagonals"),
    ],
)
def test_operands_that_do_not_fit(
    function: Callable[..., Any], shapes: list[Shape], dtype: Any, message: str
) -> None:
    with pytest.raises(ShapeError, match=message):
        build(function, *(np.zeros(shape, dtype) for shape in shapes))
