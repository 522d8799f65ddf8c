"""From a lowered graph to its plan."""

from dataclasses import replace

from tensorweld.ir.graph import Aliases, Graph
from tensorweld.plan.bounds import Reaches
from tensorweld.plan.draft import Draft, make_draft
from tensorweld.plan.estimate import Estimator
from tensorweld.plan.ordering import order_steps
from tensorweld.plan.sharing import without_bouncing
from tensorweld.plan.staging import Stager
from tensorweld.plan.steps import Control, Fusion, Plan, Step, replaced
from tensorweld.plan.tiling import Tilings
from tensorweld.plan.tuning import Tuning
from tensorweld.target.cpu import Target


def make_plan(graph: Graph, target: Target, tuning: Tuning, aliases: Aliases = ()) -> Plan:
    return finish_plan(make_draft(graph, target, tuning, aliases), target, tuning)


def finish_plan(draft: Draft, target: Target, tuning: Tuning) -> Plan:
    tilings = Tilings(Estimator(target, tuning, Reaches()))
    plan = without_bouncing(stage_draft(draft, tilings, tuning), target.l2_bytes, tuning.hand_off)
    return replace(plan, stack_bytes=target.stack_bytes)


def stage_draft(draft: Draft, tilings: Tilings, tuning: Tuning) -> Plan:
    position = {node: index for index, node in enumerate(draft.graph.nodes)}
    steps: list[Step] = [*Stager(draft.needed_at, draft.pins, tilings, tuning).fusions(draft.nests, position)]
    for node, regions in draft.regions.items():
        steps.append(Control(node, tuple(stage_draft(region, tilings, tuning) for region in regions)))
    steps.sort(
        key=lambda step: position[step.stages[-1].nest.node if isinstance(step, Fusion) else step.node]
    )
    return Plan(draft.graph, order_steps(steps, replaced(draft.graph, draft.aliases)), draft.aliases)
