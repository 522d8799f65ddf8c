"""Checks that a plan obeyed the user's pins."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorweld.driver.pins import Pin
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Placement
from tensorweld.plan.nest import storage
from tensorweld.plan.steps import Control, Fusion, Plan, Stage


def broken_pins(plan: object, pins: Sequence[Pin]) -> list[str]:
    """A sentence for each pin that the plan does not obey. What any other stage made gives none."""
    if not isinstance(plan, Plan):
        return []
    reasons: dict[str, list[str]] = defaultdict(list)
    for part in _plans(plan):
        for name, reason in _outcomes(part):
            reasons[name].append(reason)
    gone = "it was optimised away or folded into a constant, or is inside a reduction, scatter or sort"
    verdicts = ((pin, next(filter(None, reasons.get(pin.name, [gone])), "")) for pin in pins)
    return [f"cannot {pin.placement.value} {pin.name!r}: {reason}" for pin, reason in verdicts if reason]


def _plans(plan: Plan) -> Iterator[Plan]:
    yield plan
    for step in plan.steps:
        for region in step.regions if isinstance(step, Control) else ():
            yield from _plans(region)


def _outcomes(plan: Plan) -> Iterator[tuple[str, str]]:
    """The name of each pin outside the plan's loops and branches, and why it is not obeyed, if so."""
    fusions = (step for step in plan.steps if isinstance(step, Fusion))
    stages = {x: stage for fusion in fusions for stage in fusion.stages for x in stage.nest.results}
    pinned: dict[Value, list[ops.Pin]] = defaultdict(list)
    for node in plan.graph.nodes:
        if isinstance(node.op, ops.Pin):
            pinned[storage(node.operands[0])].append(node.op)
    for value, marks in pinned.items():
        for mark in filter(lambda mark: mark.name, marks):
            reason = _why_not(mark.placement, value, stages.get(value))
            if reason and marks[-1].placement is not mark.placement:
                other = marks[-1].name
                reason = f"it is also pinned as {other!r}" if other else "its readers need it stored"
            yield mark.name, reason


def _why_not(placement: Placement, value: Value, stage: Stage | None) -> str:
    if value.node is None or isinstance(value.op, ops.Constant | ops.While | ops.Case | ops.Exchange):
        reason = (
            "it is in memory already, as an input, a constant, or a value from or outside a loop or branch"
        )
        return "" if placement is Placement.MATERIALISE else reason
    if stage is None:
        return "" if placement is Placement.INLINE else "no kernel reads it"
    if placement is Placement.INLINE:
        return stage.nest.why_stored
    if placement is Placement.STAGE and stage.staged is None:
        return stage.nest.why_cut or "it is needed again after its first reader's kernel"
    return "it was staged" if placement is Placement.MATERIALISE and stage.staged is not None else ""
