"""Writes a graph out again with each group as one op, and with the copies into and out of its stacks."""

import itertools
from collections.abc import Sequence
from typing import Final

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.axes import reordered
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, Shape, TensorType, other_axes, pick
from tensorweld.passes.dead_code import used_nodes
from tensorweld.passes.merge.choosing import Merger
from tensorweld.passes.merge.grouping import Column, Group, columns, is_join, stacked_count
from tensorweld.passes.merge.stacks import (
    Blocks,
    MemberRun,
    Side,
    Source,
    Stack,
    length,
    needs_gather,
    places_in,
    runs_of,
)
from tensorweld.passes.rewrite import splat_constant

_FAN_IN: Final = 8  # A concatenation may read every piece for every element, so a long one is a tree.


def rebuild(graph: Graph, merger: Merger) -> Graph:
    """Stacked carries come first among the parameters and results. The others follow in their order."""
    writer = _Writer(merger)
    stacked = {slot for carry in merger.carries for slot in carry.slots}
    for carry in merger.carries:
        writer.receive_stack(carry.stack)
    for slot, parameter in enumerate(graph.parameters):
        if slot not in stacked:
            writer.receive(parameter)
    for group in merger.groups:
        writer.write(group)
    results = [writer.column(carry.following, merger.sides[carry.stack]) for carry in merger.carries]
    results += [writer.alone(x) for slot, x in enumerate(graph.results) if slot not in stacked]
    return Graph(tuple(writer.b.parameters), used_nodes(writer.b.nodes, results), tuple(results))


class _Writer:
    def __init__(self, merger: Merger) -> None:
        self.b = Builder()
        self._merger = merger
        self._places = places_in(merger.sides)
        self._values: dict[Value, Value] = {}
        self._stacks: dict[Stack, Value] = {}

    def receive(self, parameter: Value) -> None:
        self._values[parameter] = self.b.parameter(parameter.type)

    def receive_stack(self, stack: Stack) -> None:
        member = stack.members[0]
        shape = self._merger.sides[stack].extend(member.shape, len(stack.members))
        self._stacks[stack] = self.b.parameter(TensorType(member.dtype, shape))

    def write(self, group: Group) -> None:
        node = group[0]
        self.b.where = node.where
        if len(group) > 1:
            stacks = self._merger.results[group]
            side = self._merger.sides[stacks[0]]
            operands = [self.column(column, side) for column in columns(group)]
            operands += map(self.alone, node.operands[stacked_count(node) :])
            self._stacks.update(zip(stacks, batch(self.b, node, operands, side), strict=True))
        elif is_join(node) and (place := next(filter(None, map(self._places.get, node.operands)), None)):
            self._values[node.results[0]] = self._join(node, self._merger.sides[place[0]])
        else:
            results = self.b.node(node.op, list(map(self.alone, node.operands)), node.regions)
            self._values.update(zip(node.results, results, strict=True))

    def alone(self, x: Value) -> Value:
        if x not in self._values:
            stack, index = self._places[x]
            whole = stored(self.b, self._stacks[stack])
            self._values[x] = unstack(self.b, whole, index, self._merger.sides[stack])
        return self._values[x]

    def column(self, column: Column, side: Side) -> Value:
        runs = runs_of(column, self._places)
        if needs_gather(runs):
            return self._gathered(runs, column[0], side)
        parts = []
        for is_loose, neighbours in itertools.groupby(runs, lambda run: isinstance(run.source, Value)):
            if is_loose:
                loose = [run.source for run in neighbours for _ in range(run.count)]
                parts.append(self._loose(loose, side))
            else:
                parts += [self._run(run, column[0], side) for run in neighbours]
        return concatenate(self.b, parts, side)

    def _loose(self, sources: Sequence[Source], side: Side) -> Value:
        return stack(self.b, [self._values[x] for x in sources if isinstance(x, Value)], side)

    def _run(self, run: MemberRun, member: Value, side: Side) -> Value:
        whole = self._whole(run.source, member, side)
        return every(self.b, whole, run.start, run.step, run.count, side)

    def _whole(self, source: Source, member: Value, side: Side) -> Value:
        if isinstance(source, Blocks):
            rows = self.b.reshape(self.alone(source.whole), (source.count, *member.shape))
            return from_first(self.b, rows, side)
        return self._stacks[source] if isinstance(source, Stack) else self._loose([source], side)

    def _gathered(self, runs: Sequence[MemberRun], member: Value, side: Side) -> Value:
        sources = dict.fromkeys(run.source for run in runs)
        loose = [source for source in sources if isinstance(source, Value)]
        wholes = [source for source in sources if not isinstance(source, Value)]
        parts = [self._whole(source, member, side) for source in wholes]
        parts += [self._loose(loose, side)] if loose else []
        ordered: list[Source] = [*wholes, *loose]
        offsets = dict(zip(ordered, itertools.accumulate(map(length, ordered), initial=0), strict=False))
        indices = [offsets[run.source] + index for run in runs for index in run.indices]
        table = stored(self.b, concatenate(self.b, parts, side))
        return stored(self.b, gather(self.b, table, indices, side))

    def _join(self, node: Node, side: Side) -> Value:
        """Moves the new axis to just outside the one that is concatenated along, and makes them one."""
        assert isinstance(node.op, ops.Concatenate)
        whole = stored(self.b, self.column(node.operands, side))
        rank = whole.rank - 1
        axes = list(side.shift(tuple(range(rank))))
        axes.insert(node.op.axis, side.axis(rank))
        return self.b.reshape(self.b.transpose(whole, tuple(axes)), node.results[0].shape)


