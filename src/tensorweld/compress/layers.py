"""Finds a graph's layers: the products and convolutions that have constant float weights."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorweld.formats.source import Origins
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import Array, Axes, DType, Shape, other_axes, pick
from tensorweld.library.tensor import Tensor
from tensorweld.passes.dead_code import remove_dead_code
from tensorweld.passes.layers import fold_scales
from tensorweld.passes.pipeline import OPTIMIZE, tidy
from tensorweld.passes.rewrite import rewrite


@dataclass(frozen=True, slots=True)
class Layer:
    """Whatever its layout, it takes rows of `channels` numbers to rows of `outputs` numbers."""

    node: Node
    side: int  # Which operand the weights are.
    is_nested: bool  # In a loop or a branch, where its values cannot be watched.

    @property
    def input(self) -> Value:
        return self.node.operands[1 - self.side]

    @property
    def output(self) -> Value:
        return self.node.results[0]

    @property
    def weights(self) -> ops.Constant:
        op = self.node.operands[self.side].op
        assert isinstance(op, ops.Constant)
        return op

    @property
    def convolution(self) -> ops.Convolution | None:
        return self.node.op if isinstance(self.node.op, ops.Convolution) else None

    @property
    def key(self) -> Hashable:
        """The same in each specialisation of a program, and for layers that use the same weights alike."""
        return self.weights, self.convolution, self._summed(self.side)

    @property
    def channel_axes(self) -> Axes:
        """Those of the input."""
        return self._summed(1 - self.side)

    @property
    def channels(self) -> int:
        """For a grouped convolution, those of one group."""
        return math.prod(pick(self.weights.type.shape, self._summed(self.side)))

    @property
    def outputs(self) -> int:
        return self.output.shape[-1] if self.convolution else math.prod(self._free(self.side))

    @property
    def depth_axes(self) -> Axes:
        """Those of the weights that are summed over: a convolution's window, and the channels."""
        return tuple(range(self.weights.type.rank - 1)) if self.convolution else self._summed(self.side)

    @property
    def weight_order(self) -> Axes:
        """The weights' axes, in the order in which `matrix` has them."""
        return self.depth_axes + other_axes(self.weights.type.rank, self.depth_axes)

    @property
    def is_grouped(self) -> bool:
        op = self.convolution
        return op is not None and max(op.feature_groups, op.batch_groups) > 1

    def matrix(self, weights: ops.Constant | None = None, dtype: DType = DType.F32) -> Array:
        """Its own weights, or others like them, as [*window, channels, outputs]."""
        array = (weights or self.weights).array.transpose(self.weight_order)
        with np.errstate(over="ignore"):
            array = np.ascontiguousarray(array, dtype.numpy)
        return array if self.convolution else array.reshape(self.channels, -1)

    def rows(self, x: Tensor) -> Tensor:
        """The input, with its channels along one last axis."""
        summed = self.channel_axes
        x = x.transpose(other_axes(x.rank, summed) + summed)
        return x if self.convolution else x.reshape((*self._free(1 - self.side), self.channels))

    def apply(self, rows: Tensor, matrix: Tensor) -> Tensor:
        """Rows of outputs, from operands that are laid out as `rows` and `matrix` give them."""
        op = self.convolution or ops.Dot((rows.rank - 1,), (0,))
        return rows.wrap(rows.b.add(op, rows.value, matrix.value))

    def restored(self, y: Tensor) -> Tensor:
        """Rows of outputs, in the type and layout of the layer's result."""
        y = y.astype(self.output.dtype)
        if self.side == 0:
            y = y.transpose((y.rank - 1, *range(y.rank - 1)))
        return y.reshape(self.output.shape)

    def _summed(self, side: int) -> Axes:
        op = self.node.op
        if isinstance(op, ops.Dot):
            return (op.lhs_contract, op.rhs_contract)[side]
        return (self.input.rank - 1 - side,)

    def _free(self, side: int) -> Shape:
        x = self.node.operands[side]
        return pick(x.shape, other_axes(x.rank, self._summed(side)))


def prepare(graph: Graph) -> Graph:
    """Takes a graph from a front end, and leaves each layer's weights as one constant beside it."""
    for step in OPTIMIZE:
        graph = step.run(graph)
    if (folded := fold_scales(graph)) is not graph:
        graph = tidy(folded)
    return remove_dead_code(rewrite(graph, _sink_constants))


def find_layers(graph: Graph) -> list[Layer]:
    """Those of a prepared graph: its own in order, and then the nested ones."""
    found = (_layer(node, part is not graph) for part in graph.walk() for node in working_nodes(part))
    return [layer for layer in found if layer]


def working_nodes(graph: Graph) -> list[Node]:
    """Those that depend on a parameter. For exact sizes the others fold, so they are never compressed."""
    varying, nodes = set(graph.parameters), []
    for node in graph.nodes:
        if isinstance(node.op, ops.Seed) or not varying.isdisjoint(node.operands):
            varying.update(node.results)
            nodes.append(node)
    return nodes


def name_of(node: Node, origins: Origins) -> str:
    """What the user's source calls it."""
    origin = origins.by_location.get(node.where) if node.where else None
    return (origin.label or origin.name) if origin else type(node.op).__name__.lower()


def isolated(b: Builder, node: Node) -> Value:
    """Copies a node of one result with its constants. Its other operands become parameters."""
    operands = [b.add(x.op) if isinstance(x.op, ops.Constant) else b.parameter(x.type) for x in node.operands]
    return b.add(node.op, *operands)


def _layer(node: Node, is_nested: bool) -> Layer | None:
    op = node.op
    is_product = isinstance(op, ops.Dot) and not op.lhs_batch
    if not is_product and not isinstance(op, ops.Convolution):
        return None
    sides = [side for side, x in enumerate(node.operands) if isinstance(x.op, ops.Constant)]
    dtype: DType = node.results[0].dtype
    if len(sides) != 1 or not (is_product or sides[0]) or not dtype.is_float or dtype.bits < 16:
        return None
    return Layer(node, sides[0], is_nested)


def _sink_constants(
    b: Builder, node: Node, operands: list[Value], regions: list[Graph]
) -> Sequence[Value] | None:
    """Gives loops and branches their own copies of the constants that they are passed."""
    if not isinstance(node.op, ops.Loop | ops.Case):
        return None
    first, passed = (node.op.varying, operands) if isinstance(node.op, ops.Loop) else (0, operands[1:])
    known = {at: x.op for at, x in enumerate(passed) if at >= first and isinstance(x.op, ops.Constant)}
    return b.node(node.op, operands, [_with_constants(x, known) for x in regions]) if known else None


def _with_constants(region: Graph, known: dict[int, ops.Constant]) -> Graph:
    b = Builder()
    parameters = [b.parameter(type) for type in region.parameter_types]
    arguments = [b.add(known[at]) if at in known else x for at, x in enumerate(parameters)]
    return rewrite(b.finish(b.inline(region, arguments)), _sink_constants)
