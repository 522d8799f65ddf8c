"""A region as a function, which can be applied to every element of whole arrays at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import Array


@dataclass(frozen=True, slots=True)
class Region:
    graph: Graph
    run: Callable[[Graph, Sequence[Array]], Sequence[Array]]

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return self.run(self.graph, arrays)

    def map(self, arrays: Sequence[Array]) -> list[Array]:
        """Applies a function of scalars at each index of the arrays, which broadcast together."""
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        if _is_elementwise(self.graph):
            return [np.broadcast_to(result, shape) for result in self(arrays)]
        arrays = [np.broadcast_to(x, shape) for x in arrays]
        results = [np.empty(shape, value.dtype.numpy) for value in self.graph.results]
        for index in np.ndindex(shape):
            for result, element in zip(results, self([np.asarray(x[index]) for x in arrays]), strict=True):
                result[index] = element
        return results


def _is_elementwise(graph: Graph) -> bool:
    return all(
        isinstance(node.op, ops.Elementwise | ops.Constant | ops.Call)
        and not any(result.shape for result in node.results)
        for node in graph.all_nodes()
    )
