"""Tables in registers, wide sums and rolls: each is used where it should be, and is right."""

import numpy as np
import pytest
from compiling import compile_graph

from tensorweld.backends.cpu.compiler import generate
from tensorweld.backends.cpu.llvm.objects import assembly
from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.target import AVX2, AVX512, can_run

jax = pytest.importorskip("jax")
jnp = jax.numpy


def checked(function, *arrays, rtol=0):
    with jax.enable_x64():
        graph = import_module(parse_module(jax.jit(function).lower(*arrays).as_text()))
    wanted = evaluate(graph, list(arrays))
    for target in [*filter(can_run, (AVX512, AVX2))] or [None]:
        results = compile_graph(graph, Options(threads=2), target).call(*arrays)
        for got, right in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, right, rtol=rtol)
    return graph


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("f4", 2), ("f4", 17), ("i4", 100), ("f8", 5), ("i8", 33), ("u1", 256), ("i2", 31), ("?", 40)],
)
def test_a_small_table_is_read_from_registers(dtype, size):
    random = np.random.default_rng(0)
    tables = (random.integers(0, 2 if dtype == "?" else 127, (3, size))).astype(dtype)
    indices = random.integers(-2, size + 2, (3, 333), np.int32)
    graph = checked(lambda x, i: jnp.take_along_axis(x, i, 1, mode="clip"), tables, indices)
    llvm = generate(graph, AVX512).llvm
    assert "masked.gather" not in llvm
    assert "x86.avx512.permvar" in llvm or "x86.avx512.vpermi2var" in llvm


def test_a_column_of_a_small_table_and_a_large_table():
    random = np.random.default_rng(0)
    for rows, is_gathered in (7, False), (700, True):
        table, indices = random.random((rows, 3), np.float32), random.integers(0, rows, 500, np.int32)
        graph = checked(lambda x, i: x[::-1, 1][i] + x[i, 2], table, indices)
        assert ("masked.gather" in generate(graph, AVX512).llvm) == is_gathered


@pytest.mark.parametrize(
    ("places", "is_gathered"),
    [
        (np.roll(np.arange(300), 1), False),
        (np.clip(np.arange(-2, 301), 0, 299), False),
        (np.arange(7, 90), False),
        (np.arange(300) ^ 1, True),
    ],
)
def test_runs_of_constant_indices_are_not_gathered(places, is_gathered):
    graph = checked(lambda x: x[:, places], np.random.default_rng(0).random((5, 300), np.float32))
    assert ("masked.gather" in generate(graph, AVX512).llvm) == is_gathered


def test_long_integers_are_divided_a_vector_at_a_time():
    x = np.random.default_rng(0).integers(-(1 << 62), 1 << 62, 64)
    graph = checked(lambda x, y: x % y, x, np.int64(1_000_003))
    assert "divq" not in assembly(generate(graph, AVX512).llvm, AVX512)


def roots(x):
    for _ in range(3):
        x = jnp.sqrt(x + 1)
    return x


@pytest.mark.parametrize("axis", [0, 1])
def test_the_sum_of_a_long_formula_takes_wide_vectors(axis):
    x = np.random.default_rng(0).random((203, 1001), np.float32)
    graph = checked(lambda x: roots(x).sum(axis), x, rtol=1e-5)
    assert "llvm.sqrt.v64f32" in generate(graph, AVX512).llvm


def test_a_periodic_stencil_is_tiled_for_threads():
    def laplacian(u):
        return sum(jnp.roll(u, by, axis) for by in (1, -1, 2, -2) for axis in range(3)) - 12 * u

    graph = checked(laplacian, np.random.default_rng(0).integers(-99, 99, (61, 62, 67)).astype(float))
    (kernel,) = generate(graph, AVX512).plan.fusions()
    assert kernel.parallel


def test_rolls_of_a_staged_value():
    def smooth(u):
        v = jnp.exp(u)
        return sum(jnp.roll(v, by, axis) for by in (1, -1, 2, -2, 5) for axis in (1, 2, 3))

    checked(smooth, np.random.default_rng(0).random((4, 12, 40, 35)), rtol=1e-12)
