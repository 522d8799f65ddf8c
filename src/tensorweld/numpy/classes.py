"""Stand-ins for the user's classes: subclasses whose members are adapted when they are first used."""

import abc
import enum
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Final

from tensorweld.numpy import proxies, purity, trees
from tensorweld.numpy.array import Traced
from tensorweld.numpy.errors import is_asked_by_user, is_users
from tensorweld.numpy.outer import Ends, Form, Source
from tensorweld.numpy.standins import type_standin
from tensorweld.numpy.trees import ABSENT, ORIGINAL, original
from tensorweld.numpy.watched import Member, watching_base

if TYPE_CHECKING:
    from tensorweld.numpy.rebinding import Rebinder

# Python and its library keep these in a class, and some they read straight from its dict.
_PYTHONS_OWN: Final = frozenset(
    """__abstractmethods__ __dataclass_params__ __dict__ __doc__ __firstlineno__ __module__ __orig_bases__
    __parameters__ __slotnames__ __slots__ __static_attributes__ __weakref__ _abc_impl""".split()  # noqa: SIM905
)


def _is_member(name: str, x: Any) -> bool:
    is_slot = type(x).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter")
    return not is_slot and name not in _PYTHONS_OWN and not (name.startswith("__") and x is None)


class Classes:
    """Serves one trace."""

    def __init__(self, rebinder: "Rebinder") -> None:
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
                proxies.note(purity.Effect.READ, real)
            for name in sorted(names & real.__globals__.keys()):
                self._pin_member(self._rebinder.globals_for(real.__globals__).source, name)
        elif isinstance(standin, proxies.Foreign | Traced) or _is_opaque(real):
            proxies.note(purity.Effect.READ, real)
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
