"""What traced code finds in place of types, of Python's builtins and of the `is` operator."""

import builtins
import dis
import functools
import math
import sys
import types
from collections import ChainMap
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from tensorweld.ir.types import DType
from tensorweld.numpy import purity
from tensorweld.numpy.arguments import Unusable
from tensorweld.numpy.array import Traced
from tensorweld.numpy.conversion import is_symbolic, known
from tensorweld.numpy.operators import call, unwrapped
from tensorweld.numpy.outer import outer_of
from tensorweld.numpy.proxies import Remote, foreign
from tensorweld.numpy.purity import Effect
from tensorweld.numpy.selection import Selection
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
    if is_scalar or real in (bool, int, float, complex, np.datetime64):
        members["dtype"] = np.dtype(real)
        if real in (int, float):
            members["__match_args__"] = ("real",)  # So that `case float(x)` binds the number.
        if real is not np.datetime64:
            return _Type(real.__name__, (), members)
    return real if purity.is_plain_class(real) else _ImpureType(real.__name__, (), members)


class _Identity:
    """`(a, b) in IDENTICAL` takes the place of `a is b`, which has no hook and would compare stand-ins."""

    def __contains__(self, pair: tuple[Any, Any]) -> bool:
        trace = running()
        return outer_of(trace).identical(*pair) if trace else original(pair[0]) is original(pair[1])


class _Membership:
    """`a in b` tests identity first, which is the only way that it finds a NaN."""

    def __contains__(self, pair: tuple[Any, Any]) -> bool:
        x, items = pair
        is_searched = isinstance(x, Traced) and x.is_weak and isinstance(items, tuple | list | set)
        nans = (each for each in items if type(each) is float and math.isnan(each)) if is_searched else ()
        return any((x, nan) in IDENTICAL for nan in nans) or x in items


IDENTICAL: Final = _Identity()
_HOOKS: Final = {"IS_OP": IDENTICAL, "CONTAINS_OP": _Membership()}


def with_identity_hook(code: types.CodeType) -> types.CodeType:
    return _rewritten(code, code.co_filename)  # Code objects from two files may be equal.


@functools.lru_cache(maxsize=4096)
def _rewritten(code: types.CodeType, file: str) -> types.CodeType:
    inner = tuple(with_identity_hook(x) if isinstance(x, types.CodeType) else x for x in code.co_consts)
    if any(new is not old for new, old in zip(inner, code.co_consts, strict=True)):
        code = code.replace(co_consts=inner)
    if not any(dis.opmap[name] in code.co_code[::2] for name in _HOOKS):
        return code
    from bytecode import Bytecode, Instr

    listing = Bytecode.from_code(code)
    for at, test in reversed(list(enumerate(listing))):
        if isinstance(test, Instr) and (hook := _HOOKS.get(test.name)):
            steps: list[Any] = [("BUILD_TUPLE", 2), ("LOAD_CONST", hook), ("CONTAINS_OP", test.arg)]
            listing[at : at + 1] = [Instr(*step, location=test.location) for step in steps]
    return listing.to_code()


def _extreme(function: Callable[..., Any], /, *candidates: Any, **named: Any) -> Any:
    if len(candidates) == 1:
        candidates = (list(candidates[0]),)
    items = candidates[0] if len(candidates) == 1 else candidates
    numbers = all(not x.ndim if isinstance(x, Traced) else np.isscalar(x) for x in items)
    if numbers and len(items) > 1 and is_symbolic(items) and named.get("key") is None:
        return call(function, *items)
    return function(*candidates, **named)


def _super(*arguments: Any) -> Any:
    """A stand-in comes just before its class in the order of lookup, so the search starts after the class."""
    frame = sys._getframe(1)
    if not arguments and ("__class__" not in frame.f_locals or not frame.f_code.co_argcount):
        raise RuntimeError("super(): no arguments")
    kind, *rest = arguments or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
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
            return adapt(original(kind_of(sample(original(arguments[0])))))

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
        "isinstance": lambda x, kinds: isinstance(sample(original(x)), mapped(original, kinds)),
        "issubclass": lambda kind, kinds: issubclass(original(kind), mapped(original, kinds)),
        "hasattr": traced_hasattr,
        "getattr": traced_getattr,
        "super": _super,
        "id": _id,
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
