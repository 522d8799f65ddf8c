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
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Op, Regions, Value
from tensorweld.passes.dead_code import used_nodes
from tensorweld.passes.fold import Folder
from tensorweld.passes.rewrite import fill, splat_constant
from tensorweld.passes.rules import Rules, arithmetic, empty, movement

# Recognises nodes that compute the same thing, for common subexpression elimination.


def _commutes(op: Op, operands: Sequence[Value]) -> bool:
    """The larger of two complex numbers depends on their order if one has a NaN."""
    return isinstance(op, ops.Apply) and op.fn in ops.MONOIDS and not operands[0].dtype.is_complex


class Fingerprints:
    """Gives equal keys to equal nodes. Regions are equal if they have the same structure."""

    def __init__(self) -> None:
        self._by_graph: dict[Graph, int] = {}
        self._by_structure: dict[Hashable, int] = {}

    def key(self, op: Op, operands: Sequence[Value], regions: Regions) -> Hashable:
        if regions:
            return op, tuple(operands), tuple(map(self._number, regions))
        return op, frozenset(operands) if _commutes(op, operands) else tuple(operands)

    def _number(self, graph: Graph) -> int:
        if graph not in self._by_graph:
            structure = self._structure(graph)
            self._by_graph[graph] = self._by_structure.setdefault(structure, len(self._by_structure))
        return self._by_graph[graph]

    def _structure(self, graph: Graph) -> Hashable:
        places = {parameter: place for place, parameter in enumerate(graph.parameters)}
        nodes = []
        for node in graph.nodes:
            operands = [places[operand] for operand in node.operands]
            if _commutes(node.op, node.operands):
                operands.sort()
            nodes.append((node.op, tuple(operands), tuple(map(self._number, node.regions))))
            for result in node.results:
                places[result] = len(places)
        return graph.parameter_types, tuple(nodes), tuple(places[result] for result in graph.results)


# Specialises the regions of loops and branches to their operands, as a part of `simplify`.
#
#     while (i = 0, s = splat 2) { yield i + s, s }      ->      while (i = 0) { yield i + splat 2 }
#
# A carry that never changes becomes an invariant. A splat or an iota that a region receives is rebuilt
# inside it, and a value that is passed twice is passed once. A branch that is sure to run is inlined.


class Simplifying(Builder):
    """What this file needs from the builder that simplifies."""

    def nested(self) -> Builder:
        """A new builder like this one, for a region."""
        raise NotImplementedError

    def as_is(self, op: Op, operands: Sequence[Value], regions: Regions) -> tuple[Value, ...]:
        """Adds a node, unless there is an equal one, without simplifying it."""
        raise NotImplementedError


def _is_rebuilt(x: Value) -> bool:
    return splat_constant(x) is not None or isinstance(x.op, ops.Iota) or 0 in x.shape


def _rebuild(b: Builder, x: Value) -> Value:
    if constant := splat_constant(x):
        return fill(b, b.add(constant), x)
    return b.add(x.op) if isinstance(x.op, ops.Iota) else b.full(0, x.dtype, x.shape)


def _passed(operands: Sequence[Value]) -> list[Value]:
    return [x for x in dict.fromkeys(operands) if not _is_rebuilt(x)]


def _specialise(b: Builder, region: Graph, operands: Sequence[Value], carried: Sequence[int]) -> list[Value]:
    """Inlines the region. The parameters of `b` become the carried operands, then those still passed."""
    changing = {slot: b.parameter(operands[slot].type) for slot in carried}
    fixed = [x for slot, x in enumerate(operands) if slot not in changing]
    inside = {x: b.parameter(x.type) for x in _passed(fixed)}
    inside.update((x, _rebuild(b, x)) for x in fixed if _is_rebuilt(x))
    return b.inline(region, [changing.get(slot) or inside[x] for slot, x in enumerate(operands)])


def _changing_slots(body: Graph, operands: Sequence[Value]) -> list[int]:
    def is_fixed(result: Value, parameter: Value, initial: Value) -> bool:
        constant = splat_constant(result)
        return (
            result is parameter or 0 in result.shape or bool(constant and constant == splat_constant(initial))
        )

    carries = zip(body.results, body.parameters, operands, strict=False)
    return [slot for slot, carry in enumerate(carries) if not is_fixed(*carry)]


def simplify_loop(
    b: Simplifying, operands: Sequence[Value], regions: Regions, retries: int = 2
) -> list[Value]:
    """Simplifying the body can show that more carries are fixed, so it is then tried again."""
    condition, body = regions
    carried = _changing_slots(body, operands)
    test, step = b.nested(), b.nested()
    condition = test.finish(_specialise(test, condition, operands, carried))
    results = list(operands[: len(body.results)])
    verdict = splat_constant(condition.results[0])
    if verdict and not verdict.array:
        return results
    stepped = _specialise(step, body, operands, carried)
    body = step.finish([stepped[slot] for slot in carried])
    fixed = [operands[slot] for slot in sorted(set(range(len(operands))).difference(carried))]
    passed = [operands[slot] for slot in carried] + _passed(fixed)
    finals: Sequence[Value]
    if retries and len(_changing_slots(body, passed)) < len(carried):
        finals = simplify_loop(b, passed, [condition, body], retries - 1)
    else:
        finals = b.as_is(ops.While(len(carried)), passed, [condition, body])
    for slot, final in zip(carried, finals, strict=True):
        results[slot] = final
    return results


def simplify_case(b: Simplifying, operands: Sequence[Value], branches: Regions) -> Sequence[Value]:
    index, *arguments = operands
    constant = splat_constant(index)
    if constant or len(branches) == 1:
        chosen = int(constant.array) if constant else 0
        return b.inline(branches[chosen if 0 <= chosen < len(branches) else -1], arguments)
    specialised = []
    for branch in branches:
        inner = b.nested()
        specialised.append(inner.finish(_specialise(inner, branch, arguments, ())))
    return b.as_is(ops.Case(), [index, *_passed(arguments)], specialised)


_RULES: Final = Rules(movement.RULES, arithmetic.RULES)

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
