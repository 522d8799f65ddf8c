"""Python's own numbers: their operators, `math`, and conversions such as `float(x)` and `x.item()`."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from tensorweld.analysis.ranges import value_range
from tensorweld.ir.ops import Fault
from tensorweld.ir.patterns import alike, splat
from tensorweld.ir.sizes import MOST, Size, least, most
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.special import functions
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.array import Traced, length, scalar
from tensorweld.numpy.conversion import as_array, handles, tensor
from tensorweld.numpy.errors import BadTypeError
from tensorweld.numpy.operators import UFUNCS, call
from tensorweld.numpy.scalar_guards import Step
from tensorweld.numpy.sizes import bounded, not_negative
from tensorweld.numpy.trace import active
from tensorweld.numpy.trees import mapped

_SAME_NAME: Final = """sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh fabs fmod copysign
degrees radians isnan isinf isfinite"""
_MATH: Final[dict[str, Any]] = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2, "pow": np.power,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "hypot": lambda *sides: functools.reduce(np.hypot, sides, 0.0),
    "erf": lambda x: scalar(t.erf(x.read())),
    "erfc": lambda x: scalar(functions.erfc(x.read())),
    "lgamma": lambda x: scalar(functions.lgamma(x.read())),
}  # fmt: skip
_TOTAL: Final = "asinh atan atan2 cbrt copysign degrees erf erfc fabs hypot isfinite isinf isnan radians tanh"
_ROUNDINGS: Final = {
    math.floor: np.floor,
    math.ceil: np.ceil,
    math.trunc: np.trunc,
    int: np.trunc,
    round: np.rint,
}
_INFALLIBLE: Final = frozenset({operator.add, operator.sub, operator.mul, operator.neg, operator.abs, float})
_DIVIDING: Final = frozenset({operator.truediv, operator.floordiv, operator.mod})
_COMPARING: Final = frozenset({operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne})
# The low bits of these results follow from the low bits of so many of their operands.
_MODULAR: Final[dict[Any, int]] = {operator.lshift: 1, operator.pow: 1} | dict.fromkeys(
    (getattr(operator, name) for name in ("add", "sub", "mul", "neg", "invert", "and_", "or_", "xor")), 2
)
_GROWING: Final[dict[Any, Callable[..., Tensor]]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.negative: operator.neg,
    np.absolute: abs, np.floor_divide: operator.truediv, np.power: operator.pow,
    np.left_shift: lambda x, count: x * x.like(2) ** count,
}  # fmt: skip
_HIGHEST_POWER: Final = 4  # Of a size, that is still a size.
_SIZE_OPERATORS: Final = "add sub mul neg floordiv mod"
_OF_SIZES: Final[dict[Any, Callable[..., Any]]] = {
    **{each: each for each in _COMPARING},
    **{each: each for each in (getattr(operator, name) for name in _SIZE_OPERATORS.split())},
    bool: bool,
    **dict.fromkeys((*_ROUNDINGS, operator.pos), operator.pos),
    operator.abs: lambda x: x if x >= 0 else -x,
    min: lambda *xs: functools.reduce(bounded, sorted(xs, key=lambda x: isinstance(x, Size))),
    max: lambda *xs: functools.reduce(
        lambda x, y: y + not_negative(x - y), sorted(xs, key=lambda x: not isinstance(x, Size))
    ),
}
_WIDEST: Final = {"b": DType.BOOL, "i": DType.I64, "u": DType.I64, "f": DType.F64, "c": DType.C128}


def is_python(x: Any) -> bool:
    return type(x) in (bool, int, float, complex) or (isinstance(x, Traced) and x.is_weak)


def as_python(x: Any) -> Traced:
    """The Python number with the value of this one element."""
    array = x if isinstance(x, Traced) else as_array(x)
    if array.size != 1:
        raise BadTypeError("only an array of one element can be converted to a Python scalar")
    if array.is_weak and array.wrapped is not None:
        return array
    value = array.read().reshape(()).astype(_WIDEST.get(array.dtype.kind, DType.F64))
    made = scalar(value, is_weak=True)
    made.wrapped = value < 0 if array.dtype == np.uint64 else None
    return made


def as_stored(value: Any, dtype: Any) -> Any:
    """NumPy stores its scalars in signed integers by way of Python's int, which fails if one does not fit."""
    if dtype is None or np.dtype(dtype).kind != "i":
        return value

    def stored(x: Any) -> Any:
        if not isinstance(x, Traced | np.number) or x.dtype.kind not in "iuf" or np.can_cast(x.dtype, dtype):
            return x
        return x.item() if isinstance(x, np.number) else as_python(x) if x.is_scalar else x

    return mapped(stored, value)


