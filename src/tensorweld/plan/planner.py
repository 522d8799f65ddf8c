"""From a lowered graph to its plan for a CPU."""

from dataclasses import replace
from functools import partial

from tensorweld.ir.graph import Aliases, Graph
from tensorweld.plan.bounds import Reaches
from tensorweld.plan.draft import Draft, make_draft, stage_draft
from tensorweld.plan.estimate import Estimator
from tensorweld.plan.lanes import choose_lanes
from tensorweld.plan.sharing import without_bouncing
from tensorweld.plan.steps import Plan
from tensorweld.plan.tiling import Tilings
from tensorweld.plan.tuning import Tuning
from tensorweld.target.cpu import Target


def make_plan(graph: Graph, target: Target, tuning: Tuning, aliases: Aliases = ()) -> Plan:
    return finish_plan(draft_for(graph, target, tuning, aliases), target, tuning)


def draft_for(graph: Graph, target: Target, tuning: Tuning, aliases: Aliases = ()) -> Draft:
    return make_draft(graph, partial(choose_lanes, target=target), tuning, aliases)


def finish_plan(draft: Draft, target: Target, tuning: Tuning) -> Plan:
    tilings = Tilings(Estimator(target, tuning, Reaches()))
    plan = without_bouncing(stage_draft(draft, tilings, tuning), target.l2_bytes, tuning.hand_off)
    return replace(plan, stack_bytes=target.stack_bytes)
