"""Eigenvalues, Schur forms and the other reductions of general matrices, by residuals and against LAPACK."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import scipy.linalg
from library.running import build, normal
from library.test_linalg_procedures import run_on

from tensorweld.ir.types import Array
from tensorweld.library import linalg
from tensorweld.reference.evaluate import evaluate
from tensorweld.target import AVX2, SSE4, can_run, host_target

# The evaluator runs the library's composition. A CPU has procedures of its own.
WAYS = {"evaluated": None, "compiled": host_target(), "avx2": AVX2, "sse4": SSE4}
CASES = [
    *(("evaluated", n, dtype) for n, dtype in [(1, "f4"), (2, "f8"), (2, "c8"), (5, "f4"), (4, "c16")]),
    ("compiled", 37, "f8"),
    ("avx2", 18, "c8"),
    ("sse4", 3, "f4"),
]
each_case = pytest.mark.parametrize(("how", "n", "dtype"), CASES)


def run(how: str, function: Callable[..., Any], *arrays: Array) -> Any:
    if target := WAYS[how]:
        return run_on(target if can_run(target) else host_target(), function, *arrays)
    return evaluate(build(function, *arrays), arrays)


def awkward(n: int, dtype: Any) -> Array:
    """The first three are ordinary, or are reducible, so that LAPACK's order is clear."""
    limits, dense, other = np.finfo(dtype), normal((n, n), dtype), normal((n, n), dtype, 1)
    grades, shuffle = np.logspace(0, -12, n), np.random.default_rng(0).permutation(n)
    jordan, unitary = np.eye(n, k=1), np.linalg.qr(dense)[0]
    reducible = np.triu(other)
    reducible[1:-2, 1:-2] = dense[1:-2, 1:-2]
    matrices = [
        dense,
        np.tril(dense),
        reducible[shuffle][:, shuffle],
        np.zeros((n, n)),
        np.eye(n),
        np.ones((n, n)),
        np.roll(np.eye(n), 1, 0),  # The usual shifts make no progress.
        jordan,
        jordan.T + np.eye(n),
        jordan + np.eye(n, k=1 - n) * 1e6,
        unitary @ (jordan + np.eye(n)) @ unitary.conj().T,
        jordan - jordan.T,
        np.kron(np.eye(n) + np.eye(n, k=1), [[0, 1], [-1, 0]])[:n, :n],
        dense[:, :2] @ other[:2],
        dense * np.outer(grades, grades),
        dense * np.outer(grades, grades)[::-1, ::-1],
        np.eye(n) + dense * limits.eps,
        dense * (limits.max / (16 * n)),
        dense * (limits.tiny * 2**30),
    ]
    return np.stack(matrices).astype(dtype)


def assert_small(residual: Array, beside: Array, roundings: float = 8) -> None:
    """For each matrix, so many roundings of its largest element for each row."""
    bound = roundings * max(beside.shape[-2:]) * float(np.finfo(beside.dtype).eps)
    size = abs(beside).max(axis=(-1, -2)).astype(float)
    np.testing.assert_array_less(abs(residual).max(axis=(-1, -2)) / np.where(size > 0, size, 1), bound)


def assert_close(got: Array, expected: Array) -> None:
    tolerance = 2000 * np.finfo(got.dtype).eps * abs(expected).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)


def assert_same_spectrum(got: Array, expected: Array) -> None:
    """In a long iteration, rounding can change the order."""
    assert_close(got, expected if len(got) < 10 else expected[abs(got[:, None] - expected).argmin(1)])


@each_case
def test_schur(how: str, n: int, dtype: str) -> None:
    a = awkward(n, dtype)
    form, vectors, values, info = run(how, linalg.schur, a)
    z = vectors.astype(complex)
    assert not info.any()
    assert_small(z @ form @ z.conj().mT - a, a)
    assert_small(z.conj().mT @ z - np.eye(n), vectors.real**0)
    assert not np.tril(form, -1 if a.dtype.kind == "c" else -2).any()
    for t, w in zip(form, values, strict=True):
        np.testing.assert_array_equal(w.real, t.diagonal().real)
        for i in np.flatnonzero(t.diagonal(-1)):
            assert t[i, i] == t[i + 1, i + 1]
            assert np.sign(t[i, i + 1]) == -np.sign(t[i + 1, i])
            assert w[i].imag == -w[i + 1].imag > 0
    for matrix, w in zip(a[:3], values, strict=False):
        gees = scipy.linalg.get_lapack_funcs("gees", [matrix])
        found = gees(lambda *_: None, matrix)[2:-3]
        assert_same_spectrum(w, found[0] + 1j * found[1] if len(found) == 2 else found[0])


