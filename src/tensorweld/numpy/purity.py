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
import os
import pathlib
import re
import struct
import types
from collections.abc import Mapping, Sequence
from typing import Any, Final

import numpy as np

from tensorweld.numpy.errors import is_users

ATOMS: Final = frozenset({int, float, complex, bool, str, bytes, type(None)})
GENERATORS: Final = (np.random.Generator, np.random.RandomState)
_VALUES: Final = (
    int, float, complex, str, bytes, range, enum.Enum, BaseException,
    np.number, np.bool_, np.character, np.datetime64, np.dtype, np.finfo, np.iinfo, np.errstate, type(np.s_),
    datetime.date, datetime.time, datetime.timedelta, datetime.timezone, decimal.Decimal, fractions.Fraction,
    operator.attrgetter, operator.itemgetter, operator.methodcaller, re.Pattern, struct.Struct,
    dataclasses.Field, types.CodeType, types.EllipsisType, types.GenericAlias, types.NotImplementedType,
    types.UnionType,
)  # fmt: skip
_PURE_MODULES: Final = frozenset(
    """abc binascii bisect builtins cmath collections contextlib copy dataclasses enum fractions
    functools hashlib heapq itertools json math ml_dtypes numbers operator re reprlib statistics string struct
    tensorweld textwrap types typing warnings zlib""".split()  # noqa: SIM905
)
_PURE_ROUTINES: Final = frozenset(
    {datetime.timedelta, datetime.timezone, datetime.time, pathlib.PurePath, pathlib.PurePosixPath}
    | {os.path.basename, os.path.dirname, os.path.join, os.path.normpath, os.path.split, os.path.splitext}
)
# In the modules above, and in NumPy.
_IMPURE_NAMES: Final = frozenset(
    """DataSource NormalDist breakpoint chdir fromfile fromregex genfromtxt get_printoptions geterr help info
    input load load_npz loadtxt memmap open open_memmap print redirect_stderr redirect_stdout save save_npz
    savetxt savez savez_compressed set_printoptions setbufsize seterr seterrcall show_config show_runtime
    warn warn_explicit write writelines""".split()  # noqa: SIM905
)
_IMPURE_PACKAGES: Final = ("numpy.ctypeslib", "numpy.f2py", "scipy.datasets", "scipy.io")
_DRAWING_MODULES: Final = frozenset({"random", "secrets", "time", "timeit", "uuid"})
_DRAWING_NAMES: Final = re.compile(
    r"__next__|now|today|utcnow|rvs|(re)?sample\w*|(get|u)?rand\w*|normal|multinomial|bernoulli"
)
_SAMPLERS: Final = ("resample", "rvs", "sample")
_SEEDS: Final = ("rng", "random_state", "seed")
_SEEDED: Final = (np.random.BitGenerator, np.random.SeedSequence, *GENERATORS)


class Effect(enum.IntEnum):
    """Why a trace is good for one call only."""

    READ = enum.auto()  # It looks at state that cannot be guarded.
    UNKNOWN = enum.auto()  # It calls code that may do anything.
    CALL = enum.auto()  # It changes something.
    DRAW = enum.auto()  # It gives another value each time, as a random number or a clock does.


def home(x: Any) -> str:
    """The module that a function, class or object comes from. That of a method is its object's."""
    owner = owner_of(x)
    named = x if owner is None else owner
    if not _is_named(named):
        return str(type(named).__module__)
    return str(getattr(getattr(named, "__objclass__", named), "__module__", None) or type(named).__module__)


def _is_named(x: Any) -> bool:
    """Any other object may answer for its attributes with code of its own."""
    return issubclass(type(x), type | np.ufunc | type(np.sum)) or (
        inspect.isroutine(x) and not is_users(type(x).__module__)
    )


def name_of(x: Any) -> str:
    return str(getattr(x, "__name__", "")) if _is_named(x) else ""


def owner_of(x: Any) -> Any:
    """The object of a bound method, or None."""
    if isinstance(x, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        return None if isinstance(x.__self__, types.ModuleType) else x.__self__
    return None


def package(module: str) -> str:
    return module.partition(".")[0].lstrip("_")  # `_functools` is the part of `functools` that is in C.


def is_numeric(x: Any) -> bool:
    return package(home(x)) in ("numpy", "scipy")


def is_known_module(name: str) -> bool:
    """Whether it has no state of its own that its functions read."""
    return not is_users(name) and package(name) in _PURE_MODULES | {"numpy", "scipy"}


def is_immutable(x: Any) -> bool:
    """Whether it has no state, and no code of the user's that a trace would have to follow."""
    kind = type(x)
    if kind in ATOMS or kind is object:
        return True
    if kind is slice:
        return all(map(is_immutable, (x.start, x.stop, x.step)))
    if isinstance(x, tuple | frozenset):
        return not is_users(kind.__module__) and all(map(is_immutable, x))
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


def are_harmless(names: set[str]) -> bool:
    """Whether code that uses only these names can have no effect through a builtin or a known module."""
    return _IMPURE_NAMES.isdisjoint(names) and not any(map(_DRAWING_NAMES.fullmatch, names))


def can_sample(x: Any) -> bool:
    """Whether it is one of SciPy's distributions, or the class of one."""
    return is_numeric(x) and any(hasattr(x, name) for name in _SAMPLERS)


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
    if _is_named(x) and owner_of(x) is None and x in _PURE_ROUTINES:
        return True
    return (
        is_routine(x)
        and not is_users(module)
        and package(module) in _PURE_MODULES
        and name_of(x) not in _IMPURE_NAMES
    )


def is_plain_class(kind: type) -> bool:
    """Whether it, and the objects that the traced code makes of it, can be used unwatched."""
    if issubclass(kind, BaseException | enum.Enum | int | float | complex | str | bytes):
        return True
    if not is_numeric(kind):
        return is_pure(kind)
    is_random = can_sample(kind) or hasattr(kind, "random")
    return not (is_random or issubclass(kind, _SEEDED) or effect_of(kind, ("now",), {}))


def effect_of(function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Effect | None:
    """That of one call."""
    module, name = home(function), name_of(function)
    if function is np.random.default_rng or (isinstance(function, type) and issubclass(function, _SEEDED)):
        seeds = [*arguments[:1], *(named.get(key) for key in ("seed", "entropy", "key", "bit_generator"))]
        return Effect.DRAW if all(x is None for x in seeds) else None
    if module.startswith("numpy.random") or package(module) in _DRAWING_MODULES:
        return Effect.DRAW
    if _DRAWING_NAMES.fullmatch(name) or (package(module) == "scipy" and _takes_seed(function)):
        return (
            None if is_numeric(function) and any(type(named.get(x)) is int for x in _SEEDS) else Effect.DRAW
        )
    if name in _IMPURE_NAMES or module.startswith(_IMPURE_PACKAGES):
        return Effect.CALL
    if is_numeric(function):  # A datetime64 may be asked for the time.
        return Effect.DRAW if any(type(x) is str and x in ("now", "today") for x in arguments[:1]) else None
    return (
        None
        if is_pure(function) or function is datetime.date or function is datetime.datetime
        else Effect.UNKNOWN
    )


def _takes_seed(function: Any) -> bool:
    try:
        return not inspect.signature(function).parameters.keys().isdisjoint(_SEEDS)
    except (TypeError, ValueError):
        return False


def describe(x: Any) -> str:
    """For a message."""
    if _is_named(x):
        return f"`{getattr(x, '__qualname__', type(x).__name__)}`"
    return f"an object of type {type(x).__name__}"
