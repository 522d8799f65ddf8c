"""A model as plain Python data, which is read from its protobuf once for all its specialisations."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from tensorweld.errors import Location, ParseError, UnsupportedError
from tensorweld.formats.files import DataFile, Extent, ModelFiles, elements_of, packed_bytes
from tensorweld.formats.limits import check_shape
from tensorweld.formats.onnx.protobuf import LARGE, LEFT_IN_FILE, damaged
from tensorweld.ir import ops
from tensorweld.ir.types import Array, DType, Kind, TensorType

# ONNX's element types, by their numbers in `TensorProto.DataType`.
DTYPES: Final = {
    1: DType.F32,
    2: DType.U8,
    3: DType.I8,
    4: DType.U16,
    5: DType.I16,
    6: DType.I32,
    7: DType.I64,
    9: DType.BOOL,
    10: DType.F16,
    11: DType.F64,
    12: DType.U32,
    13: DType.U64,
    14: DType.C64,
    15: DType.C128,
    16: DType.BF16,
    17: DType.F8E4M3FN,
    18: DType.F8E4M3FNUZ,
    19: DType.F8E5M2,
    20: DType.F8E5M2FNUZ,
    21: DType.U4,
    22: DType.I4,
    23: DType.F4E2M1FN,
    24: DType.F8E8M0FNU,
    25: DType.U2,
    26: DType.I2,
}
CODES: Final = {dtype: code for code, dtype in DTYPES.items()}
_OTHERS: Final = {8: "string", 27: "float6e2m3", 28: "float6e3m2"}


Opsets: TypeAlias = Mapping[str, int]

_EXTERNAL = 1  # TensorProto.DataLocation
_FIELDS: Mapping[DType, tuple[str, type]] = {
    DType.F32: ("float_data", np.float32),
    DType.C64: ("float_data", np.float32),
    DType.F64: ("double_data", np.float64),
    DType.C128: ("double_data", np.float64),
    DType.I64: ("int64_data", np.int64),
    DType.U32: ("uint64_data", np.uint32),
    DType.U64: ("uint64_data", np.uint64),
}


class Attribute(NamedTuple):
    value: Any  # A number, text, Constant or Body, or a tuple of numbers or texts.
    proto: Any


class Declared(NamedTuple):
    """What a graph says of a value's type."""

    code: int  # Of the element type, or 0.
    rank: int


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """`references` are the attributes that take their values from those of the enclosing function's call."""

    op: str
    domain: str
    overload: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]
    references: Mapping[str, str]
    where: Location | None

    @property
    def key(self) -> str:
        """In tables of handlers and of functions."""
        return qualified(self.domain, self.op, self.overload)

    def reads(self) -> Iterator[str]:
        """The names of its inputs, and those that its bodies take from outside."""
        yield from filter(None, self.inputs)
        for attribute in self.attributes.values():
            if isinstance(attribute.value, Body):
                yield from attribute.value.captures


@dataclass(frozen=True, slots=True, eq=False)
class Body:
    """A graph. Inputs that have an initializer are constants, and so are not among `inputs`."""

    inputs: tuple[str, ...]
    constants: Mapping[str, ops.Constant]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    captures: tuple[str, ...]
    declared: Mapping[str, Declared]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for attribute in node.attributes.values():
                if isinstance(attribute.value, Body):
                    yield from attribute.value.walk()


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    body: Body
    opsets: Opsets
    defaults: Mapping[str, Attribute]


@dataclass(frozen=True, slots=True, eq=False)
class Model:
    main: Function
    functions: Mapping[str, Function]


def qualified(domain: str, op: str, overload: str = "") -> str:
    return (f"{domain}.{op}" if domain else op) + (f":{overload}" if overload else "")


def read_model(proto: Any, files: ModelFiles) -> Model:
    name = str(files.own.path)
    body = Reader(files, name).graph(proto.graph)
    main = Function(replace(body, nodes=_in_order(body.nodes)), _opsets(proto), {})
    keyed = {qualified(_domain(x.domain), x.name, x.overload): x for x in proto.functions}
    functions = {key: Reader(files, f"{name}, function {key}").function(x) for key, x in keyed.items()}
    # ONNX Runtime inlines a function, so its nodes mean what they do in the model's opsets.
    functions = {key: replace(x, opsets={**x.opsets, **main.opsets}) for key, x in functions.items()}
    files.check_together()
    return Model(main, functions)


