"""tensorweld compiles tensor programs to machine code.

Importing it loads what a cached program needs. The front ends and the compiler wait until they are used.
"""

import tensorweld.runtime.os.forks as _forks  # noqa: F401  # isort: skip

from typing import TYPE_CHECKING

from tensorweld.api import Executable, Program, build, compare, compile, load, parse, prune, quantize
from tensorweld.errors import TensorweldError

__version__ = "0.1.0"  # The build takes the distribution's version from this line.

__all__ = ["Executable", "Program", "TensorweldError", "compile", "load", "parse"]
__all__ += ["build", "compare", "prune", "quantize"]
__all__ += ["cond", "fori_loop", "jit", "scan", "while_loop"]
__all__ += ["DeviceArray", "to_device"]
__all__ += ["all_gather", "all_reduce", "all_to_all", "collective_broadcast", "collective_permute"]
__all__ += ["rank", "ranks", "reduce_scatter"]

if TYPE_CHECKING:
    from tensorweld.backends.gpu.runtime.arrays import DeviceArray, to_device
    from tensorweld.numpy import cond, fori_loop, jit, scan, while_loop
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
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        home = "backends.gpu.runtime.arrays" if name in ("DeviceArray", "to_device") else "numpy"
        globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{home}"), name)
        return value


def __dir__() -> list[str]:
    return sorted(__all__)
