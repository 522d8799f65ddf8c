"""Reads a module from text or from a file."""

from os import PathLike
from pathlib import Path

from tensorweld.frontends.stablehlo.module import Module, build_module
from tensorweld.frontends.stablehlo.pretty import parse_source
from tensorweld.frontends.stablehlo.support import check_supported


def parse_module(text: str, file: str = "<string>") -> Module:
    """Parses StableHLO text, and reports every op in it that is not supported. `file` is for messages."""
    module = build_module(parse_source(text, file), text, file)
    check_supported(module)
    return module


def read_module(path: str | PathLike[str]) -> Module:
    return parse_module(Path(path).read_text(), str(path))


def module_text(module: Module) -> str:
    """The text that the module was read from, open dimensions and all."""
    return module.text.removeprefix("\ufeff")
