"""Division that rounds down, as Python's does. What an integer divided by zero gives is left to callers."""

from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor


def _overshoots(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether truncating a quotient has rounded it up."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def remainder(x: Tensor, y: Tensor, signed_zeros: bool = True) -> Tensor:
    """It has the sign of `y`. Without `signed_zeros`, a zero keeps that of `x`."""
    rest = x % y
    floored = t.where(_overshoots(rest, y), rest + y, rest)
    return t.where(rest == 0, t.copysign(0, y), floored) if signed_zeros and x.dtype.is_float else floored


def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    quotient, rest = x / y, x % y
    excess = _overshoots(rest, y).astype(x.dtype)
    if not x.dtype.is_float:
        return quotient - excess
    # The floor of the rounded quotient would be one too many for 1 // 0.1.
    near = (x - rest) / y - excess
    whole = t.where(near - t.floor(near) > 0.5, t.floor(near) + 1, t.floor(near))
    return t.where(y == 0, quotient, t.where(near == 0, t.copysign(0, quotient), whole))
