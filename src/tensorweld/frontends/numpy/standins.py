"""What traced code finds in place of NumPy's functions and types, and of some of Python's builtins."""

import builtins
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from tensorweld.frontends.numpy.arguments import Unusable
from tensorweld.frontends.numpy.array import Traced
from tensorweld.frontends.numpy.conversion import is_symbolic, mapped, operands
from tensorweld.frontends.numpy.errors import users_line
from tensorweld.frontends.numpy.operators import call
from tensorweld.frontends.numpy.selection import Selection
from tensorweld.frontends.numpy.trace import running
from tensorweld.ir.types import DType

ORIGINAL: Final = "_tensorweld_original"
GENERATORS: Final = (np.random.Generator, np.random.RandomState)
_SCALAR_NAMES: Final = frozenset(each.numpy_name for each in DType)


def original(x: Any) -> Any:
    """What a stand-in stands for. Anything else is itself."""
    return vars(x).get(ORIGINAL, x) if isinstance(x, type | Remote) else x


def sample(x: Any) -> Any:
    """Something concrete of the same type and shape."""
    if isinstance(x, Unusable):
        x.refuse()
    if isinstance(x, Selection):
        return np.empty((0,) * x.ndim, x.dtype)
    if not isinstance(x, Traced):
        return x
    zero = np.zeros((), x.dtype)
    return zero.item() if x.is_weak else zero[()] if x.is_scalar else np.broadcast_to(zero, x.shape)


class Remote:
    """A function or object of NumPy or SciPy. Its calls, and those of its methods, are traced."""

    def __init__(self, target: Any, is_random: bool = False) -> None:
        setattr(self, ORIGINAL, target)
        self._is_random = is_random  # Without tw.jit, it would give other numbers in each call.

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        function = original(self)
        _watch_randomness(function, self._is_random)
        result = call(function, *arguments, **named)
        if isinstance(result, GENERATORS):
            return Remote(result, all(seed is None for seed in (*arguments, *named.values())))
        return result

    def __getitem__(self, key: Any) -> Any:
        return call(original(self).__getitem__, key)

    def __getattr__(self, name: str) -> Any:
        found = getattr(original(self), name)
        return Remote(found, self._is_random) if callable(found) and not name.startswith("_") else found

    def __eq__(self, other: object) -> bool:
        return bool(original(self) == original(other))

    def __hash__(self) -> int:
        return hash(original(self))

    def __repr__(self) -> str:
        return repr(original(self))


def _watch_randomness(function: Any, is_random: bool) -> None:
    trace, owner = running(), getattr(function, "__self__", None)
    if trace is None:
        return
    if function is np.random.seed or (isinstance(owner, GENERATORS) and function.__name__ == "seed"):
        trace.is_seeded = True
    elif isinstance(owner, GENERATORS) and (where := users_line()):
        is_global = owner is getattr(np.random.rand, "__self__", None)
        if is_random or (is_global and not trace.is_seeded) or trace.scope.parent:
            message = (
                "tw.jit draws these random numbers once, and uses them every time; pass them as an argument"
            )
            warnings.warn_explicit(message, RuntimeWarning, where.file, where.line)


class _Type(type):
    """Such as `float` or `np.float32`. It still serves as a dtype, but can also convert a traced value."""

    def __call__(cls, /, *arguments: Any, **named: Any) -> Any:
        real = original(cls)
        if issubclass(real, GENERATORS):
            return Remote(real)(*arguments, **named)
        if is_symbolic(arguments) or issubclass(real, np.generic):
            return call(real, *arguments, **named)
        return real(*operands(arguments), **named)

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(sample(original(x)), original(cls))

    def __subclasscheck__(cls, other: Any) -> bool:
        return issubclass(original(other), original(cls))

    def __getattr__(cls, name: str) -> Any:
        return getattr(original(cls), name)

    def __eq__(cls, other: object) -> bool:
        return bool(original(cls) == original(other))

    def __hash__(cls) -> int:
        return hash(original(cls))

    def __repr__(cls) -> str:
        return repr(original(cls))


@functools.cache
def type_standin(real: type) -> type:
    """The type itself, unless calling it must be traced."""
    is_number = real in (bool, int, float, complex) or (
        issubclass(real, np.generic) and real.__name__ in _SCALAR_NAMES
    )
    if not is_number and real not in GENERATORS:
        return real
    members: dict[str, Any] = {ORIGINAL: real} | ({"dtype": np.dtype(real)} if is_number else {})
    if real in (int, float):
        members["__match_args__"] = ("real",)  # So that `case float(x)` binds the number.
    return _Type(real.__name__, (), members)


def _extreme(function: Callable[..., Any], /, *candidates: Any, **named: Any) -> Any:
    if len(candidates) == 1:
        candidates = (list(candidates[0]),)
    items = candidates[0] if len(candidates) == 1 else candidates
    numbers = all(x.shape == () if isinstance(x, Traced) else np.isscalar(x) for x in items)
    if numbers and len(items) > 1 and is_symbolic(items) and named.get("key") is None:
        return call(function, *items)
    return function(*candidates, **named)


def _super(*arguments: Any) -> Any:
    """A stand-in comes just before its class in the order of lookup, so the search starts after the class."""
    if arguments:
        return super(original(arguments[0]), *arguments[1:])
    frame = sys._getframe(1)
    if "__class__" not in frame.f_locals or not frame.f_code.co_argcount:
        raise RuntimeError("super(): no arguments")
    return super(frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])


def _getattr(x: Any, name: str, *default: Any) -> Any:
    """A traced number has an array's attributes, which a real one lacks."""
    return getattr(x if not isinstance(x, Traced) or hasattr(sample(x), name) else sample(x), name, *default)


def traced_builtins(adapt: Callable[[Any], Any]) -> dict[str, Any]:
    class Meta(_Type):
        def __call__(cls, /, *arguments: Any, **named: Any) -> Any:
            return (
                adapt(type(sample(original(arguments[0]))))
                if len(arguments) == 1
                else type(*arguments, **named)
            )

    return vars(builtins) | {
        **{each.__name__: type_standin(each) for each in (bool, int, float, complex)},
        "type": Meta("type", (), {ORIGINAL: type}),
        "isinstance": lambda x, kinds: isinstance(sample(original(x)), mapped(original, kinds)),
        "issubclass": lambda kind, kinds: issubclass(original(kind), mapped(original, kinds)),
        "hasattr": lambda x, name: hasattr(sample(x), name),
        "getattr": _getattr,
        "super": _super,
        "len": lambda x: x.shape[0] if isinstance(x, Selection) else len(x),
        "min": functools.partial(_extreme, min),
        "max": functools.partial(_extreme, max),
        "__import__": lambda *arguments, **named: adapt(builtins.__import__(*arguments, **named)),
    }
