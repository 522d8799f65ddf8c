"""Checks a call's arguments, and puts them in the form that compiled code reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld.errors import ArgumentError
from tensorweld.ir.types import Array, DType, Kind, Shape, TensorType

_PYTHON_VALUES = (int, float, complex, list, tuple)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__")
# bool comes first, because it is a subclass of int.
_FITS = ((bool, Kind.ANY), (int, Kind.NUMBER), (float, Kind.INEXACT), (complex, Kind.COMPLEX))


class _Mismatch(Exception):
    """What one argument is instead of what it should be."""

    def __init__(self, got: str, fix: str) -> None:
        self.got = got
        self.fix = fix


def check_arguments(types: Sequence[TensorType], arguments: Sequence[object]) -> list[Array]:
    """The arguments as plain, aligned, C-contiguous arrays of `types`, copied only where they must be.

    Arrays are never cast. Python numbers and lists have no dtype, so they take the wanted one if they fit.
    """
    check_count(types, arguments)
    return [check_argument(at, *pair) for at, pair in enumerate(zip(types, arguments, strict=True))]


def check_count(types: Sequence[TensorType], arguments: Sequence[object]) -> None:
    if len(arguments) != len(types):
        raise _wrong_count(types, len(arguments))


def check_argument(at: int, wanted: TensorType, argument: object) -> Array:
    try:
        return _convert(wanted, argument)
    except _Mismatch as mismatch:
        problem = f"argument {at + 1} must be {wanted}, but got {mismatch.got}"
        raise ArgumentError(problem, fix=mismatch.fix) from mismatch.__cause__


def plain_array(argument: object) -> Array:
    """An array of any type that a program can have."""
    try:
        array = _as_plain_array(argument)
        return _convert(TensorType(DType.of(array.dtype.newbyteorder("=")), array.shape), array)
    except _Mismatch as mismatch:
        raise ArgumentError(f"an array is needed, but got {mismatch.got}", fix=mismatch.fix) from None
    except KeyError:
        raise ArgumentError(
            f"no program can take {_describe(array)}", fix="pass an array of numbers"
        ) from None


def shape_of(argument: Any) -> Shape | None:
    """None if it has no shape. `check_arguments` then says what is wrong with it."""
    if not isinstance(argument, _PYTHON_VALUES) and not any(hasattr(argument, x) for x in _ARRAY_PROTOCOLS):
        return None
    try:
        return tuple(np.shape(argument))
    except (TypeError, ValueError, RuntimeError):
        return None


def dense(array: Array) -> Array:
    """`array` itself if it is C-contiguous and aligned, or else a copy that is."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


def _wrong_count(types: Sequence[TensorType], count: int) -> ArgumentError:
    listed = ", ".join(map(str, types[:8])) + (", ..." if len(types) > 8 else "")
    return ArgumentError(
        f"the program takes {len(types)} argument{'' if len(types) == 1 else 's'}, but got {count}",
        fix=f"pass {listed}" if types else "call it with no arguments",
    )


def _convert(wanted: TensorType, argument: object) -> Array:
    # np.float64 is a subclass of float, but it has a dtype.
    if isinstance(argument, _PYTHON_VALUES) and not isinstance(argument, np.generic):
        return _from_python(wanted, argument)
    array = argument if type(argument) is np.ndarray else _as_plain_array(argument)
    dtype = wanted.dtype.numpy
    if array.dtype != dtype:
        if array.dtype.isnative or array.dtype.newbyteorder() != dtype:
            raise _Mismatch(_describe(array), f"convert it with `.astype({_spell(wanted.dtype)})`")
        array = array.astype(dtype, order="C")
    if array.shape != wanted.shape:
        raise _Mismatch(_describe(array), _shape_fix(wanted.shape, array.shape))
    return dense(array)


def _as_plain_array(argument: object) -> Array:
    kind = f"an object of type {type(argument).__name__}"
    if not any(hasattr(argument, protocol) for protocol in _ARRAY_PROTOCOLS):
        raise _Mismatch(kind, "pass a NumPy array")
    try:
        array = np.asanyarray(argument)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _Mismatch(f"{kind} that NumPy cannot read: {error}", "pass a NumPy array") from error
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise _Mismatch("a masked array", "say what the masked values are, with `.filled(value)`")
    return np.asarray(array)


def _from_python(wanted: TensorType, argument: object) -> Array:
    # As objects the values stay exact: NumPy would make floats of [2**63, -1].
    try:
        objects = np.array(argument, dtype=object)
    except ValueError:
        raise _ragged() from None
    numbers = [_number(wanted.dtype, value) for value in objects.ravel()]
    if objects.shape != wanted.shape:
        got = f"a {type(argument).__name__} of shape {objects.shape}" if objects.ndim else "a scalar"
        raise _Mismatch(got, _shape_fix(wanted.shape, objects.shape))
    convert = _to_inexact if wanted.dtype.kind in Kind.INEXACT else _to_exact
    return convert(wanted.dtype, numbers).reshape(wanted.shape)


def _number(dtype: DType, value: object) -> Any:
    """`value` as a Python number of a kind that `dtype` can hold."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, list | tuple | np.ndarray):
        raise _ragged()
    if dtype.kind not in next((kinds for python, kinds in _FITS if isinstance(value, python)), Kind(0)):
        got = f"a value of type {type(value).__name__}"
        raise _Mismatch(got, f"pass an array with dtype {_spell(dtype)}")
    return value


def _ragged() -> _Mismatch:
    return _Mismatch("a list whose items differ in shape", "give every row the same length")


def _to_exact(dtype: DType, numbers: list[int]) -> Array:
    least, greatest = dtype.limits
    if not all(least <= number <= greatest for number in numbers):
        raise _Mismatch("an integer out of its range", f"pass values from {least} to {greatest}")
    return np.array(numbers, dtype.numpy)


def _to_inexact(dtype: DType, numbers: list[complex]) -> Array:
    too_large = _Mismatch("a number out of its range", "pass smaller values, or compile for a wider type")
    try:
        wide = np.array(numbers, np.complex128 if dtype.is_complex else np.float64)
    except OverflowError:
        raise too_large from None
    with np.errstate(all="ignore"):
        array = wide.astype(dtype.numpy)
    # Overflow gives infinity, or NaN in the types that have no infinity.
    if ((np.isinf(array) != np.isinf(wide)) | (np.isnan(array) != np.isnan(wide))).any():
        raise too_large
    if dtype.saturates and (np.abs(wide) > float(dtype.finfo.max)).any():
        raise too_large
    return array


def _describe(array: Array) -> str:
    try:
        return str(TensorType.of(array))
    except KeyError:
        return f"an array of dtype {array.dtype} and shape {array.shape}"


def _spell(dtype: DType) -> str:
    scalar = dtype.numpy.type
    return f"{scalar.__module__.replace('numpy', 'np')}.{dtype.numpy.name}"


def _shape_fix(wanted: Shape, got: Shape) -> str:
    if len(wanted) == 2 and got == wanted[::-1]:
        return "if it is stored transposed, pass its `.T`"
    if [size for size in got if size != 1] == [size for size in wanted if size != 1]:
        return f"reshape it with `np.reshape(argument, {wanted})`"
    return f"pass an array of shape {wanted}, or compile the program for shape {got}"
