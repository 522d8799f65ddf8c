"""tensorweld compiles tensor programs to machine code.

Importing it loads what a cached program needs. The front ends and the compiler wait until they are used.
"""

from tensorweld.api import Executable, Program, compile, load, parse
from tensorweld.errors import TensorweldError

__all__ = ["Executable", "Program", "TensorweldError", "compile", "load", "parse"]


def __dir__() -> list[str]:
    return sorted(__all__)
