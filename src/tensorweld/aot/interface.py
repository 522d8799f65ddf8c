"""What a built program looks like from outside: its functions, their names in C, and its weights' format.

The object and every file beside it are written from this.
"""

import re
import struct
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from importlib import resources
from pathlib import PurePath
from typing import IO, Final, NamedTuple

import numpy as np
import xxhash

from tensorweld.errors import ArgumentError
from tensorweld.ir import ops
from tensorweld.ir.graph import Types
from tensorweld.ir.types import DType, TensorType
from tensorweld.runtime.abi import ALIGNMENT
from tensorweld.runtime.sizing import Binding
from tensorweld.schedule.buffer import aligned
from tensorweld.target import Target

_LONGEST = 48
_LONGEST_TEXT = 500  # C99 promises string literals of only 4,095 characters.
# NAME.h would hide one of these from every file that has the folder on its include path.
_SYSTEM_HEADERS = re.compile(
    "alloca|assert|complex|ctype|endian|errno|fcntl|features|fenv|float|inttypes|limits|locale|malloc|math|"
    "memory|newlib|pthread|reent|sched|setjmp|signal|std(alloc|arg|atomic|bool|def|int|io|lib)|strings?|"
    "tgmath|threads|time|unistd|wchar|wctype"
)

MAGIC: Final = b"TWWEIGHT"
VERSION: Final = 1
HEADER: Final = struct.Struct("<8sIIQ16s24x")
VERSION_AT: Final = 8
CHECKSUM_AT: Final = 12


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
    BAD_SIZE = -8


MESSAGES: Final = {
    Status.OK: "success",
    Status.BAD_SCRATCH: f"scratch is null, or is not aligned to {ALIGNMENT} bytes",
    Status.BAD_THREADS: "threads is below 1, or is above 1 with no parallel_for",
    Status.NOT_WEIGHTS: "the weights are null, are not aligned to 8 bytes, or are not a weights file",
    Status.WEIGHTS_VERSION: "the weights file is of another version of the format",
    Status.OTHER_WEIGHTS: "the weights file belongs to another build",
    Status.WEIGHTS_SIZE: "the weights file has the wrong size",
    Status.DAMAGED_WEIGHTS: "the weights are damaged",
    Status.BAD_SIZE: "sizes is null, a size is outside its range, or the sizes do not suit each other",
}


@dataclass(frozen=True, slots=True)
class Port:
    """An input or an output."""

    name: str  # The model's.
    identifier: str  # C's.
    type: TensorType  # With the largest size of each open dimension.
    indices: tuple[
        int | None, ...
    ] = ()  # In the table of sizes, if there is one, of each dimension that is open.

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


class OpenSize(NamedTuple):
    """An entry of the table of sizes, and the first dimension that has it."""

    port: int  # Outputs are counted after the inputs.
    axis: int
    least: int
    most: int
    is_input: bool


@dataclass(frozen=True, slots=True)
class Body:
    """One generated program."""

    symbol: str
    types: Types  # Of the inputs, and then the outputs.
    binding: Binding | None
    max_threads: int
    failures: tuple[ops.Failure, ...]
    first_failure: int  # Its status.


@dataclass(frozen=True, slots=True)
class Entry:
    """The functions for one set of shapes."""

    label: str  # Empty if there is only this set.
    prefix: str  # Of its symbols.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    shared_bytes: int  # Of scratch.
    thread_bytes: int
    bodies: tuple[Body, ...]  # Only a set with a table of sizes may have several.
    sizes: tuple[OpenSize, ...] | None = None

    @property
    def run(self) -> str:
        """The function that runs it on the calling thread."""
        return f"{self.prefix}_run{'' if self.sizes is None else '_sized'}"

    @property
    def max_threads(self) -> int:
        return max(body.max_threads for body in self.bodies)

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
    def bodies(self) -> list[Body]:
        return [body for entry in self.entries for body in entry.bodies]

    @property
    def symbols(self) -> list[str]:
        runs = [f"{entry.run}{suffix}" for entry in self.entries for suffix in ("", "_parallel")]
        return [*runs, self.checker]

    @property
    def messages(self) -> dict[int, str]:
        messages = {int(status): message for status, message in MESSAGES.items()}
        for body in self.bodies:
            messages.update(enumerate(map(_message, body.failures), body.first_failure))
        return messages


