"""Copies the user's functions, so that their globals and closures hold stand-ins. NumPy is never patched.

`np.zeros(n)[1:] = x` and `table[x]` use none of NumPy's dispatch protocols, so the arrays and functions in
them have to be ours. All that a function can reach is adapted as it is reached, and each stand-in reports
which of its parts are read.
"""

import abc
import enum
import functools
import inspect
import math
import operator
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Final

import numpy as np

from tensorweld.numpy import proxies, purity, trees
from tensorweld.numpy.array import Traced, is_supported
from tensorweld.numpy.carries import cell_parts
from tensorweld.numpy.conversion import HANDLERS
from tensorweld.numpy.errors import is_asked_by_user, is_users, refuse
from tensorweld.numpy.flow.conversion import converted
from tensorweld.numpy.flow.formatting import with_text_hooks
from tensorweld.numpy.flow.hooks import NOT, identical
from tensorweld.numpy.operators import Operators
from tensorweld.numpy.outer import FEW, Ends, Form, Outer, Source
from tensorweld.numpy.standins import sample, traced_builtins, type_standin
from tensorweld.numpy.trace import note
from tensorweld.numpy.trees import ABSENT, ORIGINAL, original
from tensorweld.numpy.watched import Member, WatchedDict, watching_base

_INDEXED: Final = (np.r_, np.c_, np.mgrid, np.ogrid)
_SINGLE_DISPATCH: Final = vars(functools)["singledispatch"](id).__code__
_LONGEST_LOG: Final = 1000  # A longer list that the function keeps adding to is not copied for each call.
_IDENTITY: Final[dict[Any, Any]] = {
    operator.is_: identical,
    operator.is_not: lambda *pair: NOT[identical(*pair)],
}
# Python and its library keep these in a class, and some they read straight from its dict.
_PYTHONS_OWN: Final = frozenset(
    """__abstractmethods__ __dataclass_params__ __dict__ __doc__ __firstlineno__ __module__ __orig_bases__
    __parameters__ __slotnames__ __slots__ __static_attributes__ __weakref__ _abc_impl""".split()  # noqa: SIM905
)


class Compiled:
    """What `tw.jit` gives. Called from another, it is traced as part of that one."""

    __slots__ = ()
    __wrapped__: Callable[..., Any]


class Globals(dict[str, Any]):
    """It holds only what the traced code assigns. The rest comes from the real module, as it is read."""

    def __init__(self, rebinder: "Rebinder", source: Source) -> None:
        self.real, self._rebinder, self.source = source.real, rebinder, source
        super().__init__({k: self.real[k] for k in ("__name__", "__package__", "__spec__") if k in self.real})
        self["__builtins__"] = rebinder.builtins

    def __missing__(self, name: str) -> Any:
        if (found := self._rebinder.member(self.source, name)) is ABSENT:
            raise KeyError(name)
        return found

    def preload(self, code: types.CodeType) -> None:
        """The body of a class looks its globals up without `__missing__`."""
        if not code.co_flags & inspect.CO_OPTIMIZED:
            self.update({name: self[name] for name in code.co_names if name in self.real})
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                self.preload(inner)


