"""Linear algebra as JAX emits it, for the CPU (LAPACK calls) and for the TPU (XLA's own calls)."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pytest

from tensorweld.errors import ShapeError
from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.reference.evaluate import evaluate

jax = pytest.importorskip("jax")
jnp, la, lax_la = jax.numpy, jax.numpy.linalg, jax.lax.linalg

each_platform = pytest.mark.parametrize("platform", ["cpu", "tpu"])


@pytest.fixture(autouse=True)
def double_precision() -> Iterator[None]:
    with jax.enable_x64(True):
        yield


def random(shape: Shape, dtype: Any = np.float32) -> Array:
    real, imaginary = np.random.default_rng(0).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def export(function: Callable[..., Any], platform: str, *arguments: Any) -> str:
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(f"lapack_{x}gesvd_ffi") for x in "sdcz"]
    exporter = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=unchecked)
    return str(exporter(*arguments).mlir_module())


def run(text: str, *arrays: Array) -> Sequence[Array]:
    return evaluate(import_module(parse_module(text), [TensorType.of(array) for array in arrays]), arrays)


def assert_agrees(function: Callable[..., Any], text: str, a: Array) -> None:
    tolerance = 500 * np.finfo(a.dtype).eps
    for got, expected in zip(run(text, a), jax.tree.leaves(jax.jit(function)(a)), strict=True):
        size = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(initial=1)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * size, strict=True)


def gram(a: Any) -> Any:
    return a @ a.conj().mT + jnp.eye(a.shape[-2], dtype=a.dtype)


# Eigenvectors and singular vectors are defined only up to a phase, so these compare what ignores it.
def eigh(a: Any, **options: Any) -> Any:
    values, vectors = la.eigh(a, **options)
    return values, abs(vectors), vectors * jnp.sin(values)[..., None, :] @ vectors.conj().mT


def svd(a: Any, **options: Any) -> Any:
    u, s, vh = lax_la.svd(a, **options)
    k = s.shape[-1]
    return s, u[..., :k] @ vh[..., :k, :], u @ u.conj().mT, vh.conj().mT @ vh


def triangular_solves(a: Any) -> list[Any]:
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
    matrix = a + 4 * jnp.eye(4, dtype=a.dtype)
    every = itertools.product([False, True], repeat=len(names))
    return [lax_la.triangular_solve(matrix, a, **dict(zip(names, flags, strict=True))) for flags in every]


DIFFERENTIABLE: dict[str, Callable[[Any], Any]] = {
    "cholesky": lambda a: la.cholesky(gram(a)),
    "solve": lambda a: la.solve(a, a.mT[..., :2]),
    "inv": la.inv,
    "det": la.det,
    "slogdet": la.slogdet,
    "qr": lambda a: la.qr(a[..., :3]),
    "eigh": eigh,
    "svd": lambda a: svd(a[..., :3], full_matrices=False),
    "singular_values": lambda a: la.svd(a[..., :3, :], compute_uv=False),
    "lstsq": lambda a: la.lstsq(a[0, :, :3], a[1]),
    "pinv": lambda a: la.pinv(a[..., :3, :]),
    "tridiagonal_solve": lambda a: lax_la.tridiagonal_solve(a[:, 0], a[:, 1] + 4, a[:, 2], a),
}
FUNCTIONS = DIFFERENTIABLE | {
    "lu": lambda a: (lax_la.lu(a[..., :3]), lax_la.lu(a[..., :3, :])),
    "complete_qr": lambda a: (la.qr(a[..., :2], mode="complete"), la.qr(a[..., :2, :])),
    "upper_eigh": lambda a: eigh(a, UPLO="U", symmetrize_input=False),
    "full_svd": lambda a: (svd(a[..., :2]), svd(a[..., :2, :])),
    "triangular_solve": triangular_solves,
}


@each_platform
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_agrees_with_jax(name: str, dtype: Any, platform: str) -> None:
    a = random((2, 4, 4), dtype)
    assert_agrees(FUNCTIONS[name], export(FUNCTIONS[name], platform, a), a)


@each_platform
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_agree_with_jax(name: str, platform: str) -> None:
    gradient = jax.grad(lambda a: sum(jnp.sin(x).sum() for x in jax.tree.leaves(DIFFERENTIABLE[name](a))))
    a = random((2, 4, 4), np.float64)
    assert_agrees(gradient, export(gradient, platform, a), a)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 3, 5), (90, 70)])
def test_products_with_reflectors(shape: Shape, dtype: Any) -> None:
    def function(a: Any) -> Any:
        packed, taus = la.qr(a, mode="raw")
        return [
            lax_la.ormqr(packed.mT, taus, a if left else a.mT, left=left, transpose=transpose)
            for left, transpose in itertools.product([False, True], repeat=2)
        ]

    a = random(shape, dtype)
    text = jax.jit(function).lower(a).as_text()
    assert "mqr_ffi" in text
    assert_agrees(function, text, a)


def test_the_qr_algorithm_for_the_svd() -> None:
    def function(a: Any) -> Any:
        return svd(a, algorithm=lax_la.SvdAlgorithm.QR)

    a = random((4, 3), np.complex64)
    text = export(function, "cpu", a)
    assert "lapack_cgesvd_ffi" in text
    assert_agrees(function, text, a)


@each_platform
def test_failures_are_as_in_jax(platform: str) -> None:
    def function(a: Any) -> Any:
        return la.cholesky(a), la.slogdet(a), lax_la.lu(a)

    a = np.stack([np.eye(4), np.ones((4, 4)), -np.eye(4)]).astype(np.float32)
    assert_agrees(function, export(function, platform, a), a)


@pytest.mark.parametrize("name", ["cholesky", "inv", "qr", "eigh", "svd", "singular_values"])
def test_open_dimensions(name: str) -> None:
    shape = jax.export.symbolic_shape("batch, n, n", constraints=["n >= 4"])
    text = export(FUNCTIONS[name], "cpu", jax.ShapeDtypeStruct(shape, np.float32))
    assert_agrees(FUNCTIONS[name], text, random((3, 5, 5)))


def eig(a: Any) -> Any:
    values, *sides = lax_la.eig(a)
    return values, [vectors[..., None, :] * vectors[..., None, :, :].conj() for vectors in sides]


def schur(a: Any) -> Any:
    form, vectors = lax_la.schur(a)
    return abs(form), vectors @ form @ vectors.conj().mT, abs(lax_la.schur(a, compute_schur_vectors=False)[0])


def inverse_iteration(a: Any) -> Any:
    """The second matrix is exactly singular."""
    d = jnp.stack([a[0, 0] + 4, jnp.array([1, 2, 2, 1], a.dtype)])
    x = lax_la.tridiagonal_solve(jnp.ones_like(d), d, jnp.ones_like(d), a, perturb_singular=True)
    return x[0], x[1] / x[1, 0]


GENERAL = {
    "eig": eig,
    "eigvals": lambda a: la.eigvals(a.at[1, 0, 2].set(jnp.inf)),
    "schur": schur,
    "failed_schur": lambda a: lax_la.schur(a.at[:, 0, 2].set(jnp.nan)),
    "hessenberg": lax_la.hessenberg,
    "tridiagonal": lambda a: [lax_la.tridiagonal(a, lower=lower) for lower in (False, True)],
    "pivoted_qr": lambda a: [lax_la.qr(x, pivoting=True) for x in (a[..., :3], a[..., :3, :])],
    "inverse_iteration": inverse_iteration,
}


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("name", GENERAL)
def test_what_only_lapack_has_agrees_with_jax(name: str, dtype: Any) -> None:
    if name == "inverse_iteration" and jax.__version_info__ < (0, 10):
        pytest.skip("JAX has no perturbed solve yet")
    a = random((2, 4, 4), dtype)
    assert_agrees(GENERAL[name], jax.jit(GENERAL[name]).lower(a).as_text(), a)


@pytest.mark.parametrize(
    ("platform", "good", "bad", "message"),
    [
        ("cpu", "uplo = 76", "uplo = 77", r"uplo must be one of 76 \(L\), 85 \(U\), not 77"),
        ("tpu", '"1,1,100', '"yes,1,100', "configuration of @Eigh"),
    ],
)
def test_a_bad_configuration_is_refused(platform: str, good: str, bad: str, message: str) -> None:
    a = random((3, 3))
    with pytest.raises(ShapeError, match=message):
        run(export(la.eigh, platform, a).replace(good, bad), a)


@pytest.mark.parametrize("dtype", [np.int32, np.float64, np.complex64])
@pytest.mark.parametrize("shape", [(9,), (9, 3)])
def test_csr_products(shape: Shape, dtype: Any) -> None:
    """Some rows are empty, at both ends too, and the last entries are padding."""
    from jax.experimental import sparse

    matrix, dense = (9 * random((8, 9), dtype)), 9 * random(shape, dtype)
    matrix[[0, 3, 4, 7]] = matrix[::2, 1::3] = 0
    csr = sparse.BCSR.fromdense(matrix, nse=np.count_nonzero(matrix) + 3)
    arrays = [*map(np.array, (csr.data, csr.indices, csr.indptr)), dense]
    arrays[0][-3:] = 7
    text = jax.jit(lambda *xs: sparse.BCSR(xs[:3], shape=csr.shape) @ xs[3]).lower(*arrays).as_text()
    np.testing.assert_allclose(run(text, *arrays)[0], matrix @ dense, rtol=1e-5)
