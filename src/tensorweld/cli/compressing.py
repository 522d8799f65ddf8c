"""What the commands that compress a model share: reading data, saving the result and reporting on it."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tensorweld.cli import display
from tensorweld.cli.inputs import as_type, check_destination, check_spared, from_archive, random_inputs
from tensorweld.cli.request import Compression
from tensorweld.compress.report import compare
from tensorweld.compress.source import Batch, read_batches
from tensorweld.driver.loading import read_source
from tensorweld.driver.options import check_settings
from tensorweld.driver.saving import check_path, save
from tensorweld.errors import ArgumentError
from tensorweld.formats.source import Source
from tensorweld.ir.types import Array

# Takes the model, its calibration data if there is any, and a function to tell each stage as it begins.
Compress: TypeAlias = Callable[[Source, Sequence[Batch] | None, Callable[[str], None]], Source]


def compress_model(request: Compression, compress: Compress) -> None:
    check_settings((), threads=request.threads)
    if output := request.output:
        check_destination(check_path(output))
    source = read_source(request.model)
    if output:
        check_spared([output], "the output", request.model, request.calibration + request.test)
    calibration = _batches(source, request.calibration, "calibration")
    test = _batches(source, request.test, "test")
    if request.shapes and (calibration or test):
        raise ArgumentError("--shape is for random inputs: arrays in files have their own shapes")
    measured = test or calibration or [tuple(random_inputs(source, request.shapes, seed=0))]
    with display.progress() as stage:
        result = compress(source, calibration or None, stage)
        if output:
            stage(f"writing {output}")
            used = (*calibration, *measured)
            save(result, output, [{x: y.shape for x, y in zip(source.names, z, strict=True)} for z in used])
        report = compare(source, result, measured, request.threads, stage)
    display.say(str(report))
    if calibration and not test:
        display.note("errors are on the calibration data: pass --test DATA.npz to measure them on other data")
    display.note(f"wrote {output}" if output else "nothing was saved: pass -o FILE.tw")


def _batches(source: Source, paths: Sequence[Path], what: str) -> list[Batch]:
    batches = []
    for path in paths:
        pairs = zip(from_archive(source, path), source.parameters, strict=True)
        arrays = [as_type(array, parameter.dtype) for array, parameter in pairs]
        batches += read_batches(source, _split(source, arrays), f"{path}'s {what}")
    return batches


def _split(source: Source, arrays: Sequence[Array]) -> Iterator[Batch]:
    """An archive holds one batch, or several: stacked along a new first axis, or joined along a fixed one."""
    pairs = list(zip(arrays, source.parameters, strict=True))
    if all(y.has_rank and x.ndim == len(y.shape) + 1 for x, y in pairs) and len(set(map(len, arrays))) == 1:
        yield from zip(*arrays, strict=True)
        return
    sizes = [y.shape[0] if y.shape and x.ndim == len(y.shape) else None for x, y in pairs]
    counts = {divmod(len(x), size) if size else (1, 0) for x, size in zip(arrays, sizes, strict=True)}
    count, rest = counts.pop() if len(counts) == 1 else (1, 0)
    if count <= 1 or rest:
        yield tuple(arrays)
    else:
        yield from zip(*(np.split(x, count) for x in arrays), strict=True)


# The `prune` command.


def prune_model(request: Compression, sparsity: float, structure: str, block: int | None) -> None:
    from tensorweld.compress.pruning import check_options, prune

    check_options(sparsity, structure, block)
    compress_model(
        request, lambda source, data, stage: prune(source, sparsity, data, structure, block, stage)
    )


# What `quantize` does.


def quantize_model(request: Compression, **given: object) -> None:
    from tensorweld.compress.quantization import quantize
    from tensorweld.compress.quantization.options import check_options

    options = check_options(bool(request.calibration), **given)
    compress_model(request, lambda source, batches, stage: quantize(source, batches, options, stage))
