"""The steps of a math function that are written differently from one target to the next."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorweld.ir.types import DType
from tensorweld.kernels.loops.builder import rarely
from tensorweld.kernels.loops.expr import Expr, Operand, Prim, apply
from tensorweld.kernels.math import emulation
from tensorweld.kernels.math.floats import mantissa_bits
from tensorweld.target.cpu import Target

_LONGEST_HORNER = 6


@dataclass(frozen=True, slots=True)
class Arithmetic:
    fused: tuple[DType, ...]  # The types that have an FMA.
    has_avx512: bool
    has_rounding: bool
    has_doubles: bool

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def of(target: Target) -> "Arithmetic":
        return Arithmetic(
            fused=tuple(filter(target.has_fma, (DType.F32, DType.F64))),
            has_avx512=target.has("avx512f") and target.has("avx512vl"),
            has_rounding=not target.has("vfp4d16sp"),
            has_doubles=target.has_doubles,
        )

    def rounded(self, prim: Prim, x: Expr) -> Expr:
        """FLOOR, CEIL, TRUNC or ROUND."""
        return apply(prim, x) if self.has_rounding else emulation.rounded(prim, x)

    def sqrt(self, x: Expr) -> Expr:
        return apply(Prim.SQRT, x) if self.has_doubles or x.dtype is DType.F32 else emulation.double_sqrt(x)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Expr:
        """x * y + z, rounded once if the target can, and twice if not."""
        fused = apply(Prim.FMA, x, y, z)
        return fused if fused.dtype in self.fused else apply(Prim.MUL, x, y) + z

    def horner(self, x: Expr, coefficients: Sequence[Operand]) -> Expr:
        """The fewest instructions and the least error. There must be two coefficients or more."""
        total = self.fma(x, coefficients[-1], coefficients[-2])
        for coefficient in reversed(coefficients[:-2]):
            total = self.fma(total, x, coefficient)
        return total

    def estrin(self, x: Expr, coefficients: Sequence[Operand]) -> Expr:
        """The shortest chain of dependent instructions."""
        if len(coefficients) <= 3:
            return self.horner(x, coefficients)
        return self.estrin(x * x, self._pairs(x, coefficients))

    def polynomial(self, x: Expr, coefficients: Sequence[Operand]) -> Expr:
        """A long chain would fill the processor's scheduler, so only the leading terms use Horner's rule."""
        if len(coefficients) <= _LONGEST_HORNER:
            return self.horner(x, coefficients)
        leading = len(coefficients) // 4
        tail = self.horner(x * x, self._pairs(x, coefficients[leading:]))
        return self.horner(x, [*coefficients[:leading], tail])

    def _pairs(self, x: Expr, coefficients: Sequence[Operand]) -> list[Operand]:
        pairs = [coefficients[start : start + 2] for start in range(0, len(coefficients), 2)]
        return [self.horner(x, pair) if len(pair) == 2 else pair[0] for pair in pairs]

    def two_product(self, x: Expr, y: Expr) -> tuple[Expr, Expr]:
        """The rounded product, and what the rounding lost. Nothing may be close to overflow."""
        product = x * y
        if x.dtype in self.fused:
            return product, self.fma(x, y, -product)
        (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
        return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low

    def rarely(self, mask: Expr, usual: Expr, slow: Callable[..., Expr], *arguments: Expr) -> Expr:
        """The loop IR's `rarely`, for a `slow` that takes this object in place of a builder."""
        return rarely(mask, usual, _bound(slow, self), *arguments)


@functools.cache  # Routines are shared by the identity of their function.
def _bound(slow: Callable[..., Expr], m: Arithmetic) -> Callable[..., Expr]:
    return lambda _, *arguments: slow(m, *arguments)


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """Veltkamp's split into two floats so short that their products are exact."""
    scaled = x * (2.0 ** (mantissa_bits(x.dtype) // 2 + 1) + 1)
    high = scaled - (scaled - x)
    return high, x - high
