"""Helpers that write, import and run small StableHLO programs."""

import numpy as np

from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.ir.graph import Graph
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import TensorType
from tensorweld.ir.verifier import verify
from tensorweld.reference.evaluate import evaluate


def main(arguments: str, body: str, result: str) -> str:
    """A function that returns the `%r` that `body` defines, which starts on line 2."""
    return f"func.func @main({arguments}) -> {result} {{\n{body}\nreturn %r : {result}\n}}\n"


def graph_of(text: str, types: list[TensorType] | None = None) -> Graph:
    graph = import_module(parse_module(text), types)
    verify(graph, blame="the importer")
    return graph


def run(text: str, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    return evaluate(graph_of(text, [TensorType.of(np.asarray(array)) for array in arrays]), arrays)


def reprinted(graph: Graph) -> Graph:
    return graph_of(print_graph(graph))


def f32(*numbers: float) -> np.ndarray:
    return np.array(numbers, np.float32)
