"""A polynomial that stands in for a smooth function on an interval."""

from dataclasses import dataclass

from tensorweld.ir.types import DType
from tensorweld.library.tensor import Tensor, polynomial


@dataclass(frozen=True, slots=True)
class Fit:
    """Coefficients of the powers of `x - center`, lowest first: for f64, and fewer for f32 if it is used."""

    center: float
    double: tuple[float, ...]
    single: tuple[float, ...] = ()

    def __call__(self, x: Tensor) -> Tensor:
        coefficients = self.double if x.dtype is DType.F64 else self.single
        return polynomial(x - self.center if self.center else x, coefficients)
