"""Errors that point to the user's line, and that code written for NumPy can still catch."""

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Final

import numpy as np

from tensorweld.errors import BadIndexError, BadValueError, Location, TensorweldError, UnsupportedError
from tensorweld.ir.ops import Fault

_LIBRARIES: Final = sys.stdlib_module_names | {"tensorweld", "numpy", "scipy", "ml_dtypes"}
# Their objects are never taken apart, and their functions are never traced into.
_FRAMEWORKS: Final = frozenset(
    {"_pytest", "jax", "jaxlib", "keras", "matplotlib", "numba", "pandas", "pytest", "tensorflow", "torch"}
)
_STANDARD_FOLDER: Final = os.path.dirname(os.__file__)


class BadTypeError(TensorweldError, TypeError):
    """NumPy refuses these types too."""


class BadAxisError(BadValueError, IndexError):
    """Like NumPy's AxisError, it is both a ValueError and an IndexError."""


class BadIntegerError(TensorweldError, OverflowError):
    """A Python integer does not fit the array's type."""


class NotKnownError(UnsupportedError):
    """Python needs a value that does not exist until the program runs."""


_TRANSLATIONS: Final = (
    (np.linalg.LinAlgError, Fault.MATRIX.value),
    (np.exceptions.AxisError, BadAxisError),
    (IndexError, BadIndexError),
    (ValueError, BadValueError),
    (TypeError, BadTypeError),
    (OverflowError, BadIntegerError),
)


def is_users(module: object) -> bool:
    """Whether the module of this name holds code to trace into."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:  # The user may have a `signal.py` or a `code.py` too.
        file = getattr(sys.modules.get(package), "__file__", None)
        return bool(file) and not str(file).startswith(_STANDARD_FOLDER)
    return package not in _LIBRARIES and package not in _FRAMEWORKS


def users_line() -> Location | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_globals.get("__name__")):
        frame = frame.f_back
    if frame is None:
        return None
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Location(file, line, text=linecache.getline(file, line).strip())


def refuse(problem: str, fix: str = "") -> UnsupportedError:
    return UnsupportedError(problem, where=users_line(), fix=fix)


def leaked() -> UnsupportedError:
    return refuse(
        "a traced array was used outside the function, loop body, branch or thread that made it",
        "return the array, and do not store it outside",
    )


@contextmanager
def located() -> Iterator[None]:
    """Gives the user's line to what NumPy or the compiler raises."""
    try:
        yield
    except TensorweldError as error:
        error.where = error.where or users_line()
        raise
    except (IndexError, ValueError, TypeError, OverflowError) as error:
        ours = next(ours for theirs, ours in _TRANSLATIONS if isinstance(error, theirs))
        raise ours(str(error), where=users_line()) from error
