"""What the handler of an op works with. It takes an ImportContext and the op's inputs, and gives its outputs.

A handler that gives None leaves the op to TensorFlow's translation. One that finds a mistake raises any
TensorweldError, for the op then goes back to TensorFlow, which raises its own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.formulas import Element
from tensorweld.formats.importing import Constants
from tensorweld.formats.stablehlo.formulas import ExportedFormulas
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.types import Array, Axes, DType, Shape
from tensorweld.library import arrays
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor
from tensorweld.tensorflow.lowering import SHAPE_ELEMENTS
from tensorweld.tensorflow.rules.context import Check, raising_check
from tensorweld.tensorflow.trace import Edge, Op

Handlers: TypeAlias = Mapping[str, Callable[..., "Tensor | Sequence[Tensor] | None"]]


class ImportContext:
    """`status` is 0, or else the number of the first of `checks` that failed."""

    op: Op

    def __init__(self, b: Builder, tensors: dict[Edge, Tensor]) -> None:
        self.b = b
        self.tensors = tensors  # A variable's is its latest value.
        self.checks: dict[Check, int] = {}
        self.status = Tensor(b, b.full(0, DType.I32))
        self._constants = Constants()
        self._formulas = ExportedFormulas(self._constants)

    def tensor(self, edge: Edge) -> Tensor:
        if edge not in self.tensors:  # A constant.
            self.tensors[edge] = arrays.constant(self.b, np.asarray(tf.get_static_value(edge.tensor)))
        return self.tensors[edge]

    def attribute(self, name: str) -> Any:
        return self.op.operation.get_attr(name)

    def dtype(self, output: int = 0) -> DType:
        return DType.of(np.dtype(self.op.outputs[output].dtype.as_numpy_dtype))

    def add_check(self, holds: Tensor, check: Check) -> None:
        number = self.checks.setdefault(check, len(self.checks) + 1)
        all_hold = holds.reduce(Fn.AND, tuple(range(holds.rank))) if holds.rank else holds
        self.status = t.where(all_hold | (self.status != 0), self.status, number)

    def require_in_range(self, holds: Tensor) -> None:
        if not self.op.plain:
            raise UnsupportedError(f"{self.op.type} takes XLA's meaning only for exact sizes")
        self.add_check(holds, raising_check(self.op, self.op, "an index is out of range", Fault.INDEX))

    def constant(self, x: Tensor) -> Array | None:
        """Those elements of a small tensor that are the same in every call."""
        return self._constants.evaluate(x.value) if _is_small(x) else None

    def integers(self, x: Tensor) -> tuple[int, ...]:
        if (array := self.constant(x)) is None:
            raise UnsupportedError(f"an axis or a step of {self.op.type} depends on the data")
        return tuple(map(int, array.flat))

    def axes(self, x: Tensor, rank: int) -> Axes:
        return tuple(axis_in(rank, axis) for axis in self.integers(x))

    def axis(self, x: Tensor, rank: int) -> int:
        if x.rank:
            raise ShapeError(f"the axis of {self.op.type} must be a scalar")
        return self.axes(x, rank)[0]

    def formulas(self, x: Tensor) -> list[int | None]:
        """The elements, with None for each that the data decides."""
        elements = self._formulas.integers(_sizes(x).value)
        return [None if isinstance(each, Element) else each for each in elements]

    def sizes(self, x: Tensor, high: int | None = None) -> Shape:
        """The elements, with a symbol from 0 to `high` for each that the data decides."""
        found = []
        for at, each in enumerate(self._formulas.integers(_sizes(x).value)):
            if isinstance(each, Element):  # After a failure it could be anything, and would ask for memory.
                count = t.where(self.status == 0, arrays.flat(x).at(0, at), 0)
                each = self._formulas.define(self.b, each, count.value, high)
            found.append(each)
        return tuple(found)

    def shape(self, x: Tensor) -> Shape:
        if x.rank != 1:
            raise ShapeError(f"{self.op.type} needs a vector of sizes, not {x.value.type}")
        return self.sizes(x)

    def vector(self, sizes: Sequence[int], dtype: DType) -> Tensor:
        parts = [Tensor(self.b, self.b.full(size, dtype, (1,))) for size in sizes]
        return t.concatenate(parts, 0) if parts else Tensor(self.b, self.b.full(0, dtype, (0,)))


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def _is_small(x: Tensor) -> bool:
    return x.value.type.is_static and x.value.type.size <= SHAPE_ELEMENTS


def _sizes(x: Tensor) -> Tensor:
    if not _is_small(x) or not x.dtype.is_integer:
        raise UnsupportedError(f"sizes must be a few integers, not {x.value.type}")
    return x
