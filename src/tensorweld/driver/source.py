"""Picks the front end for a file."""

from pathlib import Path

from tensorweld.errors import ArgumentError
from tensorweld.frontends.files import unchanged
from tensorweld.frontends.onnx import onnx_source
from tensorweld.frontends.saved.container import is_saved_program
from tensorweld.frontends.source import Source
from tensorweld.frontends.stablehlo import module_source, read_module
from tensorweld.frontends.tensorflow import require_tensorflow

_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
_SAVED_MODEL_PARTS = (*_SAVED_MODELS, "*.pb", "variables/*", "assets/**/*", "assets.extra/**/*", "debug/*")
_FORMATS = (
    "pass an .onnx file, a SavedModel, StableHLO text, MLIR bytecode or a serialized jax.export artifact"
)


def read_source(path: Path) -> Source:
    if is_saved_program(path):
        from tensorweld.frontends.saved.reading import read_saved

        return read_saved(path)
    if path.suffix.lower() == ".onnx":
        return onnx_source(path)
    if folder := _saved_model(path):
        require_tensorflow(f"reading the SavedModel {folder}")
        from tensorweld.frontends.tensorflow.saved_model import read_saved_model

        return read_saved_model(folder)
    with unchanged(path):
        module = read_module(path)
    return module_source(module)


def weight_files(path: Path) -> list[Path]:
    """The other files that make up a model which `read_source` has read."""
    if is_saved_program(path):
        return []
    if path.suffix.lower() == ".onnx":
        from tensorweld.frontends.onnx.external import external_files

        return sorted(external_files(path))
    folder = _saved_model(path)
    return [file for pattern in _SAVED_MODEL_PARTS for file in folder.glob(pattern)] if folder else []


def _saved_model(path: Path) -> Path | None:
    """The folder of the SavedModel that the path names. Any other folder is refused."""
    try:
        if not path.is_dir():
            return path.parent if path.name in _SAVED_MODELS and path.exists() else None
        if any((path / name).exists() for name in _SAVED_MODELS):
            return path
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    raise ArgumentError(f"{path} is a folder with no saved_model.pb", fix=_FORMATS)
