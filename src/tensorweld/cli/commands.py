"""What `run`, `bench`, `verify`, `explain` and `test-backend` do."""

import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np

from tensorweld.cli import display
from tensorweld.cli.inputs import check_destination, check_spared, gather_inputs, write_archive
from tensorweld.cli.request import Request
from tensorweld.driver.build import build
from tensorweld.driver.compile import Variant, make_variant
from tensorweld.driver.loading import read_source
from tensorweld.driver.options import check_settings
from tensorweld.errors import ArgumentError
from tensorweld.explain.findings import printable
from tensorweld.explain.report import Report
from tensorweld.formats.source import Source
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import Array, TensorType
from tensorweld.reference.compare import compare, default_tolerance
from tensorweld.runtime.backend import Compiled
from tensorweld.testing import check_backend

# What `run`, `bench` and `verify` do.

_VALUES_SHOWN = 6
_LEAST_SAMPLES = 3
_SAMPLE_SECONDS = 1e-4  # Briefer calls are timed in batches, or reading the clock would show.


@dataclass(frozen=True, slots=True)
class Ready:
    source: Source
    variant: Variant
    graph: Graph
    inputs: list[Array]
    compiled: Compiled
    threads: int
    read_seconds: float
    compile_seconds: float


def prepare(request: Request, backend: str, output: Path | None = None) -> Ready:
    """`output` is a file that the command will write."""
    start = time.perf_counter()
    with display.progress() as stage:
        stage(f"reading {request.model}")
        source = read_source(request.model)
        read_seconds = time.perf_counter() - start
        if output:
            check_spared([output], "the output", request.model, request.data)
        if request.dump:
            from tensorweld.driver.dump import dumped_files

            check_spared(dumped_files(request.dump), "the dump", request.model, request.data)
        settings = check_settings(
            source.names,
            backend=backend,
            threads=request.threads,
            memory_limit=request.memory_limit,
            autotune=request.autotune if request.autotune_seconds is None else request.autotune_seconds,
            recompute=request.recompute,
            pins=_pins(request.pins),
            dump=request.dump,
            tf32=request.tf32,
            origins=source.origins,
            progress=stage,
        )
        inputs = gather_inputs(source, request)
        start = time.perf_counter()
        graph = source.specialise(inputs)[0]
        variant = make_variant(graph, settings, inputs)
    threads, compile_seconds = settings.options.threads, time.perf_counter() - start
    return Ready(source, variant, graph, inputs, variant.compiled, threads, read_seconds, compile_seconds)


def _pins(entries: Sequence[str]) -> dict[str, str]:
    pins = {}
    for entry in entries:
        name, equals, placement = entry.rpartition("=")
        if not equals:
            raise ArgumentError(
                f"--pin takes NAME=PLACE, but got {entry!r}", fix="write --pin %5=materialise"
            )
        if name in pins:
            raise ArgumentError(f"--pin is given twice for {name!r}")
        pins[name] = placement
    return pins


def _call(compiled: Compiled, ready: Ready, title: str) -> dict[str, Array]:
    with display.progress() as stage:
        stage(title)
        results = compiled.call(*ready.inputs)
    names = ready.source.result_names or [f"result{index}" for index in range(len(results))]
    return dict(zip(names, results, strict=True))


def run_model(request: Request, backend: str, output: Path | None) -> None:
    if output:
        check_destination(output)
    ready = prepare(request, backend, output)
    results = _call(ready.compiled, ready, "running")
    if output:
        write_archive(output, results)
        display.note(f"wrote {output}")
    display.table([(name, str(TensorType.of(array)), _preview(array)) for name, array in results.items()])


def _preview(array: Array) -> str:
    values = np.ravel(array)
    return " ".join(map(str, values[:_VALUES_SHOWN])) + (" ..." if values.size > _VALUES_SHOWN else "")


def bench_model(request: Request, backend: str, seconds: float) -> None:
    ready = prepare(request, backend)
    # No spinner here: its thread would take the GIL during the calls.
    first = _time_calls(ready.compiled.call, ready.inputs, 1)
    batch = max(1, int(_SAMPLE_SECONDS / _time_calls(ready.compiled.call, ready.inputs, 1)))
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < _LEAST_SAMPLES or time.perf_counter() < deadline:
        samples.append(_time_calls(ready.compiled.call, ready.inputs, batch))
    display.table(
        [
            ("read", display.duration(ready.read_seconds)),
            ("compile", display.duration(ready.compile_seconds)),
            ("first call", display.duration(first)),
            ("median call", display.duration(statistics.median(samples))),
            ("fastest call", display.duration(min(samples))),
            ("calls", f"{len(samples) * batch:,}"),
            ("threads", f"up to {ready.threads}"),
            ("scratch", f"{ready.compiled.scratch_bytes:,} bytes"),
        ]
    )


def _time_calls(call: Callable[..., object], inputs: Sequence[Array], count: int) -> float:
    """Seconds a call."""
    start = time.perf_counter()
    for _ in range(count):
        call(*inputs)
    return (time.perf_counter() - start) / count


def verify_model(request: Request, backend: str, tolerance: float | None) -> bool:
    ready = prepare(request, backend)
    # `build` fixes the seed, so that a program that draws random numbers gets the same ones in both.
    compiled = build(ready.graph, ready.variant.settings) if ready.variant.pure else ready.compiled
    actual = _call(compiled, ready, "running")
    reference = build(ready.graph, check_settings((), backend="reference", threads=1))
    expected = _call(reference, ready, "running the reference evaluator")
    tolerance = default_tolerance(ready.graph) if tolerance is None else tolerance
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
    return agreeing == len(verdicts)


# What `explain` does.


def explain_model(
    request: Request,
    backend: str,
    kernels: Sequence[str],
    everything: bool,
    assembly: bool,
    output: Path | None,
) -> None:
    numbers = [_number(name) for name in kernels]
    if output:
        _check_page(output)
    ready = prepare(request, backend, output)
    with display.progress() as stage:
        variant = replace(ready.variant, settings=ready.variant.settings.with_options(progress=stage))
        report = Report(variant, ready.source.origins, ready.inputs)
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


def _check_page(output: Path) -> None:
    """Before the work, so that a mistake in the name costs no time."""
    try:
        check_destination(output)
    except ArgumentError as error:
        raise ArgumentError(error.problem) from None  # Its advice is about archives.


# The `test-backend` command.


def run_kit(backend: str, match: str, verbose: bool) -> bool:
    counts = Counter(dict.fromkeys(("right", "unsupported", "wrong", "error"), 0))
    for outcome in check_backend(backend, match):
        counts[outcome.verdict] += 1
        if outcome.verdict != "right" and (verbose or outcome.verdict != "unsupported"):
            click.echo(printable(f"{outcome.verdict} {outcome.name}: {outcome.detail}"[:300]))
    click.echo(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return counts["right"] > 0 and counts["wrong"] + counts["error"] == 0
