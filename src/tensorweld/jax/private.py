"""All that is needed from JAX beyond its public interface."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from tensorweld.errors import UnsupportedError


class Request(NamedTuple):
    """A program that JAX wants compiled."""

    platform: str
    module: Any  # In MLIR.
    callbacks: Sequence[Any]  # The Python functions that it calls, by index.
    # Has XLA compile a module, with these callbacks. The executable keeps them alive, and if there are any
    # it runs on the thread that calls it.
    compile_with_xla: Callable[[Any, Sequence[Any]], Any]


def intercept(compile: Callable[[Request], Any]) -> None:
    """From now on, JAX gets each executable from `compile`."""
    try:
        compiler: Any = importlib.import_module("jax._src.compiler")
        original = compiler.compile_or_get_cached
    except (ImportError, AttributeError):
        raise _changed("is gone") from None
    signature = inspect.signature(original)
    if not {"backend", "computation", "host_callbacks"} <= signature.parameters.keys():
        raise _changed("takes other arguments")

    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments

        def with_xla(module: Any, callbacks: Sequence[Any]) -> Any:
            return original(**given | {"computation": module, "host_callbacks": callbacks})

        platform, callbacks = given["backend"].platform, given["host_callbacks"]
        return compile(Request(platform, given["computation"], callbacks, with_xla))

    compiler.compile_or_get_cached = hook


def _changed(how: str) -> UnsupportedError:
    return UnsupportedError(
        f"tensorweld cannot hook into jax {jax.__version__}, whose private compile_or_get_cached {how}",
        fix="upgrade tensorweld, or install an older jax",
    )


def kept_leaves(lowered: Any, leaves: Sequence[Any]) -> list[Any]:
    """What the lowered program takes, of the flat arguments and the arrays that the function closes over."""
    inner = lowered._lowering
    everything = [*getattr(inner, "const_args", ()), *leaves]
    return [everything[at] for at in sorted(inner.compile_args["kept_var_idx"])]


def has_references(lowered: Any) -> bool:
    return lowered._lowering.compile_args["mut"] is not None


def callbacks_of(lowered: Any) -> Sequence[Any]:
    return list(lowered._lowering.compile_args["host_callbacks"])
