"""One node of a model, as its handler sees it.

    def _leaky_relu(ctx: ImportContext) -> Tensor:
        x = ctx.input(0)
        return where(x < 0, x * ctx.number("alpha", 0.01), x)

    OPS: Final[Table] = {"LeakyRelu": _leaky_relu}

A table's key is the op's name, after its domain if it has one, as in "ai.onnx.ml.Scaler". An op with no
handler is expanded from the function body in its schema, if there is one.

A handler sees only nodes that fit their schema: the number of inputs and outputs, the names and kinds of
the attributes, and the kinds of the element types. It sees opsets from 7 on, so it must refuse an old
version whose meaning it does not know. The errors that it raises get the node's location.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.formulas import Element, Formulas
from tensorweld.formats.importing import Constants
from tensorweld.formats.limits import MAX_RANK
from tensorweld.formats.onnx.model import dtype_of
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder, OpenRegion
from tensorweld.ir.graph import Value
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import MOST, estimate
from tensorweld.ir.types import Array, Axes, DType, TensorType
from tensorweld.library.arrays import flat
from tensorweld.library.tensor import Tensor

T = TypeVar("T")
_REQUIRED: Any = object()

MAX_FIXED_ELEMENTS: Final = 256  # Of an argument whose value a program is compiled for.
_NEEDS_SIZES: Final = (
    "use the cpu back end, and no memory_limit, autotune, quantize, prune or save with shapes"
)


@dataclass(frozen=True, slots=True, eq=False)
class TensorList:
    """A sequence. Its length is known at compile time."""

    tensors: tuple[Tensor, ...]


class Nothing:
    """An optional that is empty. One that is not is simply what it holds."""


Item: TypeAlias = Tensor | TensorList | Nothing


class ImportContext:
    """`opset` is that of the op's domain. `outputs` has a name for each, which is empty if it is skipped."""

    def __init__(
        self,
        context: "Region",
        op: str,
        opset: int,
        items: Sequence[Item | None],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
    ) -> None:
        self.context = context
        self.b = context.b
        self.op = op
        self.opset = opset
        self.items = items
        self.outputs = outputs
        self.attributes = attributes

    @property
    def inputs(self) -> list[Tensor]:
        """All of them, for an op that takes any number."""
        return [self.input(index) for index in range(len(self.items))]

    def input(self, index: int) -> Tensor:
        x = self.optional(index)
        if x is None:
            raise ShapeError(f"input {index} is missing")
        return x

    def optional(self, index: int) -> Tensor | None:
        x = self.items[index] if index < len(self.items) else None
        if x is None or isinstance(x, Tensor):
            return x
        raise ShapeError(f"input {index} must be a tensor")

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def known(self, index: int) -> Array:
        """The input's value, where a formula will not do.

        If it comes from small arguments or from sizes, the program is compiled for each value of those.
        """
        return self.context.known(self.input(index), f"input {index}")

    def known_integers(self, index: int) -> tuple[int, ...] | None:
        """The flattened elements of `known`, or None if the input is left out."""
        return None if self.optional(index) is None else tuple(map(int, self.known(index).reshape(-1)))

    def known_vector(self, index: int) -> tuple[int, ...] | None:
        """As `known_integers`, for an input that must have rank 1."""
        return (
            None
            if self.optional(index) is None
            else tuple(map(int, self.context.known(self.vector(index), f"input {index}")))
        )

    def sizes(self, index: int) -> tuple[int, ...] | None:
        """As `known_integers`, but each may be a formula, or a size that the data decides."""
        return None if (x := self.optional(index)) is None else self.context.sizes(x, f"input {index}")

    def size_vector(self, index: int) -> tuple[int, ...] | None:
        """As `sizes`, for an input that must have rank 1."""
        return (
            None if self.optional(index) is None else self.context.sizes(self.vector(index), f"input {index}")
        )

    def known_number(self, index: int) -> Any:
        """The one element of `known`, as a Python number."""
        self.scalar(index)
        return self.known(index).item()

    def defines_local_size(self) -> bool:
        """For an op whose result's size the data decides: whether it is in a loop or a branch."""
        if Guards.current() is None:
            raise NotKnownError(f"the size of the result of {self.op} depends on the data", fix=_NEEDS_SIZES)
        return self.context.is_nested

    def if_known(self, index: int) -> Array | None:
        """The input's value, if it is small and depends on no argument but those that `known` has fixed."""
        return self.context.if_known(self.input(index))

    def vector(self, index: int) -> Tensor:
        if (x := self.input(index)).rank != 1:
            raise ShapeError(f"input {index} must have rank 1, but is {x.value.type}")
        return x

    def scalar(self, index: int, most_axes: int = MAX_RANK) -> Tensor:
        """An input of one element, with rank 0."""
        x = self.input(index)
        if x.value.type.size != 1 or x.rank > most_axes:
            raise ShapeError(f"input {index} must be a scalar, but is {x.value.type}")
        return x.reshape(())

    def constant(self, array: Array) -> Tensor:
        return Tensor(self.b, self.b.constant(np.array(array)))  # A copy: it may be of an argument.

    def full(self, number: complex, dtype: DType, shape: Sequence[int] = ()) -> Tensor:
        return Tensor(self.b, self.b.full(number, dtype, tuple(shape)))

    def require(self, holds: Tensor, problem: str, fault: ops.Fault = ops.Fault.INDEX) -> None:
        """Makes a call raise an error unless every element of `holds` is true."""
        self.context.require(holds, ops.Failure(fault, problem, self.b.where))

    def has(self, name: str) -> bool:
        return name in self.attributes

    def integer(self, name: str, default: int = _REQUIRED) -> int:
        return self._attribute(name, default)

    def integers(self, name: str, default: Sequence[int] = _REQUIRED) -> tuple[int, ...]:
        return tuple(self._attribute(name, default))

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.integer(name, default)
        if value not in (0, 1):  # Runtimes differ on what any other number means.
            raise ShapeError(f"the attribute {name} is {value}, but must be 0 or 1")
        return bool(value)

    def number(self, name: str, default: float = _REQUIRED) -> float:
        return self._attribute(name, default)

    def numbers(self, name: str, default: Sequence[float] = _REQUIRED) -> tuple[float, ...]:
        return tuple(self._attribute(name, default))

    def text(self, name: str, default: str = _REQUIRED) -> str:
        return self._attribute(name, default)

    def texts(self, name: str, default: Sequence[str] = _REQUIRED) -> tuple[str, ...]:
        return tuple(self._attribute(name, default))

    def choice(self, name: str, default: str, meanings: Mapping[str, T]) -> T:
        """What a text attribute means."""
        text = self.text(name, default)
        if text not in meanings:
            raise UnsupportedError(f"{name} is {text!r}, but must be one of {', '.join(meanings)}")
        return meanings[text]

    def array(self, name: str) -> Array:
        constant: ops.Constant = self._attribute(name, _REQUIRED)
        return constant.array

    def dtype(self, name: str, default: DType = _REQUIRED) -> DType:
        """An attribute that holds the number of an element type. 0 stands for the default."""
        code = self.integer(name) if default is _REQUIRED else self.integer(name, 0)
        return dtype_of(code) if code or default is _REQUIRED else default

    def axis(self, rank: int, default: int = _REQUIRED) -> int:
        """The attribute `axis`, counted from the start."""
        return normal_axis(self.integer("axis", default), rank)

    def _attribute(self, name: str, default: T) -> T:
        value: T = self.attributes.get(name, default)
        if value is _REQUIRED:
            raise ShapeError(f"the attribute {name} is missing")
        return value


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def normal_axes(axes: Sequence[int], rank: int) -> Axes:
    normal = tuple(normal_axis(axis, rank) for axis in axes)
    if len(set(normal)) < len(normal):
        raise ShapeError(f"the axes {list(axes)} name one axis twice")
    return normal


