"""Finds whether the steps of a For depend on each other.

Steps can meet only in the loop's carries. They do not meet in an array of which each step writes elements
that no other step touches. Nor does their order matter to a carry that they only accumulate into.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Final, TypeAlias

from tensorweld.analysis.affine import Affine, Scope
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.ops.effects import TOKEN
from tensorweld.ir.patterns import splat
from tensorweld.ir.types import DType, Shape

_MOST_PAIRS: Final = 1024  # Of accesses to one array. Each pair takes a few proofs.


class SerialError(Exception):
    """Says why a loop's steps must run one after another."""


class Carry(Enum):
    """What the steps do with a carry, other than reducing into it."""

    ELEMENTS = auto()  # Each has elements of its own.
    LAST = auto()  # Each replaces it unread.
    TOKEN = auto()  # They pass it through their Asserts.
    STATUS = auto()  # The first that has failed sets it.


@dataclass(frozen=True, slots=True)
class Flag:
    """Any step may set the carry, an integer or boolean scalar, to this one number."""

    number: int


Role: TypeAlias = Carry | Flag | Fn


@dataclass(frozen=True, slots=True)
class Access:
    """A box of an array that is read or written. Its start is clamped on each axis that it may leave."""

    frame: Shape
    starts: tuple[Affine, ...]
    extents: tuple[Affine, ...]
    is_inside: tuple[bool, ...] = field(compare=False)

    def misses(self, other: "Access") -> bool:
        return self.frame == other.frame and (self._precedes(other) or other._precedes(self))

    def _precedes(self, other: "Access") -> bool:
        return any(
            self.is_inside[axis] and other.is_inside[axis] and (start + extent).surely_le(other.starts[axis])
            for axis, (start, extent) in enumerate(zip(self.starts, self.extents, strict=True))
        )


def access_of(node: Node, scope: Scope) -> Access:
    """Takes a Slice, a DynamicSlice or a DynamicUpdateSlice."""
    x, op = node.operands[0], node.op
    if isinstance(op, ops.Slice):
        starts = tuple(map(scope.of_size, op.starts))
        shape = tuple(limit - start for start, limit in zip(op.starts, op.limits, strict=True))
    else:
        starts = tuple(map(scope.of, node.operands[len(node.operands) - x.rank :]))
        shape = op.sizes if isinstance(op, ops.DynamicSlice) else node.operands[1].shape
    extents = tuple(map(scope.of_size, shape))
    axes = zip(starts, extents, x.shape, strict=True)
    is_inside = tuple(start.is_within(0, scope.of_size(size) - extent) for start, extent, size in axes)
    return Access(x.shape, starts, extents, is_inside)


class Footprint:
    """What one step reads and writes of a carried array. Raises SerialError if it uses all of it."""

    def __init__(self, body: Graph, slot: int, scope: Scope) -> None:
        self.reads: set[Access] = set()
        self.writes: set[Access] = set()
        self.versions: set[Value] = set()  # What the array is at each point, in inner regions too.
        self._name = _named(body.parameters[slot])
        self._require(self._follow(body, {slot}, scope) == {slot})

    def _require(self, holds: bool) -> None:
        if not holds:
            raise SerialError(f"each step needs the {self._name} that the one before it made")

    def _follow(self, region: Graph, slots: Collection[int], scope: Scope) -> set[int]:
        """From the parameters that are versions of the array, finds the results that are."""
        versions = {region.parameters[slot] for slot in slots}
        for node in region.nodes:
            if not (used := {at for at, x in enumerate(node.operands) if x in versions}):
                continue
            if isinstance(node.op, ops.Loop | ops.Case):
                versions.update(node.results[at] for at in self._follow_control(node, used, scope))
                continue
            is_read = isinstance(node.op, ops.Slice | ops.DynamicSlice)
            is_write = isinstance(node.op, ops.DynamicUpdateSlice)
            self._require(used == {0} and (is_read or is_write or isinstance(node.op, ops.Reshape)))
            if is_read or is_write:
                (self.reads if is_read else self.writes).add(access_of(node, scope))
            versions.update(() if is_read else node.results)
        self.versions |= versions
        return {at for at, x in enumerate(region.results) if x in versions}

    def _follow_control(self, node: Node, used: set[int], scope: Scope) -> set[int]:
        if isinstance(node.op, ops.Loop):
            self._require(
                not isinstance(node.op, ops.For) or not used & {node.op.carried, node.op.carried + 1}
            )
            *tests, made = (self._follow(x, used, scope.inside(node, x)) for x in node.regions)
            self._require(not any(tests) and made == {at for at in used if at < node.op.carried})
            return made
        self._require(0 not in used)
        made, *others = (
            self._follow(x, {at - 1 for at in used}, scope.inside(node, x)) for x in node.regions
        )
        self._require(all(other == made for other in others))
        return made


