"""What the user's source calls each op, so that a report can show it and a user can refer to it."""

import functools
import os
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from tensorweld.errors import Location
from tensorweld.ir.graph import Graph


class Origin(NamedTuple):
    name: str  # What a pin calls it, such as `%5`, `@f/%5` or `model.py:14`.
    op: str  # Without its dialect.
    label: str  # The exporter's name for it, such as `attention/scores/dot_general`.
    line: str  # The exporter's file and line.


class Origins(Protocol):
    @property
    def by_location(self) -> Mapping[Location, Origin]:
        """Every node that is made from an op has that op's location."""


class TracedOrigins:
    """Those of a graph that was traced from Python. A line names all that it computes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @functools.cached_property
    def by_location(self) -> Mapping[Location, Origin]:
        places = (node.where for node in self._graph.all_nodes() if node.where)
        return {x: Origin(f"{os.path.basename(x.file)}:{x.line}", "", "", str(x)) for x in places}