class WeightImage:
    """The image of a program's weights, which is the same inside an object and in a file of its own.

    It is a header, and then each weight as the code reads it, at a multiple of 64 bytes. The header is
    little-endian, like every target:

         0  8 bytes   "TWWEIGHT"
         8  u32       the version of this format
        12  u32       the CRC-32, as zlib computes it, of all that follows the header
        16  u64       the size of the whole image
        24  16 bytes  the XXH3-128 of all that follows the header, by which an object knows its own weights
        40  24 bytes  zeros

    Equal constants share one place, whichever sets of shapes use them.
    """

    def __init__(self, constants: Iterable[ops.Constant]) -> None:
        self.offsets: dict[ops.Constant, int] = {}
        self.nbytes = HEADER.size
        for constant in constants:
            if constant not in self.offsets:
                self.offsets[constant] = self.nbytes
                self.nbytes += aligned(constant.type.nbytes)

    def write(self, file: IO[bytes]) -> bytes:
        """Writes it at the file's position, with one weight in memory at a time. Gives the header."""
        start, checksum, identity = file.tell(), 0, xxhash.xxh3_128()
        file.write(bytes(HEADER.size))
        for piece in self._pieces():
            file.write(piece)
            identity.update(piece)
            checksum = zlib.crc32(piece, checksum)
        header = HEADER.pack(MAGIC, VERSION, checksum, self.nbytes, identity.digest())
        file.seek(start)
        file.write(header)
        file.seek(start + self.nbytes)
        return header

    def _pieces(self) -> Iterator[memoryview]:
        for constant in self.offsets:
            yield np.ascontiguousarray(constant.array).reshape(-1).view(np.uint8).data
            yield memoryview(bytes(aligned(constant.type.nbytes) - constant.type.nbytes))


def _message(failure: ops.Failure) -> str:
    """It names no folder, which would make the build depend on where it was made."""
    where = failure.where
    place = f"{PurePath(where.file).name}:{where.line}: " if where and where.line else ""
    return place + failure.problem


def support_file(name: str) -> str:
    """The text of one of the C or JavaScript files that do not depend on the program."""
    return (resources.files("tensorweld.aot") / "support" / name).read_text(encoding="ascii")


def check_name(name: object) -> str:
    """The name of a build starts its files' names, its symbols and its macros."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9]){0,63}", name):
        raise ArgumentError(
            f"the name {name!r} cannot start a C identifier",
            fix="use up to 64 ASCII letters and digits, a letter first, with single underscores between them",
        )
    if _SYSTEM_HEADERS.fullmatch(name.lower()) or name.lower().startswith("tensorweld"):
        raise ArgumentError(f"the header {name}.h would clash with another", fix=f"use my_{name}, say")
    return name


def check_labels(labels: Sequence[object]) -> None:
    """With no underscore in a label, one set's identifiers cannot be another's."""
    seen = set()
    for label in labels:
        if not isinstance(label, str) or not re.fullmatch(r"[A-Za-z0-9]{1,32}", label):
            raise ArgumentError(
                f"{label!r} cannot name a set of shapes", fix="use up to 32 ASCII letters and digits"
            )
        if label.lower() in seen:
            raise ArgumentError(f"two sets of shapes are named {label!r}, but for case")
        seen.add(label.lower())


def stems(names: Sequence[str]) -> list[str]:
    """Distinct runs of lower-case words. They always get a prefix, so none is a keyword or a macro."""
    plain = [_stem(name) or str(position) for position, name in enumerate(names)]
    # A name that needs no change keeps its spelling, wherever it stands.
    order = sorted(range(len(names)), key=lambda at: plain[at] != names[at])
    chosen, taken, wanted = list(plain), set(), set(plain)
    for at in order:
        number = 1
        while chosen[at] in taken or (number > 1 and chosen[at] in wanted):
            number += 1
            chosen[at] = f"{plain[at]}_{number}"
        taken.add(chosen[at])
    return chosen


def _stem(name: str) -> str:
    letters = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return "_".join(re.findall(r"[a-z0-9]+", letters.lower()))[:_LONGEST].rstrip("_")


def quoted(text: str) -> str:
    """A string literal in ASCII. It has no trigraph, and neither starts nor ends a comment."""
    data = text[:_LONGEST_TEXT].encode(errors="backslashreplace")
    plain = "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data)
    return '"' + re.sub(r"(?<=/)\*|\*(?=/)", r"\\052", plain) + '"'
