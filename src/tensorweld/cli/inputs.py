"""A command's arrays: inputs from files or drawn at random, and results in a file. Nothing is ever unpickled.

The .npy format has no code for bfloat16, narrower floats or 2-bit and 4-bit integers. They are written as
records with one field of raw bytes, named after the type. `np.save` writes them as raw bytes with no name.
"""

import io
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from tensorweld.cli import display
from tensorweld.cli.request import Request
from tensorweld.driver.dispatch import argument_types, bind_names
from tensorweld.driver.loading import weight_files
from tensorweld.driver.ranges import RangedShape
from tensorweld.errors import ArgumentError, LimitError, listed, unknown_input
from tensorweld.formats.limits import check_shape
from tensorweld.formats.source import Source
from tensorweld.ir.types import Array, DType, Shape, TensorType
from tensorweld.runtime.os.files import replacing, temporary_beside, writing
from tensorweld.runtime.os.machine import memory_bytes

_SIZE = r"[0-9]{1,18}(?:\.\.[0-9]{1,18})?"
SHAPE = rf"(?:{_SIZE}(?:[x,]{_SIZE})*)?"
_RANDOM_INTEGERS = 8  # They are often indices or counts. Only the 2-bit types wrap below this.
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


def gather_inputs(source: Source, request: Request) -> list[Array]:
    if request.archive and request.files:
        raise ArgumentError("--inputs and --input cannot be used together")
    if request.shapes and (request.archive or request.files) and not given_ranges(source, request.shapes):
        raise ArgumentError("--shape is for random inputs: arrays in files have their own shapes")
    if request.archive:
        return archive_inputs(source, request.archive)
    if request.files:
        paths = bind_names(source.names, (), _assignments("--input", "FILE.npy", request.files, source))
        return _checked(source, [read_array(Path(path).expanduser()) for path in paths])
    return random_inputs(source, request.shapes, request.seed)


def random_inputs(source: Source, entries: Sequence[str], seed: int) -> list[Array]:
    shapes = _assignments("--shape", "1x128", entries, source)
    sizes = [
        _largest(parse_shape(shapes[x.name])) if x.name in shapes else x.fixed_shape(8, ", or pass inputs")
        for x in source.parameters
    ]
    types = argument_types(source, sizes)
    needed, available = sum(type.nbytes for type in types), memory_bytes()
    if needed > available:
        raise LimitError(f"the inputs take {needed:,} bytes, but this machine has {available:,} of memory")
    for type in types:  # An empty one takes no memory, however long its other axes are.
        check_shape(type.shape, type.dtype.itemsize)
    if types:
        display.note(f"no inputs were given, so these are random (seed {seed}): {_summary(source, types)}")
    generator = np.random.default_rng(seed)
    return [_draw(generator, type) for type in types]


def archive_inputs(source: Source, path: Path) -> list[Array]:
    return _checked(source, from_archive(source, path))


def _assignments(option: str, example: str, entries: Sequence[str], source: Source) -> dict[str, str]:
    values = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not equals:
            fix = f"its inputs are {listed(source.names)}" if source.names else "the program has no inputs"
            raise ArgumentError(f"{option} takes NAME={example}, but got {entry!r}", fix=fix)
        if name not in source.names:
            raise unknown_input(name, source.names)
        if name in values:
            raise ArgumentError(f"{option} is given twice for {name!r}")
        values[name] = value
    return values


def from_archive(source: Source, path: Path) -> Sequence[Array]:
    arrays, names = read_archive(path), source.names
    missing = [name for name in names if name not in arrays]
    if not missing:
        return [arrays[name] for name in names]
    # Where only some names match, one is probably misspelt, and the order may not be the one meant.
    if len(missing) < len(names) or len(arrays) != len(names):
        raise ArgumentError(
            f"{path} has no array named {listed(missing)}; it holds {listed([*arrays]) or 'nothing'}",
            fix=f"name an array after each input, or save exactly {len(names)} without names, in order",
        )
    if any(not re.fullmatch(r"arr_\d+", name) for name in arrays):
        display.note(f"no name in {path} is that of an input, so its arrays are taken in order")
    return list(arrays.values())


def _checked(source: Source, arrays: Sequence[Array]) -> list[Array]:
    types = argument_types(source, [array.shape for array in arrays])
    given = zip(source.parameters, types, arrays, strict=True)
    return [parameter.checked(type, as_type(array, type.dtype)) for parameter, type, array in given]


def _summary(source: Source, types: Sequence[TensorType], shown: int = 8) -> str:
    parts = [f"{name}: {type}" for name, type in zip(source.names, types, strict=True)]
    return ", ".join(parts[:shown]) + (f" and {len(parts) - shown} more" if len(parts) > shown else "")


def parse_shape(text: str) -> RangedShape:
    if not re.fullmatch(SHAPE, text):
        raise ArgumentError(f"{text!r} is not a shape", fix="join the sizes with x, as in 1x128 or 1..64x128")
    sizes = re.findall(r"([0-9]+)(?:\.\.([0-9]+))?", text)
    return tuple((int(low), int(high)) if high else int(low) for low, high in sizes)


def given_ranges(source: Source, entries: Sequence[str]) -> dict[str, RangedShape] | None:
    """The shapes to compile for, if any of them has a range."""
    shapes = {
        name: parse_shape(text) for name, text in _assignments("--shape", "1x128", entries, source).items()
    }
    return shapes if any(isinstance(size, tuple) for shape in shapes.values() for size in shape) else None


def _largest(shape: RangedShape) -> Shape:
    return tuple(size[1] if isinstance(size, tuple) else size for size in shape)


def _draw(generator: np.random.Generator, type: TensorType) -> Array:
    dtype = type.dtype
    if not (dtype.is_float or dtype.is_complex):
        stop = 2 if dtype is DType.BOOL else _RANDOM_INTEGERS
        return generator.integers(0, stop, type.size, np.uint8).astype(dtype.numpy).reshape(type.shape)
    wide = np.float64 if dtype.real is DType.F64 else np.float32
    values: Array = generator.standard_normal(type.size * (1 + dtype.is_complex), wide)
    if dtype is DType.F8E8M0FNU:  # It has no sign.
        values = np.abs(values)
    return values.astype(dtype.real.numpy, copy=False).view(dtype.numpy).reshape(type.shape)


def read_array(path: Path) -> Array:
    with _reading(path) as file:
        if _head(file).startswith(b"PK"):
            raise ArgumentError(f"{path} is an .npz archive, not one array", fix="pass it with --inputs")
        return _read(file, str(path))


def read_archive(path: Path) -> dict[str, Array]:
    """The arrays, in the order in which they were saved."""
    with _reading(path) as file:
        if _head(file).startswith(_NPY):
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
    with writing(path), temporary_beside(path):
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
    with writing(path), replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            stored = array.view(_label(array.dtype)) if array.dtype.name in _EXTENSIONS else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stored, allow_pickle=False)
