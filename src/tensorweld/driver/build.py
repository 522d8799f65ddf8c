"""Runs a back end on a graph, and refuses the result if it needs more memory than the machine has."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensorweld.driver.backends import find_backend
from tensorweld.driver.options import Settings
from tensorweld.errors import LimitError
from tensorweld.ir.graph import Graph, Types
from tensorweld.ir.types import Array
from tensorweld.runtime.arguments import check_count
from tensorweld.runtime.backend import Compiled
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.machine import memory_bytes

_SMALLER = "use smaller shapes, such as a smaller batch"


def build(graph: Graph, settings: Settings) -> Compiled:
    """Passes by the disk cache. It is for comparing programs, so each call draws the same random numbers."""
    from tensorweld.ir.ops.control import has_seed

    if has_seed(graph):
        from tensorweld.passes.seeds import seed_as_parameter

        return with_seeds(build(seed_as_parameter(graph), settings), graph.parameter_types, lambda: 0)
    backend = find_backend(settings.backend)
    return within_memory(graph.result_types, lambda: backend.compile(graph, settings.options))


def with_seeds(compiled: Compiled, types: Types, seed: Callable[[], int]) -> Compiled:
    """`compiled` takes arguments of these types, and then a seed."""

    def call(*arguments: object) -> tuple[Array, ...]:
        check_count(types, arguments)
        return compiled.call(*arguments, np.array(seed(), np.uint64))

    return replace(compiled, call=call)


@ieee_mode()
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
