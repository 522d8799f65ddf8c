"""A model as plain Python data, which is read from its protobuf once for all its specialisations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tensorweld.errors import Location, UnsupportedError
from tensorweld.frontends.files import ModelFiles
from tensorweld.frontends.onnx.tensors import read_sparse, read_tensor
from tensorweld.frontends.onnx.wire import damaged
from tensorweld.ir import ops

Opsets: TypeAlias = Mapping[str, int]


class Attribute(NamedTuple):
    value: Any  # A number, text, Constant or Body, or a tuple of numbers or texts.
    proto: Any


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


@dataclass(frozen=True, slots=True, eq=False)
class Body:
    """A graph. Inputs that have an initializer are constants, and so are not among `inputs`."""

    inputs: tuple[str, ...]
    constants: Mapping[str, ops.Constant]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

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
    main = Function(Reader(files, name).graph(proto.graph), _opsets(proto), {})
    keyed = {qualified(_domain(x.domain), x.name, x.overload): x for x in proto.functions}
    functions = {key: Reader(files, f"{name}, function {key}").function(x) for key, x in keyed.items()}
    files.check_together()
    return Model(main, functions)


class Reader:
    """`place` begins the location of each node. Without one, nodes take the location of their caller."""

    def __init__(self, files: ModelFiles | None = None, place: str | None = None) -> None:
        self._files = files
        self._place = place

    def graph(self, proto: Any) -> Body:
        constants = {x.name: read_tensor(x, self._files) for x in proto.initializer}
        constants |= {x.values.name: read_sparse(x, self._files) for x in proto.sparse_initializer}
        inputs = _texts([x.name for x in proto.input if x.name not in constants])
        return Body(
            inputs, constants, tuple(map(self._node, proto.node)), _texts([x.name for x in proto.output])
        )

    def function(self, proto: Any) -> Function:
        body = Body(_texts(proto.input), {}, tuple(map(self._node, proto.node)), _texts(proto.output))
        return Function(body, _opsets(proto), {x.name: self.attribute(x) for x in proto.attribute_proto})

    def attribute(self, proto: Any) -> Attribute:
        return Attribute(self._value(proto), proto)

    def _node(self, proto: Any) -> Node:
        op, domain, overload, name = _texts([proto.op_type, proto.domain, proto.overload, proto.name])
        inputs, outputs = _texts(proto.input), _texts(proto.output)
        attributes = {x.name: self.attribute(x) for x in proto.attribute if not x.ref_attr_name}
        references = {x.name: x.ref_attr_name for x in proto.attribute if x.ref_attr_name}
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
