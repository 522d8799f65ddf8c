"""Searches for a way to run a plan within a limit on its scratch memory.

The remedies, from the mildest: run steps again or on smaller tiles; stage more or fewer values; use
fewer threads; and then all of those with other values inlined. Only inlining can change a rounding.
It comes after one thread has failed, so that results still do not depend on the thread count.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensorweld.errors import LimitError
from tensorweld.ir.graph import Graph, Value
from tensorweld.kernels.kernel import Kernels
from tensorweld.plan.planner import make_plan
from tensorweld.plan.steps import Plan
from tensorweld.plan.tuning import Tuning
from tensorweld.remat.budget import ArenaSearch
from tensorweld.remat.footprint import live_at_peak
from tensorweld.remat.ledger import plan_cycles
from tensorweld.remat.order import reorder
from tensorweld.remat.retile import retile, staged_bytes
from tensorweld.remat.split import split_wide_formulas
from tensorweld.target.cpu import Target

_FAR = 32  # A factor that turns a knob of the cost model about as far as it goes.
_SHRINKING = (2, 4, 16, 64, 1024)  # Divisors of what a tile stages.
_MINOR_SHARE = 1 / 8  # Of the limit. If the threads take no more, smaller tiles would save little.
_LISTED = 5
_EXCERPT = 50  # Characters of a source line.


@dataclass(frozen=True, slots=True)
class _Choice:
    """One set of kernels, with their tiles."""

    search: ArenaSearch
    local_bytes: int
    parallel: bool

    def thread_bytes(self, threads: int) -> int:
        return self.local_bytes * (threads if self.parallel else 1)

    def within(self, limit: int, threads: int) -> Plan | None:
        return self.search.within(limit - self.thread_bytes(threads))


def fit(plan: Plan, limit: int, threads: int, target: Target, tuning: Tuning) -> tuple[Plan, int]:
    """A plan and a thread count that need at most `limit` bytes. `plan` was made with `tuning`."""
    tried: list[_Choice] = []
    kernels = Kernels(target)
    for plans in _families(plan, target, tuning):
        family: list[_Choice] = []
        for replanned in plans:
            if fitted := _quickest(_tilings(replanned, kernels, target, tuning), limit, threads, family):
                return fitted, threads
        if fewer := _with_fewer_threads(family, limit):
            return fewer
        tried += family
    raise _refusal(tried, limit)


def _families(plan: Plan, target: Target, tuning: Tuning) -> Iterator[Iterator[Plan]]:
    """The plans of a family inline the same values, so they give the same bits."""

    def plans(graph: Graph, recompute: float, *stagings: float) -> Iterator[Plan]:
        for staging in stagings:
            knobs = replace(tuning, recompute=tuning.recompute * recompute, staging=tuning.staging * staging)
            yield reorder(make_plan(graph, target, knobs, plan.aliases))

    # Staging more saves storing what is staged. Staging less lets a reduction free its operand early.
    yield itertools.chain([plan], plans(plan.graph, 1, 2, 1 / _FAR, _FAR))
    if (split := split_wide_formulas(plan)) is not plan.graph:
        yield plans(split, 1, 1, 1 / _FAR)
    yield plans(plan.graph, _FAR**2, 1, _FAR)


def _tilings(plan: Plan, kernels: Kernels, target: Target, tuning: Tuning) -> Iterator[_Choice]:
    """The plan as it is, and then with ever less memory for each thread."""

    def local_bytes(plan: Plan) -> int:
        return max((kernels.of(fusion).local_bytes for fusion in plan.fusions()), default=0)

    def choice(plan: Plan) -> _Choice:
        return _Choice(ArenaSearch(plan), local_bytes(plan), any(f.parallel for f in plan.fusions()))

    yield (last := choice(plan))
    most = max((staged_bytes(fusion.stages) for fusion in plan.fusions()), default=0)
    for divisor in _SHRINKING if last.local_bytes else ():
        smaller = retile(plan, max(most // divisor, 1), target, tuning)
        if local_bytes(smaller) < last.local_bytes:
            yield (last := choice(smaller))


def _quickest(tilings: Iterator[_Choice], limit: int, threads: int, tried: list[_Choice]) -> Plan | None:
    """Weighs smaller tiles against running steps again. Adds what it looks at to `tried`."""
    fitting = []
    for choice in tilings:
        tried.append(choice)
        if plan := choice.within(limit, threads):
            fitting.append(plan)
            if plan is choice.search.given.plan or choice.thread_bytes(threads) <= _MINOR_SHARE * limit:
                break
    return min(fitting, key=plan_cycles, default=None)


def _with_fewer_threads(family: list[_Choice], limit: int) -> tuple[Plan, int] | None:
    """Takes choices that do not fit with every thread, and keeps as many threads as it can."""

    def most_threads(choice: _Choice) -> int:
        return (limit - choice.search.least.arena_bytes) // max(choice.local_bytes, 1)

    best = max(family, key=most_threads)
    threads = max(1, most_threads(best))
    plan = best.within(limit, threads)
    return (plan, threads) if plan else None


def _refusal(tried: list[_Choice], limit: int) -> LimitError:
    best = min(tried, key=lambda choice: choice.search.least.arena_bytes + choice.local_bytes)
    attempt = best.search.least
    least = attempt.arena_bytes + best.local_bytes
    lines = [f"a call needs at least {least:,} bytes of scratch, but memory_limit is {limit:,}"]
    live = sorted(live_at_peak(attempt.plan), key=lambda value: value.type.nbytes, reverse=True)
    if live:
        lines.append("the largest values that are live together are:")
    for text, count in list(Counter(map(_described, live)).items())[:_LISTED]:
        lines.append(f"    {text}" + (f" ({count} of them)" if count > 1 else ""))
    if best.local_bytes:
        lines.append(f"a thread's own buffers take {best.local_bytes:,} bytes")
    fix = f"raise the limit to {least:,}, or use smaller shapes, such as a smaller batch"
    return LimitError("\n".join(lines), fix=fix)


def _described(value: Value) -> str:
    where = value.node.where if value.node else None
    text = f"{value.type}, {value.type.nbytes:,} bytes"
    return f"{text}, made at {where}: {where.text.strip()[:_EXCERPT]}".rstrip(": ") if where else text
