"""The elementwise functions of the chlo dialect, and two of StableHLO's, in primitives.

Narrow floats are computed in f32, or in f64 where f32 is, and rounded once.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Final

from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, Kind
from tensorweld.library import complex, elementary, floats, tensor
from tensorweld.library.complex import Complex, in_double
from tensorweld.library.special import functions
from tensorweld.library.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Special:
    """Called with a builder and the operands, which have one type."""

    name: str
    formula: Callable[..., Tensor]
    kinds: Kind = Kind.FLOAT
    arity: int = 1

    def __call__(self, b: Builder, *operands: Value) -> Value:
        types = [x.type for x in operands]
        if len(types) != self.arity or len(set(types)) != 1:
            wanted = "one operand" if self.arity == 1 else "two operands of one type"
            raise ShapeError(f"{self.name} needs {wanted}, got {types}")
        if types[0].dtype.kind not in self.kinds:
            raise ShapeError(f"{self.name} is not defined for {types[0].dtype}")
        return self.formula(*(Tensor(b, x) for x in operands)).value


def _single(formula: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: formula(x.astype(x.dtype.accumulator)).astype(x.dtype)


def _double(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *xs: formula(*(x.astype(DType.F64) for x in xs)).astype(xs[0].dtype)


def _inexact(name: str, on_real: Callable[[Tensor], Tensor], on_complex: Callable[..., Complex]) -> Special:
    def formula(x: Tensor) -> Tensor:
        return in_double(on_complex)(Complex.of(x)).joined() if x.dtype.is_complex else _single(on_real)(x)

    return Special(name, formula, Kind.INEXACT)


def _is(x: Tensor, infinity: float) -> Tensor:
    return x.astype(x.dtype.accumulator) == infinity  # Some 8-bit floats cannot spell an infinity.


EXP2: Final = _inexact("exp2", floats.exp2, lambda z: complex.exp(z.scaled(math.log(2))))
LOG2: Final = _inexact("log2", floats.log2, lambda z: complex.log(z).scaled(math.log2(math.e)))

SPECIAL: Final[Mapping[str, Special]] = {
    special.name: special
    for special in (
        _inexact("acos", elementary.acos, complex.acos),
        _inexact("acosh", elementary.acosh, complex.acosh),
        _inexact("asin", elementary.asin, complex.asin),
        _inexact("asinh", elementary.asinh, complex.asinh),
        _inexact("atan", elementary.atan, complex.atan),
        _inexact("atanh", elementary.atanh, complex.atanh),
        _inexact("cosh", elementary.cosh, complex.cosh),
        _inexact("sinh", elementary.sinh, complex.sinh),
        Special("tan", tensor.tan, Kind.INEXACT),
        Special("erf", tensor.erf),
        Special("erfc", _single(functions.erfc)),
        Special("erf_inv", _single(functions.erf_inv)),
        Special("lgamma", _double(functions.lgamma)),
        Special("digamma", _double(functions.digamma)),
        Special("polygamma", _double(functions.polygamma), arity=2),
        Special("zeta", _double(functions.zeta), arity=2),
        Special("bessel_i1e", _double(functions.i1e)),
        Special("conj", tensor.conj, Kind.INEXACT),
        Special("square", functions.square, Kind.NUMBER),
        Special("next_after", functions.next_after, arity=2),
        Special("mulhi", functions.multiply_high, Kind.INTEGER, arity=2),
        Special("is_inf", tensor.is_inf),
        Special("is_pos_inf", lambda x: _is(x, math.inf)),
        Special("is_neg_inf", lambda x: _is(x, -math.inf)),
    )
}
