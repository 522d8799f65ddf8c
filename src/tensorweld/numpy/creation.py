"""Making and copying arrays. A large one is a formula, so that it is not stored in the program."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld.analysis.ranges import distance
from tensorweld.errors import BadValueError
from tensorweld.ir.sizes import Size, ceiling
from tensorweld.ir.sizes import is_symbolic as has_symbols
from tensorweld.ir.types import DType, Shape
from tensorweld.library import tensor as t
from tensorweld.library.arrays import resized
from tensorweld.numpy.array import Traced, adopted, fresh, scalar
from tensorweld.numpy.context import LARGEST_CONSTANT, element_type
from tensorweld.numpy.conversion import (
    Arguments,
    Named,
    as_array,
    fitted,
    handles,
    is_symbolic,
    known,
    tensor,
    unchecked,
)
from tensorweld.numpy.errors import BadTypeError
from tensorweld.numpy.lengths import shape_of, size_of
from tensorweld.numpy.operators import call
from tensorweld.numpy.scalars import as_stored
from tensorweld.numpy.sizes import decided
from tensorweld.numpy.trace import active

# These decide for themselves whether NumPy should make the array.
MAKERS = frozenset(
    {np.full, np.zeros, np.empty, np.ones, np.arange, np.linspace, np.eye, np.tri, np.identity, np.meshgrid}
    | {np.indices, np.fromfunction, np.mgrid.__getitem__}
)


def _is_small(shape: Shape, *values: Any) -> bool:
    return not has_symbols(shape) and math.prod(shape) <= LARGEST_CONSTANT and not is_symbolic(values)


def _order(given: Any) -> str:
    order: str = (given or "K").upper()
    if order not in ("C", "F", "A", "K"):
        raise BadValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    return order


def _stored(x: t.Tensor, order: Any, like: Traced | None = None) -> Traced:
    """In the order that NumPy gives a copy of `like`."""
    order = _order(order)
    if order == "F":
        return fresh(x.transpose(tuple(reversed(range(x.rank))))).T  # type: ignore[no-any-return]
    if order == "C" or like is None:
        return fresh(x)
    return fresh(x, like.is_row_major and (not like.layout.is_broadcast or like.ndim < 2))


@handles(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Any:
    return _full(shape_of(shape), fill_value, dtype, order)


def _full(shape: Shape, fill_value: Any, dtype: Any, order: Any) -> Any:
    if _is_small(shape, fill_value):
        return adopted(np.full(shape, known(fill_value, ""), dtype, order))
    return _stored(fitted(unchecked(fill_value), dtype, shape), order)


def _filled(number: int, shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Any:
    if np.dtype(dtype).kind in "OSUV" and np.dtype(dtype).type.__module__ == "numpy":
        return (np.ones if number else np.zeros)(shape_of(shape), dtype, order)
    return full(shape, number, np.dtype(dtype), order)


@handles(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    like, order = as_array(a), _order(order)
    shape, dtype = like.shape if shape is None else shape_of(shape), like.dtype if dtype is None else dtype
    made = _full(shape, fill_value, dtype, "F" if order == "F" else "C")
    if order not in ("C", "F") and not (like.is_row_major and not like.layout.is_broadcast):
        return fresh(made.read(), is_ordered=False)
    return made


def _filled_like(number: int, *arguments: Any, **named: Any) -> Any:
    like = arguments[0] if arguments else named.pop("a" if "a" in named else "prototype")
    return full_like(like, number, *arguments[1:], **named)


handles(np.zeros, np.empty)(functools.partial(_filled, 0))
handles(np.ones)(functools.partial(_filled, 1))
handles(np.zeros_like, np.empty_like)(functools.partial(_filled_like, 0))
handles(np.ones_like)(functools.partial(_filled_like, 1))


def _has_order(x: Traced, order: Any) -> bool | None:
    """None if that is not certain."""
    if order not in ("C", "F"):
        return True
    return (
        decided(lambda: (x if order == "C" else x.T).layout.is_contiguous, None)
        if x.buffer.is_ordered
        else None
    )


@handles(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: bool = False, ndmin: int = 0
) -> Any:
    if isinstance(object, Traced) and not object.is_scalar:
        fits = (dtype is None or np.dtype(dtype) == object.dtype) and _has_order(object, _order(order))
        if fits and not copy:
            made = object
        elif copy is False:
            raise BadValueError("Unable to avoid copy while creating an array as requested.")
        else:
            made = _stored(tensor(object, dtype), order, object)
            if fits is None and not copy:
                made.buffer.entangle(object.buffer)
                if _order(order) == "C":
                    made.buffer.origin = object, lambda x, *shape: np.ascontiguousarray(x)
                else:
                    made.buffer.origin = object, lambda x, *shape: np.asfortranarray(x).T
    else:
        made = _stored(
            tensor(as_stored(object, dtype) if isinstance(object, list | tuple) else object, dtype), order
        )
    return made[(None,) * (ndmin - made.ndim)] if ndmin > made.ndim else made


@handles(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


handles(np.ascontiguousarray)(lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1))
handles(np.asfortranarray)(lambda a, dtype=None: array(a, dtype, copy=None, order="F", ndmin=1))
handles(np.copy)(lambda a, order="K", subok=False: array(a, order=order))
handles(np.ndarray.copy)(lambda x, order="C": x if x.is_scalar else array(x, order=order))


@handles(np.ndarray.astype, np.astype)
def astype(
    x: Traced,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
    device: Any = None,
) -> Any:
    if not np.can_cast(x.dtype, dtype, casting):
        raise BadTypeError(
            f"Cannot cast array data from {x.dtype} to {np.dtype(dtype)} by the rule {casting!r}"
        )
    if x.is_scalar:
        return scalar(tensor(x, np.dtype(dtype)))
    return array(x, np.dtype(dtype), copy=copy or None, order=order)


def _counting(dtype: DType, shape: Shape, axis: int = 0) -> t.Tensor:
    return t.iota(active().builder, DType.I64, shape, axis).astype(dtype)


@handles(np.arange)
def arange(*arguments: Any, **named: Any) -> Any:
    if is_symbolic((arguments, named)) and (made := _counted(arguments, named)) is not None:
        return made
    arguments, named = known(
        (arguments, named), "the length of np.arange", "count in integers, and scale them"
    )
    exact = np.arange(*arguments, **named)
    if exact.size > LARGEST_CONSTANT and exact.dtype.kind in "iuf" and exact.dtype.itemsize >= 4:
        first, step = exact[0], exact[1] - exact[0]
        if np.array_equal(np.arange(exact.size).astype(exact.dtype) * step + first, exact):
            return fresh(_counting(element_type(exact.dtype), exact.shape) * step + first)
    return adopted(exact)


def _counted(arguments: Arguments, named: Named) -> Traced | None:
    """A range of integers whose ends are traced."""
    ends = arguments[:3]
    start, stop, step = (0, ends[0], 1) if len(ends) == 1 else (*ends, 1, 1, 1)[:3]
    if named.keys() - {"dtype", "device"} or any(np.result_type(_one(x)).kind not in "iu" for x in ends):
        return None
    dtype = np.arange(*(1 if type(x) is int else _one(x) for x in arguments), **named).dtype
    if dtype.kind not in "iuf" or dtype.itemsize < 4 or not (step := operator.index(step)):
        return None
    span = decided(lambda: distance(*(tensor(x, np.int64).value for x in (start, stop))), None)
    if span is None or not is_symbolic(start):
        span = stop if type(start) is int and not start else call(int, stop) - call(int, start)
    count = ceiling(size_of(span if step > 0 else -call(int, span), problem=None), abs(step))
    if not isinstance(count, Size) and all(x.is_knowable for x in ends if isinstance(x, Traced)):
        return None
    steps = _counting(element_type(dtype), (count,))
    steps = steps if step == 1 else steps * tensor(np.int64(step), dtype)
    return fresh(steps if type(start) is int and not start else steps + tensor(start, dtype))


def _one(x: Any) -> Any:
    return x.example(np.ones) if isinstance(x, Traced) else x


@handles(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    num = size_of(num, "the number of samples must be non-negative")
    if _is_small((num,), start, stop):
        return NotImplemented
    wide = call(np.result_type, start, stop, 1.0)
    start, stop = fresh(tensor(start, wide)), fresh(tensor(stop, wide))
    span, parts = stop - start, num - 1 if endpoint else num
    counts = fresh(_counting(element_type(wide).real, (num,))).reshape((num,) + (1,) * span.ndim)
    step = span / parts if parts > 0 else math.nan
    samples = counts * (step if parts > 0 else span) + start
    if endpoint and num > 1:
        is_last = fresh(_counting(DType.I64, (num,)) == num - 1).reshape(counts.shape)
        samples = call(np.where, is_last, stop, samples)
    samples = call(np.moveaxis, samples, 0, axis)
    if dtype is not None:
        samples = astype(call(np.floor, samples) if np.dtype(dtype).kind in "iu" else samples, dtype)
    return (samples, step) if retstep else samples


@handles(np.logspace)
def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None
) -> Any:
    if np.ndim(base):
        return NotImplemented
    powers = call(np.power, base, call(np.linspace, start, stop, num, endpoint))
    return powers if dtype is None else powers.astype(dtype)


def _banded(
    compare: Callable[[Any, Any], Any],
    N: Any,
    M: Any = None,
    k: Any = 0,
    dtype: Any = float,
    order: Any = "C",
    **rest: Any,
) -> Any:
    shape, k = shape_of((N, N if M is None else M)), operator.index(k)
    if _is_small(shape):
        return NotImplemented
    band = compare(_counting(DType.I64, shape, 0) + k, _counting(DType.I64, shape, 1))
    return _stored(band.astype(element_type(dtype)), order)


handles(np.eye)(functools.partial(_banded, operator.eq))
handles(np.tri)(functools.partial(_banded, operator.ge))
handles(np.identity)(lambda n, dtype=None: call(np.eye, n, dtype=dtype))


@handles(np.meshgrid)
def meshgrid(*axes: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise BadValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    places = list(range(len(axes)))
    if indexing == "xy" and len(axes) > 1:
        places[:2] = 1, 0
    grids = [
        as_array(x).reshape([-1 if axis == place else 1 for axis in range(len(axes))])
        for x, place in zip(axes, places, strict=True)
    ]
    if not sparse:
        grids = call(np.broadcast_arrays, *grids)
    return tuple(_copied(grid) if copy else grid for grid in grids)


def _copied(x: Traced) -> Any:
    return x.copy() if _is_small(x.shape) else fresh(x.read())


@handles(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape = shape_of(dimensions)
    if _is_small(shape) or (sparse and not has_symbols(shape)):
        return NotImplemented
    if sparse:
        lines = (resized((1,) * len(shape), axis, size) for axis, size in enumerate(shape))
        return tuple(fresh(_counting(element_type(dtype), line, axis)) for axis, line in enumerate(lines))
    return fresh(t.stack([_counting(element_type(dtype), shape, axis) for axis in range(len(shape))], 0))


@handles(np.fromfunction)
def fromfunction(function: Any, shape: Any, *, dtype: Any = float, **named: Any) -> Any:
    return function(*call(np.indices, shape, dtype), **named)


@handles(np.mgrid.__getitem__)
def mgrid(key: Any) -> Any:
    if not isinstance(key, tuple):
        return NotImplemented
    sparse = np.ogrid[known(key, "np.mgrid")]
    shape = np.broadcast_shapes(*(x.shape for x in sparse))
    if _is_small(shape):
        return NotImplemented
    return fresh(t.stack([fitted(x, None, shape) for x in sparse], 0))


def _joined(join: Any, key: Any) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    if not is_symbolic(key) or any(isinstance(part, str) for part in parts):
        return NotImplemented
    parts = tuple(np.r_[known(part, "a range")] if isinstance(part, slice) else part for part in parts)
    dtype = call(np.result_type, *(as_array(x) if isinstance(x, list | tuple) else x for x in parts))
    return join([array(part, dtype, ndmin=1) for part in parts])


def _side_by_side(arrays: list[Traced]) -> Any:
    """`np.c_` joins along the last axis, and `np.column_stack` along the second."""
    if any(x.ndim > 2 for x in arrays):
        return call(np.concatenate, arrays, -1)
    return call(np.column_stack, arrays)


handles(np.r_.__getitem__)(functools.partial(_joined, functools.partial(call, np.concatenate)))
handles(np.c_.__getitem__)(functools.partial(_joined, _side_by_side))
