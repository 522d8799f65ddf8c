"""Decides how each call is made: by NumPy now, by a handler of memory, by a pure function of tensors,
or by calling back at run time.
"""

import array
import functools
import inspect
import math
import mmap
import operator
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Final, cast

import numpy as np
from numpy.polynomial import polynomial

from tensorweld.errors import BadValueError, TensorweldError, UnsupportedError
from tensorweld.ir.sizes import Size, UndecidedError
from tensorweld.library.arrays import broadcast_shapes, longest
from tensorweld.library.tensor import Tensor, stack
from tensorweld.numpy import conversion, creation, floating, mutation, scalars, views
from tensorweld.numpy.array import Traced, adopted, flat, fresh, length, scalar
from tensorweld.numpy.calling_back import CallingBack, Raised, can_call_back
from tensorweld.numpy.context import LARGEST_CONSTANT
from tensorweld.numpy.conversion import Arguments, Named, as_array, operands, tensor
from tensorweld.numpy.errors import BadTypeError, NotKnownError, located, refuse, uncatchable
from tensorweld.numpy.flow import mixed
from tensorweld.numpy.functions import lookup, refusal, sets
from tensorweld.numpy.layout import Layout
from tensorweld.numpy.operators import UFUNCS, call
from tensorweld.numpy.performing import Surprise
from tensorweld.numpy.selection import Selection, on_selections, with_masks
from tensorweld.numpy.standins import sample
from tensorweld.numpy.trace import Trace, active
from tensorweld.numpy.trees import mapped, within

_NEVER_EAGER: Final = creation.MAKERS.union(
    {np.real, np.imag, np.ndarray.view, np.broadcast_arrays, np.apply_along_axis, np.ndarray.resize, flat}
)
# These look only at shapes and types.
_QUESTIONS: Final = frozenset(
    {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj, np.isscalar, np.can_cast}
    | {np.common_type, np.iterable, np.diag_indices_from, np.tril_indices_from, np.triu_indices_from}
)
# If NumPy made these calls on an array from outside the function, that would count as seeing its elements.
_NO_ELEMENTS: Final = _QUESTIONS | views.VIEWING | {operator.getitem, np.asarray, np.asanyarray}

# Given row-major arrays, NumPy's results are row-major too. That of any other function is not relied on.
_ROW_MAJOR: Final = frozenset(
    """all amax amin any argmax argmin argsort clip concatenate cumprod cumsum diff dot hstack max mean min
    outer pad prod reduce repeat roll round sort stack std sum take tile tril triu var vstack
    where""".split()  # noqa: SIM905
)
_POSITIONS: Final = frozenset({np.argmax, np.argmin, np.argsort, np.argpartition})
_PYTHON_BOOLS: Final = frozenset({np.allclose, np.array_equal, np.array_equiv})


