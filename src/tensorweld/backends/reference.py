"""The back end that evaluates a graph with NumPy, op by op and unoptimised."""

from tensorweld.ir.graph import Graph
from tensorweld.ir.ops.collective import refuse_collectives
from tensorweld.ir.types import Array
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.arguments import check_arguments
from tensorweld.runtime.backend import Backend, Compiled
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.float_mode import ieee_mode


def compile_graph(graph: Graph, options: Options) -> Compiled:
    refuse_collectives(graph, "the reference back end")

    @ieee_mode()
    def call(*arguments: object) -> tuple[Array, ...]:
        results = evaluate(graph, check_arguments(graph.parameter_types, arguments))
        return tuple(result.copy(order="C") for result in results)

    return Compiled(call, scratch_bytes=0)


REFERENCE = Backend(compile_graph, "reference")
