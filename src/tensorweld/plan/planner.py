"""From a lowered graph to its plan."""

from tensorweld.ir import ops
from tensorweld.ir.graph import Aliases, Graph, Node
from tensorweld.plan.inlining import choose_nests, kept_in_memory, saved_from_updates
from tensorweld.plan.lanes import choose_lanes
from tensorweld.plan.nest import storage
from tensorweld.plan.ordering import order_steps
from tensorweld.plan.staging import Stager
from tensorweld.plan.steps import Control, Fusion, Plan, Step, replaced
from tensorweld.plan.tuning import Tuning
from tensorweld.target.cpu import Target


def make_plan(graph: Graph, target: Target, tuning: Tuning, aliases: Aliases = ()) -> Plan:
    replaces = replaced(graph, aliases)
    position = {node: index for index, node in enumerate(graph.nodes)}
    pins = {
        storage(node.operands[0]): node.op.placement for node in graph.nodes if isinstance(node.op, ops.Pin)
    }
    needed_at = kept_in_memory(graph) | dict.fromkeys(saved_from_updates(graph, replaces.values()), 0)
    nests = choose_nests(graph, set(needed_at), pins, tuning)
    for nest in nests:
        choose_lanes(nest, target)
    steps: list[Step] = [*Stager(needed_at, pins, target, tuning).fusions(nests, position)]
    steps += [
        _control(node, target, tuning) for node in graph.nodes if isinstance(node.op, ops.While | ops.Case)
    ]
    steps.sort(
        key=lambda step: position[step.stages[-1].nest.node if isinstance(step, Fusion) else step.node]
    )
    return Plan(graph, order_steps(steps, replaces), aliases)


def _control(node: Node, target: Target, tuning: Tuning) -> Control:
    if isinstance(node.op, ops.Case):
        return Control(node, tuple(make_plan(branch, target, tuning) for branch in node.regions))
    condition, body = node.regions
    carried = tuple((position, position) for position in range(len(body.results)))
    return Control(node, (make_plan(condition, target, tuning), make_plan(body, target, tuning, carried)))
