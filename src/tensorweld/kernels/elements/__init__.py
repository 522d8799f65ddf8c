"""What each elementwise op computes, as functions from loop-IR expressions to expressions.

They take any lane count, and a lane's result depends neither on that count nor on the other lanes.
Nothing traps, and nothing calls a library.
"""

from tensorweld.kernels.elements.dispatch import compute
from tensorweld.kernels.elements.storage import from_memory, memory_dtype, register_dtype, scalar, to_memory

__all__ = ["compute", "from_memory", "memory_dtype", "register_dtype", "scalar", "to_memory"]
