"""Orders steps so that as many as possible can write over what they replace."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.plan.steps import Fusion, Step


def order_steps(steps: Sequence[Step], replaces: Mapping[Value, Value]) -> tuple[Step, ...]:
    """Keeps the given order, but holds a step back while others have yet to read what it would overwrite.

    `replaces` maps a loop body's results to the parameters that they become in the next step.
    """
    producer = {value: index for index, step in enumerate(steps) for value in step.results}
    operands = [set(step.operands) for step in steps]
    readers: dict[Value, set[int]] = defaultdict(set)
    for index, values in enumerate(operands):
        for value in values:
            readers[value].add(index)
    overwritten = [_overwritten(step, replaces) for step in steps]
    missing = [sum(value in producer for value in values) for values in operands]
    ready = [(False, index) for index, count in enumerate(missing) if not count]
    order: dict[int, None] = {}
    held: dict[Value, list[int]] = defaultdict(list)
    while ready:
        forced, index = heapq.heappop(ready)
        if index in order:
            continue
        busy = [value for value in overwritten[index] if len(readers[value]) > (index in readers[value])]
        if busy and not forced:
            held[busy[0]].append(index)
            heapq.heappush(ready, (True, index))
            continue
        order[index] = None
        for value in operands[index]:
            readers[value].remove(index)
            for waiting in held[value] if len(readers[value]) <= 1 else ():
                heapq.heappush(ready, (False, waiting))
            if len(readers[value]) <= 1:
                held[value].clear()
        for value in steps[index].results:
            for reader in readers[value]:
                missing[reader] -= 1
                if not missing[reader]:
                    heapq.heappush(ready, (False, reader))
    return tuple(steps[index] for index in order)


def _overwritten(step: Step, replaces: Mapping[Value, Value]) -> list[Value]:
    values = [replaces[value] for value in step.results if value in replaces]
    if isinstance(step, Fusion):
        return [*values, *step.stages[-1].nest.targets]
    if isinstance(op := step.node.op, ops.Exchange):
        return values
    return [*values, *(step.operands[: op.carried] if isinstance(op, ops.While) else step.operands[1:])]