class _Namespace(MutableMapping[str, Any]):
    """What `globals()` or `vars(module)` gives."""

    def __init__(self, scope: Globals) -> None:
        self._scope = scope

    def __getitem__(self, name: str) -> Any:
        return self._scope[name]

    def __setitem__(self, name: str, x: Any) -> None:
        self._scope[name] = x

    def __delitem__(self, name: str) -> None:
        raise refuse("a global cannot be deleted in a compiled function", "delete it outside")

    def __iter__(self) -> Iterator[str]:
        self._scope.source.is_whole = True
        return iter([*{**self._scope.real, **self._scope}])

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Rebinder:
    """Serves one trace. `argument` gives the tree and the stand-in of an object that was passed in."""

    def __init__(self, outer: Outer, argument: Callable[[Any], tuple[trees.Tree, Any] | None]) -> None:
        self.outer, self._argument = outer, argument
        self.builtins = traced_builtins(self.adapt, self._look_up) | {
            "globals": lambda: _namespace(sys._getframe(1).f_globals),
            "__import__": self._import,
        }
        self.is_closed = False
        self._sources: dict[int, Source] = {}
        self._classes = Classes(self)
        self._globals: dict[int, Globals] = {}

    def close(self) -> None:
        """From now on, a function that has outlived the trace sees the real globals and class attributes."""
        self.is_closed, self._argument = True, lambda x: None
        self._sources.clear()

    def adapt(self, x: Any) -> Any:
        """The stand-in for an object that is the same one in every call that the trace serves."""
        if type(x) in purity.ATOMS:
            return x
        source = self._reach(x, None, getattr(x, "__name__", "") if inspect.isfunction(x) else "")
        if source is not None:
            self.outer.roots.append(source)
        return source.standin if source else x

    def member(self, source: Source, name: str) -> Any:
        """The stand-in for a global or a class attribute, or ABSENT."""
        if self.is_closed:
            return source.real.get(name, ABSENT)
        source.read[name] = None
        if name not in source.given and name in source.real:
            self.part(source, name, source.real[name])
        return source.given.get(name, ABSENT)

    def part(self, source: Source, key: Any, x: Any, is_few: bool = True) -> Any:
        source.before[key] = x
        if type(x) in purity.ATOMS or isinstance(x, np.number):
            part = self.outer.number(x, source, key) if is_few else None
        else:
            part = self._reach(x, source, key)
        if part is not None:
            source.parts[key] = part
        source.given[self.adapt(key)] = made = part.standin if part else x
        return made

    def _reach(self, x: Any, parent: Source | None, key: Any) -> Source | None:
        """None for what stands for itself, and has no parts to follow."""
        if id(x) in self._sources:
            return self._sources[id(x)]
        if self.is_closed or isinstance(x, Operators | trees.Proxy) or self.outer.place(x) is not None:
            return None
        if isinstance(x, enum.Enum):
            self.adapt(type(x))  # Its methods and attributes may change.
        if type(x) is not tuple and purity.is_immutable(x):
            return None
        source = self.outer.source(x, parent, key)
        # A cycle must find a stand-in that already exists, as that of a function or a mutable object does.
        if trees.is_mutable(type(x)) and not isinstance(x, Compiled):
            self._sources[id(x)] = source
        if found := self._argument(x):
            source.form, (source.tree, source.standin) = Form.ARGUMENT, found
            self.outer.merge(source)
        else:
            self.outer.stand(source, x, self._adapted(x, source))
        return source

    def _adapted(self, x: Any, source: Source) -> Any:
        if type(x) in (np.ndarray, np.memmap) and is_supported(x.dtype):
            return self.outer.array(source)
        if isinstance(x, types.ModuleType):
            return self._module(x)
        if isinstance(x, type) and x.__name__ == "prange" and x.__module__.startswith("numba."):
            return type_standin(range)
        if isinstance(x, type):
            return self._classes.standin(x, source)
        if isinstance(x, Compiled):
            return self._implied(source, x.__wrapped__)
        if isinstance(x, types.FunctionType) and x.__code__ is _SINGLE_DISPATCH:
            return self._single_dispatch(vars(x)["dispatch"])
        if isinstance(x, types.FunctionType) and _is_traced_into(x):
            return x if isinstance(x.__globals__, Globals) else self._function(x, source)
        if isinstance(x, staticmethod | classmethod):
            return type(x)(self._implied(source, x.__func__))
        if type(x) is property:
            return property(*(self._implied(source, each) for each in (x.fget, x.fset, x.fdel)))
        if type(x) is functools.cached_property:
            made = functools.cached_property(self._implied(source, x.func))
            made.attrname = x.attrname
            return made
        return self._container(x, source) if self._is_container(x, source) else self._proxy(x)

    def _implied(self, source: Source, x: Any) -> Any:
        if (part := self._reach(x, None, source.path)) is not None:
            source.implied.append(part)
        return part.standin if part else x

    def _proxy(self, x: Any) -> Any:
        if (special := proxies.special(x)) is not None:
            return special
        if any(x is each for each in _INDEXED) or (purity.is_numeric(x) and purity.is_routine(x)):
            return proxies.Remote(x)
        if purity.is_numeric(x) and purity.owner_of(x) is purity.owner_of(np.random.rand):
            return proxies.Remote(x)
        if not purity.is_pure(x):
            return proxies.foreign(x)
        is_math = getattr(x, "__self__", None) is math and x in HANDLERS
        return proxies.Remote(x) if is_math else _IDENTITY.get(x, x)

    def recall(self, ask: Callable[[], Any]) -> Any:
        """The answer of a call that the guards will make again."""
        source = self.outer.source(ask, None, getattr(getattr(ask, "func", ask), "__name__", ""), Form.CALL)
        source.is_whole = True
        self.outer.roots.append(source)
        return self.part(source, "result", ask())

    def _single_dispatch(self, choose: Callable[[type], Any]) -> Any:
        def dispatched(x: Any, /, *given: Any, **named: Any) -> Any:
            return vars(dispatched)["dispatch"](trees.kind_of(sample(original(x))))(x, *given, **named)

        vars(dispatched)["dispatch"] = lambda kind: self.recall(functools.partial(choose, original(kind)))
        return dispatched

    def _import(self, *arguments: Any, **named: Any) -> Any:
        module = __import__(*arguments, **named)
        if self.is_closed or purity.is_known_module(module.__name__):
            return self.adapt(module)
        return self.recall(functools.partial(sys.modules.get, module.__name__, module))

    def _module(self, module: types.ModuleType) -> Any:
        scope, is_known = self.globals_for(vars(module)), purity.is_known_module(module.__name__)

        def find(_: Any, name: str) -> Any:
            if name in scope or name in scope.real:
                return scope[name]
            if not is_known and not name.startswith("__"):
                self.member(scope.source, name)
                if "__getattr__" in scope.real:
                    note(purity.Effect.READ, module)
            return self.adapt(getattr(module, name))

        members = {
            "__getattr__": find,
            "__setattr__": lambda _, name, x: scope.__setitem__(name, x),
            "__dict__": property(lambda _: _Namespace(scope)),
            "__dir__": lambda _: list(_Namespace(scope)),
        }
        return type("module", (types.ModuleType,), members)(module.__name__)

    def globals_for(self, real: dict[str, Any]) -> Globals:
        if id(real) not in self._globals:
            self._sources[id(real)] = source = self.outer.source(real, None, "", Form.NAMESPACE)
            self._globals[id(real)] = made = Globals(self, source)
            self.outer.roots.append(source)
            self.outer.stand(source, real, _Namespace(made))
            source.ends = Ends(
                lambda: real,
                lambda: self.overlaid(source, {k: x for k, x in made.items() if k[:2] != "__"}),
                functools.partial(trees.update, real),
                functools.partial(trees.update, made),
            )
        return self._globals[id(real)]

    def overlaid(self, source: Source, assigned: Mapping[str, Any]) -> dict[str, Any]:
        """Assigning what is already there changes nothing, but only while it is there."""
        for name in assigned:
            self.member(source, name)
        return {name: x for name, x in {**source.given, **assigned}.items() if x is not ABSENT}

    def _function(self, function: types.FunctionType, source: Source) -> types.FunctionType:
        code, scope = converted(with_text_hooks(function.__code__)), function.__globals__
        cells = list(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # `super()` must find the class that the method was written in.
        own = {name: self._cell(cell, name) for name, cell in cells if name != "__class__"}
        closure = tuple(own[name].standin if name in own else cell for name, cell in cells)
        scope = self.globals_for(scope) if is_users(scope.get("__name__")) else scope
        made = types.FunctionType(code, scope, function.__name__, None, closure)
        self.outer.stand(source, function, made)
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            setattr(made, name, self.part(source, name, getattr(function, name)))
        source.before["__code__"] = function.__code__  # IPython's autoreload replaces it.
        source.read.update((name, None) for name, x in source.before.items() if x)
        for part in source.parts.values():  # Python reads these without asking their stand-ins.
            part.is_whole = True
        if isinstance(scope, Globals):
            scope.preload(code)
        source.implied += own.values()
        for cell in own.values():
            self._fill(cell)
        return made

    def _cell(self, real: types.CellType, name: str) -> Source:
        if id(real) not in self._sources:
            self._sources[id(real)] = source = self.outer.source(real, None, name)
            source.standin = types.CellType()
        return self._sources[id(real)]

    def _fill(self, source: Source) -> None:
        if source.ends is None:
            source.ends, source.is_whole = Ends.of(source.real, source.standin, cell_parts, _set_cell), True
            for key, x in cell_parts(source.real).items():
                source.standin.cell_contents = self.part(source, key, x)

    def _look_up(self, x: Any, name: str) -> None:
        """A function's attributes have no hook of their own."""
        if type(x) is types.FunctionType:
            self.outer.touch(x, "__dict__")

    def _is_container(self, x: Any, source: Source) -> bool:
        kind, history = type(x), self.outer.history
        if kind is list and len(x) > _LONGEST_LOG and history and source.path in history.changing:
            return False
        if kind is types.MethodType:
            return isinstance(x.__func__, Compiled) or (
                inspect.isfunction(x.__func__)
                and (_is_traced_into(x.__func__) or trees.is_record(type(x.__self__)))
            )
        if trees.is_record(kind):
            return trees.derives(self.adapt(kind), kind)
        return kind in (set, frozenset) or trees.parts(x) is not None

    def _container(self, x: Any, source: Source) -> Any:
        source.form, kind = Form.PARTS, self.adapt(type(x))
        is_mutable = trees.is_mutable(kind) and kind is not frozenset
        is_watched = kind is dict or (trees.is_record(kind) and not _has_own_getattribute(type(x)))
        source.is_whole = not is_watched
        made: Any = None
        if is_mutable:
            made = WatchedDict.watched(self.outer) if kind is dict else trees.blank(kind)
            self.outer.track(source, made)
        if kind is defaultdict:
            made.default_factory = self._implied(source, x.default_factory)
        items = trees.items(x)
        values = [self.part(source, key, part, len(items) <= FEW) for key, part in items.items()]
        if is_mutable:
            with self.outer.unheard():
                trees.refill(made, tuple(source.given), values)
            return made
        if kind is type(x) and all(map(operator.is_, values, items.values())):
            return x
        made = frozenset(values) if kind is frozenset else trees.assemble(kind, values)
        if kind is functools.partial:
            vars(made).update(vars(x))  # Such as the name that `update_wrapper` gave it.
        return made


def _is_traced_into(function: types.FunctionType) -> bool:
    """The user's own, or a pure library's wrapper for one, as `contextlib.contextmanager` makes."""
    module = str(function.__globals__.get("__name__"))
    return is_users(module) or (is_users(function.__module__) and purity.is_known_module(module))


def _has_own_getattribute(kind: type) -> bool:
    return any(inspect.isfunction(vars(base).get("__getattribute__")) for base in kind.__mro__)


def _set_cell(cell: types.CellType, new: Mapping[str, Any]) -> None:
    if new["cell_contents"] is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = new["cell_contents"]


def _namespace(scope: dict[str, Any]) -> Any:
    return _Namespace(scope) if isinstance(scope, Globals) else proxies.foreign(scope)


class Classes:
    """Stand-ins for the user's classes: subclasses whose members are adapted when they are first used."""

    def __init__(self, rebinder: Rebinder) -> None:
        self._rebinder, self._outer = rebinder, rebinder.outer
        self._namespaces: dict[type, Source] = {}
        self._metaclasses: dict[type, type] = {}
        self._pinned: set[Source] = set()

    def standin(self, kind: type, source: Source) -> Any:
        """Each base has one too, just before it in the order of lookup."""
        is_users_own = is_users(kind.__module__)
        if ORIGINAL in vars(kind):
            return kind
        if is_users_own and issubclass(kind, type):
            return self._metaclass(kind)
        if is_users_own and issubclass(kind, enum.Enum | BaseException):
            self._pin_class(kind)
            return kind
        if not trees.is_namespace(kind) and not (
            is_users_own and (trees.is_record(kind) or trees.is_named_tuple(kind))
        ):
            return type_standin(kind)
        adapted = [(base, self._rebinder.adapt(base)) for base in kind.__bases__]
        bases = [made for base, made in adapted if made is not base and trees.derives(made, base)]
        watching, metaclass = watching_base(kind, self._outer), self._metaclass(type(kind))
        # The user's metaclass is not called: it might register the stand-in.
        new: Any = (abc.ABCMeta if issubclass(metaclass, abc.ABCMeta) else type).__new__
        try:
            made = new(
                metaclass, kind.__name__, (watching, kind, *bases), self._body(kind) | {"__slots__": ()}
            )
        except TypeError:  # It forbids subclasses. Its methods then see NumPy itself.
            return type_standin(kind)
        for each in made, watching:  # So that the class's own show through.
            type.__delattr__(each, "__slots__")
        self._outer.stand(source, kind, made)
        if is_users_own:
            self._watch(kind, made)
        if hasattr(kind, "__del__"):
            type.__setattr__(made, "__del__", lambda self: None)
        return made

    def _body(self, kind: type) -> dict[str, Any]:
        names = "__module__", "__qualname__", "__doc__"
        return {name: getattr(kind, name) for name in names} | {ORIGINAL: kind}

    def _metaclass(self, kind: type) -> type:
        if kind not in self._metaclasses:
            bases = [self._metaclass(base) for base in kind.__bases__ if issubclass(base, type)]
            body = self._body(kind) | (self._reflection() if kind is type else {})
            self._metaclasses[kind] = made = type(kind.__name__, (kind, *bases), body)
            if is_users(kind.__module__):
                self._watch(kind, made)
        return self._metaclasses[kind]

    def _reflection(self) -> dict[str, Any]:
        """What a class says about itself must not show that it is a stand-in."""

        def get(cls: type, name: str) -> Any:
            if name == "__dict__" and is_asked_by_user() and (source := self._namespaces.get(original(cls))):
                real = source.real.items()
                return {k: self._rebinder.member(source, k) if _is_member(k, x) else x for k, x in real}
            if name in ("__mro__", "__bases__") and is_asked_by_user() and original(cls) is not cls:
                return tuple(map(self._rebinder.adapt, getattr(original(cls), name)))
            return type.__getattribute__(cls, name)

        def subclasses(cls: type) -> Any:
            real = original(cls)
            if real is cls or not is_asked_by_user():
                return type.__subclasses__(cls)
            return self._rebinder.recall(lambda: [x for x in type.__subclasses__(real) if original(x) is x])

        return {"__getattribute__": get, "__subclasses__": subclasses}

    def _namespace(self, kind: type) -> Source:
        if kind not in self._namespaces:
            self._namespaces[kind] = source = self._outer.source(
                vars(kind), None, kind.__name__, Form.NAMESPACE
            )
            source.is_whole = True  # Only its size is guarded, which shows a member that is added.
            self._outer.roots.append(source)
        return self._namespaces[kind]

    def _watch(self, kind: type, made: type) -> None:
        source, member = self._namespace(kind), self._rebinder.member
        members = {
            name: Member.of(name, x, functools.partial(member, source, name))
            for name, x in vars(kind).items()
            if _is_member(name, x)
            and not isinstance(inspect.getattr_static(type(kind), name, None), property)
        }
        _set_attributes(made, members)

        def now() -> dict[str, Any]:
            held = dict.fromkeys(members, ABSENT) | dict(vars(made))
            own = {k: x for k, x in held.items() if k[:2] != "__" and k not in (ORIGINAL, "_abc_impl")}
            return self._rebinder.overlaid(
                source, {k: x for k, x in own.items() if x is not members.get(k, own)}
            )

        assign, show = (functools.partial(_set_attributes, each) for each in (kind, made))
        source.ends = Ends(lambda: source.real, now, assign, show)

    def _pin_class(self, kind: Any) -> None:
        """An enum or an exception is used as it is. So all that its code could reach is guarded, or counts as
        an effect.
        """
        for base in (base for base in kind.__mro__ if is_users(base.__module__)):
            source = self._namespace(base)
            for name, x in vars(base).items():
                is_internal = name[0] == name[-1] == "_" and not inspect.isroutine(x)
                if _is_member(name, x) and not is_internal and not isinstance(x, enum.property | enum.Enum):
                    self._pin_member(source, name)
        if issubclass(kind, enum.Enum):
            for each in kind:
                own = vars(each).keys() - {"_name_", "_value_", "__objclass__", "_sort_order_", "_inverted_"}
                if own or not purity.is_immutable(each.value):
                    self._rebinder.adapt(vars(each))
                    self._pin(self._outer.roots[-1])

    def _pin_member(self, namespace: Source, name: str) -> None:
        self._rebinder.member(namespace, name)
        if name in namespace.parts:
            self._pin(namespace.parts[name])

    def _pin(self, source: Source) -> None:
        if source in self._pinned:
            return
        self._pinned.add(source)
        real, standin = source.real, source.standin
        source.is_whole |= source.form is Form.PARTS
        if isinstance(standin, Traced) and standin.buffer.outside:
            standin.buffer.outside.was_seen = True
            standin.buffer.outside.reads.add(standin.layout)
        elif inspect.isfunction(real) and inspect.isfunction(standin) and is_users(real.__module__):
            names = set(_names(real.__code__))
            if not purity.are_harmless(names):
                note(purity.Effect.READ, real)
            for name in sorted(names & real.__globals__.keys()):
                self._pin_member(self._rebinder.globals_for(real.__globals__).source, name)
        elif isinstance(standin, proxies.Foreign | Traced) or _is_opaque(real):
            note(purity.Effect.READ, real)
        for part in (*source.parts.values(), *source.implied):
            self._pin(part)


def _is_opaque(x: Any) -> bool:
    """Whether code that is not traced could reach more through it than its parts."""
    if inspect.ismodule(x):
        return not purity.is_known_module(x.__name__)
    kind = x if isinstance(x, type) else type(x)
    is_followed = issubclass(kind, enum.Enum | BaseException)
    return (is_users(kind.__module__) and not is_followed) or (
        callable(x) and not is_followed and purity.is_numeric(x) and purity.effect_of(x, (), {}) is not None
    )


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _set_attributes(kind: type, new: Mapping[str, Any]) -> None:
    for name, x in new.items():
        type.__delattr__(kind, name) if x is ABSENT else type.__setattr__(kind, name, x)


def _is_member(name: str, x: Any) -> bool:
    is_slot = type(x).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter")
    return not is_slot and name not in _PYTHONS_OWN and not (name.startswith("__") and x is None)
