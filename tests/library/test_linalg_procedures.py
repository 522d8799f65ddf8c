"""The CPU's own routines for factorisations, between guard pages and with their tasks run backwards."""

import itertools
import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
from compiling import compile_graph
from fuzz.guarded import THREADS, Guarded
from library import test_linalg as checks
from library.test_linalg import adjoint, assert_near, awkward, build, positive_definite, random, wide

import tensorweld as tw
from tensorweld.backends.cpu.compiler import build_module, generate, prepare
from tensorweld.codegen.statements import print_loops
from tensorweld.ir import ops
from tensorweld.library import linalg
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.target import AVX2, SSE4, can_run, host_target


def run_on(target, function, *arrays, **options):
    graph = build(function, *arrays, **options)
    guarded = Guarded(build_module(graph, target, Options(threads=THREADS)))
    case = partial(SimpleNamespace, graph=graph, inputs=arrays, sizes={}, symbols=())
    first, second = (guarded.run(case(guard_start=guard_start)) for guard_start in (False, True))
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]
    return first


run = partial(run_on, host_target())
each_target = pytest.mark.parametrize(
    ("target", "dtype", "n"),
    [
        (host_target(), np.float64, 171),
        (host_target(), np.complex64, 45),
        (AVX2 if can_run(AVX2) else host_target(), np.float32, 70),
        (SSE4 if can_run(SSE4) else host_target(), np.complex128, 33),
    ],
    ids=["f64", "c64", "f32-avx2", "c128-sse4"],
)


@each_target
def test_cholesky(target, dtype, n):
    a = positive_definite((3, n, n), dtype)
    a[1, n - 2, n - 2] = -1
    factor, info = run_on(target, linalg.cholesky, np.where(np.tri(n, dtype=bool), a, np.nan))
    assert info.tolist() == [0, n - 1, 0]
    assert np.isnan(factor[1]).all()
    assert_near(factor[::2], np.linalg.cholesky(wide(a[::2])), dtype)


@pytest.mark.parametrize(("dtype", "columns"), [(np.float64, 150), (np.complex64, 1)])
def test_triangular_solve_with_every_attribute(dtype, columns):
    n = 43
    full, rhs = random((n, n), dtype) / n + 2 * np.eye(n, dtype=dtype), random((n, columns), dtype, seed=1)
    cases = list(itertools.product([True, False], [True, False], linalg.Transpose))
    used = [np.tri(n, k=-unit, dtype=bool).transpose((0, 1) if lower else (1, 0)) for lower, unit, _ in cases]

    def solve_all(b, rhs, *matrices):
        return [
            linalg.triangular_solve(b, a, rhs, lower=lower, unit_diagonal=unit, transpose=transpose)
            for a, (lower, unit, transpose) in zip(matrices, cases, strict=True)
        ]

    solutions = run(solve_all, rhs, *(np.where(mask, full, np.nan) for mask in used))
    for x, mask, (_, unit, transpose) in zip(solutions, used, cases, strict=True):
        a = np.where(mask, full, 0) + unit * np.eye(n)
        assert_near({"NONE": a, "TRANSPOSE": a.T, "ADJOINT": adjoint(a)}[transpose.name] @ x, rhs, dtype)


def test_a_zero_on_the_diagonal_spoils_no_earlier_row():
    a = np.diag(np.arange(21, dtype=np.float32) < 20).astype(np.float32)
    assert run(linalg.triangular_solve, a, np.ones((21, 1), np.float32))[0].ravel().tolist() == [1] * 20 + [
        np.inf
    ]


@each_target
def test_lu_pivots_as_lapack_does(target, dtype, n):
    a = random((2, n, n + (13 if n % 2 else -13)), dtype)
    a[1, :, 11] = 0
    _, pivots, _, info = checks.check_lu(a, partial(run_on, target))
    assert info.tolist() == [0, 12]
    np.testing.assert_array_equal(pivots[0], scipy.linalg.lu_factor(a[0])[1])


