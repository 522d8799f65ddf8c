"""Checks the options of `compile` when a decorator is given them, which is before there is a program."""

from collections.abc import Mapping
from typing import Any, Final

from tensorweld.driver.options import check_settings
from tensorweld.errors import ArgumentError, listed

OPTIONS: Final = (
    "backend",
    "threads",
    "memory_limit",
    "autotune",
    "exact",
    "recompute",
    "pins",
    "dump",
    "tf32",
)


def check_options(options: Mapping[str, Any], own: tuple[str, ...]) -> None:
    """`own` are the decorator's other options."""
    for name in options:
        if name not in OPTIONS:
            raise ArgumentError(f"there is no option {name!r}", fix=f"choose from {listed(own + OPTIONS)}")
    check_settings((), **options)
