"""The commands that compile a model and call it: `run`, `bench`, `verify` and `explain`."""

import math
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Final

import click
import numpy as np

from tensorweld.cli import display
from tensorweld.cli.inputs import check_destination, check_spared, gather_inputs, given_ranges, write_archive
from tensorweld.cli.request import PATH, Request, with_request
from tensorweld.driver.compile import Specialisation, compile_options, compile_source
from tensorweld.driver.dispatcher import dispatcher
from tensorweld.driver.loading import read_source
from tensorweld.driver.open_dispatcher import OpenDispatcher
from tensorweld.errors import ArgumentError
from tensorweld.formats.source import Source
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.backend import Compiled
from tensorweld.runtime.options import Options

MISMATCH: Final = 1  # An exit status.
_VALUES_SHOWN = 6
_LEAST_SAMPLES = 3
_SAMPLE_SECONDS = 1e-4  # Briefer calls are timed in batches, or reading the clock would show.


class _Range(click.FloatRange):
    """Click's own lets NaN through, since it is beyond neither bound."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


@dataclass(frozen=True, slots=True)
class _Ready:
    source: Source
    inputs: list[Array]
    compiled: Specialisation
    read_seconds: float
    compile_seconds: float


@click.command()
@with_request
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="RESULTS.npz",
    help="Save under the outputs' names, or as result0, result1 and so on.",
)
def run(request: Request, output: Path | None) -> None:
    """Compile MODEL, call it once and show its results."""
    ready = _prepare(request, output)
    results = _call(ready.compiled, ready, "running")
    if output:
        write_archive(output, results)
        display.note(f"wrote {output}")
    display.table([(name, str(TensorType.of(array)), _preview(array)) for name, array in results.items()])


def _preview(array: Array) -> str:
    values = np.ravel(array)
    return " ".join(map(str, values[:_VALUES_SHOWN])) + (" ..." if values.size > _VALUES_SHOWN else "")


@click.command()
@with_request
@click.option("--seconds", type=_Range(0, 3600), default=1.0, show_default=True, help="Time to spend.")
def bench(request: Request, seconds: float) -> None:
    """Time the compilation of MODEL, and its calls."""
    from tensorweld.driver.autotune import seconds_a_call

    ready = _prepare(request)
    call = partial(ready.compiled.call, *ready.inputs)
    # No spinner here: its thread would take the GIL during the calls.
    first = seconds_a_call(call)
    batch = max(1, int(_SAMPLE_SECONDS / seconds_a_call(call)))
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < _LEAST_SAMPLES or time.perf_counter() < deadline:
        samples.append(seconds_a_call(call, batch))
    display.table(
        [
            ("read", display.duration(ready.read_seconds)),
            ("compile", display.duration(ready.compile_seconds)),
            ("first call", display.duration(first)),
            ("median call", display.duration(statistics.median(samples))),
            ("fastest call", display.duration(min(samples))),
            ("calls", f"{len(samples) * batch:,}"),
            ("threads", f"up to {ready.compiled.options.threads}"),
            ("scratch", f"{ready.compiled.most_scratch():,} bytes"),
        ]
    )


@click.command()
@with_request
@click.option("--tolerance", type=_Range(0, 1), help="Instead of the square root of epsilon.")
def verify(request: Request, tolerance: float | None) -> int:
    """Compare MODEL's machine code with the reference evaluator.

    Integers, booleans, NaNs and infinities must be equal. Any other float may differ from the
    reference's value r by tolerance * (|r| + m), where m is the median size of that result's non-zero
    values. The tolerance is the square root of the epsilon of the coarsest float type that the
    program computes in: half the digits must agree. The exit status is 1 if a result differs.
    """
    from tensorweld.reference.compare import compare, default_tolerance

    ready = _prepare(request)
    actual = _call(_with_fixed_seed(ready.compiled), ready, "running")
    reference = _compile(ready.source, compile_options(backend="reference", threads=1), ready.inputs)
    expected = _call(_with_fixed_seed(reference), ready, "running the reference evaluator")
    tolerance = default_tolerance(ready.compiled.graph) if tolerance is None else tolerance
    verdicts = {name: compare(actual[name], array, tolerance) for name, array in expected.items()}
    display.table(
        [
            (name, str(TensorType.of(expected[name])), "agrees" if each.agrees else "DIFFERS", each.detail)
            for name, each in verdicts.items()
        ]
    )
    for name, array in expected.items():
        if array.size and np.all(array != array):
            display.note(f"{name} is all NaN, which proves little: pass inputs that suit the program")
    agreeing = sum(each.agrees for each in verdicts.values())
    summary = f"{agreeing} of {len(verdicts)} results agree with the reference (tolerance {tolerance:.1e})"
    display.say(summary, "green" if agreeing == len(verdicts) else "bold red")
    return 0 if agreeing == len(verdicts) else MISMATCH


def _with_fixed_seed(compiled: Specialisation) -> Compiled:
    """So that a program that draws random numbers gets the same ones from each back end."""
    if (pure := compiled.pure) is None:
        return compiled
    return replace(pure, call=lambda *arrays: pure.call(*arrays, np.zeros((), np.uint64)))


@click.command()
@with_request
@click.option("--kernel", "kernels", multiple=True, metavar="K", help="Show only this kernel. Repeatable.")
@click.option("--all", "everything", is_flag=True, help="Show every kernel, not just the slowest.")
@click.option("--assembly", is_flag=True, help="Add that of the chosen kernels, the page or the program.")
@click.option("-o", "--output", type=PATH, metavar="PAGE.html", help="Also write a self-contained page.")
def explain(
    request: Request, kernels: Sequence[str], everything: bool, assembly: bool, output: Path | None
) -> None:
    """Show MODEL's kernels: what is in each, why, and how fast it runs."""
    from tensorweld.explain.report import Report

    numbers = [_number(name) for name in kernels]
    ready = _prepare(request, output)
    with display.progress() as stage:
        compiled = replace(ready.compiled, options=replace(ready.compiled.options, progress=stage))
        report = Report(compiled, ready.source.origins, ready.inputs)
        if output:
            stage(f"writing {output}")
            report.save(output, assembly=assembly)
    parts = []
    for number in numbers:
        parts += [report.details(number), *([report.assembly(number)] if assembly else [])]
    if not numbers:
        parts.append(report.details() if everything else str(report))
        parts += [report.assembly()] if assembly and not output else []
    display.say("\n\n".join(part.rstrip() for part in parts))
    if output:
        display.note(f"wrote {output}")
    elif not (numbers or everything or assembly):
        display.note("for more: --kernel K, --all, --assembly, or -o PAGE.html")


