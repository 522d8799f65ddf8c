"""Reads and writes .npy and .npz files. Nothing is ever unpickled.

The format has no code for bfloat16, narrower floats or 2-bit and 4-bit integers. They are written as records
with one field of raw bytes, named after the type. `np.save` writes them as raw bytes with no name.
"""

import io
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from tensorweld.driver.files import draft_of, replacing
from tensorweld.driver.source import weight_files
from tensorweld.errors import ArgumentError
from tensorweld.ir.types import Array, DType

_EXTENSIONS = {dtype.numpy_name: dtype for dtype in DType if dtype.is_extension}
_NPY = b"\x93NUMPY"
_DAMAGE = (
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_array(path: Path) -> Array:
    with _reading(path) as file:
        if _starts_with(file, b"PK"):
            raise ArgumentError(f"{path} is an .npz archive, not one array", fix="pass it with --inputs")
        return _read(file, str(path))


def read_archive(path: Path) -> dict[str, Array]:
    """The arrays, in the order in which they were saved."""
    with _reading(path) as file:
        if _starts_with(file, _NPY):
            raise ArgumentError(f"{path} is one array, not an .npz archive", fix="use --input NAME=FILE.npy")
        arrays = {}
        with zipfile.ZipFile(file) as archive:
            for member in archive.namelist():
                with archive.open(member) as stream:
                    arrays[member.removesuffix(".npy")] = _read(stream, f"{member} in {path}")
        return arrays


def as_type(array: Array, dtype: DType) -> Array:
    """Reads raw bytes as `dtype`, if `np.save` would have written it so. Any other array is unchanged."""
    is_raw = array.dtype == np.dtype((np.void, dtype.itemsize))
    return array.view(dtype.numpy) if is_raw and dtype.is_extension else array


@contextmanager
def _reading(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file if file.seekable() else io.BytesIO(file.read())
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except _DAMAGE as error:
        fix = "write it with np.save or np.savez, from arrays of numbers"
        raise ArgumentError(f"cannot read {path}: {error}", fix=fix) from None


def _head(file: IO[bytes]) -> bytes:
    head = file.read(32)
    file.seek(0)
    return head


def _starts_with(file: IO[bytes], magic: bytes) -> bool:
    return _head(file).startswith(magic)


def _read(file: IO[bytes], name: str) -> Array:
    head = _head(file)
    if not head.startswith(_NPY):
        raise ArgumentError(f"{name} is not in the .npy format", fix="write it with np.save or np.savez")
    if b"'descr': '|O'" in head:
        problem = f"{name} holds pickled Python objects, which are never loaded"
        raise ArgumentError(problem, fix="save an array of numbers")
    if b"'descr': '<f1'" in head:  # np.save writes this for float8_e5m2, and np.load refuses it.
        file = io.BytesIO(file.read().replace(b"'<f1'", b"'|V1'", 1))
    array: Array = np.lib.format.read_array(file, allow_pickle=False)
    labelled = _EXTENSIONS.get((array.dtype.names or ("",))[0])
    return array.view(labelled.numpy) if labelled and array.dtype == _label(labelled.numpy) else array


def _label(dtype: np.dtype[np.generic]) -> np.dtype[np.void]:
    return np.dtype([(dtype.name, f"V{dtype.itemsize}")])


def check_destination(path: Path) -> None:
    """Finds before a long run what would stop `write_archive` after it."""
    with _writing(path), draft_of(path):
        pass


def check_spared(written: Iterable[Path], what: str, model: Path, data: Iterable[Path]) -> None:
    """Refuses to write over a file that the command reads, by whatever name. The model has been read."""
    # Writing follows links as far as they go, even through a folder that does not exist.
    if not (existing := [path for path in written if os.path.exists(os.path.realpath(path))]):
        return
    read = {"the program": [model], "a part of the model": weight_files(model), "an input": data}
    roles = {_identity(path): role for role, paths in read.items() for path in paths if os.path.exists(path)}
    for path in existing:
        if role := roles.get(_identity(Path(os.path.realpath(path)))):
            raise ArgumentError(f"{what} would overwrite {role}, {path}", fix="write somewhere else")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def write_archive(path: Path, arrays: Mapping[str, Array]) -> None:
    """Whatever happens, `path` holds either what it held before or the whole archive."""
    with _writing(path), replacing(path) as file:
        _write(file, arrays)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None


def _write(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            stored = array.view(_label(array.dtype)) if array.dtype.name in _EXTENSIONS else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stored, allow_pickle=False)
