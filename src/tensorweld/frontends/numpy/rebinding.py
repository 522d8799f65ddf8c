"""Copies the user's functions, so that their globals and closures hold stand-ins. NumPy is never patched.

`np.zeros(n)[1:] = x` and `table[x]` use none of NumPy's dispatch protocols, so the arrays and functions
in them have to be ours. All that a function can reach is adapted as it is reached.
"""

import contextlib
import functools
import inspect
import math
import types
import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any, Final

import numpy as np

from tensorweld.frontends.numpy import dispatch, trees
from tensorweld.frontends.numpy.array import Traced, adopted
from tensorweld.frontends.numpy.conversion import is_symbolic, within
from tensorweld.frontends.numpy.errors import is_users
from tensorweld.frontends.numpy.escapes import assigned_outside, settle
from tensorweld.frontends.numpy.operators import Operators
from tensorweld.frontends.numpy.standins import (
    GENERATORS,
    ORIGINAL,
    Remote,
    original,
    sample,
    traced_builtins,
    type_standin,
)

# The function behind each of `tw.jit`'s. Called from another, it is traced as part of that one.
JITTED: Final[weakref.WeakKeyDictionary[Any, Any]] = weakref.WeakKeyDictionary()
_NUMERIC: Final = ("numpy", "scipy")
_INDEXED: Final = (np.r_, np.c_, np.mgrid, np.ogrid)
_ATOMS: Final = frozenset({int, float, complex, bool, str, bytes, type(None)})
_SINGLE_DISPATCH: Final = vars(functools)["singledispatch"](id).__code__


class _Globals(dict[str, Any]):
    def __init__(self, rebinder: "Rebinder", real: dict[str, Any]) -> None:
        super().__init__(
            {name: real[name] for name in ("__name__", "__package__", "__spec__") if name in real}
        )
        self["__builtins__"] = rebinder.builtins
        self.real, self._adapt = real, rebinder.adapt

    def __missing__(self, name: str) -> Any:
        return self._adapt(self.real[name])

    def preload(self, code: types.CodeType) -> None:
        """The body of a class looks its globals up without `__missing__`."""
        if not code.co_flags & inspect.CO_OPTIMIZED:
            self.update({name: self[name] for name in code.co_names if name in self.real})
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                self.preload(inner)

    def assigned(self) -> dict[str, Any]:
        names = (name for name in list(self) if not name.startswith("__"))
        return {
            name: self[name]
            for name in names
            if name not in self.real or self[name] is not self.__missing__(name)
        }


class _Module(types.ModuleType):
    def __init__(self, rebinder: "Rebinder", real: types.ModuleType) -> None:
        super().__init__(real.__name__)
        vars(self)["__getattr__"] = lambda name: rebinder.member(real, name)


def _unannounced(module: str) -> type:
    """A first base, which hides a stand-in from the `__init_subclass__` that keeps a user's registry."""

    class Unannounced:
        __slots__ = ()
        __module__ = module  # It counts as the user's.

        def __init_subclass__(cls, **named: Any) -> None:
            if ORIGINAL not in vars(cls):
                super().__init_subclass__(**named)

    return Unannounced


def _package(x: Any) -> str:
    return str(getattr(x, "__module__", None) or type(x).__module__).partition(".")[0]


