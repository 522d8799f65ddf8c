"""What every command is asked for."""

import os
from pathlib import Path
from typing import NamedTuple


class Request(NamedTuple):
    model: Path
    archive: Path | None
    files: tuple[str, ...]  # Each NAME=FILE.
    shapes: tuple[str, ...]  # Each NAME=SHAPE.
    seed: int
    threads: int | None
    memory_limit: int | None
    recompute: float
    pins: tuple[str, ...]  # Each NAME=PLACEMENT.
    autotune: bool
    autotune_seconds: float | None
    dump: Path | None
    tf32: bool

    @property
    def data(self) -> list[Path]:
        """The files of inputs."""
        named = [Path(os.path.expanduser(entry.partition("=")[2])) for entry in self.files]
        return [self.archive, *named] if self.archive else named


class Compression(NamedTuple):
    """What the commands that compress a model are asked for."""

    model: Path
    calibration: tuple[Path, ...]
    test: tuple[Path, ...]
    shapes: tuple[str, ...]  # Each NAME=SHAPE.
    threads: int | None
    output: Path | None
