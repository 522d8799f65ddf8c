"""The values that go round a loop or come out of a branch, and the Python state that must not change there.

A body is traced once, so `count += 1` or `found.append(v)` would happen once, however often the program runs
it. Such a body is refused.
"""

import contextlib
import functools
import inspect
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.ir.sizes import same
from tensorweld.ir.types import TensorType
from tensorweld.library.tensor import Tensor
from tensorweld.numpy import trees
from tensorweld.numpy.array import Traced, scalar
from tensorweld.numpy.context import element_type
from tensorweld.numpy.conversion import as_array, is_symbolic, tensor
from tensorweld.numpy.errors import is_users, refuse, users_line
from tensorweld.numpy.layout import Layout
from tensorweld.numpy.operators import Operators
from tensorweld.numpy.outer import Outer, Source, is_same, outer_of
from tensorweld.numpy.purity import GENERATORS, describe, is_immutable, is_routine
from tensorweld.numpy.selection import Selection
from tensorweld.numpy.trace import Buffer, active
from tensorweld.numpy.trees import ABSENT, within

FIX: Final = "keep it in the carry, or return it from the branch"
_STATEFUL: Final = (Iterator, np.random.BitGenerator, np.random.SeedSequence, random.Random, *GENERATORS)


def is_number(x: Any) -> bool:
    return isinstance(x, Operators | np.ndarray | np.number | np.bool_) or type(x) in (
        bool,
        int,
        float,
        complex,
    )


def flatten(x: Any) -> tuple[trees.Tree, list[Any]]:
    flattener = trees.Flattener(is_number, shares=False)
    return flattener.flatten(x), flattener.leaves


def leaves_like(tree: trees.Tree, x: Any, problem: str) -> list[Any]:
    """In the order of `tree`, whatever that of the keys of a dict."""
    if isinstance(tree, trees.Leaf) and is_number(x):
        return [x]
    if isinstance(tree, trees.Static) and not is_number(x) and tree.value == x:
        return []
    items = trees.items(x)
    if (
        isinstance(tree, trees.Branch)
        and trees.original(tree.kind) is trees.original(trees.kind_of(x))
        and set(tree.keys) == set(items)
    ):
        pairs = zip(tree.keys, tree.children, strict=True)
        return [leaf for key, child in pairs for leaf in leaves_like(child, items[key], problem)]
    raise ShapeError(problem, where=users_line(), fix="nest the same tuples, lists and dicts in both")


def traced(x: Any) -> Traced:
    if isinstance(x, Selection):
        return traced(x.compacted())
    if isinstance(x, Traced | np.ndarray):
        return x if isinstance(x, Traced) else as_array(x)
    return scalar(tensor(x), is_weak=type(x) in (bool, int, float, complex))


@dataclass(frozen=True, slots=True)
class Form:
    """All that the traced code can tell about a value, but its elements."""

    type: TensorType
    is_scalar: bool
    is_weak: bool
    is_dense: bool

    @staticmethod
    def of(x: Traced) -> "Form":
        is_dense = x.buffer.is_ordered and same(x.layout.strides, Layout.dense(x.shape).strides)
        return Form(TensorType(element_type(x.dtype), x.shape), x.is_scalar, x.is_weak, is_dense)

    def holding(self, x: Tensor) -> Traced:
        return scalar(x, self.is_weak) if self.is_scalar else Traced(Buffer(x, active().scope, self.is_dense))

    def joined(self, other: "Form", problem: str) -> "Form":
        """A form that serves for both. Only a Python number changes its type."""
        samples = [each._sample() for each in (self, other)]
        type = replace(self.type, dtype=element_type(np.result_type(*samples)))
        if any(
            each.type.shape != type.shape or not (each.is_weak or each.type == type) for each in (self, other)
        ):
            fix = "give both one shape and dtype, as with `.astype(...)`"
            raise ShapeError(f"{problem}: {self.type} and {other.type}", where=users_line(), fix=fix)
        both = (
            self.is_scalar and other.is_scalar,
            self.is_weak and other.is_weak,
            self.is_dense and other.is_dense,
        )
        return Form(type, *both)

    def _sample(self) -> Any:
        zero = np.zeros((), self.type.dtype.numpy)
        return zero.item() if self.is_weak else zero


