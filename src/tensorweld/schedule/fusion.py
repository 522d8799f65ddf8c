"""The second decision: which nests join a consumer's kernel, and which are kernels of their own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorweld.ir.graph import Node, Value
from tensorweld.ir.ops import Placement
from tensorweld.schedule.nest import Nest, Pattern, joins_small_pieces
from tensorweld.schedule.plan import Fusion
from tensorweld.schedule.tiling import Tiling, Tilings
from tensorweld.schedule.tuning import Tuning

_LIGHT = Pattern.MAP, Pattern.REDUCE  # A stage that seldom calls for other tiles than its reader has.
_MAX_STAGES = 16
_MAX_READS = 128  # Each is offered in turn, and pricing an offer takes time for each of the others.


@dataclass(eq=False)
class _Group:
    position: int
    tiling: Tiling
    nests: list[Nest]
    staged: set[Nest] = field(default_factory=set)
    offered_with: int = 0  # How many nests it and its reader had when it was last turned down.


class FusionPass:
    """Takes the nests from last to first, and offers each to the first kernel that reads it.

    If nothing else needs it, it is staged there; otherwise that kernel materialises it on the way.
    `needed_at` holds the values that must be in memory, and the position by which they must be.
    """

    def __init__(
        self,
        needed_at: Mapping[Value, int],
        pins: Mapping[Value, Placement],
        tilings: Tilings,
        tuning: Tuning,
    ) -> None:
        self._needed_at = needed_at
        self._pins = pins
        self._tuning = tuning
        self._tilings = tilings
        self._reads: dict[Nest, dict[Value, None]] = {}
        self._readers: dict[Value, set[_Group]] = defaultdict(set)

    def fusions(self, nests: Sequence[Nest], position: Mapping[Node, int]) -> list[Fusion]:
        groups = []
        for nest in nests:
            self._reads[nest] = dict.fromkeys(term.value for term in nest.reads)
            alone = self._tilings.best([nest], set())
            assert alone is not None
            group = _Group(position[nest.node], alone, [nest])
            # Staged, a packed operand calls for large tiles, which would keep its reader's other stages out.
            if self._pins.get(nest.results[0]) is Placement.STORE:
                self._note_reads(group, group)
            elif self._offer(group):
                continue
            groups.append(group)
        # A kernel that has gained stages of its own, or whose reader has, may now be worth staging whole.
        groups = [group for group in groups if not (self._deserves_another_try(group) and self._offer(group))]
        return [self._tilings.fusion(x.nests, x.staged, self._settled(x)) for x in reversed(groups)]

    def _settled(self, group: _Group) -> Tiling:
        if not group.tiling.is_searched:
            group.tiling = self._tilings.best(group.nests, group.staged) or group.tiling
        return group.tiling

    def _note_reads(self, group: _Group, reader: _Group) -> None:
        for nest in group.nests:
            for value in self._reads[nest]:
                self._readers[value].discard(group)
                self._readers[value].add(reader)

    def _consumers(self, group: _Group) -> set[_Group]:
        return set().union(*(self._readers[value] for value in group.nests[0].results))

    def _deserves_another_try(self, group: _Group) -> bool:
        consumers = self._consumers(group)
        if len(consumers) != 1 or len(group.staged) != len(group.nests) - 1:
            return False
        return group.offered_with != len(group.nests) + len(consumers.pop().nests)

    def _offer(self, group: _Group) -> bool:
        """Merges a group into the first kernel that reads its root, if that is allowed and pays."""
        consumers = self._consumers(group)
        first = min(consumers, key=lambda consumer: consumer.position, default=None)
        group.offered_with = len(group.nests) + (len(first.nests) if first else 0)
        why_not = group.nests[0].why_cut = self._join(group, first, len(consumers) == 1)
        self._note_reads(group, first if first and not why_not else group)
        return not why_not

    def _shared_operands(self, group: _Group, reader: _Group) -> list[Value]:
        """Values that could be staged in their turn, if these two kernels were one."""
        read = dict.fromkeys(value for nest in group.nests for value in self._reads[nest])
        computed = (value for value in read if value.operands and value not in self._needed_at)
        return [value for value in computed if self._readers[value] - {group} == {reader}]

    def _join(self, group: _Group, reader: _Group | None, only_reader: bool) -> str:
        """Says why not, if it does not."""
        root = group.nests[0]
        deadlines = [self._needed_at[value] for value in root.results if value in self._needed_at]
        pins = {self._pins.get(value) for value in root.results}
        if reader is None or any(deadline <= reader.position for deadline in deadlines):
            return "it is needed whole, as a result, by a loop or branch, or around an update"
        if Placement.MATERIALISE in pins:
            return "it is pinned"
        if root.targets or any(
            x in self._reads[nest] for x in reader.nests[0].targets for nest in group.nests
        ):
            return "it keeps an update in place"
        if len(reader.nests) + len(group.nests) > _MAX_STAGES:
            return f"a kernel has at most {_MAX_STAGES} stages"
        if sum(len(self._reads[nest]) for nest in reader.nests) > _MAX_READS:
            return f"its reader already reads over {_MAX_READS} tensors"
        if joins_small_pieces(root) or joins_small_pieces(reader.nests[0]):
            return "a concatenation of many small pieces is a kernel of its own"
        private = only_reader and not deadlines
        if not (private or group.tiling.sizes or reader.tiling.sizes or self._tilings.launches_are_dear):
            return "it is needed in several places, and small enough to stay in cache"
        staged = reader.staged | group.staged | ({root} if private else set())
        nests = reader.nests + group.nests
        saved = [*root.results, *self._shared_operands(group, reader)] if private else []
        alone = self._settled(group).cycles + sum(map(self._tilings.estimator.burden, saved))
        most = (1.02 if private else 0.95) * self._tuning.staging
        is_light = private and root is group.nests[-1] and root.pattern in _LIGHT and pins == {None}
        merged = (
            self._tilings.kept(nests, staged, reader.tiling) if is_light and reader.tiling.sizes else None
        )
        if merged is None or merged.cycles > reader.tiling.cycles + most * alone:
            if (merged := self._tilings.best(nests, staged)) is None:
                if private:
                    return "the two do not fit in a block's shared memory"
                return "it is needed in several places, and its first reader uses only part of it"
            ratio = merged.cycles / (self._settled(reader).cycles + alone)
            if ratio > most and Placement.STAGE not in pins:
                return f"inside its reader's tiles, the two would take an estimated {ratio:.2f} of the time"
        reader.nests += group.nests
        reader.tiling, reader.staged = merged, staged
        return ""
