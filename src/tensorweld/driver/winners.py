"""Keeps the autotuner's winners on disk. docs/tuning.md describes the format.

Each has a file of its own, replaced whole, so processes need no lock and cannot lose each other's.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Final

from tensorweld.driver.cache.folder import cache_folder
from tensorweld.driver.files import write_atomically
from tensorweld.driver.notices import warn
from tensorweld.plan.tuning import Tuning

FORMAT: Final = "tensorweld-autotune"
VERSION: Final = 1
_LARGEST_FILE = 1 << 20


@dataclass(frozen=True, slots=True)
class Winner:
    tuning: Tuning
    seconds: float  # A call, with this tuning.
    default_seconds: float
    budget: float
    finished: bool  # False if the budget ran out before every candidate was timed.


class _NewerVersionError(Exception):
    pass


class WinnerFile:
    """The place for one key. No fault in it stops a compilation."""

    def __init__(self, key: Mapping[str, object]) -> None:
        self._key = dict(key)
        digest = hashlib.sha256(json.dumps(self._key, sort_keys=True).encode()).hexdigest()
        folder = cache_folder()
        self.path = folder and folder / "autotune" / f"{digest[:32]}.json"

    def read(self) -> Winner | None:
        try:
            return self._load()
        except _NewerVersionError:
            warn(f"{self.path} is from a newer tensorweld, so it is neither used nor replaced")
        except ValueError as error:
            warn(f"{self.path} is damaged ({error}), so the program is tuned again")
        except OSError as error:
            warn(f"cannot read {self.path}: {error.strerror}")
        return None

    def write(self, winner: Winner) -> None:
        if self.path is None or self._is_newer():
            return
        record = {"format": FORMAT, "version": VERSION, "key": self._key, **asdict(winner)}
        try:
            for folder in self.path.parent.parent, self.path.parent:
                folder.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(self.path, json.dumps(record, indent=2) + "\n")
        except OSError as error:
            warn(
                f"cannot store the autotuner's result in {self.path.parent}: {error.strerror}; "
                "set TENSORWELD_CACHE to a writable folder, or to `off`"
            )

    def _is_newer(self) -> bool:
        """Looks again, since another process may have written while this one was timing."""
        try:
            self._load()
        except (_NewerVersionError, ValueError, OSError) as error:
            return isinstance(error, _NewerVersionError)
        return False

    def _load(self) -> Winner | None:
        if self.path is None or not self.path.is_file():
            return None
        with self.path.open("rb") as file:
            try:
                record = json.loads(file.read(_LARGEST_FILE))
            except (ValueError, RecursionError):
                raise ValueError("it is not JSON") from None
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise ValueError(f'"format" is not "{FORMAT}"')
        if _positive(record, "version") > VERSION:
            raise _NewerVersionError
        if record.get("key") != self._key:
            raise ValueError("it is for another program")
        return _winner(record)


def _winner(record: dict[str, Any]) -> Winner:
    knobs, known = record.get("tuning"), {field.name for field in fields(Tuning)}
    if not isinstance(knobs, dict) or not knobs.keys() <= known:
        raise ValueError('"tuning" is not a set of known knobs')
    tuning = Tuning(**{name: _positive(knobs, name) for name in knobs})
    times = (_positive(record, name) for name in ("seconds", "default_seconds", "budget"))
    seconds, default_seconds, budget = times
    return Winner(tuning, seconds, default_seconds, budget, record.get("finished") is True)


def _positive(record: dict[str, Any], name: str) -> Any:
    number = record.get(name)
    if type(number) not in (int, float) or not 0 < record[name] < 1e200:
        raise ValueError(f'"{name}" is not a positive number')
    return number
