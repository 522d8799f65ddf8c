"""Where each returned array comes from. Those that share memory in NumPy do so after a compiled call too."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tensorweld.ir.graph import Aliases, Value
from tensorweld.ir.sizes import same
from tensorweld.ir.types import Array, DType
from tensorweld.library.tensor import Tensor, stack
from tensorweld.numpy.arguments import Role
from tensorweld.numpy.array import Reinterpretation, Traced, reinterpreted
from tensorweld.numpy.context import as_tensor
from tensorweld.numpy.conversion import as_array
from tensorweld.numpy.errors import refuse
from tensorweld.numpy.flow.mixed import Mixed, typed
from tensorweld.numpy.layout import Layout
from tensorweld.numpy.outer import Source, outer_of
from tensorweld.numpy.selection import Selection
from tensorweld.numpy.trace import Buffer, active


class View(NamedTuple):
    make: Callable[..., Array]
    numbers: int | None = None  # The result with what else `make` takes, if only the program knows that.


class Choice(NamedTuple):
    position: int  # Of the result that may have the number of one of the options.
    options: tuple[tuple[int, "Output"], ...]


class Output(NamedTuple):
    """A leaf, such as an argument, or a result of the graph; then the views that are taken of it in turn."""

    is_argument: bool
    position: int
    role: Role = Role.ARRAY
    views: tuple[View, ...] = ()
    choice: Choice | None = None  # The leaves and views of them that the data may put in its place.

    def viewed(self, view: View) -> "Output":
        return self._replace(views=(*self.views, view))


def _view(view_as: Reinterpretation, is_writable: bool, array: Array, offset: int, *sizes: int) -> Array:
    """`sizes` are the shape and then the strides."""
    layout = Layout(sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :], offset)
    view = reinterpreted(layout.within(array), view_as)
    if not is_writable:
        view.flags.writeable = False
    return view


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


class Results:
    def __init__(
        self, inputs: dict[int, Traced], leaves: Sequence[Any], place: Callable[[Any], Output | Source | None]
    ) -> None:
        """`inputs` has the stand-in for each leaf. `place` finds what a call need not compute."""
        self.values: list[Value] = []
        self._inputs, self._place = inputs, place
        self._found = {id(x): found for x in leaves if (found := place(x))}
        self._bases = {x.buffer: Output(True, at) for at, x in inputs.items() if _is_array(x)}
        leaves = [x.compacted() if isinstance(x, Selection) else x for x in leaves]
        leaves = [as_array(x) if isinstance(x, np.ndarray) else x for x in leaves]
        self._sharers = Counter(x.buffer for x in {id(x): x for x in leaves}.values() if _is_array(x))
        self.outputs = tuple(map(self._output, leaves))

    def _add(self, value: Value, kind: Role = Role.ARRAY) -> Output:
        self.values.append(value)
        return Output(False, len(self.values) - 1, kind)

    def _output(self, x: Traced) -> Output | Source:
        if id(x) not in self._found:
            self._found[id(x)] = self._new(x)
        return self._found[id(x)]

    def _new(self, x: Traced) -> Output:
        if type(x) is Mixed and active().outer.history is not None:
            return self._add(x.held().read().value).viewed(self._view(typed, [x.tag]))
        if x.is_scalar:
            return self._add(x.read().value, Role.PYTHON if x.is_weak else Role.SCALAR)
        if self._is_shared(x.buffer):
            return self._viewed(x)
        made = self._add(x.read().value)
        if x.is_whole:
            made = self._chosen(made, x.buffer)
        elif self._candidates(x.buffer):
            return self._viewed(x)
        return made if x.is_writable else made.viewed(View(_read_only))

    def _candidates(self, buffer: Buffer) -> dict[int, Traced]:
        """Those of the trace's `choices` that a branch or a loop may have left in its place, by number."""
        trace = active()
        leaves = {x for x in buffer.aliases if x.leaf is not None}
        if buffer.chosen is None or trace.outer.history is None or not leaves:
            return {}
        found = {at: x for at, x in enumerate(trace.choices) if _may_fill(x, buffer)}
        if any(x.buffer.leaf is None for x in found.values()):
            problem = "the data decides whether the result is a part of an array that may be an argument"
            raise refuse(problem, "return a copy of it")
        return {at: x for at, x in found.items() if x.buffer in leaves}

    def _chosen(self, made: Output, buffer: Buffer) -> Output:
        if buffer.chosen is None or not (candidates := self._candidates(buffer)):
            return made
        number, start = buffer.chosen
        options = tuple((at, self._option(x, start)) for at, x in candidates.items())
        return made._replace(choice=Choice(self._add(number.value).position, options))

    def _option(self, x: Traced, start: Tensor) -> Output:
        base, make = self._bases[x.buffer], functools.partial(_view, x.view_as, x.is_writable)
        self._place(x)  # A call must then look for it, if it is from outside.
        return base if x.is_whole else base.viewed(self._view(make, (start, *x.shape, *x.layout.strides)))

    def _is_shared(self, buffer: Buffer) -> bool:
        """Whether the caller can also reach its memory by another array."""
        return buffer in self._bases or self._sharers[buffer] > 1 or self._is_remade(buffer)

    def _is_remade(self, buffer: Buffer) -> bool:
        """Whether only NumPy can tell, from the caller's strides, if it is a view of an input or a copy."""
        source = buffer.origin and buffer.origin[0].buffer
        return (
            source is not None
            and not source.doubt
            and not buffer.doubt
            and (source.leaf is not None or self._is_remade(source))
        )

    def _viewed(self, x: Traced) -> Output:
        trace, buffer, layout = active(), x.buffer, x.layout
        if buffer.origin and self._is_remade(buffer):
            base = self._viewed(buffer.origin[0]).viewed(self._view(buffer.origin[1], buffer.shape))
        else:
            base = self._bases.get(buffer) or self._bases.setdefault(
                buffer, self._chosen(self._add(trace.load(buffer).value), buffer)
            )
        start = sum((trace.local(move.index) * move.stride for move in layout.moves), layout.start)
        make = functools.partial(_view, x.view_as, x.is_writable)
        return base.viewed(self._view(make, (start, *layout.shape, *layout.strides)))

    def _view(self, make: Callable[..., Array], numbers: Sequence[int | Tensor]) -> View:
        if all(type(each) is int for each in numbers):
            return View(lambda array: make(array, *numbers))
        return View(
            make, self._add(stack([as_tensor(each, DType.I64) for each in numbers], 0).value).position
        )

    def add_written(self) -> Aliases:
        trace, aliases = active(), []
        for at, (leaf, first) in enumerate(zip(trace.inputs, trace.builder.parameters, strict=True)):
            x = self._inputs.get(leaf)
            if x is None or x.is_scalar:
                continue
            if not same(x.shape, outer_of(trace).real(x).shape if first.type.is_static else first.shape):
                raise refuse("the function sets the shape of an argument", "use `x = x.reshape(...)`")
            if (last := trace.load(x.buffer).value) is not first:
                aliases.append((self._add(last).position, at))
        return tuple(aliases)


def _may_fill(x: Traced, buffer: Buffer) -> bool:
    """Symbolic sizes are not compared, since that would cost a guard."""
    if x.dtype != buffer.dtype or x.ndim != len(buffer.shape):
        return False
    return all(
        type(n) is not int or type(m) is not int or n == m for n, m in zip(x.shape, buffer.shape, strict=True)
    )


def _is_array(x: Any) -> TypeGuard[Traced]:
    return isinstance(x, Traced) and not x.is_scalar
