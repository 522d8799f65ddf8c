"""The test kit for a back end: `tensorweld test-backend NAME`, or `check_backend` from a test of your own."""

import fnmatch
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tensorweld.driver.backends import find_backend
from tensorweld.errors import ArgumentError, DeviceError, UnsupportedError
from tensorweld.testing.behaviour import BEHAVIOURS, Mismatch, agree
from tensorweld.testing.programs import programs

__all__ = ["Outcome", "check_backend"]


@dataclass(frozen=True, slots=True)
class Outcome:
    """A back end may say that a program is "unsupported". A "wrong" result or an "error" is a fault."""

    name: str
    verdict: Literal["right", "unsupported", "wrong", "error"]
    detail: str = ""


def check_backend(backend: str, match: str = "*") -> Iterator[Outcome]:
    """Runs each case whose name fits the glob `match`, and compares it with the reference evaluator."""
    find_backend(backend)
    cases = {name: partial(agree, make) for name, make in programs()} | BEHAVIOURS
    if not (names := fnmatch.filter(cases, match)):
        raise ArgumentError(f"no case is named {match!r}", fix='names are such as "add/f32"; try "add/*"')
    return (_outcome(name, cases[name], backend) for name in names)


def _outcome(name: str, case: Callable[[str], None], backend: str) -> Outcome:
    try:
        case(backend)
    except DeviceError:
        raise
    except UnsupportedError as error:
        return Outcome(name, "unsupported", error.problem)
    except Mismatch as error:
        return Outcome(name, "wrong", str(error))
    except Exception as error:
        return Outcome(name, "error", f"{type(error).__name__}: {error}")
    return Outcome(name, "right")
