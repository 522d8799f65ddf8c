"""Reads StableHLO in two steps: text to a syntax tree, then the tree to a graph for given shapes."""

from tensorweld.frontends.stablehlo.importer import import_module
from tensorweld.frontends.stablehlo.module import Module
from tensorweld.frontends.stablehlo.reading import for_xla, module_text, parse_module, read_module
from tensorweld.frontends.stablehlo.source import module_source

__all__ = [
    "Module",
    "for_xla",
    "import_module",
    "module_source",
    "module_text",
    "parse_module",
    "read_module",
]
