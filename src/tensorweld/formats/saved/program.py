"""Writes a program to a `.tw` file, and reads it back."""

import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tensorweld.errors import ArgumentError, Location, UnsupportedError
from tensorweld.formats.files import Extent, elements_of, pack, packed_bytes
from tensorweld.formats.saved.container import VERSION, Reader, Writer, damaged
from tensorweld.formats.saved.symbolic import NotCoveredError, OpenShapes, Symbolic, read_graph, write_graph
from tensorweld.formats.source import Origin, Parameter, Source
from tensorweld.formats.stablehlo import module_source, parse_module
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Types, Value
from tensorweld.ir.ops.effects import refuse_python
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.passes.rewrite import rewrite

_LARGE = 64  # Elements of a constant that is written as a call of a function that stands for it.

_DTYPES = {dtype.spelling: dtype for dtype in DType}

_SPARSE_SHARE = 0.75  # Of the plain size. A smaller saving is not worth decoding for.


def write_program(
    file: IO[bytes], source: Source, signatures: Sequence[Types], symbolic: Sequence[Symbolic] = ()
) -> None:
    """An open program is saved for each of `signatures`, and as `symbolic`. With neither, as its text."""
    writer = Writer(file)
    constants: dict[ops.Constant, str] = {}
    programs = []

    def add(text: str, types: Types | None) -> None:
        shapes = None if types is None else [[int(size) for size in type.shape] for type in types]
        programs.append({"shapes": shapes, "text": writer.add(zlib.compress(text.encode(errors="replace")))})

    if source.is_static or signatures or symbolic:
        for graph in [source.graph()] if source.is_static else map(source.graph, signatures):
            add(print_graph(_by_reference(graph, constants), source.names), graph.parameter_types)
    elif source.has_open_text:
        add(source.text(), None)
    else:
        example = ", ".join(f"{x.name!r}: {tuple(size or 8 for size in x.shape)}" for x in source.parameters)
        raise ArgumentError(
            f"this program is saved for given shapes, but its inputs are open: {source.signature}",
            fix=f"name the shapes that you will use, as in shapes=[{{{example}}}]",
        )
    index: dict[str, Any] = {"results": source.result_names, "programs": programs}
    for closed, shapes in symbolic:
        block = writer.add(zlib.compress(write_graph(closed, partial(_weight_name, constants))))
        index.setdefault("open", []).append({"shapes": shapes, "graph": block})
    weights = {}
    for constant, name in constants.items():
        is_sparse, data = encode(constant.array)
        weights[name] = {"sparse": is_sparse, "data": writer.add(data)}
    inputs = [[name, x.dtype.spelling] for name, x in zip(source.names, source.parameters, strict=True)]
    writer.finish({"inputs": inputs, **index, "weights": weights}, VERSION if symbolic else 1)


def _weight_name(constants: dict[ops.Constant, str], constant: ops.Constant) -> str:
    return constants.setdefault(constant, f"weights_{len(constants)}")


def _by_reference(graph: Graph, constants: dict[ops.Constant, str]) -> Graph:
    refuse_python(graph, "saving")
    stand_ins: dict[ops.Constant, Graph] = {}

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        op = node.op
        if isinstance(op, ops.Call):  # So that none of the program's own functions has a stand-in's name.
            return b.node(ops.Call(f"f_{op.name.removeprefix('f_')}"), operands, regions)
        if not isinstance(op, ops.Constant) or op.type.size < _LARGE:
            return None
        if op not in stand_ins:
            one = np.ones((), op.type.dtype.numpy)
            stand_ins[op] = b.region([], lambda inner: [inner.full(one, op.type.dtype, op.type.shape)])
        return b.node(ops.Call(_weight_name(constants, op)), [], [stand_ins[op]])

    return rewrite(graph, rule)


# A saved program as a Source. Its weights stay in the file until they are compiled.


class _Weight(NamedTuple):
    data: Extent
    is_sparse: bool

    def constant(self, type: TensorType) -> ops.Constant:
        if type.size < _LARGE:
            return ops.Constant.of(self.array(type).copy())
        load = partial(self.array, type)
        if self.is_sparse or self.data.length != packed_bytes(type.size, type.dtype):
            return ops.Constant.on_demand(load)  # Decoding it once reports damage now.
        return ops.Constant(type, self.data.digest, load)

    def array(self, type: TensorType) -> Array:
        return decode(self.data.read().data, type, self.is_sparse)


class _Contents(NamedTuple):
    path: Path
    names: Sequence[str]
    dtypes: Sequence[DType]
    result_names: tuple[str, ...]
    texts: Mapping[tuple[TensorType, ...], Extent]
    symbolic: Sequence[tuple[OpenShapes, Extent]]
    weights: Mapping[str, _Weight]


def read_saved(path: Path) -> Source:
    reader = Reader(path)
    with _decoding(path):
        index = reader.index()
        if "open" not in index and index["programs"][0]["shapes"] is None:
            return _parsed(reader.checked(index["programs"][0]["text"]), f"{path} (as text)")
        return _SavedSource(_contents(reader, index))


