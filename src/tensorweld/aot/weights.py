"""The image of a program's weights, which is the same inside an object and in a file of its own.

It is a header, and then each weight as the code reads it, at a multiple of 64 bytes. The header is
little-endian, like every target:

     0  8 bytes   "TWWEIGHT"
     8  u32       the version of this format
    12  u32       the CRC-32, as zlib computes it, of all that follows the header
    16  u64       the size of the whole image
    24  16 bytes  the XXH3-128 of all that follows the header, by which an object knows its own weights
    40  24 bytes  zeros
"""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Final

import numpy as np
import xxhash

from tensorweld.ir import ops
from tensorweld.memory.buffer import aligned

MAGIC: Final = b"TWWEIGHT"
VERSION: Final = 1
HEADER: Final = struct.Struct("<8sIIQ16s24x")
VERSION_AT: Final = 8
CHECKSUM_AT: Final = 12


class WeightImage:
    """Equal constants share one place, whichever sets of shapes use them."""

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
