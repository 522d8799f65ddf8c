"""What `Program.save` does."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from tensorweld.driver.binding import listed, unknown_input
from tensorweld.driver.files import replacing
from tensorweld.driver.specialise import argument_types
from tensorweld.errors import ArgumentError
from tensorweld.frontends.limits import check_shape
from tensorweld.frontends.saved.writing import write_program
from tensorweld.frontends.source import Source
from tensorweld.ir.types import Shape, TensorType

_OTHER_FORMATS = (".onnx", ".mlir", ".mlirbc")
_SHAPES = "pass a list of dicts from input names to shapes, as in [{'x': (1, 16)}, {'x': (1, 128)}]"


def save(source: Source, path: object, shapes: object = None) -> None:
    destination = check_path(path)
    signatures = source.usual_types if shapes is None else check_shapes(source, shapes)
    try:
        with replacing(destination) as file:
            write_program(file, source, signatures)
    except OSError as error:
        raise ArgumentError(f"cannot write {destination}: {error.strerror}") from None


def check_path(path: object) -> Path:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        raise ArgumentError(f"save takes the path of a file, but got {path!r}")
    if (suffix := Path(name).suffix.lower()) in _OTHER_FORMATS:
        raise ArgumentError(
            f"a program is saved in tensorweld's own format, so it should not be named {suffix}",
            fix="end the name with .tw; for StableHLO text, write str(program) to a file",
        )
    return Path(name)


def check_shapes(source: Source, shapes: object) -> tuple[tuple[TensorType, ...], ...]:
    entries = [shapes] if isinstance(shapes, Mapping) else [*shapes] if isinstance(shapes, Iterable) else []
    if not entries or not all(isinstance(entry, Mapping) for entry in entries):
        raise ArgumentError(f"shapes cannot be {shapes!r}", fix=_SHAPES)
    return tuple(dict.fromkeys(_signature(source, entry) for entry in entries))


def _signature(source: Source, shapes: Mapping[object, object]) -> tuple[TensorType, ...]:
    for name in shapes:
        if name not in source.names:
            raise unknown_input(str(name), source.names)
    is_open = (x for x in source.parameters if None in x.shape or not x.has_rank)
    if missing := [x.name for x in is_open if x.name not in shapes]:
        raise ArgumentError(f"no shape is given for {listed(missing)}", fix=f"it takes {source.signature}")
    return tuple(argument_types(source, [_shape(shapes.get(x.name, x.shape)) for x in source.parameters]))


def _shape(sizes: object) -> Shape:
    if not isinstance(sizes, tuple | list) or not all(
        isinstance(x, int | np.integer) and x >= 0 for x in sizes
    ):
        raise ArgumentError(f"{sizes!r} is not a shape", fix=_SHAPES)
    check_shape(shape := tuple(map(int, sizes)), 1)
    return shape
