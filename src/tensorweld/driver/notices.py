"""Warns the user, at their own line."""

import inspect
import warnings

_NOT_THE_USERS = "tensorweld", "contextlib"  # The second wraps those of our functions that it decorates.


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
