"""Keeps a plan within a budget by dropping values, and running their steps again when they are needed.

    a = f(x); b = g(a); c = h(b); d = k(c, a)    ->    a = f(x); b = g(a); c = h(b); a = f(x); d = k(c, a)

The second run is the very same kernel, so it gives the very same bits.
"""

import heapq
import math
from collections import Counter
from dataclasses import replace

from tensorweld.ir.graph import Value
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.memory.liveness import last_uses
from tensorweld.plan.steps import Control, Plan, Step
from tensorweld.remat.footprint import arena_sizes, inner_bytes, peak_bytes, taken_over
from tensorweld.remat.ledger import Ledger

_MAX_GROWTH = 8  # Times the steps of the plan. A tight budget could otherwise take exponentially many.
_SHORTLIST = 64  # Values whose loss is weighed for each one that is dropped.
_SEED = 16  # A value this many times smaller than what is made from it is worth keeping to make that again.


class _TooManyStepsError(Exception):
    pass


def recompute(plan: Plan, budget: int) -> Plan | None:
    """Comes as near the budget as it can. None if that takes too much recomputation."""
    if ranks_of(plan.graph) > 1:  # An exchange cannot be run again unless the other ranks do so too.
        return plan if peak_bytes(plan) <= budget else None
    try:
        return _within(plan, budget)
    except _TooManyStepsError:
        return None


def _within(plan: Plan, budget: int) -> Plan:
    if peak_bytes(plan) <= budget:
        return plan
    plan = replace(plan, steps=_Simulation(plan, budget).steps())
    # A value may have been dropped before anything read it.
    runs = zip(plan.steps, last_uses(plan), strict=True)
    return replace(plan, steps=tuple(step for step, dying in runs if not dying.issuperset(step.results)))


class _Simulation:
    """Walks the steps in order, and drops the value that is cheapest to lose whenever memory is full."""

    def __init__(self, plan: Plan, budget: int) -> None:
        self._given = plan.steps
        self._budget = budget
        self._ledger = ledger = Ledger(plan)
        self._sizes = arena_sizes(plan)
        self._held: dict[Value, int] = {}  # The values that are present and take up space.
        self._used = 0
        self._locks: Counter[Value] = Counter()  # Operands of the steps that are being prepared.
        self._runs: list[Step] = []
        self._depth: dict[Value, int] = {}
        self._seed_until: dict[Value, int] = {}
        for step, operands in ledger.operands.items():
            depth = 1 + max((self._depth[value] for value in operands), default=0)
            for result in step.results:
                self._depth[result] = depth
                for value in operands:
                    if _SEED * self._sizes[value] <= self._sizes[result]:
                        self._seed_until[value] = max(self._seed_until.get(value, 0), ledger.last_use(result))

    def steps(self) -> tuple[Step, ...]:
        for position, step in enumerate(self._given):
            self._ledger.now = position
            self._run_with_operands(step)
        return tuple(self._runs)

    def _run_with_operands(self, wanted: Step) -> None:
        ledger, pending = self._ledger, [wanted]
        self._locks.update(ledger.operands[wanted])
        while pending:
            if missing := [value for value in ledger.operands[pending[-1]] if value not in ledger.present]:
                # The deepest goes first, so that the others are not held while its sources are made.
                pending.append(ledger.producer[max(missing, key=self._depth.__getitem__)])
                self._locks.update(ledger.operands[pending[-1]])
            else:
                self._run(pending.pop())

    def _run(self, step: Step) -> None:
        if len(self._runs) > _MAX_GROWTH * len(self._given):
            raise _TooManyStepsError
        ledger, operands = self._ledger, self._ledger.operands[step]
        ledger.make(step.results)
        for old in taken_over(step).values():
            if old in ledger.present and self._locks[old] == 1 and not ledger.is_needed(old):
                self._drop(old)
        self._locks.update(step.results)
        for value in step.results:
            if self._sizes[value] and value not in self._held:
                self._held[value] = self._sizes[value]
                self._used += self._sizes[value]
        self._runs.append(self._make_room(step))
        for value in *operands, *step.results:
            self._locks[value] -= 1
            if value in self._held and not self._locks[value] and self._is_useless(value):
                self._drop(value)

    def _make_room(self, step: Step) -> Step:
        """What is dropped around a loop is made again once, so that comes before dropping inside it."""
        inner = inner_bytes(step)
        while self._used + inner > self._budget and (victim := self._cheapest_to_lose()):
            self._drop(victim)
        if isinstance(step, Control):
            room = self._budget - self._used
            step = Control(step.node, tuple(_within(plan, room) for plan in step.regions))
        # Once the budget is broken, there is no point in working to stay below it.
        self._budget = max(self._budget, self._used + inner_bytes(step))
        return step

    def _is_useless(self, value: Value) -> bool:
        return not self._ledger.is_needed(value) and self._seed_until.get(value, -1) <= self._ledger.now

    def _drop(self, value: Value) -> None:
        self._ledger.drop(value)
        self._used -= self._held.pop(value, 0)

    def _cheapest_to_lose(self) -> Value | None:
        ledger = self._ledger
        free = [value for value in self._held if not self._locks[value]]
        if useless := next(filter(self._is_useless, free), None):
            return useless
        shortlist = heapq.nlargest(_SHORTLIST, free, key=lambda x: self._relief(x, ledger.next_use(x)))
        return min(shortlist, key=self._price, default=None)

    def _price(self, value: Value) -> float:
        cycles, next_use = self._ledger.loss(value)
        return cycles / self._relief(value, next_use)

    def _relief(self, value: Value, next_use: int) -> float:
        """Bytes, weighted by how long they stay free. The root spaces a chain's checkpoints best."""
        return self._held[value] * math.sqrt(next_use - self._ledger.now + 1)
