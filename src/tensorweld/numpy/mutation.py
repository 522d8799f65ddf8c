"""The functions and methods that write to an array."""

import operator
from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from tensorweld.errors import BadValueError
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import same
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.numpy.array import Traced, flat, fresh
from tensorweld.numpy.conversion import as_array, fitted, handles, unchecked
from tensorweld.numpy.errors import BadTypeError, refuse
from tensorweld.numpy.indexing import assign, combine, parse
from tensorweld.numpy.operators import call
from tensorweld.numpy.scalars import as_stored
from tensorweld.numpy.symbolic_views import rearranged
from tensorweld.numpy.trace import active
from tensorweld.numpy.views import view_by

_COMBINERS: Final[dict[Any, Fn]] = {
    np.add: Fn.ADD, np.subtract: Fn.SUBTRACT, np.multiply: Fn.MULTIPLY,
    np.maximum: Fn.MAXIMUM, np.minimum: Fn.MINIMUM,
    np.bitwise_and: Fn.AND, np.bitwise_or: Fn.OR, np.bitwise_xor: Fn.XOR,
}  # fmt: skip
_LOGICAL: Final[dict[Any, Fn]] = {np.logical_and: Fn.AND, np.logical_or: Fn.OR, np.logical_xor: Fn.XOR}


def store(target: Traced, value: Any, casting: Any = "same_kind", where: Any = True) -> None:
    """What `out=` does with a result."""
    is_python = type(value) in (int, float, complex) or (isinstance(value, Traced) and value.is_weak)
    dtype = call(np.result_type, value, target) if is_python else as_array(value).dtype
    if not np.can_cast(dtype, target.dtype, casting):
        raise BadTypeError(f"Cannot cast the result from {dtype} to {target.dtype} by the rule {casting!r}")
    new = fitted(value, target.dtype, target.shape)
    if where is not True:
        if as_array(where).dtype.kind != "b":
            raise BadTypeError("`where` must hold booleans")
        new = t.where(fitted(where, bool, target.shape), new, target.read())
    target.write(new)


