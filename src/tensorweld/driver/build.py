"""Runs a back end on a graph, and refuses the result if it needs more memory than the machine has."""

from collections.abc import Callable

from tensorweld.driver.backends import find_backend
from tensorweld.driver.machine import memory_bytes
from tensorweld.driver.settings import Settings
from tensorweld.errors import LimitError
from tensorweld.ir.graph import Graph, Types
from tensorweld.runtime.backend import Compiled

_SMALLER = "use smaller shapes, such as a smaller batch"


def build(graph: Graph, settings: Settings) -> Compiled:
    """Passes by the disk cache."""
    backend = find_backend(settings.backend)
    return within_memory(graph.result_types, lambda: backend.compile(graph, settings.options))


def within_memory(result_types: Types, compile: Callable[[], Compiled]) -> Compiled:
    """Linux grants memory that it does not have, and kills the process that touches it. So check first."""
    available = memory_bytes()
    result_bytes = sum(type.nbytes for type in result_types)
    if result_bytes > available:
        raise _too_large(f"{result_bytes:,} bytes for its results", available)
    try:
        compiled = compile()
    except MemoryError:
        raise LimitError("there is not enough memory to compile the program", fix=_SMALLER) from None
    scratch_bytes = compiled.scratch_bytes
    if scratch_bytes + result_bytes > available:
        raise _too_large(
            f"{scratch_bytes:,} bytes of scratch and {result_bytes:,} for its results", available
        )
    return compiled


def _too_large(needs: str, available: int) -> LimitError:
    return LimitError(
        f"a call needs {needs}, but this machine has {available:,} bytes of memory", fix=_SMALLER
    )