def test_lu_of_nan_still_gives_a_permutation():
    factors, _, permutation, _ = run(linalg.lu, np.full((37, 37), np.nan, np.float32))
    assert np.isnan(factors).all()
    assert sorted(permutation) == list(range(37))


@each_target
def test_qr_has_lapacks_reflectors(target, dtype, n):
    a = random((n, n + (13 if n % 2 else -13)), dtype)
    packed, taus = checks.check_qr(a, partial(run_on, target))
    expected_packed, expected_taus = scipy.linalg.qr(a, mode="raw")[0]
    assert_near(packed, expected_packed, dtype)
    assert_near(taus[None], expected_taus[None], dtype)


@pytest.mark.parametrize("inverse", [True, False])
def test_applying_reflectors(inverse):
    a, c = random((50, 41), np.complex128), random((50, 7), np.complex128, seed=1)
    (packed, taus), q = scipy.linalg.qr(a, mode="raw")[0], scipy.linalg.qr(a)[0]
    (product,) = run(
        linalg.apply_reflectors, np.ascontiguousarray(packed), taus, c, left=True, inverse=inverse
    )
    assert_near(product, (adjoint(q) if inverse else q) @ c, a.dtype)


def hard(n, dtype):
    """Besides the awkward matrices, tridiagonal ones whose values cluster or which nearly fall apart."""
    draw, middle = np.random.default_rng(n), abs(np.arange(n) % 21 - 10.0)
    bands = [
        (middle, np.where(np.arange(1, n) % 21, 1, 1e-9)),
        (np.ones(n), np.logspace(0, -20, n - 1)),
        (draw.integers(0, 2, n), draw.integers(0, 2, n - 1)),
        *(
            (draw.normal(size=n) * 10.0 ** draw.integers(-k, 1, n), 10.0 ** draw.integers(-k, 1, n - 1))
            for k in (8, 18)
        ),
    ]
    more = [np.diag(d) + np.diag(e, 1) + np.diag(e, -1) for d, e in bands]
    return np.concatenate([awkward(n, dtype), np.stack(more).astype(dtype)])


def assert_decomposes(a, left, values, right, expected_values):
    """To one rounding of the matrix's norm for each row."""
    checks.assert_orthonormal(left)
    checks.assert_orthonormal(adjoint(right))
    bound = a.shape[-1] * float(np.finfo(a.dtype).eps) * abs(expected_values).max(-1)
    assert np.all(abs(values - expected_values).max(-1) <= bound)
    product = wide(left[..., : a.shape[-1]]) * values[:, None] @ right
    assert np.all(abs(product - a).max((1, 2)) <= bound)


@each_target
def test_eigh(target, dtype, n):
    dense = random((1, n, n), dtype)
    a = np.concatenate([dense + adjoint(dense), hard(n, dtype)])
    vectors, values, info = run_on(target, linalg.eigh, np.where(np.tri(n, dtype=bool), a, np.nan))
    assert not info.any()
    assert_decomposes(a, vectors, values, adjoint(vectors), np.linalg.eigvalsh(wide(a)))


@each_target
def test_svd(target, dtype, n):
    square = hard(n, dtype)
    a = np.concatenate([random((1, n, n), dtype), square, np.triu(square[-5:])])
    a = np.pad(a, [(0, 0), (0, n % 4), (0, 0)])
    *results, info = run_on(target, linalg.svd, a)
    assert not info.any()
    assert_decomposes(a, *results, np.linalg.svd(wide(a), compute_uv=False))


def test_the_least_values_of_a_graded_matrix_keep_their_digits():
    grades = np.logspace(0, -200, 40)
    bidiagonal = np.diag(grades) + np.diag(grades[1:] / 2, 1)
    expected = np.linalg.svd(bidiagonal, compute_uv=False)
    np.testing.assert_allclose(run(linalg.singular_values, bidiagonal)[0], expected, rtol=1e-13)
    np.testing.assert_allclose(run(linalg.svd, np.diag(grades))[1], grades, rtol=1e-15)


