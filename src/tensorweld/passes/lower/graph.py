"""Lowers every op of a graph that needs it, for a CPU."""

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.passes.compressed import is_compressed
from tensorweld.passes.lower.common import common_rule
from tensorweld.passes.lower.convolution import lower_convolution
from tensorweld.passes.lower.long_rows import sort_in_parts
from tensorweld.passes.lower.matmul import Context, lower_dot
from tensorweld.passes.lower.sparse.products import SparseLowering
from tensorweld.passes.lower.sparse.weights import Finder
from tensorweld.passes.lower.tiles import Machine
from tensorweld.passes.rewrite import rewrite
from tensorweld.target.cpu import Target


def lower(graph: Graph, target: Target, exact: bool = False) -> Graph:
    """Takes an optimised graph with no complex numbers in it."""
    nodes = list(graph.all_nodes())
    fixed = {node.results[0] for node in nodes if isinstance(node.op, ops.Constant)}
    machine = Machine(target, is_cold=sum(x.type.nbytes for x in fixed) > 2 * target.l2_bytes)
    common = common_rule(graph)
    sparse = SparseLowering(Finder(graph), machine, exact)
    last_axis = {}
    for node in nodes:
        if isinstance(node.op, ops.While):
            fixed.update(node.regions[1].parameters[node.op.carried :])
        elif isinstance(node.op, ops.Transpose) and node.op.axes:
            last_axis[node.operands[0]] = node.op.axes[-1]

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        match node.op:
            case ops.Dot() if product := sparse.dot(b, node, operands):
                return [product]
            case ops.Convolution() if product := sparse.convolution(b, node, operands):
                return [product]
            case ops.Dot() as op:
                (lhs, rhs), (result,) = node.operands, node.results
                left, right = (_viewed(x) in fixed or is_compressed(x) for x in (lhs, rhs))
                context = Context((left, right), last_axis.get(result, result.rank - 1))
                return [lower_dot(b, op, operands[0], operands[1], context, machine)]
            case ops.Convolution() as op:
                return [lower_convolution(b, op, operands[0], operands[1], machine, exact)]
        return common(b, node, operands, regions)

    return rewrite(rewrite(graph, rule), sort_in_parts)


def _viewed(x: Value) -> Value:
    while isinstance(x.op, ops.Reshape | ops.Transpose | ops.Slice):
        x = x.operands[0]
    return x
