"""Puts new weights, and shifts of their outputs, into a graph. No shape changes."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorweld.compress.layers import Layer
from tensorweld.compress.pruning.matrices import output_axes, over_output
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, pick
from tensorweld.passes.rewrite import rewrite
from tensorweld.reference.movement import broadcast


@dataclass(frozen=True, slots=True)
class Edit:
    """What becomes of a layer, in whichever specialisation of its program."""

    weights: ops.Constant
    shift: Array | None = None  # Added to each output.
    unread: Array | None = None  # Marks the matrix's rows that are zero so that their channels can go.
    error: float | None = None


def edited(
    graph: Graph, layers: Sequence[Layer], edits: Mapping[Hashable, Edit]
) -> tuple[Graph, dict[Node, Node]]:
    """The new graph, and each layer's node in it. A shift joins the layer's bias, if it has one."""
    by_node, biases = {layer.node: layer for layer in layers}, find_biases(graph, layers)
    with_bias = {layer for layer, _ in biases.values()}
    moved: dict[Node, Node] = {}

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if layer := by_node.get(node):
            edit = edits.get(layer.key)
            if edit:
                operands[layer.side] = b.add(edit.weights)
            y = b.add(node.op, *operands)
            moved[node] = b.nodes[-1]
            return [shifted(b, layer, y, edit.shift) if edit and layer not in with_bias else y]
        if node in biases:
            layer, bias = biases[node]
            if (edit := edits.get(layer.key)) and edit.shift is not None:
                return [shifted(b, layer, operands[node.operands.index(layer.output)], bias + edit.shift)]
        return None

    return rewrite(graph, rule), moved


def shifted(b: Builder, layer: Layer, y: Value, shift: Array | None) -> Value:
    if shift is None:
        return y
    axes = output_axes(layer)
    constant = b.constant(shift.reshape(pick(y.shape, axes)).astype(y.dtype.numpy))
    return b.apply(Fn.ADD, y, b.broadcast(constant, y.shape, axes))


def find_biases(graph: Graph, layers: Sequence[Layer]) -> dict[Node, tuple[Layer, Array]]:
    """The sums of a layer's result, which nothing else reads, and a constant for each of its outputs."""
    users = Counter([*graph.results, *(x for node in graph.nodes for x in node.operands)])
    outputs = {layer.output: layer for layer in layers if users[layer.output] == 1}
    found = {}
    for node in graph.nodes:
        if node.op == ops.Apply(Fn.ADD):
            for y, other in (node.operands, node.operands[::-1]):
                if y in outputs and (bias := _per_output(outputs[y], other)) is not None:
                    found[node] = outputs[y], bias
    return found


def _per_output(layer: Layer, x: Value) -> Array | None:
    """For a constant of the result's shape that varies only from output to output, the value at each."""
    source = x.operands[0] if isinstance(x.op, ops.Broadcast) else x
    if not isinstance(source.op, ops.Constant):
        return None
    axes = x.op.axes if isinstance(x.op, ops.Broadcast) else tuple(range(x.rank))
    shape = over_output(layer, np.empty(layer.outputs)).shape
    if any(size > shape[axis] for size, axis in zip(source.shape, axes, strict=True)):
        return None
    return broadcast(ops.Broadcast(shape, axes), source.op.array).astype(np.float64).reshape(-1)
