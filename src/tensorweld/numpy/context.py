"""The trace in progress, and how Python's and NumPy's values become tensors of it."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Final, Protocol

import numpy as np

from tensorweld.errors import BadIntegerError, BadValueError, ShapeError, UnsupportedError
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fault
from tensorweld.ir.sizes import Size
from tensorweld.ir.types import Array, DType
from tensorweld.library.floats import truncated
from tensorweld.library.tensor import Tensor, ceil, real, stack, where
from tensorweld.numpy.errors import BadTypeError

# An array with more elements is computed by the program, even if it is the same in every call.
LARGEST_CONSTANT: Final = 1 << 16
_IS_X86: Final = platform.machine() == "x86_64"


class BuildContext(Protocol):
    """What the functions of tensors need from a trace."""

    @property
    def builder(self) -> Builder:
        """Where new nodes go. Its `where` is the user's line."""

    @property
    def is_nested(self) -> bool:
        """Whether that is in a loop or a branch."""

    def require(self, holds: Tensor, fault: Fault, problem: str, fix: str = "") -> None:
        """Makes the call fail at run time unless every element of `holds` is true."""


CURRENT: Final[ContextVar[BuildContext | None]] = ContextVar("trace", default=None)


def current() -> BuildContext:
    trace = CURRENT.get()
    if trace is None:
        raise UnsupportedError(
            "a traced array was used after its function had been traced",
            fix="return the array from the function, and do not store it outside",
        )
    return trace


@contextmanager
def tracing(trace: BuildContext | None) -> Iterator[None]:
    token = CURRENT.set(trace)
    try:
        yield
    finally:
        CURRENT.reset(token)


class Weak(Tensor):
    """A traced Python int, float or complex: a scalar i64, f64 or complex<f64>.

    Like a Python number, it takes the precision of the array that it meets. What is computed from it is
    a plain Tensor.
    """

    __slots__ = ()

    @property
    def python_type(self) -> type[int] | type[float] | type[complex]:
        return complex if self.dtype.is_complex else float if self.dtype.is_float else int


class Length(Weak):
    """A Python int that follows from the arguments' shapes."""

    __slots__ = ("size",)

    def __init__(self, b: Builder, size: int) -> None:
        super().__init__(b, b.full(size, DType.I64))
        self.size = size


def element_type(dtype: Any) -> DType:
    """The type for a DType, or for anything that `np.dtype` accepts."""
    if isinstance(dtype, DType):
        return dtype
    try:
        return DType.of(np.dtype(dtype).newbyteorder("="))
    except (KeyError, TypeError):
        raise UnsupportedError(
            f"arrays of {dtype} cannot be compiled",
            fix="use bool, an integer type, or a float or complex type of up to double precision",
        ) from None


def holds_tensor(x: object) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, list | tuple) and any(map(holds_tensor, x)))


def as_tensor(x: Any, dtype: Any = None) -> Tensor:
    """What `np.array(x, dtype)` means, for tensors, arrays, numbers and nested lists of them. Never Weak."""
    wanted = None if dtype is None else element_type(dtype)
    if isinstance(x, Tensor):
        return _converted(x, wanted or x.dtype)
    if isinstance(x, Size):
        return _converted(Length(current().builder, x), wanted or DType.I64)
    if not holds_tensor(x):
        return _constant(_concrete(x, wanted))
    parts = [as_tensor(part, wanted) for part in x]
    if any(part.shape != parts[0].shape for part in parts):
        raise ShapeError(f"the rows of an array must have one shape, not {[part.shape for part in parts]}")
    common = DType.of(np.result_type(*{part.dtype.numpy for part in parts}))
    return stack([part.astype(common) for part in parts], 0)


def _converted(x: Tensor, dtype: DType) -> Tensor:
    if isinstance(x, Weak) and x.dtype.is_integer and dtype.is_integer and dtype is not x.dtype:
        fits = x >= 0 if dtype is DType.U64 else x.astype(dtype).astype(x.dtype) == x
        current().require(fits, Fault.OVERFLOW, f"a Python integer is out of bounds for {dtype.numpy}")
    if isinstance(x, Weak) and x.dtype.is_float and dtype.is_integer:
        least, greatest = dtype.limits
        fits = (where(x < 0, ceil(x), x) >= float(least)) & (x < float(greatest + 1))
        current().require(fits, Fault.OVERFLOW, f"a number is NaN, or is out of bounds for {dtype.numpy}")
    if isinstance(x, Weak) and x.dtype.is_complex and not dtype.is_complex and dtype is not DType.BOOL:
        raise BadTypeError(f"a Python complex cannot be converted to {dtype.numpy}")
    if x.dtype.is_complex and not dtype.is_complex:
        x = x != 0 if dtype is DType.BOOL else real(x)
    if _IS_X86:  # NumPy casts as the processor does. A NaN that became 0 would pass for an index.
        return truncated(x, dtype)
    if x.dtype.is_float and dtype.is_integer and dtype not in (DType.I32, DType.I64):
        # NumPy goes by way of a signed type and wraps around, so -1.0 becomes 255 in uint8.
        signed = x.astype(DType.I32 if dtype.bits < 32 else DType.I64).astype(dtype)
        return where(x < 0, signed, x.astype(dtype)) if dtype is DType.U64 else signed
    return x.astype(dtype)


def _concrete(x: object, dtype: DType | None) -> Array:
    if isinstance(x, np.ma.MaskedArray | np.matrix):
        raise UnsupportedError(f"a {type(x).__name__} cannot be compiled", fix="use a plain ndarray")
    try:
        with np.errstate(all="ignore"):
            return np.asarray(x, dtype.numpy if dtype else None)
    except OverflowError as error:
        raise BadIntegerError(str(error)) from None
    except (TypeError, ValueError) as error:
        raise BadValueError(str(error)) from None


def _constant(array: Array) -> Tensor:
    """An axis that NumPy broadcasts is stored once, and so is an array of one repeated element."""
    b, dtype = current().builder, element_type(array.dtype)
    once = [slice(None) if stride else slice(0, 1) for stride in array.strides]
    stored = np.array(array[(*once, ...)], dtype.numpy, order="C")
    if stored.size > 1:
        rows = stored.reshape(-1).view(np.uint8).reshape(stored.size, -1)
        if (rows[-1] == rows[0]).all() and (rows == rows[0]).all():
            return Tensor(b, b.full(stored.flat[0], dtype, array.shape))
    return Tensor(b, b.constant(stored)).broadcast(array.shape, tuple(range(array.ndim)))