def without_effects(
    function: Callable[..., Any], operands: Any = (), is_sure: bool = False
) -> Callable[..., Any]:
    """It may write to arrays, which the program does too, and to its carry.

    It may also set up what it needs, as a cache does: anything, if it `is_sure` to run, and otherwise tables.
    """

    def checked(*arguments: Any) -> Any:
        outer = outer_of(active())
        with outer.unheard():
            before, opaque = reachable((function, operands), outer)
        active().scope.is_suspect |= bool(opaque)
        written = outer.writes()
        result = function(*arguments)
        with outer.unheard():
            for holder, parts, name in before:
                _check(holder, name, parts, contents(holder), is_sure)
        for source, writes in outer.writes().items():
            parts = source.given | written.get(source, {})
            _check(
                source.real, f"`{source.path_of(next(iter(writes)))}`", parts, source.given | writes, is_sure
            )
        return result

    return checked


def contents(x: Any) -> dict[Any, Any]:
    if inspect.isfunction(x):
        cells = dict(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
        return {**vars(x), **cells, "__defaults__": x.__defaults__, "__kwdefaults__": x.__kwdefaults__}
    if type(x) is types.CellType:
        return cell_parts(x)
    if isinstance(x, type):
        return dict(vars(x))
    if inspect.isbuiltin(x):
        return {"__self__": x.__self__}
    if isinstance(x, dict):
        return dict(dict.items(x))
    return dict(enumerate(x)) if isinstance(x, list | deque | bytearray) else trees.items(x)


def cell_parts(cell: types.CellType) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # It is empty.
        return {"cell_contents": cell.cell_contents}
    return {}


class Held(NamedTuple):
    holder: Any
    parts: dict[Any, Any]
    name: str


def reachable(root: Any, outer: Outer) -> tuple[list[Held], list[Any]]:
    """Each object that the function made or was given, and then those of them whose state cannot be seen.

    `outer` watches the others.
    """
    found: dict[int, Held] = {}
    pending, opaque = [(root, None, False)], []
    while pending:
        x, key, is_attribute = pending.pop()
        if id(x) in found or isinstance(x, Operators | trees.Proxy) or is_immutable(x) or _is_outer(x, outer):
            continue
        if isinstance(x, _STATEFUL) and not is_attribute:
            raise refuse(f"the loop body or branch uses {describe(x)}, which it would advance only once", FIX)
        is_cell = type(x) is types.CellType
        if inspect.isfunction(x) and not is_users(x.__globals__.get("__name__")):
            found[id(x)] = Held((), {}, "")  # Such as the step of a scan, whose state is ours to keep right.
            held = within([cell_parts(each) for each in x.__closure__ or ()] + [vars(x)])
            pending += [(each, None, False) for each in held if callable(each)]
            continue
        found[id(x)] = Held(x, contents(x), f"`{key}`" if is_cell else describe(x))
        pending += [(each, key, trees.is_record(type(x))) for key, each in found[id(x)].parts.items()]
        is_open = is_cell or isinstance(x, dict | list | deque | set) or trees.parts(x) is not None
        opaque += [x] * (not is_open and not is_routine(x))
    return list(found.values()), opaque


def _is_outer(x: Any, outer: Outer) -> bool:
    is_others = isinstance(x, type) and (not is_users(x.__module__) or trees.original(x) is not x)
    return is_others or isinstance(outer.place(x), Source)


def _check(holder: Any, name: str, before: dict[Any, Any], after: dict[Any, Any], is_sure: bool) -> None:
    scope = active().scope
    for key in before.keys() | after.keys():
        old, new = before.get(key, ABSENT), after.get(key, ABSENT)
        if is_same(old, new):
            continue
        scope.change = f"the loop body or branch changes {name}, which it would do only once"
        is_set_up = (old is ABSENT or old is None) and not is_symbolic(new)
        if not (is_set_up and (is_sure or _is_table(holder, key, new))):
            raise refuse(scope.change, FIX)


def _is_table(holder: Any, key: Any, value: Any) -> bool:
    """One that is made when it is first needed means the same whenever that is."""
    kind = trees.original(type(holder))
    if type(key) is str and isinstance(inspect.getattr_static(kind, key, None), functools.cached_property):
        return True
    return not isinstance(holder, list | deque) and any(isinstance(x, Traced) for x in within(value))
