"""NumPy's rules for sizes, put so that a symbolic one is asked as little as possible.

Most questions cost a guard, which ordinary sizes all meet. One about a size that changes inside a loop may
have no answer at all.
"""

import math
from collections.abc import Callable
from typing import TypeVar

from tensorweld.errors import BadValueError
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import Size, UndecidedError, exact_quotient, larger, smaller
from tensorweld.ir.types import Shape
from tensorweld.numpy.errors import NoFormulaError

T = TypeVar("T")
U = TypeVar("U")


def decided(question: Callable[[], T], otherwise: U) -> T | U:
    try:
        return question()
    except (UndecidedError, NoFormulaError):
        return otherwise


def is_implied(margin: int) -> bool:
    """Whether the guards so far show that it is not negative."""
    return (
        guards.implies(margin) if isinstance(margin, Size) and (guards := Guards.current()) else margin >= 0
    )


def is_assumed(margin: int) -> bool:
    """Whether it is not negative in this call. Only a yes is guarded, so a no must be right for any size."""
    return guards.assume(margin) if isinstance(margin, Size) and (guards := Guards.current()) else margin >= 0


def long_axes(shape: Shape) -> Shape:
    """The sizes that may be more than 1."""
    return tuple(size for size in shape if isinstance(size, Size) or size > 1)


def bounded(size: int, limit: int) -> int:
    """`min`. At a tie it takes `size`, so the guard also holds for a larger limit."""
    try:
        return size if size <= limit else limit
    except UndecidedError:
        return smaller(size, limit)


def not_negative(size: int) -> int:
    try:
        return size if size >= 0 else 0
    except UndecidedError:
        return larger(size, 0)


def position(end: int, size: int) -> int:
    """Where a slice that goes forwards starts or stops."""
    return bounded(end, size) if end >= 0 else not_negative(end + size)


def reshaped(total: int, shape: Shape) -> Shape:
    """The shape, with any negative size worked out."""
    unknown = [axis for axis, size in enumerate(shape) if size < 0]
    if len(unknown) > 1:
        raise BadValueError("can only specify one unknown dimension")
    rest = math.prod(size for axis, size in enumerate(shape) if axis not in unknown)
    found = shape
    if unknown and rest > 0:
        size = exact_quotient(total, rest)
        found = tuple(
            n if axis not in unknown else total // rest if size is None else size
            for axis, n in enumerate(shape)
        )
    if (unknown and found is shape) or math.prod(found) != total:
        raise BadValueError(f"cannot reshape array of size {total} into shape {shape}")
    return found


def axis_text(size: int) -> str:
    """For the message of a failure at run time."""
    return "its axis" if isinstance(size, Size) else f"an axis with size {size}"
