"""The options of a compilation. Each is declared once, as a field of `Options`.

The checks, the cache key, the decorators of every front end and the command line follow from those fields.
Only the signature of `tensorweld.compile` repeats them, for editors, and a test holds it to them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final, NamedTuple, TypeAlias, get_args, get_origin

import numpy as np

from tensorweld.errors import ArgumentError, UnsupportedError, unknown_input
from tensorweld.ir.graph import Aliases
from tensorweld.runtime.os.files import as_path
from tensorweld.runtime.os.machine import MAX_THREADS, default_threads
from tensorweld.schedule.tuning import Tuning

if TYPE_CHECKING:
    from tensorweld.runtime.native.linking import Permanent
    from tensorweld.runtime.sizing import Binding

AUTOTUNE_SECONDS: Final = 10.0

# Kinds of back end, as in `Backend.kind`.
_PLANNED: Final = "cpu", "cuda", "opencl"
_ALL: Final = *_PLANNED, "reference", "plugin"

# Given the name of a pass or stage, and what it made.
Observer: TypeAlias = Callable[[str, object], None]


def _backend(name: str, value: object) -> str:
    return str(value)  # The driver has found the back end by then.


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} must be True or False, but is {value!r}")
    return bool(value)


def _whole(value: object) -> int | None:
    return int(value) if isinstance(value, int | np.integer) and not isinstance(value, bool) else None


def _positive(value: object) -> float | None:
    number = float(value) if isinstance(value, float | np.floating) else _whole(value)
    return float(number) if number is not None and 1e-100 < number < 1e100 else None


def _threads(name: str, value: object) -> int:
    if value is None:
        return default_threads()
    count = _whole(value)
    if count is None or not 1 <= count <= MAX_THREADS:
        raise ArgumentError(f"{name} must be a whole number from 1 to {MAX_THREADS}, but is {value!r}")
    return count


def _bytes(name: str, value: object) -> int | None:
    count = _whole(value)
    if value is not None and (count is None or count < 0):
        raise ArgumentError(
            f"{name} must be a whole number of bytes, but is {value!r}",
            fix="write it as an int, such as 512 * 2**20",
        )
    return count


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool | np.bool_):
        return AUTOTUNE_SECONDS if value else 0.0
    if (seconds := _positive(value)) is None:
        raise ArgumentError(f"{name} must be True, False or a positive number of seconds, but is {value!r}")
    return seconds


def _recompute(name: str, value: object) -> float:
    if (factor := _positive(value)) is None:
        raise ArgumentError(
            f"{name} must be a positive number, but is {value!r}",
            fix="above 1 recomputes more values, and below 1 stores more",
        )
    return factor


def _inputs(name: str, value: object) -> tuple[object, ...]:
    """`_positions` checks the entries, against the program."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise ArgumentError(
            f"{name} must list positions or names of inputs, but is {value!r}",
            fix=f"write a tuple, such as {name}=(0,)",
        )
    return tuple(value)


def _pins(name: str, value: object) -> tuple[tuple[str, str], ...]:
    """The driver checks the entries, against the program."""
    if value is None:
        return ()
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ArgumentError(
            f"{name} must map names to placements, but is {value!r}", fix='write pins={"%5": "materialise"}'
        )
    return tuple(value.items())


def _folder(name: str, value: object) -> Path | None:
    # It is made absolute because a specialisation may come after a change of directory.
    return None if value is None else as_path(name, value, "the path of a folder").absolute()


class Option(NamedTuple):
    """Marks a field that the user may set."""

    check: Callable[[str, object], object]  # From the option's name and the user's value to the field's.
    help: str
    backends: Sequence[str]  # The kinds that honour it. The others refuse it.
    is_in_key: bool = True  # False if the code does not depend on it, or does only through another field.


