"""Which arguments are inputs of the program, and what the traced function gets for each.

An int is built in until it is seen to change. Its magnitude then becomes a symbol, as a dimension does.
"""

import enum
from collections.abc import Sequence
from typing import Any, Final, NoReturn

import numpy as np

from tensorweld.driver.variants import Count
from tensorweld.errors import ArgumentError
from tensorweld.ir.sizes import MOST, Size, symbols_in
from tensorweld.ir.types import Array, Resident, Shape
from tensorweld.numpy import trees
from tensorweld.numpy.array import Traced, is_supported, length, scalar
from tensorweld.numpy.errors import is_users, leaked, uncatchable, users_line
from tensorweld.numpy.operators import BINARY, Operators
from tensorweld.numpy.purity import GENERATORS
from tensorweld.numpy.trace import Buffer, Trace, active

_SPECIAL: Final = """getattr getitem setitem len iter bool contains call float index array
array_ufunc array_function eq ne lt le gt ge neg abs invert"""
_MOST_COUNTS: Final = 32  # More ints than this are data, and none of them gets a symbol.
USES: Final = _SPECIAL.split() + [side + name for side in ("", "r") for name in BINARY]


class Role(enum.Enum):
    ARRAY = enum.auto()
    SCALAR = enum.auto()  # One of NumPy's.
    PYTHON = enum.auto()  # A float or complex.
    GENERATOR = enum.auto()  # Of random numbers.
    UNUSABLE = enum.auto()  # It can neither be an input nor be compared, so the function must not use it.


def role(x: Any) -> Role | None:
    """None if it is static, or is to be taken apart."""
    kind = type(x)
    if kind in (float, complex):
        return Role.PYTHON
    if kind in (np.ndarray, np.memmap) or isinstance(x, Resident):
        return Role.ARRAY if is_supported(x.dtype) else Role.UNUSABLE
    if isinstance(x, np.void):  # A record is a view of its array.
        return Role.UNUSABLE
    if isinstance(x, np.generic):
        return Role.SCALAR if is_supported(x.dtype) else None
    if kind in GENERATORS:
        return Role.GENERATOR
    if kind is slice or trees.parts(x) is not None:
        return None
    return None if _is_fixed(x) else Role.UNUSABLE


def _is_fixed(x: Any) -> bool:
    """Whether an equal value in a later call can be taken to mean the same."""
    kind: Any = type(x)
    # The attributes of such an object may change, but a base from a library keeps us from copying it.
    is_opaque = is_users(kind.__module__) and kind.__hash__ is object.__hash__ and kind.__dictoffset__
    if hasattr(kind, "__array__") or (is_opaque and not isinstance(x, type)):
        return False
    try:
        hash(x)
    except TypeError:
        return False
    return True


class Unusable:
    """An object may have such an attribute, as long as the method leaves it alone."""

    def __init__(self, path: str, x: Any) -> None:
        kind = f"an array of {x.dtype}" if type(x) is np.ndarray else f"an object of type {type(x).__name__}"
        self._problem = f"the argument `{path}` is {kind}, which tw.jit cannot take"

    def refuse(self, *arguments: Any, **named: Any) -> NoReturn:
        fix = "pass plain NumPy arrays of numbers, hashable values, or tuples, lists and dicts of them"
        raise uncatchable(ArgumentError(self._problem, where=users_line(), fix=fix))


for _name in USES:
    setattr(Unusable, f"__{_name}__", Unusable.refuse)


def is_leaf(x: Any) -> bool:
    return type(x) is int or role(x) is not None


def shaped(leaves: Sequence[Any], with_ints: bool) -> dict[int, Any]:
    """The leaves that may have symbols, by position."""
    ints = {at: x for at, x in enumerate(leaves) if type(x) is int and abs(x) <= MOST}
    counts = {at: Count((abs(x), 0)) for at, x in ints.items() if with_ints and len(ints) <= _MOST_COUNTS}
    return {at: x for at, x in enumerate(leaves) if role(x) is Role.ARRAY} | counts


def as_input(x: Any) -> Array:
    """What the compiled code is passed for a leaf."""
    return np.empty((abs(x), 0)) if type(x) is int else np.asarray(x)


def parameter(x: Any, position: int, path: str, shape: Shape | None) -> Any:
    """`shape` is that of what `shaped` gave, with symbols for the sizes that change."""
    if type(x) is int:
        return _count(x, position, shape) if shape and isinstance(shape[0], Size) else x
    if isinstance(x, Operators):
        raise leaked()
    trace, kind = active(), role(x)
    if kind is Role.UNUSABLE:
        return Unusable(path, x)
    if kind is not Role.ARRAY:
        return number_input(trace, x, position)
    for axis, size in enumerate(shape or ()):
        for symbol in symbols_in(size):
            trace.guards.places[symbol], trace.is_tentative = (position, axis), True
    return Traced(Buffer(trace.parameter(x, position, shape), trace.top, x.flags.c_contiguous, leaf=position))


def _count(x: int, position: int, shape: Shape) -> Any:
    trace = active()
    for symbol in symbols_in(shape[0]):
        trace.guards.places[symbol], trace.is_tentative = (position, None), True
    trace.parameter(as_input(x), position, shape)
    return length(-shape[0] if x < 0 else shape[0])


def number_input(trace: Trace, x: Any, position: int) -> Traced:
    value = trace.parameter(np.asarray(x), position)
    return scalar(value, role(x) is Role.PYTHON, trace.guards.argument(position, x))
