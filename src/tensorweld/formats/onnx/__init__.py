"""The ONNX front end. Its modules need the `onnx` package, so they are imported on first use."""

from importlib import import_module
from pathlib import Path

from tensorweld.errors import UnsupportedError
from tensorweld.formats.source import Source


def onnx_source(path: Path) -> Source:
    try:
        import_module("tensorweld.formats.onnx.protobuf")
    except ImportError as error:
        problem = f"{path} is an ONNX model, but the onnx package cannot be imported: {error}"
        raise UnsupportedError(problem, fix="pip install onnx") from None
    from tensorweld.formats.onnx.importer import read_source

    return read_source(path)