# A handler may give more results than the node has outputs, and None for one that it does not want.
Handler: TypeAlias = Callable[[ImportContext], Item | Sequence[Item | None]]
Table: TypeAlias = Mapping[str, Handler]


# A graph under construction: the whole program, a branch or a loop's body.


class NotKnownError(UnsupportedError):
    """A shape depends on a value that only the running program has."""


class ValuesNeeded(Exception):
    """Importing must start again, with the values of the arguments at `positions`."""

    def __init__(self, positions: Sequence[int]) -> None:
        self.positions = positions


class Facts:
    """What the regions of one program share.

    Args:
        prefers_values: Whether to compile for an argument's value where a size could be read from it.
    """

    def __init__(self, prefers_values: bool) -> None:
        self.prefers_values = prefers_values
        self.constants, self.specialised = Constants(), Constants(fixes_sizes=True)
        self.formulas = Formulas(self.constants)
        self.defined: dict[Element, int] = {}  # The sizes that the data decides.
        self.fixable: dict[Value, int] = {}  # The positions of the arguments whose values may be asked for.

    def bind(self, parameter: Value, source: Value) -> None:
        self.constants.bind(parameter, source)
        self.specialised.bind(parameter, source)

    def deciding(self, root: Value) -> list[int]:
        """The arguments whose values would make `root` known, if there are such."""
        positions, seen, pending = [], {root}, [root]
        while pending:
            value = pending.pop()
            if self.constants.evaluate(value) is not None or isinstance(value.op, ops.SizeValue):
                continue
            inputs = set(self.constants.inputs(value))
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
        self.b: Builder = parent.b.nested() if parent else Builder()
        self.captured: dict[Value, Value] = {}  # The parameter for each of the parent's values.
        self._facts = facts
        self._parent = parent

    def nested(self) -> "Region":
        return Region(self._facts, self)

    def parameter(self, type: TensorType) -> Tensor:
        return Tensor(self.b, self.b.parameter(type))

    def argument(self, position: int, type: TensorType, values: Mapping[int, Array]) -> Tensor:
        """One whose value is given stays a parameter, so that the work on it is still compiled."""
        x = self.parameter(
            TensorType(type.dtype, tuple(map(int, type.shape))) if position in values else type
        )
        if position in values:
            self._facts.bind(x.value, Builder().constant(values[position].copy()))
        elif estimate(type.size) <= MAX_FIXED_ELEMENTS:
            self._facts.fixable[x.value] = position
        return x

    def capture(self, x: Tensor) -> Tensor:
        if x.b is self.b or self._parent is None:
            return x
        outer = self._parent.capture(x).value
        if outer not in self.captured:
            inner = self.captured[outer] = self.b.parameter(outer.type)
            self._facts.bind(inner, outer)
        return Tensor(self.b, self.captured[outer])

    def capture_item(self, x: Item) -> Item:
        if isinstance(x, TensorList):
            return TensorList(tuple(map(self.capture, x.tensors)))
        return self.capture(x) if isinstance(x, Tensor) else x

    def if_known(self, x: Tensor) -> Array | None:
        return self._facts.constants.evaluate(x.value)

    def formulas(self, x: Tensor) -> tuple[int, ...] | None:
        """The flattened elements, if they are integers that depend only on sizes."""
        elements = self._elements(x)
        sizes = tuple(each for each in elements if not isinstance(each, Element))
        return sizes if len(sizes) == len(elements) else None

    def _elements(self, x: Tensor) -> Sequence[int | Element]:
        if (array := self.if_known(x)) is not None and not x.dtype.is_float:
            return list(map(int, array.flat))
        return self._facts.formulas.integers(x.reshape(tuple(map(int, x.shape))).value)

    def known(self, x: Tensor, what: str) -> Array:
        if (array := self.if_known(x)) is not None:
            return array
        if not x.dtype.is_float and (sizes := self.formulas(x)) is not None:
            return np.array(list(map(int, sizes)), x.dtype.numpy).reshape(tuple(map(int, x.shape)))
        if positions := self._facts.deciding(x.value):
            raise ValuesNeeded(positions)
        if (array := self._facts.specialised.evaluate(x.value)) is not None:
            return array
        fix = f"compute it from shapes, constants and inputs of at most {MAX_FIXED_ELEMENTS} elements"
        raise NotKnownError(f"{what} decides a shape, but is not known until the program runs", fix=fix)

    @property
    def is_nested(self) -> bool:
        return self._parent is not None

    def reads_at_run_time(self, x: Tensor, is_bounded: bool = False) -> bool:
        """Whether sizes that depend on this tensor, which has no formula, are left to the running program.

        In a loop or a branch, that takes a bound.
        """
        may_define = Guards.current() is not None and (is_bounded or not self.is_nested)
        return may_define and not (self._facts.prefers_values and self._facts.deciding(x.value))

    def sizes(self, x: Tensor, what: str, low: int = -MOST, high: int | None = None) -> tuple[int, ...]:
        """The flattened elements of integers. Each that the data decides must be from `low` to `high`."""
        if (sizes := self.formulas(x)) is not None:
            return sizes
        if not self.reads_at_run_time(x):
            return tuple(map(int, self.known(x, what).flat))
        return tuple(self._defined(y, low, high) if isinstance(y, Element) else y for y in self._elements(x))

    def _defined(self, element: Element, low: int, high: int | None) -> int:
        if element not in self._facts.defined:
            count = flat(Tensor(self.b, element.tensor)).at(0, element.index)
            self._facts.defined[element] = self.b.define_size(count.value, high, low)
        return self._facts.defined[element]

    def decided(self, condition: Tensor, what: str) -> bool:
        """If the data decides it, the program is compiled for each outcome that it meets."""
        if self.is_nested:
            return bool(self.known(condition, what))
        return self.sizes(condition.astype(DType.I64), what, 0, 1)[0] != 0

    def require(self, holds: Tensor, failure: ops.Failure) -> None:
        array = self.if_known(holds)
        if array is None or not array.all():  # Even a sure failure waits: its branch may not be taken.
            self.b.require(holds.value, failure)

    def block(
        self, parameters: Sequence[Value], captures: Sequence[Value], results: Sequence[Value]
    ) -> OpenRegion:
        """`captures` are the parent's values that are passed after `parameters`. Some may be unused."""
        return self.b.block(
            results, [*parameters, *(self.captured.get(x) or Value(x.type) for x in captures)]
        )
