"""Takes kernels off threads when their data would only bounce between the cores' caches.

The tile search prices each kernel alone. But if a kernel on threads and one on the caller use the same
tensor, half of it crosses between cores each time, which is many times slower than reading it from cache.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tensorweld.ir.graph import Value
from tensorweld.plan.steps import Control, Fusion, Plan, Step

_BOUNCE_BYTE = 1 / 4  # Cycles. It is under half of this between cores with one L3, and twice it if not.

_Users = Mapping[Value, list[Fusion]]


def without_bouncing(plan: Plan, cache_bytes: int, scale: float) -> Plan:
    """`cache_bytes` is what one core keeps to itself, and `scale` multiplies the cost of a bounce."""
    users = _users(plan, cache_bytes)
    unshared: set[Fusion] = set()
    for kernels, values in _groups(users):
        bounced = sum(_bounced_bytes(value, users[value]) for value in values)
        if bounced * _BOUNCE_BYTE * scale > sum(kernel.saved for kernel in kernels):
            unshared |= kernels

    def settled(step: Step) -> Step:
        if isinstance(step, Control):
            return Control(step.node, tuple(without_bouncing(x, cache_bytes, scale) for x in step.regions))
        if step in unshared:
            return replace(step, parallel=False, cycles=step.cycles + step.saved, saved=0, at_home=True)
        return step

    return replace(plan, steps=tuple(map(settled, plan.steps)))


def _users(plan: Plan, cache_bytes: int) -> _Users:
    """The kernels that use each tensor which is written here and stays in cache."""
    kernels = [step for step in plan.steps if isinstance(step, Fusion)]
    successor = {parameter: result for result, parameter in plan.replaces.items()}
    written = {value for kernel in kernels for value in kernel.results if value.type.nbytes <= cache_bytes}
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


def _bounced_bytes(value: Value, kernels: list[Fusion]) -> int:
    """A kernel with few points uses only part of a large tensor."""
    points = max((_points(kernel) for kernel in kernels if not kernel.parallel), default=0)
    return min(value.type.size, points) * value.dtype.itemsize


def _points(kernel: Fusion) -> int:
    in_tile = max(math.prod(span.extent for span in stage.loops.values()) for stage in kernel.stages)
    return in_tile * math.prod(tile.extent for tile in kernel.tiles)
