"""Turns a model into a graph, for one set of argument types."""

import functools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Final

from google.protobuf.message import DecodeError

from tensorweld.errors import LimitError, Location, ParseError, ShapeError, TensorweldError, UnsupportedError
from tensorweld.formats.files import ModelFiles
from tensorweld.formats.limits import check_nesting, check_shape
from tensorweld.formats.onnx.context import Facts, ImportContext, Item, Region, ValuesNeeded
from tensorweld.formats.onnx.control import CONTROL
from tensorweld.formats.onnx.dtypes import CODES, dtype_of
from tensorweld.formats.onnx.model import Attribute, Body, Function, Model, Node, Opsets, read_model
from tensorweld.formats.onnx.package import protos
from tensorweld.formats.onnx.protobuf import damaged, without_weights
from tensorweld.formats.onnx.support import HANDLERS, check_support, supported_schema
from tensorweld.formats.source import Origin, Parameter, Source
from tensorweld.ir.graph import Graph
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import Array, TensorType
from tensorweld.library.tensor import Tensor

MAX_NODES: Final = 1_000_000  # With functions expanded and loops unrolled.


def import_model(model: Model, types: Sequence[TensorType], values: Mapping[int, Array]) -> Graph:
    """`values` are those of some arguments, by position. Raises ValuesNeeded to ask for more."""
    facts = Facts()
    region = Region(facts)
    arguments = [region.argument(position, type, values) for position, type in enumerate(types)]
    scope = _Scope(ChainMap(), model.main.opsets, {}, 0)
    results = _Importer(model).run(scope, model.main.body, region, arguments)
    tensors = [x.value for x in results if isinstance(x, Tensor)]
    if len(tensors) < len(results):
        raise UnsupportedError("an output is a sequence or an optional, but only tensors are supported")
    region.b.where = None
    return facts.checks.finish(region.b, region.status, tensors)


@dataclass(frozen=True, slots=True)
class _Scope:
    """What a body can refer to. `attributes` are those of the call of the function that it is in."""

    names: ChainMap[str, Item | None]
    opsets: Opsets
    attributes: Mapping[str, Attribute]
    depth: int

    def read(self, name: str, region: Region) -> Item | None:
        if not name:
            return None
        try:
            x = self.names[name]
        except KeyError:
            raise ParseError(f"nothing before this point gives the value {name!r}") from None
        return None if x is None else region.capture_item(x)


class _Importer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._count = 0

    def run(self, outer: _Scope, body: Body, region: Region, arguments: Sequence[Item | None]) -> list[Item]:
        """Adds the body's nodes to the region, and returns its results."""
        scope = self._enter(outer, body, region, arguments)
        results = [scope.read(name, region) for name in body.outputs]
        if any(x is None for x in results):
            raise ShapeError("an output of the graph has no value")
        return [x for x in results if x is not None]

    def _enter(self, outer: _Scope, body: Body, region: Region, arguments: Sequence[Item | None]) -> _Scope:
        if len(arguments) != len(body.inputs):
            raise ShapeError(f"the body takes {len(body.inputs)} inputs, but is given {len(arguments)}")
        check_nesting(outer.depth, region.b.where)
        self._spend(1)
        names = dict(zip(body.inputs, arguments, strict=True))
        names |= {name: Tensor(region.b, region.b.add(op)) for name, op in body.constants.items()}
        scope = replace(outer, names=outer.names.new_child(names), depth=outer.depth + 1)
        _check_declared(body, body.inputs, scope)
        caller = region.b.where
        for node in body.nodes:
            region.b.where = node.where or caller
            with _blaming(node, region):
                self._add(node, scope, region)
                _check_declared(body, node.outputs, scope)
        region.b.where = caller
        return scope

    def _spend(self, nodes: int) -> None:
        self._count += nodes
        if self._count > MAX_NODES:
            raise LimitError(f"the model expands to more than {MAX_NODES:,} nodes")

    def _add(self, node: Node, scope: _Scope, region: Region) -> None:
        self._spend(1)
        results = self._results(node, scope, region)
        if any(node.outputs[len(results) :]):
            raise ShapeError(f"the node has {len(node.outputs)} outputs, but {node.op} gives {len(results)}")
        for name, x in zip(node.outputs, results, strict=False):
            if isinstance(x, Tensor):
                check_shape(x.shape, x.dtype.itemsize)
            scope.names[name] = x

    def _results(self, node: Node, scope: _Scope, region: Region) -> Sequence[Item | None]:
        items = [scope.read(name, region) for name in node.inputs]
        passed = {name: scope.attributes[x] for name, x in node.references.items() if x in scope.attributes}
        attributes = {**node.attributes, **passed}
        if function := self._model.functions.get(node.key):
            return self._call(function, node, items, attributes, scope, region)
        schema = supported_schema(node, scope.opsets)
        schema.check(node, items, attributes)
        values = {name: attribute.value for name, attribute in attributes.items()}
        ctx = ImportContext(region, node.op, scope.opsets[node.domain], items, node.outputs, values)
        if node.key in CONTROL:
            return CONTROL[node.key](ctx, region, partial(self.run, scope))
        if node.key in HANDLERS:
            results = HANDLERS[node.key](ctx)
            return results if isinstance(results, Sequence) else [results]
        inputs = tuple("" if x is None else name for name, x in zip(node.inputs, items, strict=True))
        function = schema.body(replace(node, inputs=inputs), items, attributes)
        return self._call(function, node, items, attributes, scope, region)

    def _call(
        self,
        function: Function,
        node: Node,
        items: Sequence[Item | None],
        attributes: Mapping[str, Attribute],
        caller: _Scope,
        region: Region,
    ) -> list[Item | None]:
        body = function.body
        opsets = {**caller.opsets, **function.opsets}
        outer = _Scope(ChainMap(), opsets, {**function.defaults, **attributes}, caller.depth)
        scope = self._enter(outer, body, region, [*items, *[None] * (len(body.inputs) - len(items))])
        return [
            scope.read(x, region) if used else None
            for x, used in zip(body.outputs, node.outputs, strict=False)
        ]


