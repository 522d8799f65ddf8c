"""A saved program as a Source. Its weights stay in the file until they are compiled."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tensorweld.errors import ArgumentError, Location, UnsupportedError
from tensorweld.frontends.files import Extent
from tensorweld.frontends.origins import Origin
from tensorweld.frontends.packing import packed_bytes
from tensorweld.frontends.saved.arrays import decode
from tensorweld.frontends.saved.container import Reader, damaged
from tensorweld.frontends.source import Parameter, Source
from tensorweld.frontends.stablehlo import module_source, parse_module
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.passes.rewrite import rewrite

_DTYPES = {dtype.spelling: dtype for dtype in DType}


class _Weight(NamedTuple):
    data: Extent
    is_sparse: bool

    def constant(self, type: TensorType) -> ops.Constant:
        load = partial(self.array, type)
        if self.is_sparse or self.data.length != packed_bytes(type.size, type.dtype):
            return ops.Constant.on_demand(load)  # Decoding it once reports damage now.
        return ops.Constant(type, self.data.digest, load)

    def array(self, type: TensorType) -> Array:
        return decode(self.data.read().data, type, self.is_sparse)


class _Contents(NamedTuple):
    path: Path
    names: Sequence[str]
    result_names: tuple[str, ...]
    texts: Mapping[tuple[TensorType, ...], Extent]
    weights: Mapping[str, _Weight]


def read_saved(path: Path) -> Source:
    reader = Reader(path)
    with _decoding(path):
        index = reader.index()
        if index["programs"][0]["shapes"] is None:
            return _parsed(reader.checked(index["programs"][0]["text"]), f"{path} (as text)")
        return _SavedSource(_contents(reader, index))


def _contents(reader: Reader, index: Any) -> _Contents:
    names, dtypes = [str(x) for x, _ in index["inputs"]], [_DTYPES[x] for _, x in index["inputs"]]

    def types(shapes: Any) -> tuple[TensorType, ...]:
        return tuple(TensorType(x, tuple(map(int, y))) for x, y in zip(dtypes, shapes, strict=True))

    texts = {types(each["shapes"]): reader.checked(each["text"]) for each in index["programs"]}
    weights = {name: _Weight(reader.checked(x["data"]), x["sparse"]) for name, x in index["weights"].items()}
    return _Contents(reader.path, names, tuple(map(str, index["results"])), texts, weights)


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    """Checksums catch accidents, so this is for a file that something else wrote wrongly."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, zlib.error) as error:
        raise damaged(path, f"its index does not describe it ({error})") from None


def _parsed(text: Extent, name: str) -> Source:
    return module_source(parse_module(zlib.decompress(text.read().data).decode(), name))


class _Origins:
    def __init__(self) -> None:
        self.sources: list[Source] = []

    @property
    def by_location(self) -> dict[Location, Origin]:
        return {where: x for source in self.sources for where, x in source.origins.by_location.items()}


class _SavedSource(Source):
    def __init__(self, contents: _Contents) -> None:
        self._contents, self._origins = contents, _Origins()
        self._graphs: dict[tuple[TensorType, ...], Graph] = {}
        self._constants: dict[tuple[str, TensorType], ops.Constant] = {}
        self.usual_types, self.result_names = tuple(contents.texts), contents.result_names
        parameters = map(_parameter, contents.names, zip(*self.usual_types, strict=True))
        super().__init__([*parameters], self._origins, is_static=len(self.usual_types) == 1)
        self.graph(self.usual_types[0])  # Importing at once reports mistakes early.

    def __reduce__(self) -> tuple[object, ...]:
        return _SavedSource, (self._contents,)

    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        if types is None and not self.is_static:
            raise UnsupportedError(f"the program has no single graph: it was saved for {self._saved()}")
        key = self.usual_types[0] if types is None or self.is_static else tuple(types)
        if key not in self._contents.texts:
            raise ArgumentError(
                f"{self._contents.path} was saved for {self._saved()}, but not for {_listed(key)}",
                fix="pad the inputs to one of those, or save the program again with this among its shapes",
            )
        if key not in self._graphs:
            with _decoding(self._contents.path):
                self._graphs[key] = self._import(key)
        return self._graphs[key]

    def text(self) -> str:
        return print_graph(self.graph(), self.names) if self.is_static else self.usual_text()

    def _saved(self) -> str:
        return " and ".join(map(_listed, self.usual_types))

    def _import(self, types: tuple[TensorType, ...]) -> Graph:
        name = f"{self._contents.path} (text {self.usual_types.index(types)})"
        source = _parsed(self._contents.texts[types], name)
        if not source.is_static or source.graph().parameter_types != types:
            raise ValueError("a program has other inputs")
        self._origins.sources.append(source)
        return rewrite(source.graph(), self._with_weights)

    def _with_weights(
        self, b: Builder, node: Node, operands: list[Value], regions: list[Graph]
    ) -> Sequence[Value] | None:
        if not isinstance(node.op, ops.Call) or not node.op.name.startswith("weights_"):
            return None
        (result,) = node.results
        key = node.op.name, result.type
        if key not in self._constants:
            self._constants[key] = self._contents.weights[node.op.name].constant(result.type)
        return [b.add(self._constants[key])]


def _parameter(name: str, types: Sequence[TensorType]) -> Parameter:
    """A dimension is open if it was saved at several sizes."""
    dtype, shapes = types[0].dtype, [type.shape for type in types]
    if len(set(map(len, shapes))) > 1:
        return Parameter(name, dtype, (), has_rank=False)
    return Parameter(
        name, dtype, tuple(x[0] if len(set(x)) == 1 else None for x in zip(*shapes, strict=True))
    )


def _listed(types: Sequence[TensorType]) -> str:
    return f"({', '.join(map(str, types))})"