def _is_recorded(inputs: Sequence[Any]) -> bool:
    return all(x.step for x in inputs if isinstance(x, Traced))


def _computed(function: Any, trace_it: Any, *inputs: Any) -> Any:
    """A function that gives a Python number. If Python can compute it now, ints and bools are plain ones."""
    if not _is_recorded(inputs):
        with contextlib.suppress(ArithmeticError, ValueError):  # Python itself refuses the wrong types.
            function(*(x.example(np.ones) if isinstance(x, Traced) else x for x in inputs))
        made = as_python(trace_it(*inputs))
        if _has_formula(function, inputs):
            made.formula = functools.cache(lambda: _formula(function, inputs))
        return made
    if _has_formula(function, inputs):
        return _sized(_formula(function, inputs))
    guards = active().guards
    steps = [x.step if isinstance(x, Traced) else x for x in inputs]
    step = guards.apply(function, steps, fallible=function not in _INFALLIBLE)
    if type(step.value) in (float, complex):
        made = as_python(trace_it(*inputs))
        if made.dtype == type(step.value):
            made.step = step
            return made
    if type(step.value) is int and step.symbols and _is_narrow_in_every_call(step):
        return _passed(step)
    return guards.ask(step)


def _is_narrow_in_every_call(step: Step) -> bool:
    guards = active().guards
    return bool(guards.ask(guards.apply(_is_narrow, [step])))


def _passed(step: Step) -> Traced:
    """An int such as `int(0.8 * len(x))` is an input, since the program might round otherwise than Python."""
    trace = active()
    leaves = trace.outer.leaves
    leaves.append(np.int64(step.value))
    trace.guards.inputs[len(leaves) - 1] = step
    return scalar(trace.parameter(leaves[-1], len(leaves) - 1), True, step)


def _has_formula(function: Any, inputs: Sequence[Any]) -> bool:
    if function is operator.pow:
        return type(inputs[1]) is int and 0 <= inputs[1] <= _HIGHEST_POWER and bool(inputs[0].formula)
    return function in _OF_SIZES and all(
        x.formula and x.dtype.kind == "i" if isinstance(x, Traced) else type(x) is int and abs(x) <= MOST
        for x in inputs
    )


def _formula(function: Any, inputs: Sequence[Any]) -> Any:
    sizes = [x.formula() if isinstance(x, Traced) and x.formula else x for x in inputs]
    return math.prod(sizes[:1] * sizes[1]) if function is operator.pow else _OF_SIZES[function](*sizes)


def _sized(size: Any) -> Any:
    """The traced code's number for a formula of the arguments' sizes."""
    made = length(size)
    if isinstance(size, Size) and not all(map(_is_narrow, (least(size), most(size)))):
        return made if _is_narrow_in_every_call(made.step) else made.known("")
    return made


def _kind(x: Any) -> str:
    return (x.dtype if isinstance(x, Traced) else np.dtype(type(x))).kind


def _as_in_python(function: Any, *inputs: Any) -> Any:
    """One of Python's operators. If it is recorded, the guards run it too, and raise its errors then."""
    ufunc = UFUNCS[function]
    if ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):  # A bool is an int to all the others.
        inputs = tuple(call(int, x) if _kind(x) == "b" else x for x in inputs)
    if _is_recorded(inputs):
        return call(ufunc, *inputs)
    kinds = "".join(map(_kind, inputs))
    if function in _COMPARING and kinds in ("if", "fi") and all(map(_is_narrow, inputs)):
        return _compared(function, *inputs)
    _check_operands(function, inputs, kinds)
    if set(kinds) == {"i"} and function not in _COMPARING and function is not operator.truediv:
        return _integer(function, inputs)
    result = call(ufunc, *inputs)
    if function is operator.pow and "c" not in kinds:
        _check_result(result, inputs, "Python would give a complex number here, which the program cannot")
    return result


