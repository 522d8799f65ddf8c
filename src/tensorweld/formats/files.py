"""The files that hold a model's weights. They stay open, and are read one tensor at a time.

Another process may write to them at any moment. So they are never mapped, since touching a mapped page of a
file that has been cut short kills the process, and all that is read after the load is checked by its digest.
"""

import os
import stat
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import xxhash

from tensorweld.errors import ArgumentError, ParseError
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.runtime.weights import aligned_empty

_LFS_POINTER = b"version https://git-lfs"
_CHUNK = 1 << 18  # Bytes that are still in cache when they are hashed.


class _Stamp(NamedTuple):
    inode: int
    size: int
    written: int

    @staticmethod
    def of(file: Path | int) -> "_Stamp | None":
        with suppress(OSError):
            status = os.stat(file)
            if stat.S_ISREG(status.st_mode):
                return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
        return None


def _changed(path: Path) -> ArgumentError:
    return ArgumentError(f"{path} has changed since it was loaded", fix="load the model again")


@contextmanager
def unchanged(path: Path) -> Iterator[None]:
    """For reading a file whole. A new file may take its name meanwhile, but nothing may write to it."""
    before = _Stamp.of(path)
    yield
    after = _Stamp.of(path)
    if before and after and before.inode == after.inode and before != after:
        raise _changed(path)


class DataFile:
    """It may be renamed or deleted once it is open. If it is overwritten, reading it is an error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # Without O_NONBLOCK, opening a pipe waits for a writer.
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)
        if (stamp := _Stamp.of(self._descriptor)) is None:
            raise ArgumentError(f"{path} is not a regular file")
        self.stamp, self.size = stamp, stamp.size
        if self.read(0, min(self.size, len(_LFS_POINTER))) == _LFS_POINTER:
            raise ParseError(f"{path} is a Git LFS pointer, not the file itself", fix="run `git lfs pull`")

    def read(self, offset: int, length: int) -> bytes:
        self._check_range(offset, length)
        data = bytearray(length)
        self.fill(memoryview(data), offset)
        self._check_unchanged()
        return bytes(data)

    def extent(self, offset: int, length: int, see: Callable[[memoryview], None] | None = None) -> "Extent":
        """Reads the bytes for their digest, and shows each chunk of them to `see`."""
        self._check_range(offset, length)
        digest, buffer = xxhash.xxh3_128(), np.empty(min(length, _CHUNK), np.uint8).data
        for start in range(0, length, _CHUNK):
            digest.update(chunk := self.fill(buffer[: length - start], offset + start))
            if see:
                see(chunk)
        self._check_unchanged()
        return Extent(self, offset, length, digest.digest())

    def fill(self, buffer: memoryview, offset: int) -> memoryview:
        """With whatever the file holds now."""
        done = 0
        while done < len(buffer):
            try:
                count = os.preadv(self._descriptor, [buffer[done:]], offset + done)
            except OSError as error:
                raise ArgumentError(f"cannot read {self.path}: {error.strerror}") from None
            if not count:
                raise _changed(self.path)
            done += count
        return buffer

    def _check_unchanged(self) -> None:
        if _Stamp.of(self._descriptor) != self.stamp:
            raise _changed(self.path)

    def _check_range(self, offset: int, length: int) -> None:
        if offset + length > self.size:
            problem = f"{self.path} is cut short: it has {self.size:,} bytes, not {offset + length:,} or more"
            raise ParseError(problem, fix="download or export the model again")


class Extent:
    """A run of a file's bytes, as they were at the load. A pickled one holds the bytes themselves."""

    def __init__(self, home: DataFile | bytes, offset: int, length: int, digest: bytes) -> None:
        self.length = length
        self.digest = digest
        self._home = home
        self._offset = offset

    def read(self) -> Array:
        if isinstance(self._home, bytes):
            return np.frombuffer(self._home, np.uint8)
        data, digest = aligned_empty(TensorType(DType.U8, (self.length,))), xxhash.xxh3_128()
        for start in range(0, self.length, _CHUNK):
            digest.update(self._home.fill(data.data[start : start + _CHUNK], self._offset + start))
        if digest.digest() != self.digest:
            raise _changed(self._home.path)
        return data

    def __reduce__(self) -> tuple[object, ...]:
        data = self._home if isinstance(self._home, bytes) else self.read().tobytes()
        return Extent, (data, 0, self.length, self.digest)


class ModelFiles:
    """A model's own file, and those in its folder that it names."""

    def __init__(self, path: Path) -> None:
        self.own = DataFile(path)
        self._folder = Path(os.path.realpath(path.parent))
        self._real_folder = Path(os.path.realpath(path)).parent
        # A file stays open only while a large tensor needs it: there may be one for every tensor.
        self._open: weakref.WeakValueDictionary[str, DataFile] = weakref.WeakValueDictionary()
        self._stamps = {path: self.own.stamp}

    def external(self, location: str) -> DataFile:
        if (file := self._open.get(location)) is None:
            file = self._open[location] = DataFile(self._resolve(location))
            self._stamps.setdefault(file.path, file.stamp)
        return file

    def check_together(self) -> None:
        """Call it when all have been read. If one was written or replaced, they may be of two exports."""
        for path, stamp in self._stamps.items():
            if len(self._stamps) > 1 and _Stamp.of(path) != stamp:
                raise _changed(path)

    def _resolve(self, location: str) -> Path:
        relative = PurePosixPath(location)
        fix = "keep the weights in the model's own folder"
        if "\0" in location or relative.is_absolute() or ".." in relative.parts:
            raise ParseError(f"the external data {location!r} is outside the model's folder", fix=fix)
        path = Path(os.path.realpath(self._folder / relative))
        if not path.is_relative_to(self._folder) and not self._is_fellow_blob(path):
            raise ParseError(f"the external data {location!r} is a link out of the model's folder", fix=fix)
        if not os.path.exists(path):
            problem = f"the model's weights are in {self._folder / relative}, which is missing"
            raise ArgumentError(problem, fix="copy or download that file too")
        return path

    def _is_fellow_blob(self, path: Path) -> bool:
        """In Hugging Face's cache, the files under `snapshots` are links into the `blobs` beside it."""
        blobs = self._real_folder
        in_snapshot = self._folder.is_relative_to(blobs.parent / "snapshots")
        return blobs.name == "blobs" and in_snapshot and path.parent == blobs


# Elements of 2 or 4 bits as files hold them: several to a byte, the first in the lowest bits.


def packed_bytes(count: int, dtype: DType) -> int:
    return -(-count * dtype.bits // 8) if dtype.is_sub_byte else count * dtype.itemsize


def pack(fields: Array, bits: int) -> Array:
    """From bytes that hold one element each, and nothing above it. Zeros fill up the last byte."""
    fields = np.pad(fields.reshape(-1), (0, -fields.size % (8 // bits)))
    packed = np.zeros(fields.size * bits // 8, np.uint8)
    for at in range(8 // bits):
        packed |= fields[at :: 8 // bits] << at * bits
    return packed


def unpack(packed: Array, bits: int, count: int) -> Array:
    """The first `count` elements along the last axis, in a byte each."""
    fields = np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)[..., :count]


def elements_of(stored: Array, type: TensorType) -> Array:
    """From the `packed_bytes` of its elements, which are little-endian."""
    if type.dtype.is_sub_byte:
        stored = unpack(stored, type.dtype.bits, type.size)
    elif type.dtype is DType.BOOL:
        stored = stored != 0
    return stored.view(type.dtype.numpy).reshape(type.shape)
