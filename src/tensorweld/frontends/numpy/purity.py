"""What is known to mean the same at every call. All else is taken to be impure.

Traced code can only use what it reaches, so these tests are applied to each object and function on the way.
"""

import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import operator
import pathlib
import re
import struct
import types
from collections.abc import Mapping, Sequence
from typing import Any, Final

import numpy as np

from tensorweld.frontends.numpy.errors import is_users


class Effect(enum.IntEnum):
    """Why a trace is good for one call only."""

    READ = enum.auto()  # It looks at state that cannot be guarded.
    CALL = enum.auto()  # It may change something.
    DRAW = enum.auto()  # It gives another value each time, as a random number or a clock does.


ATOMS: Final = frozenset({int, float, complex, bool, str, bytes, type(None)})
GENERATORS: Final = (np.random.Generator, np.random.RandomState)

_VALUES: Final = (
    np.number, np.bool_, np.character, np.datetime64, np.dtype, np.finfo, np.iinfo, np.errstate, type(np.s_),
    range, fractions.Fraction, decimal.Decimal, datetime.timedelta, re.Pattern, struct.Struct,
    operator.attrgetter, operator.itemgetter, BaseException, dataclasses.Field,
    types.CodeType, types.EllipsisType, types.NotImplementedType, types.GenericAlias, types.UnionType,
)  # fmt: skip
_PURE_MODULES: Final = frozenset(
    """abc bisect builtins cmath collections contextlib copy dataclasses decimal enum fractions functools
    heapq itertools json math ml_dtypes numbers operator re reprlib string struct tensorweld textwrap types
    typing warnings""".split()  # noqa: SIM905
)
# In the modules above, and in NumPy.
_IMPURE_NAMES: Final = frozenset(
    """breakpoint chdir fromfile fromregex genfromtxt get_printoptions getcontext help info input load loadtxt
    memmap open open_memmap print redirect_stderr redirect_stdout save savetxt savez savez_compressed
    set_printoptions setbufsize setcontext seterr seterrcall show_config show_runtime warn warn_explicit
    """.split()  # noqa: SIM905
)
_IMPURE_PACKAGES: Final = ("numpy.ctypeslib", "numpy.f2py", "scipy.datasets", "scipy.io")
_DRAWING_MODULES: Final = frozenset({"datetime", "random", "secrets", "time", "timeit", "uuid"})
_DRAWING_NAMES: Final = frozenset({"__next__", "getrandom", "resample", "rvs", "sample", "urandom"})
_SEEDS: Final = ("rng", "random_state", "seed")
_SEEDED: Final = (np.random.BitGenerator, np.random.SeedSequence, *GENERATORS)


def home(x: Any) -> str:
    """The module that a function, class or object comes from. That of a method is its object's."""
    owner = owner_of(x)
    named = owner if owner is not None else getattr(x, "__objclass__", x)
    return str(getattr(named, "__module__", None) or type(named).__module__)


