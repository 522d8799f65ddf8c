"""The plan: the steps that compute a graph, in order."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tensorweld.ir.graph import Aliases, Graph, Node, Value
from tensorweld.ir.sizes import ceiling
from tensorweld.schedule.bounds import Box, Span
from tensorweld.schedule.index import Var
from tensorweld.schedule.nest import Nest, storage


class Strip(Var):
    """Where a tile starts, along a loop whose tiles are sized at run time. Each takes `steps` of it."""

    __slots__ = ("steps",)

    def __init__(self, extent: int, steps: int) -> None:
        super().__init__(0, extent - 1)
        self.steps = steps


def tile_count(tile: Var) -> int:
    return ceiling(tile.extent, tile.steps) if isinstance(tile, Strip) else tile.extent


@dataclass(frozen=True, slots=True, eq=False)
class Stage:
    """What one tile runs of a nest."""

    nest: Nest
    loops: Mapping[Var, Span]
    staged: Box | None  # The part that a tile keeps for itself, or None if the results are materialised.


@dataclass(frozen=True, slots=True, eq=False)
class Fusion:
    """One kernel: for each combination of `tiles`, the stages in order. Tiles write disjoint parts."""

    tiles: tuple[Var, ...]
    stages: tuple[Stage, ...]
    parallel: bool
    cycles: float
    saved: float = 0  # The cycles that threads save, if it is parallel.
    at_home: bool = False  # Whether it must run on the calling thread, whose cache holds its data.

    @property
    def tasks(self) -> int:
        return math.prod(map(tile_count, self.tiles))

    @property
    def is_sized(self) -> bool:
        """Whether it has symbolic sizes. Its cycles are then those of the typical ones."""
        return any(stage.nest.signature.is_sized for stage in self.stages)

    @property
    def results(self) -> tuple[Value, ...]:
        return tuple(value for stage in self.stages if stage.staged is None for value in stage.nest.results)

    @property
    def reads(self) -> tuple[Value, ...]:
        """What the formulas read from other steps."""
        own = {value for stage in self.stages for value in stage.nest.results}
        read = (term.value for stage in self.stages for term in stage.nest.reads)
        return tuple(dict.fromkeys(value for value in read if value not in own))

    @property
    def parameters(self) -> tuple[Value, ...]:
        """The values whose buffers its kernel is launched with."""
        return self.reads + self.results

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.reads + self.stages[-1].nest.targets


@dataclass(frozen=True, slots=True, eq=False)
class Control:
    """A loop or a Case, with a plan for each region, or an effect."""

    node: Node
    regions: tuple["Plan", ...]

    @property
    def results(self) -> tuple[Value, ...]:
        return self.node.results

    @property
    def operands(self) -> tuple[Value, ...]:
        return tuple(map(storage, self.node.operands))


Step: TypeAlias = Fusion | Control


def replaced(graph: Graph, aliases: Aliases) -> dict[Value, Value]:
    """For each result that ends up where a parameter was, that parameter."""
    return {storage(graph.results[result]): graph.parameters[parameter] for result, parameter in aliases}


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    graph: Graph
    steps: tuple[Step, ...]
    aliases: Aliases = ()
    stack_bytes: int = 0  # For all its private buffers together.

    @property
    def replaces(self) -> dict[Value, Value]:
        return replaced(self.graph, self.aliases)

    @property
    def results(self) -> tuple[Value, ...]:
        return tuple(map(storage, self.graph.results))

    def fusions(self) -> list[Fusion]:
        """Every kernel, those inside loops and branches too."""
        found = []
        for step in self.steps:
            found += (
                [step] if isinstance(step, Fusion) else [f for plan in step.regions for f in plan.fusions()]
            )
        return found
