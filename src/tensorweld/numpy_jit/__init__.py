"""`tw.jit`, and the loops and branches that it compiles."""

from tensorweld.frontends.numpy.control import cond, fori_loop, scan, while_loop
from tensorweld.numpy_jit.decorator import jit

__all__ = ["cond", "fori_loop", "jit", "scan", "while_loop"]
