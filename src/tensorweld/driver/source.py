"""A program as it was read, which gives a graph once the shapes of its arguments are known."""

from collections.abc import Sequence
from pathlib import Path

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends.stablehlo import (
    Module,
    Parameter,
    import_module,
    module_text,
    parse_module,
    read_module,
)
from tensorweld.frontends.stablehlo.origins import Origins
from tensorweld.ir.graph import Graph
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import TensorType

_FORMATS = "pass StableHLO text, MLIR bytecode or a serialized jax.export artifact"


class Source:
    def __init__(self, module: Module) -> None:
        self.parameters = module.parameters
        self.names = tuple(parameter.name for parameter in module.parameters)
        self.is_static = module.is_static
        self.origins = Origins(module)
        # Importing at once reports mistakes early, and lets go of the text and its syntax tree.
        self._form: Graph | Module = import_module(module) if module.is_static else module

    @property
    def signature(self) -> str:
        return ", ".join(f"{parameter.name}: {declared_type(parameter)}" for parameter in self.parameters)

    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        """`types` are the actual arguments'. They matter only where a dimension is open."""
        return self._form if isinstance(self._form, Graph) else import_module(self._form, types)

    def text(self) -> str:
        if isinstance(self._form, Graph):
            return print_graph(self._form, self.names)
        return module_text(self._form)


def declared_type(parameter: Parameter) -> str:
    """Such as `f32[?,128]`."""
    return f"{parameter.dtype}[{','.join('?' if size is None else str(size) for size in parameter.shape)}]"


def parse_source(text: str) -> Source:
    return Source(parse_module(text))


def read_source(path: Path) -> Source:
    _refuse_other_formats(path)
    return Source(read_module(path))


def _refuse_other_formats(path: Path) -> None:
    if path.suffix.lower() == ".onnx":
        raise UnsupportedError(f"{path} is an ONNX model, which is not supported", fix=_FORMATS)
    try:
        is_folder = path.is_dir()
        is_saved_model = path.name == "saved_model.pb" or (is_folder and any(path.glob("saved_model.pb*")))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if is_saved_model:
        raise UnsupportedError(f"{path} is a TensorFlow SavedModel, which is not supported", fix=_FORMATS)
    if is_folder:
        raise ArgumentError(f"{path} is a folder", fix=_FORMATS)
