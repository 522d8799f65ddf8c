"""`tw.jit`, and the loops, branches and collectives that it compiles."""

from tensorweld.numpy.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    collective_broadcast,
    collective_permute,
    rank,
    ranks,
    reduce_scatter,
)
from tensorweld.numpy.control import cond, fori_loop, scan, while_loop
from tensorweld.numpy.decorator import jit

__all__ = ["cond", "fori_loop", "jit", "scan", "while_loop"]
__all__ += ["all_gather", "all_reduce", "all_to_all", "collective_broadcast", "collective_permute"]
__all__ += ["rank", "ranks", "reduce_scatter"]
