"""`x[mask]`. It stays a whole array and a mask while it is computed on, reduced or stored by the same mask.

That is quicker than moving the elements together, which any other use of it does.
"""

import math
import operator
from typing import Any, Final, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorweld.ir.guards import Guards
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.patterns import alike, identity
from tensorweld.ir.sizes import same
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.tensor import iota
from tensorweld.numpy.array import Traced, adopted, fresh, length, scalar
from tensorweld.numpy.context import element_type
from tensorweld.numpy.conversion import as_array, fitted, handles, tensor
from tensorweld.numpy.errors import is_asked_by_user, is_asked_from_outside
from tensorweld.numpy.lengths import selecting
from tensorweld.numpy.operators import UFUNCS, Operators, call
from tensorweld.numpy.sizes import decided
from tensorweld.numpy.trace import active, running
from tensorweld.numpy.trees import mapped, within

_ELEMENTWISE: Final = frozenset(
    {"astype", "clip", "conj", "conjugate", "copy", "imag", "isclose", "nan_to_num", "real", "round", "where"}
    | {"angle", "around", "sinc", "zeros_like", "ones_like", "full_like"}
)
_FILLS: Final = {"sum": 0, "nansum": 0, "prod": 1, "any": 0, "all": 1, "count_nonzero": 0}
_EXTREMES: Final = {"max": Fn.MAXIMUM, "amax": Fn.MAXIMUM, "min": Fn.MINIMUM, "amin": Fn.MINIMUM}
_MOMENTS: Final = ("mean", "var", "std")


