"""The public interface for a back end in a package of its own. docs/extending.md is the guide.

    def compile(module: plugin.Module) -> plugin.Function: ...

    BACKEND = plugin.backend(compile)

The package names BACKEND in an entry point of the group `tensorweld.backends`.
"""

from collections.abc import Callable
from functools import partial

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.plugin.module import Function, Module, Type
from tensorweld.runtime.backend import Backend as _Backend

__all__ = ["Function", "Module", "Type", "UnsupportedError", "backend"]


def backend(compile: Callable[[Module], Function]) -> object:
    """What an entry point should name. `compile` raises UnsupportedError for a module that it cannot run."""
    from tensorweld.plugin.adapter import compile_with

    if not callable(compile):
        raise ArgumentError(f"backend takes a function, but got an object of type {type(compile).__name__}")
    return _Backend(partial(compile_with, compile))
