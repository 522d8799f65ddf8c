"""Compiles JAX's programs: all of them after `enable`, or those of one function with `jit`."""

import functools
import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final, overload

from tensorweld.driver.compile import check_option_names, compile_options
from tensorweld.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from tensorweld.jax.jitted import Jitted

__all__ = ["disable", "enable", "jit", "left_to_xla"]

LEFT_TO_XLA: Final[dict[str, str]] = {}


def enable(**options: Any) -> None:
    """From now on, tensorweld compiles every program that JAX runs on the CPU, in every thread.

    The options are those of `tensorweld.compile`, less `donate` and `pins`.
    """
    _check_options(options, without=("donate", "pins"))
    _require_jax()
    from tensorweld.jax.switch import turn

    turn(options)


def disable() -> None:
    """Undoes `enable` or TENSORWELD_JAX=1."""
    _require_jax()
    from tensorweld.jax.switch import turn

    turn(None)


def left_to_xla() -> dict[str, str]:
    """The programs that tensorweld has left to XLA so far in this process, each with the reason."""
    return dict(LEFT_TO_XLA)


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
    `inline` changes nothing, since tensorweld inlines every call.
    """
    jit_options = {
        "static_argnums": _kept(static_argnums),
        "static_argnames": _kept(static_argnames),
        "donate_argnums": _kept(donate_argnums),
        "donate_argnames": _kept(donate_argnames),
        "keep_unused": keep_unused,
    }
    _check_options(options, tuple(jit_options)[:4], without=("donate",))
    if fun is None:
        return functools.partial(jit, **jit_options, **options)
    if not callable(fun):
        raise ArgumentError(f"jit takes a function, but got an object of type {type(fun).__name__}")
    _require_jax()
    from tensorweld.jax.jitted import Jitted

    return Jitted(fun, jit_options, options)


def _check_options(options: Mapping[str, Any], own: Sequence[str] = (), *, without: Sequence[str]) -> None:
    """A wrong name or value is an error now, not at the first call."""
    check_option_names(options, own, without)
    compile_options(**options)


def _require_jax() -> None:
    if importlib.util.find_spec("jax") is None:
        raise UnsupportedError("tensorweld.jax needs JAX", fix="install it with `pip install jax`")


def _kept(given: object) -> object:
    """An iterator could be read only once."""
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else given