class Selection(Operators):
    """The mask covers the axes of `whole` from `axis` on. To the traced code those are a single axis."""

    __slots__ = ("array", "axis", "mask", "whole")

    def __init__(self, whole: Traced, mask: Traced, axis: int) -> None:
        self.whole, self.mask, self.axis = whole, mask, axis
        self.array: Traced | None = None  # Once it has been compacted, this takes its place.

    @property
    def trailing(self) -> int:
        return len(self.whole.shape) - self.axis - len(self.mask.shape)

    @property
    def count(self) -> Traced:
        count = scalar(call(np.count_nonzero, self.mask).read(), is_weak=True)
        count.formula = (lambda: selecting(self.mask).size) if Guards.current() else None
        return count

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes = tuple(map(length, self.whole.shape))
        return *sizes[: self.axis], self.count, *sizes[len(sizes) - self.trailing :]

    dtype = property(lambda self: self.whole.dtype)
    ndim = property(lambda self: self.axis + 1 + self.trailing)
    size = property(lambda self: math.prod(self.shape))
    real = property(lambda self: call(np.real, self))
    imag = property(lambda self: call(np.imag, self))
    T = property(lambda self: call(np.transpose, self))

    def spread_mask(self) -> Any:
        return self.mask[(..., *(None,) * self.trailing)]

    def matches(self, other: "Selection") -> bool:
        masks = self.mask.read().value, other.mask.read().value
        return self.trailing == other.trailing and decided(lambda: alike(*masks), False)

    def compacted(self) -> Traced:
        """The plain array."""
        if self.array is not None:
            return self.array
        if self.mask.is_knowable:
            made: Traced = self.whole[(*(slice(None),) * self.axis, np.asarray(self.mask.known("")))]
        else:
            picked = selecting(self.mask).select(self.whole.read(), self.axis)
            made = fresh(picked, self.axis == 0 and self.whole.is_row_major)
        if self.whole.buffer.scope is active().scope:
            self.array = made
            made.buffer.entangle(self.whole.buffer)  # Another selection may be a view of this one.
        else:
            made.is_writable = False  # It is gone after the loop or branch, so a write would be lost.
        return made

    def __len__(self) -> int:
        return len(self.compacted())

    def __iter__(self) -> Any:
        return iter(self.compacted())

    def __bool__(self) -> bool:
        return bool(self.compacted())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.compacted(), dtype)

    def __hash__(self) -> NoReturn:
        raise TypeError("unhashable type: 'numpy.ndarray'")

    def __repr__(self) -> str:
        if (trace := running()) and (trace.formatter.is_showing or is_asked_from_outside()):
            return self.compacted().text(repr, is_asked_by_user())
        return f"a selection from {self.whole!r}"

    def __str__(self) -> str:
        return self.compacted().text(str, is_asked_by_user()) if running() else repr(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray if is_asked_by_user() else type(self)


class _Unfit(Exception):
    """The operation needs the selection's length."""


def _aligned(x: Any, model: Selection) -> Any:
    """An operand that broadcasts against the whole array as `x` does against the selection."""
    if isinstance(x, Selection):
        if not model.matches(x):
            raise _Unfit
        return x.whole
    if not isinstance(x, Traced | np.ndarray | list | tuple) or (array := as_array(x)).ndim <= model.trailing:
        return x
    at = array.ndim - model.trailing - 1
    if not same(array.shape[at], 1) or at > model.axis:
        raise _Unfit
    return array.reshape((*array.shape[:at], *(1,) * model.mask.ndim, *array.shape[at + 1 :]))


def assign_selected(view: Traced, mask: Traced, axis: int, value: Any) -> bool:
    """Does `view[mask] = value`, unless that needs the number of elements picked."""
    target = Selection(view, mask, axis)
    try:
        new = fitted(_aligned(value, target), view.dtype, view.shape)
    except _Unfit:
        return False
    view.write(t.where(fitted(target.spread_mask(), bool, view.shape), new, view.read()))
    return True


def on_selections(function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    first = arguments[0] if arguments else None
    try:
        if name.endswith("_like") and _has_own_shape(name, arguments, named):
            raise _Unfit
        is_ufunc = isinstance(function, np.ufunc) and function.signature is None
        if is_ufunc or (name in _ELEMENTWISE and (name != "where" or len(arguments) == 3)):
            return _elementwise(function, arguments, named)
        if function in UFUNCS and function is not operator.matmul:
            return _elementwise(function, arguments, named)
        if isinstance(first, Selection) and (name in _FILLS or name in _EXTREMES or name in _MOMENTS):
            return _reduced(name, *arguments, **named)
        if isinstance(first, Selection) and function is np.linalg.norm and len(arguments) == 1:
            return _norm(first, **named)
        if isinstance(first, Selection) and function is operator.getitem:
            return _columns(*arguments)
        if isinstance(first, Selection) and function in (np.size, np.shape, np.ndim) and len(arguments) == 1:
            return getattr(first, name)
    except _Unfit:
        pass
    arguments, named = mapped(lambda x: x.compacted() if isinstance(x, Selection) else x, (arguments, named))
    return call(function, *arguments, **named)


def _has_own_shape(name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """As in `np.ones_like(x[mask], shape=3)`."""
    at = 5 if name == "full_like" else 4
    return (arguments[at] if at < len(arguments) else named.get("shape")) is not None


def _elementwise(function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    selections = [x for x in within((arguments, named)) if isinstance(x, Selection)]
    model = max(selections, key=lambda x: x.axis)
    outs = list(within(named.get("out", ())))
    if len(outs) > 1 or not all(isinstance(out, Selection) for out in outs):
        raise _Unfit
    inputs = [_aligned(x, model) for x in arguments]
    named = {key: _aligned(outs[0] if key == "out" else x, model) for key, x in named.items()}
    if function in (np.power, operator.pow) and isinstance(arguments[1], Selection):
        exponent = inputs[1]  # A negative one is an error, but only where it is picked.
        inputs[1] = call(np.where, model.spread_mask(), exponent, exponent.dtype.type(1))
    result = call(function, *inputs, **named)
    if outs:
        return outs[0]
    return mapped(lambda whole: Selection(as_array(whole), model.mask, model.axis), result)


def _columns(x: Selection, key: Any) -> Selection:
    """Such as `points[mask][:, 0]`."""
    whole_first = isinstance(key, tuple) and key and isinstance(key[0], slice) and key[0] == slice(None)
    if x.axis or not whole_first or not all(isinstance(item, int | slice | None) for item in key):
        raise _Unfit
    return Selection(x.whole[(*(slice(None),) * x.mask.ndim, *key[1:])], x.mask, 0)


def _norm(x: Selection, axis: Any = None, keepdims: bool = False, **others: Any) -> Any:
    if others or x.dtype.kind not in "fc":
        raise _Unfit
    return call(np.sqrt, _reduced("sum", call(np.square, call(np.abs, x)), axis, keepdims=keepdims))


def _reduced(
    name: str, x: Selection, axis: Any = None, *others: Any, keepdims: bool = False, **named: Any
) -> Any:
    if others or named.keys() - {"dtype", "ddof"}:
        raise _Unfit
    chosen = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    covered = range(x.axis, x.axis + x.mask.ndim)
    places = (
        [[at] for at in range(x.axis)] + [list(covered)] + [[covered.stop + at] for at in range(x.trailing)]
    )
    axes = tuple(at for each in chosen for at in places[each])
    function = getattr(np, name)
    if x.axis not in chosen:
        whole = call(function, x.whole, axis=axes, keepdims=keepdims, **named)
        return Selection(
            as_array(whole), x.mask, x.axis - (0 if keepdims else sum(at < x.axis for at in chosen))
        )
    if name in _MOMENTS:
        kept = _moment(name, x, axes, **named)
    else:
        if name in _EXTREMES:
            if x.dtype.kind == "c":
                raise _Unfit
            problem = f"the mask picks nothing, and an empty array has no {name}"
            active().require(call(np.any, x.mask).read(), Fault.VALUE, problem)
        fill = identity(_EXTREMES[name], element_type(x.dtype)) if name in _EXTREMES else _FILLS[name]
        filled = call(np.where, x.spread_mask(), x.whole, np.array(fill, x.dtype))
        kept = call(function, filled, axis=axes, keepdims=True, **named)
    sizes = [1 if at in chosen else kept.shape[places[at][0]] for at in range(x.ndim)]
    result = (
        as_array(kept).read().reshape(tuple(n for at, n in enumerate(sizes) if keepdims or at not in chosen))
    )
    return fresh(result, x.axis == 0) if result.rank else scalar(result)


def _moment(name: str, x: Selection, axes: tuple[int, ...], dtype: Any = None, ddof: int = 0) -> Any:
    dtype = np.dtype(dtype or (x.dtype if x.dtype.kind in "fc" else np.float64))
    if dtype.kind not in "fc":  # Each element is cast before it is added.
        return call(getattr(np, name), x.whole, axes, dtype, keepdims=True, where=x.spread_mask())
    wide = np.promote_types(dtype, np.float32)
    others = math.prod(x.whole.shape[at] for at in axes if not x.axis <= at < x.axis + x.mask.ndim)
    count = call(operator.mul, x.count, others)

    def total(values: Any) -> Any:
        return call(np.where, x.spread_mask(), values, 0).sum(axes, keepdims=True)

    values = x.whole.astype(wide)
    mean = total(values) / count
    if name == "mean":
        return mean.astype(dtype)
    variance = total(call(np.square, abs(values - mean))) / scalar(t.maximum((count - ddof).read(), 0), True)
    return (call(np.sqrt, variance) if name == "std" else variance).astype(element_type(dtype).real.numpy)


# `np.nonzero(mask)` and `np.where(mask)`: selections of coordinates, which index as the mask does.


class _Positions(Selection):
    """The coordinates of the picked elements along one dimension."""

    __slots__ = ("_coordinates", "dimension")

    def __init__(self, mask: Traced, dimension: int) -> None:
        self._coordinates = iota(active().builder, DType.I64, mask.shape, dimension)
        self.dimension = dimension
        super().__init__(fresh(self._coordinates), mask, 0)

    @property
    def is_unwritten(self) -> bool:
        return self.array is None and self.whole.buffer.contents is self._coordinates


@handles(np.nonzero, np.ndarray.nonzero)
def nonzero(a: Any) -> Any:
    x = as_array(a)
    if not x.ndim:
        return np.nonzero(np.zeros(()))  # For NumPy's error.
    mask = fresh(tensor(x, bool))
    if mask.is_knowable:
        return tuple(adopted(each.copy()) for each in np.nonzero(mask.known("np.nonzero")))
    return tuple(_Positions(mask, dimension) for dimension in range(x.ndim))


handles(np.where)(lambda condition, *choices: NotImplemented if choices else nonzero(condition))
handles(np.flatnonzero)(lambda a: nonzero(as_array(a).flatten())[0])


def with_masks(x: Any, key: Any) -> Any:
    """The key, with a mask in place of all its positions, if that means the same."""
    items = key if type(key) is tuple else (key,)
    at = next((at for at, item in enumerate(items) if type(item) not in (int, slice)), None)
    if at is None or not isinstance(x, Traced) or not isinstance(items[at], _Positions):
        return key
    mask = items[at].mask
    run = items[at : at + mask.ndim]
    found = [p.dimension for p in run if isinstance(p, _Positions) and p.mask is mask and p.is_unwritten]
    if found != list(range(mask.ndim)) or x.shape[at : at + mask.ndim] != mask.shape:
        return key
    return (*items[:at], mask, *items[at + mask.ndim :])
