"""The functions that give views. NumPy itself runs them on a dummy, which shows what the view is."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final

import numpy as np
from numpy.lib import stride_tricks

from tensorweld.errors import BadValueError
from tensorweld.ir.sizes import same
from tensorweld.ir.types import Array, Shape
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_shapes
from tensorweld.numpy.array import Traced, fresh, scalar
from tensorweld.numpy.context import element_type
from tensorweld.numpy.conversion import as_array, handles, is_symbolic, known
from tensorweld.numpy.errors import refuse
from tensorweld.numpy.layout import Layout
from tensorweld.numpy.lengths import formula_of, sequence, size_of
from tensorweld.numpy.operators import call
from tensorweld.numpy.sizes import decided, long_axes, reshaped
from tensorweld.numpy.symbolic_views import SYMBOLIC_VIEWS
from tensorweld.numpy.trees import mapped

_FUNCTIONS = """transpose permute_dims matrix_transpose swapaxes moveaxis rollaxis squeeze expand_dims flip
fliplr flipud rot90 split array_split hsplit vsplit dsplit unstack broadcast_to diagonal"""
_METHODS = "transpose swapaxes squeeze diagonal"

_ALWAYS_VIEWS: Final = (
    *(getattr(np, name) for name in _FUNCTIONS.split() if hasattr(np, name)),
    *(getattr(np.ndarray, name) for name in _METHODS.split()),
    np.linalg.diagonal,
    np.linalg.matrix_transpose,
    stride_tricks.sliding_window_view,
)
VIEWING: Final = frozenset(
    {*_ALWAYS_VIEWS, np.reshape, np.ndarray.reshape, np.ravel, np.ndarray.ravel, np.atleast_1d, np.atleast_2d}
)


def view_by(function: Callable[..., Any], x: Any, /, *arguments: Any, **named: Any) -> Any:
    """`function` must give views and nothing else."""
    array = as_array(x)
    if function in SYMBOLIC_VIEWS and not (array.layout.is_static and not is_symbolic((arguments, named))):
        made = SYMBOLIC_VIEWS[function](array, *arguments, **named)
        if made is not NotImplemented:
            return made
    dummy = array.dummy()
    arguments, named = known((arguments, named), "the shape of a view")

    def wrap(result: Any) -> Any:
        if not isinstance(result, np.ndarray):
            raise refuse("this gives scalars, not views", "index the array instead")
        return array if result is dummy else _view(array, dummy, result)

    return mapped(wrap, function(dummy, *arguments, **named))


def _view(x: Traced, dummy: Array, result: Array) -> Traced:
    layout = x.layout.shifted(result.ctypes.data - dummy.ctypes.data, 1) if result.size else Layout((), ())
    view = x.viewed(replace(layout, shape=result.shape, strides=result.strides))
    view.is_writable = result.flags.writeable
    return view


def _viewing(function: Any, /, *arguments: Any, **named: Any) -> Any:
    if not arguments:
        arguments = (named.pop(next(name for name in ("a", "m", "x", "ary", "array") if name in named)),)
    x = arguments[0]
    if function.__name__ == "unstack" and as_array(x).ndim == 1:
        return tuple(as_array(x))
    if function.__name__ == "flip" and not as_array(x).ndim:
        return as_array(x)[()]
    result = view_by(function, *arguments, **named)
    keeps_scalars = function.__name__ in ("transpose", "squeeze")
    return x if keeps_scalars and isinstance(x, Traced) and x.is_scalar else result


for _function in _ALWAYS_VIEWS:
    handles(_function)(functools.partial(_viewing, _function))


# These give a view, or the array itself, for some arguments.
handles(np.diag)(lambda v, k=0: view_by(np.diagonal, v, k) if as_array(v).ndim == 2 else NotImplemented)
handles(np.diff)(lambda a, n=1, *others, **named: a if type(n) is int and n == 0 else NotImplemented)
handles(np.from_dlpack)(lambda x, device=None, copy=None: call(np.asarray, x, copy=copy)[...])
handles(np.ndarray.to_device)(lambda x, device, stream=None: (np.empty(0).to_device(device), x)[1])


@handles(np.ndarray.conj, np.ndarray.conjugate)
def conjugate(x: Traced) -> Any:
    if x.dtype.kind != "c":
        return x
    return call(complex, x.real, -x.imag) if x.is_weak else call(np.conjugate, x)


@handles(np.linalg.matrix_power)
def first_power(a: Any, n: Any) -> Any:
    x = as_array(a)
    return x if type(n) is int and n == 1 and x.ndim > 1 and x.shape[-1] == x.shape[-2] else NotImplemented


def _each(function: Any, *arrays: Any) -> Any:
    views = tuple(view_by(function, x) for x in arrays)
    return views[0] if len(views) == 1 else views


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    handles(_function)(functools.partial(_each, _function))


@handles(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Traced, ...]:
    wrapped = [as_array(x) for x in arrays]
    shape = broadcast_shapes(*(x.shape for x in wrapped))
    return tuple(x if x.shape == shape else call(np.broadcast_to, x, shape) for x in wrapped)


@handles(stride_tricks.as_strided)
def as_strided(
    x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> Any:
    x = as_array(x)
    size = x.buffer.dtype.itemsize
    shape, strides = known((x.shape if shape is None else shape, strides), "as_strided")
    own = x.strides  # Which refuses an array whose order is not certain.
    if strides is None:
        strides = own if tuple(shape) == x.shape else [s * size for s in Layout.dense(tuple(shape)).strides]
    layout = replace(x.layout, shape=tuple(map(int, shape)), strides=tuple(int(s) // size for s in strides))
    reach = [(n - 1) * stride for n, stride in zip(layout.shape, layout.strides, strict=True)]
    reach += [(move.count - 1) * move.stride for move in layout.moves]
    low, high = (layout.start + sum(pick(0, each) for each in reach) for pick in (min, max))
    outside = 0 not in layout.shape and (low < 0 or high >= math.prod(x.buffer.shape))
    if outside or any(stride % size for stride in strides) or min(layout.shape, default=0) < 0:
        raise BadValueError("as_strided reaches outside the array, or between its elements")
    view = x.viewed(layout)
    view.is_writable = x.is_writable and writeable
    return view


def _is_fortran(x: Traced, order: Any) -> bool:
    order = (order or "C").upper()
    if order not in ("C", "F", "A"):
        raise BadValueError(f"order must be one of 'C', 'F' or 'A' here, not {order!r}")
    return bool(order == "F" or (order == "A" and x.dummy("order='A'").flags.fnc))


def _copy_as(x: Traced, shape: Shape) -> Traced:
    return fresh(
        np.array(x.concrete(), order="C").reshape(shape) if x.is_concrete else x.read().reshape(shape)
    )


def _maybe_view(x: Traced, shape: Shape, remake: Callable[..., Array]) -> Traced:
    """NumPy's result may be a view or a copy. It makes no difference until one of the two is written."""
    made = _copy_as(x, shape)
    made.buffer.entangle(x.buffer)
    made.buffer.is_ordered, made.buffer.origin = False, (x, remake)
    return made


