"""Where each returned array comes from. Those that share memory in NumPy do so after a compiled call too."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tensorweld.frontends.numpy.arguments import Role
from tensorweld.frontends.numpy.array import Lens, Traced
from tensorweld.frontends.numpy.conversion import as_array
from tensorweld.frontends.numpy.errors import refuse
from tensorweld.frontends.numpy.layout import Layout
from tensorweld.frontends.numpy.outer import Source
from tensorweld.frontends.numpy.selection import Selection
from tensorweld.frontends.numpy.trace import Buffer, active
from tensorweld.ir.graph import Aliases, Value
from tensorweld.ir.types import Array, DType


class View(NamedTuple):
    make: Callable[..., Array]
    shift: int | None = None  # The result that says how far traced indices move it, which `make` also takes.


class Output(NamedTuple):
    """A leaf, such as an argument, or a result of the graph; then the views that are taken of it in turn."""

    is_argument: bool
    position: int
    role: Role = Role.ARRAY
    views: tuple[View, ...] = ()

    def viewed(self, view: View) -> "Output":
        return self._replace(views=(*self.views, view))


def _view(layout: Layout, lens: Lens, is_writable: bool, array: Array, shift: int = 0) -> Array:
    view = (replace(layout, offset=layout.offset + shift) if shift else layout).within(array)
    if lens:
        view = view.view(lens.numpy) if isinstance(lens, DType) else getattr(view, lens)
    if not is_writable:
        view.flags.writeable = False
    return view


class Results:
    def __init__(
        self, inputs: dict[int, Traced], leaves: Sequence[Any], place: Callable[[Any], Output | Source | None]
    ) -> None:
        """`inputs` has the stand-in for each leaf. `place` finds what a call need not compute."""
        self.values: list[Value] = []
        self._inputs = inputs
        self._found = {id(x): found for x in leaves if (found := place(x))}
        self._bases = {x.buffer: Output(True, at) for at, x in inputs.items() if _is_array(x)}
        leaves = [x.compacted("returning it").copy() if isinstance(x, Selection) else x for x in leaves]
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
        if x.is_scalar:
            return self._add(x.read().value, Role.PYTHON if x.is_weak else Role.SCALAR)
        if self._is_shared(x.buffer):
            return self._viewed(x)
        made = self._add(x.read().value)
        return (
            made
            if x.is_writable
            else made.viewed(View(functools.partial(_view, Layout.dense(x.shape), None, False)))
        )

    def _is_shared(self, buffer: Buffer) -> bool:
        """Whether the caller can also reach its memory by another array."""
        if buffer in self._bases or self._sharers[buffer] > 1:
            return True
        return self._is_remade(buffer)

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
        trace, buffer, shift = active(), x.buffer, None
        if buffer.origin and self._is_remade(buffer):
            base = self._viewed(buffer.origin[0]).viewed(View(buffer.origin[1]))
        else:
            base = self._bases.get(buffer) or self._bases.setdefault(
                buffer, self._add(trace.load(buffer).value)
            )
        if steps := [trace.local(move.index) * move.stride for move in x.layout.moves]:
            shift = self._add(sum(steps[1:], steps[0]).value).position
        layout = replace(x.layout, moves=())
        return base.viewed(View(functools.partial(_view, layout, x.lens, x.is_writable), shift))

    def add_written(self) -> Aliases:
        trace, aliases = active(), []
        for at, (leaf, first) in enumerate(zip(trace.inputs, trace.builder.parameters, strict=True)):
            x = self._inputs.get(leaf)
            if x is None or x.is_scalar:
                continue
            if x.shape != trace.outer.real(x).shape:
                raise refuse("the function sets the shape of an argument", "use `x = x.reshape(...)`")
            if (last := trace.load(x.buffer).value) is not first:
                aliases.append((self._add(last).position, at))
        return tuple(aliases)


def _is_array(x: Any) -> TypeGuard[Traced]:
    return isinstance(x, Traced) and not x.is_scalar