def owner_of(x: Any) -> Any:
    """The object of a bound method, or None."""
    if isinstance(x, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        return None if isinstance(x.__self__, types.ModuleType) else x.__self__
    return None


def _package(module: str) -> str:
    return module.partition(".")[0].lstrip("_")  # `_functools` is the part of `functools` that is in C.


def is_numeric(x: Any) -> bool:
    return _package(home(x)) in ("numpy", "scipy")


def is_known_module(name: str) -> bool:
    """Whether its members are taken never to be replaced."""
    return not is_users(name) and _package(name) in _PURE_MODULES | {"numpy", "scipy"}


def is_immutable(x: Any) -> bool:
    """Whether it has no state, and no code of the user's that a trace would have to follow."""
    kind = type(x)
    if kind in ATOMS or kind is object:
        return True
    if kind is slice:
        return all(map(is_immutable, (x.start, x.stop, x.step)))
    if isinstance(x, tuple | frozenset):
        return not is_users(kind.__module__) and all(map(is_immutable, x))
    if isinstance(x, enum.Enum):
        return is_plain_enum(kind)
    if isinstance(x, pathlib.PurePath):
        return not isinstance(x, pathlib.Path)
    if isinstance(x, np.generic):
        return not isinstance(x, np.void)
    return isinstance(x, _VALUES) or kind.__module__ in ("typing", "dataclasses", "numpy._globals")


def has_identity(kind: Any) -> bool:
    """Whether its objects are only equal to themselves."""
    return kind.__eq__ is object.__eq__


def is_shareable(x: Any) -> bool:
    """Whether each call may give this one object, or a shallow copy of it, as its result."""
    return is_immutable(x) or is_routine(x) or type(x) in (set, frozenset, bytearray, np.ndarray)


def is_plain_enum(kind: Any) -> bool:
    """An enum cannot be subclassed, so its methods run as they are. They must reach nothing that changes."""
    members = (x for base in kind.__mro__ if is_users(base.__module__) for x in vars(base).values())
    functions = (getattr(x, "fget", None) or getattr(x, "__func__", x) for x in members)
    return all(is_immutable(each.value) for each in kind) and all(
        _is_closed(function, kind) for function in functions if isinstance(function, types.FunctionType)
    )


def _is_closed(function: types.FunctionType, kind: type) -> bool:
    if not is_users(function.__module__):
        return True
    code, scope = function.__code__, function.__globals__
    reached = [scope[name] for name in code.co_names if name in scope]
    return (
        set(code.co_freevars) <= {"__class__"}
        and not any(isinstance(each, types.CodeType) for each in code.co_consts)
        and _IMPURE_NAMES.union({"random"}).isdisjoint(code.co_names)
        and all(x is kind or (inspect.ismodule(x) and is_known_module(x.__name__)) for x in reached)
    )


def is_routine(x: Any) -> bool:
    """Whether it is a function or class with no state of its own, unlike an object that can be called."""
    if (owner := owner_of(x)) is not None:
        return is_immutable(owner) or is_routine(owner)
    if isinstance(x, np.ufunc):
        return any("O" not in loop for loop in x.types)  # Otherwise it is from `np.frompyfunc`.
    is_function = isinstance(x, type | type(np.sum)) or inspect.isroutine(x)
    is_distribution = is_numeric(x) and type(x).__name__.endswith("_gen")
    is_partial = isinstance(x, functools.partialmethod | functools.singledispatchmethod)
    return (is_function and not is_partial) or is_distribution


def is_pure(x: Any) -> bool:
    """For a library's function or class that is not NumPy's or SciPy's."""
    module = home(x)
    return (
        is_routine(x)
        and not is_users(module)
        and _package(module) in _PURE_MODULES
        and getattr(x, "__name__", "") not in _IMPURE_NAMES
    )


def is_plain_class(kind: type) -> bool:
    """Whether it, and the objects that the traced code makes of it, can be used unwatched."""
    if issubclass(kind, BaseException) or (issubclass(kind, enum.Enum) and is_plain_enum(kind)):
        return True
    if not is_numeric(kind):
        return is_pure(kind)
    is_random = any(hasattr(kind, name) for name in ("random", "resample", "rvs", "sample"))
    return not (is_random or issubclass(kind, _SEEDED) or effect_of(kind, ("now",), {}))


def effect_of(function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Effect | None:
    """That of one call."""
    module, name = home(function), getattr(function, "__name__", "")
    if function is np.random.default_rng or (isinstance(function, type) and issubclass(function, _SEEDED)):
        return Effect.DRAW if [*arguments, *named.values(), None][0] is None else None
    if function is np.datetime64:
        return Effect.DRAW if any(isinstance(x, str) and x in ("now", "today") for x in arguments) else None
    if module.startswith("numpy.random") or _package(module) in _DRAWING_MODULES:
        return Effect.DRAW
    if _package(module) == "scipy" and (name in _DRAWING_NAMES or _takes_seed(function)):
        return None if any(type(named.get(each)) is int for each in _SEEDS) else Effect.DRAW
    if not is_numeric(function):
        return None if is_pure(function) else Effect.DRAW if name in _DRAWING_NAMES else Effect.CALL
    return Effect.CALL if name in _IMPURE_NAMES or module.startswith(_IMPURE_PACKAGES) else None


def _takes_seed(function: Any) -> bool:
    try:
        return not inspect.signature(function).parameters.keys().isdisjoint(_SEEDS)
    except (TypeError, ValueError):
        return False


def describe(x: Any) -> str:
    """For a message."""
    if inspect.isroutine(x) or isinstance(x, type):
        return f"`{getattr(x, '__qualname__', x)}`"
    return f"an object of type {type(x).__name__}"