def test_a_bulge_that_underflows_does_not_stall_the_iteration():
    grades = np.logspace(-280, 0, 40)
    a = np.diag(grades) + np.diag(grades[1:] / 2, -1)
    values, info = run(linalg.eigenvalues, a)
    assert info == 0
    np.testing.assert_allclose(values, np.linalg.eigvalsh(a), rtol=0, atol=1e-15)


def test_a_very_tall_matrix_loses_no_digits_in_its_long_sums():
    n = 500_001
    a = np.stack([np.full(n, 0.1), np.arange(n) % 2 * 0.3], 1).astype(np.float32)
    u, values, _, _ = run(linalg.svd, a, full_matrices=False)
    np.testing.assert_allclose(values, np.linalg.svd(wide(a), compute_uv=False), rtol=1e-5)
    np.testing.assert_allclose(wide(u).T @ wide(u), np.eye(2), atol=2e-5)


@pytest.mark.parametrize(("function", "shape"), [(linalg.schur, (10**5, 3, 3)), (linalg.qr, (10**5, 2))])
def test_a_long_batch_or_a_narrow_matrix_needs_little_workspace(function, shape):
    a = np.broadcast_to(0.0, shape)
    nodes = prepare(build(function, a), host_target()).all_nodes()
    assert max(x.op.results[-1].nbytes for x in nodes if isinstance(x.op, ops.Procedural)) < 4 * a.nbytes


@pytest.mark.parametrize(("shape", "polls"), [((12, 12), False), ((5000, 12, 12), True), ((900, 900), True)])
def test_only_a_long_factorisation_looks_for_ctrl_c(shape, polls):
    graph = build(lambda b, a: linalg.lu(b, a)[:1], np.broadcast_to(0.0, shape))
    assert ("poll" in print_loops(generate(graph, host_target()).code.body)) == polls


def test_the_bits_do_not_depend_on_the_threads():
    a = random((410, 410), np.float32)
    graph = build(linalg.svd, a)
    alone, shared = (compile_graph(graph, Options(threads=threads)).call(a) for threads in (1, 3))
    assert [x.tobytes() for x in alone] == [x.tobytes() for x in shared]
    assert_near(wide(alone[0]) * alone[1] @ alone[2], a, a.dtype)


def test_only_large_matrices_get_procedures_and_those_keep_their_meaning():
    small, large = (positive_definite((n, n), np.complex128) for n in (3, 20))
    graphs = [prepare(build(lambda b, a: linalg.lu(b, a)[:1], a), host_target()) for a in (small, large)]
    assert [any(isinstance(x.op, ops.Procedural) for x in graph.all_nodes()) for graph in graphs] == [
        False,
        True,
    ]
    (pairs,) = evaluate(graphs[1], [large.view(np.float64).reshape(20, 20, 2)])
    assert_near(pairs.view(np.complex128)[..., 0], scipy.linalg.lu_factor(large)[0], large.dtype)


def test_a_saved_or_pickled_program_keeps_its_procedures(tmp_path):
    a = positive_definite((20, 20), np.float64)
    program = tw.jit(np.linalg.inv).lower(a)
    program.save(tmp_path / "inverse.tw")
    for copy in tw.load(tmp_path / "inverse.tw"), pickle.loads(pickle.dumps(program)):
        executable = tw.compile(copy)
        assert_near(executable(a)[0] @ a, np.eye(20), a.dtype, roundings=100)
        assert "lu_blocked" in str(executable.explain(a))


def test_a_composite_with_the_wrong_operands_is_refused():
    text = str(tw.jit(np.linalg.cholesky).lower(np.eye(20)))
    with pytest.raises(tw.TensorweldError, match="operands"):
        tw.compile(tw.parse(text.replace("tensorweld.upper_factor", "tensorweld.tridiagonal_eigh")))


def test_a_batch_of_any_size_shares_one_compilation():
    inverse = tw.jit(np.linalg.inv)
    for count in 2, 3, 40, 777, 1:
        a = positive_definite((count, 12, 12), np.float64)
        np.testing.assert_allclose(inverse(a), np.linalg.inv(a), atol=1e-13)
    assert inverse.compilations == 2
