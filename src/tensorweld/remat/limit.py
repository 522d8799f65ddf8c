"""Searches for a way to run a plan within a limit on its scratch memory.

The remedies, from the mildest: run steps again; use smaller tiles; stage more values; use fewer
threads; and then all of those with more values inlined. Only the last can change a rounding, and it
comes after one thread has failed, so that results still do not depend on the thread count.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensorweld.errors import LimitError
from tensorweld.ir.graph import Value
from tensorweld.kernels.kernel import build_kernel
from tensorweld.memory.arena import assign_memory
from tensorweld.plan.planner import make_plan
from tensorweld.plan.steps import Fusion, Plan
from tensorweld.plan.tuning import Tuning
from tensorweld.remat.footprint import live_at_peak, peak_bytes
from tensorweld.remat.order import reorder
from tensorweld.remat.recompute import recompute
from tensorweld.target.cpu import Target

_RECOMPUTE = (1, 1024)  # Factors on Tuning.recompute,
_TILINGS = ((1, 1), (1 / 4, 1), (1 / 4, 4), (1 / 32, 4), (1 / 256, 64))  # and on its cache and staging.
_AIMED_TRIES = 4
_HALVINGS = 8
_LISTED = 5


@dataclass(frozen=True, slots=True)
class _Attempt:
    plan: Plan
    arena_bytes: int


class _Kernels:
    """One choice of kernels, and the orders in which they might run."""

    def __init__(self, plan: Plan, target: Target) -> None:
        fusions = plan.fusions()
        self.local_bytes = max((_local_bytes(fusion, target) for fusion in fusions), default=0)
        self.parallel = any(fusion.parallel for fusion in fusions)
        self._given = _Attempt(plan, assign_memory(plan).arena_bytes)
        self._descent: list[_Attempt] = []

    def per_thread_bytes(self, threads: int) -> int:
        return self.local_bytes * (threads if self.parallel else 1)

    def within(self, limit: int, threads: int) -> Plan | None:
        room = limit - self.per_thread_bytes(threads)
        if room < 0:
            return None
        return next((attempt.plan for attempt in self._attempts(room) if attempt.arena_bytes <= room), None)

    def least(self) -> _Attempt:
        return min(self._descend(), key=lambda attempt: attempt.arena_bytes)

    def _attempts(self, room: int) -> Iterator[_Attempt]:
        yield self._given
        budget = room
        for _ in range(_AIMED_TRIES):
            attempt = self._attempt(budget)
            if attempt is None:
                break
            yield attempt
            modelled = peak_bytes(attempt.plan)
            if modelled > room:
                break
            # The model leaves out gaps in the arena and copies, so make room for those.
            budget = min(budget, modelled) - (attempt.arena_bytes - room)
        yield from self._descend()

    def _descend(self) -> list[_Attempt]:
        """Bisects for the lowest budget. It ignores the limit, so a refusal names a limit that works."""
        if not self._descent:
            self._descent.append(self._given)
            low, high = 0, peak_bytes(self._given.plan)
            for _ in range(_HALVINGS):
                budget = (low + high) // 2
                if attempt := self._attempt(budget):
                    self._descent.append(attempt)
                reached = peak_bytes(attempt.plan) if attempt else high
                low, high = low if reached <= budget else budget, min(high, reached)
                if low >= high:
                    break
        return self._descent

    def _attempt(self, budget: int) -> _Attempt | None:
        plan = recompute(self._given.plan, budget)
        return _Attempt(plan, assign_memory(plan).arena_bytes) if plan else None


def fit(plan: Plan, limit: int, threads: int, target: Target, tuning: Tuning) -> tuple[Plan, int]:
    """A plan and a thread count that need at most `limit` bytes. `plan` was made with `tuning`."""
    tried: list[_Kernels] = []
    for factor in _RECOMPUTE:
        family = []
        for retuned in _tilings(replace(tuning, recompute=tuning.recompute * factor)):
            replanned = plan if retuned == tuning else reorder(make_plan(plan.graph, target, retuned))
            family.append(_Kernels(replanned, target))
            if fitted := family[-1].within(limit, threads):
                return fitted, threads
        if fewer := _with_fewer_threads(family, limit):
            return fewer
        tried += family
    raise _refusal(tried, limit)


def _local_bytes(fusion: Fusion, target: Target) -> int:
    return build_kernel(fusion, fusion.reads + fusion.results, target).local_bytes


def _tilings(tuning: Tuning) -> list[Tuning]:
    return [
        replace(tuning, cache=tuning.cache * cache, staging=tuning.staging * staging)
        for cache, staging in _TILINGS
    ]


def _with_fewer_threads(family: list[_Kernels], limit: int) -> tuple[Plan, int] | None:
    """Takes kernels that do not fit with every thread, and keeps as many threads as it can."""

    def most_threads(kernels: _Kernels) -> int:
        return (limit - kernels.least().arena_bytes) // max(kernels.local_bytes, 1)

    best = max(family, key=most_threads)
    threads = max(1, most_threads(best))
    plan = best.within(limit, threads)
    return (plan, threads) if plan else None


def _refusal(tried: list[_Kernels], limit: int) -> LimitError:
    best = min(tried, key=lambda kernels: kernels.least().arena_bytes + kernels.local_bytes)
    attempt = best.least()
    least = attempt.arena_bytes + best.local_bytes
    lines = [f"a call needs at least {least:,} bytes of scratch, but memory_limit is {limit:,}"]
    live = sorted(live_at_peak(attempt.plan), key=lambda value: value.type.nbytes, reverse=True)
    if live:
        lines.append("the largest values that are live together are:")
    for text, count in list(Counter(map(_described, live)).items())[:_LISTED]:
        lines.append(f"    {text}" + (f" ({count} of them)" if count > 1 else ""))
    if best.local_bytes:
        lines.append(f"a thread's own buffers take {best.local_bytes:,} bytes")
    return LimitError(
        "\n".join(lines), fix=f"raise the limit to {least:,}, or use smaller shapes, such as a smaller batch"
    )


def _described(value: Value) -> str:
    where = value.node.where if value.node else None
    return f"{value.type}, {value.type.nbytes:,} bytes" + (f", made at {where}" if where else "")
