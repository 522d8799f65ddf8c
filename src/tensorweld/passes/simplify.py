"""Algebraic simplification, constant folding and common subexpression elimination, in one sweep.

    %a = multiply %x, splat 1
    %b = add %a, %y                  ->      %b = add %x, %y
    %c = add %y, %x                          %d = multiply %b, %b
    %d = multiply %b, %c

The three feed each other, so a builder does them all as each node is added. Every rewrite is exact.
Afterwards splats are canonical, no node is unused, and only a Constant, a While or a Case has a
zero-sized operand or result.
"""

from collections.abc import Hashable, Sequence
from typing import Final

import numpy as np

from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Op, Regions, Value
from tensorweld.passes.dead_code import used_nodes
from tensorweld.passes.duplicates import Fingerprints
from tensorweld.passes.fold import Folder
from tensorweld.passes.regions import Simplifying, simplify_case, simplify_loop
from tensorweld.passes.rules import arithmetic, broadcasts, conversions, empty, movement
from tensorweld.passes.rules.table import Rules

_RULES: Final = Rules(broadcasts.RULES, movement.RULES, arithmetic.RULES, conversions.RULES)

# A rule's output is simplified in turn. A slice can sink that way through any number of nested
# concatenations, so this bounds the recursion.
_DEEPEST_REWRITE: Final = 24


def simplify(graph: Graph) -> Graph:
    return _Simplifier(Folder(graph), Fingerprints()).rebuild(graph)


class _Simplifier(Simplifying):
    def __init__(self, folder: Folder, fingerprints: Fingerprints) -> None:
        super().__init__()
        self._folder = folder
        self._fingerprints = fingerprints
        self._known: dict[Hashable, tuple[Value, ...]] = {}
        self._depth = 0

    def nested(self) -> "_Simplifier":
        inner = _Simplifier(self._folder, self._fingerprints)
        inner.where = self.where
        return inner

    def rebuild(self, graph: Graph) -> Graph:
        return self.finish(self.inline(graph, [self.parameter(type) for type in graph.parameter_types]))

    def finish(self, results: Sequence[Value]) -> Graph:
        return Graph(tuple(self.parameters), used_nodes(self.nodes, results), tuple(results))

    def node(self, op: Op, operands: Sequence[Value], regions: Regions = ()) -> tuple[Value, ...]:
        if regions:
            if isinstance(op, ops.While):
                return self._without_empties(simplify_loop(self, operands, regions))
            if isinstance(op, ops.Case):
                return self._without_empties(simplify_case(self, operands, regions))
            regions = [self.nested().rebuild(region) for region in regions]
        key = self._fingerprints.key(op, operands, regions)
        results = self._known.get(key)
        if results is None:
            node = Node(op, operands, regions, self.where)
            results = self._replacement(node)
            if results is None:
                self.nodes.append(node)
                results = node.results
            self._known[key] = results
        return results

    def as_is(self, op: Op, operands: Sequence[Value], regions: Regions) -> tuple[Value, ...]:
        key = self._fingerprints.key(op, operands, regions)
        if key not in self._known:
            self._known[key] = super().node(op, operands, regions)
        return self._known[key]

    def _without_empties(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self._empty(x) if 0 in x.shape else x for x in values)

    def _empty(self, like: Value) -> Value:
        return self.as_is(ops.Constant.of(np.empty(like.shape, like.dtype.numpy)), (), ())[0]

    def _replacement(self, node: Node) -> tuple[Value, ...] | None:
        if isinstance(node.op, ops.Call):
            raise InternalError("calls must be inlined before a graph is simplified")
        if 0 in node.results[0].shape:  # The results of these ops all have one shape.
            return self._without_empties(node.results)
        for operand in node.operands:
            if 0 in operand.shape:
                return empty.RULES.apply(self, node)
        if self._depth == _DEEPEST_REWRITE:
            return None
        self._depth += 1
        results = _RULES.apply(self, node)
        if results is None and (constants := self._folder.fold(node)) is not None:
            results = tuple(map(self.add, constants))
        self._depth -= 1
        return results
