"""Watches the Python objects that a branch or a loop body can reach, and undoes what it does to them.

An item or attribute that is given another value is treated like a variable. Any other change is refused,
since the code is traced a few times, however often it runs.
"""

import contextlib
import types
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np

from tensorweld.numpy import trees
from tensorweld.numpy.carries import contents, reachable
from tensorweld.numpy.errors import refuse
from tensorweld.numpy.flow.forms import UNBOUND
from tensorweld.numpy.outer import Form, is_same, outer_of
from tensorweld.numpy.purity import describe, is_numeric
from tensorweld.numpy.trace import active
from tensorweld.numpy.trees import ABSENT

_FIX: Final = "keep what changes in local variables, or write it to an array"


@dataclass(frozen=True, slots=True)
class Part:
    """An item or an attribute."""

    holder: Any = field(compare=False)
    identity: int
    key: Any

    @property
    def is_cell(self) -> bool:
        return type(self.holder) is types.CellType


class Heap:
    def __init__(self, roots: Iterable[Any]) -> None:
        self._outer = outer_of(active())
        self._writes = self._outer.writes()
        # What the function was given or has made may be reached through a global too.
        shared = [x.standin for x in self._outer.sources if x.form is Form.ARGUMENT]
        shared += [x for writes in self._writes.values() for x in writes.values()]
        with self._outer.unheard():
            found, opaque = reachable((*roots, *shared), self._outer)
        for x in filter(_has_state, opaque):
            raise refuse(f"the loop body or branch uses {describe(x)}, which it might change only once", _FIX)
        self._before = {id(each.holder): each for each in found}

    def is_old(self, x: Any) -> bool:
        return id(x) in self._before or self._outer.place(x) is not None

    def first(self, part: Part) -> Any:
        return self._before[part.identity].parts.get(part.key, UNBOUND)

    def put(self, part: Part, x: Any) -> None:
        if not part.is_cell:
            with self._outer.unheard():
                trees.update(part.holder, {part.key: x})
        elif x is UNBOUND:
            with contextlib.suppress(ValueError):
                del part.holder.cell_contents
        else:
            part.holder.cell_contents = x

    def changes(self) -> dict[Part, Any]:
        found = {}
        for source, writes in self._outer_changes():
            path = source.path_of(next(iter(writes)))
            raise refuse(f"the loop body or branch changes `{path}`, which is outside the function", _FIX)
        for holder, before, name, now in self._changed():
            is_cell = type(holder) is types.CellType
            is_plain = trees.parts(holder) is not None and list(before) == list(now)
            if not is_cell and not is_plain:
                raise refuse(f"the loop body or branch changes {name}, which it would do only once", _FIX)
            for key in before | now:
                if not is_same(before.get(key, UNBOUND), new := now.get(key, UNBOUND)):
                    found[Part(holder, id(holder), key)] = new
        return found

    def restore(self) -> None:
        for source, before in self._outer_changes():
            with self._outer.unheard():
                source.ends.show(before)
        for holder, before, _, _ in self._changed():
            with self._outer.unheard():
                self._refill(holder, before)

    def _refill(self, holder: Any, parts: dict[Any, Any]) -> None:
        if type(holder) is types.CellType:
            self.put(Part(holder, id(holder), None), parts.get("cell_contents", UNBOUND))
        elif isinstance(holder, list | deque | bytearray):
            holder.clear()
            holder.extend(parts.values())
        elif isinstance(holder, type | types.FunctionType):
            for key, x in contents(holder).items():
                if not is_same(x, parts.get(key, ABSENT)):
                    setattr(holder, key, parts[key]) if key in parts else delattr(holder, key)
        elif isinstance(holder, dict):
            holder.clear()
            for key, x in parts.items():
                holder[key] = x
        else:
            trees.refill(holder, tuple(parts), list(parts.values()))

    def _changed(self) -> list[tuple[Any, dict[Any, Any], str, dict[Any, Any]]]:
        with self._outer.unheard():
            found = [(*each, contents(each.holder)) for each in self._before.values()]
        return [
            (holder, before, name, now)
            for holder, before, name, now in found
            if list(before) != list(now) or not all(map(is_same, before.values(), now.values()))
        ]

    def _outer_changes(self) -> list[tuple[Any, dict[Any, Any]]]:
        """Each object from outside the function that has changed, with what those parts were."""
        found, writes = [], self._outer.writes()
        for source in writes | self._writes:
            before, now = (source.given | each.get(source, {}) for each in (self._writes, writes))
            keys = [x for x in before | now if not is_same(before.get(x, ABSENT), now.get(x, ABSENT))]
            found += [(source, {key: before.get(key, ABSENT) for key in keys})] * bool(keys)
        return found


def _has_state(x: Any) -> bool:
    """For an object that cannot be taken apart."""
    is_ours = type(x).__module__.startswith("tensorweld.") or isinstance(x, slice | types.ModuleType)
    is_view = type(x).__name__ in ("dict_items", "dict_keys", "dict_values", "mappingproxy")
    return isinstance(x, np.ndarray) or not (is_ours or is_view or is_numeric(x))
