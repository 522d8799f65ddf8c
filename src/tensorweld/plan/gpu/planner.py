"""From a graph that was lowered for a GPU to its plan. The search is the CPU's, with other costs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorweld.ir.graph import Aliases, Graph
from tensorweld.plan.draft import make_draft
from tensorweld.plan.gpu.blocks import Block, is_spread
from tensorweld.plan.gpu.estimate import Estimator
from tensorweld.plan.index import Var
from tensorweld.plan.nest import Nest
from tensorweld.plan.planner import stage_draft
from tensorweld.plan.steps import Plan
from tensorweld.plan.tiling import Tiler, Tiling, Tilings
from tensorweld.plan.tuning import Tuning
from tensorweld.target.gpu import Gpu

_RECOMPUTE = 8  # A GPU does this many times a CPU's arithmetic in the time that it stores a value.


def make_plan(graph: Graph, gpu: Gpu, tuning: Tuning, aliases: Aliases = ()) -> Plan:
    tuning = replace(tuning, recompute=tuning.recompute * _RECOMPUTE)
    return stage_draft(make_draft(graph, gpu, tuning, aliases), _Tilings(gpu), tuning)


class _Tiler(Tiler):
    most_tiled = 6

    def sizes_along(self, var: Var) -> list[int]:
        return [var.extent, *(1 << k for k in reversed(range((var.extent - 1).bit_length())))]

    def other_paths(self, ladders: Sequence[list[int]]) -> list[list[tuple[int, ...]]]:
        """Until there are more tiles than processors all cuts look alike, and greed goes astray."""
        return [_path(ladders, lambda loop, size: -size), _path(ladders, lambda loop, size: loop)]


def _path(ladders: Sequence[list[int]], turn: Callable[[int, int], int]) -> list[tuple[int, ...]]:
    """Halves the loop whose turn is least, until every tile is one point."""
    rungs, path = [0] * len(ladders), [(0,) * len(ladders)]
    while uncut := [loop for loop, ladder in enumerate(ladders) if rungs[loop] + 1 < len(ladder)]:
        rungs[min(uncut, key=lambda loop: turn(loop, ladders[loop][rungs[loop]]))] += 1
        path.append(tuple(rungs))
    return path


class _Tilings(Tilings):
    launches_are_dear = True

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(Estimator(gpu))
        self._gpu = gpu

    def _search(self, nests: Sequence[Nest], staged: set[Nest]) -> Tiling | None:
        tiler = _Tiler(nests, staged, self.estimator)
        if is_spread(nests):
            return Tiling((), tiler.fusion(Tiling((), 0)).cycles)
        tiling = tiler.search()
        if tiling is None or len(nests) == 1:  # Alone, a stage takes its work in parts that fit.
            return tiling
        block = Block(tiler.fusion(tiling).stages, self.estimator.reach, self._gpu)
        return tiling if block.shared_bytes <= self._gpu.shared_bytes else None
