"""Reading NumPy's arguments: their types, their axes, and those that must be known when tracing."""

import operator
from collections.abc import Callable
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensorweld.errors import UnsupportedError
from tensorweld.ir.ops import Fault
from tensorweld.ir.patterns import splat
from tensorweld.ir.sizes import Size
from tensorweld.ir.types import Array, Axes, DType, Kind, Shape
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_together, flat, with_rank
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import Length, Weak, as_tensor, current, element_type, holds_tensor
from tensorweld.numpy.sizes import decided, not_negative, position

_PYTHON: Final = (int, float, complex)


def operand(x: Any) -> Any:
    """A tensor, or else a Python number, which has no element type until it meets an array."""
    if isinstance(x, Size):
        return Length(current().builder, x)
    return x if isinstance(x, Weak) or type(x) in _PYTHON else as_tensor(x)


def weak_type(x: Any) -> type | None:
    return x.python_type if isinstance(x, Weak) else type(x) if type(x) in _PYTHON else None


def stand_in(x: Any) -> Any:
    """A one, of the type and rank of an `operand`, with which to ask NumPy what type a result has."""
    weak = weak_type(x)
    return weak(1) if weak else np.ones((1,) * x.rank, x.dtype.numpy)


def promoted(*operands: Any) -> list[Tensor]:
    """In their common type, to which Python numbers lend their kind alone."""
    known = [operand(x) for x in operands]
    dtype = np.result_type(*map(stand_in, known))
    return [as_tensor(x, dtype) for x in known]


def aligned(*operands: Any) -> list[Tensor]:
    return broadcast_together(*promoted(*operands))


def arrays(*operands: Any) -> list[Tensor]:
    """In their common type, for a function that first makes an array of each, even of a Python number."""
    return promoted(*map(as_tensor, operands))


def cast(x: Any, dtype: Any, casting: Any) -> Tensor:
    tensor, wanted = as_tensor(x), element_type(dtype)
    if not np.can_cast(tensor.dtype.numpy, wanted.numpy, casting):
        raise TypeError(f"cannot cast {tensor.dtype.numpy} to {wanted.numpy} by the rule {casting!r}")
    return as_tensor(tensor, wanted)


def inexact(x: Any) -> Tensor:
    tensor = as_tensor(x)
    return tensor if tensor.dtype.kind in Kind.INEXACT else tensor.astype(DType.F64)


def ordered(x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        raise UnsupportedError(
            "ordering complex numbers cannot be compiled", fix="order their real parts, or their sizes"
        )
    return x


def truth(x: Any) -> Tensor:
    return as_tensor(x, DType.BOOL)


def full(number: complex, dtype: DType, shape: Shape = ()) -> Tensor:
    b = current().builder
    return Tensor(b, b.full(number, dtype, shape))


def positions(shape: Shape, axis: int = 0) -> Tensor:
    return t.iota(current().builder, DType.I64, shape, axis)


def known(x: Tensor) -> Any:
    """The Python number that every element is, if that is plain when tracing. Otherwise None."""
    scalar = splat(x.value)
    return None if scalar is None else scalar.item()


def static(x: Any, name: str) -> Any:
    if holds_tensor(x):
        raise UnsupportedError(
            f"`{name}` decides the shape of the result, so it cannot be computed from a traced value",
            fix="give it as Python integers, or as an array that does not depend on the arguments",
        )
    return x


def counts(given: Any, name: str) -> list[int]:
    """One or several, which may follow from the arguments' shapes."""
    items = given if isinstance(given, list | tuple) else [given]
    if any(isinstance(x, Length) for x in items):
        found = [x.size if isinstance(x, Length) else operator.index(static(x, name)) for x in items]
    elif (array := integers(given, name)).ndim < 2:
        found = array.reshape(-1).tolist()
    else:
        raise ValueError(f"`{name}` must be a count or a sequence of counts")
    if any(count < 0 for count in found):
        raise ValueError(f"`{name}` must not be negative")
    return found


def require_elements(size: int, problem: str) -> None:
    """In a loop, an axis may be empty in some steps only."""
    if (is_empty := decided(lambda: size < 1, None)) is None:
        require(full(size, DType.I64) > 0, problem)
    elif is_empty:
        raise ValueError(problem)


def only(name: str, given: Any, *supported: Any) -> None:
    if isinstance(given, Tensor | np.ndarray) or holds_tensor(given) or given not in supported:
        shown = repr(given) if isinstance(given, str | int) else "..."
        fix = f"use {name}={' or '.join(map(repr, supported))}"
        raise UnsupportedError(f"{name}={shown} cannot be compiled", fix=fix)


def require(holds: Tensor, problem: str, fix: str = "") -> None:
    current().require(holds, Fault.VALUE, problem, fix)


def one_axis(axis: Any, rank: int) -> int:
    return normalize_axis_index(static(axis, "axis"), rank)


def all_axes(axis: Any, rank: int) -> Axes:
    """In order. None stands for all of them."""
    if axis is None or (not rank and static(axis, "axis") in (0, -1)):
        return tuple(range(rank))
    return tuple(sorted(normalize_axis_tuple(static(axis, "axis"), rank)))


def along(x: Any, axis: Any) -> tuple[Tensor, int]:
    """For functions that flatten the array when there is no axis."""
    tensor = as_tensor(x)
    if axis is None:
        return flat(tensor), 0
    tensor = with_rank(tensor, 1)
    return tensor, one_axis(axis, tensor.rank)


def rows_of(arrays: Any) -> list[Any]:
    """A sequence of arrays, which may itself be a traced array."""
    if not isinstance(arrays, Tensor):
        return list(arrays)
    if not arrays.rank:
        raise TypeError("a scalar is not a sequence of arrays")
    return [arrays.at(0, row) for row in range(arrays.shape[0])]


def part(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    """`x[start:stop]` along an axis."""
    size = x.shape[axis]
    first, last = (
        default if end is None else position(end, size) for end, default in ((start, 0), (stop, size))
    )
    return x.slice(axis, first, first + not_negative(last - first))


def scaled(x: Tensor, factor: Tensor | float, divide: bool = False) -> Tensor:
    """By a real factor. A complex number's parts are kept apart, which is quicker and spreads no NaN."""
    if x.dtype.is_complex:
        return t.make_complex(scaled(t.real(x), factor, divide), scaled(t.imag(x), factor, divide))
    by = factor.astype(x.dtype) if isinstance(factor, Tensor) else factor
    return x / by if divide else x * by


def integers(x: Any, name: str) -> Array:
    array = np.asarray(static(x, name))
    if array.size and array.dtype.kind not in "biu":
        raise TypeError(f"`{name}` must be integers, not {array.dtype}")
    return array.astype(np.int64)


# The table of implementations, by the name that NumPy or SciPy gives each function.

Implementation: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Implementation)

# Such as "sum", "linalg.solve", "add.reduce" and "scipy.special.erf".
TABLE: Final[dict[str, Implementation]] = {}


def implements(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        TABLE.update(dict.fromkeys(names, function))
        return function

    return register
