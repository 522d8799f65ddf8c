"""A saved program as a Source. Its weights stay in the file until they are compiled."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorweld.errors import ArgumentError, Location, UnsupportedError
from tensorweld.frontends.origins import Origin
from tensorweld.frontends.saved.arrays import decode
from tensorweld.frontends.saved.container import Block, Reader, damaged
from tensorweld.frontends.source import Parameter, Source
from tensorweld.frontends.stablehlo import module_source, parse_module
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import DType, Shape, TensorType
from tensorweld.passes.rewrite import rewrite

_DTYPES = {dtype.spelling: dtype for dtype in DType}


def read_saved(path: Path) -> Source:
    reader = Reader(path)
    with _decoding(path):
        index = reader.index()
        if index["programs"][0]["shapes"] is None:
            return _parsed(reader, index["programs"][0]["text"], f"{path} (as text)")
        return _SavedSource(reader, index)


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    """Checksums catch accidents, so this is for a file that something else wrote wrongly."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, zlib.error) as error:
        raise damaged(path, f"its index does not describe it ({error})") from None


def _parsed(reader: Reader, block: Block, name: str) -> Source:
    return module_source(parse_module(zlib.decompress(reader.checked(block)).decode(), name))


class _Origins:
    def __init__(self) -> None:
        self.sources: list[Source] = []

    @property
    def by_location(self) -> dict[Location, Origin]:
        return {where: x for source in self.sources for where, x in source.origins.by_location.items()}


class _SavedSource(Source):
    def __init__(self, reader: Reader, index: Any) -> None:
        names, dtypes = [str(x) for x, _ in index["inputs"]], [_DTYPES[x] for _, x in index["inputs"]]
        self._texts = {
            tuple(TensorType(x, tuple(map(int, y))) for x, y in zip(dtypes, each["shapes"], strict=True)): (
                each["text"]
            )
            for each in index["programs"]
        }
        self._reader, self._weights, self._origins = reader, index["weights"], _Origins()
        self._graphs: dict[tuple[TensorType, ...], Graph] = {}
        self._constants: dict[tuple[str, TensorType], ops.Constant] = {}
        shapes = [[types[at].shape for types in self._texts] for at in range(len(names))]
        super().__init__([*map(_parameter, names, dtypes, shapes)], self._origins, len(self._texts) == 1)
        self.usual_types = tuple(self._texts)
        self.result_names = tuple(map(str, index["results"]))
        for block in (*self._texts.values(), *(each["data"] for each in self._weights.values())):
            reader.checked(block)
        self.graph(self.usual_types[0])  # Importing at once reports mistakes early.

    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        if types is None and not self.is_static:
            raise UnsupportedError(f"the program has no single graph: it was saved for {self._saved()}")
        key = self.usual_types[0] if types is None or self.is_static else tuple(types)
        if key not in self._texts:
            raise ArgumentError(
                f"{self._reader.path} was saved for {self._saved()}, but not for {_listed(key)}",
                fix="pad the inputs to one of those, or save the program again with this among its shapes",
            )
        if key not in self._graphs:
            with _decoding(self._reader.path):
                self._graphs[key] = self._import(key)
        return self._graphs[key]

    def text(self) -> str:
        return print_graph(self.graph(), self.names) if self.is_static else self.usual_text()

    def _saved(self) -> str:
        return " and ".join(map(_listed, self._texts))

    def _import(self, types: tuple[TensorType, ...]) -> Graph:
        name = f"{self._reader.path} (text {self.usual_types.index(types)})"
        source = _parsed(self._reader, self._texts[types], name)
        if not source.is_static or source.graph().parameter_types != types:
            raise ValueError("a program has other inputs")
        self._origins.sources.append(source)
        return rewrite(source.graph(), self._with_weights)

    def _with_weights(
        self, b: Builder, node: Node, operands: list[Value], regions: list[Graph]
    ) -> Sequence[Value] | None:
        if not isinstance(node.op, ops.Call) or not node.op.name.startswith("weights_"):
            return None
        (result,), entry, reader = node.results, self._weights[node.op.name], self._reader
        key = node.op.name, (type := result.type)
        if key not in self._constants:
            self._constants[key] = ops.Constant.on_demand(
                lambda: decode(reader.mapped(entry["data"]), type, entry["sparse"])
            )
        return [b.add(self._constants[key])]


def _parameter(name: str, dtype: DType, shapes: Sequence[Shape]) -> Parameter:
    """A dimension is open if it was saved at several sizes."""
    if len(set(map(len, shapes))) > 1:
        return Parameter(name, dtype, (), has_rank=False)
    return Parameter(
        name, dtype, tuple(x[0] if len(set(x)) == 1 else None for x in zip(*shapes, strict=True))
    )


def _listed(types: Sequence[TensorType]) -> str:
    return f"({', '.join(map(str, types))})"