class Reader:
    """`place` begins the location of each node. Without one, nodes take the location of their caller."""

    def __init__(self, files: ModelFiles | None = None, place: str | None = None) -> None:
        self._files = files
        self._place = place

    def graph(self, proto: Any) -> Body:
        stored = {x.name: partial(read_tensor, x) for x in proto.initializer}
        stored |= {x.values.name: partial(read_sparse, x) for x in proto.sparse_initializer}
        inputs = _texts([x.name for x in proto.input if x.name not in stored])
        body = self._body(inputs, stored, proto.node, _texts([x.name for x in proto.output]))
        types = {x.name: x.type.tensor_type for x in (*proto.value_info, *proto.input, *proto.output)}
        return replace(
            body, declared={name: Declared(x.elem_type, len(x.shape.dim)) for name, x in types.items()}
        )

    def function(self, proto: Any) -> Function:
        body = self._body(_texts(proto.input), {}, proto.node, _texts(proto.output))
        return Function(body, _opsets(proto), {x.name: self.attribute(x) for x in proto.attribute_proto})

    def _body(
        self,
        inputs: tuple[str, ...],
        stored: Mapping[str, Callable[[ModelFiles | None], ops.Constant]],
        protos: Iterable[Any],
        outputs: tuple[str, ...],
    ) -> Body:
        nodes = list(map(self._node, protos))
        own = [*inputs, *stored, *(name for node in nodes for name in node.outputs)]
        if self._place:
            _check_unique(own, "values")
            _check_unique((node.name for node in nodes), "nodes")
        used = {name for node in nodes for name in node.reads()}.union(outputs)
        constants = {name: read(self._files) for name, read in stored.items() if name in used}
        return Body(inputs, constants, tuple(nodes), outputs, tuple(sorted(used.difference(own))), {})

    def attribute(self, proto: Any) -> Attribute:
        return Attribute(self._value(proto), proto)

    def _node(self, proto: Any) -> Node:
        op, domain, overload, name = _texts([proto.op_type, proto.domain, proto.overload, proto.name])
        inputs, outputs = _texts(proto.input), _texts(proto.output)
        attributes = {x.name: self.attribute(x) for x in proto.attribute if not x.ref_attr_name}
        references = {x.name: x.ref_attr_name for x in proto.attribute if x.ref_attr_name}
        if len(attributes) + len(references) < len(proto.attribute):
            raise damaged(f"a {op} node has one attribute twice")
        attributes = {key: x for key, x in attributes.items() if key[:2] != "__"}  # Tools' own notes.
        title = f"node {name!r}" if name else f"the node that gives {next(filter(None, outputs), '')!r}"
        where = Location(f"{self._place}, {title} ({op})", 0) if self._place else None
        return Node(op, _domain(domain), overload, name, inputs, outputs, attributes, references, where)

    def _value(self, proto: Any) -> Any:
        match proto.type:
            case proto.INT:
                return proto.i
            case proto.INTS:
                return tuple(proto.ints)
            case proto.FLOAT:
                return proto.f
            case proto.FLOATS:
                return tuple(proto.floats)
            case proto.STRING:
                return proto.s.decode(errors="replace")
            case proto.STRINGS:
                return tuple(text.decode(errors="replace") for text in proto.strings)
            case proto.TENSOR:
                return read_tensor(proto.t, self._files)
            case proto.SPARSE_TENSOR:
                return read_sparse(proto.sparse_tensor, self._files)
            case proto.GRAPH:
                return self.graph(proto.g)
            case proto.TYPE_PROTO:
                return None
            case proto.UNDEFINED:
                raise damaged(f"the attribute {proto.name!r} has no type")
        raise UnsupportedError(f"the attribute {proto.name!r} is a list of tensors, graphs or types")


def _check_unique(names: Iterable[str], what: str) -> None:
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise ParseError(f"the graph has {count} {what} named {name!r}", fix="give each its own name")


