"""The table of implementations, by the name that NumPy or SciPy gives each function."""

from collections.abc import Callable
from typing import Any, Final, TypeAlias, TypeVar

Implementation: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Implementation)

# Such as "sum", "linalg.solve", "add.reduce" and "scipy.special.erf".
TABLE: Final[dict[str, Implementation]] = {}


def implements(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        TABLE.update(dict.fromkeys(names, function))
        return function

    return register
