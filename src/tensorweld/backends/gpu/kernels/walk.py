"""Takes several of a stage's loops as one range, so that threads can share it out whatever its shape."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorweld.codegen.context import Point
from tensorweld.schedule.bounds import Span
from tensorweld.schedule.index import Index, Var, unflatten
from tensorweld.schedule.plan import Stage

Guards: TypeAlias = tuple[tuple[Index, int], ...]  # Each index must be from 0 to less than its size.


@dataclass(frozen=True, slots=True)
class Step:
    """Neighbouring points that one thread takes together. Their indices contain `lane`."""

    indices: dict[Var, Index] = field(default_factory=dict)
    lane: Var = field(default_factory=lambda: Var(0, 0))
    guards: Guards = ()  # Without these, the step lies outside the tensor or the tile.
    lane_guards: Guards = ()  # The same, where lanes differ.

    @property
    def points(self) -> list[Point]:
        across = self.lane if self.lane.extent > 1 else None
        return [Point(self.indices, across=across, column=k) for k in range(self.lane.extent)]


@dataclass(frozen=True, slots=True)
class Walk:
    """A step takes `width` points. If it is `padded`, no step runs on from one row into the next."""

    loops: Mapping[Var, Span]
    width: int = 1
    padded: bool = False

    @staticmethod
    def of(stage: Stage, variables: Iterable[Var], last: Iterable[Var] = ()) -> "Walk":
        """Any of the loops that are in `last` go innermost."""
        moved = set(last)
        return Walk({var: stage.loops[var] for var in sorted(variables, key=moved.__contains__)})

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the loops that take more or less than one step."""
        sizes = [span.extent for span in self.loops.values() if span.extent != 1] or [1]
        return (*sizes[:-1], sizes[-1] + (-sizes[-1] % self.width if self.padded else 0))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def steps(self) -> int:
        return self.size // self.width

    def step(self, number: Index, within: Step | None = None) -> Step:
        return self.at(number * self.width, within)

    def at(self, first: Index, within: Step | None = None) -> Step:
        """The step that starts at this point. At most one of it and `within` has lanes."""
        within = within or Step()
        lane = Var(0, self.width - 1) if self.width > 1 else within.lane
        offsets = iter(unflatten(first + Index.of(lane) if self.width > 1 else first, self.shape))
        indices, guards = dict(within.indices), [*within.guards, *within.lane_guards]
        for var, (start, extent) in self.loops.items():
            offset = Index() if extent == 1 else next(offsets)
            indices[var] = start + offset
            guards += [(offset, extent), (indices[var], var.extent)]
        guards += [(offset, 1) for offset in offsets]
        needed = dict.fromkeys(_needed(guards, lane))
        lanes_differ = tuple(guard for guard in needed if lane in guard[0].variables)
        return Step(
            indices, lane, tuple(guard for guard in needed if guard not in lanes_differ), lanes_differ
        )


def _needed(guards: Iterable[tuple[Index, int]], lane: Var) -> Iterator[tuple[Index, int]]:
    for index, size in guards:
        if not index.within(size):
            first = index - Index.of(lane)
            is_shared = index.stride(lane) == 1 and math.gcd(first.alignment, size) % lane.extent == 0
            yield first if is_shared else index, size
