"""NumPy's functions that make a new array, and some of SciPy's, as pure functions of tensors.

An implementation takes NumPy's own arguments, with a Tensor (or a Weak) for each traced array. Arrays,
numbers and lists stay as they are. It never sees an `out=` other than None, or the `where=` of a ufunc's
call. It gives a Tensor, or a tuple or named tuple of them.
"""

import functools
import inspect
import sys
from typing import Any, Final

import numpy as np

from tensorweld import errors
from tensorweld.numpy.context import CURRENT, current
from tensorweld.numpy.functions import (  # noqa: F401 (each adds to TABLE)
    joining,
    linalg,
    ordering,
    pointwise,
    products,
    reductions,
    scans,
    scipy,
    selection,
    sets,
    signals,
    statistics,
    ufuncs,
)
from tensorweld.numpy.functions.operands import TABLE, Implementation

__all__ = ["lookup", "refusal"]

_SCIPY: Final = ("scipy.fft", "scipy.linalg", "scipy.signal", "scipy.special")  # Only the user imports these.
_OUTSIDE: Final = "call it outside the compiled function"

# The types of these results depend on the values in an array.
DATA_DEPENDENT: Final = ("roots", "real_if_close")

_INSTEAD: Final = {
    "piecewise": "use `np.select` or `np.where`",
}


def lookup(function: Any) -> Implementation | None:
    """For a function, a ufunc, or a ufunc's method such as `(np.add, "reduce")`."""
    try:
        return _by_callable(tuple(name in sys.modules for name in _SCIPY)).get(function)
    except TypeError:  # It cannot be hashed, so it is not one of NumPy's.
        return None


def refusal(function: Any) -> errors.UnsupportedError:
    """The error for a function, or `(ufunc, method)`, that `lookup` does not know."""
    parts = function if isinstance(function, tuple) else (function,)
    name = ".".join(str(getattr(part, "__name__", part)) for part in parts)
    module = getattr(parts[0], "__module__", None)
    title = f"{module}.{name}" if module else name
    trace = CURRENT.get()
    where = trace.builder.where if trace else None
    if name in DATA_DEPENDENT:
        problem = f"what {title} gives has a type that depends on the data, so it cannot be compiled"
        return errors.UnsupportedError(problem, where=where, fix=_OUTSIDE)
    fix = _INSTEAD.get(name, f"write it with the functions in docs/numpy-functions.md, or {_OUTSIDE}")
    return errors.UnsupportedError(f"{title} cannot be compiled", where=where, fix=fix)


def resolve(name: str) -> Any:
    """What `lookup` knows this entry of TABLE by, or None if the installed libraries lack it."""
    module = next((each for each in _SCIPY if name.startswith(f"{each}.")), "numpy")
    found: Any = sys.modules.get(module)
    for part in name.removeprefix(f"{module}.").split("."):
        found = (found, part) if isinstance(found, np.ufunc) else getattr(found, part, None)
    return found


@functools.cache
def _by_callable(imported: tuple[bool, ...]) -> dict[Any, Implementation]:
    return {key: _located(name, each) for name, each in TABLE.items() if (key := resolve(name)) is not None}


def _located(name: str, implementation: Implementation) -> Implementation:
    """Gives each failure the user's line. NumPy's own helpers check many of the arguments."""
    title = name if name.startswith("scipy.") else f"np.{name}"
    signature = inspect.signature(implementation)
    out_at = list(signature.parameters).index("out") if "out" in signature.parameters else sys.maxsize

    def call(*arguments: Any, **named: Any) -> Any:
        where = current().builder.where
        if named.pop("out", None) is not None or (out_at < len(arguments) and arguments[out_at] is not None):
            raise errors.UnsupportedError(
                f"{title} cannot write to `out` here", where=where, fix="assign its result"
            )
        try:
            return implementation(*arguments, **named)
        except errors.TensorweldError as error:
            error.where = error.where or where
            raise
        except np.exceptions.AxisError as error:
            raise errors.ShapeError(f"{title}: {error}", where=where) from error
        except IndexError as error:
            raise errors.BadIndexError(f"{title}: {error}", where=where) from error
        except OverflowError as error:
            raise errors.BadIntegerError(f"{title}: {error}", where=where) from error
        except ValueError as error:
            raise errors.BadValueError(f"{title}: {error}", where=where) from error
        except TypeError as error:
            try:
                signature.bind(*arguments, **named)
            except TypeError as mismatch:
                fix = f"when compiled, it takes {', '.join(signature.parameters)}"
                raise errors.UnsupportedError(f"{title}: {mismatch}", where=where, fix=fix) from None
            raise errors.UnsupportedError(f"{title}: {error}", where=where) from error

    return call