def _two_steps(loop: Node, scope: Scope) -> tuple[Scope, Scope]:
    """For any step of a For, and for any later one."""
    (body,) = loop.regions
    step = scope.inside(loop, body)
    return step, scope.inside(loop, body, after=step.of(body.parameters[len(loop.results)]))


def roles(loop: Node, scope: Scope) -> list[Role]:
    """Of each carry of a For in this scope. Raises SerialError if its steps may depend on each other."""
    (body,) = loop.regions
    if any(isinstance(node.op, ops.CustomCall) for node in body.all_nodes()):
        raise SerialError("its steps have effects, which must keep their order")
    found = [accumulation(body, slot) for slot in range(len(loop.results))]
    for slot in (slot for slot, role in enumerate(found) if role is None):
        _check_apart(loop, slot, scope)
    return [role or Carry.ELEMENTS for role in found]


def _check_apart(loop: Node, slot: int, scope: Scope) -> None:
    earlier, later = (Footprint(loop.regions[0], slot, step) for step in _two_steps(loop, scope))
    pairs = [
        *itertools.product(earlier.writes, later.reads | later.writes),
        *itertools.product(earlier.reads, later.writes),
    ]
    if len(pairs) > _MOST_PAIRS or not all(one.misses(other) for one, other in pairs):
        name = _named(loop.results[slot])
        raise SerialError(f"one step may write an element of the {name} that another reads or writes")


def _named(x: Value) -> str:
    return f"{x.type} array" if x.shape else f"{x.dtype} scalar"


def accumulation(body: Graph, slot: int) -> Role | None:
    """The role of a carry whose value no step looks at. None for any other."""
    found: set[Role] = set()
    if _ends_in(body, _accumulated(body, slot, found), slot, found):
        return found.pop() if len(found) == 1 else None
    parameter = body.parameters[slot]
    is_read = parameter in body.results or any(parameter in node.operands for node in body.nodes)
    return None if is_read else Carry.LAST


def _ends_in(region: Graph, made: list[int] | None, slot: int, found: set[Role]) -> bool:
    """Whether this result alone has the accumulation, or else replaces it as a flag does."""
    return made == [slot] or (made == [] and _sets_flag(region.results[slot], found))


def _sets_flag(x: Value, found: set[Role]) -> bool:
    if x.shape or not (x.dtype.is_integer or x.dtype is DType.BOOL) or (number := splat(x)) is None:
        return False
    found.add(Flag(int(number)))
    return True


def _accumulated(region: Graph, slot: int, found: set[Role]) -> list[int] | None:
    """The results that are a parameter with terms combined into it. None if it has any other use."""
    chain = {region.parameters[slot]}
    tests: set[Value] = set()  # Whether a status is still 0.
    for node in region.nodes:
        used = [at for at, x in enumerate(node.operands) if x in chain]
        if not tests.isdisjoint(node.operands):
            test = node.operands[0]
            if not isinstance(node.op, ops.Select) or used != [2] or node.operands[2] not in test.operands:
                return None
            found.add(Carry.STATUS)
            chain.update(node.results)
        elif used and _tests_status(node, used):
            tests.update(node.results)
        elif used:
            if (result := _link(node, used, found)) is None:
                return None
            chain.add(node.results[result])
    return (
        [at for at, x in enumerate(region.results) if x in chain]
        if tests.isdisjoint(region.results)
        else None
    )


def _tests_status(node: Node, used: Sequence[int]) -> bool:
    is_test = node.op == ops.Compare(Direction.EQ) and node.operands[0].type == TOKEN and len(used) == 1
    return is_test and splat(node.operands[1 - used[0]]) == 0


def _link(node: Node, used: list[int], found: set[Role]) -> int | None:
    """The result that carries on an accumulation which comes in by these operands."""
    match node.op:
        case ops.Apply(fn) if len(used) == 1 and (fn in ops.MONOIDS or (fn is Fn.SUBTRACT and used == [0])):
            found.add(Fn.ADD if fn is Fn.SUBTRACT else fn)
            return 0
        case ops.Assert() if used == [0]:
            found.add(Carry.TOKEN)
            return 0
        case ops.Select() if 0 not in used:
            return 0 if len(used) == 2 or _sets_flag(node.operands[3 - used[0]], found) else None
        case ops.Reshape():
            return 0
        case ops.Loop(carried) if len(used) == 1 and used[0] < carried:
            *tests, made = (_accumulated(region, used[0], found) for region in node.regions)
            is_carried = _ends_in(node.regions[-1], made, used[0], found)
            return used[0] if is_carried and all(test == [] for test in tests) else None
        case ops.Case() if len(used) == 1 and used != [0]:
            branches = [(region, _accumulated(region, used[0] - 1, found)) for region in node.regions]
            slot = next((made[0] for _, made in branches if made), None)
            return slot if slot is not None and all(_ends_in(*x, slot, found) for x in branches) else None
    return None
