"""Decides which groups to merge, and on which side their new axis goes.

Groups that pass stacks to each other form a family, which is merged whole or not at all. It pays for
stacking what comes in and for unstacking what goes out, so long families gain and short ones do not.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops.elementwise import instructions
from tensorweld.ir.types import DType, TensorType, pick
from tensorweld.passes.merge import grouping
from tensorweld.passes.merge.grouping import Group
from tensorweld.passes.merge.stacks import (
    Blocks,
    Carry,
    MemberRun,
    Side,
    Stack,
    length,
    needs_gather,
    places_in,
    result_stacks,
    runs_of,
    sibling_carries,
)
from tensorweld.target import AVX2

# Rough cycles, with the vectors of AVX2 whatever the target.
_CODE: Final = 0.5  # Fetching an op's instructions, when each member has its own.
_KERNEL: Final = 16  # Starting loops, storing a result and waiting to load it again.
_ACROSS_LANES: Final = 3  # Summing the lanes of a vector.
_PIECE: Final = 4  # Each part of a concatenation.
_SLOW: Final = 12  # A function that takes several instructions.

_ASSUMED_STEPS: Final = 32  # Of a loop, over which what is done before and after it is spread.
_LARGEST_SHARE: Final = 0.8  # The model is rough, so merged code must be clearly quicker,
_LEAST_GAIN: Final = 48  # and by this many cycles.
_MANY_OPS: Final = 128  # With this many fewer ops to compile,
_LARGEST_SHARE_OF_MANY: Final = 0.9  # a smaller gain is enough.
_NOTHING: Final = TensorType(DType.BOOL)


@dataclass(frozen=True, slots=True)
class Loop:
    """What matters about the loop that a graph is the body of."""

    carried: int
    free_slots: Sequence[int]  # The carries that the condition does not read.


@dataclass(frozen=True, slots=True)
class Merger:
    """How to rebuild a graph."""

    groups: Sequence[Group]  # All of its nodes, in an order in which they can run.
    results: Mapping[Group, Sequence[Stack]]  # Of the groups that have several members.
    carries: Sequence[Carry]
    sides: Mapping[Stack, Side]


@dataclass(slots=True)
class Account:
    """The cycles of one family."""

    apart: float = 0
    ops_saved: int = 0
    largest: TensorType = _NOTHING  # Of the members that it computes at every step.
    merged: dict[Side, float] = field(default_factory=lambda: dict.fromkeys(Side, 0.0))

    def add(self, other: "Account") -> None:
        self.apart += other.apart
        self.ops_saved += other.ops_saved
        self.largest = max(self.largest, other.largest, key=lambda type: type.nbytes)
        for side in Side:
            self.merged[side] += other.merged[side]

    def best_side(self) -> Side | None:
        side = min(Side, key=self.merged.__getitem__)
        share = _LARGEST_SHARE_OF_MANY if self.ops_saved >= _MANY_OPS else _LARGEST_SHARE
        return side if self.merged[side] <= min(share * self.apart, self.apart - _LEAST_GAIN) else None


def choose(graph: Graph, loop: Loop | None) -> Merger | None:
    """None if there is nothing to gain."""
    if not (mergeable := grouping.candidates(graph)):
        return None
    fixed = grouping.invariants(graph, loop.carried if loop else None)
    groups = grouping.align(grouping.find_groups(graph, mergeable, fixed))
    if len(groups) == len(graph.nodes):
        return None
    ledger = _Ledger(graph, groups, loop, fixed)
    if len(parts := ledger.cut_to_fit()) > len(groups):
        ledger = _Ledger(graph, parts, loop, fixed)
    if not (sides := ledger.sides()):
        return None
    results = {group: stacks for group, stacks in ledger.results.items() if stacks[0] in sides}
    kept = [part for group in parts for part in ([group] if group in results else zip(group))]
    carries = [carry for carry in ledger.carries if carry.stack in sides]
    return Merger(grouping.in_program_order(graph, kept), results, carries, sides)


class _Ledger:
    """Adds up what each family would cost if every group were merged."""

    def __init__(self, graph: Graph, groups: Sequence[Group], loop: Loop | None, fixed: set[Value]) -> None:
        self._groups = groups
        self._fixed = fixed
        self.results = {group: result_stacks(group) for group in groups if len(group) > 1}
        self._stacks = [stack for stacks in self.results.values() for stack in stacks]
        self.carries = sibling_carries(graph, loop.free_slots, places_in(self._stacks)) if loop else []
        self._stacks += [carry.stack for carry in self.carries]
        self._places = places_in(self._stacks)
        self._leaders = {stack: stack for stack in self._stacks}
        self._accounts: defaultdict[Stack, Account] = defaultdict(Account)
        for group in groups:
            if len(group) > 1:
                self._enter_group(group, self.results[group])
            elif join := grouping.columns(group):
                self._enter_join(join[0])
        for carry in self.carries:
            self._enter_carry(carry)
        for x in dict.fromkeys(_read_alone(graph, groups, self.carries)):
            if x in self._places:
                for side in Side:
                    self._accounts[self._places[x][0]].merged[side] += unstacking(x, side)
        self._totals: defaultdict[Stack, Account] = defaultdict(Account)
        for stack, account in self._accounts.items():
            self._totals[self._leader(stack)].add(account)

    def sides(self) -> dict[Stack, Side]:
        """For the stacks of the families that gain."""
        best = {leader: total.best_side() for leader, total in self._totals.items()}
        return {stack: side for stack in self._stacks if (side := best[self._leader(stack)])}

    def cut_to_fit(self) -> list[Group]:
        """The groups of a family are all cut alike, so that their parts still line up."""
        parts = []
        for group in self._groups:
            if stacks := self.results.get(group):
                parts += grouping.cut(
                    group, grouping.part_size(self._totals[self._leader(stacks[0])].largest)
                )
            else:
                parts.append(group)
        return parts

    def _enter_join(self, column: grouping.Column) -> None:
        if stack := next((self._places[x][0] for x in column if x in self._places), None):
            self._accounts[stack].apart += len(column) * storing(column[0])
            self._enter_column(stack, column, is_stored=True)

    def _enter_group(self, group: Group, stacks: Sequence[Stack]) -> None:
        account = self._accounts[stacks[0]]
        if group[0].results[0] not in self._fixed:
            account.apart += len(group) * apart(group[0])
            account.ops_saved += len(group) - 1
            account.largest = group[0].results[0].type
            for side in Side:
                account.merged[side] += merged(group[0], len(group), side)
        for column in grouping.columns(group):
            self._enter_column(stacks[0], column)
        for stack in stacks[1:]:
            self._unite(stacks[0], stack)

    def _enter_carry(self, carry: Carry) -> None:
        account, member, count = self._accounts[carry.stack], carry.following[0], len(carry.slots)
        account.apart += count * storing(member)
        for side in Side:
            in_and_out = count * 2 * (storing(member) + unstacking(member, side))
            account.merged[side] += in_and_out / _ASSUMED_STEPS
        self._enter_column(carry.stack, carry.following, is_stored=True)

    def _enter_column(self, reader: Stack, column: grouping.Column, is_stored: bool = False) -> None:
        runs = runs_of(column, self._places)
        for run in runs:
            if isinstance(run.source, Stack):
                self._unite(reader, run.source)
        share = 1 / _ASSUMED_STEPS if self._fixed.issuperset(column) else 1
        for side in Side:
            stores = is_stored * storing(column[0], len(column))
            self._accounts[reader].merged[side] += share * stacking(column[0], runs, side) + stores

    def _unite(self, one: Stack, other: Stack) -> None:
        self._leaders[self._leader(one)] = self._leader(other)

    def _leader(self, stack: Stack) -> Stack:
        while (leader := self._leaders[stack]) is not stack:
            self._leaders[stack] = self._leaders[leader]
            stack = self._leaders[stack]
        return stack


def _read_alone(graph: Graph, groups: Sequence[Group], carries: Sequence[Carry]) -> Iterator[Value]:
    """The values that something needs by themselves."""
    for group in groups:
        if len(group) > 1:
            yield from group[0].operands[grouping.stacked_count(group[0]) :]
        elif not grouping.columns(group):
            yield from group[0].operands
    stacked = {slot for carry in carries for slot in carry.slots}
    yield from (x for slot, x in enumerate(graph.results) if slot not in stacked)


# The cycles of ops apart and merged, and of the copies that merging adds.


def apart(node: Node) -> float:
    """One member, left as it is."""
    if isinstance(node.op, ops.Reshape):
        return 0
    return _CODE + _overhead(node) + _alone(node)


def merged(node: Node, count: int, side: Side) -> float:
    """`count` members like this one."""
    result = node.results[0]
    if isinstance(node.op, ops.Reshape):
        return 0
    if isinstance(node.op, ops.Elementwise):
        flat = _vectors(count * result.type.size, node.operands[-1])
        # Fused with a broadcast or a sum, it runs row by row and not as one flat loop.
        rows = count * _row_by_row(result) if side is Side.FIRST else result.type.size * _row(count, result)
        return _weight(node) * (flat + rows) / 2 if result.shape else _weight(node) * flat
    if side is Side.FIRST:  # Each member still starts and finishes short loops of its own.
        return (count + 1) * _overhead(node) / 2 + count * _alone(node)
    steps = node.operands[0].type.size if isinstance(node.op, ops.Reduce) else result.type.size
    if isinstance(node.op, ops.Dot):
        steps *= math.prod(pick(node.operands[0].shape, node.op.lhs_contract))
        if steps > max(x.type.size for x in node.operands):
            steps *= 2  # Apart, a product of two matrices would have had a register tile.
    return _overhead(node) + steps * _row(count, result)


def storing(member: Value, count: int = 1) -> float:
    """Writing `count` values like `member` side by side."""
    return _PIECE + _vectors(count * member.type.size, member)


def unstacking(member: Value, side: Side) -> float:
    return 1 + (member.type.size if side is Side.LAST else _vectors(member.type.size, member))


def stacking(member: Value, runs: Sequence[MemberRun], side: Side) -> float:
    """Putting together a column of values like `member`."""
    count, size = sum(run.count for run in runs), member.type.size
    cycles, sources = 0.0, dict.fromkeys(run.source for run in runs)
    for source in sources:
        if side is Side.LAST and not isinstance(source, Stack) and (len(runs) > 1 or length(source) > 1):
            cycles += length(source) * size * (size > 1)  # It is transposed.
        if len(runs) > 1 and not isinstance(source, Stack | Blocks):
            cycles += storing(member)
    if needs_gather(runs):
        table = _vectors(sum(map(length, sources)) * size, member) if len(sources) > 1 else 0
        return cycles + _KERNEL + table + count * unstacking(member, side)
    if len(runs) > 1:
        return cycles + _KERNEL + _vectors(count * size, member)
    return cycles + (0 if runs[0].step in (0, 1) else count * unstacking(member, side) / 2)


def _vectors(elements: int, like: Value) -> int:
    """Narrow types are mostly computed in 32 bits, or mask values that are."""
    return -(-elements * max(like.dtype.itemsize, 4) // AVX2.vector_bytes)


def _row(elements: int, like: Value) -> int:
    """A row that ends within a vector has a masked tail, and puts the rows after it out of line."""
    vectors = _vectors(elements, like)
    return vectors + (vectors > 1 and _vectors(elements + 1, like) == vectors)


def _row_by_row(x: Value) -> int:
    row = next((size for size in reversed(x.shape) if size > 1), 1)
    return x.type.size // row * _row(row, x)


def _weight(node: Node) -> int:
    return _SLOW if instructions(node.op, DType.F32) > 1 else 1


def _overhead(node: Node) -> int:
    return _KERNEL if isinstance(node.op, ops.Dot | ops.Reduce | ops.DynamicUpdateSlice) else 0


def _alone(node: Node) -> float:
    x, result = node.operands[0], node.results[0]
    match node.op:
        case ops.Elementwise():
            return _weight(node) * _vectors(result.type.size, node.operands[-1])
        case ops.Reduce(axes):
            return _row_by_row(x) + (x.rank - 1 in axes) * _ACROSS_LANES * result.type.size
        case ops.Dot(lhs_contract):  # Lanes run along the result or the depth, whichever is quicker.
            depth = math.prod(pick(x.shape, lhs_contract))
            return min(depth * _row_by_row(result), result.type.size * (_row(depth, x) + _ACROSS_LANES))
    return _row_by_row(result)
