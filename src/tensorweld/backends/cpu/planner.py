"""From a lowered graph to its plan for a CPU: the shared search, then choices of layouts and of threads."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensorweld.backends.cpu.costs import Estimator
from tensorweld.backends.cpu.lanes import LaneModel, Run, choose_lanes
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Aliases, Graph, Node, Value
from tensorweld.ir.sizes import estimate
from tensorweld.ir.types import other_axes
from tensorweld.passes.rewrite import rewrite
from tensorweld.schedule.bounds import Reaches
from tensorweld.schedule.nest import Nest, Pattern, Term, is_control, updated
from tensorweld.schedule.plan import Control, Fusion, Plan, Step
from tensorweld.schedule.planner import UntiledSchedule, fuse_and_tile, untiled_schedule
from tensorweld.schedule.tiling import Tilings
from tensorweld.schedule.tuning import Tuning
from tensorweld.target import Target

_BETWEEN_CORES = 1 / 4  # Cycles. It is under half of this between cores with one L3, and twice it if not.

_Users = Mapping[Value, list[Fusion]]

_COPY_CYCLES = 0.4  # For each element.
_KERNEL_CYCLES = 30
_WORTHWHILE = 0.8  # Of a nest's cycles.
_NOTICEABLE = 2000  # Cycles saved, outside loops, for which planning again is worth its time.


def make_plan(graph: Graph, target: Target, tuning: Tuning, aliases: Aliases = ()) -> Plan:
    return finish_plan(vectorised(graph, target, tuning, aliases), target, tuning)


def vectorised(graph: Graph, target: Target, tuning: Tuning, aliases: Aliases = ()) -> UntiledSchedule:
    return untiled_schedule(graph, partial(choose_lanes, target=target), tuning, aliases)


def finish_plan(untiled: UntiledSchedule, target: Target, tuning: Tuning) -> Plan:
    tilings = Tilings(Estimator(target, tuning, Reaches()))
    plan = without_cache_traffic(fuse_and_tile(untiled, tilings, tuning), target.l2_bytes, tuning.hand_off)
    return replace(plan, stack_bytes=target.stack_bytes)


def without_cache_traffic(plan: Plan, cache_bytes: int, scale: float) -> Plan:
    """Takes kernels off threads when their data would only move between the cores' caches.

    The tile search prices each kernel alone. But if a kernel on threads and one on the caller use the same
    tensor, half of it crosses between cores each time, which is many times slower than reading it from cache.

    `cache_bytes` is what one core keeps to itself, and `scale` multiplies the cost of that traffic.
    """
    users = _users(plan, cache_bytes)
    unshared: set[Fusion] = set()
    for kernels, values in _groups(users):
        moved = sum(_bytes_between_cores(value, users[value]) for value in values)
        if moved * _BETWEEN_CORES * scale > sum(kernel.saved for kernel in kernels):
            unshared |= kernels

    def settled(step: Step) -> Step:
        if isinstance(step, Control):
            return Control(
                step.node, tuple(without_cache_traffic(x, cache_bytes, scale) for x in step.regions)
            )
        if step in unshared:
            return replace(step, parallel=False, cycles=step.cycles + step.saved, saved=0, at_home=True)
        return step

    return replace(plan, steps=tuple(map(settled, plan.steps)))


def _users(plan: Plan, cache_bytes: int) -> _Users:
    """The kernels that use each tensor which is written here and stays in cache."""
    kernels = [step for step in plan.steps if isinstance(step, Fusion)]
    successor = {parameter: result for result, parameter in plan.replaces.items()}
    written = {
        value for kernel in kernels for value in kernel.results if value.type.typical.nbytes <= cache_bytes
    }
    users: dict[Value, list[Fusion]] = defaultdict(list)
    for kernel in kernels:
        for value in dict.fromkeys(successor.get(x, x) for x in kernel.parameters):
            if value in written:
                users[value].append(kernel)
    return users


def _groups(users: _Users) -> Iterator[tuple[set[Fusion], set[Value]]]:
    """Kernels on threads that pass tensors to each other stand or fall together. Each with its tensors."""
    used: dict[Fusion, list[Value]] = defaultdict(list)
    for value, kernels in users.items():
        for kernel in kernels:
            if kernel.parallel:
                used[kernel].append(value)
    while used:
        first, waiting = used.popitem()
        group, values = {first}, set[Value]()
        while waiting:
            if (value := waiting.pop()) not in values:
                values.add(value)
                joined = [kernel for kernel in users[value] if kernel in used]
                group.update(joined)
                waiting += [x for kernel in joined for x in used.pop(kernel)]
        yield group, values


def _bytes_between_cores(value: Value, kernels: list[Fusion]) -> int:
    """A kernel with few points uses only part of a large tensor."""
    points = max((_points(kernel) for kernel in kernels if not kernel.parallel), default=0)
    return min(value.type.typical.size, points) * value.dtype.itemsize


def _points(kernel: Fusion) -> int:
    in_tile = max(
        math.prod(estimate(span.extent) for span in stage.loops.values()) for stage in kernel.stages
    )
    return in_tile * estimate(kernel.tasks)


def assign_layouts(untiled: UntiledSchedule, target: Target) -> Graph:
    """Layout assignment: stores a value with another axis last, where its readers' lanes want that.

        y = f(x[1500, 3])    ->    t = pin(transpose(x))[3, 1500];  y = f(transpose(t))

    If x is computed here, it is now computed straight into the new layout. Otherwise it is copied, and
    before the loop if it is invariant in one.

    The schedule's own graph if every layout already suits.
    """
    last_axes = _choices(untiled, set(), _NOTICEABLE, target)

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if is_control(node) or last_axes.keys().isdisjoint(node.operands):
            return None
        for at in range(len(updated(node)), len(operands)):
            if (axis := last_axes.get(node.operands[at])) is not None:
                order = (*other_axes(operands[at].rank, (axis,)), axis)
                stored = b.add(ops.Pin(ops.Placement.STORE), b.transpose(operands[at], order))
                operands[at] = b.transpose(stored, tuple(map(order.index, range(len(order)))))
        return b.node(node.op, operands, regions)

    return rewrite(untiled.graph, rule) if last_axes else untiled.graph


def _choices(
    untiled: UntiledSchedule, invariant: set[Value], threshold: float, target: Target
) -> dict[Value, int]:
    """The axis to put last, for each value on which some reader insists and none objects."""
    votes: dict[Value, set[int]] = defaultdict(set)
    wished: set[Value] = set()
    chosen: dict[Value, int] = {}
    for node, regions in untiled.regions.items():
        op = node.op
        for region in regions:
            fixed = set(region.graph.parameters[op.varying :]) if isinstance(op, ops.Loop) else set()
            chosen |= _choices(region, fixed, 0 if isinstance(op, ops.Loop) else threshold, target)
    content: set[Hashable] = set()  # The kinds of nest that have been found to wish for nothing.
    for nest in untiled.nests:
        kind = nest.signature, *[value in invariant for value in nest.signature.stored]
        run, wishes = (nest.vector, {}) if kind in content else _wishes(nest, invariant, threshold, target)
        if not wishes:
            content.add(kind)
        wished.update(wishes)
        for term in nest.reads:
            votes[term.value].update(_axes_along(term, run or nest.inner[-1:]))
    return chosen | {value: axes.pop() for value, axes in votes.items() if value in wished and len(axes) == 1}


def _wishes(
    nest: Nest, invariant: set[Value], threshold: float, target: Target
) -> tuple[Run, Mapping[Value, int]]:
    """The lanes that the nest would take if it could choose layouts, and the layouts it needs for them."""
    best: tuple[Run, Mapping[Value, int]] = nest.vector, {}
    least = min(_WORTHWHILE * nest.cycles, nest.cycles - threshold)
    if nest.pattern not in (Pattern.MAP, Pattern.REDUCE, Pattern.UPDATE) or least <= 0:
        return best
    model = LaneModel(nest, target)
    for run, lanes in model.options():
        strided = (
            term
            for term, address in model.loads
            if len(run) == 1 and address.stride(run[0]) not in (0, 1, None)
        )
        wishes = {
            term.value: axis
            for term in strided
            for axis in _axes_along(term, run)
            if axis < term.value.rank - 1
        }
        if wishes:
            copied = (x for x in wishes if x not in invariant and not isinstance(x.op, ops.Constant))
            cycles = model.cycles(run, lanes, wishes) + sum(
                _KERNEL_CYCLES + x.type.typical.size * _COPY_CYCLES for x in copied
            )
            if cycles < least:
                least, best = cycles, (run, wishes)
    return best


def _axes_along(term: Term, run: Run) -> Iterator[int]:
    return (axis for axis, index in enumerate(term.at) if run and index.stride(run[-1]) in (1, None))
