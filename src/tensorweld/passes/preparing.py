"""The passes that come before planning, on any machine."""

from collections.abc import Callable

from tensorweld.ir.graph import Graph
from tensorweld.passes.complex import split_complex
from tensorweld.passes.pipeline import optimize, tidy
from tensorweld.passes.status import status_as_result


def prepare_with(
    graph: Graph, lower: Callable[[Graph], Graph], observe: Callable[[str, object], None], exact: bool
) -> Graph:
    """`lower` takes an optimised graph with no complex numbers in it."""
    observe("input", graph)
    graph = optimize(status_as_result(graph), observe, exact)
    if (real := split_complex(graph)) is not graph:
        observe("split_complex", real)
        graph = optimize(real, observe, exact)
    if (lowered := lower(graph)) is not graph:
        observe("lower", lowered)
        graph = tidy(lowered, observe)
    return graph