def _contents(reader: Reader, index: Any) -> _Contents:
    names, dtypes = [str(x) for x, _ in index["inputs"]], [_DTYPES[x] for _, x in index["inputs"]]

    def types(shapes: Any) -> tuple[TensorType, ...]:
        return tuple(TensorType(x, tuple(map(int, y))) for x, y in zip(dtypes, shapes, strict=True))

    texts = {types(each["shapes"]): reader.checked(each["text"]) for each in index["programs"]}
    weights = {name: _Weight(reader.checked(x["data"]), x["sparse"]) for name, x in index["weights"].items()}
    symbolic = [
        (
            [tuple(size and int(size) for size in shape) for shape in each["shapes"]],
            reader.checked(each["graph"]),
        )
        for each in index.get("open", [])
    ]
    return _Contents(reader.path, names, dtypes, tuple(map(str, index["results"])), texts, symbolic, weights)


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
        parameters = [_parameter(contents, at) for at in range(len(contents.names))]
        is_static = len(self.usual_types) == 1 and not contents.symbolic
        super().__init__(parameters, self._origins, is_static)
        if self.usual_types:
            self.graph(self.usual_types[0])  # Importing at once reports mistakes early.

    def __reduce__(self) -> tuple[object, ...]:
        return _SavedSource, (self._contents,)

    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        if types is None and not self.is_static:
            raise UnsupportedError(f"the program has no single graph: it was saved for {self._saved()}")
        key = self.usual_types[0] if types is None or self.is_static else tuple(types)
        if not all(x.is_static for x in key) or key not in self._contents.texts:
            return self._from_symbolic(key)
        if key not in self._graphs:
            with _decoding(self._contents.path):
                self._graphs[key] = self._import(key)
        return self._graphs[key]

    def text(self) -> str:
        return print_graph(self.graph(), self.names) if self.is_static else self.usual_text()

    def _saved(self) -> str:
        return (
            f"({self.signature})" if self._contents.symbolic else " and ".join(map(_listed, self.usual_types))
        )

    def _from_symbolic(self, types: tuple[TensorType, ...]) -> Graph:
        path, needs = self._contents.path, []
        for shapes, block in self._contents.symbolic:
            try:
                with _decoding(path):
                    text = zlib.decompress(block.read().data)
                    return read_graph(text, shapes, types, self._constant, Location(str(path), 0))
            except NotCoveredError as error:
                needs.append(f": {error}")
        raise ArgumentError(
            f"{path} was saved for {self._saved()}, but not for {_listed(types)}{''.join(needs[:1])}",
            fix="pad the inputs to fit, or save the program again with this among its shapes",
        )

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
        return [b.add(self._constant(node.op.name, node.results[0].type))]

    def _constant(self, name: str, type: TensorType) -> ops.Constant:
        if (name, type) not in self._constants:
            self._constants[name, type] = self._contents.weights[name].constant(type)
        return self._constants[name, type]


def _parameter(contents: _Contents, at: int) -> Parameter:
    """A dimension is also open if it was saved at several sizes."""
    exact = [types[at].shape for types in contents.texts]
    shapes = [*exact, *(each[at] for each, _ in contents.symbolic)]
    usual = exact[0] if len(set(exact)) == 1 else None
    name, dtype = contents.names[at], contents.dtypes[at]
    if len(set(map(len, shapes))) > 1:
        return Parameter(name, dtype, (), has_rank=False)
    shape = tuple(x[0] if len(set(x)) == 1 else None for x in zip(*shapes, strict=True))
    return Parameter(name, dtype, shape, usual_shape=usual)


def _listed(types: Sequence[TensorType]) -> str:
    return f"({', '.join(map(str, types))})"


# How a saved program stores one array.


assert sys.byteorder == "little"


def stored_size(array: Array) -> int:
    return min(_sizes(array))


def encode(array: Array) -> tuple[bool, bytes]:
    """Whether the zeros are left out, and the bytes."""
    plain, sparse = _sizes(array)
    dtype, elements = DType.of(array.dtype), _elements(array)
    if plain <= sparse:
        return False, _packed(elements, dtype)
    kept = _nonzero(elements)
    return True, np.packbits(kept, bitorder="little").tobytes() + _packed(elements[kept], dtype)


def decode(data: memoryview, type: TensorType, is_sparse: bool) -> Array:
    """Raises ValueError if the data has the wrong length."""
    stored = np.frombuffer(data, np.uint8)
    if not is_sparse:
        return _unpacked(stored, type.dtype, type.size).reshape(type.shape)
    mask_bytes = _mask_bytes(type.size)
    if mask_bytes > stored.size:
        raise ValueError("an array's mask is cut short")
    kept = np.unpackbits(stored[:mask_bytes], count=type.size, bitorder="little").view(bool)
    array = np.zeros(type.nbytes, np.uint8).view(type.dtype.numpy)
    array[kept] = _unpacked(stored[mask_bytes:], type.dtype, int(np.count_nonzero(kept)))
    return array.reshape(type.shape)


def _mask_bytes(count: int) -> int:
    return -(-count // 8)


def _sizes(array: Array) -> tuple[int, int]:
    """With the zeros and without them. The second is no smaller unless it is worth using."""
    dtype, count = DType.of(array.dtype), int(np.count_nonzero(_nonzero(_elements(array))))
    plain, sparse = packed_bytes(array.size, dtype), _mask_bytes(array.size) + packed_bytes(count, dtype)
    return plain, sparse if sparse <= _SPARSE_SHARE * plain else plain


def _elements(array: Array) -> Array:
    """Each element's bits, as a row of unsigned words. So -0.0 is not taken for zero."""
    dtype, word = DType.of(array.dtype), min(array.itemsize, 8)
    words = np.ascontiguousarray(array).reshape(-1).view(f"u{word}").reshape(-1, array.itemsize // word)
    return words & (1 << dtype.bits) - 1 if dtype.is_sub_byte else words


def _nonzero(elements: Array) -> Array:
    found: Array = (elements[:, 0] != 0) | (elements[:, -1] != 0)
    return found


def _packed(elements: Array, dtype: DType) -> bytes:
    return (pack(elements, dtype.bits) if dtype.is_sub_byte else elements).tobytes()


def _unpacked(stored: Array, dtype: DType, count: int) -> Array:
    if stored.size != packed_bytes(count, dtype):
        raise ValueError("an array has the wrong length")
    return elements_of(stored, TensorType(dtype, (count,)))
