"""A product of narrow integers counts as the float operations that would take as long."""

import numpy as np

from tensorweld.backends.cpu.compiler import generate
from tensorweld.explain import roofline
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.target import dot_steps, host_target


def test_an_integer_product_counts_its_instructions() -> None:
    b, step = Builder(), dot_steps(host_target())[0]
    weights = b.constant(np.random.default_rng(0).integers(-64, 64, (256, 192), np.int8))
    factors = (b.convert(x, DType.I32) for x in (b.parameter(TensorType(DType.U8, (48, 256))), weights))
    plan = generate(b.finish([b.add(ops.Dot((1,), (0,)), *factors)]), host_target()).plan
    expected = 2 * 48 * 256 * 192 * step.instructions / step.group
    assert expected <= sum(map(roofline.operations, plan.fusions())) < 1.1 * expected
