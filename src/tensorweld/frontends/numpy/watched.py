"""Stand-ins for the user's dicts, objects and classes, which report each part that is read.

A trace is then good for a call in which other parts have changed, such as a history beside the weights.
"""

import types
from collections.abc import Callable
from typing import Any, Final

from tensorweld.frontends.numpy.outer import Outer
from tensorweld.frontends.numpy.purity import ATOMS, has_identity
from tensorweld.frontends.numpy.trees import ORIGINAL, original

_BY_KEY: Final = "__contains__ __delitem__ __getitem__ __setitem__ get pop setdefault"
_AS_A_WHOLE: Final = """__eq__ __ior__ __iter__ __len__ __ne__ __or__ __repr__ __reversed__ __ror__ clear
copy items keys popitem update values"""
_ALL_ATTRIBUTES: Final = frozenset({"__dict__", "__getstate__", "__reduce__", "__reduce_ex__"})


class WatchedDict(dict[Any, Any]):
    __slots__ = ("_outer",)
    _outer: Outer

    @staticmethod
    def watched(outer: Outer) -> "WatchedDict":
        made = WatchedDict()
        made._outer = outer
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


def _watched_method(name: str, is_by_key: bool) -> Callable[..., Any]:
    method = getattr(dict, name)

    def watched(self: WatchedDict, /, *arguments: Any, **named: Any) -> Any:
        if outer := getattr(self, "_outer", None):
            # Only a plain key means the same to the real dict.
            outer.touch(self, *(key for key in arguments[:is_by_key] if type(key) in ATOMS))
            for other in arguments if name in ("__eq__", "__ne__") else ():
                outer.touch(other)
        return method(self, *arguments, **named)

    return watched


setattr(WatchedDict, ORIGINAL, dict)
for _name in _BY_KEY.split() + _AS_A_WHOLE.split():
    setattr(WatchedDict, _name, _watched_method(_name, _name in _BY_KEY.split()))


def watching_base(kind: type, outer: Outer) -> type:
    """The first base of the stand-in for a class."""

    def touch(x: Any, name: str) -> None:
        if name in _ALL_ATTRIBUTES:
            outer.touch(x)
        elif not name.startswith("__") or not name.endswith("__"):
            outer.touch(x, name)

    class Watching:
        __slots__ = ()
        __module__ = kind.__module__

        def __init_subclass__(cls, **named: Any) -> None:
            if ORIGINAL not in vars(cls):  # A stand-in stays out of a user's registry of subclasses.
                super().__init_subclass__(**named)

        def __getattribute__(self, name: str) -> Any:
            touch(self, name)
            return super().__getattribute__(name)

        def __setattr__(self, name: str, value: Any) -> None:
            touch(self, name)
            if name == "__dict__":  # Python will read it unseen.
                outer.touch(value)
            super().__setattr__(name, value)

        def __eq__(self, other: object) -> Any:
            if has_identity(original(type(self))):
                return outer.identical(self, other) or NotImplemented
            if isinstance(self, types.SimpleNamespace):  # Its methods read the attributes unseen.
                outer.touch(self)
                outer.touch(other)
            return super().__eq__(other)

        def __hash__(self) -> int:
            real = original(type(self)).__hash__
            if real is None:
                raise TypeError(f"unhashable type: {type(self).__name__!r}")
            return outer.hash(self) if real is object.__hash__ else super().__hash__()

        def __repr__(self) -> str:
            outer.touch(self)
            return super().__repr__()

    return Watching


class Member:
    """A method or attribute of the stand-in for a class. `find` adapts it, and notes that it was used."""

    def __init__(self, name: str, find: Callable[[], Any]) -> None:
        self._name, self._find = name, find

    @staticmethod
    def of(name: str, real: Any, find: Callable[[], Any]) -> "Member":
        return (_DataMember if hasattr(type(real), "__set__") else Member)(name, find)

    def __get__(self, instance: Any, owner: type) -> Any:
        member = self._find()
        if bind := getattr(type(member), "__get__", None):
            return bind(member, instance, owner)
        if isinstance(self, _DataMember) and instance is not None:  # It only checks what is assigned.
            return getattr(instance, "__dict__", {}).get(self._name, member)
        return member


class _DataMember(Member):
    def __set__(self, instance: Any, value: Any) -> None:
        self._find().__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        self._find().__delete__(instance)
