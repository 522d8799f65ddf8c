"""Runs a pass on StableHLO text, checks that the values stay the same, and shows what is left."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from reference.values import assert_same_bits, edge_values

from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.ir import ops, patterns
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import Array
from tensorweld.ir.verifier import verify
from tensorweld.passes.rewrite import innermost_first
from tensorweld.reference.evaluate import evaluate


def parse(text: str) -> Graph:
    """Reads StableHLO, in which `<4xf32>` is short for `tensor<4xf32>` and `.add` for `stablehlo.add`."""
    text = re.sub(r"(?<![\w>])<((?:\d+x)*(?:complex<f\d+>|[a-z]+\d\w*))>", r"tensor<\1>", text)
    return import_module(parse_module(re.sub(r'(?<=[\s"])\.(?=[a-z])', "stablehlo.", text)))


def program(arguments: str, body: str, result: str) -> Graph:
    """A function that returns the `%r` that `body` defines."""
    return parse(f"func.func @main({arguments}) -> {result} {{\n {body}\n return %r : {result}\n}}")


def checked(transform: Callable[[Graph], Graph], graph: Graph, *inputs: Sequence[Array]) -> Graph:
    """The transformed graph, once it has given the same bits on the inputs, or else on edge values."""
    after = transform(graph)
    verify(after, blame=transform.__name__)
    assert (after.parameter_types, after.result_types) == (graph.parameter_types, graph.result_types)
    random = np.random.default_rng(0)
    for arrays in inputs or [[edge_values(type, random) for type in graph.parameter_types] for _ in range(3)]:
        for got, want in zip(evaluate(after, arrays), evaluate(graph, arrays), strict=True):
            assert_same_bits(got, want)
    return after


def formula(graph: Graph) -> str:
    """The results as nested calls on the parameters a, b, c... A splat is shown as its number."""
    names = {parameter: chr(ord("a") + index) for index, parameter in enumerate(graph.parameters)}
    for node in graph.nodes:
        for result in node.results:
            names[result] = _term(result, node, names)
    return "; ".join(names[result] for result in graph.results)


def _term(value: Value, node: Node, names: dict[Value, str]) -> str:
    op = node.op
    is_canonical = not value.shape or (isinstance(op, ops.Broadcast) and not node.operands[0].shape)
    if is_canonical and (scalar := patterns.splat(value)) is not None:
        return str(scalar)
    name = op.fn.spelling if isinstance(op, ops.Apply) else type(op).__name__.lower()
    if not node.operands:
        return name
    regions = (
        "".join(f"{{{formula(region)}}}" for region in node.regions)
        if isinstance(op, ops.Loop | ops.Case)
        else ""
    )
    index = f"#{value.index}" if len(node.results) > 1 else ""
    return f"{name}({', '.join(names[operand] for operand in node.operands)}){regions}{index}"


def nodes_of(graph: Graph, kind: type) -> list[Node]:
    """Those in regions come first."""
    return [node for part in innermost_first(graph) for node in part.nodes if isinstance(node.op, kind)]
