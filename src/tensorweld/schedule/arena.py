"""Gives every slot of a plan its place: an argument, a result, a private buffer or part of the arena.

Two slots share bytes of the arena only if their lifetimes have no tick in common. Slots whose sizes are
symbolic follow the others, in bins. A bin holds one slot at a time, and its size is worked out for each call.
"""

import bisect
import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.sizes import Size, before_call, envelope, estimate
from tensorweld.schedule.actions import Action, Slot
from tensorweld.schedule.buffer import PRIVATE_BYTES, Buffer, Space, aligned
from tensorweld.schedule.plan import Plan
from tensorweld.schedule.slots import SlotAssigner, SlotTable

Offsets: TypeAlias = dict[Slot, int]

_LARGEST = 2048  # Slots that are placed by size. Each is compared with all that were placed before it.
_HUGE = 1 << 50  # Bytes. Sums of larger slots might overflow NumPy's integers.


@dataclass(frozen=True, slots=True)
class Layout:
    actions: list[Action]
    arena_bytes: int
    weights: list[ops.Constant]


def assign_memory(plan: Plan) -> Layout:
    inputs, outputs = (
        [Slot(value.type.nbytes, 0, Buffer(space, at, value.type.nbytes)) for at, value in enumerate(values)]
        for space, values in ((Space.INPUT, plan.graph.parameters), (Space.OUTPUT, plan.graph.results))
    )
    for result, parameter in plan.aliases:
        outputs[result] = inputs[parameter]
    table = SlotTable()
    actions = SlotAssigner(table, plan, inputs, [parameter for _, parameter in plan.aliases]).deliver(outputs)
    shared, stack = [], 0
    for slot in (slot for slot in table.slots if slot.root is slot):
        is_small = not isinstance(slot.nbytes, Size) and slot.nbytes <= PRIVATE_BYTES
        if is_small and stack + slot.nbytes <= plan.stack_bytes:
            slot.place = Buffer(Space.PRIVATE, stack, slot.nbytes)
            stack += max(slot.nbytes, 8)
        else:
            shared.append(slot)
    return Layout(actions, place_together(shared, Space.ARENA), list(table.weights))


def place_together(slots: Sequence[Slot], space: Space) -> int:
    """Gives the slots places from the start of a space, and returns the bytes that they take."""
    offsets = pack([slot for slot in slots if not isinstance(slot.nbytes, Size)])
    for slot, offset in offsets.items():
        slot.place = Buffer(space, offset, slot.nbytes)
    top = height(offsets)
    for each in _bins([slot for slot in slots if isinstance(slot.nbytes, Size)]):
        for slot in each.slots:
            slot.place = Buffer(space, top, slot.nbytes)
        top += aligned(each.nbytes) if isinstance(each.nbytes, Size) else aligned(max(each.nbytes, 1))
    return top


@dataclass(slots=True)
class _Bin:
    nbytes: int
    slots: list[Slot]  # By their first ticks.

    def place_for(self, slot: Slot) -> int | None:
        at = bisect.bisect(self.slots, slot.first, key=lambda other: other.first)
        neighbours = self.slots[max(at - 1, 0) : at + 1]
        return None if any(x.first <= slot.last and slot.first <= x.last for x in neighbours) else at


def _bins(slots: Sequence[Slot]) -> list[_Bin]:
    """From the largest down, each slot joins the free bin that it enlarges least."""
    bins: list[_Bin] = []
    bounds = {nbytes: envelope([before_call(nbytes)]) for nbytes in {slot.nbytes for slot in slots}}
    grown = functools.cache(lambda *sizes: envelope(sizes))
    for slot in sorted(slots, key=lambda slot: -estimate(bounds[slot.nbytes])):
        nbytes = bounds[slot.nbytes]
        free = [(each, at) for each in bins if (at := each.place_for(slot)) is not None]
        if free:
            each, at = min(free, key=lambda x: estimate(grown(x[0].nbytes, nbytes)) - estimate(x[0].nbytes))
            each.nbytes = grown(each.nbytes, nbytes)
            each.slots.insert(at, slot)
        else:
            bins.append(_Bin(nbytes, [slot]))
    return bins


def pack(slots: Sequence[Slot]) -> Offsets:
    """The best packing is NP-hard, so this takes the better of two."""
    slots = sorted(slots, key=lambda slot: slot.first)
    offsets = _by_birth(slots, 0)
    if not _most_live(slots) < height(offsets) < _HUGE:
        return offsets
    # Small slots with long lives split the gaps that large ones need, unless the large ones go first.
    large = _by_size(sorted(slots, key=_size, reverse=True)[:_LARGEST])
    rest = _by_birth([slot for slot in slots if slot not in large], height(large))
    return min(offsets, large | rest, key=height)


def height(offsets: Mapping[Slot, int]) -> int:
    return max((offset + _size(slot) for slot, offset in offsets.items()), default=0)


def _size(slot: Slot) -> int:
    return aligned(max(slot.nbytes, 1))


def _most_live(slots: Sequence[Slot]) -> int:
    """No packing is lower than this."""
    change: Counter[int] = Counter()
    for slot in slots:
        change[slot.first] += _size(slot)
        change[slot.last + 1] -= _size(slot)
    return max(itertools.accumulate(change[tick] for tick in sorted(change)), default=0)


def _by_size(slots: Sequence[Slot]) -> Offsets:
    """Puts each slot in the lowest gap that stays free for all of its life."""
    first, last = np.array([(slot.first, slot.last) for slot in slots]).T
    starts, ends = np.zeros((2, len(slots)), np.int64)
    for count, slot in enumerate(slots):
        rivals = np.flatnonzero((first[:count] <= slot.last) & (last[:count] >= slot.first))
        rivals = rivals[np.argsort(starts[rivals])]
        floors = np.maximum.accumulate(np.append(0, ends[rivals]))
        fits = np.append(starts[rivals] - floors[:-1] >= _size(slot), True)
        starts[count] = floors[fits.argmax()]
        ends[count] = starts[count] + _size(slot)
    return dict(zip(slots, starts.tolist(), strict=True))


def _by_birth(slots: Sequence[Slot], top: int) -> Offsets:
    """Puts each slot in the tightest gap that is free when it is born, at `top` or above."""
    gaps = _Gaps(top)
    live: list[tuple[int, int, int]] = []  # A heap of (last tick, start, end).
    offsets = {}
    for slot in slots:
        while live and live[0][0] < slot.first:
            gaps.release(*heapq.heappop(live)[1:])
        start = offsets[slot] = gaps.take(_size(slot))
        heapq.heappush(live, (slot.last, start, start + _size(slot)))
    return offsets


class _Gaps:
    """Free ranges of bytes that never touch. Everything from `top` on is free too."""

    def __init__(self, top: int) -> None:
        self._top = top
        self._by_length: list[tuple[int, int]] = []  # (length, start), in order
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        at = bisect.bisect(self._by_length, (size, -1))
        if at == len(self._by_length):
            self._top += size
            return self._top - size
        length, start = self._by_length[at]
        self._remove(start)
        if size < length:
            self.release(start + size, start + length)
        return start

    def release(self, start: int, end: int) -> None:
        if end in self._end_of:
            end = self._remove(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        if end == self._top:
            self._top = start
        else:
            self._end_of[start], self._start_of[end] = end, start
            bisect.insort(self._by_length, (end - start, start))

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_length[bisect.bisect_left(self._by_length, (end - start, start))]
        return end
