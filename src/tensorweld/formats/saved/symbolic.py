"""A graph with symbolic sizes as JSON, since StableHLO's text has no way to say how sizes are related.

Reading builds the graph anew for given argument types, which may have symbols of their own. So each shape
rule is checked again, and the saved guards become guards of that import.
"""

import dataclasses
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, Final, NamedTuple, TypeAlias

from tensorweld.errors import Location, TensorweldError
from tensorweld.formats.limits import check_nesting
from tensorweld.formats.source import Source
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Types, Value
from tensorweld.ir.guards import Guard, Guards
from tensorweld.ir.sizes import (
    Relation,
    Role,
    Size,
    Symbol,
    compute,
    larger,
    quotient,
    substitute,
    symbols_in,
)
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.arrays import clip
from tensorweld.library.tensor import Tensor
from tensorweld.passes.rewrite import expand_composites
from tensorweld.passes.sizes import Closed, close

OpenShapes: TypeAlias = Sequence[tuple[int | None, ...]]

# The names of these classes, and the order of their fields, are part of the format.
_OPS: Final = [
    "Apply",
    "Assert",
    "Bitcast",
    "Broadcast",
    "Call",
    "Case",
    "Check",
    "Compare",
    "Concatenate",
    "Convert",
    "Convolution",
    "Dot",
    "DynamicSlice",
    "DynamicUpdateSlice",
    "Fft",
    "For",
    "Gather",
    "Iota",
    "Pad",
    "Reduce",
    "ReduceWindow",
    "Reshape",
    "Reverse",
    "Scatter",
    "Seed",
    "Select",
    "SizeValue",
    "Slice",
    "Sort",
    "TopK",
    "Transpose",
    "While",
]
_PARTS: Final = TensorType, Location, ops.Failure, ops.IndexAxes, ops.Sliding
CLASSES: Final[Mapping[str, Any]] = {x.__name__: x for x in (*(getattr(ops, name) for name in _OPS), *_PARTS)}
_ENUMS: Final[Mapping[str, Any]] = {
    x.__name__: x for x in (DType, ops.Fn, ops.Direction, ops.Fault, Relation)
}
_ARITHMETIC: Final[Mapping[str, Callable[[int, int], int]]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": quotient,
    "max": larger,
}


def saved_fields(kind: Any) -> list[str]:
    """An exception of the user's own is saved only as its text."""
    return [field.name for field in dataclasses.fields(kind) if field.name != "raised"]


class NotCoveredError(Exception):
    """The saved graph is not for these sizes. The argument says what it needs."""


@dataclasses.dataclass(frozen=True, slots=True)
class _Formula:
    tree: Any

    def join(self, name: str, other: "_Formula") -> "_Formula":
        return _Formula([name, self.tree, other.tree])

    def __add__(self, other: "_Formula") -> "_Formula":
        return self.join("+", other)

    def __mul__(self, other: "_Formula") -> "_Formula":
        return self.join("*", other)


class Symbolic(NamedTuple):
    """A graph with a symbol for each open dimension of its arguments, in order."""

    closed: Closed
    shapes: OpenShapes

    def serves(self, types: Types) -> bool:
        if (sizes := _open_sizes(self.shapes, types)) is None:
            return False
        values = dict(zip(self.closed.symbols, sizes, strict=False))
        guards = (x for x in self.closed.guards if not _has_room(x.size))
        is_in_range = all(x.least <= size <= x.most for x, size in values.items())
        return is_in_range and all(x.relation.holds(substitute(x.size, values)) for x in guards)


def _open_sizes(shapes: OpenShapes, types: Types) -> list[int] | None:
    """None if the ranks differ."""
    if [x.rank for x in types] != list(map(len, shapes)):
        return None
    pairs = (
        pair for x, shape in zip(types, shapes, strict=True) for pair in zip(x.shape, shape, strict=True)
    )
    return [size for size, declared in pairs if declared is None]


def import_symbolic(source: Source, example: Types) -> Symbolic | None:
    """None if the program has no graph for these arguments that would serve other sizes too."""
    pairs = zip(source.parameters, example, strict=True)
    shapes = [x.shape if x.has_rank else (None,) * type.rank for x, type in pairs]
    with Guards() as guards:
        types = [_with_symbols(guards, *each) for each in zip(source.names, shapes, example, strict=True)]
        try:
            closed = close(expand_composites(source.graph(types)), guards)
        except TensorweldError:
            return None
    # A size that the data decides was only guessed, so the graph must not depend on its value.
    is_guessed = any(x.role is Role.DATA and x.least == x.most for x in closed.symbols)
    is_exact = all(x.least == x.most for x in closed.symbols)
    is_known = all(type(x.op).__name__ in (*_OPS, "Constant", "DefineSize") for x in closed.graph.all_nodes())
    return Symbolic(closed, shapes) if is_known and not is_guessed and not is_exact else None


def _with_symbols(guards: Guards, name: str, shape: Sequence[int | None], example: TensorType) -> TensorType:
    sizes = (
        guards.symbol(f"{name}.shape[{axis}]", example.shape[axis]) if size is None else size
        for axis, size in enumerate(shape)
    )
    return TensorType(example.dtype, tuple(sizes))


