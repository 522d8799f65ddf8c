"""The lowering that is the same for every machine."""

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.patterns import monoid
from tensorweld.passes.lower.reduce import check_scalar, lower_argmax, reduce_monoid
from tensorweld.passes.lower.sort import lower_sort, lower_top_k
from tensorweld.passes.lower.windows import lower_reduce_window
from tensorweld.passes.rewrite import Rule


def common_rule(graph: Graph) -> Rule:
    """For reductions and sorts. Each machine has its own way with products."""
    used = {x for node in graph.all_nodes() for x in node.operands}
    used.update(x for part in graph.walk() for x in part.results)

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if regions and not isinstance(node.op, ops.Loop | ops.Case):
            check_scalar(regions[0])
        match node.op:
            case ops.Reduce(axes) if fn := monoid(regions[0]):
                return [reduce_monoid(b, fn, operands[0], operands[1], axes)]
            case ops.Reduce(axes):
                return lower_argmax(b, axes, operands, regions[0], node.results[0] in used)
            case ops.ReduceWindow() as op:
                return lower_reduce_window(b, op, operands, regions[0], node.results[0].shape)
            case ops.Sort(axis):
                return lower_sort(b, axis, operands, regions[0])
            case ops.TopK(k):
                return lower_top_k(b, operands[0], k, node.results[1] in used)
        return None

    return rule
