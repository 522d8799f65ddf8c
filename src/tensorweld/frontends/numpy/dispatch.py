"""Decides how each call is made: by NumPy now, by a handler of memory, or by a pure function of tensors."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from tensorweld.errors import BadValueError, TensorweldError
from tensorweld.frontends.numpy import creation, mutation, scalars
from tensorweld.frontends.numpy.array import Traced, adopted, flat, fresh, scalar
from tensorweld.frontends.numpy.conversion import (
    HANDLERS,
    LARGEST_CONSTANT,
    WRITERS,
    as_array,
    known,
    mapped,
    operands,
    tensor,
    within,
)
from tensorweld.frontends.numpy.errors import BadTypeError, NotKnownError, leaked, located, refuse
from tensorweld.frontends.numpy.functions import lookup, refusal
from tensorweld.frontends.numpy.layout import Layout
from tensorweld.frontends.numpy.operators import UFUNCS, call
from tensorweld.frontends.numpy.selection import Selection, on_selections
from tensorweld.frontends.numpy.standins import original, sample
from tensorweld.frontends.numpy.trace import active, running
from tensorweld.library.tensor import Tensor

Arguments = tuple[Any, ...]
Named = dict[str, Any]

_NEVER_EAGER: Final = creation.MAKERS | {np.real, np.imag, np.ndarray.view, flat}
# These look only at shapes and types.
_QUESTIONS: Final = frozenset(
    {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj, np.isscalar, np.can_cast}
    | {np.common_type, np.iterable, np.diag_indices_from, np.tril_indices_from, np.triu_indices_from}
)
# Given row-major arrays, NumPy's results are row-major too. That of any other function is not relied on.
_ROW_MAJOR: Final = frozenset(
    [
        "all",
        "amax",
        "amin",
        "any",
        "argmax",
        "argmin",
        "argsort",
        "clip",
        "concatenate",
        "cumprod",
        "cumsum",
        "diff",
        "dot",
        "hstack",
        "max",
        "mean",
        "min",
        "outer",
        "pad",
        "prod",
        "reduce",
        "repeat",
        "roll",
        "round",
        "sort",
        "stack",
        "std",
        "sum",
        "take",
        "tile",
        "tril",
        "triu",
        "var",
        "vstack",
        "where",
    ]
)
_POSITIONS: Final = frozenset({np.argmax, np.argmin, np.argsort, np.argpartition})
_METHOD_NAMES: Final = {"conj": "conjugate"}


def dispatch(function: Any, arguments: Arguments, named: Named) -> Any:
    arguments, named = mapped(original, (arguments, named))
    found = [x for x in within((arguments, named)) if isinstance(x, Traced | Selection)]
    is_concrete = all(isinstance(x, Traced) and x.is_concrete for x in found)
    trace = running()
    if trace is None:  # A constant that outlives its trace, in a cache for one, is still a good array.
        if not is_concrete:
            raise leaked()
        return function(*operands(arguments), **operands(named))
    trace.locate()
    with located():
        if function is not operator.setitem and any(isinstance(x, Selection) for x in found):
            return on_selections(function, arguments, named)
        arguments, named = _with_named_out(function, arguments, named)
        targets = _targets(function, arguments, named)
        may_be_eager = is_concrete and all(x.is_python_writable for x in targets if isinstance(x, Traced))
        if may_be_eager and function not in _NEVER_EAGER and not _grows(function, arguments):
            return _eagerly(function, arguments, named)
        if not all(isinstance(x, Traced) for x in targets):
            raise refuse(
                "this writes a traced value to an array that is not traced",
                "pass the array as an argument, or take it through `np.array(...)` first",
            )
        return _traced(function, arguments, named, may_be_eager)


def has_handler(function: Any) -> bool:
    return function in HANDLERS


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
    writes = function in WRITERS or (_ufunc_of(function) and function.__name__ == "at")
    first = (
        [*arguments, *named.values()][:1] if writes or _cleans_in_place(function, arguments, named) else []
    )
    return [x for x in (*first, *within(named.get("out"))) if x is not None]


def _cleans_in_place(function: Any, arguments: Arguments, named: Named) -> bool:
    return function is np.nan_to_num and not (arguments[1] if len(arguments) > 1 else named.get("copy", True))


def _grows(function: Any, arguments: Arguments) -> bool:
    """Whether broadcasting makes a large array of small ones."""
    ufunc = UFUNCS.get(function, function)
    if not isinstance(ufunc, np.ufunc) or ufunc.signature or not lookup(ufunc):
        return False
    arrays = [x for x in arguments if isinstance(x, Traced)]
    size = np.prod(np.broadcast_shapes(*(x.shape for x in arrays)))
    return bool(size > LARGEST_CONSTANT and all(x.size < size for x in arrays))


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
        for array, source in given:
            if result is array and source is not None:
                return source
            if source is None and np.may_share_memory(result, array):
                return adopted(result, is_outside=True)
            if source is not None and np.may_share_memory(result, array):
                return _shared(result, array, source)
        return adopted(result, is_outside=hasattr(function, "cache_info"))

    return mapped(wrap, function(*mapped(unwrap, arguments), **mapped(unwrap, named)))


def _shared(result: Any, array: Any, source: Traced) -> Any:
    if result.dtype != source.dtype:
        made = fresh(result.copy())
        made.buffer.entangle(source.buffer)
        return made
    size = source.buffer.dtype.itemsize
    offset = source.layout.offset + (result.ctypes.data - array.ctypes.data) // size
    view = source.viewed(Layout(result.shape, tuple(stride // size for stride in result.strides), offset))
    view.is_writable = result.flags.writeable or (source.is_writable and not array.flags.writeable)
    return view


def _traced(function: Any, arguments: Arguments, named: Named, may_be_eager: bool) -> Any:
    if (handler := HANDLERS.get(function)) and (result := handler(*arguments, **named)) is not NotImplemented:
        return result
    if may_be_eager and function in _NEVER_EAGER:
        return _eagerly(function, arguments, named)
    name, ufunc = getattr(function, "__name__", repr(function)), _ufunc_of(function)
    if function in _QUESTIONS:
        return _eagerly(function, mapped(sample, arguments), mapped(sample, named))
    if isinstance(function, type) and issubclass(function, np.generic):
        made = tensor(arguments[0], function)
        return _noted(function, arguments, named, fresh(made) if made.rank else scalar(made))
    if ufunc and name == "at":
        return mutation.at(ufunc, *arguments)
    if getattr(function, "__objclass__", None) is np.ndarray and lookup(_function_for(name)):
        return _method(name, arguments, named)
    if type(getattr(function, "__self__", None)).__name__ == "norm_gen" and name in ("cdf", "sf", "pdf"):
        return _normal(name, *arguments, **named)
    if implementation := lookup((ufunc, name) if ufunc else function):
        return _pure(function, implementation, arguments, named)
    try:
        return _when_known(function, arguments, named)
    except NotKnownError:
        raise refusal((ufunc, name) if ufunc else function) from None


def _method(name: str, arguments: Arguments, named: Named) -> Any:
    """Nearly all take the same arguments as the function of their name."""
    if name == "compress":
        arguments = (*arguments[1::-1], *arguments[2:])
    elif name == "clip":
        named = dict(named)
        limits = [named.pop(key, None) for key in ("min", "max")]
        arguments = (*arguments, *limits[len(arguments) - 1 :])
    return call(_function_for(name), *arguments, **named)


def _function_for(method: str) -> Any:
    return getattr(np, _METHOD_NAMES.get(method, method), None)


def _normal(name: str, x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    """`scipy.stats.norm`, which is how the normal distribution is usually written."""
    z = (as_array(x).astype(np.float64) - loc) / scale
    if name == "pdf":
        return call(np.exp, -(z**2) / 2.0) / np.sqrt(2 * np.pi) / scale
    return call(sys.modules["scipy.special"].ndtr, z if name == "cdf" else -z)


def _when_known(function: Any, arguments: Arguments, named: Named) -> Any:
    def settle(x: Any) -> Any:
        return known(x, "") if isinstance(x, Traced) and not x.is_concrete else x

    if _targets(function, arguments, named):
        raise NotKnownError("")
    return _eagerly(function, mapped(settle, arguments), mapped(settle, named))


def _pure(function: Any, implementation: Callable[..., Any], arguments: Arguments, named: Named) -> Any:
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
        is_ordered &= named.pop("order", "K") != "F"
        named.pop("subok", None)
        _check_casting(function, arguments, named.get("dtype"), casting)
    results = _evaluated(implementation, arguments, named)
    if function in _POSITIONS:
        source = as_array(arguments[0])
        axis = named.get(
            "axis", arguments[1] if len(arguments) > 1 and function is not np.argpartition else None
        )
        active().ranges[results.value] = (
            0,
            (source.shape[axis] if type(axis) is int and source.ndim else source.size) - 1,
        )
    results = mapped(functools.partial(_wrapped, function is np.where, is_ordered), results)
    if any(out is not None for out in outs):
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


def _evaluated(implementation: Callable[..., Any], arguments: Arguments, named: Named) -> Any:
    """A function may need some number now, such as a width or a quantile. A scalar argument can give it."""
    try:
        return implementation(*operands(arguments), **operands(named))
    except TensorweldError:
        if not any(isinstance(x, Traced) and x.step for x in within((arguments, named))):
            raise
    arguments, named = mapped(
        lambda x: known(x, "") if isinstance(x, Traced) and x.step else x, (arguments, named)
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
        if (np.broadcast_shapes(part.shape, out.shape) if broadcasts else part.shape) != out.shape:
            raise BadValueError(f"a result of shape {part.shape} does not fit an output of shape {out.shape}")
        mutation.store(out, part, casting, where)
    given = tuple(part if out is None else out for part, out in zip(parts, outs, strict=True))
    return given if isinstance(results, tuple) else given[0]


def _noted(function: Any, arguments: Arguments, named: Named, result: Any) -> Any:
    """Puts a scalar on the tape, if it comes from scalar arguments alone."""
    plain = all(x.step if isinstance(x, Traced) else np.isscalar(x) for x in arguments)
    if plain and not named and isinstance(result, Traced) and result.is_scalar:
        with np.errstate(all="ignore"):
            result.step = active().tape.apply(
                function, [x.step if isinstance(x, Traced) else x for x in arguments]
            )
    return result
