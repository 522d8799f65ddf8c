"""Rewrites for the layers of neural networks: their layout, their constant scales and their rectifiers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.axes import reordered
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, Axes, DType, other_axes
from tensorweld.passes.fold import SMALL
from tensorweld.passes.rewrite import rewrite, splat_constant

_TURNABLE: Final = ops.Elementwise, ops.Pad, ops.Slice, ops.Concatenate, ops.Reduce, ops.Reverse

_MODERATE = 2.0**30  # Scales beyond this, either way, could take ordinary weights out of range.

_MAXIMUM: Final = ops.Apply(ops.Fn.MAXIMUM)
_ABOVE: Final = ops.Compare(ops.Direction.GT)


def keep_channels_last(graph: Graph) -> Graph:
    """Keeps a conv net's values in one layout, with channels last, by moving transposes past the ops between.

        %a = transpose (convolution ...)                 %a = maximum (convolution ...), 0
        %b = maximum %a, 0                       ->      %c = convolution %a, ...
        %c = convolution (transpose %b), ...

    Only transposes that put a convolution's or a pool's channels first are moved. Simplifying then cancels
    them against those that take them back, and turns the constants and broadcasts that were met on the way.
    """
    moved: set[Value] = set()
    layers = _layer_results(graph)

    def is_turned(x: Value) -> bool:
        return x in moved and x.rank >= 3 and x.op == ops.Transpose(_channels_first(x.rank))

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if isinstance(node.op, ops.Transpose) and node.operands[0] in layers:
            results = node.results if operands[0] is node.operands[0] else b.node(node.op, operands)
            moved.update(results)
            return None if results is node.results else results
        turned = next(filter(is_turned, operands), None)
        if turned is None or not isinstance(node.op, _TURNABLE):
            return None
        back = (0, *range(2, turned.rank), 1)
        results = b.node(
            reordered(node.op, back), [b.transpose(x, back) if x.rank else x for x in operands], regions
        )
        kept = (
            [axis for axis in back if axis not in node.op.axes] if isinstance(node.op, ops.Reduce) else back
        )
        restored = [b.transpose(x, tuple(map(kept.index, sorted(kept)))) for x in results]
        moved.update(restored)
        return restored

    return rewrite(graph, rule)


def _layer_results(graph: Graph) -> set[Value]:
    """Those of convolutions and pools, and what is computed from them element by element."""
    found: set[Value] = set()
    for node in graph.all_nodes():
        follows = isinstance(node.op, ops.Elementwise) and not found.isdisjoint(node.operands)
        if follows or isinstance(node.op, ops.Convolution | ops.ReduceWindow):
            found.update(node.results)
    return found


def _channels_first(rank: int) -> Axes:
    return (0, rank - 1, *other_axes(rank, (0, rank - 1)))


@dataclass(frozen=True, slots=True)
class _Scaled:
    """`layer * scale + shift`, with one entry for each index along the last axis."""

    layer: Node
    weight_axis: int
    scale: Array
    shift: Array


def fold_scales(graph: Graph) -> Graph:
    """Folds constant scales and shifts of a layer's outputs, as in batch norm, into its constant weights.

        %y = convolution %x, %w
        %z = (%y - %mean) * %factor + %bias      ->      %z = (convolution %x, (%w * %factor)) + %shift

    It is inexact: the weights are rounded again, and a sum that overflowed before scaling may no longer.
    """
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
    varying = [axis for axis, size in zip(axes, source.shape, strict=True) if size != 1]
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


def compare_rectified(graph: Graph) -> Graph:
    """Lets a rectifier's gradient test its output instead of its input, so that only the output is kept.

        y = max(x, c);  mask = x > c      ->      y = max(x, c);  mask = y > c

    Exact: the maximum is above c just when x is, and is NaN if either is.
    """
    rectified = {
        node.operands
        for node in graph.all_nodes()
        if node.op == _MAXIMUM and splat_constant(node.operands[1]) and not node.results[0].dtype.is_complex
    }

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if node.op != _ABOVE or node.operands not in rectified:
            return None
        return [b.add(_ABOVE, b.add(_MAXIMUM, *operands), operands[1])]

    return rewrite(graph, rule) if rectified else graph
