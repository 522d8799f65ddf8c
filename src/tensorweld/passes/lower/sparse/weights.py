"""Finds the constant weights that may be sparse. Dense ones cost only a look at a few of their elements."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Final

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.types import Array, DType
from tensorweld.passes.recipes import origins
from tensorweld.reference.evaluate import evaluate_node

_FEWEST: Final = 512  # Elements.
_SAMPLES: Final = 128
_SUSPICIOUS: Final = 0.3  # The share of zeros in a sample from which all the weights are looked at.
_MOST_VALUES: Final = 48  # In the formula of a weight.
_GROWTH: Final = 8  # How many times more elements than its largest constant a weight may have.
_FORMULA: Final = (ops.Elementwise, ops.View, ops.Pad, ops.Concatenate, ops.Constant)


@dataclass(frozen=True, slots=True)
class Weights:
    """`elements`, times `scales` if they are quantized. Both have the shape of the value."""

    elements: Array
    scales: Array | None
    stored_bytes: int


class Finder:
    def __init__(self, graph: Graph) -> None:
        self._outside = _invariants(graph)
        self._verdicts: dict[ops.Constant, bool] = {}

    def weights(self, x: Value) -> Weights | None:
        """None unless `x` is a short formula over constants, of which a large one is largely zeros."""
        formula = self._formula(x) if x.type.size >= _FEWEST else []
        constants = {value.op for value in formula if isinstance(value.op, ops.Constant)}
        if _GROWTH * sum(op.type.size for op in constants) < x.type.size:
            return None
        large = (y for op in constants for y in origins(op) if _GROWTH * y.type.size >= x.type.size)
        if not any(map(self._is_suspect, large)):
            return None
        stored = sum(op.type.nbytes for op in constants)
        product = self._resolved(x)
        while isinstance(product.op, ops.View):
            product = self._resolved(product.operands[0])
        if x.dtype in (DType.F32, DType.F64) and product.op == ops.Apply(ops.Fn.MULTIPLY):
            factors = sorted(product.operands, key=lambda factor: isinstance(factor.op, ops.Broadcast))
            elements, scales = (self._evaluate(x, {product: self._evaluate(y, {})}) for y in factors)
            return Weights(elements, scales, stored)
        return Weights(self._evaluate(x, {}), None, stored)

    def _resolved(self, x: Value) -> Value:
        while x in self._outside:
            x = self._outside[x]
        return x

    def _formula(self, x: Value) -> list[Value]:
        """Empty if it is too long, or depends on an argument."""
        values = [self._resolved(x)]
        for value in values:
            if not isinstance(value.op, _FORMULA) or len(values) > _MOST_VALUES:
                return []
            values += map(self._resolved, value.operands)
        return values

    def _evaluate(self, x: Value, known: dict[Value, Array]) -> Array:
        x = self._resolved(x)
        if x not in known:
            assert x.node is not None
            (known[x],) = evaluate_node(x.node, [self._evaluate(operand, known) for operand in x.operands])
        return known[x]

    def _is_suspect(self, op: ops.Constant) -> bool:
        if op not in self._verdicts:
            positions = (_fractions() * op.type.size).astype(np.intp)
            array = op.glimpse
            sample = array[np.unravel_index(positions, op.type.shape)].astype(DType.F64.numpy)
            # Integers may have a zero point, and one for each output.
            is_repeated = op.type.dtype.is_integer and _repeats(array, positions)
            self._verdicts[op] = bool(np.mean(sample == 0) >= _SUSPICIOUS) or is_repeated
        return self._verdicts[op]


def _repeats(array: Array, positions: Array) -> bool:
    """Whether elements often equal others that are in line with them."""
    at = np.unravel_index(positions, array.shape)
    for axis, size in enumerate(array.shape):
        others = (*at[:axis], (at[axis] + size // 2) % size, *at[axis + 1 :])
        if size > 1 and np.mean(array[at] == array[others]) >= _SUSPICIOUS:
            return True
    return False


@functools.cache
def _fractions() -> Array:
    """Spread evenly from 0 to 1, with no period for a pattern of blocks to fall in with."""
    return np.arange(1, _SAMPLES + 1) * ((5**0.5 - 1) / 2) % 1


def _invariants(graph: Graph) -> dict[Value, Value]:
    """What the parameters of loops and branches stand for, where that is always one value outside."""
    nodes = [node for node in graph.all_nodes() if isinstance(node.op, ops.While | ops.Case)]
    uses = Counter(region for node in nodes for region in node.regions)
    outside: dict[Value, Value] = {}
    for node in nodes:
        skipped = node.op.carried if isinstance(node.op, ops.While) else 1
        for region in (region for region in node.regions if uses[region] == 1):
            outside.update(zip(reversed(region.parameters), reversed(node.operands[skipped:]), strict=False))
    return outside
