"""Searches for a way to run a plan within a limit on its scratch memory.

The remedies, from the mildest: run steps again or on smaller tiles; stage more or fewer values; use
fewer threads; and then all of those with other values inlined. Only inlining can change a rounding.
It comes after one thread has failed, so that results still do not depend on the thread count.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorweld.backends.cpu.costs import Estimator
from tensorweld.backends.cpu.kernels.kernel import Kernels
from tensorweld.backends.cpu.planner import make_plan
from tensorweld.errors import LimitError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.passes.rewrite import rewrite
from tensorweld.schedule.bounds import Box, Reach, reach_of
from tensorweld.schedule.index import Var
from tensorweld.schedule.nest import Nest
from tensorweld.schedule.order import live_at_peak, reorder
from tensorweld.schedule.plan import Control, Fusion, Plan, Stage, Step
from tensorweld.schedule.remat import ArenaSearch, plan_cycles
from tensorweld.schedule.tiling import Tiler
from tensorweld.schedule.tuning import Tuning
from tensorweld.target import Target

_MAX_SLOWDOWN = 8  # Small tiles compute again what their neighbours have computed.

_WIDE = 3  # A value is stored if what its formula reads is this many times its size.

_FAR = 32  # A factor that turns a knob of the cost model about as far as it goes.
_SHRINKING = (2, 4, 16, 64, 1024)  # Divisors of what a tile stages.
_MINOR_SHARE = 1 / 8  # Of the limit. If the threads take no more, smaller tiles would save little.
_LISTED = 5
_EXCERPT = 50  # Characters of a source line.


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


def staged_bytes(stages: Sequence[Stage]) -> int:
    return sum(
        math.prod(span.extent for span in stage.staged) * value.dtype.itemsize
        for stage in stages
        if stage.staged is not None
        for value in stage.nest.results
    )


def retile(plan: Plan, cap: int, target: Target, tuning: Tuning) -> Plan:
    """Gives kernels smaller tiles, so that each thread needs less memory for the values that it stages.

    Brings each kernel's staged bytes as near to `cap` as it can. Tiles never change a result.
    """

    def retiled(step: Step) -> Step:
        if isinstance(step, Control):
            return Control(step.node, tuple(retile(region, cap, target, tuning) for region in step.regions))
        return step if staged_bytes(step.stages) <= cap else _with_smaller_tiles(step, cap, target, tuning)

    return replace(plan, steps=tuple(map(retiled, plan.steps)))


def _with_smaller_tiles(fusion: Fusion, cap: int, target: Target, tuning: Tuning) -> Fusion:
    nests = [stage.nest for stage in reversed(fusion.stages)]
    staged = {stage.nest for stage in fusion.stages if stage.staged is not None}
    reach = {nest: reach_of(nest) for nest in nests}
    estimator = _FiningEstimator(target, tuning, reach, cap)
    tiler = Tiler(nests, staged, estimator)
    best = tiler.fusion(tiling) if (tiling := tiler.search()) else None
    if best is None or staged_bytes(best.stages) >= staged_bytes(fusion.stages):
        return fusion
    cycles = best.cycles / estimator.fine(best.stages)
    return replace(best, cycles=cycles) if cycles <= _MAX_SLOWDOWN * fusion.cycles else fusion


class _FiningEstimator(Estimator):
    """Overstates the cost of tiles that stage too much, the more the larger they are."""

    def __init__(self, target: Target, tuning: Tuning, reach: Mapping[Nest, Reach], cap: int) -> None:
        super().__init__(target, tuning, reach)
        self._cap = cap

    def fine(self, stages: Sequence[Stage]) -> float:
        """High enough that the search does not leave a brief kernel untiled, as it otherwise would."""
        excess = staged_bytes(stages) / self._cap
        return self.hand_off * excess if excess > 1 else 1

    def cycles(
        self, stages: Sequence[Stage], read: Mapping[Value, Box], tiles: Sequence[Var]
    ) -> tuple[float, float]:
        serial, shared = super().cycles(stages, read, tiles)
        return serial * self.fine(stages), shared * self.fine(stages)


def split_wide_formulas(plan: Plan) -> Graph:
    """Cuts formulas that read many large values, which would otherwise all have to be live together.

        y = a + b + c + d + e    ->    t = pin(a + b + c);  y = t + d + e

    The gradient of a weight that many layers share is such a sum.

    The plan's graph itself if it has none.
    """
    cuts = set(_cuts(plan))

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if node not in cuts:
            return None
        return [b.add(ops.Pin(ops.Placement.MATERIALISE), b.add(node.op, *operands))]

    return rewrite(plan.graph, rule)


def _cuts(plan: Plan) -> Iterator[Node]:
    stored: set[Value] = set()
    for step in plan.steps:
        if isinstance(step, Fusion):
            stored.update(value for stage in step.stages for value in stage.nest.results)
        stored.update(step.results)
        for region in step.regions if isinstance(step, Control) else ():
            yield from _cuts(region)
    reads = {value: {value} for value in stored}
    for node in plan.graph.nodes:
        if not stored.isdisjoint(node.results):
            continue
        read = {source for operand in node.operands for source in reads.get(operand, ())}
        if isinstance(node.op, ops.Elementwise) and _is_wide(read, node.results[0]):
            yield node
            read = {node.results[0]}
        reads.update((result, read) for result in node.results)


def _is_wide(read: set[Value], result: Value) -> bool:
    return len(read) >= _WIDE and sum(value.type.nbytes for value in read) >= _WIDE * result.type.nbytes
