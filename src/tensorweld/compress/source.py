"""A compressed program, and the calibration data that it is made with.

What to do to each layer is decided once, and done to each graph of the program, exact or symbolic.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorweld.compress.layers import prepare
from tensorweld.driver.compile import compile_options, compile_uncached
from tensorweld.driver.dispatch import argument_types, bind_names
from tensorweld.errors import ArgumentError, BadValueError
from tensorweld.formats.source import Parameter, Source
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.guards import Guards
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import Array, Kind, TensorType
from tensorweld.passes.sizes import close, resized
from tensorweld.passes.status import final_check

Batch: TypeAlias = tuple[Array, ...]
Call: TypeAlias = Callable[..., tuple[Array, ...]]

_FORM = "pass a list or generator whose items are the inputs of one call, as in [(x1,), (x2,)]"


@dataclass(frozen=True, slots=True)
class Trial:
    """A prepared specialisation of a program, with the batches that it is for."""

    graph: Graph
    batches: list[Batch]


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
        if self._static:
            return self._static
        with Guards.suspended():
            graph = self.original.graph(types)
        return self._compressed(graph)

    def specialise(
        self,
        arguments: Sequence[Array],
        types: Sequence[TensorType] | None = None,
        values_change: bool = False,
    ) -> tuple[Graph, tuple[int, ...]]:
        if self._static:
            return self._static, ()
        with Guards.suspended():  # Layers are not found past a size that the data decides.
            graph, fixed = self.original.specialise(arguments, types, values_change)
        return self._compressed(graph), fixed

    def text(self) -> str:
        if self._static:
            return print_graph(self._static, self.names)
        return self.usual_text()

    def _compressed(self, graph: Graph) -> Graph:
        """Passes take only closed symbols. So a symbolic graph is closed, and afterwards opened again."""
        if not (guards := Guards.current()) or not guards.symbols:
            return self.transform(prepare(graph)).graph
        closed = close(graph, guards)
        opened = {x: symbol.size for x, symbol in zip(closed.symbols, guards.symbols, strict=True)}
        result, b = resized(self.transform(prepare(closed.graph)).graph, opened), Builder()
        parameters = [b.parameter(type) for type in graph.parameter_types]
        arguments = [b.reshape(x, own.shape) for x, own in zip(parameters, result.parameters, strict=True)]
        return b.finish(b.inline(result, arguments))


def read_batches(source: Source, data: object, what: str = "calibration") -> list[Batch]:
    """Reads `data` once. The arrays are copies, since a generator may fill one buffer again and again."""
    if not isinstance(data, Iterable) or isinstance(data, str | bytes | Mapping) or hasattr(data, "shape"):
        raise ArgumentError(f"the {what} data is an object of type {type(data).__name__}", fix=_FORM)
    batches = []
    for number, item in enumerate(data):
        try:
            batches.append(_batch(source, item))
        except (ArgumentError, BadValueError) as error:
            raise type(error)(f"{what} batch {number}: {error.problem}", fix=error.fix) from None
    if not batches:
        raise ArgumentError(f"the {what} data is empty", fix=f"{_FORM}; a generator can be read only once")
    return batches


def _batch(source: Source, item: Any) -> Batch:
    if isinstance(item, Mapping):
        item = bind_names(source.names, (), {str(name): x for name, x in item.items()})
    elif not isinstance(item, tuple | list):
        if len(source.names) != 1:
            raise ArgumentError(f"it is an object of type {type(item).__name__}, not a tuple", fix=_FORM)
        item = (item,)
    types = argument_types(source, [_shape(x) for x in item])
    return tuple(map(_input, source.parameters, types, item))


def _shape(argument: Any) -> tuple[int, ...] | None:
    try:
        return tuple(np.shape(argument))
    except (TypeError, ValueError, RuntimeError):
        return None  # `check_arguments` says what is wrong with it.


def _input(parameter: Parameter, type: TensorType, argument: object) -> Array:
    array = parameter.checked(type, argument)
    if type.dtype.kind in Kind.INEXACT and np.isnan(array).any():
        raise BadValueError(f"the input {parameter.name!r} holds NaN", fix="drop or repair that batch")
    return array.copy()


def trials(source: Source, batches: Sequence[Batch]) -> list[Trial]:
    """Sorts the batches by the specialisation that they need."""
    found: dict[Hashable, Trial] = {}
    fixed: set[int] = set()  # The arguments whose values a graph has depended on.

    def key(batch: Batch) -> Hashable:
        return tuple((x.shape, x.tobytes() if at in fixed else None) for at, x in enumerate(batch))

    for batch in batches:
        if key(batch) not in found:
            graph, positions = source.specialise(batch)
            fixed.update(positions)
            found.setdefault(key(batch), Trial(prepare(graph), []))
        found[key(batch)].batches.append(batch)
    return list(found.values())


def compiled(graph: Graph, threads: int | None = None) -> Call:
    """Passes by the disk cache, since nobody will want this code again."""
    return compile_uncached(graph, compile_options(threads=threads)).call


def watching(graph: Graph, watch: Callable[[Builder], Sequence[Value]]) -> Graph:
    """The graph with other results, which `watch` picks or builds from its values. Its checks still hold."""
    b, check = Builder(), final_check(graph)
    b.parameters += graph.parameters
    b.nodes += graph.nodes[:-1] if check else graph.nodes
    results = watch(b)
    return b.finish(b.node(check, [graph.nodes[-1].operands[0], *results]) if check else results)
