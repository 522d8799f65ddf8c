"""The first half of planning: nests and their lanes, which are all that layout assignment needs."""

from collections.abc import Mapping
from dataclasses import dataclass

from tensorweld.ir import ops
from tensorweld.ir.graph import Aliases, Graph, Node, Value
from tensorweld.plan.gpu.teams import choose_team
from tensorweld.plan.inlining import choose_nests, kept_in_memory, saved_from_updates
from tensorweld.plan.lanes import choose_lanes, copy_lanes
from tensorweld.plan.nest import Nest, Signature, is_control, storage
from tensorweld.plan.signature import nest_signature
from tensorweld.plan.steps import replaced
from tensorweld.plan.tuning import Tuning
from tensorweld.target.cpu import Target
from tensorweld.target.gpu import Gpu


@dataclass(frozen=True, slots=True, eq=False)
class Draft:
    graph: Graph
    aliases: Aliases
    nests: list[Nest]  # From the last to the first.
    needed_at: Mapping[Value, int]  # The values that must be in memory, and the position by which.
    pins: Mapping[Value, ops.Placement]
    regions: Mapping[Node, tuple["Draft", ...]]  # Of each control. An exchange has none.


def make_draft(graph: Graph, target: Target | Gpu, tuning: Tuning, aliases: Aliases = ()) -> Draft:
    models: dict[Signature, Nest] = {}

    def draft(graph: Graph, aliases: Aliases = ()) -> Draft:
        pins = {storage(n.operands[0]): n.op.placement for n in graph.nodes if isinstance(n.op, ops.Pin)}
        saved = saved_from_updates(graph, replaced(graph, aliases).values())
        needed_at = kept_in_memory(graph) | dict.fromkeys(saved, 0)
        nests = choose_nests(graph, set(needed_at), pins, tuning, hoists=isinstance(target, Target))
        for nest in nests:
            nest.signature = nest_signature(nest)
            if (model := models.setdefault(nest.signature, nest)) is not nest:
                copy_lanes(model, nest)
            elif isinstance(target, Gpu):
                choose_team(nest, target)
            else:
                choose_lanes(nest, target)
        controls = filter(is_control, graph.nodes)
        return Draft(graph, aliases, nests, needed_at, pins, {node: regions(node) for node in controls})

    def regions(node: Node) -> tuple[Draft, ...]:
        if not isinstance(node.op, ops.While):
            return tuple(map(draft, node.regions))
        condition, body = node.regions
        return draft(condition), draft(body, tuple((at, at) for at in range(len(body.results))))

    return draft(graph, aliases)
