"""The commands that compress a model, save the result and report on it: `prune` and `quantize`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import click
import numpy as np

from tensorweld.cli import display
from tensorweld.cli.inputs import as_type, check_destination, check_spared, from_archive, random_inputs
from tensorweld.cli.request import PATH, with_options
from tensorweld.driver.compile import compile_options
from tensorweld.driver.loading import read_source
from tensorweld.driver.saving import check_path, save
from tensorweld.errors import ArgumentError
from tensorweld.formats.source import Source
from tensorweld.ir.types import Array

Batch: TypeAlias = tuple[Array, ...]
# Takes the model, its calibration data if there is any, and a function to tell each stage as it begins.
Compress: TypeAlias = Callable[[Source, Sequence[Batch] | None, Callable[[str], None]], Source]
_COMPRESSION = (
    click.argument("model", type=PATH),
    click.option(
        "--calibration",
        "--inputs",
        multiple=True,
        type=PATH,
        metavar="DATA.npz",
        help="Typical inputs. Repeatable.",
    ),
    click.option(
        "--test", multiple=True, type=PATH, metavar="DATA.npz", help="Other inputs, for the report."
    ),
    click.option(
        "--shape", "shapes", multiple=True, metavar="NAME=1x128", help="An input's shape, without data."
    ),
    click.option("--threads", type=int, help="For the timings. By default, as for the other commands."),
    click.option("-o", "--output", type=PATH, metavar="SMALL.tw", help="Where to save the result."),
)


class Compression(NamedTuple):
    model: Path
    calibration: tuple[Path, ...]
    test: tuple[Path, ...]
    shapes: tuple[str, ...]  # Each NAME=SHAPE.
    threads: int | None
    output: Path | None


def _with_request(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that these commands share, and gathers them into the first argument."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        command(Compression(**{name: given.pop(name) for name in Compression._fields}), **given)

    return with_options(gathered, _COMPRESSION)


@click.command()
@_with_request
@click.option("--sparsity", type=float, default=0.9, show_default=True, help="The share of weights that go.")
@click.option(
    "--structure",
    type=click.Choice(["unstructured", "blocks", "channels"]),
    default="unstructured",
    help="Zeros anywhere, by default; zeros in runs; or whole neurons, channels and heads.",
)
@click.option("--block", type=int, help="The outputs in a run of zeros: 2, 4, 8 or 16. By default 4.")
def prune(request: Compression, sparsity: float, structure: str, block: int | None) -> None:
    """Remove the weights that MODEL needs least, and report on the result."""
    from tensorweld.compress.pruning import check_options, prune

    check_options(sparsity, structure, block)
    _compress(request, lambda source, data, stage: prune(source, sparsity, data, structure, block, stage))


@click.command()
@_with_request
@click.option("--mode", default="auto", show_default=True, help="auto, static, dynamic or weights.")
@click.option("--ranges", default="least_error", show_default=True, help="least_error, minmax or percentile.")
@click.option("--weight-bits", default=8, show_default=True, help="8, or 4 with float activations.")
@click.option("--activation-bits", default=8, show_default=True, help="8 or 16.")
@click.option("--block", type=int, help="How many weights share a scale. For 4 bits, 32 by default.")
@click.option("--max-error", type=float, help="Keep sensitive layers in float. 0.01 allows an error of 1%.")
def quantize(request: Compression, **given: object) -> None:
    """Turn MODEL's layers into integer ones, and report on size, speed and error.

    An archive of data holds one call's inputs, or many joined or stacked along the first axis.
    """
    from tensorweld.compress.quantization import quantize
    from tensorweld.compress.quantization.options import check_options

    options = check_options(bool(request.calibration), **given)
    _compress(request, lambda source, data, stage: quantize(source, data, options, stage))


def _compress(request: Compression, compress: Compress) -> None:
    from tensorweld.compress.report import compare

    compile_options(threads=request.threads)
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
            shapes = [{x: y.shape for x, y in zip(source.names, z, strict=True)} for z in used]
            save(result, output, shapes, stays_open=True)
        report = compare(source, result, measured, request.threads, stage)
    display.say(str(report))
    if calibration and not test:
        display.note("errors are on the calibration data: pass --test DATA.npz to measure them on other data")
    display.note(f"wrote {output}" if output else "nothing was saved: pass -o FILE.tw")


def _batches(source: Source, paths: Sequence[Path], what: str) -> list[Batch]:
    from tensorweld.compress.source import read_batches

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
