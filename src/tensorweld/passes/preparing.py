"""The passes that come before planning, on any machine."""

from collections.abc import Callable

from tensorweld.errors import UnsupportedError
from tensorweld.ir.graph import Graph
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.ir.ops.control import has_seed
from tensorweld.passes.collectives.graph import lower_collectives
from tensorweld.passes.complex import split_complex
from tensorweld.passes.pipeline import optimize, tidy
from tensorweld.passes.status import final_check, status_as_result


def prepare_with(
    graph: Graph, lower: Callable[[Graph], Graph], observe: Callable[[str, object], None], exact: bool
) -> Graph:
    """`lower` takes an optimised graph with no complex numbers in it."""
    if has_seed(graph):  # The driver has made it a parameter for every other purpose.
        raise UnsupportedError(
            "code built ahead of time has no state, so stablehlo.rng would repeat its numbers at each call",
            fix="pass a key as an input, as for jax.random or stablehlo.rng_bit_generator",
        )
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