@handles(np.reshape)
def reshape(a: Any, shape: Any = None, order: Any = "C", *, newshape: Any = None, copy: Any = None) -> Any:
    x, given = as_array(a), newshape if shape is None else shape
    sizes = (size_of(each) if (size := formula_of(each)) is None else size for each in sequence(given))
    return _reshaped(x, reshaped(x.size, tuple(sizes)), order, copy)


def _reshaped(x: Traced, shape: Shape, order: Any, copy: Any) -> Any:
    if _is_fortran(x, order):
        return _reshaped(x.T, shape[::-1], "C", copy).T
    if copy:
        return _copy_as(x, shape)
    merges = len(long_axes(x.shape)) > 1 and not same(long_axes(x.shape), long_axes(shape))
    layout: Layout | bool | None = False  # It is not known whether NumPy would copy.
    if x.buffer.is_ordered or not merges:
        layout = x.layout.reshaped(shape) or decided(lambda: x.layout.reshaped(shape, operator.eq), False)
    if layout is False:
        return _maybe_view(x, shape, lambda real, *shape: real.reshape(shape))
    if isinstance(layout, Layout):
        return x.viewed(layout)
    if copy is not None:
        raise BadValueError("Unable to avoid creating a copy while reshaping.")
    return _copy_as(x, shape)


