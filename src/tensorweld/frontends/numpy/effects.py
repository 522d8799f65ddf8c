"""Refuses a loop body or branch that changes Python's own state.

It is traced once, so `count += 1` or `found.append(v)` would happen once, however often the program runs it.
"""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Final

import numpy as np

from tensorweld.frontends.numpy import trees
from tensorweld.frontends.numpy.array import Traced
from tensorweld.frontends.numpy.errors import is_users, refuse
from tensorweld.frontends.numpy.operators import Operators
from tensorweld.frontends.numpy.outer import ABSENT, Outer, Source
from tensorweld.frontends.numpy.purity import ATOMS, GENERATORS, describe
from tensorweld.frontends.numpy.trace import active

_FIX: Final = "keep it in the carry, or return it from the branch"
_STATEFUL: Final = (Iterator, np.random.BitGenerator, np.random.SeedSequence, *GENERATORS)


def without_effects(function: Callable[..., Any], operands: Any = ()) -> Callable[..., Any]:
    """It may write to arrays, which the program does too, and to its carry."""

    def checked(*arguments: Any) -> Any:
        outer = active().outer
        with outer.unheard():
            before = _reachable((function, operands), outer)
        written = outer.writes()
        result = function(*arguments)
        with outer.unheard():
            for holder, parts in before:
                _check(holder, describe(holder), parts, _parts(holder))
        for source, writes in outer.writes().items():
            parts = source.given | written.get(source, {})
            _check(source.real, f"`{source.path_of(next(iter(writes)))}`", parts, source.given | writes)
        return result

    return checked


def _parts(x: Any) -> dict[Any, Any]:
    if inspect.isfunction(x):
        cells = {}
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is empty.
                cells[name] = cell.cell_contents
        return {**vars(x), **cells, "__defaults__": x.__defaults__, "__kwdefaults__": x.__kwdefaults__}
    if inspect.isbuiltin(x):
        return {"__self__": x.__self__}
    if isinstance(x, dict):
        return dict(dict.items(x))
    return dict(enumerate(x)) if isinstance(x, list | deque | bytearray) else trees.items(x)


def _reachable(root: Any, outer: Outer) -> list[tuple[Any, dict[Any, Any]]]:
    """Each object that the function made or was given, with its parts. `outer` watches the others."""
    found: dict[int, tuple[Any, dict[Any, Any]]] = {}
    pending = [root]
    while pending:
        x = pending.pop()
        if type(x) in ATOMS or id(x) in found or isinstance(x, Operators | trees.Proxy | type):
            continue
        if isinstance(x, _STATEFUL):
            raise refuse(
                f"the loop body or branch uses {describe(x)}, which it would advance only once", _FIX
            )
        if inspect.isfunction(x) and not is_users(x.__globals__.get("__name__")):
            found[id(x)] = (), {}  # Such as the step of a scan, whose own state is ours to keep right.
            pending += filter(callable, _parts(x).values())
        elif not isinstance(outer.place(x), Source):
            found[id(x)] = x, _parts(x)
            pending += found[id(x)][1].values()
    return list(found.values())


def _check(holder: Any, name: str, before: dict[Any, Any], after: dict[Any, Any]) -> None:
    for key in before.keys() | after.keys():
        old, new = before.get(key, ABSENT), after.get(key, ABSENT)
        if old is not new and not (old is ABSENT and _is_memo(holder, key, new)):
            name = f"`{key}`" if inspect.isfunction(holder) else name
            raise refuse(f"the loop body or branch changes {name}, which it would do only once", _FIX)


def _is_memo(holder: Any, key: Any, value: Any) -> bool:
    """A table that is made when it is first needed means the same whenever that is."""
    kind = trees.original(type(holder))
    if type(key) is str and isinstance(inspect.getattr_static(kind, key, None), functools.cached_property):
        return True
    return isinstance(holder, dict) and isinstance(value, Traced) and value.is_concrete
