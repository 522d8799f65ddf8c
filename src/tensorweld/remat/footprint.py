"""A quick model of the arena bytes that a plan has in use, step by step. It knows nothing of packing."""

from collections.abc import Iterator

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.memory.buffer import PRIVATE_BYTES, aligned
from tensorweld.memory.inplace import passed_through
from tensorweld.memory.liveness import last_uses
from tensorweld.plan.steps import Control, Fusion, Plan, Step


def taken_over(step: Step) -> dict[Value, Value]:
    """For each result that can be made in place, the operand that it replaces."""
    if isinstance(step, Fusion):
        root = step.stages[-1].nest
        return dict(zip(root.results, root.targets, strict=False))
    operands = step.operands
    if isinstance(step.node.op, ops.While):
        return dict(zip(step.results, operands, strict=False))
    return {step.results[result]: operands[operand] for result, operand in passed_through(step.node).items()}


def arena_sizes(plan: Plan) -> dict[Value, int]:
    """The bytes of each value that a step makes. Results take none: the caller has a place for them."""
    outside = set(plan.results)
    sizes = {}
    for step in reversed(plan.steps):
        outside.update([old for new, old in taken_over(step).items() if new in outside])
        for value in step.results:
            nbytes = value.type.nbytes
            sizes[value] = 0 if value in outside or nbytes <= PRIVATE_BYTES else aligned(nbytes)
    return sizes


def peak_bytes(plan: Plan) -> int:
    return max((used for used, _ in _usage(plan)), default=0)


def inner_bytes(step: Step) -> int:
    """What a loop or branch needs besides its operands and results."""
    return max(map(peak_bytes, step.regions), default=0) if isinstance(step, Control) else 0


def live_at_peak(plan: Plan) -> list[Value]:
    """The values that are in the arena when it is fullest."""
    peak = peak_bytes(plan)
    for step, (used, live) in zip(plan.steps, _usage(plan), strict=True):
        if used == peak:
            regions = step.regions if isinstance(step, Control) else ()
            inner = live_at_peak(max(regions, key=peak_bytes)) if regions else []
            return [value for value, size in live.items() if size] + inner
    return []


def _usage(plan: Plan) -> Iterator[tuple[int, dict[Value, int]]]:
    """The bytes in use during each step, and whose they are. The dictionary is reused."""
    sizes = arena_sizes(plan)
    live: dict[Value, int] = {}
    used = 0
    for step, dying in zip(plan.steps, last_uses(plan), strict=True):
        used -= sum(live.pop(old, 0) for old in taken_over(step).values() if old in dying)
        for value in step.results:
            live[value] = sizes[value]
            used += sizes[value]
        yield used + inner_bytes(step), live
        used -= sum(live.pop(value, 0) for value in dying)
