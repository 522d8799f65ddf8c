"""The back ends by name. Each is imported on first use, since loading LLVM takes a while."""

from collections.abc import Callable, Mapping
from typing import Final

from tensorweld.runtime.backend import Backend


def _cpu() -> Backend:
    from tensorweld.backends.cpu.backend import compile_graph

    return compile_graph


def _reference() -> Backend:
    from tensorweld.backends.reference import compile_graph

    return compile_graph


BACKENDS: Final[Mapping[str, Callable[[], Backend]]] = {"cpu": _cpu, "reference": _reference}
