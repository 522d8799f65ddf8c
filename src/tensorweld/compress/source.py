"""A compressed program. What to do to each layer is decided once, and done to each specialisation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorweld.compress.calibration import Batch
from tensorweld.compress.layers import prepare
from tensorweld.frontends.source import Source
from tensorweld.ir.graph import Graph, Node
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import Array, TensorType


@dataclass(frozen=True, slots=True)
class Change:
    """What was done to one layer, for the report."""

    node: Node  # In the prepared graph.
    how: str
    # The new layer alone, from its operands that are not constants to its result. None if it is unchanged.
    alone: Callable[[], Graph] | None
    error: float | None = None  # Relative. The report measures it instead if the layer's types are unchanged.


@dataclass(frozen=True, slots=True)
class Compressed:
    graph: Graph
    changes: Sequence[Change]


Transform: TypeAlias = Callable[[Graph], Compressed]  # Takes a prepared graph.


class CompressedSource(Source):
    def __init__(self, original: Source, transform: Transform, batches: Sequence[Batch] = ()) -> None:
        """The shapes of `batches` are those that an open program is printed and saved for by default."""
        super().__init__(original.parameters, original.origins, original.is_static)
        self.result_names = original.result_names
        seen = (tuple(map(TensorType.of, batch)) for batch in batches)
        self.usual_types = tuple(dict.fromkeys((*original.usual_types, *seen)))
        self.original = original
        self.transform = transform
        self._static = self._compressed(original.graph()) if original.is_static else None

    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        return self._static or self._compressed(self.original.graph(types))

    def specialise(self, arguments: Sequence[Array]) -> tuple[Graph, tuple[int, ...]]:
        if self._static:
            return self._static, ()
        graph, fixed = self.original.specialise(arguments)
        return self._compressed(graph), fixed

    def text(self) -> str:
        if self._static:
            return print_graph(self._static, self.names)
        return self.usual_text()

    def _compressed(self, graph: Graph) -> Graph:
        return self.transform(prepare(graph)).graph
