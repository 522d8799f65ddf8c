"""Checks the options of a compilation."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from tensorweld.driver.backends import find_backend
from tensorweld.errors import ArgumentError, UnsupportedError, unknown_input
from tensorweld.formats.source import Origins
from tensorweld.runtime.backend import Options
from tensorweld.runtime.os.machine import MAX_THREADS, default_threads
from tensorweld.schedule.tuning import Tuning

if TYPE_CHECKING:
    from tensorweld.driver.pins import Pin

AUTOTUNE_SECONDS: Final = 10.0


@dataclass(frozen=True, slots=True)
class Settings:
    backend: str
    options: Options
    pins: tuple["Pin", ...] = ()
    autotune: float | None = None  # The budget in seconds.
    dump: Path | None = None
    donated: tuple[int, ...] = ()

    def with_options(self, **changes: Any) -> "Settings":
        return replace(self, options=replace(self.options, **changes))


def check_settings(
    names: Sequence[str],
    *,
    backend: object = "cpu",
    threads: object = None,
    memory_limit: object = None,
    autotune: object = False,
    exact: object = False,
    donate: object = (),
    recompute: object = 1.0,
    pins: object = None,
    dump: object = None,
    tf32: object = False,
    origins: Origins | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Settings:
    """`names` are those of the program's inputs."""
    honoured = find_backend(backend).honours
    settings = Settings(
        str(backend),
        Options(
            _threads(threads),
            progress,
            Tuning(recompute=_recompute(recompute)),
            memory_limit=_memory_limit(memory_limit),
            exact=_flag("exact", exact),
            tf32=_flag("tf32", tf32),
        ),
        _pins(pins, origins),
        _budget(autotune),
        _folder(dump),
        _donated(donate, names),
    )
    given = {
        "threads": threads is not None,
        "memory_limit": memory_limit is not None,
        "autotune": settings.autotune,
        "exact": settings.options.exact,
        "donate": settings.donated,
        "recompute": settings.options.tuning != Tuning(),
        "pins": settings.pins,
        "dump": settings.dump,
        "tf32": settings.options.tf32,
    }
    for name in (name for name in given if given[name] and name not in honoured):
        takes = ", ".join(sorted(honoured)) or "no options"
        raise UnsupportedError(
            f"the {backend} back end cannot take {name}", fix=f"leave it out: this back end takes {takes}"
        )
    if settings.options.exact and settings.options.tf32:
        raise ArgumentError("exact forbids the rounding that tf32 asks for", fix="leave one of them out")
    return settings


def _pins(pins: object, origins: Origins | None) -> tuple["Pin", ...]:
    if pins is None or origins is None:
        return ()
    from tensorweld.driver.pins import resolve_pins

    return resolve_pins(pins, origins)


def _positive(value: object) -> float | None:
    number = float(value) if isinstance(value, float | np.floating) else _whole(value)
    return float(number) if number is not None and 1e-100 < number < 1e100 else None


def _recompute(value: object) -> float:
    if (factor := _positive(value)) is None:
        raise ArgumentError(
            f"recompute must be a positive number, but is {value!r}",
            fix="above 1 recomputes more values, and below 1 stores more",
        )
    return factor


def _budget(value: object) -> float | None:
    if isinstance(value, bool | np.bool_):
        return AUTOTUNE_SECONDS if value else None
    if (seconds := _positive(value)) is None:
        raise ArgumentError(f"autotune must be True, False or a positive number of seconds, but is {value!r}")
    return seconds


def _folder(value: object) -> Path | None:
    if value is None:
        return None
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name or "\0" in name:
        raise ArgumentError(f"dump must be the path of a folder, but is {value!r}")
    return Path(name).absolute()  # A specialisation may come after a change of directory.


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} must be True or False, but is {value!r}")
    return bool(value)


def _whole(value: object) -> int | None:
    return int(value) if isinstance(value, int | np.integer) and not isinstance(value, bool) else None


def _threads(value: object) -> int:
    if value is None:
        return default_threads()
    count = _whole(value)
    if count is None or not 1 <= count <= MAX_THREADS:
        raise ArgumentError(f"threads must be a whole number from 1 to {MAX_THREADS}, but is {value!r}")
    return count


def _memory_limit(value: object) -> int | None:
    if value is None:
        return None
    limit = _whole(value)
    if limit is None or limit < 0:
        raise ArgumentError(
            f"memory_limit must be a whole number of bytes, but is {value!r}",
            fix="write it as an int, such as 512 * 2**20",
        )
    return limit


def _donated(donate: object, names: Sequence[str]) -> tuple[int, ...]:
    if isinstance(donate, str | bytes) or not isinstance(donate, Iterable):
        raise ArgumentError(
            f"donate must list positions or names of inputs, but is {donate!r}",
            fix="write a tuple, such as donate=(0,)",
        )
    seen = set()
    for entry in donate:
        position = _position(entry, names)
        if position in seen:
            raise ArgumentError(f"donate lists the input {names[position]!r} twice")
        seen.add(position)
    return tuple(sorted(seen))


def _position(entry: object, names: Sequence[str]) -> int:
    if isinstance(entry, str):
        if entry not in names:
            raise unknown_input(entry, names)
        return names.index(entry)
    position = _whole(entry)
    if position is None or not 0 <= position < len(names):
        fix = f"list positions from 0 to {len(names) - 1}, or names" if names else "the program has no inputs"
        raise ArgumentError(f"donate lists {entry!r}, which is not an input", fix=fix)
    return position
