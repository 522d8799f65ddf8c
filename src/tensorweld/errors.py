"""The errors and warnings that tensorweld gives, and the source locations they point to."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

# The second wraps those of our functions that it decorates, and the third calls us when it compiles.
_NOT_THE_USERS = "tensorweld", "contextlib", "jax"


@dataclass(frozen=True, slots=True)
class Location:
    """A place in the user's source. Lines and columns count from 1; `text` is the line, if known.

    A place that has no line, such as a node of a model, is all in `file`, and its line is 0.
    """

    file: str
    line: int
    column: int = 0
    text: str = ""

    def __str__(self) -> str:
        return ":".join([self.file, *(str(number) for number in (self.line, self.column) if number)])

    def excerpt(self, width: int = 100) -> str:
        """The part of the line around the column, with a caret below it."""
        start = max(0, self.column - 1 - width // 2) if len(self.text) > width else 0
        shown = "".join(c if c.isprintable() else " " for c in self.text[start : start + width])
        caret = f"\n    {' ' * (self.column - 1 - start)}^" if self.column else ""
        return f"    {shown.rstrip()}{caret}"


class TensorweldError(Exception):
    """The base of every error that a user can cause. It says where, what and how to fix it."""

    def __init__(self, problem: str, *, where: Location | None = None, fix: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.where = where
        self.fix = fix

    def __str__(self) -> str:
        lines = [f"{self.where}: {self.problem}" if self.where else self.problem]
        if self.where and self.where.text:
            lines.append(self.where.excerpt())
        if self.fix:
            lines.append(f"fix: {self.fix}")
        return "\n".join(lines)


class ParseError(TensorweldError):
    """The text is not well-formed."""


class ShapeError(TensorweldError):
    """An op's operands or attributes do not fit together."""


class UnsupportedError(TensorweldError):
    """The program is valid, but uses something that tensorweld cannot compile."""


class LimitError(TensorweldError):
    """The program is past a stated limit, or needs more memory than there is."""


class ArgumentError(TensorweldError):
    """A call's arguments or options are wrong."""


class BackendError(TensorweldError):
    """A back end that another package provides is broken."""


class BadIndexError(TensorweldError, IndexError):
    """An index is out of range."""


class BadValueError(TensorweldError, ValueError):
    """A value is outside what an operation accepts."""


class BadIntegerError(BadValueError, OverflowError):
    """A number does not fit the type that must hold it."""


class BadDivisorError(TensorweldError, ZeroDivisionError):
    """A Python number is divided by zero."""


class BadFloatError(TensorweldError, FloatingPointError):
    """A floating-point error happened where the user asked for an exception."""


class DeviceError(TensorweldError):
    """A GPU, its driver or the package that reaches it is missing, or has failed."""


class InternalError(Exception):
    """A bug in tensorweld. No input should cause one."""


def unknown_input(name: str, names: Sequence[str]) -> ArgumentError:
    import difflib

    close = difflib.get_close_matches(name, names, n=1)
    fix = f"did you mean {close[0]!r}?" if close else f"its inputs are {listed(names)}" if names else ""
    return ArgumentError(f"the program has no input named {name!r}", fix=fix)


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def warn(message: str) -> None:
    """Warns the user, at their own line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
