"""Algebraic simplification, constant folding and common subexpression elimination, in one sweep.

    %a = multiply %x, splat 1
    %b = add %a, %y                  ->      %b = add %x, %y
    %c = add %y, %x                          %d = multiply %b, %b
    %d = multiply %b, %c

The three feed each other, so a builder does them all as each node is added. Every rewrite is exact.
Afterwards splats are canonical, no node is unused, and only a Constant, a loop, a Case or a CustomCall has a
zero-sized operand or result.

The regions of loops and branches are specialised to their operands:

    while (i = 0, s = splat 2) { yield i + s, s }      ->      while (i = 0) { yield i + splat 2 }

A carry that never changes becomes an invariant. A splat or an iota that a region receives is rebuilt
inside it, and a value that is passed twice is passed once. A branch that is sure to run is inlined. The
ranges of counters and invariants go in too, and decide comparisons and clamps there.
"""

from collections.abc import Hashable, Sequence
from typing import Final

import numpy as np

from tensorweld.analysis.ranges import Ranges, counter_range, value_range
from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Op, Regions, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import Role
from tensorweld.passes.dead_code import used_nodes
from tensorweld.passes.fold import Folder
from tensorweld.passes.rewrite import fill, full_like, splat_constant
from tensorweld.passes.rules import Rules, arithmetic, empty, movement

_RULES: Final = Rules(movement.RULES, arithmetic.RULES)

# A rule's output is simplified in turn. A slice can sink that way through any number of nested
# concatenations, so this bounds the recursion.
_DEEPEST_REWRITE: Final = 24


def simplify(graph: Graph) -> Graph:
    return _Simplifier(Folder(graph), Fingerprints(), {}).rebuild(graph)


