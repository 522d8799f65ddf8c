"""Reads a module from text or from a file."""

import codecs
import re
from dataclasses import replace
from os import PathLike
from pathlib import Path

from tensorweld.errors import ArgumentError, ParseError
from tensorweld.frontends.stablehlo.artifact import read_artifact
from tensorweld.frontends.stablehlo.bytecode import MAGIC, bytecode_text
from tensorweld.frontends.stablehlo.module import Module, build_module
from tensorweld.frontends.stablehlo.pretty import parse_source
from tensorweld.frontends.stablehlo.support import check_supported

_FOR_XLA = re.compile(
    r"// To be run as the XLA of jaxlib (\d+)\.(\d+)\.(\d+)\S* runs it, on platform (\d+)\.\s*\Z"
)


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

        text = bytecode_text(artifact.bytecode, str(path))
        return for_xla(text, metadata.version("jaxlib"), artifact.platform), f"{path} (as text)"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell's `>` writes.
        return data.decode("utf-16", errors="replace"), str(path)
    if b"\0" in data[:1024]:
        raise ParseError(
            f"{path} is not StableHLO text, MLIR bytecode or a whole jax.export artifact",
            fix="if it is an ONNX model, give it a name that ends with .onnx",
        )
    return data.decode(errors="replace"), str(path)


def module_text(module: Module) -> str:
    """The text that the module was read from, open dimensions and all."""
    return module.text.removeprefix("\ufeff")
