"""What traced code finds in place of a library's functions, classes and objects.

NumPy's calls are traced. Any use of what is not known to be pure really happens, and tells the trace that it
cannot serve another call.
"""

import functools
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any, Final

import numpy as np

from tensorweld.frontends.numpy import purity
from tensorweld.frontends.numpy.array import Traced, adopted
from tensorweld.frontends.numpy.conversion import Arguments, Named, mapped, within
from tensorweld.frontends.numpy.errors import is_asked_by_user
from tensorweld.frontends.numpy.operators import BINARY, OTHERS, Operators, call
from tensorweld.frontends.numpy.purity import GENERATORS, Effect
from tensorweld.frontends.numpy.trace import Scope, running
from tensorweld.frontends.numpy.trees import ORIGINAL, Proxy, original

_LARGEST_DRAWN_CONSTANT: Final = 1 << 12
# NumPy's objects whose calls are written in Python, and so can take stand-ins.
_DUCK_TYPED: Final[Any] = (np.poly1d, np.vectorize, np.polynomial.Polynomial.__base__)
_READS: Final = """array array_ufunc array_function bool bytes complex contains divmod float format fspath get
getitem index int iter len reversed round str"""
_WRITES: Final = "delitem enter exit next set setitem"
# These keep their arguments, so they must be given real ones.
_KEEPERS: Final = frozenset(
    """__set__ __setattr__ __setitem__ add append appendleft extend extendleft insert put put_nowait send
    setdefault update""".split()  # noqa: SIM905
)
_LOG_LEVELS: Final = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}


def note(effect: Effect | None, x: Any) -> None:
    if effect and (trace := running()):
        trace.note(effect, purity.describe(x))


class Remote(Proxy):
    """A function or object of NumPy or SciPy. Its calls, and those of its methods, are traced."""

    def __init__(self, target: Any, seeded_in: Scope | None = None) -> None:
        setattr(self, ORIGINAL, target)
        self._seeded_in = (
            seeded_in  # For a generator that the function made, and so draws alike in each call.
        )

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        function, trace = original(self), running()
        effect = self._effect(function, arguments, named)
        note(effect, function)
        result = call(function, *arguments, **named)
        is_large = isinstance(result, Traced) and result.size > _LARGEST_DRAWN_CONSTANT
        given = {x.buffer for x in within((arguments, named)) if isinstance(x, Traced)}
        if trace and effect and is_large and result.buffer not in given:
            trace.outer.drawn(result)
        if isinstance(result, GENERATORS) or (purity.is_numeric(result) and hasattr(result, "rvs")):
            is_own = not effect and not any(isinstance(x, Proxy) for x in within((arguments, named)))
            return Remote(
                result, trace.scope if trace and is_own and isinstance(result, GENERATORS) else None
            )
        return result

    def _effect(self, function: Any, arguments: Arguments, named: Named) -> Effect | None:
        trace, effect = running(), purity.effect_of(function, arguments, named)
        if trace is None or effect is not Effect.DRAW:
            return effect
        if getattr(function, "__name__", "") == "seed" and [*arguments, *named.values(), None][0] is None:
            trace.is_seeded = False
            return effect
        if self._seeded_in is trace.scope:
            return None
        trace.is_seeded |= function is np.random.seed
        is_global = function is np.random.seed or purity.owner_of(function) is purity.owner_of(np.random.rand)
        return Effect.CALL if is_global and trace.is_seeded else effect

    def __getitem__(self, key: Any) -> Any:
        return call(original(self).__getitem__, key)

    def __getattr__(self, name: str) -> Any:
        found = getattr(original(self), name)
        return Remote(found, self._seeded_in) if callable(found) and not name.startswith("_") else found

    def __eq__(self, other: object) -> bool:
        return bool(original(self) == original(other))

    def __hash__(self) -> int:
        return hash(original(self))

    def __repr__(self) -> str:
        return repr(original(self))


