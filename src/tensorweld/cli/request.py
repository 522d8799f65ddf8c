"""What the commands that compile and call a model are asked for: a model, its inputs and options."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeAlias, get_args

import click

from tensorweld.errors import ArgumentError
from tensorweld.runtime.options import OPTIONS, Options

# Whatever reads a file explains what is wrong with it.
PATH: Final = click.Path(path_type=Path, readable=False)

_Command: TypeAlias = Callable[..., Any]
_INPUTS: Final = (
    click.argument("model", type=PATH),
    click.option(
        "--inputs", "archive", type=PATH, metavar="DATA.npz", help="All inputs, by name or in order."
    ),
    click.option(
        "--input", "files", multiple=True, metavar="NAME=FILE.npy", help="One input. Repeat for each."
    ),
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        metavar="NAME=1x128",
        help="The shape of a random input. A range, as in 1..64x128, is compiled for whole.",
    ),
    click.option(
        "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="For random inputs."
    ),
)
# These differ from what Python's option would suggest. Nothing is donated, since inputs are used again.
_SPELT_BY_HAND: Final = {
    "donate": (),
    "pins": (click.option("--pin", "pins", multiple=True, metavar="NAME=PLACE", help=OPTIONS["pins"].help),),
    "autotune": (
        click.option("--autotune", is_flag=True, help=OPTIONS["autotune"].help),
        click.option("--autotune-seconds", type=float, help="Autotune for about this long, instead of 10."),
    ),
}


class Request(NamedTuple):
    model: Path
    archive: Path | None
    files: tuple[str, ...]  # Each NAME=FILE.
    shapes: tuple[str, ...]  # Each NAME=SHAPE.
    seed: int
    options: dict[str, Any]  # Those of `tensorweld.compile`, unchecked.

    @property
    def data(self) -> list[Path]:
        """The files of inputs."""
        named = [Path(os.path.expanduser(entry.partition("=")[2])) for entry in self.files]
        return [self.archive, *named] if self.archive else named


def with_request(command: _Command) -> _Command:
    """Adds the options that these commands share, and gathers them into the first argument."""

    @functools.wraps(command)
    def gathered(autotune_seconds: float | None, **given: Any) -> Any:
        options = {name: given.pop(name) for name in OPTIONS if name in given}
        options["pins"] = _pins(options["pins"])
        if autotune_seconds is not None:
            options["autotune"] = autotune_seconds
        inputs = {name: given.pop(name) for name in Request._fields if name in given}
        return command(Request(**inputs, options=options), **given)

    return with_options(gathered, [*_INPUTS, *_compile_flags()])


def with_options(command: _Command, options: Sequence[Callable[[_Command], _Command]]) -> _Command:
    return functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def _compile_flags() -> Iterator[Callable[[_Command], _Command]]:
    """One for each option of `tensorweld.compile`."""
    hints = {each.name: get_args(each.type)[0] for each in fields(Options) if each.name in OPTIONS}
    defaults = {each.name: each.default for each in fields(Options) if each.default is not MISSING}
    for name, option in OPTIONS.items():
        kind, *_ = get_args(hints[name]) or [hints[name]]  # Without its `| None`.
        flag = functools.partial(click.option, f"--{name.replace('_', '-')}", help=option.help)
        if name in _SPELT_BY_HAND:
            yield from _SPELT_BY_HAND[name]
        elif kind is bool:
            yield flag(is_flag=True)
        else:
            yield flag(type=PATH if kind is Path else kind, default=defaults.get(name), show_default=True)


def _pins(entries: Sequence[str]) -> dict[str, str]:
    pins = {}
    for entry in entries:
        name, equals, placement = entry.rpartition("=")
        if not equals:
            raise ArgumentError(
                f"--pin takes NAME=PLACE, but got {entry!r}", fix="write --pin %5=materialise"
            )
        if name in pins:
            raise ArgumentError(f"--pin is given twice for {name!r}")
        pins[name] = placement
    return pins
