"""Lowers every op of a graph that needs it."""

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.patterns import monoid
from tensorweld.passes.compressed import is_compressed
from tensorweld.passes.lower.argmax import lower_argmax
from tensorweld.passes.lower.convolution import lower_convolution
from tensorweld.passes.lower.matmul import Context, lower_dot
from tensorweld.passes.lower.reduce import reduce_monoid
from tensorweld.passes.lower.scalar import check_scalar
from tensorweld.passes.lower.sort import lower_sort, lower_top_k
from tensorweld.passes.lower.sparse.products import SparseLowering
from tensorweld.passes.lower.sparse.weights import Finder
from tensorweld.passes.lower.tiles import Machine
from tensorweld.passes.lower.windows import lower_reduce_window
from tensorweld.passes.rewrite import rewrite
from tensorweld.target.cpu import Target


def lower(graph: Graph, target: Target, exact: bool = False) -> Graph:
    """Takes an optimised graph with no complex numbers in it."""
    nodes = [node for part in graph.walk() for node in part.nodes]
    fixed = {node.results[0] for node in nodes if isinstance(node.op, ops.Constant)}
    machine = Machine(target, is_cold=sum(x.type.nbytes for x in fixed) > 2 * target.l2_bytes)
    used = {x for node in nodes for x in node.operands} | {x for part in graph.walk() for x in part.results}
    sparse = SparseLowering(Finder(graph), machine, exact)
    last_axis = {}
    for node in nodes:
        if isinstance(node.op, ops.While):
            fixed.update(node.regions[1].parameters[node.op.carried :])
        elif isinstance(node.op, ops.Transpose) and node.op.axes:
            last_axis[node.operands[0]] = node.op.axes[-1]

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if regions and not isinstance(node.op, ops.While | ops.Case):
            check_scalar(regions[0])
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

    return rewrite(graph, rule)


def _viewed(x: Value) -> Value:
    while isinstance(x.op, ops.Reshape | ops.Transpose | ops.Slice):
        x = x.operands[0]
    return x
