"""Reads an ONNX file as a Source, which imports the model as a graph for each set of argument types."""

import functools
from collections import ChainMap, Counter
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
from tensorweld.formats.onnx import elementwise, movement, reductions, schemas, shapes
from tensorweld.formats.onnx.context import (
    Facts,
    ImportContext,
    Item,
    NotKnownError,
    Region,
    Table,
    ValuesNeeded,
)
from tensorweld.formats.onnx.control import CONTROL, UnrollingError
from tensorweld.formats.onnx.layers import (
    activations,
    classical,
    packed,
    pooling,
    products,
    quantization,
    recurrent,
    resampling,
    runtime_quantization,
    selection,
)
from tensorweld.formats.onnx.model import (
    CODES,
    Attribute,
    Body,
    Function,
    Model,
    Node,
    Opsets,
    dtype_of,
    read_model,
)
from tensorweld.formats.onnx.protobuf import damaged, protos, without_weights
from tensorweld.formats.onnx.schemas import Schema, find_schema, installed_opset
from tensorweld.formats.source import Origin, Parameter, Source
from tensorweld.ir.graph import Graph
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import Array, TensorType
from tensorweld.library.tensor import Tensor

MAX_NODES: Final = 1_000_000  # With functions expanded and loops unrolled.

OLDEST_OPSET: Final = 7  # An older one will do for an op that is the same in this one.
NEWEST_OPSETS: Final = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, schemas.DOMAIN: 1}
_BASIC: Final = elementwise, movement, reductions, shapes
_LAYERS: Final = activations, classical, pooling, products, recurrent, resampling, selection
_QUANTIZED: Final = packed, quantization, runtime_quantization
HANDLERS: Final[Table] = {op: x for file in (*_BASIC, *_LAYERS, *_QUANTIZED) for op, x in file.OPS.items()}
_REASONS: Final = {
    op: reason
    for reason, names in {
        "it is random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        "it works on text": "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer",
        "it decodes files": "ImageDecoder",
        "it works on maps": "ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer ai.onnx.ml.ZipMap",
    }.items()
    for op in names.split()
}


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

    def specialise(
        self,
        arguments: Sequence[Array],
        types: Sequence[TensorType] | None = None,
        values_change: bool = False,
    ) -> tuple[Graph, tuple[int, ...]]:
        if self._static:
            return self._static, ()
        types, values = types or list(map(TensorType.of, arguments)), dict[int, Array]()
        while True:
            try:
                return import_model(self._model, types, values, not values_change), tuple(values)
            except ValuesNeeded as need:
                values |= {position: arguments[position] for position in need.positions}
            except ShapeError:
                if not values_change:
                    raise
                values_change = False  # So that the error shows the values.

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
        return import_model(model, [x.smallest_type for x in parameters], {})
    except (ValuesNeeded, NotKnownError, UnrollingError):
        return None  # A call may give a value, or let the data decide a size.


# Importing a model, for one set of argument types.


def import_model(
    model: Model, types: Sequence[TensorType], values: Mapping[int, Array], prefers_values: bool = False
) -> Graph:
    """`values` are those of some arguments, by position. Raises ValuesNeeded to ask for more."""
    facts = Facts(prefers_values)
    region = Region(facts)
    arguments = [region.argument(position, type, values) for position, type in enumerate(types)]
    scope = _Scope(ChainMap(), model.main.opsets, {}, 0)
    results = _Importer(model).run(scope, model.main.body, region, arguments)
    tensors = [x.value for x in results if isinstance(x, Tensor)]
    if len(tensors) < len(results):
        raise UnsupportedError("an output is a sequence or an optional, but only tensors are supported")
    region.b.where = None
    return region.b.finish(tensors)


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
        self._count_node()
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

    def _count_node(self) -> None:
        self._count += 1
        if self._count > MAX_NODES:
            raise LimitError(f"the model expands to more than {MAX_NODES:,} nodes")

    def _add(self, node: Node, scope: _Scope, region: Region) -> None:
        self._count_node()
        results = self._results(node, scope, region)
        if any(node.outputs[len(results) :]):
            raise ShapeError(f"the node has {len(node.outputs)} outputs, but {node.op} gives {len(results)}")
        for name, x in zip(node.outputs, results, strict=False):
            if isinstance(x, Tensor):
                check_shape(x.value.type.typical.shape, x.dtype.itemsize)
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
        types = [x.value.type if isinstance(x, Tensor) else None for x in items]
        function = schema.body(replace(node, inputs=inputs), types, attributes)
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


# Which ops are supported, and why the others are not.


def obstacle(key: str, domain: str, op: str, opset: int) -> str | None:
    """Why the op is refused, if it is."""
    if domain not in NEWEST_OPSETS or (domain == schemas.DOMAIN and key not in HANDLERS):
        return "it is for training" if domain.endswith(".training") else "it is not a standard op"
    if not domain and opset > installed_opset():
        return f"opset {opset} is newer than the installed onnx package"
    schema = find_schema(domain, op, opset)
    if schema is None:
        return f"opset {opset} has no such op"
    if key not in HANDLERS and key not in CONTROL:
        return _REASONS.get(key) or (None if schema.has_body else "it is not implemented")
    if schema.since > NEWEST_OPSETS[domain]:
        return f"its meaning changed in opset {schema.since}, which is too new"
    if not domain and opset < OLDEST_OPSET:
        later = find_schema(domain, op, OLDEST_OPSET)
        return None if later and later.since == schema.since else f"opset {opset} is too old"
    return None


def _node_obstacle(node: Node, opsets: Opsets) -> str | None:
    is_known = node.key in HANDLERS if node.domain == schemas.DOMAIN else node.domain in NEWEST_OPSETS
    if is_known and node.domain not in opsets:
        raise ParseError(f"the model names no opset for {node.domain or 'ai.onnx'}", where=node.where)
    return obstacle(node.key, node.domain, node.op, opsets.get(node.domain, 0))


def supported_schema(node: Node, opsets: Opsets) -> Schema:
    reason = _node_obstacle(node, opsets)
    schema = None if reason else find_schema(node.domain, node.op, opsets[node.domain])
    if schema is None:
        raise UnsupportedError(f"{node.key} is not supported: {reason}")
    return schema


def check_support(model: Model) -> None:
    """Reports every unsupported op at once."""
    refused: list[tuple[Node, str]] = []
    reached = [model.main]
    for function in reached:
        opsets = {**model.main.opsets, **function.opsets}
        for node in function.body.walk():
            if callee := model.functions.get(node.key):
                reached += [] if callee in reached else [callee]
            elif reason := _node_obstacle(node, opsets):
                refused.append((node, reason))
    if not refused:
        return
    counts = Counter((node.key, reason) for node, reason in refused)
    lines = [
        f"{key}{f' ({n} nodes)' if n > 1 else ''} is not supported: {why}" for (key, why), n in counts.items()
    ]
    several = "\n    ".join([f"the model uses {len(lines)} unsupported ops, the first of them here:", *lines])
    raise UnsupportedError(
        several if len(lines) > 1 else lines[0],
        where=refused[0][0].where,
        fix="export the model without them, and with standard ops of opset 11 or later",
    )
