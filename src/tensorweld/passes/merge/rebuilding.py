"""Writes a graph out again with each group as one op."""

import itertools
from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import TensorType
from tensorweld.passes.dead_code import used_nodes
from tensorweld.passes.merge import packing
from tensorweld.passes.merge.aligning import Column, columns, is_join
from tensorweld.passes.merge.batching import Side, batch, stacked_count
from tensorweld.passes.merge.choosing import Merger
from tensorweld.passes.merge.grouping import Group
from tensorweld.passes.merge.stacks import Rows, Run, Source, Stack, length, needs_gather, places_in, runs_of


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
            whole = packing.stored(self.b, self._stacks[stack])
            self._values[x] = packing.unstack(self.b, whole, index, self._merger.sides[stack])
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
        return packing.concatenate(self.b, parts, side)

    def _loose(self, sources: Sequence[Source], side: Side) -> Value:
        return packing.stack(self.b, [self._values[x] for x in sources if isinstance(x, Value)], side)

    def _run(self, run: Run, member: Value, side: Side) -> Value:
        whole = self._whole(run.source, member, side)
        return packing.every(self.b, whole, run.start, run.step, run.count, side)

    def _whole(self, source: Source, member: Value, side: Side) -> Value:
        if isinstance(source, Rows):
            rows = self.b.reshape(self.alone(source.whole), (source.count, *member.shape))
            return packing.from_first(self.b, rows, side)
        return self._stacks[source] if isinstance(source, Stack) else self._loose([source], side)

    def _gathered(self, runs: Sequence[Run], member: Value, side: Side) -> Value:
        sources = dict.fromkeys(run.source for run in runs)
        loose = [source for source in sources if isinstance(source, Value)]
        wholes = [source for source in sources if not isinstance(source, Value)]
        parts = [self._whole(source, member, side) for source in wholes]
        parts += [self._loose(loose, side)] if loose else []
        ordered: list[Source] = [*wholes, *loose]
        offsets = dict(zip(ordered, itertools.accumulate(map(length, ordered), initial=0), strict=False))
        indices = [offsets[run.source] + index for run in runs for index in run.indices]
        table = packing.stored(self.b, packing.concatenate(self.b, parts, side))
        return packing.stored(self.b, packing.gather(self.b, table, indices, side))

    def _join(self, node: Node, side: Side) -> Value:
        """Moves the new axis to just outside the one that is concatenated along, and makes them one."""
        assert isinstance(node.op, ops.Concatenate)
        whole = packing.stored(self.b, self.column(node.operands, side))
        rank = whole.rank - 1
        axes = list(side.shift(tuple(range(rank))))
        axes.insert(node.op.axis, side.axis(rank))
        return self.b.reshape(self.b.transpose(whole, tuple(axes)), node.results[0].shape)
