"""Has AOTAutograd turn a graph from Dynamo into forward and backward graphs of ATen ops.

That is right only if eager mode accepts each call in it, and no input that it writes to overlaps another.
Otherwise the graph from Dynamo is run as it is, which is eager mode, errors included.
"""

import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Final

import torch

from tensorweld.driver.dispatch import SpecialisationCache
from tensorweld.torch import private
from tensorweld.torch.aten import FxNode
from tensorweld.torch.aten.context import Sizes
from tensorweld.torch.aten.decompositions import decompositions, early_rules
from tensorweld.torch.aten.formulas import SYMBOLIC, formulas_in
from tensorweld.torch.graph import CompiledGraph
from tensorweld.torch.options import Reporter, TorchOptions
from tensorweld.torch.partition import WRITE
from tensorweld.torch.rehearsal import Findings, Rehearsal, is_alias, name_of
from tensorweld.torch.tensors import Overlaps, arrangement

# Of the functions that can fail on the values of an integer operand.
_FALLIBLE: Final = re.compile(
    "etitem|index|gather|scatter|take|put|embedding|one_hot|unpool|loss|entropy|div|mod|rem"
)
_OVERLAP: Final = {"a whole graph": "it writes to an input that overlaps itself or another"}


def capture(module: Any, examples: Sequence[Any], options: TorchOptions) -> Any:
    return torch.compiler.disable(_Captured(module, examples, options).__call__)


class _Captured:
    def __init__(self, module: Any, examples: Sequence[Any], options: TorchOptions) -> None:
        values = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        self._symbols = {at: x.node for at, x in enumerate(values) if isinstance(x, SYMBOLIC)}
        self._rehearsal, self._reporter = Rehearsal(module), Reporter(options)
        self._varying = {at for at, x in enumerate(values) if torch.is_tensor(x) and formulas_in(x)}
        hints = [symbol.hint for symbol in self._symbols.values()]
        findings = self._rehearse(hints)
        self._overlaps: Overlaps | None = None
        self._is_accepted = not findings.is_rejected
        self._classify = self._rehearsal.classifier([symbol.expr for symbol in self._symbols.values()])
        self._findings = SpecialisationCache[Findings]()
        private.force_recompile(module)
        self._eager = module.forward
        _amend(module, self._rehearsal)
        self._compiled: Callable[..., Any] = self._eager
        self._written: set[int] | None = set()
        self._untraceable = findings.untraceable
        try:
            if not self._untraceable:
                self._compiled, self._written = _traced(module, examples, options)
        except private.TorchDynamoException:  # Such as a request to trace again.
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            self._untraceable = {"a whole graph": f"PyTorch cannot trace it ({problem})"}
        self._arrangement = arrangement(examples) if self._written is None else None

    def _rehearse(self, numbers: Sequence[Any], only: Collection[FxNode] | None = None) -> Findings:
        known = zip(self._symbols.values(), numbers, strict=True)
        return self._rehearsal.run(Sizes({symbol.expr: x for symbol, x in known if x is not None}), only)

    def __call__(self, *arguments: Any) -> Any:
        numbers = tuple([arguments[at] for at in self._symbols])
        kind = self._classify(*numbers) if numbers else ()
        findings = self._findings.find(kind) or self._find(kind, numbers)
        overlaps = self._overlaps = self._overlaps or Overlaps(arguments, self._written or (), self._varying)
        if findings.is_rejected:
            results = self._eager(*arguments)
            findings.is_rejected = False  # It was only the stand-ins' values that eager mode rejected.
            self._is_accepted = True
            return results
        if untraceable := self._untraceable or findings.untraceable:
            self._reporter.report(untraceable)
        elif overlaps.are_found(arguments) or (
            self._arrangement and arrangement(arguments) != self._arrangement
        ):
            self._reporter.tell(_OVERLAP)
        else:
            return self._compiled(*arguments)
        return self._eager(*arguments)

    def _find(self, kind: Hashable, numbers: Sequence[Any]) -> Findings:
        findings = self._rehearse(numbers, self._rehearsal.changeable if self._is_accepted else None)
        self._findings.add(kind, findings)
        return findings


