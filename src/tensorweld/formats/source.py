"""A program as a front end read it, which gives a graph once the shapes of its arguments are known."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol

from tensorweld.errors import ArgumentError, Location, UnsupportedError
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import Array, DType, Shape, TensorType
from tensorweld.runtime.arguments import check_argument

# For open dimensions: the first axis, the second and any other. The 0 is for a decoder's cache.
_GUESSES: Final = (2, 32, 32), (2, 256, 256), (2, 32, 0), (2, 2, 2)


class Origin(NamedTuple):
    """What the user's source calls an op, so that a report can show it and a user can refer to it."""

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


@dataclass(frozen=True, slots=True)
class Parameter:
    """A tensor that the caller passes. None is an open dimension. Without a rank, any shape will do."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    has_rank: bool = True
    usual_shape: Shape | None = None  # For a command that is given none.

    @property
    def declared_type(self) -> str:
        """Such as `f32[?,128]`."""
        sizes = ",".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes if self.has_rank else '...'}]"

    @property
    def smallest_type(self) -> TensorType:
        """With 1 for each open dimension."""
        return TensorType(self.dtype, tuple(1 if size is None else size for size in self.shape))

    def fixed_shape(self, example_size: int, advice: str) -> Shape:
        """For a command that was given none. If it is open, `advice` follows an example of `--shape`."""
        if self.usual_shape is not None:
            return self.usual_shape
        shape = tuple(example_size if size is None else size for size in self.shape)
        if shape != self.shape or not self.has_rank:
            example = "x".join(map(str, shape)) or "1x128"
            raise ArgumentError(
                f"the input {self.name!r} has open dimensions: {self.declared_type}",
                fix=f"give its shape, as in --shape {self.name}={example}{advice}",
            )
        return shape

    def checked(self, type: TensorType, argument: object) -> Array:
        """As `check_argument`, with an error that names the input."""
        try:
            return check_argument(0, type, argument)
        except ArgumentError as error:
            problem = error.problem.replace("argument 1", f"the input {self.name!r}", 1)
            raise ArgumentError(problem, fix=error.fix) from None


class Source(ABC):
    result_names: tuple[str, ...] = ()  # Empty if the format does not name them.
    usual_types: tuple[tuple[TensorType, ...], ...] = ()  # The arguments that an open program was made for.
    has_open_text = False  # Whether `text` keeps the open dimensions.

    def __init__(self, parameters: Sequence[Parameter], origins: Origins, is_static: bool) -> None:
        """A static program has one graph, whatever it is called with."""
        self.parameters = tuple(parameters)
        self.names = tuple(parameter.name for parameter in parameters)
        self.origins = origins
        self.is_static = is_static

    @property
    def signature(self) -> str:
        return ", ".join(f"{parameter.name}: {parameter.declared_type}" for parameter in self.parameters)

    @abstractmethod
    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        """`types` are the actual arguments'. They matter only where a dimension is open."""

    def specialise(
        self,
        arguments: Sequence[Array],
        types: Sequence[TensorType] | None = None,
        values_change: bool = False,
    ) -> tuple[Graph, tuple[int, ...]]:
        """The graph for these arguments, and the positions of those whose values it is right for only.

        `types` are theirs, with open symbols for some dimensions. With `values_change`, a size that is in
        an argument is read at run time where it can be.
        """
        return self.graph(types or [TensorType.of(array) for array in arguments]), ()

    @abstractmethod
    def text(self) -> str:
        """StableHLO."""

    def example_types(self) -> list[tuple[TensorType, ...]]:
        """Arguments to import an open program for when there is no call. Guesses, if it has no usual ones."""

        def guessed(x: Parameter, guess: Shape) -> TensorType:
            sizes = (guess[min(axis, 2)] if size is None else size for axis, size in enumerate(x.shape))
            return TensorType(x.dtype, tuple(sizes))

        return [*self.usual_types] or [
            tuple(guessed(x, guess) for x in self.parameters) for guess in _GUESSES
        ]

    def usual_text(self) -> str:
        """That of an open program which has no text of its own, for the first of its usual arguments."""
        from tensorweld.ir.printer import print_graph

        if not self.usual_types:
            raise UnsupportedError(
                f"the program has no single text: it depends on its inputs, {self.signature}",
                fix="save it for one set of shapes, with `save(path, shapes=...)`, and load that",
            )
        text = print_graph(self.graph(self.usual_types[0]), self.names)
        return f"// The program has open dimensions. This is its form for one set of shapes.\n{text}"


class GraphSource(Source):
    """A program that is already a graph."""

    def __init__(self, graph: Graph, names: Sequence[str], origins: Origins | None = None) -> None:
        parameters = [
            Parameter(name, x.dtype, x.shape) for name, x in zip(names, graph.parameters, strict=True)
        ]
        super().__init__(parameters, origins or TracedOrigins(graph), is_static=True)
        self._graph = graph

    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        return self._graph

    def text(self) -> str:
        from tensorweld.ir.printer import print_graph  # A cached program starts without the ops.

        return print_graph(self._graph, self.names)
