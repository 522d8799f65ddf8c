"""Finds the budget for recomputation at which the real, packed arena is small enough."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tensorweld.memory.arena import assign_memory
from tensorweld.plan.steps import Plan
from tensorweld.remat.footprint import peak_bytes
from tensorweld.remat.ledger import plan_cycles
from tensorweld.remat.recompute import recompute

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
    """The ways to run one plan's kernels."""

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