class Foreign(Proxy):
    """Anything else that has state or effects. Merely holding one, as an unused attribute, costs nothing."""

    __slots__ = (ORIGINAL, "__weakref__")

    def __getattr__(self, name: str) -> Any:
        note(Effect.READ, original(self))
        return _part(getattr(original(self), name))

    def __setattr__(self, name: str, value: Any) -> None:
        _invoke(original(self).__setattr__, Effect.CALL, (name, value), {})

    def __delattr__(self, name: str) -> None:
        _invoke(original(self).__delattr__, Effect.CALL, (name,), {})

    def __repr__(self) -> str:
        return repr(unwrapped(self, even_functions=True))

    def __eq__(self, other: object) -> Any:
        is_plain = purity.has_identity(type(original(self)))
        return (
            original(self) is original(other) if is_plain else unwrapped(self, True) == unwrapped(other, True)
        )

    def __hash__(self) -> int:
        return hash(original(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(original(self) if is_asked_by_user() else self)


def foreign(x: Any) -> Any:
    kind: Any = type(x)
    made: Any = object.__new__(_foreign_type(kind))
    object.__setattr__(made, ORIGINAL, x)
    return made


@functools.lru_cache(maxsize=1024)
def _foreign_type(kind: type) -> type:
    """It has the same special methods, so that it passes the same tests, such as `callable`."""
    reads = [*_READS.split(), *OTHERS.keys() - {"eq"}, *BINARY, *(f"r{name}" for name in BINARY)]
    writes = [*_WRITES.split(), *(f"i{name}" for name in BINARY)]
    effects = dict.fromkeys(reads, Effect.READ) | dict.fromkeys(writes, Effect.CALL)
    effects |= dict.fromkeys(("iter", "next"), Effect.DRAW) if issubclass(kind, Iterator) else {}
    present = {name for base in kind.__mro__ for name, member in vars(base).items() if member is not None}
    members = {f"__{name}__": _special(f"__{name}__", effect) for name, effect in effects.items()}
    members["__call__"] = _call
    return type(
        kind.__name__, (Foreign,), {"__slots__": (), **{k: members[k] for k in members.keys() & present}}
    )


def _special(name: str, effect: Effect) -> Callable[..., Any]:
    def method(self: Foreign, /, *arguments: Any, **named: Any) -> Any:
        result = _invoke(getattr(original(self), name), effect, arguments, named)
        if result is original(self) and name != "__array__":
            return self
        return _part(result) if name in ("__getitem__", "__get__") else result

    return method


def _call(self: Foreign, /, *arguments: Any, **named: Any) -> Any:
    function = original(self)
    effect = purity.effect_of(function, arguments, named)
    if isinstance(purity.owner_of(function), np.ndarray):
        return _invoke(function, Effect.CALL, arguments, named)
    if not purity.is_numeric(function) or isinstance(function, _DUCK_TYPED):
        return _invoke(function, effect or Effect.READ, arguments, named)
    note(Effect.READ, function)
    return Remote(function)(*arguments, **named)


def _invoke(function: Any, effect: Effect, arguments: Arguments, named: Named) -> Any:
    owner, trace = purity.owner_of(function), running()
    note(effect, function if owner is None else owner)
    given = mapped(unwrapped, (arguments, named))
    if trace and getattr(function, "__name__", "") in _KEEPERS:
        given = trace.outer.realised(given, purity.describe(owner))
    elif all(
        isinstance(x, Traced) and (x.is_concrete or x.step) for x in within(given) if isinstance(x, Operators)
    ):
        given = mapped(lambda x: x.known("") if isinstance(x, Traced) else x, given)
    if trace and effect > Effect.READ and not purity.is_routine(function):
        trace.outer.detach_inputs()
    return function(*given[0], **given[1])


def _part(x: Any) -> Any:
    """An attribute or item of a foreign object."""
    if type(x) is np.ndarray and running():
        return adopted(x, is_outside=True)
    is_plain = purity.is_immutable(x) or isinstance(x, type | tuple | Operators | Proxy)
    return x if is_plain else foreign(x)


def unwrapped(x: Any, even_functions: bool = False) -> Any:
    """The real thing, for a library that is about to use it. A function that may be impure stays a proxy."""
    if not isinstance(x, Proxy):
        return original(x)
    real = original(x)
    if isinstance(x, Remote) and (not callable(real) or purity.effect_of(real, (), {}) is None):
        return real
    if callable(real) and not even_functions:
        return x
    note(Effect.DRAW if isinstance(real, Iterator) else Effect.READ, real)
    return real


def cached_function(real: Any, recall: Callable[[Callable[[], Any]], Any]) -> Any:
    """For `functools.cache`. Asking it again at each call is quick, and shows whether it was cleared."""

    class Cached(Foreign):
        __slots__ = ()

        def __call__(self, /, *arguments: Any, **named: Any) -> Any:
            if trace := running():
                hash((arguments, *named.values()))  # Which guards all that the cache compares.
                given = trace.outer.realised(mapped(original, (arguments, named)), "a cache")
                return recall(functools.partial(real, *given[0], **given[1]))
            return real(*arguments, **named)

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            return self if instance is None else types.MethodType(self, instance)

    made = object.__new__(Cached)
    object.__setattr__(made, ORIGINAL, real)
    return made


def logger(real: logging.Logger, recall: Callable[[Callable[[], Any]], Any]) -> Any:
    """A message below the logger's level has no effect."""

    class Logger(Foreign):
        __slots__ = ()

        def __getattr__(self, name: str) -> Any:
            if name == "isEnabledFor":
                return lambda level: recall(functools.partial(real.isEnabledFor, level))
            if name in _LOG_LEVELS and not self.isEnabledFor(_LOG_LEVELS[name]):
                return lambda *arguments, **named: None
            return super().__getattr__(name)

    made = object.__new__(Logger)
    object.__setattr__(made, ORIGINAL, real)
    return made