def _in_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Each after those that it reads. ONNX Runtime takes any order, though only in the main graph."""
    makers = {name: node for node in nodes for name in node.outputs}
    ordered: dict[Node, None] = {}
    entered: set[Node] = set()
    pending = list(reversed(nodes))
    while pending:
        node = pending[-1]
        needed = [makers[name] for name in node.reads() if name in makers and makers[name] not in ordered]
        if not needed:
            ordered[pending.pop()] = None
        elif node in entered:
            raise ParseError("the node depends on its own output", where=node.where)
        else:
            entered.add(node)
            pending += reversed(needed)
    return tuple(ordered)


def _texts(texts: Sequence[str | bytes]) -> tuple[str, ...]:
    """Protobuf gives bytes for a name that is not UTF-8."""
    valid = tuple([text for text in texts if isinstance(text, str)])
    if len(valid) < len(texts):
        raise damaged("a name is not valid text")
    return valid


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(proto: Any) -> Opsets:
    return {_domain(x.domain): x.version for x in proto.opset_import}


# Turns a model's stored tensors into constants. A large one stays in its file until it is needed.


def read_tensor(proto: Any, files: ModelFiles | None) -> ops.Constant:
    """A tensor in a schema has no files."""
    type = _type(proto.data_type, proto.dims, proto.name)
    entries = {entry.key: entry.value for entry in proto.external_data}
    if files and LEFT_IN_FILE in entries:
        offset, _, length = str(entries[LEFT_IN_FILE]).partition(" ")
        return _stored(proto.name, type, files.own, offset, length)
    if files and proto.data_location == _EXTERNAL:
        file = files.external(str(entries.get("location", "")))
        length = entries.get("length", str(packed_bytes(type.size, type.dtype)))
        return _stored(proto.name, type, file, entries.get("offset", "0"), length)
    data = proto.raw_data if proto.HasField("raw_data") else _listed(proto, type.dtype)
    _check_length(proto.name, type, len(data))
    return ops.Constant.of(_decode(data, type))


def read_sparse(proto: Any, files: ModelFiles | None) -> ops.Constant:
    """The indices are flat, or have a column for each axis."""
    values, indices = (read_tensor(part, files).array for part in (proto.values, proto.indices))
    type = _type(proto.values.data_type, proto.dims, proto.values.name)
    try:
        dense = np.zeros(type.shape, values.dtype)
        dense.flat[np.ravel_multi_index(tuple(indices.T), type.shape) if indices.ndim > 1 else indices] = (
            values
        )
    except (IndexError, TypeError, ValueError, MemoryError):
        raise damaged(f"the indices of the sparse tensor {proto.values.name!r} do not fit {type}") from None
    return ops.Constant.of(dense)


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        raise UnsupportedError(f"the element type {_OTHERS.get(code, code)} is not supported")
    return DTYPES[code]


def _type(code: int, dims: Any, name: str) -> TensorType:
    type = TensorType(dtype_of(code), tuple(dims))
    if any(size < 0 for size in type.shape):
        raise damaged(f"the tensor {name!r} has a negative size")
    check_shape(type.shape, type.dtype.itemsize)
    return type


def _stored(name: str, type: TensorType, file: DataFile, offset: str, length: str) -> ops.Constant:
    if not all(re.fullmatch("[0-9]{1,18}", str(number)) for number in (offset, length)):
        raise damaged(f"the data of the tensor {name!r} has the offset {offset!r} and the length {length!r}")
    span = int(offset), int(length)
    _check_length(name, type, span[1])
    if span[1] < LARGE:
        return ops.Constant.of(_decode(file.read(*span), type))
    extent = file.extent(*span)
    return ops.Constant(type, extent.digest, partial(_load, extent, type))


def _load(extent: Extent, type: TensorType) -> Array:
    return _decode(extent.read().data, type)


def _listed(proto: Any, dtype: DType) -> bytes:
    """The raw form of elements that are stored as a list. Narrow ones are there as their bits."""
    if dtype in _FIELDS:
        field, scalar = _FIELDS[dtype]
        listed: Array = np.array(getattr(proto, field), np.uint64 if scalar is np.uint32 else scalar)
        return listed.astype(scalar).tobytes()
    bits = DType.sized(Kind.SIGNED, 8 * dtype.itemsize)
    return np.array(proto.int32_data, np.int32).astype(bits.numpy).tobytes()


def _check_length(name: str, type: TensorType, length: int) -> None:
    if length != packed_bytes(type.size, type.dtype):
        raise damaged(f"the tensor {name!r} is {type}, but has {length:,} bytes of data")


def _decode(data: bytes | memoryview, type: TensorType) -> Array:
    return elements_of(np.frombuffer(data, np.uint8), type)
