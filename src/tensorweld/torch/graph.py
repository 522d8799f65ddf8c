"""A graph from AOTAutograd, as a Python function that calls its compiled runs and PyTorch's ops in turn."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, Final

import torch

from tensorweld.runtime.os.forks import ProcessLock
from tensorweld.torch import private
from tensorweld.torch.aten import FxNode, is_number, location, op_name
from tensorweld.torch.aten.formulas import Formula, evaluator
from tensorweld.torch.freezing import Freezer
from tensorweld.torch.options import Reporter, TorchOptions
from tensorweld.torch.partition import MEASURES, WRITE, Partition, Run
from tensorweld.torch.segment import Segment

# Tracing makes these of a reshape if the strides that it predicts allow. An op in PyTorch may give others.
_RESHAPES: Final = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


class CompiledGraph:
    """It serves all the sizes that Dynamo admits. `weights` are the arguments that may be frozen."""

    def __init__(self, module: Any, options: TorchOptions, weights: Sequence[int] = ()) -> None:
        self._module, self._options = module, options
        self._freezer = Freezer(weights)
        self._reporter = Reporter(options)
        self._lock = ProcessLock()
        private.mark_boxed(self)  # AOTAutograd then passes one list, and expects it to be emptied.

    def __call__(self, boxed: list[Any]) -> Any:
        arguments = tuple(boxed)
        boxed.clear()
        snapshot = self._freezer.find(arguments)
        return ((snapshot and snapshot.function) or self._prepare(arguments))(*arguments)

    def _prepare(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        with self._lock.own():
            snapshot = self._freezer.find(arguments) or self._freezer.take(arguments)
            function = snapshot.function = snapshot.function or self._stitched(arguments, snapshot.positions)
            return function

    def _stitched(self, arguments: Sequence[Any], frozen: Collection[int]) -> Callable[..., Any]:
        graph = self._module.graph
        given = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        partition = Partition(graph, given, self._options)
        reasons = {op_name(node): reason for node, reason in partition.refused.items()}
        self._reporter.report(reasons, next(map(location, partition.refused), None))
        return _Stitcher(self._module, partition, frozen, self._options).finish()


class _Stitcher:
    """Views, numbers, attributes and the results of runs are made only when something needs them.

    `frozen` are the positions of the arguments that are compiled in.
    """

    def __init__(
        self, module: Any, partition: Partition, frozen: Collection[int], options: TorchOptions
    ) -> None:
        self._module, self._partition, self._options = module, partition, options
        self._graph = torch.fx.Graph()
        placeholders = module.graph.find_nodes(op="placeholder")
        self._made = {node: self._graph.placeholder(node.name) for node in placeholders} | partition.constants
        literals = filter(_is_literal, module.graph.find_nodes(op="get_attr"))
        self._frozen = {*(placeholders[at] for at in frozen), *literals}
        self._numbers: dict[Formula, FxNode] = {}
        self._calls: dict[FxNode, tuple[Segment, FxNode]] = {}  # That which computes each node of a run.

    def finish(self) -> Callable[..., Any]:
        for step in self._partition.steps:
            if isinstance(step, Run):
                self._call(step)
            else:
                self._copy(step)
        self._graph.output(torch.fx.node.map_arg(self._module.graph.output_node().args[0], self._copy))
        forward: Callable[..., Any] = torch.fx.GraphModule(self._module, self._graph).forward
        return forward

    def _call(self, run: Run) -> None:
        nodes, inputs = _closed(run, self._partition)
        segment = Segment(nodes, inputs, self._frozen, run.symbols, self._options)
        numbers = (*map(self._number, segment.signature.atoms), *map(self._copy, segment.signature.scalars))
        call = self._graph.call_function(_named(segment.run), (numbers, *map(self._copy, inputs)))
        self._calls.update(dict.fromkeys(run.nodes, (segment, call)))
        self._made.update({node: self._made[node.args[0]] for node in run.nodes if node.target is WRITE})

    def _copy(self, node: FxNode) -> Any:
        if node in self._made:
            return self._made[node]
        if node in self._calls:
            made = self._result(node, *self._calls[node])
        elif node.target in MEASURES and self._follows_from_arguments(node.meta["val"]):
            made = self._number(node.meta["val"].node.expr)
        else:
            made = self._graph.node_copy(node, self._copy)
            made.target = torch.ops.aten.reshape.default if node.target in _RESHAPES else made.target
        self._made[node] = made
        return made

    def _result(self, node: FxNode, segment: Segment, call: FxNode) -> FxNode:
        """All are unpacked at once, so that each can be freed after its last use."""
        (outputs := segment.signature.outputs).append(node)
        with self._graph.inserting_after(call):
            return self._graph.call_function(operator.getitem, (call, len(outputs) - 1))

    def _follows_from_arguments(self, number: Any) -> bool:
        """Then the tensor that it measures need not exist."""
        sources = map(self._partition.sources.get, private.unsimplified(number).free_symbols)
        return all(source and source.node.op == "placeholder" for source in sources)

    def _number(self, formula: Formula) -> FxNode:
        if formula in self._numbers:
            return self._numbers[formula]
        if source := self._partition.sources.get(formula):
            made = self._copy(source.node)
            if source.method or (source.scale, source.offset) != (1, 0):
                made = self._graph.call_function(_named(source.read), (made,))
        else:
            symbols = list(formula.free_symbols)
            made = self._graph.call_function(
                _named(evaluator(symbols, formula)), tuple(map(self._number, symbols))
            )
        self._numbers[formula] = made
        return made


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX can print a call of a function, but not of a method or a lambda."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    return call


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
