"""Python's operators, for the objects that stand in for arrays."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, Final

import numpy as np

from tensorweld.ir.sizes import Size
from tensorweld.numpy import purity
from tensorweld.numpy.errors import leaked, refuse
from tensorweld.numpy.purity import Effect
from tensorweld.numpy.trace import note, running
from tensorweld.numpy.trees import NumpyProxy, Proxy, mapped, original

BINARY: Final = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "lshift": np.left_shift, "rshift": np.right_shift,
}  # fmt: skip
OTHERS: Final = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal,
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
UFUNCS: Final = {getattr(operator, f"__{name}__"): ufunc for name, ufunc in (BINARY | OTHERS).items()}


def call(function: Any, /, *arguments: Any, **named: Any) -> Any:
    """Every operation of the traced code goes through here."""
    arguments, named = mapped(unwrapped, (arguments, named))
    named.pop("like", None)
    if trace := running():
        return trace.process(function, arguments, named)
    arguments, named = mapped(lambda x: x.untraced() if isinstance(x, Operators) else x, (arguments, named))
    return function(*arguments, **named)


def unwrapped(x: Any, even_functions: bool = False) -> Any:
    """The real thing, for a library that is about to use it. A function that may be impure stays a proxy."""
    if not issubclass(type(x), Proxy):
        return original(x)
    real = original(x)
    if isinstance(x, NumpyProxy) and (not callable(real) or purity.effect_of(real, (), {}) is None):
        return real
    if callable(real) and not even_functions:
        return x
    note(Effect.DRAW if isinstance(real, Iterator) else Effect.READ, real)
    return real


class Operators:
    """Sends operators, indexing, methods and NumPy's dispatch protocols to `call`."""

    __slots__ = ()
    __array_priority__ = 1000.0
    is_scalar = False

    def untraced(self) -> Any:
        """What NumPy is given in its place once the trace is over."""
        raise leaked()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **named: Any) -> Any:
        return call(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **named)

    def __array_function__(self, function: Any, types: Any, arguments: Any, named: Any) -> Any:
        return call(function, *arguments, **named)

    def __getitem__(self, key: Any) -> Any:
        return call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        call(operator.setitem, self, key, value)

    def __divmod__(self, other: Any) -> Any:
        return call(operator.floordiv, self, other), call(operator.mod, self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return call(operator.floordiv, other, self), call(operator.mod, other, self)

    def __getattr__(self, name: str) -> Any:
        method = getattr(np.ndarray, name, None)
        if name in ("base", "ctypes", "data"):
            raise refuse(
                f"a traced array has no memory yet, so it has no `.{name}`", "use it outside the function"
            )
        if name.startswith("_") or not callable(method):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        return lambda *arguments, **named: call(method, self, *arguments, **named)


def _forward(function: Any) -> Callable[..., Any]:
    def method(self: Operators, *others: Any) -> Any:
        if function in (operator.eq, operator.ne) and isinstance(others[0], str | bytes | None):
            return NotImplemented if self.is_scalar else _unequal(self, function is operator.ne)
        if any(_is_foreign(other) for other in others):
            return NotImplemented
        return call(function, self, *others)

    return method


def _unequal(x: Any, answer: bool) -> Any:
    """NumPy compares each element, even with what no number can equal."""
    return call(np.full_like, x, answer, bool) if x.ndim else np.bool_(answer)


def _reflected(function: Any) -> Callable[..., Any]:
    return lambda self, other: NotImplemented if _is_foreign(other) else call(function, other, self)


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: Operators, other: Any) -> Any:
        if self.is_scalar:
            return NotImplemented
        if ufunc is np.power and type(other) is float and other == 0.5:
            return call(np.sqrt, self, out=self)
        return call(ufunc, self, other, out=self)

    return method


def _is_foreign(x: object) -> bool:
    """Such an object, of a class of the user's for one, gets its turn at the operator."""
    return not isinstance(
        x, Operators | np.ndarray | np.generic | int | float | complex | list | tuple | range | Size
    )


for _name in BINARY | OTHERS:
    setattr(Operators, f"__{_name}__", _forward(getattr(operator, f"__{_name}__")))
for _name, _ufunc in BINARY.items():
    setattr(Operators, f"__r{_name}__", _reflected(getattr(operator, f"__{_name}__")))
    setattr(Operators, f"__i{_name}__", _in_place(_ufunc))
