"""The two modules that are needed from the `onnx` package: its protobuf classes and its schemas.

`import onnx` also imports ml_dtypes, which can take longer than compiling a model. So these two are loaded
alone, and the package's own `__init__` waits until something else uses it.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from typing import Any

_PARTS = ("onnx_ml_pb2", "onnx_cpp2py_export")


def _load_parts() -> list[Any]:
    spec = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    folders = spec and spec.submodule_search_locations
    specs = [folders and importlib.machinery.PathFinder.find_spec(f"onnx.{x}", folders) for x in _PARTS]
    found = [x for x in specs if x and x.loader]
    if not spec or not spec.loader or len(found) < len(_PARTS):
        return [importlib.import_module(f"onnx.{name}") for name in _PARTS]
    parts = list(map(_execute, found))
    spec.loader = importlib.util.LazyLoader(spec.loader)
    package = _execute(spec)
    for name, part in zip(_PARTS, parts, strict=True):
        setattr(package, name, part)
    return parts


def _execute(spec: Any) -> Any:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


protos, native = _load_parts()