class Rebinder:
    """Serves one trace."""

    def __init__(self, passed: Container[int]) -> None:
        """`passed` has the ids of objects in the arguments. Each call repeats what is assigned to them."""
        self._passed = passed
        self.builtins = traced_builtins(self.adapt)
        self._made: dict[int, tuple[Any, Any]] = {}  # The original, which must stay alive, and its stand-in.
        self._originals: dict[int, Any] = {}
        self._globals: dict[int, _Globals] = {}
        self._closings: list[Callable[[], None]] = []

    def adapt(self, x: Any) -> Any:
        if type(x) in _ATOMS or id(x) in self._originals or isinstance(x, Operators | Remote | np.generic):
            return x
        if id(x) not in self._made:
            self._note(x, self._adapted(x))
        return self._made[id(x)][1]

    def restore(self, x: Any) -> Any:
        return self._originals.get(id(x), original(x))

    def member(self, module: types.ModuleType, name: str) -> Any:
        if is_users(module.__name__) and name in (copy := self._globals_for(vars(module))):
            return copy[name]
        return self.adapt(getattr(module, name))

    def _note(self, x: Any, made: Any) -> Any:
        self._made[id(x)] = x, made
        if made is not x:
            self._originals.setdefault(id(made), x)
        return made

    def _adapted(self, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return adopted(np.asarray(x), is_outside=True) if type(x) in (np.ndarray, np.memmap) else x
        if isinstance(x, types.ModuleType):
            return self._module(x)
        if isinstance(x, type):
            return self._class(x)
        if isinstance(x, types.FunctionType) and x in JITTED:
            return self.adapt(JITTED[x])
        if isinstance(x, types.FunctionType) and x.__code__ is _SINGLE_DISPATCH:
            choose = vars(x)["dispatch"]
            return lambda *given, **named: self.adapt(choose(type(sample(given[0]))))(*given, **named)
        if isinstance(x, types.FunctionType) and (
            is_users(x.__globals__.get("__name__")) or is_users(x.__module__)
        ):
            return x if isinstance(x.__globals__, _Globals) else self._function(x)
        if isinstance(x, GENERATORS) or any(x is each for each in _INDEXED):
            return Remote(x, is_random=isinstance(x, GENERATORS))
        if callable(x) and self._is_numeric(x):
            return Remote(x)
        if isinstance(x, staticmethod | classmethod):
            return type(x)(self.adapt(x.__func__))
        if isinstance(x, property):
            return property(*map(self.adapt, (x.fget, x.fset, x.fdel)))
        if isinstance(x, functools.cached_property):
            made = functools.cached_property(self.adapt(x.func))
            made.attrname = x.attrname
            return made
        return self._container(x)

    def _is_numeric(self, x: Any) -> bool:
        owner = getattr(x, "__self__", None) if isinstance(x, types.BuiltinFunctionType) else None
        if owner is math:
            return dispatch.has_handler(x)
        is_cached = (
            isinstance(x, functools._lru_cache_wrapper)
            and "." not in x.__wrapped__.__qualname__.split(">.")[-1]
        )
        is_numeric = (
            isinstance(x, np.ufunc) or isinstance(owner, (np.ufunc, *GENERATORS)) or _package(x) in _NUMERIC
        )
        return is_cached or (is_numeric and not isinstance(x, np.errstate | np.poly1d))

    def _module(self, module: types.ModuleType) -> Any:
        name = module.__name__
        if module is not math and not is_users(name) and name.partition(".")[0] not in _NUMERIC:
            return module
        made = _Module(self, module)
        self._watch(lambda: dict(vars(made)), functools.partial(setattr, module))
        return made

    def _globals_for(self, real: dict[str, Any]) -> _Globals:
        if id(real) not in self._globals:
            self._globals[id(real)] = made = _Globals(self, real)
            self._watch(made.assigned, real.__setitem__)
        return self._globals[id(real)]

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        code, scope = function.__code__, function.__globals__
        cells = list(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # `super()` must find the class that the method was written in.
        unfilled = [
            (name, cell) for name, cell in cells if name != "__class__" and id(cell) not in self._made
        ]
        for _, cell in unfilled:
            self._note(cell, types.CellType())
        closure = tuple(cell if name == "__class__" else self._made[id(cell)][1] for name, cell in cells)
        scope = self._globals_for(scope) if is_users(scope.get("__name__")) else scope
        made: types.FunctionType = self._note(
            function, types.FunctionType(code, scope, function.__name__, None, closure)
        )
        made.__defaults__, made.__kwdefaults__ = (
            self.adapt(function.__defaults__),
            self.adapt(function.__kwdefaults__),
        )
        made.__dict__ = function.__dict__
        if isinstance(scope, _Globals):
            scope.preload(code)
        for name, cell in unfilled:
            self._fill(name, cell, self._made[id(cell)][1])
        return made

    def _fill(self, name: str, real: types.CellType, made: types.CellType) -> None:
        def contents(cell: types.CellType) -> dict[str, Any]:
            with contextlib.suppress(ValueError):  # It is empty.
                return {name: cell.cell_contents}
            return {}

        for value in contents(real).values():
            made.cell_contents = self.adapt(value)
        self._watch(lambda: contents(made), lambda _, value: setattr(real, "cell_contents", value))

    def _class(self, kind: type) -> Any:
        """A subclass with adapted methods. Each base has one too, just before it in the order of lookup."""
        is_ours = is_users(kind.__module__) and ORIGINAL not in vars(kind)
        if not is_ours or not (trees.is_record(kind) or trees.is_named_tuple(kind)):
            return type_standin(kind) if _package(kind) in ("builtins", "numpy", "ml_dtypes") else kind
        bases = [self.adapt(base) for base in kind.__bases__ if self.adapt(base) is not base]
        body = {
            "__slots__": (),
            "__module__": kind.__module__,
            "__qualname__": kind.__qualname__,
            ORIGINAL: kind,
        }
        try:
            made = self._note(
                kind, type(kind)(kind.__name__, (_unannounced(kind.__module__), kind, *bases), body)
            )
        except TypeError:  # It forbids subclasses. Its methods then see NumPy itself.
            return kind
        for name, member in list(vars(kind).items()):
            is_method = isinstance(member, types.FunctionType | staticmethod | classmethod)
            if (is_method or not name.startswith("__")) and (adapted := self.adapt(member)) is not member:
                setattr(made, name, adapted)
        if hasattr(kind, "__del__"):
            made.__del__ = lambda self: None
        self._watch(
            lambda: {k: v for k, v in vars(made).items() if k[:2] != "__"}, functools.partial(setattr, kind)
        )
        return made

    def _container(self, x: Any) -> Any:
        """A list or dict that holds nothing to adapt stays itself."""
        found = trees.parts(x)
        if found is None:
            return x
        (keys, values), kind = found, self.adapt(type(x))
        made = (
            self._note(
                x, trees.blank(kind, getattr(x, "default_factory", None) if isinstance(x, dict) else None)
            )
            if trees.is_mutable(kind)
            else None
        )
        adapted = [self.adapt(value) for value in values]
        if id(x) in self._passed:
            return made
        if kind is type(x) and all(a is b for a, b in zip(adapted, values, strict=True)):
            self._originals.pop(id(made), None)
            if made is not None:
                self._closings.append(functools.partial(settle, x, keys, values))
            return x
        if made is None:
            return trees.assemble(kind, adapted)
        trees.refill(made, keys, adapted)

        def put(key: Any, value: Any) -> None:
            items = dict(zip(*trees.parts(x) or ((), ()), strict=True)) | {key: value}
            trees.refill(x, tuple(items), list(items.values()))

        self._watch(lambda: dict(zip(*trees.parts(made) or ((), ()), strict=True)), put)
        return made

    def _watch(self, look: Callable[[], Mapping[Any, Any]], put: Callable[[Any, Any], None]) -> None:
        """What the function assigns outside itself is assigned once, as by a call. Arrays cannot be."""
        before = look()

        def close() -> None:
            for key, value in look().items():
                if key in before and before[key] is value:
                    continue
                if not any(isinstance(each, Operators) for each in within(value)):
                    put(key, self.restore(value))
                elif is_symbolic(value) or isinstance(before.get(key), Traced) or self._is_global_array(key):
                    raise assigned_outside(repr(key))

        self._closings.append(close)

    def _is_global_array(self, name: Any) -> bool:
        return any(
            name in each and isinstance(each.real.get(name), np.ndarray) for each in self._globals.values()
        )

    def close(self) -> None:
        for close in self._closings:
            close()
