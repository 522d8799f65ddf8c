"""NumPy's functions that make a new array, and those of scipy.special, as pure functions of tensors.

An implementation takes NumPy's own arguments, with a Tensor (or a Weak) for each traced array. Arrays,
numbers and lists stay as they are. It never sees an `out=` other than None, or the `where=` of a ufunc's
call. It gives a Tensor, or a tuple or named tuple of them.
"""

import functools
import inspect
import sys
from typing import Any

import numpy as np

from tensorweld.errors import (
    BadIndexError,
    BadIntegerError,
    BadValueError,
    ShapeError,
    TensorweldError,
    UnsupportedError,
)
from tensorweld.frontends.numpy.context import current
from tensorweld.frontends.numpy.functions import (  # noqa: F401 (each adds to TABLE)
    counting,
    fourier,
    joining,
    least_squares,
    linalg,
    moments,
    norms,
    ordering,
    padding,
    pointwise,
    products,
    quantiles,
    reductions,
    scans,
    selection,
    signals,
    special,
    ufunc_methods,
    ufuncs,
)
from tensorweld.frontends.numpy.functions.refusals import refusal
from tensorweld.frontends.numpy.functions.registry import TABLE, Implementation

__all__ = ["lookup", "refusal"]


def lookup(function: Any) -> Implementation | None:
    """For a function, a ufunc, or a ufunc's method such as `(np.add, "reduce")`."""
    try:
        return _by_callable("scipy.special" in sys.modules).get(function)
    except TypeError:  # It cannot be hashed, so it is not one of NumPy's.
        return None


def resolve(name: str) -> Any:
    """What `lookup` knows this entry of TABLE by, or None if the installed libraries lack it."""
    found: Any = sys.modules.get("scipy.special") if name.startswith("scipy.") else np
    for part in name.removeprefix("scipy.special.").split("."):
        found = (found, part) if isinstance(found, np.ufunc) else getattr(found, part, None)
    return found


@functools.cache
def _by_callable(with_scipy: bool) -> dict[Any, Implementation]:
    return {key: _located(name, each) for name, each in TABLE.items() if (key := resolve(name)) is not None}


def _located(name: str, implementation: Implementation) -> Implementation:
    """Gives each failure the user's line. NumPy's own helpers check many of the arguments."""
    title = name if name.startswith("scipy.") else f"np.{name}"
    signature = inspect.signature(implementation)
    out_at = list(signature.parameters).index("out") if "out" in signature.parameters else sys.maxsize

    def call(*arguments: Any, **named: Any) -> Any:
        where = current().builder.where
        if named.pop("out", None) is not None or (out_at < len(arguments) and arguments[out_at] is not None):
            raise UnsupportedError(
                f"{title} cannot write to `out` here", where=where, fix="assign its result"
            )
        try:
            return implementation(*arguments, **named)
        except TensorweldError as error:
            error.where = error.where or where
            raise
        except np.exceptions.AxisError as error:
            raise ShapeError(f"{title}: {error}", where=where) from error
        except IndexError as error:
            raise BadIndexError(f"{title}: {error}", where=where) from error
        except OverflowError as error:
            raise BadIntegerError(f"{title}: {error}", where=where) from error
        except ValueError as error:
            raise BadValueError(f"{title}: {error}", where=where) from error
        except TypeError as error:
            try:
                signature.bind(*arguments, **named)
            except TypeError as mismatch:
                fix = f"when compiled, it takes {', '.join(signature.parameters)}"
                raise UnsupportedError(f"{title}: {mismatch}", where=where, fix=fix) from None
            raise UnsupportedError(f"{title}: {error}", where=where) from error

    return call
