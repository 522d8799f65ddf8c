"""What the layers promise at the edges. The ONNX tests cover their usual cases."""

import numpy as np
import pytest
from library.running import build, run

from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.library import layers, pooling, quantization, resampling
from tensorweld.library.tensor import Tensor


def on_tensors(function):
    return lambda b, *values: function(*(Tensor(b, value) for value in values)).value


def test_log_softmax_keeps_a_near_certainty_and_counts_ties():
    x = np.float32([[0, -30, -np.inf], [5, 5, 5], [0, np.nan, 1]])
    got = run(on_tensors(lambda x: layers.log_softmax(x, (1,))), x)
    want = [[-np.exp(-30), -30, -np.inf], [-np.log(3)] * 3, [np.nan] * 3]
    np.testing.assert_allclose(got, want, rtol=1e-6)


def test_max_positions_prefer_nan_then_the_first_and_never_padding():
    x = np.float32([[[-np.inf, 2, 2, np.nan, 9, -np.inf]]])
    window = layers.sliding([1], [1], [1], [1])
    got = run(on_tensors(lambda x: pooling.max_positions(x, [2], window)), x)
    assert got.ravel().tolist() == [0, 1, 1, 3, 3, 4, 5]


def test_an_average_does_not_count_what_overhangs_the_padding():
    window, x = layers.sliding([2], [1], [1], [1]), np.ones((1, 1, 4), np.float32)
    got = run(on_tensors(lambda x: pooling.average_pool(x, [3], window, ceil=True, count_padding=True)), x)
    np.testing.assert_allclose(got.ravel(), [2 / 3, 1, 1 / 2])


def test_a_query_that_may_attend_to_nothing_gets_zeros():
    scores, mask = np.float32([[1, np.nan], [np.inf, 2]]), np.array([[True, False], [False, False]])
    got = run(on_tensors(lambda x, mask: layers.probabilities(layers.masked(x, mask))), scores, mask)
    assert got.tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("positions", "gathers"), [([0, 0, 1, 1, 2, 2], False), ([0, 2], False), ([2, 0], True)]
)
def test_even_repeats_and_steps_are_views(positions, gathers):
    x = np.arange(6.0).reshape(2, 3)
    function = on_tensors(lambda x: resampling.nearest(x, 1, np.array(positions)))
    np.testing.assert_array_equal(run(function, x), x[:, positions])
    assert any(isinstance(node.op, ops.Gather) for node in build(function, x).nodes) == gathers


def test_a_sample_outside_the_image_does_not_meet_its_edge():
    x, grid = np.float32([[[np.inf, 1, np.nan]]]), np.float32([[[-3], [3], [1e30], [-np.inf]]])
    got = run(on_tensors(lambda x, grid: resampling.grid_sample(x, grid, "linear", "zeros", False)), x, grid)
    assert got.ravel().tolist() == [0, 0, 0, 0]


def test_quantizing_rounds_to_even_before_the_zero_point_and_saturates():
    x = np.float32([0.5, 1.5, 2.5, -1e20, np.inf])
    got = run(on_tensors(lambda x, zero: quantization.to_integers(x, zero, DType.I8)), x, np.int8(1))
    assert got.tolist() == [1, 3, 3, -128, 127]


def test_an_integer_product_shows_how_narrow_its_operands_are():
    arrays = np.ones((2, 3), np.uint8), np.ones((3, 4), np.int8), np.array(1, np.uint8), np.array(1, np.int8)
    graph = build(on_tensors(quantization.integer_matmul), *arrays)
    (product,) = (node for node in graph.nodes if isinstance(node.op, ops.Dot))
    assert [x.operands[0] for x in product.operands] == list(graph.parameters[:2])
