"""Products of dequantized operands become integer products, and activations stay narrow between them."""

import numpy as np
import pytest
from compiling import compile_graph
from passes.checking import checked, nodes_of

from tensorweld.backends.cpu.compiler import generate
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import constant, dot, matmul
from tensorweld.library.quantization import to_integers
from tensorweld.library.tensor import Tensor
from tensorweld.passes.pipeline import optimize
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.target import host_target

I8, U8, I16, I32, F32 = DType.I8, DType.U8, DType.I16, DType.I32, DType.F32


class Model:
    """Scales are powers of two, and sums are short. So floats do not round, and results must be equal."""

    def __init__(self):
        self.b, self.random, self.inputs = Builder(), np.random.default_rng(0), []

    def given(self, array, fixed):
        if fixed:
            return constant(self.b, array)
        self.inputs.append(array)
        return Tensor(self.b, self.b.parameter(TensorType.of(array)))

    def levels(self, dtype, shape, fixed=False):
        low, high = dtype.limits
        return self.given(self.random.integers(low, high + 1, shape).astype(dtype.numpy), fixed)

    def operand(self, dtype, shape, axes=(), fixed=False, zero_axes=None):
        zero_axes = axes if zero_axes is None else zero_axes
        zero = self.levels(dtype, [shape[axis] for axis in zero_axes], fixed).broadcast(shape, zero_axes)
        scale = np.float32(2) ** self.random.integers(-9, -6, [shape[axis] for axis in axes])
        scale = self.given(np.array(scale, np.float32), fixed).broadcast(shape, axes)
        return (self.levels(dtype, shape, fixed).astype(F32) - zero.astype(F32)) * scale

    def products(self, *results, exact=False):
        """The type of each product, once the values have been checked."""
        graph = self.b.finish([x.value for x in results])
        after = optimize(graph, exact=exact)
        for got, want in zip(evaluate(after, self.inputs), evaluate(graph, self.inputs), strict=True):
            np.testing.assert_array_equal(got, want)
        return {node.results[0].dtype for node in nodes_of(after, ops.Dot | ops.Convolution)}


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [((), ()), ((0,), (1,)), ((), (1,))])
def test_parameters_of_tensors_rows_and_columns(rows, columns, fixed):
    m = Model()
    assert m.products(matmul(m.operand(U8, (5, 7), rows), m.operand(I8, (7, 3), columns, fixed))) == {I32}


def test_batches_views_and_zero_points_along_the_depth():
    m = Model()
    x = m.operand(I8, (4, 6, 3), (2,)).reshape((2, 2, 6, 3)).reverse(3).slice(2, 0, 5).pad(2, 0, 0)
    y = m.operand(U8, (5, 8, 2), (1,)).reshape((5, 2, 4, 2)).transpose((1, 2, 0, 3))
    padded = m.operand(U8, (3, 4), (0,), zero_axes=()).pad(1, 2, 1)
    other = matmul(padded, m.operand(I8, (7, 2), zero_axes=(0,)))
    assert m.products(dot(x, y, ops.Dot((2,), (2,), (1,), (3,))), other) == {I32}


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(("inputs", "groups"), [(4, 1), (2, 2), (1, 4)])
def test_convolutions(inputs, groups, fixed):
    m = Model()
    window = ops.Sliding((2, 1), (1, -1), (0, 2), (1, 2), (2, 1))
    x, kernel = m.operand(U8, (2, 4, 6, 5), (0,), zero_axes=()), m.operand(I8, (8, inputs, 2, 3), (0,), fixed)
    assert m.products(layers.convolution(x, kernel, window, groups)) == {I32}


def test_what_stays_in_floats():
    m = Model()
    along_depth = matmul(m.operand(I8, (3, 8), (1,)), m.operand(I8, (8, 2)))
    mixed = matmul(m.operand(I8, (2, 3, 2), (0,)).reshape((3, 4)), m.operand(I8, (4, 5)))
    may_overflow = matmul(m.levels(I16, (1, 600)).astype(DType.F64), m.levels(I8, (600, 1)).astype(DType.F64))
    assert m.products(along_depth, mixed, may_overflow) == {F32, DType.F64}
    m = Model()
    assert m.products(matmul(m.operand(I8, (3, 8)), m.operand(I8, (8, 2))), exact=True) == {F32}


@pytest.mark.parametrize(("weight", "dtype"), [(109, I32), (110, DType.F64)])
def test_known_weights_bound_the_sums(weight, dtype):
    m = Model()
    x = m.given(np.full((2, 600), -32768, np.int16), False).astype(DType.F64)
    weights = np.full((600, 2), -weight, np.int8)
    weights[0] = -128
    assert m.products(matmul(x, constant(m.b, weights).astype(DType.F64))) == {dtype}


def test_a_network_stores_no_floats():
    m = Model()

    def through_bytes(x, scale=0.25):
        return (to_integers(x / scale, x.like(7), U8).astype(F32) - 7) * scale

    def layer(x, size):
        weights = m.levels(I8, (32, 32, size, size), True).astype(F32) * 2.0**-11
        y = layers.convolution(x, weights, layers.sliding([1, 1], [size // 2] * 2, [size // 2] * 2, [1, 1]))
        return t.maximum(y + layers.per_channel(m.levels(I8, (32,), True).astype(F32) / 32, y), 0)

    x = through_bytes(layer((m.levels(U8, (1, 32, 64, 64)).astype(F32) - 7) * 0.25, 3))
    x = through_bytes(layers.pool(Fn.MAXIMUM, x, (3, 3), layers.sliding([2, 2], [1, 1], [1, 1], [1, 1])))
    x = through_bytes(x + through_bytes(layer(through_bytes(layer(x, 1)), 3)), 0.5)
    graph = m.b.finish([to_integers(layer(x, 3), None, U8).value])
    got = compile_graph(graph, Options(2)).call(*m.inputs)
    np.testing.assert_array_equal(got[0], evaluate(graph, m.inputs)[0])
    stages = [stage for fusion in generate(graph, host_target()).plan.fusions() for stage in fusion.stages]
    assert {stage.nest.results[0].dtype for stage in stages} <= {U8, I8, I16, I32}
    assert {stage.nest.results[0].dtype for stage in stages if not stage.staged} == {U8}


def test_only_a_division_that_quantizes_becomes_a_product():
    m = Model()
    product = matmul(m.operand(I8, (3, 8)), m.operand(I8, (8, 2)))
    results = [to_integers(product / 0.7, None, I8), t.floor(product / 0.3)]
    after = optimize(m.b.finish([x.value for x in results]))
    assert [node.op.fn for node in nodes_of(after, ops.Apply)].count(Fn.DIVIDE) == 1


@pytest.mark.parametrize("axes", [(1,), (2,), (0, 1, 2, 3)])
def test_a_max_pool_takes_a_scale_that_is_one_number_written_out(axes):
    m = Model()
    shape = (2, 3, 6, 8)
    scale = constant(m.b, np.full([shape[axis] for axis in axes], 0.25, np.float32)).broadcast(shape, axes)
    x = (m.levels(U8, shape).astype(F32) - 7) * scale
    pooled = layers.pool(Fn.MAXIMUM, x, (2, 2), layers.sliding([2, 2], [0, 0], [0, 0], [1, 1]))
    graph = m.b.finish([pooled.value])
    after = checked(optimize, graph, m.inputs)
    assert [node.results[0].dtype for node in nodes_of(after, ops.ReduceWindow)] == [U8]
