"""Reads StableHLO in two steps: text to a syntax tree, then the tree to a graph for given shapes."""

from collections.abc import Sequence

from tensorweld.formats.source import GraphSource, Source
from tensorweld.formats.stablehlo.importer import import_module
from tensorweld.formats.stablehlo.module import Module, TextOrigins
from tensorweld.formats.stablehlo.reading import for_xla, module_text, parse_module, read_module
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import TensorType

# A StableHLO module as a Source.


def module_source(module: Module) -> Source:
    if not module.is_static:
        return _OpenSource(module)
    # Importing at once reports mistakes early, and lets go of the text and its syntax tree.
    names = [parameter.name for parameter in module.parameters]
    return GraphSource(import_module(module), names, TextOrigins(module))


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
        return module_text(self._module)


def _reopened(text: str, file: str) -> Source:
    return module_source(parse_module(text, file))


__all__ = [
    "Module",
    "for_xla",
    "import_module",
    "module_source",
    "module_text",
    "parse_module",
    "read_module",
]
