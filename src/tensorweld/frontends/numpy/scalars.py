"""Python's own numbers: their operators, `math`, and conversions such as `float(x)` and `x.item()`."""

import functools
import math
import operator
from typing import Any, Final

import numpy as np

from tensorweld.frontends.numpy.array import Traced, scalar
from tensorweld.frontends.numpy.conversion import as_array, handles, tensor
from tensorweld.frontends.numpy.errors import BadTypeError
from tensorweld.frontends.numpy.operators import UFUNCS, call
from tensorweld.frontends.numpy.trace import active
from tensorweld.ir.ops import Fault
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.special import error_function, gamma

_SAME_NAME: Final = """sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh fabs fmod copysign
degrees radians isnan isinf isfinite"""
_MATH: Final[dict[str, Any]] = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2, "pow": np.power,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "hypot": lambda *sides: functools.reduce(np.hypot, sides, 0.0),
    "erf": lambda x: scalar(t.erf(x.read())),
    "erfc": lambda x: scalar(error_function.erfc(x.read())),
    "lgamma": lambda x: scalar(gamma.lgamma(x.read())),
}  # fmt: skip
_ROUNDINGS: Final = {
    math.floor: np.floor,
    math.ceil: np.ceil,
    math.trunc: np.trunc,
    int: np.trunc,
    round: np.rint,
}
_INFALLIBLE: Final = frozenset({operator.add, operator.sub, operator.mul, operator.neg, operator.abs, float})
_WIDEST: Final = {"b": DType.BOOL, "i": DType.I64, "u": DType.I64, "f": DType.F64, "c": DType.C128}


def is_python(x: Any) -> bool:
    return type(x) in (bool, int, float, complex) or (isinstance(x, Traced) and x.is_weak)


def as_python(x: Any) -> Traced:
    """The Python number with the value of this one element."""
    array = x if isinstance(x, Traced) else as_array(x)
    if array.size != 1:
        raise BadTypeError("only an array of one element can be converted to a Python scalar")
    dtype = _WIDEST.get(array.dtype.kind, DType.F64)
    return scalar(array.read().reshape(()).astype(dtype), is_weak=True)


def _computed(function: Any, trace_it: Any, *inputs: Any) -> Any:
    """A function that gives a Python number. If Python can compute it now, ints and bools are plain ones."""
    if any(isinstance(x, Traced) and not x.step for x in inputs):
        return as_python(trace_it(*inputs))
    tape = active().tape
    steps = [x.step if isinstance(x, Traced) else x for x in inputs]
    step = tape.apply(function, steps, fallible=function not in _INFALLIBLE)
    if type(step.value) in (float, complex):
        made = as_python(trace_it(*inputs))
        if made.dtype == type(step.value):
            made.step = step
            return made
    return tape.ask(step)


def _as_in_python(ufunc: np.ufunc, *inputs: Any) -> Any:
    """A Python bool is an int to all but the logical operators."""
    if ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
        inputs = tuple(call(int, x) if as_array(x).dtype.kind == "b" else x for x in inputs)
    return call(ufunc, *inputs)


def _operator(function: Any, *inputs: Any) -> Any:
    ufunc = UFUNCS[function]
    if all(map(is_python, inputs)):
        return _computed(function, functools.partial(_as_in_python, ufunc), *inputs)
    if any(isinstance(x, list | tuple) for x in inputs) and function is operator.mul:
        counts = [x for x in inputs if isinstance(x, Traced) and x.is_scalar and x.dtype.kind in "iu"]
        if counts:  # It repeats the list.
            return function(*(operator.index(x) if x is counts[0] else x for x in inputs))
    if function is operator.pow and type(inputs[1]) is float and inputs[1] == 0.5:
        base = inputs[0]
        if base.dtype.kind in "fc" and not base.is_scalar:
            return call(np.sqrt, base)
    return call(ufunc, *inputs)


for _function in UFUNCS:
    handles(_function)(functools.partial(_operator, _function))


def _math(name: str, *inputs: Any) -> Any:
    def trace_it(*numbers: Any) -> Any:
        return _MATH[name](*(scalar(_one(x, DType.F64)) for x in numbers))

    return _computed(getattr(math, name), trace_it, *inputs)


def _one(x: Any, dtype: DType) -> t.Tensor:
    value = tensor(x)
    if value.value.type.size != 1 or (value.dtype.is_complex and not dtype.is_complex):
        raise BadTypeError(
            f"{x!r} cannot be converted to a Python {'complex' if dtype.is_complex else 'float'}"
        )
    return value.reshape(()).astype(dtype)


for _name in _MATH:
    handles(getattr(math, _name))(functools.partial(_math, _name))


def _rounded(function: Any, x: Traced, digits: Any = None) -> Any:
    if digits is not None:
        if x.step:
            return round(active().tape.ask(x.step), digits)
        return as_python(call(np.round, x, digits)) if x.is_weak else call(np.round, x, digits)

    def trace_it(x: Traced) -> Any:
        if x.dtype.kind in "biu":
            return scalar(_one(x, DType.I64))
        whole = call(_ROUNDINGS[function], scalar(_one(x, DType.F64))).read()
        active().require(
            abs(whole) < 2.0**63, Fault.VALUE, "cannot convert NaN or so large a float to an integer"
        )
        return scalar(whole.astype(DType.I64))

    return _computed(function, trace_it, x)


for _function in _ROUNDINGS:
    handles(_function)(functools.partial(_rounded, _function))

handles(float)(lambda x: _computed(float, lambda x: scalar(_one(x, DType.F64)), x))
handles(bool)(lambda x: _computed(bool, lambda x: scalar(tensor(x, bool)), x))


@handles(complex)
def make_complex(real: Any = 0, imag: Any = None) -> Any:
    if imag is None:
        return _computed(complex, lambda x: scalar(_one(x, DType.C128)), real)
    return _computed(
        complex, lambda *xs: scalar(t.make_complex(*(_one(x, DType.F64) for x in xs))), real, imag
    )


@handles(np.ndarray.item)
def item(x: Traced, *index: Any) -> Any:
    if x.step:
        return _computed(np.generic.item, lambda x: x, x)
    if index:
        x = (
            x.flat[index[0]]
            if len(index) == 1 and not isinstance(index[0], tuple)
            else x[index[0] if len(index) == 1 else index]
        )
    return as_python(x)


@handles(np.ndarray.tolist)
def tolist(x: Traced) -> Any:
    return [tolist(row) for row in x] if x.ndim else item(x)


def _extreme(function: Any, *candidates: Any) -> Any:
    """As in Python, the first is kept unless another compares as better, which NaN never does."""

    def trace_it(best: Any, *others: Any) -> Any:
        for other in others:
            chosen = call(
                np.where, call(np.less if function is min else np.greater, other, best), other, best
            )
            best = scalar(tensor(chosen), is_python(best) and is_python(other))
        return best

    if not all(map(is_python, candidates)):
        return trace_it(*candidates)
    return _computed(function, trace_it, *candidates)


handles(min)(functools.partial(_extreme, min))
handles(max)(functools.partial(_extreme, max))
