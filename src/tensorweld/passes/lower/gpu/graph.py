"""Lowers every op of a graph that needs it, for a GPU."""

from collections.abc import Sequence

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import DType
from tensorweld.passes.lower.common import common_rule
from tensorweld.passes.lower.gpu.products import Products
from tensorweld.passes.lower.gpu.scans import scan_in_blocks
from tensorweld.passes.lower.gpu.scatter import scatter_in_runs
from tensorweld.passes.lower.gpu.sorting import Sorter
from tensorweld.passes.lower.gpu.strips import compute_in_strips
from tensorweld.passes.rewrite import rewrite
from tensorweld.target.gpu import Gpu


def lower(graph: Graph, gpu: Gpu, tf32: bool = False) -> Graph:
    """Takes an optimised graph with no complex numbers in it."""
    _check_types(graph, gpu)
    graph = compute_in_strips(graph, gpu)
    common, products, sorter = common_rule(graph), Products(gpu, tf32), Sorter(gpu)

    def first(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if (lowered := common(b, node, operands, regions)) is not None:
            return lowered
        match node.op:
            case ops.Dot() as op:
                return [products.dot(b, op, *operands)]
            case ops.Convolution() as op:
                return [products.convolution(b, op, *operands)]
            case ops.Scatter(axes):
                return scatter_in_runs(b, axes, operands, regions[0])
        return None

    def second(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        match node.op:
            case ops.Cumulative(fn, axis):
                return [scan_in_blocks(b, fn, operands[0], axis)]
            case ops.Least() as op:
                return [sorter.least(b, op, operands[0])]
            case ops.Sort(axis):
                return sorter.stably(b, axis, operands, regions[0])
        return None

    return rewrite(rewrite(graph, first), second)


def _check_types(graph: Graph, gpu: Gpu) -> None:
    for node in () if gpu.has_doubles else graph.all_nodes():
        if any(x.dtype is DType.F64 for x in node.operands + node.results):
            raise UnsupportedError(
                "this device cannot compute with 64-bit floats",
                where=node.where,
                fix='use float32 and complex64, or backend="cpu"',
            )