@handles(np.ndarray.reshape)
def reshape_method(x: Traced, *shape: Any, order: Any = "C", copy: Any = None) -> Any:
    return reshape(x, shape[0] if len(shape) == 1 else shape, order, copy=copy)


def _in_order(x: Traced, order: Any) -> Traced:
    """A view whose row-major order is this order of `x`."""
    if order not in ("K", "k"):
        return x.T if _is_fortran(x, order) else x
    if x.is_row_major:
        return x
    if x.buffer.is_ordered and x.T.is_row_major and not x.layout.is_broadcast:
        return x.T  # type: ignore[no-any-return]
    strides = x.dummy("order='K'").strides
    if 0 in strides:
        raise refuse("order='K' of a broadcast array cannot be compiled", "use order='C'")
    return view_by(np.transpose, x, np.argsort([-abs(stride) for stride in strides], kind="stable"))  # type: ignore[no-any-return]


@handles(np.ravel, np.ndarray.ravel)
def ravel(a: Any, order: Any = "C") -> Any:
    x = _in_order(as_array(a), order)
    if not x.buffer.is_ordered:
        return _maybe_view(x, (x.size,), lambda real, size: real.ravel())
    is_view = decided(lambda: x.layout.is_contiguous, None)
    if is_view is None:
        return _maybe_view(x, (x.size,), lambda real, size: real.ravel())
    return x.viewed(replace(x.layout, shape=(x.size,), strides=(1,))) if is_view else _copy_as(x, (x.size,))


@handles(np.ndarray.flatten)
def flatten(x: Traced, order: Any = "C") -> Traced:
    return _copy_as(_in_order(as_array(x), order), (x.size,))


def _part(name: str, val: Any) -> Any:
    x = val if isinstance(val, Traced) else as_array(val)
    if x.dtype.kind != "c" and name == "real":
        return x
    if x.is_scalar:
        part = x.read()
        part = part.like(0) if x.dtype.kind != "c" else t.real(part) if name == "real" else t.imag(part)
        return scalar(part, x.is_weak)
    if x.dtype.kind != "c":
        view: Traced = call(np.zeros_like, x)
        view.is_writable = False
        return view
    view = x.viewed(x.layout)
    view.view_as = "real" if name == "real" else "imag"
    return view


handles(np.real)(functools.partial(_part, "real"))
handles(np.imag)(functools.partial(_part, "imag"))


@handles(np.ndarray.view)
def view_as(x: Traced, dtype: Any = None, type: Any = None) -> Any:
    if dtype is None or dtype is np.ndarray or np.dtype(dtype) == x.dtype:
        return x if x.is_scalar else x.viewed(x.layout)
    old, new = element_type(x.dtype), element_type(dtype)
    plain = all(each.numpy.kind != "b" and not each.is_complex for each in (old, new))
    if old.numpy.kind == "b" and new.bits == 8 and new.is_integer:
        view = fresh(x.read().astype(new))
    elif plain and old.bits == new.bits and x.view_as not in ("real", "imag"):
        view = x.viewed(x.layout)
        view.view_as = new
        return view[()] if x.is_scalar else view
    elif x.is_concrete:
        view = fresh(x.concrete().view(dtype).copy())
    else:
        raise refuse(
            f"a view of {x.dtype} as {new.numpy} cannot be compiled", "use `.real`, `.imag` or shifts"
        )
    view.buffer.entangle(x.buffer)
    view.buffer.origin = x, lambda real, *shape: real.view(dtype)
    return view
