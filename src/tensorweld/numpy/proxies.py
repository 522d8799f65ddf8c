"""What traced code finds in place of a library's functions, classes and objects.

NumPy's calls are traced. Any use of what is not known to be pure really happens, and tells the trace that it
cannot serve another call.
"""

import copy
import functools
import io
import logging
import queue
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Final

import numpy as np

from tensorweld.numpy import draws, purity
from tensorweld.numpy.array import Traced
from tensorweld.numpy.conversion import Arguments, Named, is_symbolic
from tensorweld.numpy.effects import DRAWS, effects_of
from tensorweld.numpy.errors import is_asked_by_user, located, refuse
from tensorweld.numpy.operators import BINARY, OTHERS, Operators, call, unwrapped
from tensorweld.numpy.outer import outer_of
from tensorweld.numpy.purity import GENERATORS, Effect
from tensorweld.numpy.texts import traced_print
from tensorweld.numpy.trace import Scope, Trace, note, running
from tensorweld.numpy.trees import ORIGINAL, Leaf, NumpyProxy, Proxy, mapped, original, within
from tensorweld.numpy.watched import realised, untraced_code, write_back

# NumPy's objects whose calls are written in Python, and so can take stand-ins.
_DUCK_TYPED: Final[Any] = (np.poly1d, np.vectorize, np.polynomial.Polynomial.__base__)
_READS: Final = """array array_ufunc array_function bool bytes complex contains divmod float format fspath get
getitem index int iter len reversed round str"""
_WRITES: Final = "delitem enter exit next set setitem"
_UNHARMED: Final = (io.IOBase, logging.Logger, queue.Queue, queue.SimpleQueue, deque)  # They read no array.
# These keep their arguments, so they must be given real ones.
_KEEPERS: Final = frozenset(
    """__set__ __setattr__ __setitem__ add append appendleft extend extendleft insert put put_nowait send
    setdefault update""".split()  # noqa: SIM905
)
_GLOBAL: Final = purity.owner_of(np.random.rand)
_RANDOM: Final = (*GENERATORS, np.random.BitGenerator)
_LOG_LEVELS: Final = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}


