"""Gathers the findings for a GPU. Each kernel is timed by the device's own clock."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensorweld.backends.gpu.compiler import GpuCode
from tensorweld.driver.variant import Variant
from tensorweld.explain import gpu_peaks
from tensorweld.explain.findings import Findings, Roof, Step
from tensorweld.explain.naming import Namer
from tensorweld.explain.survey import schedule_text, signature_text, title_of, untimed_steps, work_of
from tensorweld.explain.timeline import Timeline
from tensorweld.frontends.origins import Origins
from tensorweld.ir.types import Array
from tensorweld.memory.actions import Run
from tensorweld.runtime.gpu.arrays import to_device
from tensorweld.runtime.gpu.device import Command
from tensorweld.runtime.gpu.program import LoadedProgram
from tensorweld.runtime.gpu.script import Launch

_ROUNDS = 3


def survey(variant: Variant, code: GpuCode, origins: Origins, arrays: Sequence[Array]) -> Findings:
    program, namer = variant.compiled.call, Namer(code.plan, origins)
    assert isinstance(program, LoadedProgram)
    variant.settings.options.progress("timing the kernels")
    # From the host, so that every round starts from the same values even if arguments are donated.
    rounds = [program.profile(*arrays) for _ in range(_ROUNDS)]
    times = {command: min((each[command] for each in rounds), key=sum) for command in rounds[0]}
    timeline, device = Timeline(code.layout.actions, namer.describe), program.device
    return Findings(
        title=title_of(origins),
        signature=signature_text(variant.graph),
        processor=f"{device.name} ({device.gpu.dialect})",
        threads=0,
        schedule=schedule_text(variant.settings),
        peak=gpu_peaks.peak_flops(device),
        serial_peak=gpu_peaks.peak_flops(device),
        seconds=min(_time(program, arrays) for _ in range(_ROUNDS)),
        rest_seconds=0,
        rounds=_ROUNDS,
        scratch_bytes=variant.compiled.scratch_bytes,
        arena_bytes=code.script.arena_bytes,
        steps=tuple(_steps(timeline, code, program, times, namer)),
        lifetimes=timeline.lifetimes,
    )


def _time(program: LoadedProgram, arrays: Sequence[Array]) -> float:
    """With the arguments already on the device."""
    placed = [to_device(x, program.device.gpu.dialect) for x in arrays]
    start = time.perf_counter()
    program(*placed)
    with program.device.active():
        program.device.wait()
    return time.perf_counter() - start


def _steps(
    timeline: Timeline,
    code: GpuCode,
    program: LoadedProgram,
    times: Mapping[Command, list[float]],
    namer: Namer,
) -> Iterator[Step]:
    rates = gpu_peaks.peak_flops(program.device), gpu_peaks.copy_bandwidth(program.device)
    written = [code.written.get(id(entry.action), ()) for entry in timeline.entries]
    alike = Counter(step for steps in written for step in steps)  # These cannot be told apart, and share.
    for known, entry, steps in zip(untimed_steps(timeline, namer), timeline.entries, written, strict=True):
        spent = [(times.get(program.command(step), []), alike[step]) for step in steps]
        function = steps[-1].function if steps and isinstance(steps[-1], Launch) else None
        yield replace(
            known,
            tiles=function.blocks if function else 1,
            threads=function.blocks * function.threads if function else 1,
            calls=-(-len(spent[-1][0]) // spent[-1][1]) if spent else 0,
            seconds=sum(sum(seconds) / count for seconds, count in spent),
            roof=Roof(*work_of(entry.action), *rates),
        )


def kernel_names(code: GpuCode) -> list[str | None]:
    """For `k0` and on. An empty kernel is never generated, nor is the test of a counted loop."""
    runs = (x.action for x in Timeline(code.layout.actions, str).entries if isinstance(x.action, Run))
    lasts = (code.written.get(id(run), [None])[-1] for run in runs)
    return [last.function.name if isinstance(last, Launch) else None for last in lasts]
