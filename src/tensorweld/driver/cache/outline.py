"""Enough about a graph to find its code and call it. The graph itself may not have been made yet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import DType, TensorType

if TYPE_CHECKING:
    from tensorweld.ir import ops


@dataclass(frozen=True, slots=True)
class Outline:
    parameter_types: tuple[TensorType, ...]
    result_types: tuple[TensorType, ...]
    has_check: bool
    graph: Callable[[], Graph]
    known_digest: str | None = None

    @staticmethod
    def of(graph: Graph) -> "Outline":
        return Outline(graph.parameter_types, graph.result_types, bool(_final_check(graph)), lambda: graph)

    def digest(self) -> str:
        return self.known_digest or graph_digest(self.graph())

    def check(self) -> "ops.Check | None":
        return _final_check(self.graph()) if self.has_check else None


def _final_check(graph: Graph) -> "ops.Check | None":
    from tensorweld.passes.status import final_check

    return final_check(graph)


def type_as_json(type: TensorType) -> list[object]:
    return [type.dtype.name, *map(int, type.shape)]


def type_from_json(record: list[Any]) -> TensorType:
    return TensorType(DType[record[0]], tuple(record[1:]))
