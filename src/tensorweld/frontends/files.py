"""The files that hold a model's weights. They stay open, and are mapped one tensor at a time."""

import mmap
import os
import stat
import weakref
from pathlib import Path, PurePosixPath

from tensorweld.errors import ArgumentError, ParseError

_LFS_POINTER = b"version https://git-lfs"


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
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise ArgumentError(f"{path} is not a regular file")
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]
        if self.read(0, min(self.size, len(_LFS_POINTER))) == _LFS_POINTER:
            raise ParseError(f"{path} is a Git LFS pointer, not the file itself", fix="run `git lfs pull`")

    def read(self, offset: int, length: int) -> bytes:
        self._check_range(offset, length)
        parts = []
        try:
            while length and (part := os.pread(self._descriptor, length, offset)):
                parts.append(part)
                offset, length = offset + len(part), length - len(part)
        except OSError as error:
            raise ArgumentError(f"cannot read {self.path}: {error.strerror}") from None
        self._check_unchanged()
        return b"".join(parts)

    def map(self, offset: int, length: int) -> memoryview:
        self._check_range(offset, length)
        self._check_unchanged()
        lead = offset % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(self._descriptor, lead + length, access=mmap.ACCESS_READ, offset=offset - lead)
        except OSError:  # Some file systems cannot be mapped.
            return memoryview(self.read(offset, length))
        return memoryview(pages)[lead:]

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise ArgumentError(f"{self.path} has changed since it was loaded", fix="load the model again")

    def _check_range(self, offset: int, length: int) -> None:
        if offset + length > self.size:
            problem = f"{self.path} is cut short: it has {self.size:,} bytes, not {offset + length:,} or more"
            raise ParseError(problem, fix="download or export the model again")


class ModelFiles:
    """A model's own file, and those in its folder that it names."""

    def __init__(self, path: Path) -> None:
        self.own = DataFile(path)
        self._folder = Path(os.path.realpath(path.parent))
        self._real_folder = Path(os.path.realpath(path)).parent
        # A file stays open only while a large tensor needs it: there may be one for every tensor.
        self._open: weakref.WeakValueDictionary[str, DataFile] = weakref.WeakValueDictionary()

    def external(self, location: str) -> DataFile:
        if (file := self._open.get(location)) is None:
            file = self._open[location] = DataFile(self._resolve(location))
        return file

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
