"""Cuts long groups into parts, and puts the groups back in the program's own order.

Apart, each member finishes its work while its values are in the first-level cache. Merged, each op would
sweep over all the members before the next began. Parts that run one after another keep both gains.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from tensorweld.ir.graph import Graph
from tensorweld.ir.types import TensorType
from tensorweld.passes.merge.grouping import FEWEST_MEMBERS, Group

_STACK_BYTES: Final = 4096  # A few stacks are live at once.
_LINE_BYTES: Final = 64


def part_size(largest: TensorType) -> int:
    """For a family whose largest member is this. Across the members, it fills whole cache lines."""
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
