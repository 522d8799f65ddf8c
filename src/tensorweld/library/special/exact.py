"""Functions that work in their operands' own type."""

from tensorweld.ir.types import DType, Kind
from tensorweld.library.tensor import Tensor, imag, is_nan, make_complex, real, where


def square(x: Tensor) -> Tensor:
    if not x.dtype.is_complex:
        return x * x
    a, b = real(x), imag(x)
    # Unlike a^2 - b^2, the factored form does not cancel.
    difference = where(abs(a) == abs(b), a - a, (a - b) * (a + b))
    return make_complex(difference, 2 * (a * b))


def next_after(x: Tensor, target: Tensor) -> Tensor:
    """Floats of one sign are ordered as their bits are."""
    bits = x.bits()
    stepped = where((x < target) == (x < -x), bits - 1, bits + 1).view(x.dtype)
    stepped = where(is_nan(stepped), x * 0, stepped)  # Some 8-bit floats have NaN in place of -0.
    least = bits.like(1).view(x.dtype)
    stepped = where(x == 0, where(target < x, -least, least), stepped)
    return where(is_nan(x), x, where(is_nan(target) | (x == target), target, stepped))


def multiply_high(x: Tensor, y: Tensor) -> Tensor:
    """The upper half of the product of two integers."""
    dtype = x.dtype
    if dtype.bits < 64:
        wide = DType.sized(dtype.kind, 2 * dtype.bits)
        return (x.astype(wide) * y.astype(wide) >> dtype.bits).astype(dtype)
    mask = 2**32 - 1
    (a, b), (c, d) = ((word >> 32, word & mask) for word in (x.bits(), y.bits()))
    middle = a * d + (b * d >> 32)
    high = (a * c + (middle >> 32) + (b * c + (middle & mask) >> 32)).view(dtype)
    if dtype.kind is Kind.UNSIGNED:
        return high
    # Read as unsigned, a negative factor was 2^64 too large.
    return high - where(x < 0, y, 0) - where(y < 0, x, 0)
