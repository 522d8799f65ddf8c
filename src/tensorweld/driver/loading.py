"""Reads a program from a file of any format. The readers are imported late, for a cached start needs none."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path

from tensorweld.driver.cache import text_source
from tensorweld.errors import ArgumentError
from tensorweld.formats.files import unchanged
from tensorweld.formats.source import Source

_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
_SAVED_MODEL_PARTS = (*_SAVED_MODELS, "*.pb", "variables/*", "assets/**/*", "assets.extra/**/*", "debug/*")
_FORMATS = (
    "pass an .onnx file, a SavedModel, StableHLO text, MLIR bytecode or a serialized jax.export artifact"
)


def file_source(path: Path) -> Source:
    """The same as `read_source`, but the disk cache remembers plain StableHLO text."""
    return text_source(text, str(path)) if (text := _plain_text(path)) else read_source(path)


def _plain_text(path: Path) -> str | None:
    with suppress(OSError, UnicodeDecodeError), unchanged(path):
        if path.suffix == ".mlir" and path.is_file() and b"\0" not in (data := path.read_bytes()):
            return data.decode()
    return None


def read_source(path: Path) -> Source:
    from tensorweld.formats.onnx import onnx_source
    from tensorweld.formats.saved.container import is_saved_program
    from tensorweld.formats.stablehlo import module_source, read_module

    if is_saved_program(path):
        from tensorweld.formats.saved.program import read_saved

        return read_saved(path)
    if path.suffix.lower() == ".onnx":
        return onnx_source(path)
    if folder := _saved_model(path):
        # By name, since a framework's package stands above the driver.
        source: Source = import_module("tensorweld.tensorflow").saved_model_source(folder)
        return source
    with unchanged(path):
        module = read_module(path)
    return module_source(module)


def weight_files(path: Path) -> list[Path]:
    """The other files that make up a model which `read_source` has read."""
    from tensorweld.formats.saved.container import is_saved_program

    if is_saved_program(path):
        return []
    if path.suffix.lower() == ".onnx":
        from tensorweld.formats.onnx.protobuf import external_files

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
