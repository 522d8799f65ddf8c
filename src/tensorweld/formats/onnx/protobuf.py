"""Reads a model's protobuf without its large tensors, which would otherwise be in memory twice.

The elements of each are left in the file, and replaced by an entry of external data that says where they are.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Final

from tensorweld.errors import ParseError
from tensorweld.formats.files import DataFile
from tensorweld.formats.limits import check_nesting

LARGE: Final = 1 << 16  # Bytes of a tensor that is worth leaving in its file.
LEFT_IN_FILE: Final = "tensorweld.span"  # The entry's key. Its value is an offset and a length.

_SMALL_MODEL: Final = 1 << 23
# The fields, by number, through which each kind of message can reach a tensor.
_CHILDREN: Final[Mapping[str, Mapping[int, str]]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_ELEMENTS: Final = (4, 9, 10)  # float_data, raw_data and double_data: all are little-endian arrays.
_EXTERNAL_DATA: Final = 13
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_LONGEST_HEAD: Final = 20

_PARTS = ("onnx_ml_pb2", "onnx_cpp2py_export")  # The modules of the `onnx` package that are needed.


def damaged(cause: str) -> ParseError:
    return ParseError(
        f"the file is damaged, or is not an ONNX model: {cause}", fix="download or export it again"
    )


def without_weights(file: DataFile) -> bytes:
    return file.read(0, file.size) if file.size < _SMALL_MODEL else _message(file, "model", 0, file.size, 0)


def _message(file: DataFile, kind: str, start: int, end: int, depth: int) -> bytes:
    check_nesting(depth, None)
    parts = []
    for number, head, body, limit in _large_fields(file, start, end):
        if number in _CHILDREN[kind]:
            replacement = _field(number, _message(file, _CHILDREN[kind][number], body, limit, depth + 1))
        elif kind == "tensor" and number in _ELEMENTS:
            entry = _field(1, LEFT_IN_FILE.encode()) + _field(2, f"{body} {limit - body}".encode())
            replacement = _field(_EXTERNAL_DATA, entry)
        else:
            continue
        parts += [file.read(start, head - start), replacement]
        start = limit
    return b"".join([*parts, file.read(start, end - start)])


def _large_fields(file: DataFile, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number of each, and where it starts, where its contents start and where it ends."""
    window, base = b"", at
    while at < end:
        if min(at + _LONGEST_HEAD, end) > base + len(window):
            window, base = file.read(at, min(end - at, 4096)), at
        tag, body = _read_varint(window, at - base)
        if tag >> 3 == 0 or tag & 7 not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise damaged(f"there is no field at byte {at:,}")
        length = {_FIXED64: 8, _FIXED32: 4}.get(tag & 7, 0)
        if not length:
            number, body = _read_varint(window, body)
            length = number if tag & 7 == _DELIMITED else 0
        limit = base + body + length
        if limit > end:
            raise damaged("it is cut short" if end == file.size else f"the field at byte {at:,} is too long")
        if length >= LARGE:
            yield tag >> 3, at, base + body, limit
        at = limit


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(data[start : start + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, start + index + 1
    raise damaged("a number does not end")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, contents: bytes) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(len(contents)) + contents


def external_files(model: Path) -> set[Path]:
    """Those that hold its weights. An attribute, a function or a subgraph can have some too."""
    found, pending = set(), [protos.ModelProto.FromString(without_weights(DataFile(model)))]
    while pending:
        message = pending.pop()
        if isinstance(message, protos.TensorProto):
            found |= {model.parent / x.value for x in message.external_data if x.key == "location"}
            continue
        for field, value in message.ListFields():
            if field.message_type:
                pending += [value] if hasattr(value, "ListFields") else value
    return found


# The two modules that are needed from the `onnx` package: its protobuf classes and its schemas.
#
# `import onnx` also imports ml_dtypes, which can take longer than compiling a model. So these two are loaded
# alone, and the package's own `__init__` waits until something else uses it.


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
