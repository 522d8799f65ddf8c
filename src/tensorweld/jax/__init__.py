"""`jit`, which takes the place of `jax.jit`."""

import functools
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, overload

from tensorweld.driver.compile import check_option_names, compile_options
from tensorweld.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from tensorweld.jax.bridge import Jitted

__all__ = ["jit"]


@overload
def jit(fun: Callable[..., Any], /, **options: Any) -> "Jitted": ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], "Jitted"]: ...
def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    keep_unused: bool = False,
    inline: bool = False,
    **options: Any,
) -> Any:
    """Compiles a JAX function at its first call with each kind of arguments.

    The named options are those of `jax.jit`. The rest are those of `tensorweld.compile`, less `donate`.
    """
    jit_options = {
        "static_argnums": _kept(static_argnums),
        "static_argnames": _kept(static_argnames),
        "donate_argnums": _kept(donate_argnums),
        "donate_argnames": _kept(donate_argnames),
        "keep_unused": keep_unused,
        "inline": inline,
    }
    check_option_names(options, tuple(jit_options)[:4], without=("donate",))
    compile_options(**options)  # A wrong value is an error now, not at the first call.
    if fun is None:
        return functools.partial(jit, **jit_options, **options)
    if not callable(fun):
        raise ArgumentError(f"jit takes a function, but got an object of type {type(fun).__name__}")
    if importlib.util.find_spec("jax") is None:
        raise UnsupportedError("tensorweld.jax needs JAX", fix="install it with `pip install jax`")
    from tensorweld.jax.bridge import Jitted

    return Jitted(fun, jit_options, options)


def _kept(given: object) -> object:
    """An iterator could be read only once."""
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else given
