"""The second decision: which nests join a consumer's kernel, and which are kernels of their own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorweld.ir.graph import Node, Value
from tensorweld.ir.ops import Placement
from tensorweld.plan.bounds import Reach, reach_of
from tensorweld.plan.estimate import Estimator
from tensorweld.plan.nest import Nest, Pattern
from tensorweld.plan.steps import Fusion
from tensorweld.plan.tiling import Tiler
from tensorweld.plan.tuning import Tuning
from tensorweld.target.cpu import Target

_MAX_STAGES = 16


@dataclass(eq=False)
class _Group:
    position: int
    fusion: Fusion
    nests: list[Nest]
    staged: set[Nest] = field(default_factory=set)


class Stager:
    """Takes the nests from last to first, and offers each to the first kernel that reads it.

    If nothing else needs it, it is staged there; otherwise that kernel materialises it on the way.
    `needed_at` holds the values that must be in memory, and the position by which they must be.
    """

    def __init__(
        self, needed_at: Mapping[Value, int], pins: Mapping[Value, Placement], target: Target, tuning: Tuning
    ) -> None:
        self._needed_at = needed_at
        self._pins = pins
        self._tuning = tuning
        self._reach: dict[Nest, Reach] = {}
        self._estimator = Estimator(target, tuning, self._reach)
        self._readers: dict[Value, set[_Group]] = defaultdict(set)

    def fusions(self, nests: Sequence[Nest], position: Mapping[Node, int]) -> list[Fusion]:
        groups = []
        for nest in nests:
            self._reach[nest] = reach_of(nest)
            alone = Tiler([nest], set(), self._reach, self._estimator).best()
            assert alone is not None
            consumers = set().union(*(self._readers[value] for value in nest.results))
            group = min(consumers, key=lambda consumer: consumer.position, default=None)
            nest.why_cut = self._join(alone, group, len(consumers) == 1)
            if group is None or nest.why_cut:
                group = _Group(position[nest.node], alone, [nest])
                groups.append(group)
            for value in self._reach[nest]:
                self._readers[value].add(group)
        return [group.fusion for group in reversed(groups)]

    def _join(self, alone: Fusion, group: _Group | None, only_reader: bool) -> str:
        """Adds a nest to a group, or says why not."""
        nest = alone.stages[0].nest
        deadlines = [self._needed_at[value] for value in nest.results if value in self._needed_at]
        pins = {self._pins.get(value) for value in nest.results}
        if group is None or any(deadline <= group.position for deadline in deadlines):
            return "it is needed whole, as a result, by a loop or branch, or around an update"
        if Placement.MATERIALISE in pins:
            return "it is pinned"
        targets = group.nests[0].targets
        if nest.pattern in (Pattern.UPDATE, Pattern.SCATTER) or any(x in targets for x in self._reach[nest]):
            return "it keeps an update in place"
        if len(group.nests) >= _MAX_STAGES:
            return f"its reader already has {_MAX_STAGES} stages"
        private = only_reader and not deadlines
        if not (private or alone.tiles or group.fusion.tiles):
            return "it is needed in several places, and small enough to stay in cache"
        staged = group.staged | {nest} if private else group.staged
        merged = Tiler([*group.nests, nest], staged, self._reach, self._estimator).best()
        if merged is None:
            return "it is needed in several places, and its first reader uses only part of it"
        ratio = merged.cycles / (group.fusion.cycles + alone.cycles)
        if ratio > (1.02 if private else 0.95) * self._tuning.staging and Placement.STAGE not in pins:
            return f"inside its reader's tiles, the two would take an estimated {ratio:.2f} of the time"
        group.nests.append(nest)
        group.fusion, group.staged = merged, staged
        return ""
