"""Stand-ins for the user's dicts, objects and classes, which report each part that is read.

A trace is then good for a call in which other parts have changed, such as a history beside the weights.
"""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.numpy import trees
from tensorweld.numpy.array import Traced
from tensorweld.numpy.errors import refuse, users_line
from tensorweld.numpy.operators import Operators
from tensorweld.numpy.outer import Form, Outer, Source, outer_of
from tensorweld.numpy.purity import ATOMS, has_identity
from tensorweld.numpy.trace import active
from tensorweld.numpy.trees import ABSENT, ORIGINAL, original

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


# Keeps the real objects outside a function in step with their stand-ins.
#
# What the traced code assigns reaches them when it returns, and before it runs code that is not traced. What
# that code changes is then read again.


def realised(x: Any, place: str) -> Any:
    """The real thing for a value that is about to outlive the trace."""
    outer = outer_of(active())

    def leaf(each: Any) -> Any:
        if outer.place(each) is not None or not isinstance(each, Operators):
            return outer.real(each)
        if not (isinstance(each, Traced) and each.is_knowable):
            raise refuse(
                f"the function assigns an array to {place}, which lives outside it",
                "return the array, or keep it in an object, list or dict that is an argument",
            )
        if each.is_python_writable and each.is_concrete:
            return outer.escape(each)
        value = each.known("")
        return value.copy() if isinstance(value, np.ndarray) else value

    flattener = trees.Flattener(lambda each: isinstance(each, Operators) or outer.place(each) is not None)
    tree = flattener.flatten(x)
    active().formatter.refuse_within(flattener.statics.values())
    made: dict[trees.Branch, Any] = {}
    result = trees.build(tree, [leaf(each) for each in flattener.leaves], outer.real, made)
    for branch, real in made.items():  # The traced code may go on changing what it has stored.
        if trees.is_mutable(branch.kind):
            source = outer.source(real, None, place.strip("`"), Form.PARTS)
            source.before, source.given = trees.items(real), trees.items(flattener.objects[branch])
            outer.track(source, flattener.objects[branch])
    return result


def write_back(is_last: bool = True) -> None:
    """Unless it is the last time, a holder of a traced array is passed over: that may yet be taken out."""
    trace = active()
    outer, found = outer_of(trace), []
    with outer.unheard():
        for source, writes in outer.writes().items():
            path = source.path if type(source.real) in (list, set) else source.path_of(next(iter(writes)))
            trace.commit(f"an assignment to `{path}`")
            try:
                real = {key: x if x is ABSENT else realised(x, f"`{path}`") for key, x in writes.items()}
            except UnsupportedError:
                if is_last:
                    raise
                continue
            found.append((source, writes, real))
            trace.effect = trace.effect or (f"an assignment to `{path}`", trace.builder.where or users_line())
        for source, writes, real in found:
            _assign(outer, source, writes, real)


def _assign(outer: Outer, source: Source, writes: dict[Any, Any], real: dict[Any, Any]) -> None:
    """Only what was written is assigned, since another thread may have changed the rest."""
    assert source.ends is not None
    real = {outer.real(key): x for key, x in real.items()}
    if type(source.real) is list and min(writes) >= len(source.given):
        source.real.extend(real.values())
    elif source.form is Form.PARTS and list(now := source.ends.now()) != list(_merged(source.given, writes)):
        ordered = _merged(source.before, real)
        trees.refill(source.real, keys := tuple(map(outer.real, now)), [ordered[key] for key in keys])
    else:
        source.ends.assign(real)
    source.given, source.before = _merged(source.given, writes), _merged(source.before, real)
    if source.form is Form.PARTS:
        source.given = dict(source.ends.now())
    if outer.history is not None:
        outer.history.changing.add(source.path)


def _merged(parts: dict[Any, Any], writes: dict[Any, Any]) -> dict[Any, Any]:
    return {key: x for key, x in (parts | writes).items() if x is not ABSENT}


@contextmanager
def untraced_code(adapt: Callable[[Source, Any, Any], Any]) -> Iterator[None]:
    """Around a call that may read or change anything. `adapt` gives the stand-in for a new part."""
    trace = active()
    outer = outer_of(trace)
    if trace.scope is not trace.top:  # A loop body may change nothing.
        yield
        return
    write_back(is_last=False)
    try:
        with outer.unlocked():
            yield
    finally:
        with outer.unheard():
            for source in list(outer.sources):
                if source.ends and not source.writes():
                    _read_again(outer, source, adapt)


def _read_again(outer: Outer, source: Source, adapt: Callable[[Source, Any, Any], Any]) -> None:
    assert source.ends is not None
    live, before = source.ends.live(), source.before
    keys = list(before if source.form is Form.NAMESPACE else {**before, **live})
    changed = [key for key in keys if live.get(key, ABSENT) is not before.get(key, ABSENT)]
    if not changed:
        return
    own = {outer.real(key): key for key in source.given}
    gone = {own[key]: ABSENT for key in changed if key not in live}
    for key in changed:
        if key in live:
            adapt(source, key, live[key])
        else:
            del source.before[key], source.given[own[key]]
    source.ends.show(gone | {key: x for key, x in source.given.items() if outer.real(key) in changed})
