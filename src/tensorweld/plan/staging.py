"""The second decision: which nests join a consumer's kernel, and which are kernels of their own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorweld.ir.graph import Node, Value
from tensorweld.plan.bounds import reach_of
from tensorweld.plan.nest import Nest, Pattern
from tensorweld.plan.steps import Fusion
from tensorweld.plan.tiling import Tiler
from tensorweld.target.cpu import Target

_MAX_STAGES = 16


@dataclass(eq=False)
class _Group:
    position: int
    fusion: Fusion
    nests: list[Nest]
    staged: set[Nest] = field(default_factory=set)


def choose_fusions(
    nests: Sequence[Nest], position: Mapping[Node, int], needed_at: Mapping[Value, int], target: Target
) -> list[Fusion]:
    """Takes the nests from last to first, and offers each to the first kernel that reads it.

    If nothing else needs it, it is staged there; otherwise that kernel materialises it on the way.
    `needed_at` holds the values that must be in memory, and the position by which they must be.
    """
    reach = {nest: reach_of(nest) for nest in nests}
    tiler = Tiler(target, reach)
    groups = []
    readers: dict[Value, set[_Group]] = defaultdict(set)
    for nest in nests:
        group = _Group(position[nest.node], tiler.best([nest], set()), [nest])
        consumers = set().union(*(readers[value] for value in nest.results))
        deadlines = [needed_at[value] for value in nest.results if value in needed_at]
        first = min(consumers, key=lambda consumer: consumer.position, default=None)
        if first and _may_join(nest, first) and all(first.position < deadline for deadline in deadlines):
            private = len(consumers) == 1 and not deadlines
            staged = first.staged | {nest} if private else first.staged
            # Kernels too small to tile gain nothing by sharing a materialised value.
            if private or group.fusion.tiles or first.fusion.tiles:
                merged = tiler.best([*first.nests, nest], staged)
                if merged.cycles <= (first.fusion.cycles + group.fusion.cycles) * (1.02 if private else 0.9):
                    first.nests.append(nest)
                    first.fusion, first.staged, group = merged, staged, first
        if group is not first:
            groups.append(group)
        for value in reach[nest]:
            readers[value].add(group)
    return [group.fusion for group in reversed(groups)]


def _may_join(nest: Nest, group: _Group) -> bool:
    if nest.pattern in (Pattern.UPDATE, Pattern.SCATTER) or len(group.nests) >= _MAX_STAGES:
        return False
    targets = group.nests[0].targets
    return not any(term.value in targets for term in nest.reads)  # It would stop the update being in place.
