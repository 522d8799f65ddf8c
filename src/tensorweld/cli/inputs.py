"""Finds a command's inputs: in files, or else by drawing them at random."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorweld.cli import display
from tensorweld.cli.files import as_type, read_archive, read_array
from tensorweld.cli.request import Request
from tensorweld.driver.binding import bind_names, listed, unknown_input
from tensorweld.driver.machine import memory_bytes
from tensorweld.driver.specialise import argument_types
from tensorweld.errors import ArgumentError, LimitError
from tensorweld.frontends.limits import check_shape
from tensorweld.frontends.source import Parameter, Source
from tensorweld.ir.types import Array, DType, Shape, TensorType
from tensorweld.runtime.arguments import check_arguments

_RANDOM_INTEGERS = 8  # They are often indices or counts. Only the 2-bit types wrap below this.


def gather_inputs(source: Source, request: Request) -> list[Array]:
    if request.archive and request.files:
        raise ArgumentError("--inputs and --input cannot be used together")
    if request.shapes and (request.archive or request.files):
        raise ArgumentError("--shape is for random inputs: arrays in files have their own shapes")
    if request.archive:
        return archive_inputs(source, request.archive)
    if request.files:
        paths = bind_names(source.names, (), _assignments("--input", "FILE.npy", request.files, source))
        return _checked(source, [read_array(Path(path).expanduser()) for path in paths])
    return random_inputs(source, request.shapes, request.seed)


def random_inputs(source: Source, shapes: Sequence[str], seed: int) -> list[Array]:
    return _random(source, _assignments("--shape", "1x128", shapes, source), seed)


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
    checked = []
    for name, type, array in zip(source.names, types, arrays, strict=True):
        try:
            checked += check_arguments([type], [as_type(array, type.dtype)])
        except ArgumentError as error:
            problem = error.problem.replace("argument 1", f"the input {name!r}", 1)
            raise ArgumentError(problem, fix=error.fix) from None
    return checked


def _random(source: Source, shapes: dict[str, str], seed: int) -> list[Array]:
    types = argument_types(source, [_shape(each, shapes.get(each.name)) for each in source.parameters])
    needed, available = sum(type.nbytes for type in types), memory_bytes()
    if needed > available:
        raise LimitError(f"the inputs take {needed:,} bytes, but this machine has {available:,} of memory")
    for type in types:  # An empty one takes no memory, however long its other axes are.
        check_shape(type.shape, type.dtype.itemsize)
    if types:
        display.note(f"no inputs were given, so these are random (seed {seed}): {_summary(source, types)}")
    generator = np.random.default_rng(seed)
    return [_draw(generator, type) for type in types]


def _summary(source: Source, types: Sequence[TensorType], shown: int = 8) -> str:
    parts = [f"{name}: {type}" for name, type in zip(source.names, types, strict=True)]
    return ", ".join(parts[:shown]) + (f" and {len(parts) - shown} more" if len(parts) > shown else "")


def _shape(parameter: Parameter, text: str | None) -> Shape:
    if text is not None:
        if not re.fullmatch(r"([0-9]{1,18}([x,][0-9]{1,18})*)?", text):
            raise ArgumentError(f"{text!r} is not a shape", fix="join the sizes with x, as in 1x128")
        return tuple(map(int, re.findall(r"[0-9]+", text)))
    shape = tuple(8 if size is None else size for size in parameter.shape)
    if shape != parameter.shape or not parameter.has_rank:
        example = "x".join(map(str, shape)) or "1x128"
        raise ArgumentError(
            f"the input {parameter.name!r} has open dimensions: {parameter.declared_type}",
            fix=f"give its shape, as in --shape {parameter.name}={example}, or pass inputs",
        )
    return shape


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
