"""A graph from AOTAutograd, specialised for each set of sizes and weights that it is called with."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, Final

import torch

from tensorweld.runtime.os.forks import ProcessLock
from tensorweld.torch.aten import FxNode, is_number, location, op_name
from tensorweld.torch.aten.context import SYMBOLIC, Sizes
from tensorweld.torch.freezing import Freezer, Snapshot
from tensorweld.torch.options import Reporter, TorchOptions
from tensorweld.torch.partition import WRITE, Partition, Run
from tensorweld.torch.private import free_unbacked_symbols, mark_boxed
from tensorweld.torch.segment import Segment

# Tracing makes these of a reshape if the strides that it predicts allow. An op in PyTorch may give others.
_RESHAPES: Final = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


_Finder = Callable[[Sequence[Any]], float]


class CompiledGraph:
    """`weights` are the positions of the arguments that may be frozen."""

    def __init__(self, module: Any, options: TorchOptions, weights: Sequence[int] = ()) -> None:
        self._module, self._options = module, options
        self._finders = _finders(module.graph.find_nodes(op="placeholder"))
        self._freezer = Freezer(weights)
        self._reporter = Reporter(options)
        self._lock = ProcessLock()
        mark_boxed(self)  # AOTAutograd then passes one list, and expects it to be emptied.

    def __call__(self, boxed: list[Any]) -> Any:
        arguments = tuple(boxed)
        boxed.clear()
        numbers = tuple([find(arguments) for find in self._finders.values()])
        snapshot = self._freezer.find(arguments)
        call = (snapshot and snapshot.compiled.find(numbers)) or self._specialise(arguments, numbers)
        return call(*arguments)

    def _specialise(self, arguments: Sequence[Any], numbers: tuple[float, ...]) -> Callable[..., Any]:
        with self._lock.own():
            snapshot = self._freezer.find(arguments) or self._freezer.take(arguments)
        facts = {"its set of sizes": "x".join(map(str, numbers))}
        return snapshot.compiled.make(numbers, lambda: self._stitched(snapshot, numbers), facts)

    def _stitched(self, snapshot: Snapshot, numbers: tuple[float, ...]) -> Callable[..., Any]:
        sizes = Sizes(dict(zip(self._finders, numbers, strict=True)), self._options.shared.backend)
        partition = Partition(self._module.graph, sizes)
        reasons = {op_name(node): reason for node, reason in partition.refused.items()}
        self._reporter.report(reasons, next(map(location, partition.refused), None))
        return _stitch(self._module, partition, snapshot.positions, sizes, self._options)


def _finders(placeholders: Sequence[FxNode]) -> dict[Any, _Finder]:
    """How to read each symbol from the arguments. Those that depend on the data are left unknown."""
    finders: dict[Any, _Finder] = {}

    def note(number: Any, find: Callable[..., float]) -> None:
        if (
            isinstance(number, SYMBOLIC)
            and number.node.expr.free_symbols
            and not free_unbacked_symbols(number)
        ):
            finders.setdefault(number.node.expr, find)

    for at, node in enumerate(placeholders):
        example = node.meta.get("val")
        note(example, lambda arguments, at=at: arguments[at])
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            for axis in range(example.dim()):
                note(example.size(axis), lambda arguments, at=at, axis=axis: arguments[at].size(axis))
                note(example.stride(axis), lambda arguments, at=at, axis=axis: arguments[at].stride(axis))
    return finders


def _stitch(
    module: Any, partition: Partition, frozen: Collection[int], sizes: Sizes, options: TorchOptions
) -> Callable[..., Any]:
    """Writes the function that calls a partition's compiled runs and PyTorch's ops in turn.

    `frozen` are the positions of the arguments that are compiled in.
    """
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
