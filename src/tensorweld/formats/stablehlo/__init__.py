"""Reads StableHLO in two steps: text to a syntax tree, then the tree to a graph for given shapes."""

import codecs
import importlib.util
import re
import struct
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from tensorweld.errors import ArgumentError, ParseError, UnsupportedError
from tensorweld.formats.source import GraphSource, Source
from tensorweld.formats.stablehlo.importer import check_supported, import_module, import_static
from tensorweld.formats.stablehlo.module import Module, TextOrigins, build_module
from tensorweld.formats.stablehlo.pretty import parse_source
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import TensorType

__all__ = ["Module", "for_xla", "import_module", "module_source", "parse_module", "read_module"]

_FOR_XLA = re.compile(
    r"// To be run as the XLA of jaxlib (\d+)\.(\d+)\.(\d+)\S* runs it, on platform (\d+)\.\s*\Z"
)

MAGIC = b"ML\xefR"  # Of MLIR bytecode.
_SECONDS = 60  # For jaxlib to read bytecode, and a second more for each megabyte.

# Where the index of a `jax.export` artifact holds the offsets of `platforms` and `mlir_module_serialized`.
_PLATFORMS_SLOT = 22
_MODULE_SLOT = 30
_PREFERRED_PLATFORMS = (b"cpu", b"tpu")  # The custom calls of these two are supported.


def parse_module(text: str, file: str = "<string>") -> Module:
    """Parses StableHLO text, and reports every op in it that is not supported. `file` is for messages."""
    module = build_module(parse_source(text, file), text, file)
    check_supported(module)
    if found := _FOR_XLA.search(text, max(len(text) - 200, 0)):
        *version, platform = map(int, found.groups())
        return replace(module, jaxlib=tuple(version), platform=platform)
    return module


def for_xla(text: str, jaxlib: str, platform: int = 0) -> str:
    """Marks the text of a JAX function. The mark is in the text so that it is printed and saved with it."""
    return f"{text}\n// To be run as the XLA of jaxlib {jaxlib} runs it, on platform {platform}.\n"


def read_module(path: str | PathLike[str]) -> Module:
    """Reads StableHLO text, MLIR bytecode or a serialized `jax.export` artifact, whatever the file's name."""
    return parse_module(*_read_text(Path(path)))


def _read_text(path: Path) -> tuple[str, str]:
    """The program as text, and what to call that text in messages."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(MAGIC):
        return bytecode_text(data, str(path)), f"{path} (as text)"
    if artifact := read_artifact(data):
        from importlib import metadata  # It is slow to import.

        bytecode, platform = artifact
        text = bytecode_text(bytecode, str(path))
        return for_xla(text, metadata.version("jaxlib"), platform), f"{path} (as text)"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell's `>` writes.
        return data.decode("utf-16", errors="replace"), str(path)
    if b"\0" in data[:1024]:
        raise ParseError(
            f"{path} is not StableHLO text, MLIR bytecode or a whole jax.export artifact",
            fix="if it is an ONNX model, give it a name that ends with .onnx",
        )
    return data.decode(errors="replace"), str(path)


def module_source(module: Module) -> Source:
    # Importing at once reports mistakes early, and lets go of the text and its syntax tree.
    if (graph := import_static(module)) is None:
        return _OpenSource(module)
    names = [parameter.name for parameter in module.parameters]
    return GraphSource(graph, names, TextOrigins(module))


class _OpenSource(Source):
    has_open_text = True

    def __init__(self, module: Module) -> None:
        super().__init__(module.parameters, TextOrigins(module), is_static=False)
        self._module = module

    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        return import_module(self._module, types)

    def __reduce__(self) -> tuple[object, ...]:
        return _reopened, (self._module.text, self._module.entry.where.file)

    def text(self) -> str:
        return self._module.text.removeprefix("\ufeff")


def _reopened(text: str, file: str) -> Source:
    return module_source(parse_module(text, file))


# Turns MLIR bytecode into text with jaxlib, whose reader runs in a process of its own.
#
# That reader is native code that trusts its input, and a damaged file can crash it.


def bytecode_text(data: bytes, file: str) -> str:
    if importlib.util.find_spec("jaxlib") is None:
        raise UnsupportedError(
            f"{file} holds MLIR bytecode, which is read through jaxlib",
            fix="run `pip install jaxlib`, or save the program as text",
        )
    command = [sys.executable, "-P", str(Path(__file__).with_name("bytecode_reader.py"))]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=_SECONDS + len(data) / 1e6)
    except subprocess.TimeoutExpired:
        raise _unreadable(file, "it did not finish") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        raise _unreadable(file, lines[-1][:300] if done.returncode == 1 and lines else "it crashed")
    return done.stdout.decode(errors="replace")


def _unreadable(file: str, reason: str) -> ParseError:
    return ParseError(
        f"jaxlib cannot read the bytecode in {file}: {reason}",
        fix="check that the file is complete, and that jaxlib is as new as the program that wrote it",
    )


# Finds the program in a serialized `jax.export` artifact, which is a FlatBuffers table.
#
# Only two fields are read, so neither JAX nor the classes in the function's signature are needed.


def read_artifact(data: bytes) -> tuple[bytes, int] | None:
    """Its bytecode, and which of the platforms that it was exported for to use. None if it is no artifact."""
    try:
        bytecode = _bytes(data, _field(data, _MODULE_SLOT))
        if not bytecode.startswith(MAGIC):
            return None
        start = _field(data, _PLATFORMS_SLOT)
        entries = range(start + 4, start + 4 + 4 * min(_read(data, "I", start), 64), 4)
        platforms = [_bytes(data, _follow(data, entry)) for entry in entries]
    except struct.error:
        return None
    return bytecode, next((platforms.index(p) for p in _PREFERRED_PLATFORMS if p in platforms), 0)


def _read(data: bytes, format: str, offset: int) -> int:
    return int(struct.unpack_from(f"<{format}", data, offset)[0])


def _follow(data: bytes, offset: int) -> int:
    return offset + _read(data, "I", offset)


def _field(data: bytes, slot: int) -> int:
    table = _follow(data, 0)
    index = table - _read(data, "i", table)
    return _follow(data, table + _read(data, "H", index + slot))


def _bytes(data: bytes, offset: int) -> bytes:
    return data[offset + 4 : offset + 4 + _read(data, "I", offset)]
