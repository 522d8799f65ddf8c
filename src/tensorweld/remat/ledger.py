"""Tracks which values are in memory as a plan runs, and what it would take to bring the others back."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.plan.steps import Fusion, Plan, Step

_TRIPS = 1000  # A guess at a loop's steps, high enough that running it again is a last resort.
_LAUNCH_CYCLES = 100
_HORIZON = 128  # Steps that an estimate looks at.


def step_cycles(step: Step) -> float:
    if isinstance(step, Fusion):
        return step.cycles + _LAUNCH_CYCLES
    regions = list(map(plan_cycles, step.regions))
    return _TRIPS * sum(regions) if isinstance(step.node.op, ops.While) else max(regions, default=0)


def plan_cycles(plan: Plan) -> float:
    return sum(map(step_cycles, plan.steps))


class Ledger:
    """A value is *owed* if it was dropped, but a later step reads it or another owed value needs it.

    `now` is the position, in the plan as given, of the step that is being prepared or run.
    """

    def __init__(self, plan: Plan) -> None:
        self.now = 0
        self.present: set[Value] = set()
        self.producer = {value: step for step in plan.steps for value in step.results}
        self.operands = {
            step: [value for value in dict.fromkeys(step.operands) if value in self.producer]
            for step in plan.steps
        }
        self._cycles = {step: step_cycles(step) for step in plan.steps}
        self._end = len(plan.steps)
        self._uses: dict[Value, list[int]] = defaultdict(list)
        for position, values in enumerate([*self.operands.values(), plan.results]):
            for value in values:
                self._uses[value].append(position)
        self._owed: set[Value] = set()
        self._creditors: dict[Value, dict[Value, None]] = defaultdict(dict)  # Owed values made from each.

    def last_use(self, value: Value) -> int:
        return self._uses[value][-1] if self._uses[value] else -1

    def is_needed(self, value: Value) -> bool:
        """By anything after the current step."""
        return self.last_use(value) > self.now or bool(self._creditors[value])

    def next_use(self, value: Value) -> int:
        uses = self._uses[value]
        at = bisect.bisect_left(uses, self.now)
        return uses[at] if at < len(uses) else self._end

    def drop(self, value: Value) -> None:
        self.present.remove(value)
        pending = [value] if self.is_needed(value) else []
        while pending:
            if (owed := pending.pop()) not in self._owed:
                self._owed.add(owed)
                for source in self.operands[self.producer[owed]]:
                    self._creditors[source][owed] = None
                    if source not in self.present:
                        pending.append(source)

    def make(self, values: Iterable[Value]) -> None:
        """Takes the results of a step whose operands are all present."""
        for value in values:
            self.present.add(value)
            if value in self._owed:
                self._owed.remove(value)
                for source in self.operands[self.producer[value]]:
                    del self._creditors[source][value]

    def loss(self, value: Value) -> tuple[float, int]:
        """The cycles of the run of missing steps that dropping a value would join, and when it is next read.

        Counting the steps on both sides spaces out the values that are kept, as checkpoints.
        """
        steps = {self.producer[value]: None}
        sources = list(self.operands[self.producer[value]])
        while sources and len(steps) < _HORIZON:
            source = sources.pop()
            if source not in self.present and (step := self.producer[source]) not in steps:
                steps[step] = None
                sources += self.operands[step]
        dependents, seen = [value], {value}
        for dependent in dependents:
            if len(dependents) < _HORIZON:
                fresh = [creditor for creditor in self._creditors[dependent] if creditor not in seen]
                dependents += fresh
                seen.update(fresh)
        steps.update((self.producer[dependent], None) for dependent in dependents)
        return sum(self._cycles[step] for step in steps), min(map(self.next_use, dependents))