@each_case
def test_eig(how: str, n: int, dtype: str) -> None:
    a = awkward(n, dtype)
    grades = 2.0 ** np.linspace(0, 60, n).round()
    others = np.stack([a[0] * grades / grades[:, None], a[0], a[0]]).astype(dtype)
    others[1, -1, 0], others[2, 0, -1] = np.nan, np.inf
    results = run(how, with_values_alone, np.concatenate([others, a]))
    values, left, right, info, alone = (x[3:] for x in results)
    assert not info.any()
    assert_same_spectrum(alone[0], values[0])
    w, u, v = (x.astype(complex) for x in (values, left, right))
    assert_small(a @ v - v * w[:, None], a)
    assert_small(u.conj().mT @ a - w[..., None] * u.conj().mT, a)
    for matrix, found in zip(a[:3], values, strict=False):
        assert_same_spectrum(found, scipy.linalg.eigvals(matrix))
    for vectors in left, right:
        assert_close(np.linalg.norm(vectors, axis=1), np.ones(w.shape))
        assert_close(np.where(vectors.imag == 0, abs(vectors), 0).max(1), abs(vectors).max(1))
        if a.dtype.kind == "f":
            assert not vectors.mT[w.imag == 0].imag.any()
            np.testing.assert_array_equal(vectors.mT[w.imag > 0], vectors.mT[w.imag < 0].conj())

    # Without balancing, the errors would be as large as the eigenvalues.
    scaled, _, vectors, info, alone = (x[:3] for x in results)
    assert_close(scaled[0], values[0][abs(scaled[0][:, None] - values[0]).argmin(1)])
    assert_small(a[0] @ (x := unit(vectors[0] * grades[:, None])) - x * scaled[0], a[0], 100)
    assert info.tolist() == [0, 1, 1]
    assert all(np.isnan(x[1:]).all() for x in (scaled, vectors, alone))


def with_values_alone(b: Any, a: Any) -> list[Any]:
    return [*linalg.eig(b, a, left=True), linalg.eig(b, a, right=False).values]


def unit(columns: Array) -> Array:
    return columns / np.linalg.norm(columns, axis=0)


@pytest.mark.parametrize("how", ["evaluated", "compiled"])
def test_a_bulge_that_underflows_does_not_stop_the_iteration(how: str) -> None:
    a = np.array([[-1e-147, -4e-26, -1e-22], [-4e-257, 0, -3e83], [0, 2e71, 0]])
    *_, values, info = run(how, linalg.schur, a)
    assert info == 0
    assert_close(np.sort(values.imag), np.array([-1, 0, 1]) * 6e154**0.5)


@each_case
def test_hessenberg(how: str, n: int, dtype: str) -> None:
    a = awkward(n, dtype)
    packed, taus = run(how, linalg.hessenberg, a)
    q = np.stack([product(p[1:], t, n - 1) for p, t in zip(packed, taus, strict=True)])
    q = np.pad(q, ((0, 0), (1, 0), (1, 0)))
    q[:, 0, 0] = 1
    assert_small(q @ np.triu(packed, -1) @ q.conj().mT - a, a)
    if n > 1:
        expected = scipy.linalg.get_lapack_funcs("gehrd", [a])(a[0])
        assert_close(packed[0], expected[0])
        assert_close(taus[0], expected[1])


def product(packed: Array, taus: Array, n: int) -> Array:
    q = np.eye(n, dtype=complex)
    for v, tau in zip((np.tril(packed, -1) + np.eye(*packed.shape)).T, taus, strict=False):
        q -= tau * np.outer(q @ v, v.conj())
    return q


@each_case
@pytest.mark.parametrize("is_tall", [False, True])
def test_pivoted_qr(how: str, n: int, dtype: str, is_tall: bool) -> None:
    a = awkward(n + 2, dtype)
    a = np.ascontiguousarray(a[:, :, :n] if is_tall else a[:, :n])
    leading = np.zeros(a.shape[::2], np.int32)
    packed, order, taus = run(how, linalg.pivoted_qr, a, leading)
    q = np.stack([product(p, t, len(p)) for p, t in zip(packed, taus, strict=True)])
    assert_small(q @ np.triu(packed) - np.take_along_axis(a, order[:, None], 2), a)
    pivots = abs(packed.diagonal(0, 1, 2))
    assert np.all(pivots[:, 1:] <= pivots[:, :-1] * 1.001)
    expected = scipy.linalg.get_lapack_funcs("geqp3", [a])(a[0])
    for got, wanted in zip((packed, order + 1.0, taus), expected, strict=False):
        assert_close(got[0], wanted)


def test_large_matrices_are_split_into_tasks() -> None:
    def both(b: Any, a: Any, leading: Any) -> list[Any]:
        return [*linalg.schur(b, a)[:2], linalg.pivoted_qr(b, a, leading).packed]

    a = normal((333, 333), "f8")
    form, z, packed = run("compiled", both, a, np.zeros(333, np.int32))
    assert_small(z @ form @ z.T - a, a)
    assert_close(np.triu(packed), scipy.linalg.qr(a, pivoting=True)[1])


@pytest.mark.parametrize("how", ["evaluated", "compiled"])
def test_marked_columns_lead_a_pivoted_qr(how: str) -> None:
    a, leading = normal((5, 5), "f8") * [1, 10, 0.1, 100, 0.01], np.array([0, 0, 7, 0, 1], np.int32)
    assert run(how, linalg.pivoted_qr, a, leading)[1].tolist() == [2, 4, 3, 1, 0]


@pytest.mark.parametrize("function", [linalg.eig, linalg.schur, linalg.hessenberg, linalg.tridiagonal])
@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3)])
def test_empty_matrices(function: Any, shape: tuple[int, ...]) -> None:
    a = np.zeros(shape, np.float32)
    assert not any(x.any() for x in run("evaluated", function, a))
