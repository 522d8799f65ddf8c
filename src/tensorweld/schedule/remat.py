"""Keeps a plan within a budget by dropping values, and running their steps again when they are needed.

    a = f(x); b = g(a); c = h(b); d = k(c, a)    ->    a = f(x); b = g(a); c = h(b); a = f(x); d = k(c, a)

The second run is the very same kernel, so it gives the very same bits.
"""

import bisect
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.sizes import estimate
from tensorweld.schedule.arena import assign_memory
from tensorweld.schedule.order import arena_sizes, inner_bytes, peak_bytes, taken_over
from tensorweld.schedule.plan import Control, Fusion, Plan, Step
from tensorweld.schedule.slots import last_uses

_TRIPS = 1000  # A guess at a loop's steps, high enough that running it again is a last resort.
_LAUNCH_CYCLES = 100
_HORIZON = 128  # Steps that an estimate looks at.

_MAX_GROWTH = 8  # Times the steps of the plan. A tight budget could otherwise take exponentially many.
_SHORTLIST = 64  # Values whose loss is weighed for each one that is dropped.
_SEED = 16  # A value this many times smaller than what is made from it is worth keeping to make that again.

_AIMED_TRIES = 4
_HALVINGS = 8


@dataclass(frozen=True, slots=True)
class Attempt:
    plan: Plan
    arena_bytes: int

    @staticmethod
    def of(plan: Plan) -> "Attempt":
        return Attempt(plan, assign_memory(plan).arena_bytes)


class ArenaSearch:
    """Finds the budget for recomputation at which the real, packed arena is small enough."""

    def __init__(self, plan: Plan) -> None:
        self.given = Attempt.of(plan)

    def within(self, room: int) -> Plan | None:
        if room < 0:
            return None
        if aimed := next((attempt for attempt in self._aimed(room) if attempt.arena_bytes <= room), None):
            return aimed.plan
        fitting = (attempt.plan for attempt in self._descent if attempt.arena_bytes <= room)
        return min(fitting, key=plan_cycles, default=None)

    @property
    def least(self) -> Attempt:
        return min(self._descent, key=lambda attempt: attempt.arena_bytes)

    def _aimed(self, room: int) -> Iterator[Attempt]:
        yield self.given
        budget = room
        for _ in range(_AIMED_TRIES):
            plan = recompute(self.given.plan, budget)
            if plan is None:
                return
            yield (attempt := Attempt.of(plan))
            if (modelled := peak_bytes(plan)) > budget:
                return
            # The model leaves out copies and the gaps in the arena, so make room for those.
            budget = modelled - (attempt.arena_bytes - room)

    @cached_property
    def _descent(self) -> list[Attempt]:
        """Bisects for the lowest budget. It ignores the limit, so a refusal names a limit that works."""
        attempts = [self.given]
        low, high = 0, peak_bytes(self.given.plan)
        for _ in range(_HALVINGS):
            if low >= high:
                break
            budget = (low + high) // 2
            if plan := recompute(self.given.plan, budget):
                attempts.append(Attempt.of(plan))
                high = min(high, peak_bytes(plan))
            if high > budget:
                low = budget + 1
        return attempts


def recompute(plan: Plan, budget: int) -> Plan | None:
    """Comes as near the budget as it can. None if that takes too much recomputation."""
    if any(isinstance(node.op, ops.CustomCall) for node in plan.graph.all_nodes()):  # None may run twice.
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


def step_cycles(step: Step) -> float:
    if isinstance(step, Fusion):
        return step.cycles + _LAUNCH_CYCLES
    if isinstance(step.node.op, ops.Procedural):
        return estimate(step.node.op.cycles)
    regions = list(map(plan_cycles, step.regions))
    return _TRIPS * sum(regions) if isinstance(step.node.op, ops.Loop) else max(regions, default=0)


def plan_cycles(plan: Plan) -> float:
    return sum(map(step_cycles, plan.steps))


class Ledger:
    """Tracks which values are in memory as a plan runs, and what it would take to bring the others back.

    A value is *owed* if it was dropped, but a later step reads it or another owed value needs it.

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


class _TooManyStepsError(Exception):
    pass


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