class _Simplifier(Builder):
    def __init__(self, folder: Folder, fingerprints: "Fingerprints", ranges: Ranges) -> None:
        super().__init__()
        self._folder = folder
        self._fingerprints = fingerprints
        self._ranges = ranges
        self._known: dict[Hashable, tuple[Value, ...]] = {}
        self._depth = 0

    def nested(self) -> "_Simplifier":
        inner = _Simplifier(self._folder, self._fingerprints, self._ranges)
        inner.where = self.where
        return inner

    def rebuild(self, graph: Graph) -> Graph:
        return self.finish(self.inline(graph, [self.parameter(type) for type in graph.parameter_types]))

    def finish(self, results: Sequence[Value]) -> Graph:
        return Graph(tuple(self.parameters), used_nodes(self.nodes, results), tuple(results))

    def node(self, op: Op, operands: Sequence[Value], regions: Regions = ()) -> tuple[Value, ...]:
        if regions:
            if isinstance(op, ops.Loop):
                return self._without_empties(self._loop(op, operands, regions))
            if isinstance(op, ops.WithSize) and op.symbol.role is Role.DATA:
                # Even an empty result keeps it alive, to test the guards and to give the results' shapes.
                return tuple(self._case(op, operands, regions))
            if isinstance(op, ops.Case):
                return self._without_empties(self._case(op, operands, regions))
            regions = [self.nested().rebuild(region) for region in regions]
        elif isinstance(op, ops.CustomCall):
            return self._without_empties(super().node(op, operands))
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

    def _as_is(self, op: Op, operands: Sequence[Value], regions: Regions) -> tuple[Value, ...]:
        """Adds a node, unless there is an equal one, without simplifying it."""
        key = self._fingerprints.key(op, operands, regions)
        if key not in self._known:
            self._known[key] = super().node(op, operands, regions)
        return self._known[key]

    def _without_empties(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self._empty(x) if 0 in x.shape else x for x in values)

    def _empty(self, like: Value) -> Value:
        shape = like.shape if like.type.is_static else (0,)
        nothing = self._as_is(ops.Constant.of(np.empty(shape, like.dtype.numpy)), (), ())
        return (nothing if like.type.is_static else self._as_is(ops.Reshape(like.shape), nothing, ()))[0]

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
        results = _RULES.apply(self, node) or self._decided_by_ranges(node)
        if results is None and (constants := self._folder.fold(node)) is not None:
            results = tuple(map(self.add, constants))
        self._depth -= 1
        return results

    def _decided_by_ranges(self, node: Node) -> tuple[Value, ...] | None:
        """i < n -> true and min(i, n) -> i, for integers where every i is below every n."""
        op = node.op
        is_clamp = isinstance(op, ops.Apply) and op.fn in (Fn.MINIMUM, Fn.MAXIMUM)
        if not (is_clamp or isinstance(op, ops.Compare)) or not node.operands[0].dtype.is_integer:
            return None
        if not is_clamp:
            is_always, is_ever = value_range(node.results[0], self._ranges)
            return (full_like(self, is_always, node.results[0]),) if is_always == is_ever else None
        for lesser, greater in node.operands, node.operands[::-1]:
            if value_range(lesser, self._ranges)[1] <= value_range(greater, self._ranges)[0]:
                return (lesser if op == ops.Apply(Fn.MINIMUM) else greater,)
        return None

    def _loop(
        self, op: ops.Loop, operands: Sequence[Value], regions: Regions, retries: int = 2
    ) -> list[Value]:
        """Simplifying the body can show that more carries are fixed, so it is then tried again."""
        carried, results = _changing_slots(regions[-1], operands), list(operands[: op.carried])
        inner = self.nested()
        if isinstance(op, ops.For):
            kept, conditions = [*carried, op.carried, op.carried + 1], []
            start, stop = (value_range(operands[slot], self._ranges) for slot in kept[-2:])
            if stop[1] <= start[0]:
                return results
            arguments = inner._arguments(operands, kept)
            self._ranges[arguments[op.carried]] = counter_range(start, stop)
            op = ops.For(len(carried), most_steps=stop[1] - start[0])
        else:
            kept, test = carried, self.nested()
            conditions = [test.finish(test.inline(regions[0], test._arguments(operands, kept)))]
            if (verdict := splat_constant(conditions[0].results[0])) and not verdict.array:
                return results
            op, arguments = ops.While(len(carried)), inner._arguments(operands, kept)
        stepped = inner.inline(regions[-1], arguments)
        regions = [*conditions, inner.finish([stepped[slot] for slot in carried])]
        passed = [operands[slot] for slot in kept] + _passed(_others(operands, kept))
        finals: Sequence[Value]
        if retries and len(_changing_slots(regions[-1], passed)) < len(carried):
            finals = self._loop(op, passed, regions, retries - 1)
        else:
            finals = self._as_is(op, passed, regions)
        for slot, final in zip(carried, finals, strict=True):
            results[slot] = final
        return results

    def _case(self, op: ops.Case, operands: Sequence[Value], branches: Regions) -> Sequence[Value]:
        index, *arguments = operands
        constant = splat_constant(index)
        if (constant or len(branches) == 1) and not isinstance(op, ops.WithSize):
            chosen = int(constant.array) if constant else 0
            return self.inline(branches[chosen if 0 <= chosen < len(branches) else -1], arguments)
        specialised = []
        for branch in branches:
            inner = self.nested()
            specialised.append(inner.finish(inner.inline(branch, inner._arguments(arguments, ()))))
        return self._as_is(op, [index, *_passed(arguments)], specialised)

    def _arguments(self, operands: Sequence[Value], kept: Sequence[int]) -> list[Value]:
        """The operands inside this region, whose parameters become those `kept`, then those still passed."""
        own = {slot: self.parameter(operands[slot].type) for slot in kept}
        fixed = _others(operands, kept)
        inside = {x: self.parameter(x.type) for x in _passed(fixed)}
        self._ranges.update((inside[x], value_range(x, self._ranges)) for x in inside if not x.shape)
        inside.update((x, _rebuild(self, x)) for x in fixed if _is_rebuilt(x))
        return [own.get(slot) or inside[x] for slot, x in enumerate(operands)]


def _others(operands: Sequence[Value], slots: Sequence[int]) -> list[Value]:
    return [operands[slot] for slot in sorted(set(range(len(operands))).difference(slots))]


def _is_rebuilt(x: Value) -> bool:
    return splat_constant(x) is not None or isinstance(x.op, ops.Iota | ops.SizeValue) or 0 in x.shape


def _rebuild(b: Builder, x: Value) -> Value:
    if constant := splat_constant(x):
        return fill(b, b.add(constant), x)
    return b.add(x.op) if isinstance(x.op, ops.Iota | ops.SizeValue) else b.full(0, x.dtype, x.shape)


def _passed(operands: Sequence[Value]) -> list[Value]:
    return [x for x in dict.fromkeys(operands) if not _is_rebuilt(x)]


def _changing_slots(body: Graph, operands: Sequence[Value]) -> list[int]:
    def is_fixed(result: Value, parameter: Value, initial: Value) -> bool:
        constant = splat_constant(result)
        return (
            result is parameter or 0 in result.shape or bool(constant and constant == splat_constant(initial))
        )

    carries = zip(body.results, body.parameters, operands, strict=False)
    return [slot for slot, carry in enumerate(carries) if not is_fixed(*carry)]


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
