"""What `tensorweld.jax.jit` gives: a function that is compiled for each kind of call."""

import contextlib
import contextvars
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final

import jax

from tensorweld.api import Program
from tensorweld.bridges.jax.call import Call
from tensorweld.bridges.jax.internals import ArrayImpl, is_untransformed, register_cache, trace_context
from tensorweld.bridges.jax.lowering import lower
from tensorweld.driver.notices import warn
from tensorweld.driver.pickling import Picklable, reduce_wrapper
from tensorweld.errors import ArgumentError

MAX_CALLS: Final = 256  # Past this many kinds of call, the oldest is dropped.

_tracing = contextvars.ContextVar("tracing", default=False)
_flatten = jax.tree_util.default_registry.flatten


class Jitted(Picklable):
    def __init__(
        self, function: Callable[..., Any], jit_options: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(function, "__name__", "the function")
        self._jitted = jax.jit(function, **jit_options)
        self._jit_options, self._options = jit_options, options
        numbers, names = jit_options["static_argnums"], jit_options["static_argnames"]
        self._static = _static_arguments(function, numbers, names)
        self._calls: dict[object, Call] = {}
        self._warned = False
        register_cache(self, "tensorweld.jax.jit")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        config = jax.config
        is_debugging = config.jax_debug_nans or config.jax_debug_infs or config.jax_debug_key_reuse
        if not is_untransformed() or config.jax_disable_jit or is_debugging:
            return self._leave_to_jax(args, kwargs)
        dynamic, static = self._split(args, kwargs) if self._static else ((args, kwargs), ())
        leaves, tree = _flatten(dynamic)
        try:
            avals = [x.aval if type(x) is ArrayImpl else jax.typeof(x) for x in leaves]
            key = (tree, static, trace_context(), *avals)
            call = self._calls.get(key)
        except TypeError as error:
            raise ArgumentError(
                f"{self._name} cannot take these arguments: {error}",
                fix="pass arrays and numbers; anything else must be hashable, and be in static_argnames",
            ) from None
        if call is None:
            with _inlining():
                call = Call(self._jitted.trace(*args, **kwargs), leaves, self._options)
            for oldest in list(self._calls)[: 1 - MAX_CALLS]:
                self._calls.pop(oldest, None)
            self._calls[key] = call
        return call(leaves)

    def lower(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for these arguments. It takes the leaves that are used, and gives the result's."""
        with _inlining():
            return Program(lower(self._jitted.trace(*args, **kwargs))[0])

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result."""
        with _inlining():
            return self._jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Drops the compiled code, so that the next call traces the function again."""
        self.cache_clear()
        self._jitted.clear_cache()

    def cache_clear(self) -> None:
        """What `jax.clear_caches` calls."""
        self._calls.clear()

    def __reduce__(self) -> Any:
        return reduce_wrapper(self, Jitted, self._jit_options, self._options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: object) -> "Jitted":
        """Like any function, it is shared by the copies of an object that holds it."""
        return self

    def __repr__(self) -> str:
        return f"<tensorweld.jax.jit({self._name})>"

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[object, tuple[object, ...]]:
        """The arguments with None for each static one, and the static ones. 1, 1.0 and True differ."""
        static, count = self._static, len(args)
        fixed: dict[int | str, Any] = {
            at: x for at, x in enumerate(args) if at in static or at - count in static
        }
        fixed |= {name: kwargs[name] for name in sorted(kwargs) if name in static}
        positional = [None if at in fixed else x for at, x in enumerate(args)]
        named = {name: x for name, x in kwargs.items() if name not in fixed}
        return (positional, named), tuple([(at, type(x), x) for at, x in fixed.items()])

    def _leave_to_jax(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self._warned or _tracing.get() or jax.config.jax_disable_jit):
            self._warned = True
            if is_untransformed():
                warn(f"XLA runs {self._name}, not tensorweld, while a jax_debug_* check is on")
            else:
                warn(
                    f"XLA runs {self._name}, not tensorweld, when it is called under a JAX transformation; "
                    "put tensorweld.jax.jit outermost, as in jit(jax.grad(f))"
                )
        return self._jitted(*args, **kwargs)


@contextlib.contextmanager
def _inlining() -> Iterator[None]:
    """A function that is called while another is traced here becomes part of it."""
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


def _static_arguments(function: Callable[..., Any], numbers: Any, names: Any) -> frozenset[int | str]:
    """Positions and names. As in JAX, if only one kind is given, the other follows from the signature."""
    static = {*_several(numbers), *_several(names)}
    if (numbers is None) != (names is None):
        with contextlib.suppress(TypeError, ValueError):  # Some builtins have no signature.
            for at, parameter in enumerate(inspect.signature(function).parameters.values()):
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and static & {at, parameter.name}:
                    static |= {at, parameter.name}
    return frozenset(static)


def _several(given: Any) -> Iterable[int | str]:
    if given is None:
        return ()
    return given if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
