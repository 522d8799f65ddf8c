"""Finds groups of independent nodes that do the same thing, and an order in which the groups can run.

This is list scheduling. Nodes whose operands are ready wait in buckets of their kind, and a whole bucket
runs at once. So no member of a group depends on another, and no two groups depend on each other.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Final, TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import TensorType
from tensorweld.passes.rewrite import splat_constant
from tensorweld.passes.simplify import Fingerprints

FEWEST_MEMBERS: Final = 4

Group: TypeAlias = tuple[Node, ...]  # One node alone is left as it is.
_Kind: TypeAlias = tuple[tuple[Hashable, ...], Hashable]  # Where each operand comes from, and the op.

Column = tuple[Value, ...]  # Values of one type that are wanted as one stack.

_STACK_BYTES: Final = 4096  # A few stacks are live at once.
_LINE_BYTES: Final = 64

LARGEST_MEMBER: Final = 1024  # Elements. A larger tensor fills vectors and repays a kernel by itself.

_ALL_STACKED: Final = (
    ops.Elementwise,
    ops.Broadcast,
    ops.Reshape,
    ops.Transpose,
    ops.Reverse,
    ops.Slice,
    ops.Concatenate,
    ops.Dot,
)
_SOME_STACKED: Final = (ops.Reduce, ops.Pad, ops.DynamicSlice, ops.DynamicUpdateSlice)


def candidates(graph: Graph) -> set[Node]:
    """The nodes that have enough lookalikes. Most graphs have few or none, and stop here."""
    kinds = defaultdict(list)
    for node in graph.nodes:
        if node.operands:
            kinds[node.op, node.operands[0].shape].append(node)
    common = (nodes for nodes in kinds.values() if len(nodes) >= FEWEST_MEMBERS)
    return {node for nodes in common for node in nodes if can_batch(node)}


def can_stack(x: Value) -> bool:
    """Complex numbers wait until they are split into their parts."""
    return x.type.is_static and 0 < x.type.size <= LARGEST_MEMBER and not x.dtype.is_complex


def can_batch(node: Node) -> bool:
    return (
        isinstance(node.op, _ALL_STACKED + _SOME_STACKED)
        and all(map(can_stack, node.results + node.operands))
        and splat_constant(node.results[0]) is None
    )


def stacked_count(node: Node) -> int:
    """How many leading operands may differ between members. The rest are scalars that all must share."""
    if isinstance(node.op, ops.DynamicUpdateSlice):
        return 2
    return len(node.results if isinstance(node.op, _SOME_STACKED) else node.operands)


def invariants(graph: Graph, carried: int | None) -> set[Value]:
    """The values made only of constants and, in a loop's body, of the operands that it does not carry."""
    fixed = set(() if carried is None else graph.parameters[carried:])
    for node in graph.nodes:
        if fixed.issuperset(node.operands) and not isinstance(node.op, ops.Loop | ops.Case):
            fixed.update(node.results)
    return fixed


def find_groups(graph: Graph, mergeable: set[Node], fixed: set[Value]) -> list[Group]:
    """Every node of the graph, once."""
    agenda = _Agenda(graph, mergeable, fixed)
    users = defaultdict(list)
    waiting: Counter[Node] = Counter()
    for node in graph.nodes:
        for operand in node.operands:
            if operand.node:
                users[operand.node].append(node)
                waiting[node] += 1
        if not waiting[node]:
            agenda.add(node)
    groups = []
    while group := agenda.take():
        groups.append(group)
        for user in (user for node in group for user in users[node]):
            waiting[user] -= 1
            if not waiting[user]:
                agenda.add(user)
    return groups


@dataclass(slots=True)
class _Bucket:
    nodes: list[Node] = field(default_factory=list)
    height: int = 0  # The longest path from one of them to a result.

    @property
    def rank(self) -> tuple[int, int]:
        """Small buckets go first, so that large ones wait for stragglers; then those far from the end."""
        return max(len(self.nodes), FEWEST_MEMBERS - 1), -self.height


class _Agenda:
    def __init__(self, graph: Graph, mergeable: set[Node], fixed: set[Value]) -> None:
        self._mergeable = mergeable
        self._fixed = fixed
        self._heights = _heights(graph)
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._fingerprints = Fingerprints()
        self._origins: dict[Value, Value] = {}  # For a member's result, that of its group's first member.
        self._alone: list[Node] = []
        self._buckets: dict[_Kind, _Bucket] = {}
        self._hosts: dict[Hashable, _Kind] = {}
        self._queue: list[tuple[tuple[int, int], int, _Kind]] = []
        self._tickets = itertools.count()

    def add(self, node: Node) -> None:
        if node in self._mergeable:
            self._wait(node, self._kind(node))
        else:
            self._alone.append(node)

    def _wait(self, node: Node, kind: _Kind) -> None:
        bucket = self._buckets.setdefault(kind, _Bucket())
        bucket.nodes.append(node)
        bucket.height = max(bucket.height, self._heights[node])
        heapq.heappush(self._queue, (bucket.rank, next(self._tickets), kind))
        if len(bucket.nodes) == FEWEST_MEMBERS:
            self._hosts.update(dict.fromkeys(_traits(node, kind), kind))

    def _place_strays(self, nodes: list[Node], kind: _Kind) -> None:
        """A member that was simplified differently, as `1 * x` is, rejoins its family further on."""
        for trait in _traits(nodes[0], kind):
            host = self._hosts.get(trait)
            if host in self._buckets and len(self._buckets[host].nodes) >= FEWEST_MEMBERS:
                for node in nodes:
                    self._wait(node, host)
                return
        self._alone += nodes

    def take(self) -> Group:
        """What runs next, or nothing at the end."""
        while self._queue and not self._alone:
            rank, _, kind = heapq.heappop(self._queue)
            if kind not in self._buckets or self._buckets[kind].rank != rank:
                continue  # The bucket has run or grown since.
            nodes = self._buckets.pop(kind).nodes
            if len(nodes) < FEWEST_MEMBERS:
                self._place_strays(nodes, kind)
                continue
            nodes.sort(key=self._positions.__getitem__)
            for node in nodes:
                self._origins.update(zip(node.results, nodes[0].results, strict=True))
            return tuple(nodes)
        return (self._alone.pop(),) if self._alone else ()

    def _kind(self, node: Node) -> _Kind:
        """Members take each operand from one group, or all from none: that tells roles apart."""
        count = stacked_count(node)
        stacked, shared = node.operands[:count], node.operands[count:]
        sources = tuple(self._origins.get(x) or (x.type, x in self._fixed) for x in stacked)
        return sources, self._fingerprints.key(node.op, shared, node.regions) if shared else node.op