def _amend(module: Any, rehearsal: Rehearsal) -> None:
    """Has each call in the graph lay out its results as in eager mode, and fail even if they are unused."""
    reached = set(module.graph.find_nodes(op="output"))
    for node in reversed(module.graph.nodes):
        if not reached.isdisjoint(node.users):
            reached.add(node)
    for node, function in rehearsal.functions.items():
        is_kept = node.graph is module.graph and node not in reached and _can_fail(node, function)
        if is_kept or not is_alias(node):
            node.op, node.target = "call_function", _amended(function, rehearsal, is_kept)
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            each.recompile()


def _can_fail(node: FxNode, function: Callable[..., Any]) -> bool:
    operands = filter(torch.is_tensor, (x.meta.get("example_value") for x in node.all_input_nodes))
    has_integers = any(not x.is_floating_point() and x.dtype != torch.bool for x in operands)
    return has_integers and bool(_FALLIBLE.search(name_of(function)))


def _amended(function: Callable[..., Any], rehearsal: Rehearsal, is_kept: bool) -> Callable[..., Any]:
    def amended(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        if not is_kept:
            return rehearsal.laid_out(function, (arguments, options), result)
        if torch.is_tensor(x := arguments[0] if result is None else result):
            torch.ops.aten._assert_async.msg(x.detach().unsqueeze(0)[:0].all(), "")  # It reads nothing.
        return result

    return amended


def _traced(
    module: Any, examples: Sequence[Any], options: TorchOptions
) -> tuple[Callable[..., Any], set[int] | None]:
    """The compiled function, and the inputs that it writes to, or None if it merged some that overlap."""
    inputs: list[Any] = []
    written: set[int] = set()

    def for_training(graph: Any, _: object) -> Any:
        inputs.extend(private.forward_metadata().input_info)
        return CompiledGraph(graph, options)

    def for_backward(graph: Any, _: object) -> Any:
        # It runs outside the compiled function, where Dynamo might trace it.
        call = torch.compiler.disable(CompiledGraph(graph, options).__call__)
        private.mark_boxed(call)
        return call

    def for_inference(graph: Any, _: object) -> Any:
        inputs.extend(private.forward_metadata().input_info)
        return CompiledGraph(graph, options, _weights(graph) if options.freeze else ())

    def partition(joint: Any, *arguments: Any, **keywords: Any) -> Any:
        """Only here can the writes of the backward pass be seen before it runs."""
        primals = [x for x in joint.graph.find_nodes(op="placeholder") if x.name.startswith("primals")]
        written.update(at for at, node in enumerate(primals) if _is_written(node))
        return private.default_partition(joint, *arguments, **keywords)

    with early_rules():
        compiled = private.aot_module_simplified(
            module,
            examples,
            fw_compiler=for_training,
            bw_compiler=torch.compiler.disable(for_backward),
            inference_compiler=for_inference,
            partition_fn=partition,
            decompositions=dict(decompositions()),
            keep_inference_input_mutations=True,
        )
    if len(inputs) < len(examples):
        return compiled, None
    return compiled, written | {at for at, x in enumerate(inputs) if x.mutates_data}


def _weights(module: Any) -> list[int]:
    """The positions of the parameters and buffers that are worth freezing."""
    static = set(private.forward_metadata().static_input_indices)
    placeholders = module.graph.find_nodes(op="placeholder")
    return [at for at, node in enumerate(placeholders) if at in static and _is_worth_freezing(node)]


def _is_written(node: FxNode) -> bool:
    return any(user.target is WRITE and user.args[0] is node for user in node.users)


def _is_worth_freezing(node: FxNode) -> bool:
    """A table that is only looked up in is read as fast where it is."""
    example = node.meta.get("val")
    return (
        isinstance(example, torch.Tensor)
        and example.device.type == "cpu"
        and example.layout == torch.strided
        and all(isinstance(size, int) for size in (*example.shape, *example.stride()))
        and not _is_written(node)
        and not all(user.target is torch.ops.aten.embedding.default for user in node.users)
    )
