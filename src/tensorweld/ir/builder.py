"""Builds graphs one node at a time, checking types and threading the token of effects as it goes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorweld.errors import Location, ShapeError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Op, Regions, Types, Value
from tensorweld.ir.guards import Guards
from tensorweld.ir.ops.effects import TOKEN
from tensorweld.ir.sizes import Size, same
from tensorweld.ir.types import Array, Axes, DType, Shape, TensorType


class OpenRegion(NamedTuple):
    """A region before it is given a token. If it has effects, `tokens` are its first and its last."""

    graph: Graph
    tokens: tuple[Value, Value] | None = None

    def threaded(self, at: int) -> Graph:
        """With a token as the parameter at this position, and as the last result."""
        graph, (first, last) = self.graph, self.tokens or [Value(TOKEN)] * 2
        parameters = *graph.parameters[:at], first, *graph.parameters[at:]
        return Graph(parameters, graph.nodes, (*graph.results, last))


class Builder:
    """New nodes take their location from `where`. The helpers skip an op that would change nothing.

    A region that may have effects is built with `nested`, ended with `block` and added with `control`.
    """

    token: Value | None = None  # That of the latest effect.
    _first_token: Value | None = None
    _outer: "Builder | None" = None

    def __init__(self, where: Location | None = None) -> None:
        self.where = where
        self.parameters: list[Value] = []
        self.nodes: list[Node] = []
        self._failures: dict[ops.Failure, int] = {}  # Those of the whole program, with their numbers.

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
        """A program with effects ends in a Check."""
        if self.token:
            results = self.node(ops.Check(tuple(self._failures)), [self.token, *results])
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

    def effect(self, op: ops.Effect, *operands: Value) -> list[Value]:
        """Adds an effect after all those before it, and returns its results but the token."""
        self.token, *results = self.node(op, [self._latest_token(), *operands])
        return results

    def require(self, holds: Value, failure: ops.Failure) -> None:
        """The call fails unless every element of `holds` is true. The first failure is the one raised."""
        if holds.rank:
            holds = self.reduce(ops.Fn.AND, holds, self.full(True, DType.BOOL), tuple(range(holds.rank)))
        self.effect(ops.Assert(self._failures.setdefault(failure, len(self._failures) + 1)), holds)

    def _latest_token(self) -> Value:
        if self.token is None:
            self.token = self._first_token = Value(TOKEN) if self._outer else self.full(0, TOKEN.dtype)
        return self.token

    def nested(self) -> "Builder":
        """A builder for a region of a loop or branch that will be added here."""
        inner = Builder(self.where)
        inner._outer, inner._failures = self, self._failures
        return inner

    def block(self, results: Sequence[Value], parameters: Sequence[Value] | None = None) -> OpenRegion:
        """Ends a nested builder. `parameters` may put its own in another order, and add unused ones."""
        graph = Graph(
            tuple(self.parameters if parameters is None else parameters), tuple(self.nodes), tuple(results)
        )
        return OpenRegion(
            graph, (self._first_token, self.token) if self._first_token and self.token else None
        )

    def run(self, block: OpenRegion, arguments: Sequence[Value]) -> list[Value]:
        """As `inline`, with the block's effects after all those before it."""
        if not block.tokens:
            return self.inline(block.graph, arguments)
        *results, self.token = self.inline(block.threaded(0), [self._latest_token(), *arguments])
        return results

    def control(
        self, op: Op, operands: Sequence[Value], blocks: Sequence[OpenRegion], stops_at_failure: bool = True
    ) -> Sequence[Value]:
        """As `node` for a loop or a Case, which also passes the token if a block has effects.

        After a failure a While might never end, so it stops there, unless it is sure to end anyway.
        """
        if not any(block.tokens for block in blocks):
            return self.node(op, operands, [block.graph for block in blocks])
        if isinstance(op, ops.While) and blocks[0].tokens:
            return self._with_test_moved(op, operands, blocks, stops_at_failure)
        at = op.carried if isinstance(op, ops.Loop) else len(operands)
        operands = [*operands[:at], self._latest_token(), *operands[at:]]
        regions = [block.threaded(at - isinstance(op, ops.Case)) for block in blocks]
        if isinstance(op, ops.While):
            test, (goes_on, token) = Builder(self.where), regions[0].results
            if stops_at_failure:
                goes_on = test.apply(ops.Fn.AND, goes_on, _is_unset(test, token))
            regions[0] = Graph(regions[0].parameters, (*regions[0].nodes, *test.nodes), (goes_on,))
        op = replace(op, carried=at + 1) if isinstance(op, ops.Loop) else op
        *results, self.token = self.node(op, operands, regions)
        return results

    def _with_test_moved(
        self, op: ops.While, operands: Sequence[Value], blocks: Sequence[OpenRegion], stops_at_failure: bool
    ) -> Sequence[Value]:
        """A condition cannot give a token. So one with effects runs before the loop and after each step."""
        (condition, body), step = blocks, self.nested()
        passed = [*self.run(condition, operands), *operands]
        _, *own = (step.parameter(x.type) for x in passed)
        results = step.run(body, own)
        following = [*step.run(condition, [*results, *own[op.carried :]]), *results]
        test = self.region([x.type for x in passed], lambda _, flag, *rest: [flag])
        blocks = OpenRegion(test), step.block(following)
        return self.control(ops.While(op.carried + 1), passed, blocks, stops_at_failure)[1:]

    def branch(
        self, condition: Value, yes: Callable[..., Value], no: Callable[..., Value], *operands: Value
    ) -> Value:
        """`yes(builder, *operands)` if the scalar condition holds, and otherwise `no`."""
        types = [x.type for x in operands]
        regions = [self.region(types, lambda *given, body=body: [body(*given)]) for body in (no, yes)]
        return self.node(ops.Case(), [self.convert(condition, DType.I32), *operands], regions)[0]

    def constant(self, array: Array) -> Value:
        return self.add(ops.Constant.of(array))

    def define_size(self, count: Value, high: int | None, low: int = 0, is_local: bool = False) -> int:
        """A size that is this integer scalar, which must be from `low` to `high`. None is no bound.

        In a loop or a branch it `is_local`, and then needs a bound. Elsewhere, guards may be about it.
        """
        if (guards := Guards.current()) is None:
            problem = "a size here depends on the data, which this use of the program does not allow"
            fix = "compile it for the cpu back end, without memory_limit or autotune"
            raise UnsupportedError(problem, where=self.where, fix=fix)
        count = self.convert(count, DType.I64)
        size = guards.computed(self, count, low, high, is_local)
        self.add(ops.DefineSize(guards.symbols[-1]), count)
        return size

    def full(self, number: complex | Array, dtype: DType, shape: Shape = ()) -> Value:
        if isinstance(number, Size):
            return self.broadcast(self.convert(self.add(ops.SizeValue(number)), dtype), shape, ())
        with np.errstate(over="ignore"):
            return self.broadcast(self.constant(np.array(number, dtype.numpy)), shape, ())

    def apply(self, fn: ops.Fn, *operands: Value) -> Value:
        return self.add(ops.Apply(fn), *operands)

    def convert(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.add(ops.Convert(dtype), x)

    def broadcast(self, x: Value, shape: Shape, axes: Axes) -> Value:
        unchanged = same(x.shape, shape) and axes == tuple(range(x.rank))
        return x if unchanged else self.add(ops.Broadcast(shape, axes), x)

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x if same(x.shape, shape) else self.add(ops.Reshape(shape), x)

    def transpose(self, x: Value, axes: Axes) -> Value:
        return x if axes == tuple(range(x.rank)) else self.add(ops.Transpose(axes), x)

    def slice_axis(self, x: Value, axis: int, start: int, limit: int, stride: int = 1) -> Value:
        if same((start, limit, stride), (0, x.shape[axis], 1)):
            return x
        starts, limits, strides = [0] * x.rank, list(x.shape), [1] * x.rank
        starts[axis], limits[axis], strides[axis] = start, limit, stride
        return self.add(ops.Slice(tuple(starts), tuple(limits), tuple(strides)), x)

    def reduce(self, fn: ops.Fn, x: Value, initial: Value, axes: Axes) -> Value:
        body = self.region([initial.type] * 2, lambda inner, a, b: [inner.apply(fn, a, b)])
        return self.node(ops.Reduce(axes), [x, initial], [body])[0]


def expand(b: Builder, op: Op, operands: Sequence[Value], regions: Regions) -> Sequence[Value] | None:
    """Writes an op that StableHLO lacks in ops that it has. None for any other op."""
    if isinstance(op, ops.Assert):
        token, holds = operands
        own = b.add(ops.Select(), holds, b.full(0, token.dtype), b.full(op.number, token.dtype))
        return [first_failure(b, token, own)]
    if isinstance(op, ops.Composite):
        return op.define(b, operands, op.flags)
    if not isinstance(op, ops.For):
        return None
    at, (body,), step = op.carried, regions, Builder(b.where)
    counter = body.parameters[at]
    following = step.apply(ops.Fn.ADD, counter, step.full(1, counter.dtype))
    body = Graph(body.parameters, (*body.nodes, *step.nodes), (*body.results, following))
    below = ops.Compare(ops.Direction.LT)
    condition = b.region(body.parameter_types, lambda test, *xs: [test.add(below, *xs[at : at + 2])])
    return b.node(ops.While(at + 1), operands, [condition, body])[:at]


def first_failure(b: Builder, earlier: Value, later: Value) -> Value:
    """The status after two steps, from that of each."""
    return b.add(ops.Select(), _is_unset(b, earlier), later, earlier)


def _is_unset(b: Builder, token: Value) -> Value:
    return b.add(ops.Compare(ops.Direction.EQ), token, b.full(0, token.dtype))