def _check_declared(body: Body, names: Sequence[str], scope: _Scope) -> None:
    """ONNX Runtime holds a graph to the element types that it declares, though not to the shapes."""
    for name in names:
        x, declared = scope.names.get(name), body.declared.get(name)
        if isinstance(x, Tensor) and declared and declared.code not in (0, CODES[x.dtype]):
            raise ShapeError(f"{name!r} is declared as {dtype_of(declared.code)}, but is {x.value.type}")


@contextmanager
def _blaming(node: Node, region: Region) -> Iterator[None]:
    where = region.b.where
    try:
        yield
    except TensorweldError as error:
        error.where = error.where or where
        raise
    except (ArithmeticError, IndexError, ValueError) as error:
        # Schemas say nothing of ranks, or of the lengths and ranges of attributes.
        raise ShapeError(f"the inputs and attributes do not fit {node.op} ({error})", where=where) from error
    except MemoryError:
        raise LimitError("there is not enough memory for the node's constants", where=where) from None


# An ONNX file as a Source.


def read_source(path: Path) -> Source:
    files = ModelFiles(path)
    try:
        proto = _parse(files)
        model = read_model(proto, files)
        check_support(model)
        names = model.main.body.inputs
        return _OnnxSource(model, [_parameter(x) for x in proto.graph.input if x.name in names])
    except TensorweldError as error:
        error.where = error.where or Location(str(path), 0)
        raise


def _parse(files: ModelFiles) -> Any:
    if not files.own.size:
        raise damaged("it is empty")
    try:
        proto = protos.ModelProto.FromString(without_weights(files.own))
    except DecodeError:
        is_markup = files.own.read(0, 1) in (b"<", b"{")
        raise damaged("it looks like a web page" if is_markup else "it is cut short or garbled") from None
    if not proto.graph.output:
        raise damaged("it has no graph with outputs")
    if not proto.opset_import or not proto.HasField("ir_version"):
        raise damaged("it names no opset" if not proto.opset_import else "it has no IR version")
    return proto


def _parameter(info: Any) -> Parameter:
    if not info.type.HasField("tensor_type"):
        raise UnsupportedError(f"the input {info.name!r} is not a tensor, and only tensors are supported")
    type = info.type.tensor_type
    shape = tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else None for x in type.shape.dim
    )
    dtype = dtype_of(type.elem_type)
    check_shape(shape, dtype.itemsize)
    return Parameter(info.name, dtype, shape, has_rank=type.HasField("shape"))


class _NodeOrigins:
    """A pin names a node by its first output, or by its name or any run of that path's parts."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @functools.cached_property
    def by_location(self) -> Mapping[Location, Origin]:
        functions = {"": self._model.main} | {f"@{key}/": x for key, x in self._model.functions.items()}
        return {
            node.where: Origin(prefix + next(filter(None, node.outputs), ""), node.op, node.name, "")
            for prefix, function in functions.items()
            for node in function.body.walk()
            if node.where
        }


class _OnnxSource(Source):
    def __init__(self, model: Model, parameters: Sequence[Parameter]) -> None:
        self._model = model
        self._static = _static_graph(model, parameters)
        super().__init__(parameters, _NodeOrigins(model), is_static=self._static is not None)
        self.result_names = model.main.body.outputs

    def __reduce__(self) -> tuple[object, ...]:
        return _OnnxSource, (self._model, self.parameters)

    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        if self._static:
            return self._static
        fix = "compile and call it with `dump=FOLDER`, which writes the StableHLO of each specialisation"
        if types is None:
            problem = f"the model has no single graph: it depends on its inputs, {self.signature}"
            raise UnsupportedError(problem, fix=fix)
        try:
            return import_model(self._model, types, {})
        except ValuesNeeded as need:
            name = self.names[need.positions[0]]
            raise UnsupportedError(f"a shape depends on the value of the input {name!r}") from None

    def specialise(self, arguments: Sequence[Array]) -> tuple[Graph, tuple[int, ...]]:
        types, values = list(map(TensorType.of, arguments)), dict[int, Array]()
        while True:
            try:
                return self._static or import_model(self._model, types, values), tuple(values)
            except ValuesNeeded as need:
                values |= {position: arguments[position] for position in need.positions}

    def text(self) -> str:
        if self._static:
            return print_graph(self._static, self.names)
        return (
            f"// An ONNX model from ({self.signature}) to ({', '.join(self.result_names)}).\n"
            "// Its StableHLO depends on its inputs: `dump=FOLDER` writes that of each compilation.\n"
        )


def _static_graph(model: Model, parameters: Sequence[Parameter]) -> Graph | None:
    """Importing at once reports mistakes early."""
    if any(None in x.shape or not x.has_rank for x in parameters):
        return None
    try:
        return import_model(
            model, [TensorType(x.dtype, tuple(size or 0 for size in x.shape)) for x in parameters], {}
        )
    except ValuesNeeded:
        return None
