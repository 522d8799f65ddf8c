"""From a lowered graph to its plan: nests first, then kernels, then their order."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tensorweld.ir import ops
from tensorweld.ir.graph import Aliases, Graph, Node, Value
from tensorweld.schedule.fusion import Stager
from tensorweld.schedule.inlining import choose_nests, kept_in_memory, saved_from_updates
from tensorweld.schedule.nest import Nest, Signature, is_control, storage
from tensorweld.schedule.plan import Control, Fusion, Plan, Step, replaced
from tensorweld.schedule.signature import nest_signature
from tensorweld.schedule.tiling import Tilings
from tensorweld.schedule.tuning import Tuning

# Orders steps so that as many as possible can write over what they replace.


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


# The first half of planning: nests and their lanes, which are all that layout assignment needs.


@dataclass(frozen=True, slots=True, eq=False)
class Draft:
    graph: Graph
    aliases: Aliases
    nests: list[Nest]  # From the last to the first.
    needed_at: Mapping[Value, int]  # The values that must be in memory, and the position by which.
    pins: Mapping[Value, ops.Placement]
    regions: Mapping[Node, tuple["Draft", ...]]  # Of each control. An exchange has none.


def make_draft(
    graph: Graph,
    vectorise: Callable[[Nest], None],
    tuning: Tuning,
    aliases: Aliases = (),
    hoists: bool = True,
) -> Draft:
    """`vectorise` chooses a nest's lanes. `hoists` says whether loops keep their invariants."""
    models: dict[Signature, Nest] = {}

    def draft(graph: Graph, aliases: Aliases = ()) -> Draft:
        pins = {storage(n.operands[0]): n.op.placement for n in graph.nodes if isinstance(n.op, ops.Pin)}
        saved = saved_from_updates(graph, replaced(graph, aliases).values())
        needed_at = kept_in_memory(graph) | dict.fromkeys(saved, 0)
        nests = choose_nests(graph, set(needed_at), pins, tuning, hoists)
        for nest in nests:
            nest.signature = nest_signature(nest)
            if (model := models.setdefault(nest.signature, nest)) is not nest:
                _copy_lanes(model, nest)
            else:
                vectorise(nest)
        controls = filter(is_control, graph.nodes)
        return Draft(graph, aliases, nests, needed_at, pins, {node: regions(node) for node in controls})

    def regions(node: Node) -> tuple[Draft, ...]:
        if not isinstance(node.op, ops.While):
            return tuple(map(draft, node.regions))
        condition, body = node.regions
        return draft(condition), draft(body, tuple((at, at) for at in range(len(body.results))))

    return draft(graph, aliases)


def _copy_lanes(model: Nest, nest: Nest) -> None:
    """Makes the choice that was made for another nest with the same signature."""
    own = dict(zip(model.variables, nest.variables, strict=True))
    nest.vector, nest.lanes, nest.cycles = tuple(own[var] for var in model.vector), model.lanes, model.cycles
    nest.across, nest.team = model.across and own[model.across], model.team
    nest.jammed = {own[var]: size for var, size in model.jammed.items()}
    nest.interleaved = model.interleaved and own[model.interleaved]
    nest.whole = {own[var] for var in model.whole}


def stage_draft(draft: Draft, tilings: Tilings, tuning: Tuning) -> Plan:
    position = {node: index for index, node in enumerate(draft.graph.nodes)}
    steps: list[Step] = [*Stager(draft.needed_at, draft.pins, tilings, tuning).fusions(draft.nests, position)]
    for node, regions in draft.regions.items():
        steps.append(Control(node, tuple(stage_draft(region, tilings, tuning) for region in regions)))
    steps.sort(
        key=lambda step: position[step.stages[-1].nest.node if isinstance(step, Fusion) else step.node]
    )
    return Plan(draft.graph, order_steps(steps, replaced(draft.graph, draft.aliases)), draft.aliases)
