"""Proves bounds of integer scalars from all that is known where they are computed.

To the affine forms of counters this adds what a branch's test says inside that branch, and the bounds that a
loop's carries keep. In an insertion sort, `j` starts at `i - 1`, only falls, and has passed `j >= 0` whenever
the body runs, so `x[j + 1]` is in range. Such bounds are guessed, and then checked by induction.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from tensorweld.analysis.affine import Affine, Scope
from tensorweld.analysis.ranges import Ranges, parameter_ranges, value_range
from tensorweld.ir import ops, sizes
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import splat
from tensorweld.ir.types import DType, TensorType

_DEEPEST_TEST: Final = 8
_MOST_FACTS: Final = 8
_MOST_CARRIES: Final = 8
# A carry that moves by no more than the drift in each step would take years to get so far.
_DRIFT: Final = 8
_FAR: Final = 1 << 60
_INDEX: Final = TensorType(DType.I64)


class Proofs:
    """About the scalars of a graph and of its regions. A region is analysed when it is first asked about."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._scopes: dict[Graph, Scope] = {}

    def contain(self, x: Value, low: int, high: int) -> bool:
        """Whether it is sure to be from `low` to `high`, which may be formulas."""
        least, greatest = value_range(x, self._ranges)
        if isinstance(op := x.op, ops.SizeValue):
            least = greatest = op.size
        if sizes.surely_le(low, least) and sizes.surely_le(greatest, high):
            return True
        scope = self.scope_of(x)
        form = scope.of(x)
        return scope.proves(scope.of_size(low), form) and scope.proves(form, scope.of_size(high))

    def scope_of(self, x: Value) -> Scope:
        return self._scope(self._homes[x]) if x in self._homes else Scope()

    @functools.cached_property
    def _ranges(self) -> Ranges:
        return parameter_ranges(self._graph)

    @functools.cached_property
    def _homes(self) -> dict[Value, Graph]:
        """Passes may leave one value in two regions, and nothing is then known of where it is."""
        pairs = [
            (x, part)
            for part in self._graph.walk()
            for x in (*part.parameters, *(x for node in part.nodes for x in node.results))
        ]
        uses = Counter(x for x, _ in pairs)
        return {x: part for x, part in pairs if uses[x] == 1}

    @functools.cached_property
    def _owners(self) -> dict[Graph, tuple[Node, Graph]]:
        """The loop or branch that runs each region, and the graph that it is in. Shared ones are left out."""
        found = [
            (x, (node, part)) for part in self._graph.walk() for node in part.nodes for x in node.regions
        ]
        uses = Counter(x for x, _ in found)
        return {x: own for x, own in found if uses[x] == 1 and isinstance(own[0].op, ops.Loop | ops.Case)}

    def _scope(self, region: Graph) -> Scope:
        if region not in self._scopes:
            node, outer = self._owners.get(region, (None, region))
            self._scopes[region] = _inside(self._scope(outer), node, region) if node else Scope()
        return self._scopes[region]


def _inside(scope: Scope, node: Node, region: Graph) -> Scope:
    if isinstance(node.op, ops.Case):
        return _in_branch(scope, node, region, _DEEPEST_TEST)
    return _Induction(scope, node).proved() if region is node.regions[-1] else scope.inside(node, region)


def _is_branch(x: Value) -> bool:
    return type(x.op) is ops.Case


def _in_branch(scope: Scope, case: Node, branch: Graph, depth: int) -> Scope:
    inner, index = scope.inside(case, branch), case.operands[0]
    is_if = type(case.op) is ops.Case and len(case.regions) == 2 and len(set(case.regions)) == 2
    if is_if and isinstance(index.op, ops.Convert) and index.operands[0].dtype is DType.BOOL:
        _assume(inner, _implied(scope, index.operands[0], branch is case.regions[1], depth))
    return inner


def _assume(scope: Scope, facts: Sequence[Affine]) -> None:
    scope.facts = (*scope.facts, *(x for x in facts if not any(x is y for y in scope.facts)))[-_MOST_FACTS:]


def _may_be(test: Value, holds: bool) -> bool:
    return (constant := splat(test)) is None or bool(constant) == holds


def _implied(scope: Scope, test: Value, holds: bool, depth: int = _DEEPEST_TEST) -> list[Affine]:
    """Forms that are not negative when a boolean scalar has this value."""
    op, operands = test.op, test.operands
    if not depth or not test.node:
        return []
    if op == ops.Apply(Fn.NOT):
        return _implied(scope, operands[0], not holds, depth - 1)
    if op == ops.Apply(Fn.AND if holds else Fn.OR):
        return [fact for x in operands for fact in _implied(scope, x, holds, depth - 1)]
    if isinstance(op, ops.Compare) and operands[0].dtype.is_integer:
        margin = scope.margin(test)
        if op.direction in (Direction.EQ, Direction.NE):
            return [margin, margin * -1] if holds == (op.direction is Direction.EQ) else []
        return [margin if holds else margin * -1 - 1]
    ways = [x for x in test.node.regions if _is_branch(test) and _may_be(x.results[test.index], holds)]
    if len(ways) != 1:
        return []
    inner = _in_branch(scope, test.node, ways[0], depth - 1)  # As for Python's `a and b`.
    return [*inner.facts, *_implied(inner, ways[0].results[test.index], holds, depth - 1)]


