"""Takes nested tuples, lists, dicts and the user's objects apart, and puts them together again."""

import contextlib
import functools
import inspect
import re
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

from tensorweld.numpy.errors import is_users

Keys: TypeAlias = tuple[Any, ...]
ORIGINAL: Final = "_tensorweld_original"  # The attribute that holds what a stand-in stands for.
ABSENT: Final = object()
_IMMUTABLE_TYPE: Final = 1 << 8  # A flag of classes that are written in C.
_NESTS: Final = (tuple, list, dict, slice)
_DICTS: Final = (dict, OrderedDict, defaultdict)
# By name, so that their modules need not be imported.
_PLAIN_BASES: Final = re.compile(
    r"builtins\.object|types\.SimpleNamespace|abc\.ABC|typing\.(Generic|Protocol)|collections\.abc\.\w+"
    r"|collections\.User(Dict|List)|argparse\.(Namespace|_AttributeHolder)"
    r"|contextlib\.(AbstractContextManager|ContextDecorator)"
)


class Proxy:
    """Stands for a library's function or object."""

    __slots__ = ()


class NumpyProxy(Proxy):
    """Stands for one of NumPy's or SciPy's."""

    __slots__ = ()


def original(x: Any) -> Any:
    """What a proxy, or the stand-in for a class, stands for. Anything else is itself."""
    if issubclass(type(x), Proxy):
        return object.__getattribute__(x, ORIGINAL)
    return vars(x).get(ORIGINAL, x) if issubclass(type(x), type) else x


