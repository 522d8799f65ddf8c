"""Reads a module from text or from a file."""

import codecs
from dataclasses import replace
from os import PathLike
from pathlib import Path

from tensorweld.errors import ArgumentError, ParseError
from tensorweld.frontends.stablehlo.artifact import Artifact, read_artifact
from tensorweld.frontends.stablehlo.bytecode import MAGIC, bytecode_text
from tensorweld.frontends.stablehlo.module import Module, build_module
from tensorweld.frontends.stablehlo.pretty import parse_source
from tensorweld.frontends.stablehlo.support import check_supported


def parse_module(text: str, file: str = "<string>") -> Module:
    """Parses StableHLO text, and reports every op in it that is not supported. `file` is for messages."""
    module = build_module(parse_source(text, file), text, file)
    check_supported(module)
    return module


def read_module(path: str | PathLike[str]) -> Module:
    """Reads StableHLO text, MLIR bytecode or a serialized `jax.export` artifact, whatever the file's name."""
    text, file, platform = _read_text(Path(path))
    return replace(parse_module(text, file), platform=platform)


def _read_text(path: Path) -> tuple[str, str, int]:
    """The program as text, what to call that text in messages, and the platform to specialise it to."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if artifact := Artifact(data, 0) if data.startswith(MAGIC) else read_artifact(data):
        return bytecode_text(artifact.bytecode, str(path)), f"{path} (as text)", artifact.platform
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell's `>` writes.
        return data.decode("utf-16", errors="replace"), str(path), 0
    if b"\0" in data[:1024]:
        raise ParseError(
            f"{path} is not StableHLO text, MLIR bytecode or a whole jax.export artifact",
            fix="if it is an ONNX model, give it a name that ends with .onnx",
        )
    return data.decode(errors="replace"), str(path), 0


def module_text(module: Module) -> str:
    """The text that the module was read from, open dimensions and all."""
    return module.text.removeprefix("\ufeff")