def batch(b: Builder, node: Node, operands: Sequence[Value], side: Side) -> Sequence[Value]:
    """Does what `node` does, for every member of the stacks among `operands`."""
    rank = node.operands[0].rank
    axis = side.axis(rank)
    if isinstance(op := node.op, ops.Dot):
        if side is Side.LAST:
            return [_dot_across_lanes(b, op, node.results[0].shape, *operands)]
        batches = (0, *side.shift(op.lhs_batch)), (0, *side.shift(op.rhs_batch))
        return b.node(ops.Dot(side.shift(op.lhs_contract), side.shift(op.rhs_contract), *batches), operands)
    if isinstance(op, ops.DynamicSlice | ops.DynamicUpdateSlice):
        at = stacked_count(node) + axis
        dtype = operands[-1].dtype if rank else DType.I32
        operands = [*operands[:at], b.full(0, dtype), *operands[at:]]
    op = reordered(op, side.order(rank), side.order(node.results[0].rank), operands[0].shape[axis])
    return b.node(op, operands, node.regions)


def _dot_across_lanes(b: Builder, op: ops.Dot, shape: Shape, lhs: Value, rhs: Value) -> Value:
    """A Dot puts its batch axes first, so this is a sum of products over [*depth, *shape, members]."""
    depth, wide = pick(lhs.shape, op.lhs_contract), lhs.dtype.accumulator
    whole = (*depth, *shape, lhs.shape[-1])
    factors = []
    free_at = len(depth) + len(op.lhs_batch)
    for x, paired in (lhs, op.lhs_contract + op.lhs_batch), (rhs, op.rhs_contract + op.rhs_batch):
        free = other_axes(x.rank - 1, paired)
        places = {axis: place for place, axis in enumerate(paired)}
        places |= {axis: place for place, axis in enumerate(free, free_at)}
        free_at += len(free)
        axes = (*(places[axis] for axis in range(x.rank - 1)), len(whole) - 1)
        factors.append(b.broadcast(b.convert(x, wide), whole, axes))
    products = b.apply(Fn.MULTIPLY, *factors)
    return b.convert(b.reduce(Fn.ADD, products, b.full(0, wide), tuple(range(len(depth)))), lhs.dtype)


def stack(b: Builder, members: Sequence[Value], side: Side) -> Value:
    """Members are copied whole and then transposed together, which takes less code than a copy each."""
    shape = members[0].shape
    if all(x is members[0] for x in members):
        return repeat(b, members[0], len(members), side)
    scalars = [constant.array for x in members if (constant := splat_constant(x))]
    if len(scalars) == len(members):
        whole = side.extend(shape, len(members))
        return b.broadcast(b.constant(np.stack(scalars)), whole, (side.axis(len(shape)),))
    rows = [b.reshape(x, (1, *shape)) for x in members]
    while len(rows) > 1:
        rows = [concatenate(b, rows[at : at + _FAN_IN], Side.FIRST) for at in range(0, len(rows), _FAN_IN)]
    return from_first(b, rows[0], side)


def unstack(b: Builder, x: Value, index: int, side: Side) -> Value:
    axis = side.axis(x.rank - 1)
    return b.reshape(b.slice_axis(x, axis, index, index + 1), member_shape(x, side))


def member_shape(x: Value, side: Side) -> Shape:
    return pick(x.shape, other_axes(x.rank, (side.axis(x.rank - 1),)))


def repeat(b: Builder, member: Value, count: int, side: Side) -> Value:
    return b.broadcast(member, side.extend(member.shape, count), side.shift(tuple(range(member.rank))))


def from_first(b: Builder, x: Value, side: Side) -> Value:
    """Takes a stack whose new axis is first."""
    return x if side is Side.FIRST else b.transpose(x, (*range(1, x.rank), 0))


def to_first(b: Builder, x: Value, side: Side) -> Value:
    return x if side is Side.FIRST else b.transpose(x, (x.rank - 1, *range(x.rank - 1)))


def concatenate(b: Builder, stacks: Sequence[Value], side: Side) -> Value:
    return stacks[0] if len(stacks) == 1 else b.add(ops.Concatenate(side.axis(stacks[0].rank - 1)), *stacks)


def every(b: Builder, x: Value, start: int, step: int, count: int, side: Side) -> Value:
    """Evenly spaced members of a stack."""
    if step == 0:
        return repeat(b, unstack(b, x, start, side), count, side)
    axis, end = side.axis(x.rank - 1), start + (count - 1) * step
    part = b.slice_axis(x, axis, min(start, end), max(start, end) + 1, abs(step))
    return part if step > 0 else b.add(ops.Reverse((axis,)), part)


def gather(b: Builder, x: Value, indices: Sequence[int], side: Side) -> Value:
    shape = member_shape(x, side)
    axis = side.axis(len(shape))
    axes = ops.IndexAxes(side.shift(tuple(range(len(shape)))), (axis,), (axis,), 1)
    return b.add(ops.Gather(axes, side.extend(shape, 1)), x, b.constant(np.array(indices, np.int32)))


def stored(b: Builder, x: Value) -> Value:
    """Inlined, a stack would be computed member by member again, and a gather in every inner loop."""
    return b.add(ops.Pin(ops.Placement.STORE), x) if x.operands else x
