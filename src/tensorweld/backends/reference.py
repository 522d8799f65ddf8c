"""The back end that evaluates a graph with NumPy, op by op and unoptimised."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensorweld.ir.graph import Graph
from tensorweld.ir.ops.collective import refuse_collectives
from tensorweld.ir.types import Array, Shape
from tensorweld.reference.evaluate import OtherSizesError, evaluate
from tensorweld.runtime.arguments import check_arguments, shape_of
from tensorweld.runtime.backend import Backend, Compiled
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.float_mode import ieee_mode


def compile_graph(graph: Graph, options: Options) -> Compiled:
    refuse_collectives(graph, "the reference back end")
    rooms = options.binding.rooms if options.binding else {}

    @ieee_mode()
    def call(*arguments: object) -> tuple[Array, ...]:
        results = evaluate(graph, check_arguments(graph.parameter_types, arguments), rooms)
        return tuple(result.copy(order="C") for result in results)

    if not options.binding:
        return Compiled(call, scratch_bytes=0)

    def call_sized(*arguments: object) -> Any:
        """Only the data decides sizes here, for the driver gives this back end exact shapes."""
        with suppress(OtherSizesError):
            return call(*arguments) if accepts(list(map(shape_of, arguments))) else None

    def accepts(shapes: Sequence[Shape | None]) -> bool:
        return list(shapes) == [x.shape for x in graph.parameters]

    return Compiled(call_sized, scratch_bytes=0, accepts=accepts)


REFERENCE = Backend(compile_graph, "reference")
