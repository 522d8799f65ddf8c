"""Replaces each Fft with the ops that a back end computes it by.

    fft(transpose(x))    ->    transpose(a transform along another axis of x)

Front ends move the axis of a transform last and then back, and so those two transposes cancel.
"""

import functools
from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import Axes, TensorType, pick
from tensorweld.library.fft import Transforms
from tensorweld.library.tensor import Tensor
from tensorweld.passes.rewrite import rewrite


def lower_ffts(graph: Graph, transforms: Transforms | None = None) -> Graph:
    """By default, they become compositions of other primitives."""
    if not any(isinstance(node.op, ops.Fft) for node in graph.all_nodes()):
        return graph

    @functools.cache
    def lowered(op: ops.Fft, type: TensorType, axes: Axes) -> Graph:
        b = Builder()
        return b.finish([(transforms or Transforms()).apply(op, Tensor(b, b.parameter(type)), axes).value])

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if not isinstance(op := node.op, ops.Fft):
            return None
        x, order = operands[0], tuple(range(operands[0].rank))
        while isinstance(moved := x.op, ops.Transpose):
            x, order = x.operands[0], pick(moved.axes, order)
        (result,) = b.inline(lowered(op, x.type, order[-len(op.lengths) :]), [x])
        return [b.transpose(result, order)]

    return rewrite(graph, rule)