def _conjuncts(test: Value) -> list[Value]:
    is_both = test.op == ops.Apply(Fn.AND)
    return list(test.operands) if is_both else [test]


class _Bound(NamedTuple):
    """Whenever the body starts, `sign * carry >= least`."""

    slot: int
    sign: int
    least: Affine
    is_far: bool = False


class _Induction:
    """Starts with all the bounds that might hold, and drops those that a step may break until none does."""

    def __init__(self, outer: Scope, loop: Node) -> None:
        self._outer, self._loop, self._body = outer, loop, loop.regions[-1]
        self._slots = [at for at, x in enumerate(loop.results) if x.type.is_static and x.type == _INDEX]

    def proved(self) -> Scope:
        if not 0 < len(self._slots) <= _MOST_CARRIES:
            return self._scope([])
        body = self._body
        self._goes_on = self._tests([*body.results, *body.parameters[len(body.results) :]])
        outer = self._outer
        entry = [x for test in self._tests(self._loop.operands) for x in _implied(outer, test, True)]
        bounds = [x for x in self._guesses() if outer.proves(x.least, self._first(x.slot) * x.sign, entry)]
        while True:
            scope = self._scope(bounds)
            if len(kept := [x for x in bounds if self._is_kept(scope, x)]) == len(bounds):
                return scope
            bounds = kept

    def _first(self, slot: int) -> Affine:
        return self._outer.of(self._loop.operands[slot])

    def _tests(self, values: Sequence[Value]) -> list[Value]:
        """What is true of these values of the loop's operands, if it then takes a step."""
        if isinstance(self._loop.op, ops.For):
            return []
        return _conjuncts(Builder().inline(self._loop.regions[0], values)[0])

    def _guesses(self) -> list[_Bound]:
        ends = [(slot, sign) for slot in self._slots for sign in (1, -1)]
        far = [_Bound(slot, sign, self._first(slot) * sign - _FAR, True) for slot, sign in ends]
        found = [_Bound(slot, sign, self._first(slot) * sign) for slot, sign in ends]
        found += [_Bound(slot, 1, Affine()) for slot in self._slots]
        scope = self._scope(far)
        first_own = min(scope.of(self._body.parameters[slot]).terms[0][0].number for slot in self._slots)
        for slot in self._slots:
            for way in _Way(scope, self._body.results[slot], self._goes_on).walk():
                bounds = (_Bound(slot, k, way.form * k - fact) for fact in way.facts for k in (1, -1))
                found += (x for x in bounds if all(y.number < first_own for y, _ in x.least.terms))
        return far + found

    def _scope(self, bounds: Sequence[_Bound]) -> Scope:
        scope, (lowest, highest) = self._outer.inside(self._loop, self._body), DType.I64.limits
        for slot in self._slots:
            lows, highs = ([x.least * sign for x in bounds if x[:2] == (slot, sign)] for sign in (1, -1))
            form = Affine.between([Affine(lowest), *lows], [Affine(highest), *highs])
            scope.bind(self._body.parameters[slot], form)
        return scope

    def _is_kept(self, scope: Scope, bound: _Bound) -> bool:
        before = scope.of(self._body.parameters[bound.slot]) * bound.sign
        least = before - _DRIFT if bound.is_far else bound.least
        return _Way(scope, self._body.results[bound.slot], self._goes_on).is_at_least(least, bound.sign)


class _Way:
    """A carry's next value, on the paths through the body after which all the tests are true."""

    def __init__(self, scope: Scope, x: Value, tests: Sequence[Value]) -> None:
        self._scope, self._x, self._tests = scope, x, tests
        self.form = scope.of(x)
        self.facts = [fact for test in tests for fact in _implied(scope, test, True)]

    def is_at_least(self, least: Affine, sign: int) -> bool:
        if self._scope.proves(least, self.form * sign, self.facts):
            return True
        return _is_branch(self._x) and all(x.is_at_least(least, sign) for x in self._arms())

    def walk(self) -> Iterator["_Way"]:
        yield self
        for arm in self._arms():
            yield from arm.walk()

    def _arms(self) -> Iterator["_Way"]:
        """If a branch gives the value, the same in each arm that can lead to another step."""
        if (case := self._x.node) is None or not _is_branch(self._x):
            return
        for arm in case.regions:
            tests = [arm.results[test.index] for test in self._tests if test.node is case]
            if all(_may_be(test, True) for test in tests):
                yield _Way(
                    _in_branch(self._scope, case, arm, _DEEPEST_TEST), arm.results[self._x.index], tests
                )
