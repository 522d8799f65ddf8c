"""Builds graphs one node at a time, checking types as it goes."""

from collections.abc import Callable, Sequence

import numpy as np

from tensorweld.errors import Location, ShapeError
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Op, Regions, Types, Value
from tensorweld.ir.types import Array, Axes, DType, Shape, TensorType


class Builder:
    """New nodes take their location from `where`. The helpers skip an op that would change nothing."""

    def __init__(self, where: Location | None = None) -> None:
        self.where = where
        self.parameters: list[Value] = []
        self.nodes: list[Node] = []

    def parameter(self, type: TensorType) -> Value:
        self.parameters.append(Value(type))
        return self.parameters[-1]

    def node(self, op: Op, operands: Sequence[Value], regions: Regions = ()) -> tuple[Value, ...]:
        """Adds a node and returns its results. Every node passes through here."""
        try:
            node = Node(op, operands, regions, self.where)
        except ShapeError as error:
            error.where = error.where or self.where
            raise
        self.nodes.append(node)
        return node.results

    def add(self, op: Op, *operands: Value) -> Value:
        """Adds a node with one result and no regions."""
        return self.node(op, operands)[0]

    def finish(self, results: Sequence[Value]) -> Graph:
        return Graph(tuple(self.parameters), tuple(self.nodes), tuple(results))

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        """Copies the nodes of `graph` here, and returns its results."""
        copies = dict(zip(graph.parameters, arguments, strict=True))
        outer = self.where
        for node in graph.nodes:
            self.where = node.where or outer
            results = self.node(node.op, [copies[operand] for operand in node.operands], node.regions)
            copies.update(zip(node.results, results, strict=True))
        self.where = outer
        return [copies[result] for result in graph.results]

    def region(self, types: Types, body: Callable[..., Sequence[Value]]) -> Graph:
        """The graph that `body(builder, *parameters)` builds."""
        inner = Builder(self.where)
        return inner.finish(body(inner, *map(inner.parameter, types)))

    def branch(
        self, condition: Value, yes: Callable[..., Value], no: Callable[..., Value], *operands: Value
    ) -> Value:
        """`yes(builder, *operands)` if the scalar condition holds, and otherwise `no`."""
        types = [x.type for x in operands]
        regions = [self.region(types, lambda *given, body=body: [body(*given)]) for body in (no, yes)]
        return self.node(ops.Case(), [self.convert(condition, DType.I32), *operands], regions)[0]

    def constant(self, array: Array) -> Value:
        return self.add(ops.Constant.of(array))

    def full(self, number: complex | Array, dtype: DType, shape: Shape = ()) -> Value:
        with np.errstate(over="ignore"):
            return self.broadcast(self.constant(np.array(number, dtype.numpy)), shape, ())

    def apply(self, fn: ops.Fn, *operands: Value) -> Value:
        return self.add(ops.Apply(fn), *operands)

    def convert(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.add(ops.Convert(dtype), x)

    def broadcast(self, x: Value, shape: Shape, axes: Axes) -> Value:
        unchanged = x.shape == shape and axes == tuple(range(x.rank))
        return x if unchanged else self.add(ops.Broadcast(shape, axes), x)

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.add(ops.Reshape(shape), x)

    def transpose(self, x: Value, axes: Axes) -> Value:
        return x if axes == tuple(range(x.rank)) else self.add(ops.Transpose(axes), x)

    def slice_axis(self, x: Value, axis: int, start: int, limit: int, stride: int = 1) -> Value:
        if (start, limit, stride) == (0, x.shape[axis], 1):
            return x
        starts, limits, strides = [0] * x.rank, list(x.shape), [1] * x.rank
        starts[axis], limits[axis], strides[axis] = start, limit, stride
        return self.add(ops.Slice(tuple(starts), tuple(limits), tuple(strides)), x)

    def reduce(self, fn: ops.Fn, x: Value, initial: Value, axes: Axes) -> Value:
        body = self.region([initial.type] * 2, lambda inner, a, b: [inner.apply(fn, a, b)])
        return self.node(ops.Reduce(axes), [x, initial], [body])[0]


def expand(b: Builder, op: Op, operands: Sequence[Value], regions: Regions) -> Sequence[Value] | None:
    """Writes an op that StableHLO lacks in ops that it has. None for any other op."""
    if not isinstance(op, ops.For):
        return None
    at, (body,), step = op.carried, regions, Builder(b.where)
    counter = body.parameters[at]
    following = step.apply(ops.Fn.ADD, counter, step.full(1, counter.dtype))
    body = Graph(body.parameters, (*body.nodes, *step.nodes), (*body.results, following))
    below = ops.Compare(ops.Direction.LT)
    condition = b.region(body.parameter_types, lambda test, *xs: [test.add(below, *xs[at : at + 2])])
    return b.node(ops.While(at + 1), operands, [condition, body])[:at]
