"""The passes that come before planning, on any machine."""

from collections.abc import Callable

from tensorweld.ir.graph import Graph
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.passes.collectives.graph import lower_collectives
from tensorweld.passes.complex import split_complex
from tensorweld.passes.pipeline import optimize, tidy
from tensorweld.passes.status import final_check, status_as_result


def prepare_with(
    graph: Graph, lower: Callable[[Graph], Graph], observe: Callable[[str, object], None], exact: bool
) -> Graph:
    """`lower` takes an optimised graph with no complex numbers in it."""
    observe("input", graph)
    has_status, graph = final_check(graph) is not None, status_as_result(graph)
    if ranks_of(graph) > 1:
        observe("lower_collectives", graph := lower_collectives(graph, has_status))
    graph = optimize(graph, observe, exact)
    if (real := split_complex(graph)) is not graph:
        observe("split_complex", real)
        graph = optimize(real, observe, exact)
    if (lowered := lower(graph)) is not graph:
        observe("lower", lowered)
        graph = tidy(lowered, observe)
    return graph
