"""Indices that are computed from iotas are planned as views, unless they would be clamped or would wrap."""

import numpy as np
import pytest
from compiling import compile_graph

from tensorweld.backends.cpu.compiler import generate
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.arrays import gather
from tensorweld.library.einsum import einsum
from tensorweld.library.tensor import Tensor, iota
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.target import AVX2

SHAPE = 100, 90, 3, 3


@pytest.mark.parametrize(
    ("dtype", "row", "is_view"),
    [
        (DType.I64, lambda i, k: i + k, True),
        (DType.I32, lambda i, k: 201 - (2 * i + k), True),
        (DType.I32, lambda i, k: i + k - 1, False),
        (DType.I32, lambda i, k: 3 * i + k, False),
        (DType.I8, lambda i, k: 2 * i + k, False),
        (DType.I32, lambda i, k: i * k, False),
    ],
)
def test_sliding_windows(dtype, row, is_view):
    b = Builder()
    image, taps = (Tensor(b, b.parameter(TensorType(DType.F32, shape))) for shape in [(202, 92), (3, 3)])
    i, j, k, m = (iota(b, dtype, SHAPE, axis) for axis in range(4))
    graph = b.finish([einsum("ijkl,kl->ij", [gather(image, [row(i, k), j + m], (0, 1)), taps]).value])
    random = np.random.default_rng(0)
    arrays = [random.integers(-9, 9, x.shape).astype(np.float32) for x in (image, taps)]
    np.testing.assert_array_equal(compile_graph(graph, Options(2)).call(*arrays), evaluate(graph, arrays))
    reads = [
        term
        for fusion in generate(graph, AVX2).plan.fusions()
        for stage in fusion.stages
        for term in stage.nest.terms
    ]
    assert any(term.value.dtype.is_integer for term in reads) != is_view
