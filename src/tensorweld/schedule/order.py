"""Reorders steps so that fewer bytes are live at once.

A step that only adds memory (a packed operand, a transposed argument, a fill) waits for its first
reader. A step that frees memory (a reduction, a weight's gradient) runs as soon as it can. The others
keep the program's own order, which tends to find its operands in cache.

The bytes in use come from a quick model, step by step, which knows nothing of packing.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.schedule.buffer import PRIVATE_BYTES, aligned
from tensorweld.schedule.plan import Control, Fusion, Plan, Step
from tensorweld.schedule.planner import order_steps
from tensorweld.schedule.slots import last_uses, passed_through


def reorder(plan: Plan) -> Plan:
    """Takes a plan that runs each step once. Keeps its order unless another has a lower peak."""
    plan = replace(plan, steps=tuple(map(_reorder_regions, plan.steps)))
    steps = _Scheduler(plan).steps()
    if steps == plan.steps:
        return plan
    return min(plan, replace(plan, steps=order_steps(steps, plan.replaces)), key=peak_bytes)


def taken_over(step: Step) -> dict[Value, Value]:
    """For each result that can be made in place, the operand that it replaces."""
    if isinstance(step, Fusion):
        root = step.stages[-1].nest
        return dict(zip(root.results, root.targets, strict=False))
    operands = step.operands
    if isinstance(step.node.op, ops.Loop):
        return dict(zip(step.results, operands, strict=False))
    if isinstance(step.node.op, ops.Procedural):
        return dict(zip(step.results[: step.node.op.in_place], operands, strict=False))
    return {step.results[result]: operands[operand] for result, operand in passed_through(step.node).items()}


def arena_sizes(plan: Plan) -> dict[Value, int]:
    """The bytes of each value that a step makes. Results take none: the caller has a place for them."""
    outside = set(plan.results)
    sizes = {}
    for step in reversed(plan.steps):
        outside.update([old for new, old in taken_over(step).items() if new in outside])
        for value in step.results:
            nbytes = value.type.typical.nbytes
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


def _reorder_regions(step: Step) -> Step:
    return step if isinstance(step, Fusion) else Control(step.node, tuple(map(reorder, step.regions)))


class _Scheduler:
    def __init__(self, plan: Plan) -> None:
        self._given = plan.steps
        self._sizes = arena_sizes(plan)
        self._producer = {value: step for step in plan.steps for value in step.results}
        self._operands = {
            step: [value for value in dict.fromkeys(step.operands) if value in self._producer]
            for step in plan.steps
        }
        self._readers: dict[Value, dict[Step, None]] = defaultdict(dict)  # Those that have yet to run.
        for step, operands in self._operands.items():
            for value in operands:
                self._readers[value][step] = None
        self._lazy: set[Step] = set()
        self._missing: dict[Step, int] = {}  # Operands still to come from steps that are not lazy.
        for step, operands in self._operands.items():
            self._missing[step] = sum(self._producer[value] not in self._lazy for value in operands)
            if not self._missing[step] and self._can_wait(step):
                self._lazy.add(step)
        self._done: dict[Step, None] = {}

    def steps(self) -> tuple[Step, ...]:
        for step in self._given:
            pending = [] if step in self._lazy else [step]
            while pending:
                self._advance(pending)
        return tuple(self._done)

    def _can_wait(self, step: Step) -> bool:
        """Whether something reads its results, and they are no smaller than what waiting keeps alive."""
        kept = sum(self._sizes[value] for value in self._operands[step])
        return self._made(step) >= max(kept, 1) and any(self._readers[value] for value in step.results)

    def _made(self, step: Step) -> int:
        return sum(self._sizes[value] for value in step.results)

    def _advance(self, pending: list[Step]) -> None:
        """Runs the step on top of the stack, or stacks the lazy steps that it waits for."""
        step = pending[-1]
        if step in self._done:
            pending.pop()
        elif waiting := [self._producer[x] for x in self._operands[step] if not self._exists(x)]:
            pending += reversed(waiting)
        else:
            pending.pop()
            pending += [other for other in reversed(self._run(step)) if self._frees_memory(other)]

    def _exists(self, value: Value) -> bool:
        return self._producer[value] in self._done

    def _run(self, step: Step) -> list[Step]:
        """Returns the steps that this one has made ready, or has left as a value's last reader."""
        self._done[step] = None
        affected: list[Step] = []
        for value in self._operands[step]:
            del self._readers[value][step]
            if len(self._readers[value]) == 1:
                affected += self._readers[value]
        for value in step.results:
            for reader in self._readers[value]:
                self._missing[reader] -= step not in self._lazy
                affected.append(reader)
        return [other for other in affected if not self._missing[other]]

    def _frees_memory(self, step: Step) -> bool:
        """A value's readers share the credit for it: otherwise none of them would go first."""
        freed = 0.0
        for value in self._operands[step]:
            size, readers = self._sizes[value], len(self._readers[value])
            freed += size / readers if self._exists(value) else -size * (readers > 1)
        return freed > self._made(step)
