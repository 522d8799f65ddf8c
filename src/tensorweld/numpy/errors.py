"""Errors that point to the user's line, and that code written for NumPy can still catch."""

import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, TracebackType
from typing import Final, TypeVar

import numpy as np

from tensorweld import errors
from tensorweld.errors import Location, TensorweldError, UnsupportedError
from tensorweld.ir.ops import Fault

_LIBRARIES: Final = sys.stdlib_module_names | {"tensorweld", "numpy", "scipy", "uarray", "ml_dtypes"}
# Their objects are never taken apart, and their functions are never traced into.
_FRAMEWORKS: Final = frozenset(
    {"_pytest", "jax", "jaxlib", "keras", "matplotlib", "numba", "pandas", "pytest", "tensorflow", "torch"}
)
_STANDARD_FOLDER: Final = os.path.dirname(os.__file__)
_REFUSALS: Final[ContextVar[list[Exception]]] = ContextVar("refusals")
E = TypeVar("E", bound=Exception)


class BadTypeError(TensorweldError, TypeError):
    """NumPy refuses these types too."""


class BadAxisError(errors.BadValueError, IndexError):
    """Like NumPy's AxisError, it is both a ValueError and an IndexError."""


class NotKnownError(UnsupportedError):
    """Python needs a value that does not exist until the program runs."""


class NoFormulaError(Exception):
    """An integer cannot be written as a size."""


_TRANSLATIONS: Final = (
    (np.linalg.LinAlgError, Fault.MATRIX.value),
    (np.exceptions.AxisError, BadAxisError),
    (IndexError, errors.BadIndexError),
    (ValueError, errors.BadValueError),
    (TypeError, BadTypeError),
    (OverflowError, errors.BadIntegerError),
)


def is_users(module: object) -> bool:
    """Whether the module of this name holds code to trace into."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:  # The user may have a `signal.py` or a `code.py` too.
        file = getattr(sys.modules.get(package), "__file__", None)
        return bool(file) and not str(file).startswith(_STANDARD_FOLDER)
    return package not in _LIBRARIES and package not in _FRAMEWORKS and not package.startswith("_cython")


def users_line() -> Location | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return _location(frame, frame.f_lineno) if frame else None


def is_asked_by_user(or_by: str = "") -> bool:
    """Whether the function that calls this was called straight from the user's code."""
    module = sys._getframe(2).f_globals.get("__name__")
    return is_users(module) or module == or_by


def is_asked_from_outside() -> bool:
    """Whether the function that calls this was called by or for the user, and not for an error of ours."""
    module = str(sys._getframe(2).f_globals.get("__name__"))
    return not module.startswith("tensorweld.") or module.endswith((".proxies", ".standins"))


def raised_at(error: Exception) -> Location | None:
    """The user's innermost line in its traceback."""
    steps = traceback.walk_tb(error.__traceback__)
    own = [(frame, line) for frame, line in steps if is_users(frame.f_globals.get("__name__"))]
    return _location(*own[-1]) if own else None


def _location(frame: FrameType, line: int) -> Location:
    file = frame.f_code.co_filename
    return Location(file, line, text=linecache.getline(file, line).strip())


def refuse(problem: str, fix: str = "") -> UnsupportedError:
    return uncatchable(UnsupportedError(problem, where=users_line(), fix=fix))


def uncatchable(error: E) -> E:
    """Marks an error that NumPy would not raise, so a handler of the user's must not act on it."""
    _REFUSALS.get([]).append(error)
    return error


@contextmanager
def raising_caught_refusals() -> Iterator[None]:
    """Otherwise `except Exception:` would compile its fallback as if that were what the function does."""
    refusals: list[Exception] = []
    token = _REFUSALS.set(refusals)
    try:
        yield
    finally:
        _REFUSALS.reset(token)
    for error in refusals:
        # A traceback begins at the frame that caught the error.
        catcher = error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
        if catcher and (is_users(catcher) or catcher == "logging"):
            raise error


def traced_frames() -> Iterator[FrameType]:
    """The user's, from the innermost out to the function that is being traced."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__")) != "tensorweld.numpy.recording":
        if is_users(module):
            yield frame
        frame = frame.f_back


def caught_by_user(error: Exception) -> None:
    """For an error that is handed straight to a handler in the user's innermost function."""
    if frame := next(traced_frames(), None):
        error.__traceback__ = TracebackType(error.__traceback__, frame, frame.f_lasti, frame.f_lineno)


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
        if isinstance(error, UnsupportedError | errors.LimitError):
            uncatchable(error)
        raise
    except (IndexError, ValueError, TypeError, OverflowError) as error:
        ours = next(ours for theirs, ours in _TRANSLATIONS if isinstance(error, theirs))
        raise ours(str(error), where=users_line()) from error