@handles(np.copyto, writes=True)
def copyto(dst: Traced, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    store(dst, unchecked(src) if casting == "unsafe" else src, casting, where)


@handles(np.ndarray.fill, writes=True)
def fill(x: Traced, value: Any) -> None:
    if as_array(value).ndim:
        np.empty(1, x.dtype).fill(np.broadcast_to(0, as_array(value).shape))  # For NumPy's error.
    x.write(fitted(fresh(fitted(as_stored(value, x.dtype), x.dtype, ())), x.dtype, x.shape))


def _repeated(values: Any, count: int, dtype: Any) -> Any:
    """The first `count` of the values, over and over."""
    values = call(np.asarray, values, dtype).flatten()
    if not values.size:
        raise BadValueError("there are no values to write")
    if same(values.size, 1):
        return values[0]
    return values[:count] if values.size >= count else values[call(np.arange, count) % values.size]


@handles(np.put, np.ndarray.put, writes=True)
def put(a: Traced, ind: Any, v: Any, mode: str = "raise") -> None:
    if mode not in ("raise", "wrap", "clip"):
        raise BadValueError(f"mode must be one of 'clip', 'raise' or 'wrap', not {mode!r}")
    positions = as_array(ind).flatten()
    if mode != "raise":
        positions = positions % a.size if mode == "wrap" else positions.clip(0, a.size - 1)
    Flat(a)[positions] = v


@handles(np.putmask, writes=True)
def putmask(a: Traced, mask: Any, values: Any) -> None:
    values = _repeated(values, a.size, a.dtype)
    chosen = as_array(mask).astype(bool).reshape(a.shape)
    store(a, values.reshape(a.shape) if values.ndim else values, "unsafe", chosen)


@handles(np.place, writes=True)
def place(arr: Traced, mask: Any, vals: Any) -> None:
    chosen = as_array(mask).astype(bool).reshape(arr.shape)
    values = call(np.asarray, vals, arr.dtype).flatten()
    if values.size != 1:
        values = values[(chosen.cumsum() - 1) % values.size].reshape(arr.shape)
    store(arr, values, "unsafe", chosen)


@handles(np.put_along_axis, writes=True)
def put_along_axis(arr: Traced, indices: Any, values: Any, axis: int | None) -> None:
    if axis is None:
        Flat(arr)[indices] = fresh(fitted(values, arr.dtype, as_array(indices).shape))
        return
    if as_array(indices).ndim != arr.ndim:
        raise BadValueError("`indices` and `arr` must have the same number of dimensions")
    key: list[Any] = list(call(np.indices, arr.shape, sparse=True))
    key[axis] = indices
    assign(arr, tuple(key), values)


@handles(np.fill_diagonal, writes=True)
def fill_diagonal(a: Traced, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and any(size != a.shape[0] for size in a.shape)):
        raise BadValueError("the array must be a matrix, or have the same length along every axis")
    if wrap and a.ndim == 2:
        Flat(a)[:: a.shape[1] + 1] = val
    elif a.ndim == 2 and not as_array(val).ndim:  # A choice fuses with what made the array.
        store(a, val, "unsafe", _eye(a))
    elif count := min(a.shape):
        assign(a, (call(np.arange, count),) * a.ndim, _repeated(val, count, a.dtype))


def _eye(a: Traced) -> Traced:
    b = active().builder
    return fresh(t.iota(b, DType.I32, a.shape, 0) == t.iota(b, DType.I32, a.shape, 1))


@handles(np.ndarray.sort, writes=True)
def sort(x: Traced, axis: int = -1, *others: Any, **named: Any) -> None:
    store(x, call(np.sort, x, operator.index(axis), *others, **named))


@handles(np.ndarray.partition, writes=True)
def partition(x: Traced, *arguments: Any, **named: Any) -> None:
    store(x, call(np.partition, x, *arguments, **named))


@handles(np.ndarray.resize)
def resize(*arguments: Any, **named: Any) -> None:
    """Unlike the function of its name, the method changes the array."""
    raise refuse("an array cannot be resized in place", "use `x = x.reshape(...)` or `x = np.resize(x, ...)`")


def at(ufunc: np.ufunc, a: Traced, indices: Any, b: Any = None) -> None:
    """`ufunc.at`, which applies every update, also where an index comes twice."""
    fn = _COMBINERS.get(ufunc) or (_LOGICAL.get(ufunc) if a.dtype.kind == "b" else None)
    index = parse(a, indices)
    if not index.arrays or index.mask is not None:  # No element comes twice.
        assign(a, indices, call(ufunc, a[indices], *([] if b is None else [b])))
        return
    operand = b if isinstance(b, Traced | int | float | complex) else as_array(b)
    wide = call(np.result_type, a, operand)
    if fn is None or (wide.kind != a.dtype.kind and not {wide.kind, a.dtype.kind} <= {"i", "u"}):
        fix = "use add, subtract, multiply, maximum or minimum, with values of the array's kind"
        raise refuse(f"np.{ufunc.__name__}.at of {wide} into {a.dtype} cannot be compiled", fix)
    if fn in (Fn.MAXIMUM, Fn.MINIMUM) and wide.kind in "iu" and wide != a.dtype:
        _extreme_at(ufunc, a, indices, operand)
    else:
        combine(index, b, fn)


def _extreme_at(ufunc: np.ufunc, a: Any, indices: Any, values: Any) -> None:
    """`maximum.at` or `minimum.at` with integers that the array may not hold.

    NumPy compares at the wider type, and narrows after each update. So a value past the winning end of
    the range always wins and then wraps around, which wipes out all that its element had seen before.
    """
    info, picked = np.iinfo(a.dtype), a[indices]
    values = call(np.add, call(np.zeros_like, picked), values)
    loser, wraps = (info.min, values > info.max) if ufunc is np.maximum else (info.max, values < info.min)
    turn = call(np.reshape, fresh(t.iota(active().builder, DType.I64, (picked.size,), 0)), picked.shape)
    last_wrap = call(np.full_like, a, -1, np.int64)
    combine(parse(last_wrap, indices), call(np.where, wraps, turn, -1), Fn.MAXIMUM)
    narrowed = call(ufunc, values, loser).astype(a.dtype)
    counted = call(np.where, turn >= last_wrap[indices], narrowed, loser)
    result = call(np.where, last_wrap >= 0, loser, a)
    combine(parse(result, indices), counted, _COMBINERS[ufunc])
    store(a, result)


@handles(flat)
class Flat:
    """`x.flat`."""

    def __init__(self, x: Traced) -> None:
        self._x = as_array(x)

    def __len__(self) -> int:
        return int(self._x.size)

    def __iter__(self) -> Iterator[Any]:
        return (self._x[at] for at in np.ndindex(self._x.shape))

    def __getitem__(self, key: Any) -> Any:
        return self._x.flatten()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        elements = self._x.flatten()
        picked = elements[key]
        if isinstance(picked, Traced) and picked.ndim:
            value = _repeated(value, picked.size, picked.dtype)
            value = value.reshape(picked.shape) if value.ndim else value
        elements[key] = value
        self._x[...] = elements.reshape(self._x.shape)


@handles(np.einsum)
def einsum_view(*arguments: Any, **named: Any) -> Any:
    """With one operand and no sum, as in `np.einsum("ii->i", a)[:] = 0`, the result is a view."""
    if len(arguments) != 2 or named or not isinstance(arguments[0], str):
        return NotImplemented
    given, arrow, wanted = arguments[0].replace(" ", "").partition("->")
    letters = given.replace(".", "")
    sums = set(letters) != set(wanted.replace(".", "")) if arrow else len(set(letters)) < len(letters)
    if sums or not as_array(arguments[1]).ndim:
        return NotImplemented
    return (rearranged if len(set(letters)) == len(letters) else view_by)(
        lambda dummy: np.einsum(arguments[0], dummy), as_array(arguments[1])
    )
