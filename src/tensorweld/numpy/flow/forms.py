"""What is known of a variable where two paths meet, and how it leaves a branch or goes round a loop.

A *form* takes a value apart into *atoms*, each of which is a few tensors, and puts it together again.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, NoReturn, TypeAlias

import numpy as np

from tensorweld.errors import Location, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.graph import mentioned
from tensorweld.ir.sizes import Symbol, same
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor
from tensorweld.numpy import trees
from tensorweld.numpy.arguments import USES
from tensorweld.numpy.array import Traced
from tensorweld.numpy.carries import Form as Dense
from tensorweld.numpy.context import as_tensor
from tensorweld.numpy.conversion import tensor
from tensorweld.numpy.errors import uncatchable, users_line
from tensorweld.numpy.flow.mixed import Number
from tensorweld.numpy.layout import Layout, Move, enclosing
from tensorweld.numpy.outer import is_same
from tensorweld.numpy.selection import Selection
from tensorweld.numpy.sizes import decided
from tensorweld.numpy.trace import Scope, active

UNBOUND: Final = object()  # The value of a variable that has none.
DEAD: Final = object()  # That of one which is not read again.
_BOOL: Final = Number(frozenset({bool}), DType.BOOL)


class Conflict:
    """The form and the value of a variable that the paths leave with values that are too unlike."""

    def __init__(self, problem: str, fix: str) -> None:
        self.problem, self.fix = problem, fix

    def error(self, name: str = "a variable", where: Location | None = None) -> UnsupportedError:
        problem = f"{name} {self.problem}"
        return uncatchable(UnsupportedError(problem, where=where or users_line(), fix=self.fix))

    def refuse(self, *arguments: Any, **named: Any) -> NoReturn:
        raise self.error()


for _name in USES:
    setattr(Conflict, f"__{_name}__", Conflict.refuse)


class PartlyBound(Conflict):
    """A value that exists only on some paths. Converted code checks that when it reads the variable."""

    def __init__(self, value: Any, is_bound: Traced) -> None:
        super().__init__("has a value only on some paths", "give it one before the loop or branch")
        self.value, self.is_bound = value, is_bound


@dataclass(frozen=True, slots=True, eq=False)
class Fixed:
    """The one value that it has. That is DEAD if no path gives it one that is needed."""

    value: Any


@dataclass(frozen=True, slots=True)
class Array:
    """It is copied, so what it shares memory with must be tracked apart."""

    dense: Dense

    @property
    def types(self) -> list[TensorType]:
        return [self.dense.type, TensorType(DType.I32), TensorType(DType.I64)]

    def parts(self, x: Traced) -> list[Tensor]:
        """With what `Buffer.chosen` holds."""
        trace, buffer = active(), x.buffer
        if buffer.chosen is not None and x.is_whole:
            return [x.read(), *map(trace.local, buffer.chosen)]
        if buffer.chosen is None and all(each.leaf is None for each in buffer.aliases):
            return [x.read(), tensor(-1, np.int32), tensor(0, np.int64)]
        layout, choices = x.local_layout(), trace.choices
        first = x if x.is_whole else x.viewed(Layout(x.shape, layout.strides))
        number = next((at for at, each in enumerate(choices) if are_same(each, first)), len(choices))
        choices += [first] * (number == len(choices))
        start = sum((move.index * move.stride for move in layout.moves), as_tensor(layout.start, DType.I64))
        return [x.read(), tensor(number, np.int32), start]

    def holding(self, parts: Sequence[Tensor]) -> Traced:
        made = self.dense.holding(parts[0])
        made.buffer.chosen = parts[1], parts[2]
        return made


@dataclass(frozen=True, slots=True, eq=False)
class View:
    """Views of one array from outside that differ only in where they start, as its rows do."""

    first: Traced  # One that starts where the array does.
    rooms: tuple[tuple[int, int], ...]  # Each axis that it can move along, and the number of places there.

    @staticmethod
    def of(x: Traced) -> "View | None":
        shape = x.buffer.shape
        if _may_be_given(x) or not (box := enclosing(x.layout, shape)):
            return None
        rooms = enumerate(size - extent + 1 for size, extent in zip(shape, box.extents, strict=True))
        return View(
            x.viewed(Layout(x.shape, x.layout.strides)), tuple(each for each in rooms if not same(each[1], 1))
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, View) and are_same(self.first, other.first)

    def __hash__(self) -> int:
        return id(self.first.buffer)

    @property
    def types(self) -> list[TensorType]:
        return [TensorType(DType.I64)] * len(self.rooms)

    def parts(self, x: Traced) -> list[Tensor]:
        box, zero = enclosing(x.local_layout(), x.buffer.shape), tensor(0)
        assert box is not None
        corner = box.corner(zero)
        return [zero.wrap(corner[axis]) for axis, _ in self.rooms]

    def holding(self, parts: Sequence[Tensor]) -> Traced:
        strides = Layout.dense(self.first.buffer.shape).strides
        moves = (Move(x, strides[axis], count) for x, (axis, count) in zip(parts, self.rooms, strict=True))
        return self.first.viewed(replace(self.first.layout, moves=tuple(moves)))


@dataclass(frozen=True, slots=True)
class Nest:
    """A tuple, or a list, dict or object that is new on every path."""

    kind: type
    keys: trees.Keys
    parts: tuple["Form", ...]


@dataclass(frozen=True, slots=True)
class Partly:
    form: "Form"


Atom: TypeAlias = Number | Array | View
Form: TypeAlias = Fixed | Atom | Nest | Partly | Conflict
NOTHING: Final = Fixed(DEAD)


class Describer:
    """Gives the forms of values at the end of a scope. `is_old` tells the objects from before it."""

    def __init__(self, scope: Scope, is_old: Callable[[Any], bool]) -> None:
        self._scope, self._is_old = scope, is_old
        self._outside = [None, *scope.outwards()]
        self._outside.remove(scope)
        self._seen: set[int] = set()

    def form(self, x: Any) -> Form:
        if isinstance(x, Traced | Selection):
            return Fixed(x) if self._lasts(x) else self._traced(x)
        if type(x) is PartlyBound:
            return Partly(self.form(x.value))
        if type(x) is Conflict:
            return x
        found = None if self._is_old(x) else trees.parts(x)
        if found is None:
            return Fixed(x)
        if is_mutable := trees.is_mutable(type(x)):
            if id(x) in self._seen:
                return Conflict("is a new object that has another name too", "keep one name for it")
            self._seen.add(id(x))
        parts = tuple(map(self.form, found[1]))
        if not is_mutable and all(type(each) is Fixed for each in parts):
            return Fixed(x)
        return Nest(trees.kind_of(x), found[0], parts)

    def _lasts(self, x: Traced | Selection) -> bool:
        if isinstance(x, Selection):
            return x.whole.buffer.scope in self._outside
        builder = self._scope.builder
        if x.buffer.scope not in self._outside or any(move.index.b is builder for move in x.layout.moves):
            return False
        if x.wrapped is not None and x.wrapped.b is builder:
            return False
        return (
            x.layout.is_static or not mentioned((x.shape, x.layout.strides, x.layout.start)) & self._sizes()
        )

    def _sizes(self) -> set[Symbol]:
        return {node.op.symbol for node in self._scope.builder.nodes if isinstance(node.op, ops.DefineSize)}

    def _traced(self, x: Traced | Selection) -> Form:
        form = _loosened(Fixed(x))
        if type(form) is View and not (form.first.buffer.scope in self._outside and self._lasts(form.first)):
            form = _copied(form)
        if (
            isinstance(form, Array)
            and not form.dense.type.is_static
            and mentioned(form.types[0]) & self._sizes()
        ):
            fix = "write it into a part of a larger array, as in `out[:k] = ...`"
            return Conflict(
                "is an array whose size is decided inside a loop or branch, and is used after it", fix
            )
        return form


def _array(x: Any) -> Any:
    return x.compacted() if isinstance(x, Selection) else x


def _copied(form: Form) -> Form:
    return Array(Dense.of(form.first)) if type(form) is View else form


def _loosened(form: Form) -> Form:
    """One that serves for other values too, if there is one."""
    if type(form) is not Fixed:
        return form
    x = _array(form.value)
    if isinstance(x, Traced) and not x.is_scalar:
        return View.of(x) or Array(Dense.of(x))
    if isinstance(x, tuple) and (found := trees.parts(x)):
        return Nest(type(x), found[0], tuple(map(Fixed, found[1])))
    return Number.of(x) or form


def _may_be_given(x: Traced) -> bool:
    """Whether it may be the very object that the caller has, which `x[:]` is not."""
    return x.is_whole and (x.buffer.leaf is not None or x.buffer.chosen is not None)


def are_same(x: Any, y: Any) -> bool:
    if type(x) is Traced and type(y) is Traced and x.buffer is y.buffer and not x.is_scalar:
        is_alike = x.is_writable == y.is_writable and _may_be_given(x) == _may_be_given(y)
        return is_alike and x.view_as == y.view_as and x.layout.is_same(y.layout)
    if type(x) is type(y) and isinstance(x, tuple) and len(x) == len(y):
        return all(map(are_same, x, y))
    return is_same(x, y)


def _is(form: Form, value: object) -> bool:
    return type(form) is Fixed and form.value is value


def _when_bound(form: Form) -> Form | None:
    """None for one that is always bound."""
    if type(form) is Fixed and type(form.value) is PartlyBound:
        return Fixed(form.value.value)
    return NOTHING if _is(form, UNBOUND) else form.form if type(form) is Partly else None


def joined(a: Form, b: Form) -> Form:
    if _is(a, DEAD) or _is(b, DEAD):
        return b if _is(a, DEAD) else a
    if type(a) is Fixed and type(b) is Fixed and are_same(a.value, b.value):
        return a
    for each in a, b:
        if type(found := each.value if type(each) is Fixed else each) is Conflict:
            return found
    if (x := _when_bound(a), y := _when_bound(b)) != (None, None):
        inner = joined(a if x is None else x, b if y is None else y)
        return inner if type(inner) is Conflict else Partly(inner)
    a, b = _loosened(a), _loosened(b)
    if type(a) is View and a == b:
        return a
    a, b = _copied(a), _copied(b)
    if type(a) is Number and type(b) is Number:
        return a.joined(b)
    if type(a) is Array and type(b) is Array and decided(lambda: a.dense.type == b.dense.type, False):
        return Array(replace(a.dense, is_dense=a.dense.is_dense and b.dense.is_dense))
    if type(a) is Nest and type(b) is Nest and (a.kind, a.keys) == (b.kind, b.keys):
        return replace(a, parts=tuple(map(joined, a.parts, b.parts)))
    other = "another" if _shown(a) == _shown(b) else _shown(b)
    problem = f"is {_shown(a)} on one path and {other} on the other, and the data decides which"
    return Conflict(problem, "give it numbers, arrays of one shape and dtype, or tuples of those")


def _shown(form: Form) -> str:
    match form:
        case Array():
            return f"an array of {form.dense.type}"
        case Number():
            return "None" if form.kinds == {type(None)} else "a number"
        case Nest():
            return f"a {form.kind.__name__} of {len(form.keys)}"
    return f"an object of type {trees.kind_of(getattr(form, 'value', form)).__name__}"


def conflict_in(form: Form) -> Conflict | None:
    if type(form) is Partly:
        return conflict_in(form.form)
    if type(form) is Nest:
        return next((x for x in map(conflict_in, form.parts) if x is not None), None)
    return form if type(form) is Conflict else None


def changed(form: Form, change: Callable[[Atom], Atom]) -> Form:
    if type(form) is Partly:
        return Partly(changed(form.form, change))
    if type(form) is Nest:
        return replace(form, parts=tuple(changed(each, change) for each in form.parts))
    return change(form) if isinstance(form, Atom) else form


def is_steady(old: Form, new: Form) -> bool:
    """Whether a form is still what it was before it was joined with another."""
    if type(old) is not type(new):
        return False
    if type(old) is Partly and type(new) is Partly:
        return is_steady(old.form, new.form)
    if type(old) is Nest and type(new) is Nest:
        return all(map(is_steady, old.parts, new.parts))
    return type(old) is Conflict or (operator.is_ if type(old) is Fixed else operator.eq)(old, new)


def split(form: Form, x: Any) -> Iterator[tuple[Atom, Any]]:
    """Each atom, with the part of the value that it holds."""
    if type(form) is Partly:
        value, is_bound = (x.value, x.is_bound) if type(x) is PartlyBound else (x, x is not UNBOUND)
        yield _BOOL, is_bound
        yield from split(form.form, DEAD if value is UNBOUND else value)
    elif type(form) is Nest:
        values = [DEAD] * len(form.keys) if x is DEAD else trees.items(x).values()
        for each, value in zip(form.parts, values, strict=True):
            yield from split(each, value)
    elif isinstance(form, Atom):
        yield form, _array(x)


def parts(atom: Atom, x: Any) -> list[Tensor]:
    b = active().builder
    return (
        [Tensor(b, b.full(0, each.dtype, each.shape)) for each in atom.types] if x is DEAD else atom.parts(x)
    )


def assembled(form: Form, atoms: Iterator[Any]) -> Any:
    """The value, from those of its atoms."""
    if type(form) is Partly:
        is_bound = next(atoms)
        return PartlyBound(assembled(form.form, atoms), is_bound)
    if type(form) is Nest:
        values = [assembled(each, atoms) for each in form.parts]
        if not trees.is_mutable(form.kind):
            return trees.assemble(form.kind, values)
        trees.refill(made := trees.blank(form.kind), form.keys, values)
        return made
    return form.value if type(form) is Fixed else form if type(form) is Conflict else next(atoms)


def narrowed(x: Any, form: Form) -> Any:
    """For a value of a wider form that is known to be of this one."""
    if type(form) is Fixed and form.value is not DEAD:
        return form.value
    if type(x) is PartlyBound and type(form) is not Partly:
        x = x.value
    if type(form) is Nest and isinstance(x, tuple):
        return trees.assemble(form.kind, list(map(narrowed, x, form.parts)))
    return form.narrowed(x) if type(form) is Number else x