def _traits(node: Node, kind: _Kind) -> list[Hashable]:
    """Kinds with a trait in common do the same op, and take one operand from the same group."""
    sources, op = kind
    types = tuple(x.type for x in node.operands)
    return [(op, types, slot, source) for slot, source in enumerate(sources) if isinstance(source, Value)]


def _heights(graph: Graph) -> dict[Node, int]:
    heights = dict.fromkeys(graph.nodes, 0)
    for node in reversed(graph.nodes):
        for operand in node.operands:
            if operand.node:
                heights[operand.node] = max(heights[operand.node], heights[node] + 1)
    return heights


def is_join(node: Node) -> bool:
    """A concatenation of many equal parts is a stack in all but shape."""
    if not isinstance(node.op, ops.Concatenate) or len(node.operands) < FEWEST_MEMBERS:
        return False
    first = node.operands[0]
    return can_stack(first) and all(x.shape == first.shape for x in node.operands)


def columns(group: Group) -> list[Column]:
    """The stacks that a group reads."""
    first = group[0]
    if len(group) == 1:
        return [first.operands] if is_join(first) else []
    return [tuple(node.operands[slot] for node in group) for slot in range(stacked_count(first))]


def align(groups: Sequence[Group]) -> list[Group]:
    """Splits and orders each group to suit the groups that read it, so that stacks pass on without copies.

        a = (x0 * p, x1 * p, y0 * q, y1 * q)      ->      a = (x1 * p, x0 * p); b = (y0 * q, y1 * q)
        sin(a1, a0); cos(a2, a3)                          sin(a); cos(b)

    The parts of a group take its place in the order, which therefore stays valid.
    """
    owners = {node: index for index, group in enumerate(groups) if len(group) > 1 for node in group}
    wanted: defaultdict[int, list[Group]] = defaultdict(list)
    aligned = []
    for index in reversed(range(len(groups))):
        parts = _split(groups[index], wanted[index]) if index in wanted else [groups[index]]
        aligned += parts
        for column in (column for part in parts for column in columns(part)):
            by_owner: defaultdict[int, dict[Node, None]] = defaultdict(dict)
            for x in column:
                if x.node in owners:
                    by_owner[owners[x.node]][x.node] = None
            for owner, nodes in by_owner.items():
                wanted[owner].append(tuple(nodes))
    return aligned[::-1]


def _split(group: Group, wanted: Sequence[Group]) -> list[Group]:
    """The longest wishes come true first."""
    left = dict.fromkeys(group)
    parts = []
    for wish in sorted(wanted, key=len, reverse=True):
        if len(wish) < FEWEST_MEMBERS:
            break
        if all(node in left for node in wish):
            parts.append(wish)
            for node in wish:
                del left[node]
        elif any(node in left for node in wish):
            return [group]  # Overlapping ranges, as of neighbours in a chain, are slices of the whole.
    if 0 < len(left) < FEWEST_MEMBERS:
        return [group]
    return [*parts, tuple(left)] if left else parts


def part_size(largest: TensorType) -> int:
    """How many members a part has, if the family's largest is this. Together they fill whole cache lines.

    Apart, each member finishes its work while its values are in the first-level cache. Merged, each op would
    sweep over all the members before the next began. Parts that run one after another keep both gains.
    """
    lanes = _LINE_BYTES // max(largest.dtype.itemsize, 4)
    return max(_STACK_BYTES // largest.nbytes // lanes, 1) * lanes


def cut(group: Group, size: int) -> list[Group]:
    parts = [group[at : at + size] for at in range(0, len(group), size)]
    return parts if len(parts[-1]) >= FEWEST_MEMBERS else [*parts[:-1], *zip(parts[-1])]


def in_program_order(graph: Graph, groups: Sequence[Group]) -> list[Group]:
    """Of the groups that are ready, the one with the earliest member goes first."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    by_start = {min(map(positions.__getitem__, group)): group for group in groups}
    starts = {node: start for start, group in by_start.items() for node in group}
    readers, waiting = defaultdict(list), {}
    for start, group in by_start.items():
        needed = {starts[x.node] for node in group for x in node.operands if x.node}
        waiting[start] = len(needed)
        for other in needed:
            readers[other].append(start)
    ready = sorted(start for start, count in waiting.items() if not count)
    ordered = []
    while ready:
        start = heapq.heappop(ready)
        ordered.append(by_start[start])
        for reader in readers[start]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    return ordered
