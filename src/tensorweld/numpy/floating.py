"""`np.errstate(...="raise")`. The program has no flags to read, so it tests the results of each operation.

With NumPy's default settings nothing is added.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to
from tensorweld.library.tensor import Tensor
from tensorweld.numpy import scalars
from tensorweld.numpy.array import Traced
from tensorweld.numpy.conversion import HANDLERS, Arguments, Named, broadcasts, fitted, tensor
from tensorweld.numpy.operators import UFUNCS
from tensorweld.numpy.purity import home
from tensorweld.numpy.selection import Selection
from tensorweld.numpy.trace import active
from tensorweld.numpy.trees import within

# Private, but `np.geterr` takes longer than a whole call may.
_SETTINGS: Final[Any] = vars(np)["_core"].umath._extobj_contextvar
_WORDS: Final = {
    "divide": "divide by zero",
    "over": "overflow",
    "under": "underflow",
    "invalid": "invalid value",
}
_CASTS: Final = frozenset({np.array, np.asarray, np.astype, np.ndarray.astype, operator.setitem})
# The operand whose being zero gives an exact infinity. The logarithms give no other kind.
_DIVISORS: Final[dict[Any, int]] = {np.power: 0, np.float_power: 0, np.reciprocal: 0} | dict.fromkeys(
    (np.divide, np.floor_divide, np.remainder, np.fmod, np.divmod), 1
)
_LOGARITHMS: Final = frozenset({np.log, np.log2, np.log10, np.log1p, np.arctanh})
_SHRINKING: Final = frozenset(
    {np.multiply, np.divide, np.square, np.reciprocal, np.power, np.float_power, np.exp, np.exp2, np.ldexp}
    | {np.prod, np.ndarray.prod, np.cumprod, np.ndarray.cumprod}
)


def raised() -> frozenset[str]:
    """The kinds of error that must not pass. The program cannot call a handler, so it raises instead."""
    return frozenset(kind for kind, mode in np.geterr().items() if mode in ("raise", "call", "log"))


def guard(name: Callable[[object], str]) -> str:
    """A Python expression that is true while the same kinds are raised."""
    return f"{name(_SETTINGS.get)}() is {name(_SETTINGS.get())} or {name(raised)}() == {name(raised())}"


def checked(function: Any, arguments: Arguments, named: Named, trace_it: Callable[[], Any]) -> Any:
    """Traces one call, and makes the program fail where NumPy would raise FloatingPointError."""
    if not (kinds := raised()) or not _may_fail(function):
        return trace_it()
    call = _Call(function, arguments, named)  # It reads the operands before the call can write over them.
    with np.errstate(all="ignore"):  # So that the calls which make up this one are not tested again.
        result = trace_it()
        made = [x for x in within(result) if isinstance(x, Traced | Selection) and not scalars.is_python(x)]
        if function is operator.setitem:
            call.forbid(kinds, [tensor(x, arguments[0].dtype) for x in call.inputs], [])
        else:
            masks = [x.spread_mask() for x in made if isinstance(x, Selection)]
            masks += [named["where"]] if "where" in named and call.is_elementwise else []
            call.forbid(kinds, [_picked(x) for x in made], masks)
    return result


def _is_cast(function: Any) -> bool:
    return function in _CASTS or isinstance(function, type)


def _may_fail(function: Any) -> bool:
    if _is_cast(function) or function in UFUNCS or function is np.linalg.norm:
        return True
    return function not in HANDLERS and _is_numpys(function) and not home(function).startswith("numpy.linalg")


def _is_numpys(function: Any) -> bool:
    if isinstance(function, np.ufunc):
        return getattr(np, function.__name__, None) is function
    return home(function).startswith("numpy")


def _is_number(x: Any) -> bool:
    first = next(within(x), None)
    return isinstance(first, Traced | Selection | np.ndarray | np.number | int | float | complex)


def _picked(x: Any) -> Tensor:
    """With a harmless 1 for each element that a selection leaves out."""
    if not isinstance(x, Selection):
        return tensor(float(x) if type(x) is int else x)
    whole = tensor(x.whole)
    return t.where(fitted(x.spread_mask(), bool, whole.shape), whole, 1)


def _is_finite(x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        return t.is_finite(t.real(x)) & t.is_finite(t.imag(x))
    return t.is_finite(x) if x.dtype.is_float else x == x


class _Call:
    """Works out from the operands and a result where each kind of error happened."""

    def __init__(self, function: Any, arguments: Arguments, named: Named) -> None:
        self._ufunc, self._is_cast = UFUNCS.get(function, function), _is_cast(function)
        self.is_elementwise = self._is_cast or (
            isinstance(self._ufunc, np.ufunc) and not self._ufunc.signature
        )
        if self._is_cast:
            given = arguments[2:] if function is operator.setitem else arguments[:1]
        elif self.is_elementwise:
            given = arguments
        else:
            given = tuple(within((arguments, [x for key, x in named.items() if key != "out"])))
        self._is_scalar = function in UFUNCS and all(getattr(x, "is_scalar", np.isscalar(x)) for x in given)
        self.inputs = [_picked(x) for x in given if _is_number(x)]

    def forbid(self, kinds: frozenset[str], results: list[Tensor], masks: list[Any]) -> None:
        for x, kind in itertools.product(results, sorted(kinds)):
            find = self._in_integers if x.dtype.is_integer else self._in_floats
            if x.dtype is not DType.BOOL and (happens := find(kind, x)) is not None:
                for mask in masks:
                    happens &= fitted(mask, bool, x.shape)
                problem = f"{_WORDS[kind]} encountered in {self._ufunc.__name__}"
                active().require(~happens, Fault.FLOAT, problem)

    def _all(self, x: Tensor, test: Callable[[Tensor], Tensor], inputs: list[Tensor]) -> Tensor:
        """Whether the test holds for all the operands of each element of `x`."""
        total = x.wrap(x.b.full(True, DType.BOOL, x.shape))
        for y in map(test, inputs):
            fits = y.rank <= x.rank and self.is_elementwise and broadcasts(y.shape, x.shape)
            total &= broadcast_to(y, x.shape) if fits else y.reduce(Fn.AND, tuple(range(y.rank)))
        return total

    def _by_zero(self, x: Tensor) -> Tensor:
        at = _DIVISORS[self._ufunc]
        return self._all(x, lambda y: y == 0, self.inputs[at : at + 1])

    def _in_floats(self, kind: str, x: Tensor) -> Tensor | None:
        if kind == "invalid":
            return t.is_nan(x) & self._all(x, lambda y: y == y, self.inputs)
        if kind == "under":
            is_narrowed = self._is_cast and any(y.dtype.bits > x.dtype.bits for y in self.inputs)
            if x.dtype.numpy.kind not in "fc" or not (is_narrowed or self._ufunc in _SHRINKING):
                return None
            is_tiny = abs(x) < float(np.finfo(x.dtype.numpy).tiny)
            return is_tiny & self._all(x, lambda y: _is_finite(y) & (y != 0), self.inputs)
        is_infinite = ~_is_finite(x) & ~t.is_nan(x) & self._all(x, _is_finite, self.inputs)
        if self._ufunc in _DIVISORS:
            return is_infinite & (self._by_zero(x) if kind == "divide" else ~self._by_zero(x))
        return is_infinite if (kind == "divide") == (self._ufunc in _LOGARITHMS) else None

    def _in_integers(self, kind: str, x: Tensor) -> Tensor | None:
        if kind == "divide" and _DIVISORS.get(self._ufunc) == 1:
            return self._by_zero(x)
        if kind == "over" and self._is_scalar and self._ufunc in (np.add, np.subtract, np.multiply):
            return scalars.has_wrapped(self._ufunc, self.inputs, x)  # NumPy tests scalars, but not arrays.
        if kind == "invalid" and self._is_cast:
            limit = 2.0 ** (max(x.dtype.bits, 32) - x.dtype.is_signed)
            floats = [y.astype(DType.F64) for y in self.inputs if y.dtype.is_float]
            return ~self._all(x, lambda y: abs(y) <= limit, floats)
        return None