def write_graph(closed: Closed, weight: Callable[[ops.Constant], str]) -> bytes:
    """`weight` names a constant."""
    writer = _Writer(weight)
    ranges = [[x.name, x.least, x.most] for x in closed.symbols if x.role is Role.ARGUMENT]
    saved = {"symbols": ranges, "guards": writer.guards(closed.guards), "graph": writer.graph(closed.graph)}
    return json.dumps(saved, separators=(",", ":")).encode()


class _Writer:
    def __init__(self, weight: Callable[[ops.Constant], str]) -> None:
        self._weight = weight

    def graph(self, graph: Graph) -> Any:
        values = (*graph.parameters, *(x for node in graph.nodes for x in node.results))
        numbers = {x: number for number, x in enumerate(values)}
        nodes = [
            [self.item(x.op), [numbers[y] for y in x.operands], *map(self.graph, x.regions)]
            for x in graph.nodes
        ]
        return [self.item(graph.parameter_types), nodes, [numbers[x] for x in graph.results]]

    def guards(self, guards: tuple[Guard, ...]) -> Any:
        """Rooms are left out, since the reader supplies its own."""
        return [self.item((x.size, x.relation, str(x))) for x in guards if not _has_room(x.size)]

    def item(self, x: Any) -> Any:
        name = type(x).__name__
        if isinstance(x, Size):
            return {"Size": compute(x, _Formula, _named, lambda a, b: a.join("//", b), _maximum).tree}
        if isinstance(x, tuple):
            return list(map(self.item, x))
        if isinstance(x, Enum):
            return {name: x.name}
        if isinstance(x, ops.Constant):
            return {name: [self._weight(x), self.item(x.type)]}
        if isinstance(x, ops.DefineSize):
            symbol = x.symbol
            high = None if _has_room(symbol.high) else self.item(symbol.high)
            return {
                name: [symbol.number, symbol.least, high, symbol.role is Role.LOCAL, self.guards(x.guards)]
            }
        if name in CLASSES:
            return {name: [self.item(getattr(x, field)) for field in saved_fields(type(x))]}
        return x if x is None or isinstance(x, bool | str) else int(x)


def _named(symbol: Symbol) -> _Formula:
    return _Formula(["symbol", symbol.number])


def _maximum(x: _Formula, y: _Formula) -> _Formula:
    return x.join("max", y)


def _has_room(size: int) -> bool:
    return any(x.role is Role.ROOM for x in symbols_in(size))


def read_graph(
    text: bytes,
    shapes: OpenShapes,
    types: Types,
    weight: Callable[[str, TensorType], ops.Constant],
    where: Location,
) -> Graph:
    if (sizes := _open_sizes(shapes, types)) is None:
        raise NotCoveredError("the ranks differ")
    saved, reader = json.loads(text), _Reader(dict(enumerate(sizes)), weight, where)
    for size, (name, low, high) in zip(sizes, saved["symbols"], strict=True):
        if not low <= size <= high:
            raise NotCoveredError(f"{name} must be from {low} to {high}")
    reader.check(saved["guards"])
    return reader.graph(saved["graph"], 0, types)


class _Reader:
    def __init__(
        self, sizes: dict[int, int], weight: Callable[[str, TensorType], ops.Constant], where: Location
    ) -> None:
        self._sizes, self._weight, self._where = sizes, weight, where

    def check(self, guards: Any) -> None:
        for size, relation, text in map(self._item, guards):
            if not relation.holds(size):
                raise NotCoveredError(f"it needs {text}")

    def graph(self, saved: Any, depth: int, given: Types | None = None) -> Graph:
        check_nesting(depth, self._where)
        (types, nodes, results), b = saved, Builder(self._where)
        types = self._item(types)
        if given is not None and tuple(given) != types:
            raise NotCoveredError(f"with these sizes it takes {list(types)}")
        parameters = [b.parameter(x) for x in given or types]
        values = [b.reshape(x, type.shape) for x, type in zip(parameters, types, strict=True)]
        for op, numbers, *regions in nodes:
            operands = [values[number] for number in numbers]
            if "DefineSize" in op:
                values.append(self._define(b, *operands, *op["DefineSize"]))
            else:
                values += b.node(self._item(op), operands, [self.graph(x, depth + 1) for x in regions])
        return b.finish([values[number] for number in results])

    def _define(
        self, b: Builder, count: Value, number: int, low: int, high: Any, is_local: bool, guards: Any
    ) -> Value:
        high = self._item(high)
        if is_local:  # Generated code trusts such a size to be in its range, but a file cannot be trusted.
            count = clip(Tensor(b, count), low, high).value
        self._sizes[number] = b.define_size(count, high, low, is_local)
        self.check(guards)
        return count

    def _item(self, x: Any) -> Any:
        if isinstance(x, list):
            return tuple(map(self._item, x))
        if isinstance(x, float):
            raise TypeError("an attribute is a float")
        if not isinstance(x, dict):
            return x
        ((name, fields),) = x.items()
        if name == "Size":
            return self._size(fields)
        if name in _ENUMS:
            return _ENUMS[name][fields]
        return (self._weight if name == "Constant" else CLASSES[name])(*self._item(fields))

    def _size(self, tree: Any) -> int:
        if isinstance(tree, int):
            return tree
        name, *operands = tree
        return self._sizes[operands[0]] if name == "symbol" else _ARITHMETIC[name](*map(self._size, operands))
