"""Gives kernels smaller tiles, so that each thread needs less memory for the values that it stages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorweld.ir.graph import Value
from tensorweld.plan.bounds import Box, Reach, reach_of
from tensorweld.plan.estimate import Estimator
from tensorweld.plan.index import Var
from tensorweld.plan.nest import Nest
from tensorweld.plan.steps import Control, Fusion, Plan, Stage, Step
from tensorweld.plan.tiling import Tiler
from tensorweld.plan.tuning import Tuning
from tensorweld.target.cpu import Target

_MAX_SLOWDOWN = 8  # Small tiles compute again what their neighbours have computed.


def staged_bytes(stages: Sequence[Stage]) -> int:
    return sum(
        math.prod(span.extent for span in stage.staged) * value.dtype.itemsize
        for stage in stages
        if stage.staged is not None
        for value in stage.nest.results
    )


def retile(plan: Plan, cap: int, target: Target, tuning: Tuning) -> Plan:
    """Brings each kernel's staged bytes as near to `cap` as it can. Tiles never change a result."""

    def retiled(step: Step) -> Step:
        if isinstance(step, Control):
            return Control(step.node, tuple(retile(region, cap, target, tuning) for region in step.regions))
        return step if staged_bytes(step.stages) <= cap else _with_smaller_tiles(step, cap, target, tuning)

    return replace(plan, steps=tuple(map(retiled, plan.steps)))


def _with_smaller_tiles(fusion: Fusion, cap: int, target: Target, tuning: Tuning) -> Fusion:
    nests = [stage.nest for stage in reversed(fusion.stages)]
    staged = {stage.nest for stage in fusion.stages if stage.staged is not None}
    reach = {nest: reach_of(nest) for nest in nests}
    estimator = _FiningEstimator(target, tuning, reach, cap)
    tiler = Tiler(nests, staged, estimator)
    best = tiler.fusion(tiling) if (tiling := tiler.search()) else None
    if best is None or staged_bytes(best.stages) >= staged_bytes(fusion.stages):
        return fusion
    cycles = best.cycles / estimator.fine(best.stages)
    return replace(best, cycles=cycles) if cycles <= _MAX_SLOWDOWN * fusion.cycles else fusion


class _FiningEstimator(Estimator):
    """Overstates the cost of tiles that stage too much, the more the larger they are."""

    def __init__(self, target: Target, tuning: Tuning, reach: Mapping[Nest, Reach], cap: int) -> None:
        super().__init__(target, tuning, reach)
        self._cap = cap

    def fine(self, stages: Sequence[Stage]) -> float:
        """High enough that the search does not leave a brief kernel untiled, as it otherwise would."""
        excess = staged_bytes(stages) / self._cap
        return self.hand_off * excess if excess > 1 else 1

    def cycles(
        self, stages: Sequence[Stage], read: Mapping[Value, Box], tiles: Sequence[Var]
    ) -> tuple[float, float]:
        serial, shared = super().cycles(stages, read, tiles)
        return serial * self.fine(stages), shared * self.fine(stages)
