"""Picks the front end for a file."""

from pathlib import Path

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends.onnx import onnx_source
from tensorweld.frontends.source import Source
from tensorweld.frontends.stablehlo import module_source, read_module

_FORMATS = "pass an .onnx file, StableHLO text, MLIR bytecode or a serialized jax.export artifact"


def read_source(path: Path) -> Source:
    if path.suffix.lower() == ".onnx":
        return onnx_source(path)
    _refuse_other_formats(path)
    return module_source(read_module(path))


def _refuse_other_formats(path: Path) -> None:
    try:
        is_folder = path.is_dir()
        is_saved_model = path.name == "saved_model.pb" or (is_folder and any(path.glob("saved_model.pb*")))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if is_saved_model:
        raise UnsupportedError(f"{path} is a TensorFlow SavedModel, which is not supported", fix=_FORMATS)
    if is_folder:
        raise ArgumentError(f"{path} is a folder", fix=_FORMATS)