class DispatchingTrace(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.call_back = CallingBack(self)

    def process(self, function: Any, arguments: Arguments, named: Named) -> Any:
        try:
            with located():
                self.locate()
                return mixed.applied(_dispatch, function, *mapped(_operand, (arguments, named)))
        except Raised as raised:
            error = raised.args[0]
        raise uncatchable(error)  # Another call's data might not raise it.


def _operand(x: Any) -> Any:
    if issubclass(type(x), Selection) and x.array is not None:
        return x.array
    return length(x) if type(x) is Size else x


def _dispatch(function: Any, arguments: Arguments, named: Named) -> Any:
    found = [x for x in within((arguments, named)) if isinstance(x, Traced | Selection)]
    is_concrete = all(isinstance(x, Traced) and x.is_concrete for x in found)
    if function in (operator.getitem, operator.setitem):
        arguments = (arguments[0], with_masks(*arguments[:2]), *arguments[2:])
        found = [x for x in within(arguments) if isinstance(x, Traced | Selection)]
    if function is operator.setitem and isinstance(arguments[0], Selection):
        return call(function, arguments[0].compacted(), *arguments[1:])
    if function is not operator.setitem and any(isinstance(x, Selection) for x in found):
        return floating.checked(function, arguments, named, lambda: on_selections(function, arguments, named))
    arguments, named = _with_named_out(function, arguments, named)
    targets = _targets(function, arguments, named)
    may_be_eager = is_concrete and all(x.is_python_writable for x in targets if isinstance(x, Traced))
    is_unseen = function in _NO_ELEMENTS and any(isinstance(x, Traced) and x.buffer.outside for x in found)
    if may_be_eager and not is_unseen and function not in _NEVER_EAGER and not _grows(function, arguments):
        return _eagerly(function, arguments, named)
    if not all(isinstance(x, Traced) for x in targets):
        raise refuse(
            "this writes a traced value to an array that is not traced",
            "pass the array as an argument, or take it through `np.array(...)` first",
        )
    if settled := _all_settled(_deciding(function, arguments, named)):
        return _dispatch(function, *mapped(lambda x: settled.get(id(x), x), (arguments, named)))
    try:
        trace_it = functools.partial(_traced, function, arguments, named, may_be_eager)
        return floating.checked(function, arguments, named, trace_it)
    except UnsupportedError as error:
        # The function may need elements that the program could have done without, as np.pad does.
        settled = _all_settled(x for x in found if not any(x is each for each in targets))
        if not settled and not _may_call_back(function, error):
            raise
    if settled:
        return _dispatch(function, *mapped(lambda x: settled.get(id(x), x), (arguments, named)))
    return cast(DispatchingTrace, active()).call_back(function, arguments, named, targets)


def _may_call_back(function: Any, error: UnsupportedError) -> bool:
    """A Program cannot. Nor need a loop of Python's, if unrolling it would tell what is missing."""
    trace = active()
    is_converted = any(scope.is_converted for scope in trace.scope.outwards())
    may_unroll = is_converted and isinstance(error, NotKnownError | UndecidedError)
    is_mismatch = isinstance(error, UndecidedError) and isinstance(function, np.ufunc)  # It would seldom run.
    if may_unroll or is_mismatch or isinstance(error, Surprise):
        return False
    return trace.outer.history is not None and can_call_back(function)


def _deciding(function: Any, arguments: Arguments, named: Named) -> list[Any]:
    """The operands whose elements decide the size of the result. If Python can know them, it is an int."""
    if function in (np.repeat, np.delete):
        given = [*arguments[1:2], named.get("repeats"), named.get("obj")]
    elif function is np.bincount:
        given = [] if len(arguments) > 2 or "minlength" in named else [*arguments[:1]]
    else:
        given = [*arguments, *named.values()] if getattr(function, "__name__", "") in sets.NAMES else []
    return [x for x in within(given) if isinstance(x, Traced) and not (x.step and x.step.symbols)]


def _all_settled(operands: Iterable[Any]) -> dict[int, Any]:
    return {id(x): made for x in operands if (made := _settled(x)) is not x}


def _settled(x: Any) -> Any:
    """A constant in place of an array that does not depend on the arguments."""
    if not isinstance(x, Traced) or x.is_constant or not x.is_knowable:
        return x
    value = x.known("")
    if not isinstance(value, np.ndarray):
        return value
    made = adopted(value.copy())
    made.buffer.entangle(x.buffer)  # The function may give a view of it.
    return made


@functools.cache
def _out_position(function: Any) -> int | None:
    try:
        names = [each.name for each in inspect.signature(function).parameters.values() if each.kind <= 1]
    except (TypeError, ValueError):
        return None
    return names.index("out") if "out" in names else None


def _with_named_out(function: Any, arguments: Arguments, named: Named) -> tuple[Arguments, Named]:
    if isinstance(function, np.ufunc):
        if len(arguments) > function.nin:
            return arguments[: function.nin], {**named, "out": arguments[function.nin :]}
    elif (
        len(arguments) > 1
        and isinstance(arguments[-1], Traced)
        and _out_position(function) == len(arguments) - 1
    ):
        return arguments[:-1], {**named, "out": arguments[-1]}
    return arguments, named


def _ufunc_of(method: Any) -> np.ufunc | None:
    owner = getattr(method, "__self__", None)
    return owner if isinstance(owner, np.ufunc) else None


def _targets(function: Any, arguments: Arguments, named: Named) -> list[Any]:
    """The arrays that the call writes to."""
    writes = function in conversion.WRITERS or (_ufunc_of(function) and function.__name__ == "at")
    first = (
        [*arguments, *named.values()][:1] if writes or _cleans_in_place(function, arguments, named) else []
    )
    return [x for x in (*first, *within(named.get("out"))) if x is not None]


def _grows(function: Any, arguments: Arguments) -> bool:
    """Whether broadcasting makes a large array of small ones."""
    ufunc = UFUNCS.get(function, function)
    if not isinstance(ufunc, np.ufunc) or ufunc.signature or not lookup(ufunc):
        return False
    arrays = [x for x in arguments if isinstance(x, Traced)]
    size = np.prod(np.broadcast_shapes(*(x.shape for x in arrays)))
    return bool(size > LARGEST_CONSTANT and all(x.size < size for x in arrays))


def _traced(function: Any, arguments: Arguments, named: Named, may_be_eager: bool) -> Any:
    if (handler := conversion.HANDLERS.get(function)) and (
        result := handler(*arguments, **named)
    ) is not NotImplemented:
        return result
    if may_be_eager and function in _NEVER_EAGER:
        return _eagerly(function, arguments, named)
    name, ufunc = getattr(function, "__name__", repr(function)), _ufunc_of(function)
    if function in _QUESTIONS:
        return _eagerly(
            function, *mapped(_exact_sample if name.endswith("_from") else sample, (arguments, named))
        )
    if isinstance(function, type) and issubclass(function, np.generic):
        made = tensor(arguments[0], function)
        return _noted(function, arguments, named, fresh(made) if made.rank else scalar(made))
    if ufunc and name == "at":
        return mutation.at(ufunc, *arguments)
    if getattr(function, "__objclass__", None) is np.ndarray and lookup(getattr(np, name, None)):
        return _method(name, arguments, named)
    if type(getattr(function, "__self__", None)).__name__ == "norm_gen" and name in ("cdf", "sf", "pdf"):
        return _normal(name, *arguments, **named)
    if name in sets.NAMES:
        active().check_sizes_allowed()
    if implementation := lookup((ufunc, name) if ufunc else function):
        return _traced_call(function, implementation, arguments, named)
    try:
        return _when_known(function, arguments, named)
    except NotKnownError:
        raise refusal((ufunc, name) if ufunc else function) from None


def _exact_sample(x: Any) -> Any:
    if not isinstance(x, Traced):
        return x
    return x.known("an offset") if x.is_scalar else np.broadcast_to(x.dtype.type(0), tuple(map(int, x.shape)))


def _method(name: str, arguments: Arguments, named: Named) -> Any:
    """Nearly all take the same arguments as the function of their name."""
    if name == "clip":
        named = dict(named)
        limits = [named.pop(key, None) for key in ("min", "max")]
        arguments = (*arguments, *limits[len(arguments) - 1 :])
    return call(getattr(np, name), *arguments, **named)


def _normal(name: str, x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    """`scipy.stats.norm`, which is how the normal distribution is usually written."""
    scale = call(np.where, call(np.greater, scale, 0), scale, np.nan)
    z = (as_array(x).astype(np.float64) - loc) / scale
    if name == "pdf":
        return call(np.exp, -(z**2) / 2.0) / np.sqrt(2 * np.pi) / scale
    return call(sys.modules["scipy.special"].ndtr, z if name == "cdf" else -z)


def _when_known(function: Any, arguments: Arguments, named: Named) -> Any:
    def settle(x: Any) -> Any:
        return conversion.known(x, "") if isinstance(x, Traced) and not x.is_concrete else x

    if _targets(function, arguments, named):
        raise NotKnownError("")
    return _eagerly(function, mapped(settle, arguments), mapped(settle, named))


# Calls a pure function of tensors, and adds what NumPy does around it: `out=`, `where=` and scalars.


def _cleans_in_place(function: Any, arguments: Arguments, named: Named) -> bool:
    return function is np.nan_to_num and not (arguments[1] if len(arguments) > 1 else named.get("copy", True))


def _traced_call(
    function: Any, implementation: Callable[..., Any], arguments: Arguments, named: Named
) -> Any:
    named = dict(named)
    outs = tuple(within(named.pop("out", None)))
    where, casting = True, "unsafe"
    if _cleans_in_place(function, arguments, named):
        outs, arguments = arguments[:1], (arguments[0], True, *arguments[2:])
        named.pop("copy", None)
    is_ufunc = isinstance(function, np.ufunc)
    arrays = [x for x in within((arguments, named)) if isinstance(x, Traced | np.ndarray)]
    is_ordered = (is_ufunc or function.__name__ in _ROW_MAJOR) and all(
        as_array(x).is_row_major for x in arrays
    )
    if is_ufunc:
        where, casting = named.pop("where", True), named.pop("casting", "same_kind")
        is_ordered &= named.pop("order", "K") not in ("F", "f")
        named.pop("subok", None)
        _check_casting(function, arguments, named.get("dtype"), casting)
    results = _evaluated(implementation, arguments, named)
    if function in _PYTHON_BOOLS:
        return scalar(tensor(results), is_weak=True)
    if function in _POSITIONS:
        source = as_array(arguments[0] if arguments else named["a"])
        has_axis = len(arguments) > 1 and function is not np.argpartition
        axis = named.get("axis", arguments[1] if has_axis else None)
        count = source.shape[axis] if type(axis) is int and source.ndim else source.size
        active().ranges[results.value] = 0, longest(count) - 1
    results = mapped(functools.partial(_wrapped, function is np.where, is_ordered), results)
    if any(out is not None for out in outs):
        if not is_ufunc and function is not np.nan_to_num:
            _check_output(function, arguments, named, outs[0], results)
        return _stored(results, outs, casting, where, is_ufunc)
    return _noted(function, arguments, named, results)


def _check_casting(ufunc: np.ufunc, inputs: Arguments, dtype: Any, casting: Any) -> None:
    if dtype is not None or casting not in ("same_kind", "unsafe"):
        given = [
            type(sample(x)) if scalars.is_python(x) and type(sample(x)) is not bool else as_array(x).dtype
            for x in inputs
        ]
        fixed: Named = (
            {"signature": (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout} if dtype is not None else {}
        )
        ufunc.resolve_dtypes((*given, *(None,) * ufunc.nout), casting=casting, **fixed)


def _check_output(function: Any, arguments: Arguments, named: Named, out: Traced, result: Any) -> None:
    """Each function has its own rule for an `out=` of another type, so NumPy is asked, with zeros."""
    if function is np.dot and not out.is_row_major:
        raise BadValueError("the output of np.dot must be C-contiguous")
    if isinstance(result, Traced) and result.dtype != out.dtype:
        arguments, named = mapped(
            lambda x: x.concrete() if getattr(x, "is_constant", False) else sample(x), (arguments, named)
        )
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            function(*arguments, **named, out=np.array(out.example()))


def _evaluated(implementation: Callable[..., Any], arguments: Arguments, named: Named) -> Any:
    """A function may need some number now, such as a width or a quantile. A scalar argument can give it."""
    try:
        return implementation(*operands(arguments), **operands(named))
    except TensorweldError:
        if not any(isinstance(x, Traced) and x.step for x in within((arguments, named))):
            raise
    arguments, named = mapped(
        lambda x: conversion.known(x, "") if isinstance(x, Traced) and x.step else x, (arguments, named)
    )
    return implementation(*operands(arguments), **operands(named))


def _wrapped(keeps_arrays: bool, is_ordered: bool, x: Any) -> Any:
    if isinstance(x, Tensor):
        return fresh(x, is_ordered) if x.rank or keeps_arrays else scalar(Tensor(x.b, x.value))
    return adopted(x.copy()) if isinstance(x, np.ndarray) else x


def _stored(results: Any, outs: Arguments, casting: Any, where: Any, broadcasts: bool) -> Any:
    parts = results if isinstance(results, tuple) else (results,)
    if len(outs) != len(parts):
        raise BadTypeError(f"`out` must hold {len(parts)} arrays")
    for part, out in zip(parts, outs, strict=True):
        if out is None:
            continue
        if (broadcast_shapes(part.shape, out.shape) if broadcasts else part.shape) != out.shape:
            raise BadValueError(f"a result of shape {part.shape} does not fit an output of shape {out.shape}")
        mutation.store(out, part, casting, where)
    given = tuple(part if out is None else out for part, out in zip(parts, outs, strict=True))
    return given if isinstance(results, tuple) else given[0]


def _noted(function: Any, arguments: Arguments, named: Named, result: Any) -> Any:
    """Records a scalar for the guards, if it comes from scalar arguments alone."""
    plain = all(x.step if isinstance(x, Traced) else np.isscalar(x) for x in arguments)
    if plain and not named and isinstance(result, Traced) and result.is_scalar:
        with np.errstate(all="ignore"):
            result.step = active().guards.apply(
                function, [x.step if isinstance(x, Traced) else x for x in arguments]
            )
    return result


# Lets NumPy itself make a call whose arrays are all concrete, and notes what memory the results share.


def _eagerly(function: Any, arguments: Arguments, named: Named) -> Any:
    given: list[tuple[Any, Traced | None]] = []

    def unwrap(x: Any) -> Any:
        if isinstance(x, Traced | np.ndarray):
            given.append((x.concrete(), x) if isinstance(x, Traced) else (x, None))
            return given[-1][0]
        return x

    def wrap(result: Any) -> Any:
        if type(result) is not np.ndarray:
            return result
        for memory, source in given:
            if result is memory and source is not None:
                return source
            if source is None and np.may_share_memory(result, memory):
                return adopted(result, is_outside=True)
            if source is not None and np.may_share_memory(result, memory):
                return _shared(result, memory, source)
        # It may be a view of another library's array, or of a bytearray.
        return adopted(result, is_outside=result.base is not None and any(map(_has_memory, arguments)))

    return mapped(wrap, function(*mapped(unwrap, arguments), **mapped(unwrap, named)))


def _shared(result: Any, memory: Any, source: Traced) -> Any:
    if result.dtype != source.dtype:
        made = fresh(result.copy())
        made.buffer.entangle(source.buffer)
        return made
    size = source.buffer.dtype.itemsize
    offset = source.layout.offset + (result.ctypes.data - memory.ctypes.data) // size
    view = source.viewed(Layout(result.shape, tuple(stride // size for stride in result.strides), offset))
    view.is_writable = result.flags.writeable or (source.is_writable and not memory.flags.writeable)
    return view


def _has_memory(x: Any) -> bool:
    is_buffer = isinstance(x, bytearray | memoryview | array.array | mmap.mmap)
    return is_buffer or (
        hasattr(x, "__array__") and not isinstance(x, Traced | np.ndarray | np.generic | type)
    )


# Functions that call the user's own, or that are a few lines of other NumPy functions.


@conversion.handles(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *arguments: Any, **named: Any) -> Any:
    """It is unrolled, like the Python loop that it is in NumPy. The first result decides the type."""
    x = as_array(arr)
    axis = np.lib.array_utils.normalize_axis_index(axis, x.ndim)
    lines = call(np.moveaxis, x, axis, -1)
    if 0 in lines.shape[:-1]:
        raise BadValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    results: list[Any] = []
    for at in np.ndindex(lines.shape[:-1]):
        result = as_array(func1d(lines[(*at, ...)], *arguments, **named))
        first = results[0] if results else result
        results.append(conversion.fitted(result, first.dtype, first.shape))
    whole = fresh(stack(results, 0).reshape(lines.shape[:-1] + first.shape), is_ordered=False)
    return call(np.moveaxis, whole, range(-len(first.shape), 0), range(axis, axis + len(first.shape)))


@conversion.handles(np.shape)
def shape(a: Any) -> Any:
    return tuple(map(length, as_array(a).shape))


@conversion.handles(np.size)
def size(a: Any, axis: Any = None) -> Any:
    x = as_array(a)
    axes = range(x.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    return length(math.prod(x.shape[at] for at in axes))


@conversion.handles(np.ix_)
def ix(*sequences: Any) -> Any:
    arrays = [as_array(x) for x in sequences]
    if any(x.ndim != 1 or x.dtype.kind not in "biu" for x in arrays):
        return NotImplemented
    arrays = [call(np.flatnonzero, x) if x.dtype.kind == "b" else x for x in arrays]
    count = len(arrays)
    return tuple(x.reshape((1,) * at + x.shape + (1,) * (count - at - 1)) for at, x in enumerate(arrays))


@conversion.handles(polynomial.polyval)
def polyval(x: Any, c: Any, tensor: bool = True) -> Any:
    c = as_array(c)
    if c.ndim != 1 or not c.size:
        return NotImplemented
    c = c if c.dtype.kind in "fc" else c + 0.0
    x = as_array(x) if isinstance(x, list | tuple) else x
    total = c[-1] + x * 0
    for coefficient in c[-2::-1]:
        total = coefficient + total * x
    return total
