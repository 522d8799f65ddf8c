"""The border of the package: operands are checked, and get one batch axis and a wide enough type."""

import math
from dataclasses import dataclass

from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, Kind, Shape
from tensorweld.library.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """The batch axes and element type that the operands of one operation share."""

    b: Builder
    shape: Shape
    dtype: DType

    @staticmethod
    def of(b: Builder, a: Value, operation: str, *, square: bool = False) -> "Batch":
        if a.rank < 2 or a.dtype.kind not in Kind.INEXACT:
            raise ShapeError(f"{operation} needs matrices of floats or complex numbers, not {a.type}")
        if square and a.shape[-1] != a.shape[-2]:
            raise ShapeError(f"{operation} needs square matrices, not {a.type}")
        return Batch(b, a.shape[:-2], a.dtype)

    def holds(self, x: Value, *sizes: int) -> bool:
        """Whether `x` has one array of these sizes for each matrix."""
        return x.dtype is self.dtype and x.shape == (*self.shape, *sizes)

    def flatten(self, x: Value) -> Tensor:
        shape = (math.prod(self.shape), *x.shape[len(self.shape) :])
        return Tensor(self.b, x).reshape(shape).astype(x.dtype.accumulator)

    def restore(self, x: Tensor) -> Value:
        narrowed = x.astype(self.dtype.real) if x.dtype.is_float else x
        return narrowed.reshape((*self.shape, *x.shape[1:])).value

    def zeros(self, dtype: DType, *sizes: int) -> Value:
        return self.b.full(0, dtype, (*self.shape, *sizes))