def _is_narrow(x: Any) -> bool:
    return type(x) is not int or abs(x) < 1 << 63


def _compared(function: Any, a: Any, b: Any) -> Traced:
    """Python compares an int with a float exactly, though the int may have more than 53 bits."""
    x, y = tensor(a, np.float64), tensor(b, np.float64)
    if any(type(each) is int and abs(each) < 1 << 53 for each in (a, b)):
        return scalar(function(x, y))
    wholes = [tensor(each) if _kind(each) == "i" else z.astype(DType.I64) for each, z in ((a, x), (b, y))]
    return scalar(t.where((x == y) & (x < 2.0**63), function(*wholes), function(x, y)))


def _check_operands(function: Any, inputs: Sequence[Any], kinds: str) -> None:
    require, last = active().require, inputs[-1]
    if function in _DIVIDING and (isinstance(last, Traced) or not last):
        require(tensor(last) != 0, Fault.DIVISOR, "division by zero")
    if function in (operator.lshift, operator.rshift) and (isinstance(last, Traced) or last < 0):
        require(tensor(last) >= 0, Fault.VALUE, "negative shift count")
    if function is operator.pow and kinds[1] != "c" and (isinstance(last, Traced) or last < 0):
        power = tensor(last, np.float64)
        is_pole = (tensor(inputs[0]) == 0) & (power < 0) & t.is_finite(power)
        require(~is_pole, Fault.DIVISOR, "zero to a negative power")


def _check_result(result: Any, inputs: Sequence[Any], undefined: str) -> None:
    """Where NumPy gives NaN or an infinity, Python raises an error."""
    y, xs = tensor(result), [_one(x, DType.F64) for x in inputs]
    has_nan = functools.reduce(operator.or_, map(t.is_nan, xs))
    are_finite = functools.reduce(operator.and_, map(t.is_finite, xs))
    active().require(has_nan | ~t.is_nan(y), Fault.VALUE, undefined)
    active().require(~(are_finite & t.is_inf(y)), Fault.OVERFLOW, "math range error, or a pole")


def _integer(function: Any, inputs: Sequence[Any]) -> Traced:
    """An int keeps its low 64 bits. Losing the others is an error only where they are needed.

    A hash or a random generator masks them off.
    """
    trace, ufunc, is_masked = active(), UFUNCS[function], _is_mask(function, inputs)
    low, flags = list(inputs), []
    for at, x in enumerate(inputs[: 2 if is_masked else _MODULAR.get(function, 0)]):
        if isinstance(x, Traced) and x.wrapped is not None:
            low[at] = Traced(x.buffer)
            low[at].is_scalar = low[at].is_weak = True
            flags.append(trace.local(x.wrapped))
    result = tensor(call(ufunc, *low))
    is_shrunk = function is operator.floordiv and type(inputs[1]) is int and inputs[1] != -1
    if ufunc in _GROWING and not is_shrunk and value_range(result.value, trace.ranges) == DType.I64.limits:
        flags.append(_has_outgrown(ufunc, [tensor(x) for x in low], result))
    made = scalar(result, is_weak=True)
    made.wrapped = functools.reduce(operator.or_, flags) if flags and not is_masked else None
    return made


