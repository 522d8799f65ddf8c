"""A graph under construction: the whole program, a branch or a loop's body."""

from collections.abc import Mapping, Sequence
from typing import Final

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.checks import Checks
from tensorweld.frontends.constants import Constants
from tensorweld.frontends.onnx.site import Item, TensorList
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.types import Array, TensorType
from tensorweld.library.tensor import Tensor, where

MAX_FIXED_ELEMENTS: Final = 256  # Of an argument whose value a program is compiled for.


class NotKnownError(UnsupportedError):
    """A shape depends on a value that only the running program has."""


class ValuesNeeded(Exception):
    """Importing must start again, with the values of the arguments at `positions`."""

    def __init__(self, positions: Sequence[int]) -> None:
        self.positions = positions


class Facts:
    """What the regions of one program share."""

    def __init__(self) -> None:
        self.checks = Checks()
        self.constants = Constants()
        self.sources: dict[Value, Value] = {}  # Of the parameters that regions capture.
        self.fixable: dict[Value, int] = {}  # The positions of the arguments whose values may be asked for.

    def deciding(self, root: Value) -> list[int]:
        """The arguments whose values would make `root` known, if there are such."""
        positions, seen, pending = [], {root}, [root]
        while pending:
            value = pending.pop()
            if self.constants.evaluate(value) is not None:
                continue
            inputs = {self.sources[value]} if value in self.sources else set(value.operands)
            if value in self.fixable:
                positions.append(self.fixable[value])
            elif not inputs:
                return []
            pending += inputs - seen
            seen |= inputs
        return positions


class Region:
    """A graph is closed, so what it uses of its parent's becomes a parameter."""

    def __init__(self, facts: Facts, parent: "Region | None" = None) -> None:
        self.b: Builder = Builder(parent.b.where if parent else None)
        self.status: Value | None = None
        self.captured: dict[Value, Value] = {}  # The parameter for each of the parent's values.
        self._facts = facts
        self._parent = parent

    def nested(self) -> "Region":
        return Region(self._facts, self)

    def parameter(self, type: TensorType) -> Tensor:
        return Tensor(self.b, self.b.parameter(type))

    def argument(self, position: int, type: TensorType, values: Mapping[int, Array]) -> Tensor:
        """One whose value is given stays a parameter, so that the work on it is still compiled."""
        x = self.parameter(type)
        if position in values:
            self._facts.constants.bind(x.value, Builder().constant(values[position].copy()))
        elif type.size <= MAX_FIXED_ELEMENTS:
            self._facts.fixable[x.value] = position
        return x

    def capture(self, x: Tensor) -> Tensor:
        if x.b is self.b or self._parent is None:
            return x
        outer = self._parent.capture(x).value
        if outer not in self.captured:
            inner = self.captured[outer] = self.b.parameter(outer.type)
            self._facts.sources[inner] = outer
            self._facts.constants.bind(inner, outer)
        return Tensor(self.b, self.captured[outer])

    def capture_item(self, x: Item) -> Item:
        if isinstance(x, TensorList):
            return TensorList(tuple(map(self.capture, x.tensors)))
        return self.capture(x) if isinstance(x, Tensor) else x

    def if_known(self, x: Tensor) -> Array | None:
        return self._facts.constants.evaluate(x.value)

    def known(self, x: Tensor, what: str) -> Array:
        array = self.if_known(x)
        if array is not None:
            return array
        if positions := self._facts.deciding(x.value):
            raise ValuesNeeded(positions)
        raise NotKnownError(
            f"{what} decides a shape, but is not known until the program runs",
            fix=f"compute it from shapes, constants and inputs of at most {MAX_FIXED_ELEMENTS} elements",
        )

    def require(self, holds: Tensor, failure: ops.Failure) -> None:
        array = self.if_known(holds)
        if array is None or not array.all():  # Even a sure failure waits: its branch may not be taken.
            self.status = self._facts.checks.require(self.status, holds, failure)

    def adopt(self, status: Value) -> None:
        """Takes on the status that a branch or loop ended with."""
        earlier = None if self.status is None else Tensor(self.b, self.status)
        self.status = (
            status if earlier is None else where(earlier == 0, Tensor(self.b, status), earlier).value
        )

    def finish(
        self, parameters: Sequence[Value], captures: Sequence[Value], results: Sequence[Value]
    ) -> Graph:
        """`captures` are the parent's values that are passed after `parameters`. Some may be unused."""
        rest = [self.captured.get(x) or Value(x.type) for x in captures]
        return Graph((*parameters, *rest), tuple(self.b.nodes), tuple(results))
