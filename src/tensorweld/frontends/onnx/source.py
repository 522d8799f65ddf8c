"""An ONNX file as a Source."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from tensorweld.errors import Location, TensorweldError, UnsupportedError
from tensorweld.frontends.files import ModelFiles
from tensorweld.frontends.limits import check_shape
from tensorweld.frontends.onnx.dtypes import dtype_of
from tensorweld.frontends.onnx.importer import import_model
from tensorweld.frontends.onnx.model import Model, read_model
from tensorweld.frontends.onnx.package import protos
from tensorweld.frontends.onnx.region import ValuesNeeded
from tensorweld.frontends.onnx.support import check_support
from tensorweld.frontends.onnx.wire import damaged, without_weights
from tensorweld.frontends.origins import Origin
from tensorweld.frontends.source import Parameter, Source
from tensorweld.ir.graph import Graph
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import Array, TensorType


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
