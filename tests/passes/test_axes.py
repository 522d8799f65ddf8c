"""Dots and transposes of high rank get fewer axes, and give the same results."""

import numpy as np
import pytest

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType, pick
from tensorweld.passes.axes import merge_axes
from tensorweld.reference.evaluate import evaluate


def nearly_in_order(rng, count):
    """A permutation that moves two runs, so that many axes keep their neighbours."""
    runs = np.split(np.arange(count), np.sort(rng.integers(0, count + 1, 2)))
    return tuple(int(axis) for at in rng.permutation(3) for axis in runs[at])


@pytest.mark.parametrize("seed", range(40))
def test_the_results_are_the_same(seed):
    rng, b = np.random.default_rng(seed), Builder()
    x = b.parameter(TensorType(DType.I32, tuple(rng.integers(1, 4, 8).tolist())))
    lhs, axes = b.transpose(x, nearly_in_order(rng, 8)), nearly_in_order(rng, 8)
    batch, shared = sorted(rng.integers(0, 7, 2).tolist())
    shape, order = (*pick(lhs.shape, axes[:shared]), 2, 3), nearly_in_order(rng, shared + 2)
    rhs, theirs = (
        b.parameter(TensorType(DType.I32, pick(shape, order))),
        tuple(map(order.index, range(shared))),
    )
    product = b.add(ops.Dot(axes[batch:shared], theirs[batch:], axes[:batch], theirs[:batch]), lhs, rhs)
    graph = b.finish([b.transpose(product, nearly_in_order(rng, product.rank))])
    arguments = [rng.integers(-9, 9, each.shape, np.int32) for each in graph.parameters]
    merged = merge_axes(graph)
    assert merged is not graph
    np.testing.assert_array_equal(evaluate(merged, arguments)[0], evaluate(graph, arguments)[0])


def test_a_gate_on_one_of_many_qubits_has_three_axes():
    b = Builder()
    gate, state = (b.parameter(TensorType(DType.F32, (2,) * rank)) for rank in (2, 12))
    merged = merge_axes(b.finish([b.add(ops.Dot((1,), (5,)), gate, state)]))
    (dot,) = (node for node in merged.nodes if isinstance(node.op, ops.Dot))
    assert dot.operands[1].shape == (32, 2, 64)
