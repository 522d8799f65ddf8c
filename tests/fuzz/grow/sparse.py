"""A step that multiplies by constant weights that are mostly zeros."""

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.types import DType


def sparse_product(s):
    """The other factor is finite, since a weight that is left out makes no NaN of an infinity."""
    dice, b, random = s.dice, s.b, s.dice.generator()
    rows, depth, outputs = (
        dice.pick((dice.size(8), 8 + dice.size(99), 32 + dice.size(40), 64)),
        24 + dice.fixed_size(300),
        24 + dice.fixed_size(300),
    )
    dtype, block = dice.pick((DType.F32, DType.F32, DType.F64, DType.I32)), dice.pick((1, 1, 4, 16))
    kept = np.repeat(random.random((depth, -(-outputs // block))) < dice.pick((0.01, 0.05)), block, 1)
    weights = random.integers(-9, 10, (depth, outputs)) * kept[:, :outputs]
    left, right = dice.between(0, 1), dice.between(0, 1)
    x = s.like(DType.I8, (depth, rows) if left else (rows, depth), exact=True)
    y = b.constant((weights.T if right else weights).astype(dice.pick((dtype, DType.I8)).numpy))
    factors, summed = zip(*dice.shuffled([(x, (1 - left,)), (y, (right,))]), strict=True)
    s.emit(ops.Dot(*summed), *(b.convert(factor, dtype) for factor in factors))
