"""Finds the schedules that are worth timing: the cost model's best, under other assumptions."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from tensorweld.backends.cpu.costs import Estimator
from tensorweld.backends.cpu.planner import make_plan
from tensorweld.ir.graph import Aliases, Graph, Value
from tensorweld.schedule.bounds import Box, box_read, reach_of, union
from tensorweld.schedule.plan import Fusion, Plan
from tensorweld.schedule.printer import print_plan
from tensorweld.schedule.tuning import Tuning
from tensorweld.target import Target

# Factors for the knobs, with those that help most often first, since the budget may not reach the end.
_VARIATIONS: Final = (
    {"cache": 0.5},
    {"cache": 2},
    {"staging": 1.3},
    {"staging": 0.75},
    {"recompute": 4},
    {"recompute": 0.25},
    {"hand_off": 0.25},
    {"hand_off": 4},
    {"cache": 0.25},
    {"cache": 4},
    {"staging": 2, "cache": 2},
    {"staging": 0.4},
    {"recompute": 16, "staging": 1.3},
    {"recompute": 0.05},
    {"hand_off": 0.06},
    {"hand_off": 16},
)
_ASSUMED_TRIPS = 16


def rank_candidates(
    graph: Graph, target: Target, base: Tuning, deadline: float, aliases: Aliases = ()
) -> tuple[list[Tuning], bool]:
    """A tuning for each distinct plan but `base`'s, best first; and whether there was time to try all.

    `graph` is lowered. `deadline` is on the clock of `time.perf_counter`.
    """
    seen = {print_plan(make_plan(graph, target, base, aliases), notes=False)}
    estimates: dict[Tuning, float] = {}
    finished = True
    for tuning in _varied(base):
        if time.perf_counter() > deadline:
            finished = False
            break
        plan = make_plan(graph, target, tuning, aliases)
        if (text := print_plan(plan, notes=False)) not in seen:
            seen.add(text)
            estimates[tuning] = _cycles(plan, target, base)
    return sorted(estimates, key=estimates.__getitem__), finished


def _varied(base: Tuning) -> Iterator[Tuning]:
    for factors in _VARIATIONS:
        yield replace(base, **{knob: getattr(base, knob) * factor for knob, factor in factors.items()})


def _cycles(plan: Plan, target: Target, base: Tuning) -> float:
    """Each plan's own estimates flatter it, so all are estimated again under the same assumptions."""
    total = 0.0
    for step in plan.steps:
        if isinstance(step, Fusion):
            total += _kernel_cycles(step, target, base)
        else:
            total += _ASSUMED_TRIPS * sum(_cycles(region, target, base) for region in step.regions)
    return total


def _kernel_cycles(fusion: Fusion, target: Target, base: Tuning) -> float:
    reach = {stage.nest: reach_of(stage.nest) for stage in fusion.stages}
    outside = set(fusion.reads)
    read: dict[Value, Box] = {}
    for stage in fusion.stages:
        for value, reads in reach[stage.nest].items():
            if value in outside:
                box = box_read(reads, stage.loops)
                read[value] = union(read[value], box, value) if value in read else box
    serial, shared = Estimator(target, base, reach).cycles(fusion.stages, read, fusion.tiles)
    return shared if fusion.parallel else serial
