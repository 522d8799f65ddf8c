"""Matches arguments given by name with a program's inputs."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from tensorweld.errors import ArgumentError

T = TypeVar("T")

_NAMES_SHOWN = 12


def bind_names(names: Sequence[str], leading: Sequence[T], named: Mapping[str, T]) -> tuple[T, ...]:
    """Every argument, in the order of `names`. `leading` are those given by position."""
    rest = names[len(leading) :]
    if named.keys() != set(rest):
        raise _mismatch(names, rest, named)
    return (*leading, *[named[name] for name in rest])


def _mismatch(names: Sequence[str], rest: Sequence[str], named: Mapping[str, object]) -> ArgumentError:
    for name in named:
        if name not in names:
            return unknown_input(name, names)
        if name not in rest:
            return ArgumentError(f"the input {name!r} is given both by position and by name")
    return ArgumentError(f"no value is given for {listed([name for name in rest if name not in named])}")


def unknown_input(name: str, names: Sequence[str]) -> ArgumentError:
    import difflib

    close = difflib.get_close_matches(name, names, n=1)
    fix = f"did you mean {close[0]!r}?" if close else f"its inputs are {listed(names)}" if names else ""
    return ArgumentError(f"the program has no input named {name!r}", fix=fix)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