@dataclass(frozen=True, slots=True)
class Options:
    """What the user asked for, once it is checked, and what the driver adds for the back end."""

    # The reference evaluator starts no thread, rewrites nothing and overwrites nothing. So it honours the
    # options that only set a bound or give leave.
    threads: Annotated[
        int,
        Option(
            _threads,
            "The most that a call uses. By default TENSORWELD_THREADS, or else every available CPU.",
            ("cpu", "reference"),
        ),
    ] = field(default_factory=default_threads)
    backend: Annotated[
        str, Option(_backend, '"cpu", "cuda", "opencl", "pjrt", "reference" or the name of a plug-in.', _ALL)
    ] = "cpu"
    memory_limit: Annotated[
        int | None,
        Option(
            _bytes,
            "The most bytes of scratch that a call may use. Values are recomputed to keep to it.",
            ("cpu",),
        ),
    ] = None
    autotune: Annotated[
        float,  # The budget in seconds.
        Option(
            _seconds,
            "Times several schedules at the first call, on its arguments, and keeps the fastest.",
            ("cpu",),
            is_in_key=False,
        ),
    ] = 0.0
    exact: Annotated[
        bool,
        Option(
            check_flag,
            "Forbids rewrites that round differently, such as Winograd and folding batch norm.",
            _ALL,
        ),
    ] = False
    donate: Annotated[
        tuple[int, ...],
        Option(
            _inputs,
            "The positions or names of inputs that a call may overwrite. Results take their memory.",
            (*_PLANNED, "reference"),
            is_in_key=False,
        ),
    ] = ()
    recompute: Annotated[
        float,  # Back ends read it from `tuning`.
        Option(
            _recompute,
            "Above 1, more values are recomputed where they are used; below 1, more are stored.",
            _PLANNED,
            is_in_key=False,
        ),
    ] = 1.0
    pins: Annotated[
        tuple[tuple[str, str], ...],  # One that marks nothing is still in the key, for its warning's sake.
        Option(
            _pins,
            '"inline", "stage" or "materialise" for values, by the names that `explain` shows.',
            _PLANNED,
        ),
    ] = ()
    dump: Annotated[
        Path | None,
        Option(
            _folder,
            "A folder for the program as each pass and stage leaves it.",
            (*_PLANNED, "plugin"),
            is_in_key=False,
        ),
    ] = None
    tf32: Annotated[
        bool,
        Option(
            check_flag,
            "On cuda, rounds the float32 factors of products to 11 bits, so that tensor cores can take them.",
            ("cuda",),
        ),
    ] = False

    tuning: Tuning = field(default_factory=Tuning)
    aliases: Aliases = ()  # Results that may be written over arguments.
    binding: "Binding | None" = None  # For a graph with symbols.
    bundles: bool = True  # Whether small kernels may share a launch, and threads the steps of a loop.
    progress: Callable[[str], None] = lambda stage: None  # Told each stage as it begins.
    observe: Observer = lambda stage, made: None
    emit_runtime: Callable[["Permanent"], object] = lambda code: code.emit()  # Or finds it in the cache.

    def key(self) -> list[tuple[str, object]]:
        """The part of a cache key that the options make. A new field is in it unless it says otherwise."""
        return [(name, getattr(self, name)) for name in _FIELDS if name not in NOT_IN_KEY]


_FIELDS: Final = {each.name: each for each in fields(Options)}
OPTIONS: Final[Mapping[str, Option]] = {
    name: get_args(each.type)[1] for name, each in _FIELDS.items() if get_origin(each.type) is Annotated
}
NOT_IN_KEY: Final = {
    "binding",
    "progress",
    "observe",
    "emit_runtime",
    *(name for name in OPTIONS if not OPTIONS[name].is_in_key),
}


def parse_options(given: Mapping[str, object], kind: str, inputs: Sequence[str]) -> Options:
    """Checks the user's values, for a kind of back end and a program whose inputs have these names."""
    checked: dict[str, Any] = {name: OPTIONS[name].check(name, value) for name, value in given.items()}
    checked["donate"] = _positions(checked.get("donate", ()), inputs)
    options = Options(**checked, tuning=Tuning(recompute=checked.get("recompute", 1.0)))
    for name, value in given.items():
        is_asked_for = value is not None and checked[name] != _FIELDS[name].default
        if is_asked_for and kind not in OPTIONS[name].backends:
            takes = sorted(each for each in OPTIONS.keys() - {"backend"} if kind in OPTIONS[each].backends)
            raise UnsupportedError(
                f"the {options.backend} back end cannot take {name}",
                fix=f"leave it out: this back end takes {', '.join(takes)}",
            )
    if options.exact and options.tf32:
        raise ArgumentError("exact forbids the rounding that tf32 asks for", fix="leave one of them out")
    return options


def _positions(donated: Sequence[object], names: Sequence[str]) -> tuple[int, ...]:
    seen = set()
    for entry in donated:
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