def _has_outgrown(ufunc: np.ufunc, inputs: Sequence[Tensor], result: Tensor) -> Tensor:
    """Comparisons of integers are quicker than `has_wrapped`, and can often be disproved."""
    if ufunc not in (np.add, np.subtract, np.multiply) or any(x.dtype is not DType.I64 for x in inputs):
        return has_wrapped(ufunc, inputs, result)
    x, y = inputs[::-1] if ufunc is not np.subtract and splat(inputs[0].value) is not None else inputs
    if ufunc is not np.multiply:  # A sum that wraps has moved the wrong way.
        return (result < x) ^ (y < 0 if ufunc is np.add else y > 0)
    lowest, highest = DType.I64.limits
    if alike(x.value, y.value):
        return (x < -math.isqrt(highest)) | (x > math.isqrt(highest))
    if (factor := splat(y.value)) is not None and factor > 0:
        return (x < -(-lowest // int(factor))) | (x > highest // int(factor))
    return has_wrapped(ufunc, inputs, result)


def _is_mask(function: Any, inputs: Sequence[Any]) -> bool:
    if function is operator.mod:
        return type(inputs[1]) is int and inputs[1] > 0 and inputs[1].bit_count() == 1
    return function is operator.and_ and any(type(x) is int and x >= 0 for x in inputs)


def has_wrapped(ufunc: np.ufunc, inputs: Sequence[Tensor], result: Tensor) -> Tensor:
    """The same sum in floats is only rounded, whereas one that wraps is off by 2 to the number of bits."""
    estimate = _GROWING[ufunc](*(x.astype(DType.F64) for x in inputs))
    return abs(estimate - result.astype(DType.F64)) > 2.0 ** (result.dtype.bits - 1)


def _operator(function: Any, *inputs: Any) -> Any:
    ufunc = UFUNCS[function]
    if all(map(is_python, inputs)):
        return _computed(function, functools.partial(_as_in_python, function), *inputs)
    if any(isinstance(x, list | tuple) for x in inputs) and function is operator.mul:
        counts = [x for x in inputs if isinstance(x, Traced) and x.is_scalar and x.dtype.kind in "iu"]
        if counts:  # It repeats the list.
            return function(*(operator.index(x) if x is counts[0] else x for x in inputs))
    if function is operator.pow and isinstance(inputs[1], Traced) and inputs[1].size_value is not None:
        return inputs[0] ** operator.index(inputs[1])  # A few products are far faster than a power.
    if function is operator.pow and type(inputs[1]) is float and inputs[1] == 0.5:
        base = inputs[0]
        if base.dtype.kind in "fc" and not base.is_scalar:
            return call(np.sqrt, base)
    return call(ufunc, *inputs)


for _function in UFUNCS:
    handles(_function)(functools.partial(_operator, _function))


def _math(name: str, *inputs: Any) -> Any:
    def trace_it(*numbers: Any) -> Any:
        result = _MATH[name](*(scalar(_one(x, DType.F64)) for x in numbers))
        if name not in _TOTAL.split() and not _is_recorded(numbers):
            _check_result(result, numbers, "math domain error")
        return result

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
            return round(active().guards.ask(x.step), digits)
        if x.is_weak and x.dtype.kind == "f" and type(digits) is int and 0 < digits <= 22:
            return scalar(_to_decimals(x.read(), 10.0**digits), is_weak=True)
        return as_python(call(np.round, x, digits)) if x.is_weak else call(np.round, x, digits)

    def trace_it(x: Traced) -> Any:
        if x.dtype.kind in "biu":
            return as_python(x) if x.dtype.kind != "b" else scalar(_one(x, DType.I64))
        wide, rounding = _one(x, DType.F64), _ROUNDINGS[function]
        whole = wide if rounding is np.trunc else call(rounding, scalar(wide)).read()  # Converting truncates.
        active().require(
            abs(whole) < 2.0**63, Fault.OVERFLOW, "cannot convert NaN or so large a float to an integer"
        )
        return scalar(whole.astype(DType.I64))

    return _computed(function, trace_it, x)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def _to_decimals(x: Tensor, scale: float) -> Tensor:
    """Unlike NumPy, Python does not take a product for a tie just because it rounds to one."""
    product, (a, b), (c, d) = x * scale, _halves(x), _halves(x.like(scale))
    error = a * c - product + a * d + b * c + b * d  # Dekker's: each step is exact.
    is_false_tie = (abs(product - t.round_even(product)) == 0.5) & (error != 0)
    nearest = t.where(is_false_tie, t.floor(product) + (error > 0).astype(x.dtype), t.round_even(product))
    return t.where(abs(product) < 2.0**53, nearest / scale, x)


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
        key = index[0] if len(index) == 1 else index
        x = x[key] if isinstance(key, tuple) else x.flat[key]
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


@handles(np.prod)
def product_of_sizes(a: Any, *others: Any, **named: Any) -> Any:
    """`np.prod(x.shape)` is still a size."""
    if others or named or not isinstance(a, tuple | list) or not _has_formula(operator.mul, a):
        return NotImplemented
    made = scalar(functools.reduce(operator.mul, (tensor(x, np.int64) for x in a)))
    made.formula = lambda: functools.reduce(operator.mul, (_formula(int, [x]) for x in a))
    return made


handles(min)(functools.partial(_extreme, min))
handles(max)(functools.partial(_extreme, max))
