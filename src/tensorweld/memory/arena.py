"""Packs slots into one arena. Two slots share bytes only if their lifetimes have no tick in common."""

import bisect
import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from tensorweld.ir.types import Array
from tensorweld.memory.actions import Action, Slot
from tensorweld.memory.buffer import PRIVATE_BYTES, Buffer, Space, aligned
from tensorweld.memory.slots import Scope, SlotTable
from tensorweld.plan.steps import Plan

_STACK_BYTES = 8 << 10  # For all private buffers together.


@dataclass(frozen=True, slots=True)
class Layout:
    actions: list[Action]
    arena_bytes: int
    weights: list[Array]


def assign_memory(plan: Plan) -> Layout:
    inputs, outputs = (
        [Slot(value.type.nbytes, 0, Buffer(space, at, value.type.nbytes)) for at, value in enumerate(values)]
        for space, values in ((Space.INPUT, plan.graph.parameters), (Space.OUTPUT, plan.graph.results))
    )
    table = SlotTable()
    actions = Scope(table, plan, inputs).deliver(outputs)
    shared, stack = [], 0
    for slot in table.slots:
        if slot.root is not slot:
            continue
        if slot.nbytes <= PRIVATE_BYTES and stack < _STACK_BYTES:
            slot.place = Buffer(Space.PRIVATE, stack, slot.nbytes)
            stack += max(slot.nbytes, 8)
        else:
            shared.append(slot)
    return Layout(actions, _pack(shared), [constant.array for constant in table.weights])


def _pack(slots: Sequence[Slot]) -> int:
    """Takes slots in order of birth, and gives each the tightest gap that is free. Returns the size."""
    gaps: list[tuple[int, int]] = []  # (start, end), in order and never touching
    live: list[tuple[int, int, int]] = []  # A heap of (last tick, start, end).
    top = 0
    for slot in slots:
        while live and live[0][0] < slot.first:
            _release(gaps, *heapq.heappop(live)[1:])
        size = aligned(max(slot.nbytes, 1))
        fitting = [gap for gap in gaps if gap[1] - gap[0] >= size] or [
            gap for gap in gaps[-1:] if gap[1] == top
        ]
        start, end = min(fitting, key=lambda gap: gap[1] - gap[0], default=(top, top))
        if fitting:
            gaps.remove((start, end))
        if start + size < end:
            _release(gaps, start + size, end)
        top = max(top, start + size)
        slot.place = Buffer(Space.ARENA, start, slot.nbytes)
        heapq.heappush(live, (slot.last, start, start + size))
    return top


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    at = bisect.bisect(gaps, (start, end))
    if at < len(gaps) and gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, end))
