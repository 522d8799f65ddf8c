"""The methods that only long rows and tall matrices get."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.ir import ops

LENGTH = 40_000


def long_rows():
    rng = np.random.default_rng(0)
    yield rng.standard_t(1, LENGTH)
    yield rng.poisson(2, LENGTH).astype(float)
    yield np.exp(rng.uniform(-700, 700, LENGTH)) * rng.choice([-1, 1], LENGTH)
    yield np.repeat([1.0, 2.0], LENGTH // 2)
    for few in (
        [0.0, -0.0],
        [np.inf, -np.inf, 1.7e308, -1.7e308, 5e-324],
        [np.nan, 1, 2, 3],
        [np.nan],
        [np.inf],
    ):
        yield rng.choice(few, LENGTH)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_few_quantiles_of_long_rows_need_no_sort():
    def summary(x):
        halves = x.reshape(1, -1).repeat(2, 0) * [[1], [-1]]
        return np.median(x), np.nanquantile(halves, [0, 0.3, 1], axis=1, method="lower")

    f = tw.jit(summary)
    for x in long_rows():
        for got, expected in zip(f(x), summary(x), strict=True):
            np.testing.assert_array_equal(got, expected)
    graph = f.lower(x)._source.graph()
    assert not any(isinstance(node.op, ops.Sort) for node in graph.all_nodes())


def test_a_tall_matrix_has_an_orthonormal_svd():
    a = np.random.default_rng(1).normal(size=(140, 67))
    u, s, vh = tw.jit(lambda a: np.linalg.svd(a))(a)
    np.testing.assert_allclose(u[:, :67] * s @ vh, a, atol=1e-12)
    np.testing.assert_allclose(u.T @ u, np.eye(140), atol=1e-13)
