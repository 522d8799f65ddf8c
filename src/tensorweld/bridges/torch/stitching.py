"""Writes the Python function that calls a partition's compiled runs and PyTorch's ops in turn."""

import operator
from collections.abc import Callable, Collection
from typing import Any, Final

import torch

from tensorweld.bridges.torch.options import Options
from tensorweld.bridges.torch.partition import WRITE, Partition, Run
from tensorweld.bridges.torch.segment import Segment
from tensorweld.frontends.aten.importer import FxNode, is_number
from tensorweld.frontends.aten.types import Sizes

# Tracing makes these of a reshape if the strides that it predicts allow. An op in PyTorch may give others.
_RESHAPES: Final = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def stitch(
    module: Any, partition: Partition, frozen: Collection[int], sizes: Sizes, options: Options
) -> Callable[..., Any]:
    """`frozen` are the positions of the arguments that are compiled in."""
    graph = torch.fx.Graph()
    placeholders = module.graph.find_nodes(op="placeholder")
    made = {node: graph.placeholder(node.name) for node in placeholders} | partition.numbers
    constants = {placeholders[at] for at in frozen} | {
        *filter(_is_literal, module.graph.find_nodes(op="get_attr"))
    }

    def copy(node: FxNode) -> Any:
        """Views and attributes are made when they are first needed."""
        if node not in made:
            made[node] = graph.node_copy(node, copy)
            if node.target in _RESHAPES:
                made[node].target = torch.ops.aten.reshape.default
        return made[node]

    for step in partition.steps:
        if not isinstance(step, Run):
            copy(step)
            continue
        nodes, inputs = _closed(step, partition)
        outputs = [
            node for node in step.nodes if node.target is not WRITE and _escapes(node, step, partition)
        ]
        segment = Segment(nodes, inputs, constants, outputs, sizes, options)
        results = graph.call_function(_named(segment), tuple(map(copy, inputs)))
        made.update(
            {node: graph.call_function(operator.getitem, (results, at)) for at, node in enumerate(outputs)}
        )
        made.update({node: made[node.args[0]] for node in step.nodes if node.target is WRITE})
    graph.output(torch.fx.node.map_arg(module.graph.output_node().args[0], copy))
    forward: Callable[..., Any] = torch.fx.GraphModule(module, graph).forward
    return forward


def _named(segment: Segment) -> Callable[..., Any]:
    """FX can print a call of a function, but not of a method."""

    def compiled(*tensors: Any) -> Any:
        return segment.run(*tensors)

    return compiled


def _is_literal(attribute: FxNode) -> bool:
    """Whether it is a `torch.tensor([...])` in the user's code, which nothing can change."""
    return all(user.target is torch.ops.aten.lift_fresh_copy.default for user in attribute.users)


def _closed(run: Run, partition: Partition) -> tuple[list[FxNode], list[FxNode]]:
    """The run's nodes with the views that they read, and the tensors that those take from outside."""
    nodes: dict[FxNode, None] = {}
    inputs: dict[FxNode, None] = {}
    for node in run.nodes:
        for x in node.all_input_nodes:
            views = []
            while x in partition.views and x not in nodes:
                views.append(x)
                x = x.args[0]
            if x not in nodes and not is_number(x):
                inputs[x] = None
            nodes.update(dict.fromkeys(reversed(views)))
        nodes[node] = None
    return list(nodes), list(inputs)


def _escapes(node: FxNode, run: Run, partition: Partition) -> bool:
    """Whether the node, or a view of it, is read outside its run."""
    users = list(node.users)
    for user in users:
        if user in partition.views:
            users += user.users
        elif user not in partition.dropped and partition.runs.get(user) is not run:
            return True
    return False
