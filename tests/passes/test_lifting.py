"""Constants become parameters, through loops and branches."""

from types import SimpleNamespace

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.arrays import constant
from tensorweld.library.loops import loop
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.decorator import Programs
from tensorweld.passes.lifting import lift_constants, liftable_constants
from tensorweld.reference.evaluate import evaluate

VECTOR = TensorType(DType.F32, (2,))
ONES = np.ones(2, np.float32)


def test_parameters_follow_the_keys_and_reach_into_a_loop():
    b = Builder()
    x = Tensor(b, b.parameter(VECTOR)) + constant(b, ONES)
    (y,) = loop(range(3), lambda i, y: [y * constant(y.b, 2 * ONES)], [x])
    graph = b.finish([y.value])
    outer, inner = (node for node, op in liftable_constants(graph).items() if op.type == VECTOR)

    lifted = lift_constants(graph, {inner: "factor", outer: "addend"})
    assert not any(op.type == VECTOR for op in liftable_constants(lifted).values())
    assert evaluate(lifted, [ONES, 3 * ONES, 4 * ONES])[0].tolist() == [135, 135]


def test_a_constant_that_changes_in_a_scalar_region_is_compiled_in_each_time():
    def capped_sum(cap):
        def combine(inner, p, q):
            return [inner.apply(ops.Fn.MINIMUM, inner.apply(ops.Fn.ADD, p, q), inner.full(cap, DType.F32))]

        b = Builder()
        operands = [b.parameter(VECTOR), b.full(0, DType.F32)]
        return b.finish(b.node(ops.Reduce((0,)), operands, [b.region([TensorType(DType.F32)] * 2, combine)]))

    def compile(graph, added):
        assert not added
        return SimpleNamespace(call=lambda *inputs: evaluate(graph, inputs), is_static=True, graph=graph)

    programs = Programs()
    recordings = [SimpleNamespace(graph=capped_sum(cap), opening=None) for cap in (3, 4, 5)]
    results = [programs.find(x, (), True, True, compile).call(10 * ONES)[0] for x in recordings]
    assert results == [3, 4, 5]
