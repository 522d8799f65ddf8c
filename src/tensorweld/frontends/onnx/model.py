"""A model as plain Python data, which is read from its protobuf once for all its specialisations."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from tensorweld.errors import Location, ParseError, UnsupportedError
from tensorweld.frontends.files import ModelFiles
from tensorweld.frontends.onnx.tensors import read_sparse, read_tensor
from tensorweld.frontends.onnx.wire import damaged
from tensorweld.ir import ops

Opsets: TypeAlias = Mapping[str, int]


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
