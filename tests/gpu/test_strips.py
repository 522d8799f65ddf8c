"""Attention over more keys than shared memory holds."""

from dataclasses import replace

import numpy as np
import pytest
from gpu.running import device_for, load_graph
from numpy.testing import assert_allclose, assert_array_equal

import tensorweld as tw
from tensorweld.backends.gpu.compiler import compile_graph
from tensorweld.backends.gpu.lowering.strips import compute_in_strips
from tensorweld.backends.gpu.target import A100
from tensorweld.passes.pipeline import optimize
from tensorweld.reference.evaluate import evaluate

TINY = {"cache_bytes": 4096, "shared_bytes": 2048}


def weights_of(q, k, axis=-1):
    scores = q @ k.swapaxes(-1, -2)
    raised = np.exp(scores - scores.max(axis=axis, keepdims=True))
    return raised / raised.sum(axis=axis, keepdims=True)


def plain(q, k, v):
    return weights_of(q, k) @ v


def causal(q, k, v):
    scores = q @ k.swapaxes(-1, -2)
    is_past = (
        np.cumsum(np.ones_like(q[..., :1]), axis=-2) > np.cumsum(np.ones_like(k[..., 0]), -1)[..., None, :]
    )
    raised = np.exp(np.where(is_past, scores, -9))
    return (raised / raised.sum(axis=-1, keepdims=True)) @ v


def transposed(q, k, v):
    return v.swapaxes(-1, -2) @ weights_of(k, q, axis=-2)


def twice(q, k, v):
    return plain(plain(q, k, v), k, v)


def across_rows(q, k, v):
    return weights_of(q, k, axis=-2) @ v


def with_weights(q, k, v):
    weights = weights_of(q, k)
    return weights @ v, weights


def traced(function, batch, queries=131, keys=149, width=3):
    random = np.random.default_rng(0)
    inputs = [random.integers(-2, 3, (*batch, n, width)).astype(np.float32) for n in (queries, keys, keys)]
    return optimize(tw.jit(function).lower(*inputs)._source.graph()), inputs


@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 3)])
@pytest.mark.parametrize("function", [plain, causal, transposed, twice])
def test_strips_give_the_same_results(function, batch):
    graph, inputs = traced(function, batch)
    cut = compute_in_strips(graph, replace(A100, **TINY))
    assert cut is not graph
    assert_allclose(evaluate(cut, inputs)[0], evaluate(graph, inputs)[0], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("function", [across_rows, with_weights])
def test_what_needs_the_whole_matrix_is_left_alone(function):
    graph, _ = traced(function, ())
    assert compute_in_strips(graph, replace(A100, **TINY)) is graph


def test_each_strip_counts_from_its_own_first_row():
    text = """func.func @main(%q: tensor<131x2xi32>, %k: tensor<2x149xi32>, %v: tensor<149x2xi32>) -> tensor<131x2xi32> {
      %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [0]
        : (tensor<131x2xi32>, tensor<2x149xi32>) -> tensor<131x149xi32>
      %i = stablehlo.iota dim = 0 : tensor<131x149xi32>
      %j = stablehlo.iota dim = 1 : tensor<131x149xi32>
      %d = stablehlo.subtract %i, %j : tensor<131x149xi32>
      %w = stablehlo.maximum %s, %d : tensor<131x149xi32>
      %y = stablehlo.dot_general %w, %v, contracting_dims = [1] x [0]
        : (tensor<131x149xi32>, tensor<149x2xi32>) -> tensor<131x2xi32>
      return %y : tensor<131x2xi32>
    }"""
    graph, device = tw.parse(text)._source.graph(), device_for("opencl")
    inputs = [np.random.default_rng(0).integers(-9, 9, x.shape, np.int32) for x in graph.parameters]
    code, run = load_graph(graph, device, replace(device.gpu, **TINY))
    assert code.script.arena_bytes < 131 * 149
    assert_array_equal(run(*inputs)[0], evaluate(graph, inputs)[0])


def test_long_attention_needs_little_memory():
    graph, _ = traced(plain, (16,), 8192, 8192, 64)
    assert compile_graph(graph, A100).script.arena_bytes < 16 * 8192 * 8192 * 4 // 32