def _number(name: str) -> int:
    if not re.fullmatch(r"k?[0-9]{1,9}", name):
        raise ArgumentError(f"--kernel takes a name from the table, such as k3, but got {name!r}")
    return int(name.removeprefix("k"))


def _prepare(request: Request, output: Path | None = None) -> _Ready:
    """`output` is a file that the command will write."""
    if output:
        check_destination(output)
    start = time.perf_counter()
    with display.progress() as stage:
        stage(f"reading {request.model}")
        source = read_source(request.model)
        read_seconds = time.perf_counter() - start
        if output:
            check_spared([output], "the output", request.model, request.data)
        if dump := request.options.get("dump"):
            from tensorweld.driver.dump import dumped_files

            check_spared(dumped_files(dump), "the dump", request.model, request.data)
        options = replace(compile_options(**request.options), progress=stage)
        inputs = gather_inputs(source, request)
        start = time.perf_counter()
        compiled = _compile(source, options, inputs, given_ranges(source, request.shapes))
    return _Ready(source, inputs, compiled, read_seconds, time.perf_counter() - start)


def _compile(
    source: Source, options: Options, inputs: Sequence[Array], shapes: object = None
) -> Specialisation:
    if shapes is not None:
        return dispatcher(source, options, shapes).specialisation(inputs)
    if source.is_static:
        return compile_source(source, options, inputs)
    return OpenDispatcher(source, options, dumps_apart=False).specialisation(inputs)


def _call(compiled: Compiled, ready: _Ready, title: str) -> dict[str, Array]:
    with display.progress() as stage:
        stage(title)
        results = compiled.call(*ready.inputs)
    names = ready.source.result_names or [f"result{index}" for index in range(len(results))]
    return dict(zip(names, results, strict=True))
