"""From a lowered graph to its plan: nests first, then kernels, then their order."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tensorweld.analysis.proofs import Proofs
from tensorweld.ir import ops
from tensorweld.ir.graph import Aliases, Graph, Node, Value
from tensorweld.schedule.fusion import FusionPass
from tensorweld.schedule.inlining import choose_nests, kept_in_memory, saved_from_updates
from tensorweld.schedule.masks import find_masked_work
from tensorweld.schedule.nest import Nest, Signature, is_control, storage
from tensorweld.schedule.plan import Control, Fusion, Plan, Step, replaced
from tensorweld.schedule.signature import nest_signature
from tensorweld.schedule.tiling import Tilings
from tensorweld.schedule.tuning import Tuning


@dataclass(frozen=True, slots=True, eq=False)
class UntiledSchedule:
    """The first half of planning: nests and their lanes, which are all that layout assignment needs."""

    graph: Graph
    aliases: Aliases
    nests: list[Nest]  # From the last to the first.
    needed_at: Mapping[Value, int]  # The values that must be in memory, and the position by which.
    pins: Mapping[Value, ops.Placement]
    regions: Mapping[Node, tuple["UntiledSchedule", ...]]  # Of each control. An effect has none.


def untiled_schedule(
    graph: Graph,
    vectorise: Callable[[Nest], None],
    tuning: Tuning,
    aliases: Aliases = (),
    hoists: bool = True,
) -> UntiledSchedule:
    """`vectorise` chooses a nest's lanes. `hoists` says whether loops keep their invariants."""
    models: dict[Signature, Nest] = {}
    proofs = Proofs(graph)

    def schedule(graph: Graph, aliases: Aliases = ()) -> UntiledSchedule:
        pins = {storage(n.operands[0]): n.op.placement for n in graph.nodes if isinstance(n.op, ops.Pin)}
        saved = saved_from_updates(graph, replaced(graph, aliases).values())
        saved = {x for x in saved if pins.get(x) is not ops.Placement.INLINE}
        needed_at = kept_in_memory(graph) | dict.fromkeys(saved, 0)
        nests = choose_nests(graph, set(needed_at), pins, proofs, tuning, hoists)
        find_masked_work(nests, needed_at)
        for nest in nests:
            nest.signature = nest_signature(nest)
            if (model := models.setdefault(nest.signature, nest)) is not nest:
                _copy_lanes(model, nest)
            else:
                vectorise(nest)
        controls = filter(is_control, graph.nodes)
        return UntiledSchedule(
            graph, aliases, nests, needed_at, pins, {node: regions(node) for node in controls}
        )

    def regions(node: Node) -> tuple[UntiledSchedule, ...]:
        if not isinstance(node.op, ops.Loop):
            return tuple(map(schedule, node.regions))
        *conditions, body = node.regions
        return *map(schedule, conditions), schedule(body, tuple((at, at) for at in range(len(body.results))))

    return schedule(graph, aliases)


def fuse_and_tile(untiled: UntiledSchedule, tilings: Tilings, tuning: Tuning) -> Plan:
    position = {node: index for index, node in enumerate(untiled.graph.nodes)}
    steps: list[Step] = [
        *FusionPass(untiled.needed_at, untiled.pins, tilings, tuning).fusions(untiled.nests, position)
    ]
    for node, regions in untiled.regions.items():
        steps.append(Control(node, tuple(fuse_and_tile(region, tilings, tuning) for region in regions)))
    steps.sort(
        key=lambda step: position[step.stages[-1].nest.node if isinstance(step, Fusion) else step.node]
    )
    return Plan(untiled.graph, order_steps(steps, replaced(untiled.graph, untiled.aliases)), untiled.aliases)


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
    if isinstance(op := step.node.op, ops.Effect):
        return values
    if isinstance(op, ops.Procedural):
        return [*values, *step.operands[: op.in_place]]
    return [*values, *(step.operands[: op.carried] if isinstance(op, ops.Loop) else step.operands[1:])]


def _copy_lanes(model: Nest, nest: Nest) -> None:
    """Makes the choice that was made for another nest with the same signature."""
    own = dict(zip(model.variables, nest.variables, strict=True))
    nest.vector, nest.lanes, nest.cycles = tuple(own[var] for var in model.vector), model.lanes, model.cycles
    nest.across, nest.team = model.across and own[model.across], model.team
    nest.jammed = {own[var]: size for var, size in model.jammed.items()}
    nest.interleaved = model.interleaved and own[model.interleaved]
    nest.whole = {own[var] for var in model.whole}
