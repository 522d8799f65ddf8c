"""Refuses a program that a 32-bit target's pointers could not span."""

from tensorweld.errors import LimitError
from tensorweld.ir.graph import Graph
from tensorweld.memory.arena import Layout
from tensorweld.target.cpu import Target


def check_addressable(graph: Graph, layout: Layout, local_bytes: int, target: Target) -> None:
    """C and LLVM allow no one object to take half of the address space. `local_bytes` are all threads'."""
    if target.pointer_bytes == 8:
        return
    types = *graph.parameter_types, *graph.result_types, *(weight.type for weight in layout.weights)
    sizes = [layout.arena_bytes + local_bytes, *(type.nbytes for type in types)]
    if max(sizes) >= 1 << 31 or sum(sizes) >= 1 << 32:
        raise LimitError(
            f"the program's arrays, weights and scratch take {sum(sizes):,} bytes, {max(sizes):,} of them in "
            f"one piece, and {target.architecture} has room for 4 GiB, in pieces of less than 2 GiB",
            fix="use smaller shapes or a memory limit, or build for a 64-bit target",
        )
