"""Calls a pure function of tensors, and adds what NumPy does around it: `out=`, `where=` and scalars."""

import array
import functools
import mmap
import warnings
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from tensorweld.errors import BadValueError, TensorweldError
from tensorweld.library.tensor import Tensor
from tensorweld.numpy import mutation, scalars
from tensorweld.numpy.array import Traced, adopted, fresh, scalar
from tensorweld.numpy.conversion import Arguments, Named, as_array, known, operands, tensor
from tensorweld.numpy.errors import BadTypeError
from tensorweld.numpy.layout import Layout
from tensorweld.numpy.standins import sample
from tensorweld.numpy.trace import active
from tensorweld.numpy.trees import mapped, within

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
_PYTHON_BOOLS: Final = frozenset({np.allclose, np.array_equal, np.array_equiv})


def cleans_in_place(function: Any, arguments: Arguments, named: Named) -> bool:
    return function is np.nan_to_num and not (arguments[1] if len(arguments) > 1 else named.get("copy", True))


def traced_call(function: Any, implementation: Callable[..., Any], arguments: Arguments, named: Named) -> Any:
    named = dict(named)
    outs = tuple(within(named.pop("out", None)))
    where, casting = True, "unsafe"
    if cleans_in_place(function, arguments, named):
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
        axis = named.get(
            "axis", arguments[1] if len(arguments) > 1 and function is not np.argpartition else None
        )
        active().ranges[results.value] = (
            0,
            (source.shape[axis] if type(axis) is int and source.ndim else source.size) - 1,
        )
    results = mapped(functools.partial(_wrapped, function is np.where, is_ordered), results)
    if any(out is not None for out in outs):
        if not is_ufunc and function is not np.nan_to_num:
            _check_output(function, arguments, named, outs[0], results)
        return _stored(results, outs, casting, where, is_ufunc)
    return noted(function, arguments, named, results)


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
            function(*arguments, **named, out=np.zeros(out.shape, out.dtype))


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


def noted(function: Any, arguments: Arguments, named: Named, result: Any) -> Any:
    """Records a scalar for the guards, if it comes from scalar arguments alone."""
    plain = all(x.step if isinstance(x, Traced) else np.isscalar(x) for x in arguments)
    if plain and not named and isinstance(result, Traced) and result.is_scalar:
        with np.errstate(all="ignore"):
            result.step = active().guards.apply(
                function, [x.step if isinstance(x, Traced) else x for x in arguments]
            )
    return result


# Lets NumPy itself make a call whose arrays are all concrete, and notes what memory the results share.


def eagerly(function: Any, arguments: Arguments, named: Named) -> Any:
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
