"""What traced code finds in place of types, of Python's builtins and of the `is` operator."""

import builtins
import functools
import sys
import types
from collections import ChainMap
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from tensorweld.ir.types import DType
from tensorweld.numpy import purity
from tensorweld.numpy.arguments import Unusable
from tensorweld.numpy.array import Traced, scalar
from tensorweld.numpy.conversion import is_symbolic, known
from tensorweld.numpy.errors import refuse
from tensorweld.numpy.flow import folds, iteration
from tensorweld.numpy.flow.mixed import FIX, Mixed, listed
from tensorweld.numpy.operators import call, unwrapped
from tensorweld.numpy.outer import outer_of
from tensorweld.numpy.proxies import Remote, foreign
from tensorweld.numpy.purity import Effect
from tensorweld.numpy.selection import Selection
from tensorweld.numpy.texts import traced_print
from tensorweld.numpy.trace import note, running
from tensorweld.numpy.trees import ORIGINAL, Proxy, kind_of, mapped, original

_SCALAR_NAMES: Final = frozenset(each.numpy_name for each in DType)


def sample(x: Any) -> Any:
    """Something concrete of the same type and shape."""
    if isinstance(x, Unusable):
        x.refuse()
    if isinstance(x, Selection):
        return np.empty((0,) * x.ndim, x.dtype)
    return x.example() if isinstance(x, Traced) else x


class _Type(type):
    """Such as `float` or `np.float32`. It still serves as a dtype, but can also convert a traced value."""

    def __call__(cls, /, *arguments: Any, **named: Any) -> Any:
        real = original(cls)
        if is_symbolic(arguments) or issubclass(real, np.generic):
            return call(real, *arguments, **named)
        return real(*known(arguments, ""), **named)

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


class _IterableType(_Type):
    """Such as `range` or `zip`. It gives an object of ours where a loop over that could be compiled."""

    def __call__(cls, /, *arguments: Any, **named: Any) -> Any:
        made = iteration.ITERABLES[original(cls)](*arguments, **named)
        if type(made) is iteration.Steps:
            made.kind = original(cls)
        return made


class _ImpureType(_Type):
    """A class whose calls may have effects. Testing an object against it has none."""

    def _proxy(cls) -> Any:
        return Remote(original(cls)) if purity.is_numeric(original(cls)) else foreign(original(cls))

    def __call__(cls, /, *arguments: Any, **named: Any) -> Any:
        return cls._proxy()(*arguments, **named)

    def __getattr__(cls, name: str) -> Any:
        return getattr(original(cls) if name.startswith("__") else cls._proxy(), name)


@functools.lru_cache(maxsize=1024)
def type_standin(real: type) -> type:
    """For a class that cannot be copied. It is the class itself, unless calling it must be watched."""
    is_scalar = issubclass(real, np.generic) and real.__name__ in _SCALAR_NAMES
    members: dict[str, Any] = {ORIGINAL: real}
    if real in iteration.ITERABLES:
        return _IterableType(real.__name__, (), members)
    if is_scalar or real in (bool, int, float, complex, np.datetime64):
        members["dtype"] = np.dtype(real)
        if real in (int, float):
            members["__match_args__"] = ("real",)  # So that `case float(x)` binds the number.
        if real is not np.datetime64:
            return _Type(real.__name__, (), members)
    return real if purity.is_plain_class(real) else _ImpureType(real.__name__, (), members)


def _extreme(function: Callable[..., Any], /, *candidates: Any, **named: Any) -> Any:
    if len(candidates) == 1 and not named and folds.is_loop(candidates[0]):
        return folds.extreme(functools.partial(_extreme, function), candidates[0])
    if (
        len(candidates) == 1
        and named.keys() == {"key"}
        and named["key"]
        and iteration.is_counted(candidates[0])
    ):
        return folds.extreme_by(function is min, candidates[0], named["key"])
    if len(candidates) == 1:
        candidates = (list(candidates[0]),)
    items = candidates[0] if len(candidates) == 1 else candidates
    numbers = all(not x.ndim if isinstance(x, Traced) else np.isscalar(x) for x in items)
    if numbers and len(items) > 1 and is_symbolic(items) and named.get("key") is None:
        return call(function, *items)
    return function(*candidates, **named)


