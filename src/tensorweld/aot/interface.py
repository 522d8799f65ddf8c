"""What a built program looks like from outside. The object and every file beside it are written from this."""

from dataclasses import dataclass
from enum import IntEnum
from importlib import resources
from pathlib import PurePath
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.types import DType, TensorType
from tensorweld.runtime.abi import ALIGNMENT
from tensorweld.target.cpu import Target


class Status(IntEnum):
    """These numbers never change. Those above zero are the program's own checks."""

    OK = 0
    BAD_SCRATCH = -1
    BAD_THREADS = -2
    NOT_WEIGHTS = -3
    WEIGHTS_VERSION = -4
    OTHER_WEIGHTS = -5
    WEIGHTS_SIZE = -6
    DAMAGED_WEIGHTS = -7


MESSAGES: Final = {
    Status.OK: "success",
    Status.BAD_SCRATCH: f"scratch is null, or is not aligned to {ALIGNMENT} bytes",
    Status.BAD_THREADS: "threads is below 1, or is above 1 with no parallel_for",
    Status.NOT_WEIGHTS: "the weights are null, are not aligned to 8 bytes, or are not a weights file",
    Status.WEIGHTS_VERSION: "the weights file is of another version of the format",
    Status.OTHER_WEIGHTS: "the weights file belongs to another build",
    Status.WEIGHTS_SIZE: "the weights file has the wrong size",
    Status.DAMAGED_WEIGHTS: "the weights are damaged",
}


@dataclass(frozen=True, slots=True)
class Port:
    """An input or an output."""

    name: str  # The model's.
    identifier: str  # C's.
    type: TensorType

    @property
    def element(self) -> str:
        """The C type of an element, or of each part of a complex one. What C lacks is passed as bits."""
        dtype = self.type.dtype.real
        if dtype in (DType.F32, DType.F64):
            return "float" if dtype is DType.F32 else "double"
        return f"{'int' if dtype.is_signed and dtype.bits >= 8 else 'uint'}{dtype.itemsize * 8}_t"

    @property
    def length(self) -> int:
        """In items of type `element`."""
        return self.type.size * (1 + self.type.dtype.is_complex)


@dataclass(frozen=True, slots=True)
class Entry:
    """The program for one set of shapes."""

    label: str  # Empty if there is only this set.
    prefix: str  # Of its symbols.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    shared_bytes: int  # Of scratch.
    thread_bytes: int
    max_threads: int
    failures: tuple[ops.Failure, ...]
    first_failure: int  # Its status.

    @property
    def scratch_bytes(self) -> int:
        return self.shared_bytes + self.thread_bytes


@dataclass(frozen=True, slots=True)
class Interface:
    name: str
    target: Target
    entries: tuple[Entry, ...]
    weights_bytes: int  # With their header.
    has_weights_file: bool

    @property
    def weights_file(self) -> str:
        return f"{self.name}_weights.bin"

    @property
    def checker(self) -> str:
        """The function that checks the weights."""
        return f"{self.name}_check_weights{'_file' * self.has_weights_file}"

    @property
    def symbols(self) -> list[str]:
        runs = [f"{entry.prefix}_{kind}" for entry in self.entries for kind in ("run", "run_parallel")]
        return [*runs, self.checker]

    @property
    def messages(self) -> dict[int, str]:
        messages = {int(status): message for status, message in MESSAGES.items()}
        for entry in self.entries:
            messages.update(enumerate(map(_message, entry.failures), entry.first_failure))
        return messages


def _message(failure: ops.Failure) -> str:
    """It names no folder, which would make the build depend on where it was made."""
    where = failure.where
    place = f"{PurePath(where.file).name}:{where.line}: " if where and where.line else ""
    return place + failure.problem


def support_file(name: str) -> str:
    """The text of one of the C or JavaScript files that do not depend on the program."""
    return (resources.files("tensorweld.aot") / "support" / name).read_text(encoding="ascii")
