"""tensorweld compiles tensor programs to machine code."""

from typing import TYPE_CHECKING

from tensorweld.errors import TensorweldError

__all__ = ["Executable", "Program", "TensorweldError", "compile", "load", "parse"]

if TYPE_CHECKING:
    from tensorweld.api import Executable, Program, compile, load, parse
else:

    def __getattr__(name: str) -> object:
        """Loads NumPy and the compiler on first use, so that importing the package costs next to nothing."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tensorweld import api

        globals()[name] = value = getattr(api, name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
