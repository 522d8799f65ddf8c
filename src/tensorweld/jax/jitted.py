"""What `tensorweld.jax.jit` gives: a `jax.jit` of the function under a name that marks it as ours."""

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from tensorweld.api import Program
from tensorweld.driver.dispatch import Facts, SpecialisationCache
from tensorweld.driver.saving import Picklable, reduce_wrapper
from tensorweld.errors import UnsupportedError
from tensorweld.jax import private
from tensorweld.jax.ffi import TARGET
from tensorweld.jax.program import Interface, LoadedProgram
from tensorweld.jax.switch import device_count, marked, source_of
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.launcher import may_have_peers

_is_inside = contextvars.ContextVar("is_inside", default=False)


class Jitted(Picklable):
    def __init__(
        self, function: Callable[..., Any], jit_options: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = name = getattr(function, "__name__", "function")
        self._jit_options, self._options = jit_options, options
        self._plain = plain = jax.jit(function, **jit_options)
        signatures = SpecialisationCache[None](f"compiled {name}")  # Only for its warning: JAX has the code.
        for_ranks: list[LoadedProgram] = []

        @functools.wraps(function, updated=())
        def traced(*args: Any, **kwargs: Any) -> Any:
            if jax.config.jax_disable_jit:
                return function(*args, **kwargs)
            signatures.add(None, None, _facts(args, kwargs))
            with _inside():
                if not may_have_peers():
                    return function(*args, **kwargs)
                return _on_ranks(plain, args, kwargs, options, for_ranks)

        traced.__name__ = marked(name, options)
        self._jitted = jax.jit(traced, **jit_options)

    @property
    def __call__(self) -> Any:
        """As a property, it hands the arguments straight to JAX's native dispatch."""
        return self._plain if _is_inside.get() else self._jitted

    @ieee_mode()
    def lower(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for these arguments. It takes the leaves that are used, and gives the result's."""
        with _inside():
            lowered = self._plain.trace(*args, **kwargs).lower(lowering_platforms=("cpu",))
        _refuse_references(lowered, self._name)
        if private.callbacks_of(lowered):
            raise UnsupportedError(
                f"{self._name} calls back into Python (jax.debug.print or a callback), and a Program cannot",
                fix="return the values, and print or use them outside the function",
            )
        return Program(source_of(lowered.compiler_ir(), self._name, with_lines=True))

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result."""
        with _inside():
            return self._plain.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Drops the compiled code, so that the next call traces the function again."""
        self._plain.clear_cache()
        self._jitted.clear_cache()

    def __reduce__(self) -> Any:
        return reduce_wrapper(self, Jitted, self._jit_options, self._options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: object) -> "Jitted":
        """Like any function, it is shared by the copies of an object that holds it."""
        return self

    def __repr__(self) -> str:
        return f"<tensorweld.jax.jit({self._name})>"


@contextlib.contextmanager
def _inside() -> Iterator[None]:
    """A function that is called while another is traced here becomes part of it."""
    token = _is_inside.set(True)
    try:
        yield
    finally:
        _is_inside.reset(token)


def _facts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Facts:
    facts: dict[str, object] = {}
    for at, argument in (*enumerate(args), *kwargs.items()):
        for path, x in jax.tree.leaves_with_path(argument):
            shown = jax.typeof(x).str_short() if isinstance(x, jax.core.Tracer) else repr(x)
            facts[f"the argument {at!r}{jax.tree_util.keystr(path)}"] = shown
    return facts


def _refuse_references(lowered: Any, name: str) -> None:
    if private.has_references(lowered):
        raise UnsupportedError(
            f"{name} uses a jax.Ref from outside it", fix="pass the array, return its new value and donate it"
        )


@ieee_mode()
def _on_ranks(
    plain: Any, args: Any, kwargs: Any, options: Mapping[str, Any], kept: list[LoadedProgram]
) -> Any:
    """A program for several devices runs on the ranks of this job. JAX sees only a call on one device."""
    traced = plain.trace(*args, **kwargs)
    lowered = traced.lower(lowering_platforms=("cpu",))
    if device_count(module := lowered.compiler_ir()) == 1:
        return plain(*args, **kwargs)
    _refuse_references(lowered, traced.fun_name)
    if Interface(module).has_packed_types:
        raise UnsupportedError(
            f"{traced.fun_name} runs on several ranks, so it cannot take or give elements of under a byte",
            fix="convert them inside the function",
        )
    source = source_of(module, traced.fun_name, with_lines=True)
    kept.append(program := LoadedProgram(source, options, (), private.callbacks_of(lowered)))
    leaves = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.core.Tracer)]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in traced.jaxpr.out_avals]
    call = jax.ffi.ffi_call(TARGET, types, has_side_effect=True)
    return traced.out_tree.unflatten(call(*private.kept_leaves(lowered, leaves), key=program.key))
