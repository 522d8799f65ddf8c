"""The file is a header, blocks of bytes, and an index in JSON. docs/file-formats.md has it all."""

import json
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Final, TypeAlias

from tensorweld.errors import ParseError, UnsupportedError
from tensorweld.formats.files import DataFile, Extent

MAGIC: Final = b"\x89TWELD\r\n"
VERSION: Final = 2  # A file that holds no symbolic graph is still written as version 1.

Block: TypeAlias = list[int]  # Its offset, length and CRC-32.

_HEADER = struct.Struct("<8sIQQI")  # The magic, the version, and the index's Block.
_ALIGNMENT = 64


def is_saved_program(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def damaged(path: Path, detail: str) -> ParseError:
    return ParseError(f"the saved program {path} is damaged: {detail}", fix="copy or save it again")


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        file.write(bytes(_HEADER.size))

    def add(self, data: bytes) -> Block:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        block = [self._file.tell(), len(data), zlib.crc32(data)]
        self._file.write(data)
        return block

    def finish(self, index: dict[str, Any], version: int) -> None:
        block = self.add(json.dumps(index, separators=(",", ":")).encode())
        self._file.seek(0)
        self._file.write(_HEADER.pack(MAGIC, version, *block))


class Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = DataFile(path)
        if self._file.size < _HEADER.size:
            raise damaged(path, "it is cut short")
        _, version, *self._index = _HEADER.unpack(self._file.read(0, _HEADER.size))
        if not 1 <= version <= VERSION:
            problem = (
                f"{path} is in version {version} of the format, but this tensorweld reads up to {VERSION}"
            )
            raise UnsupportedError(problem, fix="upgrade tensorweld")

    def index(self) -> Any:
        return json.loads(self.checked(self._index).read().tobytes())

    def checked(self, block: Block) -> Extent:
        offset, length, checksum = block
        if offset < 0 or length < 0 or offset + length > self._file.size:
            raise damaged(self.path, "it is cut short")
        found = 0

        def add(chunk: memoryview) -> None:
            nonlocal found
            found = zlib.crc32(chunk, found)

        extent = self._file.extent(offset, length, add)
        if found != checksum:
            raise damaged(self.path, "a checksum does not match")
        return extent
