"""Folds constant scales and shifts of a layer's outputs, as in batch norm, into its constant weights.

    %y = convolution %x, %w
    %z = (%y - %mean) * %factor + %bias      ->      %z = (convolution %x, (%w * %factor)) + %shift

It is inexact: the weights are rounded again, and a sum that overflowed before scaling may no longer.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, DType, other_axes
from tensorweld.passes.fold import SMALL
from tensorweld.passes.rewrite import rewrite

_MODERATE = 2.0**30  # Scales beyond this, either way, could take ordinary weights out of range.


@dataclass(frozen=True, slots=True)
class _Scaled:
    """`layer * scale + shift`, with one entry for each index along the last axis."""

    layer: Node
    weight_axis: int
    scale: Array
    shift: Array


def fold_scales(graph: Graph) -> Graph:
    chains: dict[Value, _Scaled] = {}
    for part in graph.walk():
        chains |= _chains(part)
    inputs: dict[Node, list[Value]] = {}

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if isinstance(node.op, ops.Convolution | ops.Dot):
            inputs[node] = operands
        chain = chains.get(node.results[0]) if node.results else None
        return [_folded(b, chain, *inputs[chain.layer])] if chain else None

    return rewrite(graph, rule) if chains else graph


def _chains(graph: Graph) -> dict[Value, _Scaled]:
    """The last value of each chain that scales a layer, and that nothing else reads a part of."""
    users = Counter([*graph.results, *(x for node in graph.nodes for x in node.operands)])
    chains: dict[Value, _Scaled] = {}
    for node in graph.nodes:
        if start := _layer(node, users):
            chains[node.results[0]] = start
        elif isinstance(node.op, ops.Apply) and len(node.operands) == 2:
            commutes = node.op.fn in ops.MONOIDS and node.operands[1] in chains
            x, y = node.operands[::-1] if commutes else node.operands
            if x in chains and users[x] == 1 and (longer := _extended(chains[x], node.op.fn, y)):
                del chains[x]
                chains[node.results[0]] = longer
    return {value: chain for value, chain in chains.items() if np.any(chain.scale != 1)}


def _layer(node: Node, users: Counter[Value]) -> _Scaled | None:
    """Weights that another op reads too would be stored twice."""
    op = node.op
    if not isinstance(op, ops.Convolution | ops.Dot):
        return None
    weights, (result,) = node.operands[1], node.results
    free = (
        other_axes(weights.rank, op.rhs_contract, op.rhs_batch)
        if isinstance(op, ops.Dot)
        else (weights.rank - 1,)
    )
    is_own = isinstance(weights.op, ops.Constant) and users[weights] == 1 and weights.type.size > SMALL
    if not is_own or not free or result.dtype not in (DType.F32, DType.F64):
        return None
    return _Scaled(node, free[-1], np.ones(result.shape[-1]), np.zeros(result.shape[-1]))


def _extended(chain: _Scaled, fn: Fn, operand: Value) -> _Scaled | None:
    values = _along_last_axis(operand)
    if values is None or not np.all(np.abs(values) < _MODERATE):
        return None
    if fn in (Fn.ADD, Fn.SUBTRACT):
        return replace(chain, shift=chain.shift + (values if fn is Fn.ADD else -values))
    if fn not in (Fn.MULTIPLY, Fn.DIVIDE) or not np.all(values):
        return None
    factor = values if fn is Fn.MULTIPLY else 1 / values
    scale = chain.scale * factor
    moderate = np.all(np.abs(np.log2(np.abs(scale))) < np.log2(_MODERATE))
    return replace(chain, scale=scale, shift=chain.shift * factor) if moderate else None


def _along_last_axis(x: Value) -> Array | None:
    """The entries, in double precision, of a constant that varies along no other axis."""
    source, axes = (x.operands[0], x.op.axes) if isinstance(x.op, ops.Broadcast) else (x, range(x.rank))
    varying = [axis for axis, size in zip(axes, source.shape, strict=True) if size > 1]
    if not isinstance(source.op, ops.Constant) or varying not in ([], [x.rank - 1]):
        return None
    return source.op.array.astype(np.float64).reshape(-1)


def _folded(b: Builder, chain: _Scaled, x: Value, weights: Value) -> Value:
    def spread(values: Array, like: Value, axis: int) -> Value:
        return b.broadcast(b.constant(values.astype(like.dtype.numpy)), like.shape, (axis,))

    y = b.add(
        chain.layer.op, x, b.apply(Fn.MULTIPLY, weights, spread(chain.scale, weights, chain.weight_axis))
    )
    return b.apply(Fn.ADD, y, spread(chain.shift, y, y.rank - 1)) if np.any(chain.shift) else y