def kind_of(x: Any) -> type:
    """Its type, which is `dict` for the stand-in for one."""
    kind = type(x)  # Unlike `isinstance`, this asks a stand-in nothing, which is quicker.
    return dict if issubclass(kind, dict) and ORIGINAL in vars(kind) else kind


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Applies the function to all that is in nested arguments or results."""
    if not issubclass(type(x), _NESTS):
        return function(x)
    if kind_of(x) is dict:
        return {key: mapped(function, each) for key, each in x.items()}
    if type(x) is slice:
        return slice(function(x.start), function(x.stop), function(x.step))
    if isinstance(x, list | tuple):
        parts = [mapped(function, each) for each in x]
        if all(new is old for new, old in zip(parts, x, strict=True)):
            return x
        return getattr(x, "_make", list if isinstance(x, list) else tuple)(parts)
    return function(x)


def within(x: Any) -> Iterator[Any]:
    if not issubclass(type(x), _NESTS):
        yield x
    elif type(x) is slice:
        yield from (x.start, x.stop, x.step)
    elif kind_of(x) is dict or isinstance(x, list | tuple):
        for each in x.values() if isinstance(x, dict) else x:
            yield from within(each)
    else:
        yield x


def is_record(kind: type) -> bool:
    """Whether all the state of its instances is in their attributes."""

    def is_plain(base: type) -> bool:
        if _PLAIN_BASES.fullmatch(f"{base.__module__}.{base.__name__}"):
            return True
        is_native = base.__flags__ & _IMMUTABLE_TYPE or inspect.isbuiltin(vars(base).get("__new__"))
        return is_users(base.__module__) and not is_native

    return kind is not object and all(map(is_plain, original(kind).__mro__))


def derives(kind: type, base: type) -> bool:
    """`issubclass`, but for the hooks by which the stand-in for `float` passes for that."""
    return any(each is base for each in kind.__mro__)


def is_namespace(kind: type) -> bool:
    return kind.__name__.endswith("Namespace") and is_record(kind)


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, x in members if isinstance(x, types.MemberDescriptorType) and name != "__dict__"]


def attributes(x: Any) -> dict[str, Any]:
    found = {}
    for name in _slots(type(x)):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(x, name)
    return found | (vars(x) if type(x).__dictoffset__ else {})


def reader(kind: type) -> Callable[[Any], dict[str, Any]]:
    """The quickest way to the attributes of a record."""
    return attributes if _slots(kind) or not kind.__dictoffset__ else vars


def parts(x: Any) -> tuple[Keys, tuple[Any, ...]] | None:
    """The keys and the values, or None if it cannot be taken apart."""
    kind = kind_of(x)
    if kind in (tuple, list) or is_named_tuple(kind):
        return tuple(range(len(x))), tuple(x)
    if kind is types.MethodType:
        return ("__func__", "__self__"), (x.__func__, x.__self__)
    if kind is functools.partial:
        return ("func", "args", "keywords"), (x.func, x.args, x.keywords)
    items = x if kind in _DICTS else attributes(x) if is_record(kind) else None
    return None if items is None else (tuple(items), tuple(items.values()))


def items(x: Any) -> dict[Any, Any]:
    """Its parts by key. The members of a set are their own keys."""
    if type(x) in (set, frozenset):
        return {member: member for member in x}
    return dict(zip(*parts(x) or ((), ()), strict=True))


def is_mutable(kind: type) -> bool:
    return not issubclass(kind, tuple) and kind not in (types.MethodType, functools.partial)


def assemble(kind: Any, values: Sequence[Any]) -> Any:
    """One that is not mutable."""
    if kind is types.MethodType:
        return types.MethodType(*values)
    if kind is functools.partial:
        return functools.partial(values[0], *values[1], **values[2])
    return tuple.__new__(kind, values)


def blank(kind: Any, factory: Any = None) -> Any:
    if kind is defaultdict:
        return defaultdict(factory)
    if kind in (list, set, *_DICTS):
        return kind()
    return (types.SimpleNamespace if issubclass(kind, types.SimpleNamespace) else object).__new__(kind)


def refill(x: Any, keys: Keys, values: Sequence[Any]) -> None:
    """Gives a mutable one exactly these parts."""
    if type(x) is list:
        x[:] = values
    elif type(x) is set:
        x.clear()
        x.update(values)
    elif isinstance(x, dict):
        x.clear()
        x.update(zip(keys, values, strict=True))
    else:
        slots = _slots(type(x))
        for name in attributes(x).keys() - set(keys):
            object.__delattr__(x, name)
        for name, value in zip(keys, values, strict=True):
            if name in slots:
                object.__setattr__(x, name, value)
            else:
                vars(x)[name] = value


def update(x: Any, changes: Mapping[Any, Any]) -> None:
    """Sets some parts of a mutable one, and deletes those that are ABSENT."""
    if isinstance(x, dict):
        for key, value in changes.items():
            x.pop(key, None) if value is ABSENT else x.__setitem__(key, value)
    else:
        new = {key: value for key, value in {**items(x), **changes}.items() if value is not ABSENT}
        refill(x, tuple(new), list(new.values()))


def has_changed(x: Any, before: dict[Any, Any]) -> bool:
    now = items(x)
    return list(now) != list(before) or any(
        a is not b for a, b in zip(now.values(), before.values(), strict=True)
    )


@dataclass(frozen=True, slots=True)
class Leaf:
    position: int


@dataclass(frozen=True, slots=True)
class Static:
    value: Any


@dataclass(eq=False, slots=True)
class Branch:
    """A mutable object that is met twice is the same Branch both times, so trees may have cycles."""

    kind: type
    keys: Keys
    children: "tuple[Tree, ...]" = ()
    factory: Any = None  # Of a defaultdict.


Tree: TypeAlias = Leaf | Static | Branch


class Flattener:
    def __init__(self, is_leaf: Callable[[Any], bool], shares: bool = True) -> None:
        self.leaves: list[Any] = []
        self.paths: list[str] = []
        self.statics: dict[str, Any] = {}  # By path.
        self.seen: dict[int, Branch] = {}
        self.objects: dict[Branch, Any] = {}
        self._is_leaf, self._shares = is_leaf, shares

    def flatten(self, x: Any, path: str = "") -> Tree:
        if id(x) in self.seen:
            return self.seen[id(x)]
        if self._is_leaf(x):
            self.leaves.append(x)
            self.paths.append(path)
            return Leaf(len(self.leaves) - 1)
        found, kind = parts(x), kind_of(x)
        is_marker = found == ((), ()) and is_record(kind) and is_users(kind.__module__)
        if found is None or (is_marker and not self._shares):
            self.statics[path] = x
            return Static(x)
        branch = Branch(kind, found[0], factory=x.default_factory if kind is defaultdict else None)
        self.objects[branch] = x
        if self._shares and is_mutable(kind):
            self.seen[id(x)] = branch
        branch.children = tuple(self.flatten(part, f"{path}.{key}") for key, part in zip(*found, strict=True))
        return branch


def build(
    tree: Tree,
    leaves: Sequence[Any],
    adapt: Callable[[Any], Any] = lambda x: x,
    made: dict[Branch, Any] | None = None,
) -> Any:
    """`adapt` is applied to classes, keys and static values. `made` gets the object for each branch."""
    made = {} if made is None else made
    if not isinstance(tree, Branch):
        return leaves[tree.position] if isinstance(tree, Leaf) else adapt(tree.value)
    if tree not in made:
        kind = adapt(tree.kind)
        if is_mutable(kind):
            made[tree] = blank(kind, adapt(tree.factory))
        values = [build(child, leaves, adapt, made) for child in tree.children]
        if is_mutable(kind):
            refill(made[tree], tuple(map(adapt, tree.keys)), values)
        else:
            made[tree] = assemble(kind, values)
    return made[tree]
