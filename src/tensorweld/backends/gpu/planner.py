"""From a graph that was lowered for a GPU to its plan. The search is the CPU's, with other costs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tensorweld.analysis.trip_counts import step_count
from tensorweld.backends.gpu.blocks import Block, is_spread
from tensorweld.backends.gpu.costs import ASKING, MOST_SERIAL_STEPS, Estimator
from tensorweld.backends.gpu.target import Gpu
from tensorweld.backends.gpu.teams import choose_team
from tensorweld.ir import ops
from tensorweld.ir.graph import Aliases, Graph
from tensorweld.schedule.index import Var
from tensorweld.schedule.nest import Nest
from tensorweld.schedule.plan import Control, Fusion, Plan, Step
from tensorweld.schedule.planner import UntiledSchedule, fuse_and_tile, untiled_schedule
from tensorweld.schedule.tiling import Tiler, Tiling, Tilings
from tensorweld.schedule.tuning import Tuning

_USUAL_STEPS = 10  # Of a loop that is not counted.
_RECOMPUTE = 8  # A GPU does this many times a CPU's arithmetic in the time that it stores a value.


def make_plan(graph: Graph, gpu: Gpu, tuning: Tuning, aliases: Aliases = ()) -> Plan:
    tuning = replace(tuning, recompute=tuning.recompute * _RECOMPUTE)
    untiled = untiled_schedule(graph, partial(choose_team, gpu=gpu), tuning, aliases, hoists=False)
    serial = _Tilings(Estimator(gpu, in_serial_loop=True))
    plan = fuse_and_tile(untiled, _Tilings(Estimator(gpu)), tuning)
    if not gpu.has_serial_loops:
        return plan
    return _with_serial_loops(plan, untiled, lambda region: fuse_and_tile(region, serial, tuning))


def _with_serial_loops(
    plan: Plan, untiled: UntiledSchedule, serially: Callable[[UntiledSchedule], Plan]
) -> Plan:
    """Plans a loop again for one block, where its steps cost less than their launches would."""

    def best(step: Control) -> Control:
        untiled_regions = untiled.regions[step.node]
        regions = (
            _with_serial_loops(*pair, serially) for pair in zip(step.regions, untiled_regions, strict=True)
        )
        launched = Control(step.node, tuple(regions))
        fusions = [fusion for region in step.regions for fusion in region.fusions()]
        inner = [x for region in step.node.regions for x in region.all_nodes() if isinstance(x.op, ops.While)]
        if (
            not isinstance(step.node.op, ops.While)
            or len(fusions) > MOST_SERIAL_STEPS
            or any(fusion.cycles > ASKING for fusion in fusions)
            or any(step_count(loop) is None for loop in inner)
        ):
            return launched
        return min(launched, Control(step.node, tuple(map(serially, untiled_regions))), key=_cycles)

    return replace(plan, steps=tuple(best(x) if isinstance(x, Control) else x for x in plan.steps))


def _cycles(step: Step) -> float:
    if isinstance(step, Fusion):
        return step.cycles
    regions = [sum(map(_cycles, region.steps)) for region in step.regions]
    asking = ASKING * any(fusion.parallel for region in step.regions for fusion in region.fusions())
    if not isinstance(step.node.op, ops.While):
        return max(regions) + asking
    count = step_count(step.node)
    return _USUAL_STEPS * (sum(regions) + asking) if count is None else count * regions[1]


class _Tiler(Tiler):
    most_tiled = 6

    def sizes_along(self, var: Var) -> list[int]:
        return [var.extent, *(1 << k for k in reversed(range((var.extent - 1).bit_length())))]

    def other_paths(self, candidates: Sequence[list[int]]) -> list[list[tuple[int, ...]]]:
        """Until there are more tiles than processors all cuts look alike, and greed goes astray."""
        return [_path(candidates, lambda loop, size: -size), _path(candidates, lambda loop, size: loop)]


def _path(candidates: Sequence[list[int]], turn: Callable[[int, int], int]) -> list[tuple[int, ...]]:
    """Halves the loop whose turn is least, until every tile is one point."""
    choice, path = [0] * len(candidates), [(0,) * len(candidates)]
    while uncut := [loop for loop, sizes in enumerate(candidates) if choice[loop] + 1 < len(sizes)]:
        choice[min(uncut, key=lambda loop: turn(loop, candidates[loop][choice[loop]]))] += 1
        path.append(tuple(choice))
    return path


class _Tilings(Tilings):
    launches_are_dear = True

    def __init__(self, estimator: Estimator) -> None:
        super().__init__(estimator)
        self._gpu = estimator.gpu

    def kept(self, nests: Sequence[Nest], staged: set[Nest], earlier: Tiling) -> None:
        """Only a search knows what fits in shared memory."""

    def _search(self, nests: Sequence[Nest], staged: set[Nest]) -> Tiling | None:
        tiler = _Tiler(nests, staged, self.estimator)
        if is_spread(nests):
            return Tiling((), tiler.fusion(Tiling((), 0)).cycles)
        tiling = tiler.search()
        if tiling is None or len(nests) == 1:  # Alone, a stage takes its work in parts that fit.
            return tiling
        block = Block(tiler.fusion(tiling).stages, self.estimator.reach, self._gpu)
        return tiling if block.shared_bytes <= self._gpu.shared_bytes else None
