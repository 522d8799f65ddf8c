"""Gathers the findings: generates the program again, runs it, and sets each kernel against its roof."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from tensorweld.backends.cpu.backend import Generated
from tensorweld.driver.settings import Settings
from tensorweld.driver.variant import Variant
from tensorweld.explain import roofline, work
from tensorweld.explain.findings import Findings, Roof, Step
from tensorweld.explain.naming import Namer
from tensorweld.explain.profile import Event, Profile, events, measure
from tensorweld.explain.timeline import Timeline
from tensorweld.frontends.origins import Origins
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import Array
from tensorweld.kernels.loops import statements as s
from tensorweld.memory.actions import Move, Run
from tensorweld.plan.printer import task_count
from tensorweld.target.host import host_target

_TYPES_SHOWN = 6


def survey(variant: Variant, generated: Generated, origins: Origins, arrays: Sequence[Array]) -> Findings:
    options, namer = variant.settings.options, Namer(generated.plan, origins)
    options.progress("timing the kernels")
    profile = measure(variant.graph, generated, variant.compiled.call, arrays)
    options.progress("measuring this machine")
    timeline = Timeline(generated.layout.actions, namer.describe)
    listed = list(events(generated.code.body))
    return Findings(
        title=title_of(origins),
        signature=signature_text(variant.graph),
        processor=host_target().cpu,
        threads=options.threads,
        schedule=schedule_text(variant.settings),
        peak=roofline.peak_flops(options.threads),
        serial_peak=roofline.peak_flops(1),
        seconds=profile.seconds,
        rest_seconds=profile.rest_seconds,
        rounds=profile.rounds,
        scratch_bytes=variant.compiled.scratch_bytes,
        arena_bytes=generated.layout.arena_bytes,
        steps=tuple(_steps(timeline, listed, profile, namer, generated.threads)),
        lifetimes=timeline.lifetimes,
    )


def _steps(
    timeline: Timeline, listed: Sequence[Event], profile: Profile, namer: Namer, most_threads: int
) -> Iterator[Step]:
    steps = untimed_steps(timeline, namer)
    for step, entry, event, timing in zip(steps, timeline.entries, listed, profile.timings, strict=True):
        kernel = event.kernel if isinstance(event, s.Launch) else None
        threads = min(most_threads, kernel.tasks) if kernel and kernel.parallel else 1
        yield replace(
            step,
            threads=threads,
            local_bytes=threads * kernel.local_bytes if kernel else 0,
            calls=timing.calls,
            seconds=timing.seconds,
            roof=None
            if timing.seconds is None
            else _roof(*work_of(entry.action), most_threads if threads > 1 else 1),
        )


def untimed_steps(timeline: Timeline, namer: Namer) -> Iterator[Step]:
    """What is known of each step on any machine, without running it."""
    kernels, copies = itertools.count(), itertools.count()
    for entry in timeline.entries:
        fusion = entry.action.fusion if isinstance(entry.action, Run) else None
        yield Step(
            name=f"k{next(kernels)}" if fusion else f"c{next(copies)}",
            title=namer.describe(fusion.stages[-1].nest.results[0]) if fusion else f"copy of {entry.copied}",
            inside=entry.inside,
            stages=tuple(map(namer.stage, fusion.stages)) if fusion else (),
            lines=namer.lines(fusion) if fusion else (),
            sources=entry.sources,
            tiles=task_count(fusion) if fusion else 1,
        )


def work_of(action: Run | Move) -> tuple[float, int]:
    """Its operations, and the bytes that it reads and writes."""
    if isinstance(action, Run):
        return work.operations(action.fusion), work.traffic(action.fusion)
    return 0.0, 2 * action.source.nbytes


def _roof(operations: float, traffic: int, threads: int) -> Roof:
    return Roof(operations, traffic, roofline.peak_flops(threads), roofline.bandwidth(traffic, threads))


def title_of(origins: Origins) -> str:
    return os.path.basename(next((where.file for where in origins.by_location), "program"))


def signature_text(graph: Graph) -> str:
    sides = []
    for types in graph.parameter_types, graph.result_types:
        more = [f"and {len(types) - _TYPES_SHOWN} more"] if len(types) > _TYPES_SHOWN else []
        sides.append(f"({', '.join([*map(str, types[:_TYPES_SHOWN]), *more])})")
    return " -> ".join(sides)


def schedule_text(settings: Settings) -> str:
    parts = ["autotuned"] if settings.autotune else []
    parts += [f"{knob}={value:g}" for knob, value in asdict(settings.options.tuning).items() if value != 1]
    parts += [f"{pin.name}={pin.placement.value}" for pin in settings.pins]
    if settings.options.memory_limit is not None:
        parts.append(f"memory_limit={settings.options.memory_limit}")
    return ", ".join(parts)
