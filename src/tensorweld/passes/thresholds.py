"""Lets a rectifier's gradient test its output instead of its input, so that only the output is kept.

    y = max(x, c);  mask = x > c      ->      y = max(x, c);  mask = y > c

Exact: the maximum is above c just when x is, and is NaN if either is.
"""

from collections.abc import Sequence
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.passes.rewrite import rewrite
from tensorweld.passes.splats import splat_constant

_MAXIMUM: Final = ops.Apply(ops.Fn.MAXIMUM)
_ABOVE: Final = ops.Compare(ops.Direction.GT)


def compare_rectified(graph: Graph) -> Graph:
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
