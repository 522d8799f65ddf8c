"""Graphs of ops in SSA form. Nothing here changes once it is built, and all compare by identity."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar, cast

from tensorweld.errors import Location
from tensorweld.ir.sizes import Size, Symbol, substitute
from tensorweld.ir.types import DType, Shape, TensorType

T = TypeVar("T")
Types: TypeAlias = Sequence[TensorType]
Regions: TypeAlias = Sequence["Graph"]
# Pairs of a result's position and that of the parameter, of the same type, whose memory it is written to.
Aliases: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class Op:
    """An operation with its attributes. Equal ops compute the same function of their operands."""

    def infer(self, operands: Types, regions: Regions) -> Types:
        """The result types. Raises ShapeError if the operands, regions and attributes do not fit."""
        raise NotImplementedError


class Value:
    """A tensor: result `index` of `node`, or a graph's parameter if `node` is None."""

    __slots__ = ("dtype", "index", "node", "shape", "type")

    def __init__(self, type: TensorType, node: "Node | None" = None, index: int = 0) -> None:
        self.type = type
        self.dtype: DType = type.dtype
        self.shape: Shape = type.shape
        self.node = node
        self.index = index

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def operands(self) -> tuple["Value", ...]:
        return self.node.operands if self.node else ()

    def __repr__(self) -> str:
        return f"<{self.type} {type(self.op).__name__ if self.node else 'parameter'}>"


class Node:
    """One use of an op."""

    __slots__ = ("__weakref__", "op", "operands", "regions", "results", "where")

    def __init__(
        self, op: Op, operands: Sequence[Value], regions: Regions = (), where: Location | None = None
    ) -> None:
        self.op = op
        self.operands = tuple(operands)
        self.regions = tuple(regions)
        self.where = where
        types = op.infer([operand.type for operand in operands], regions)
        self.results = tuple([Value(type, self, index) for index, type in enumerate(types)])


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Graph:
    """A function, with nodes in an order in which they can run.

    A graph is closed: it uses only its own parameters and nodes. What a loop or branch needs from
    outside is passed as an operand, so one graph can be the region of several nodes.
    """

    parameters: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    @property
    def parameter_types(self) -> tuple[TensorType, ...]:
        return tuple(value.type for value in self.parameters)

    @property
    def result_types(self) -> tuple[TensorType, ...]:
        return tuple(value.type for value in self.results)

    def __reduce__(self) -> tuple[object, ...]:
        """Values go by number, or pickling would recurse once for each op in a chain."""
        values = (*self.parameters, *(x for node in self.nodes for x in node.results))
        numbers = {x: number for number, x in enumerate(values)}
        nodes = [(x.op, [numbers[y] for y in x.operands], x.regions, x.where) for x in self.nodes]
        return _rebuilt, (self.parameter_types, nodes, [numbers[x] for x in self.results])

    def walk(self) -> Iterator["Graph"]:
        """This graph and every graph nested in it, each once."""
        seen, pending = {self}, [self]
        while pending:
            graph = pending.pop()
            yield graph
            for node in graph.nodes:
                for region in node.regions:
                    if region not in seen:
                        seen.add(region)
                        pending.append(region)

    def all_nodes(self) -> Iterator[Node]:
        """Those of every graph that `walk` gives, in its order."""
        for graph in self.walk():
            yield from graph.nodes


def _rebuilt(
    types: Types, steps: Sequence[tuple[Op, list[int], Regions, Location | None]], results: Sequence[int]
) -> Graph:
    values, nodes = [Value(type) for type in types], []
    for op, operands, regions, where in steps:
        nodes.append(Node(op, [values[number] for number in operands], regions, where))
        values += nodes[-1].results
    return Graph(tuple(values[: len(types)]), tuple(nodes), tuple(values[number] for number in results))


def substituted(thing: T, values: Mapping[Symbol, int]) -> T:
    """An op, a type or a shape, with these in place of the symbols in its sizes."""
    result: Any = thing
    if isinstance(thing, Size):
        result = substitute(thing, values)
    elif isinstance(thing, tuple):
        result = tuple([x if type(x) is int else substituted(x, values) for x in thing])
    elif mentioned(thing):
        result = replace(result, **{name: substituted(x, values) for name, x in _attributes(thing)})
    return cast(T, result)


def mentioned(thing: object) -> set[Symbol]:
    """The symbols in the sizes of an op, a type or a shape."""
    if isinstance(thing, Size):
        return set(thing.symbols)
    parts = thing if isinstance(thing, tuple) else [x for _, x in _attributes(thing)]
    return set().union(*[mentioned(x) for x in parts if type(x) is not int])


def _attributes(thing: object) -> list[tuple[str, object]]:
    return [(name, getattr(thing, name)) for name in getattr(thing, "__dataclass_fields__", ())]
