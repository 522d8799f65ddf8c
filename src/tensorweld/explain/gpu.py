"""Times each kernel by a GPU's own clock, and sets it against the rates that the simplest kernels reach."""

import functools
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorweld.backends.gpu.compiler import GpuCode
from tensorweld.backends.gpu.kernels.context import GpuContext
from tensorweld.backends.gpu.render import render
from tensorweld.backends.gpu.runtime.arrays import to_device
from tensorweld.backends.gpu.runtime.device import Command, Device, Place
from tensorweld.backends.gpu.runtime.program import LoadedProgram
from tensorweld.backends.gpu.runtime.script import Function, Launch
from tensorweld.codegen.formula import multiply_add
from tensorweld.driver.compile import Specialisation
from tensorweld.explain.findings import Findings, Roof, Step
from tensorweld.explain.survey import (
    Namer,
    Timeline,
    schedule_text,
    signature_text,
    title_of,
    untimed_steps,
    work_of,
)
from tensorweld.formats.source import Origins
from tensorweld.ir.types import Array, DType
from tensorweld.schedule.actions import Run
from tensorweld.schedule.buffer import Buffer, Space

_COPIED_BYTES = 256 << 20  # Far more than a GPU's cache.
_BLOCKS_OF_A_PROCESSOR, _CHAINS, _STEPS = 16, 16, 2048
_ROUNDS, _PEAK_ROUNDS = 3, 5


@functools.cache
def copy_bandwidth(device: Device) -> float:
    """Bytes a second, read and written together."""
    nbytes = min(_COPIED_BYTES, device.memory_bytes // 32)
    return 2 * nbytes / _best(device, None, Command(None, (Place(0, 0), Place(1, 0)), nbytes), nbytes)


@functools.cache
def peak_flops(device: Device) -> float:
    """In float32, without tensor cores."""
    gpu, blocks = device.gpu, _BLOCKS_OF_A_PROCESSOR * device.gpu.processors
    ctx, count = GpuContext(gpu, gpu.usual_threads, blocks), blocks * gpu.usual_threads
    b, seed = ctx.b, ctx.thread.cast(DType.F32)
    totals = [b.variable(seed + float(k)) for k in range(_CHAINS)]
    for _ in ctx.count(_STEPS):
        for total in totals:
            b.set(total, multiply_add(b.get(total), 1.0 / (seed + 2.0), seed, DType.F32, ctx.target))
    b.store(
        Buffer(Space.PARAMETER, 0, 4 * count),
        ctx.block * gpu.usual_threads + ctx.thread,
        sum(map(b.get, totals), seed),
    )
    function = Function("peak", blocks, gpu.usual_threads, 0)
    module = device.build(render({"peak": ctx.grid(1, 0)}, gpu))
    with device.active():
        kernels = device.load(module, [function])
    return 2 * count * _CHAINS * _STEPS / _best(device, kernels, Command(function, (Place(0, 0),)), 4 * count)


def _best(device: Device, kernels: object, command: Command, nbytes: int) -> float:
    with device.active():
        buffers = [
            device.allocator.allocate(nbytes, "a measurement", is_reusable=False) for _ in command.places
        ]
        handles, run = [x.handle for x in buffers], device.prepare(kernels, [command], {})
        if command.function is None:  # Pages that were never written may all be one page of zeros.
            device.write(handles[0], np.ones(nbytes, np.uint8))
        return max(1e-9, min(run.timed(handles)[0] for _ in range(_PEAK_ROUNDS)))


def survey(compiled: Specialisation, code: GpuCode, origins: Origins, arrays: Sequence[Array]) -> Findings:
    program, namer = compiled.call, Namer(code.plan, origins)
    assert isinstance(program, LoadedProgram)
    compiled.options.progress("timing the kernels")
    # From the host, so that every round starts from the same values even if arguments are donated.
    rounds = [program.profile(*arrays) for _ in range(_ROUNDS)]
    times = {command: min((each[command] for each in rounds), key=sum) for command in rounds[0]}
    timeline, device = Timeline(code.layout.actions, namer.describe), program.device
    return Findings(
        title=title_of(origins),
        signature=signature_text(compiled.graph),
        processor=f"{device.name} ({device.gpu.dialect})",
        threads=0,
        schedule=schedule_text(compiled.options),
        notes=compiled.notes,
        peak=peak_flops(device),
        serial_peak=peak_flops(device),
        seconds=min(_time(program, arrays) for _ in range(_ROUNDS)),
        rest_seconds=0,
        rounds=_ROUNDS,
        scratch_bytes=compiled.scratch_bytes,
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
    rates = peak_flops(program.device), copy_bandwidth(program.device)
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
            roof=Roof(*work_of(entry.action, {}), *rates),
        )


def kernel_names(code: GpuCode) -> list[str | None]:
    """For `k0` and on. An empty kernel is never generated, nor is the test of a counted loop."""
    runs = (x.action for x in Timeline(code.layout.actions, str).entries if isinstance(x.action, Run))
    lasts = (code.written.get(id(run), [None])[-1] for run in runs)
    return [last.function.name if isinstance(last, Launch) else None for last in lasts]