class Remote(NumpyProxy):
    """A function or object of NumPy or SciPy. Its calls, and those of its methods, are traced."""

    def __init__(self, target: Any, seeded_in: Scope | None = None, leaf: int | None = None) -> None:
        setattr(self, ORIGINAL, target)
        self._seeded_in = seeded_in  # For a generator that the function made, and that draws alike each time.
        self._leaf = leaf  # For a method of a generator that is an argument.

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        function, trace = original(self), running()
        if trace and (result := self._deferred(trace, arguments, named)) is not NotImplemented:
            return result
        effect = self._effect(function, arguments, named)
        note(effect, function)
        result = call(function, *arguments, **named)
        given = list(within((arguments, named)))
        if isinstance(result, _RANDOM) and trace and not effect:
            if all(
                isinstance(x, Remote) and x._seeded_in is trace.scope for x in given if isinstance(x, Proxy)
            ):
                return Remote(result, trace.scope)
            note(Effect.READ, function)  # It shares the state of another, so it is good for this call only.
        if isinstance(result, _RANDOM) or purity.can_sample(result):
            return Remote(result)
        if purity.name_of(function) == "spawn" and self._seeded_in:
            return [Remote(x, self._seeded_in) if isinstance(x, _RANDOM) else x for x in result]
        is_given = isinstance(result, Traced) and any(
            isinstance(x, Traced) and x.buffer is result.buffer for x in given
        )
        return outer_of(trace).drawn(result) if trace and effect and not is_given else result

    def _deferred(self, trace: Trace, arguments: Arguments, named: Named) -> Any:
        """NotImplemented unless this is a draw that is left to the program, or makes a generator for such."""
        function, effects = original(self), effects_of(trace)
        if function is np.random.default_rng:
            return _default_rng(trace, *arguments, **named)
        owner = _GLOBAL if function is np.random.seed else purity.owner_of(function)
        if type(owner) not in GENERATORS or (name := purity.name_of(function)) not in draws.METHODS:
            return NotImplemented
        is_traced = any(isinstance(x, Operators) and not _is_knowable(x) for x in within((arguments, named)))
        if self._seeded_in:  # Its numbers are constants, until the program has had to draw some.
            is_constant = _is_own(self, trace) and not (
                is_traced or (effects.defers_all and is_symbolic((arguments, named)))
            )
            if is_constant or self._seeded_in is not trace.top:
                return NotImplemented
        if not effects.defers(DRAWS, is_traced or trace.is_nested):
            return NotImplemented
        effects.rely()
        with located():
            trace.locate()
            return draws.deferred(
                draws.Drawer(owner, self._leaf, bool(self._seeded_in)), name, arguments, named
            )

    def _effect(self, function: Any, arguments: Arguments, named: Named) -> Effect | None:
        trace, effect = running(), purity.effect_of(function, arguments, named)
        if trace is None or effect is not Effect.DRAW:
            return effect
        if purity.name_of(function) == "seed" and [*arguments, *named.values(), None][0] is None:
            trace.is_seeded = False
            return effect
        if any(_is_own(x, trace) for x in (self, *named.values())):
            return None
        trace.is_seeded |= function is np.random.seed
        is_global = function is np.random.seed or purity.owner_of(function) is _GLOBAL
        return Effect.CALL if is_global and trace.is_seeded else effect

    def __getitem__(self, key: Any) -> Any:
        return call(original(self).__getitem__, key)

    def __getattr__(self, name: str) -> Any:
        found = getattr(original(self), name)
        if (callable(found) or isinstance(found, _RANDOM)) and not name.startswith("_"):
            return Remote(found, self._seeded_in)
        self._note_state(Effect.READ)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or not isinstance(original(self), _RANDOM):
            return super().__setattr__(name, value)
        self._note_state(Effect.CALL)
        return setattr(original(self), name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._note_state(Effect.READ)
        is_own = (trace := running()) and _is_own(self, trace)
        return Remote(copy.deepcopy(original(self), memo), self._seeded_in if is_own else None)

    def _note_state(self, effect: Effect) -> None:
        if isinstance(original(self), _RANDOM) and (trace := running()) and not _is_own(self, trace):
            note(effect, original(self))

    def __eq__(self, other: object) -> bool:
        return bool(original(self) == original(other))

    def __hash__(self) -> int:
        return hash(original(self))

    def __repr__(self) -> str:
        return repr(original(self))


def _is_own(x: Any, trace: Trace) -> bool:
    """Whether it is a generator whose state is the same whenever the traced code gets here."""
    return isinstance(x, Remote) and x._seeded_in is trace.scope and not effects_of(trace).has_own_generators


def _is_knowable(x: Any) -> bool:
    return isinstance(x, Traced) and x.is_knowable


def _default_rng(trace: Trace, seed: Any = None) -> Any:
    if type(original(seed)) is np.random.Generator:
        return seed
    if (seed is not None and not is_symbolic(seed)) or trace.is_nested or not effects_of(trace).defers_all:
        return NotImplemented
    effects_of(trace).made_new(made := np.random.default_rng())
    if seed is not None:
        trace.locate()
        draws.seed(draws.Drawer(made), {"seed": seed})
    return special(made)


class Foreign(Proxy):
    """Anything else that has state or effects. Merely holding one, as an unused attribute, costs nothing."""

    __slots__ = (ORIGINAL, "__weakref__")

    def __getattr__(self, name: str) -> Any:
        if name == "flush" and isinstance(original(self), io.TextIOBase):  # It must follow what was printed.
            return functools.partial(traced_print, end="", file=self, flush=True)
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
    if isinstance(purity.owner_of(function), np.ndarray) or isinstance(function, _DUCK_TYPED):
        return _invoke(function, effect or Effect.UNKNOWN, arguments, named)
    if purity.is_numeric(function):
        note(Effect.READ, function)
        _check_written(function)
        return Remote(function)(*arguments, **named)
    return _invoke(function, effect, arguments, named)


def _invoke(function: Any, effect: Effect | None, arguments: Arguments, named: Named) -> Any:
    owner, name, trace = purity.owner_of(function), purity.name_of(function), running()
    target = function if owner is None else owner
    note(Effect.CALL if name in _KEEPERS else effect, target)
    given = mapped(unwrapped, (arguments, named))
    if trace:
        trace.formatter.refuse_within(within(given))
    if trace and name in _KEEPERS:
        given = realised(given, purity.describe(owner))
    elif all(
        isinstance(x, Traced) and (x.is_concrete or x.step) for x in within(given) if isinstance(x, Operators)
    ):
        given = mapped(lambda x: x.known("") if isinstance(x, Traced) else x, given)
    if trace is None or effect is None:
        return function(*given[0], **given[1])
    if not purity.is_routine(function) and not isinstance(target, _UNHARMED):
        _check_written(target)
        if effect > Effect.READ:
            outer_of(trace).detach_inputs()
    with untraced_code(outer_of(trace).adapter.part):
        result = function(*given[0], **given[1])
    if result is None and effect is Effect.UNKNOWN and not name.startswith("get"):
        note(Effect.CALL, target)  # It can only have been called for what it does.
    return result


def _check_written(target: Any) -> None:
    is_harmless = type(target).__module__.lstrip("_") in ("thread", "threading", "random", "itertools")
    if (trace := running()) and not is_harmless and (path := outer_of(trace).written_array()):
        raise refuse(
            f"this uses {purity.describe(target)}, which would not see what was written to `{path}`",
            "use it before the write, or outside the function",
        )


def _part(x: Any) -> Any:
    """An attribute or item of a foreign object."""
    if type(x) in (np.ndarray, types.FunctionType) and (trace := running()):
        return outer_of(trace).adapter.adapt(x)
    is_plain = purity.is_immutable(x) or isinstance(x, type | tuple | Operators | Proxy)
    return x if is_plain else foreign(x) if (made := special(x)) is None else made


def special(x: Any) -> Any:
    """The proxy for a generator, a cache or a part of `logging`, whose uses a call can repeat, or None."""
    if x is logging.getLogger:
        return lambda name=None: _recall(logging.getLogger, name)
    if any(x is getattr(logging, name) for name in (*_LOG_LEVELS, "log")):
        return lambda *arguments, **named: getattr(special(logging.root), x.__name__)(*arguments, **named)
    if type(purity.owner_of(x)) in GENERATORS and purity.name_of(x) in draws.METHODS:
        return Remote(x)
    if type(x) not in GENERATORS and not issubclass(type(x), functools._lru_cache_wrapper | logging.Logger):
        return None
    kind = _Generator if type(x) in GENERATORS else _Logger if isinstance(x, logging.Logger) else _Cached
    made = object.__new__(kind)
    object.__setattr__(made, ORIGINAL, x)
    return made


def _recall(function: Any, /, *arguments: Any, **named: Any) -> Any:
    ask = functools.partial(function, *arguments, **named)
    return outer_of(trace).adapter.recall(ask) if (trace := running()) else ask()


class _Generator(Foreign):
    """One of NumPy's, that the function did not seed itself."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in draws.METHODS or not (trace := running()):
            return super().__getattr__(name)
        place = trace.outer.place(self)
        return Remote(getattr(original(self), name), leaf=place.position if isinstance(place, Leaf) else None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return Remote(original(self)).__deepcopy__(memo)

    def __eq__(self, other: object) -> bool:
        return (
            outer_of(trace).identical(self, other)
            if (trace := running())
            else original(self) is original(other)
        )

    def __hash__(self) -> int:
        return outer_of(trace).hash(self) if (trace := running()) else hash(original(self))


class _Cached(Foreign):
    """For `functools.cache`. Asking it again at each call is quick, and shows whether it was cleared."""

    __slots__ = ()

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        real, trace = original(self), running()
        if trace is None:
            return real(*arguments, **named)
        hash((arguments, *named.values()))  # Which guards all that the cache compares.
        arguments, named = realised(mapped(original, (arguments, named)), "a cache")
        if trace.scope is trace.top:
            write_back(is_last=False)
        before = real.cache_info()
        result = _recall(real, *arguments, **named)
        if before.currsize == before.maxsize and real.cache_info().misses > before.misses:
            note(Effect.READ, real)  # It is dropping entries, so a guard might run the function again.
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class _Logger(Foreign):
    """A message below the logger's level has no effect."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name == "isEnabledFor":
            return functools.partial(_recall, original(self).isEnabledFor)
        if name in _LOG_LEVELS:
            return functools.partial(self.log, _LOG_LEVELS[name])
        return super().__getattr__(name)

    def log(self, level: int, /, *arguments: Any, **named: Any) -> None:
        if self.isEnabledFor(level):
            _invoke(original(self).log, Effect.CALL, (level, *arguments), named)
        elif trace := running():
            trace.discard_texts(arguments)