def _isinstance(x: Any, kinds: Any) -> Any:
    kinds = mapped(original, kinds)
    if type(x) is Mixed:
        found = [kind for kind in x.kinds if isinstance(kind(), kinds)]
        return scalar(x.is_kind(*found), is_weak=True) if 0 < len(found) < len(x.kinds) else bool(found)
    return (
        issubclass(kind, kinds) if (kind := iteration.kind_of(x)) else isinstance(sample(original(x)), kinds)
    )


def _type(x: Any) -> Any:
    if type(x) is Mixed:
        raise refuse(f"this number may be {listed(x.kinds)}, depending on the path taken", FIX)
    return iteration.kind_of(x) or original(kind_of(sample(original(x))))


def _super(*arguments: Any) -> Any:
    """A stand-in comes just before its class in the order of lookup, so the search starts after the class."""
    frame = sys._getframe(1)
    if not arguments and ("__class__" not in frame.f_locals or not frame.f_code.co_argcount):
        raise RuntimeError("super(): no arguments")
    kind, *rest = arguments or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
    rest = [x.cell_contents if type(x) is types.CellType else x for x in rest]  # As converted code holds it.
    return super(original(kind), *(unwrapped(x, True) if issubclass(type(x), Proxy) else x for x in rest))


def _evaluate(function: Callable[..., Any], /, text: Any, *scopes: Any, **named: Any) -> Any:
    """`eval` or `exec`, whose text can reach anything."""
    note(Effect.READ, function)
    frame = sys._getframe(1)
    own = (frame.f_globals, ChainMap(frame.f_locals, frame.f_globals))
    return function(text, *(mapped(unwrapped, scopes) or (() if named else own)), **named)


def _id(x: Any) -> int:
    note(Effect.READ, id)
    return id(outer_of(trace).real(x) if (trace := running()) else x)


def traced_builtins(adapt: Callable[[Any], Any], look_up: Callable[[Any, str], None]) -> dict[str, Any]:
    """`look_up` is told of attributes that are asked for by name, and so may be missing."""

    class Meta(_Type):
        def __call__(cls, /, *arguments: Any, **named: Any) -> Any:
            if len(arguments) != 1:
                return type(*arguments, **named)
            return adapt(_type(arguments[0]))

    def traced_getattr(x: Any, name: str, *default: Any) -> Any:
        """A traced number has an array's attributes, which a real one lacks."""
        look_up(x, name)
        is_lacking = isinstance(x, Traced) and not hasattr(sample(x), name)
        return getattr(sample(x) if is_lacking else x, name, *default)

    def traced_hasattr(x: Any, name: str) -> bool:
        look_up(x, name)
        return hasattr(sample(x), name)

    return {name: _builtin(x) for name, x in vars(builtins).items()} | {
        "type": Meta("type", (), {ORIGINAL: type}),
        "isinstance": _isinstance,
        "sum": folds.total,
        "any": folds.is_any,
        "all": folds.are_all,
        "issubclass": lambda kind, kinds: issubclass(original(kind), mapped(original, kinds)),
        "hasattr": traced_hasattr,
        "getattr": traced_getattr,
        "super": _super,
        "id": _id,
        "print": traced_print,
        "len": lambda x: x.shape[0] if isinstance(x, Traced | Selection) and x.ndim else len(x),
        "min": functools.partial(_extreme, min),
        "max": functools.partial(_extreme, max),
        "eval": functools.partial(_evaluate, eval),
        "exec": functools.partial(_evaluate, exec),
    }


_PURE_BUILTINS: Final = {
    id(x): type_standin(x) if isinstance(x, type) else x
    for x in vars(builtins).values()
    if purity.is_immutable(x) or purity.is_pure(x)
}


def _builtin(x: Any) -> Any:
    return _PURE_BUILTINS[id(x)] if id(x) in _PURE_BUILTINS else foreign(x)
