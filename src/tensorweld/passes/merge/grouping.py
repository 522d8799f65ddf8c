"""Finds groups of independent nodes that do the same thing, and an order in which the groups can run.

This is list scheduling. Nodes whose operands are ready wait in buckets of their kind, and a whole bucket
runs at once. So no member of a group depends on another, and no two groups depend on each other.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Final, TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.passes.duplicates import Fingerprints
from tensorweld.passes.merge.batching import can_batch, stacked_count

FEWEST_MEMBERS: Final = 4

Group: TypeAlias = tuple[Node, ...]  # One node alone is left as it is.
_Kind: TypeAlias = tuple[tuple[Hashable, ...], Hashable]  # Where each operand comes from, and the op.


def candidates(graph: Graph) -> set[Node]:
    """The nodes that have enough lookalikes. Most graphs have few or none, and stop here."""
    kinds = defaultdict(list)
    for node in graph.nodes:
        if node.operands:
            kinds[node.op, node.operands[0].shape].append(node)
    common = (nodes for nodes in kinds.values() if len(nodes) >= FEWEST_MEMBERS)
    return {node for nodes in common for node in nodes if can_batch(node)}


def invariants(graph: Graph, carried: int | None) -> set[Value]:
    """The values made only of constants and, in a loop's body, of the operands that it does not carry."""
    fixed = set(() if carried is None else graph.parameters[carried:])
    for node in graph.nodes:
        if fixed.issuperset(node.operands) and not isinstance(node.op, ops.While | ops.Case):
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
