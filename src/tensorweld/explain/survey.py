"""Gathers the findings: generates the program again, runs it, and sets each kernel against its roof."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from tensorweld.backends.cpu.compiler import Generated, needs_of
from tensorweld.backends.cpu.sharing import choose_shared
from tensorweld.codegen import statements as s
from tensorweld.driver.compile import Specialisation
from tensorweld.errors import Location
from tensorweld.explain import roofline
from tensorweld.explain.findings import Findings, Lifetime, Line, Roof, StageFacts, Step
from tensorweld.explain.profile import Event, Profile, events, measure
from tensorweld.formats.source import Origin, Origins
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value, substituted
from tensorweld.ir.sizes import substitute
from tensorweld.ir.types import Array
from tensorweld.passes.rewrite import innermost_first
from tensorweld.runtime.options import Options
from tensorweld.runtime.sizing import Values
from tensorweld.schedule.actions import Action, Branch, Loop, Move, Perform, Run, Slot
from tensorweld.schedule.buffer import Space
from tensorweld.schedule.nest import Literal, Nest, Read, storage
from tensorweld.schedule.plan import Fusion, Plan, Stage
from tensorweld.schedule.printer import op_name, tile_text
from tensorweld.target import host_target

_ARRANGED = "its reader wants it laid out in another order"
_KEPT_WHOLE = "the compiler wants it whole in memory"

_TYPES_SHOWN = 6


@dataclass(frozen=True, slots=True)
class TimelineEntry:
    action: Run | Move | Perform
    inside: tuple[str, ...]
    sources: tuple[int, ...]
    copied: str  # What a move moves.


class Timeline:
    """A program's actions in one row, with what each reads and how long buffers live.

    `entries` match the program's launches and copies, one for one. `describe` names a value.
    """

    def __init__(self, actions: Sequence[Action], describe: Callable[[Value], str]) -> None:
        self.entries: list[TimelineEntry] = []
        self._holds: dict[Slot, str] = {}
        self._describe = describe
        self._writers: dict[Slot, set[int]] = {}
        self._lifetimes: dict[Slot, Lifetime] = {}
        self._loops = self._branches = 0
        self._walk(actions, ())

    @property
    def lifetimes(self) -> tuple[Lifetime, ...]:
        return tuple(self._lifetimes.values())

    def _walk(self, actions: Sequence[Action], inside: tuple[str, ...]) -> None:
        for action in actions:
            match action:
                case Run(fusion, slots):
                    updated = fusion.stages[-1].nest.results if fusion.stages[-1].nest.targets else ()
                    written = {slots[value].root: self._describe(value) for value in fusion.results}
                    self._add(action, inside, [slots[x].root for x in fusion.reads + updated], written)
                case Move(source, destination) if source.nbytes != 0:
                    held = self._holds.get(source.root) or _outside(source)
                    self._add(action, inside, [source.root], {destination.root: held})
                case Perform(node, operands, results) if isinstance(node.op, ops.Procedural):
                    written = {
                        slot.root: self._describe(x) for slot, x in zip(results, node.results, strict=True)
                    }
                    self._add(action, inside, [x.root for x in (*operands, results[0])], written)
                case Loop():
                    self._loop(action, inside)
                case Branch():
                    self._branch(action, inside)

    def _add(
        self,
        action: Run | Move | Perform,
        inside: tuple[str, ...],
        read: list[Slot],
        written: dict[Slot, str],
    ) -> None:
        now = len(self.entries)
        sources = {writer for slot in read for writer in self._writers.get(slot, ())}
        self.entries.append(
            TimelineEntry(action, inside, tuple(sorted(sources)), next(iter(written.values()), ""))
        )
        self._holds |= written
        self._writers |= {slot: {now} for slot in written}
        for slot in (*read, *written):
            if slot.buffer.space is Space.ARENA:
                born = Lifetime(slot.buffer.at, slot.nbytes, now, now, self._holds.get(slot, ""))
                self._lifetimes[slot] = replace(self._lifetimes.get(slot, born), last=now)

    def _loop(self, loop: Loop, inside: tuple[str, ...]) -> None:
        """What a loop uses from before it must last until its end."""
        start = len(self.entries)
        self._loops += 1
        self._walk([*loop.condition, *loop.body], (*inside, f"loop {self._loops}"))
        for slot, life in self._lifetimes.items():
            if life.first < start <= life.last:
                self._lifetimes[slot] = replace(life, last=len(self.entries) - 1)

    def _branch(self, branch: Branch, inside: tuple[str, ...]) -> None:
        self._branches += 1
        name, before = f"branch {self._branches}", self._writers
        after: dict[Slot, set[int]] = {}
        for number, actions in enumerate(branch.branches):
            self._writers = dict(before)
            self._walk(actions, (*inside, f"case {number} of {name}"))
            for slot, writers in self._writers.items():
                after[slot] = after.get(slot, set()) | writers
        self._writers = after


def _outside(slot: Slot) -> str:
    buffer = slot.buffer
    return f"input {buffer.at}" if buffer.space is Space.INPUT else "a constant"


class Namer:
    """Describes the plan's values and stages in the terms of the user's text."""

    def __init__(self, plan: Plan, origins: Origins) -> None:
        self._origins = origins.by_location
        self._pins = {
            storage(node.operands[0]): node.op
            for node in plan.graph.all_nodes()
            if isinstance(node.op, ops.Pin)
        }
        # A value that was hoisted out of a loop has left its pin inside.
        for part in innermost_first(plan.graph):
            for loop in (node for node in part.nodes if isinstance(node.op, ops.Loop)):
                pairs = zip(loop.regions[-1].parameters, loop.operands, strict=True)
                self._pins |= {storage(outer): self._pins[x] for x, outer in pairs if x in self._pins}

    def _origin(self, node: Node) -> Origin:
        return (node.where and self._origins.get(node.where)) or Origin("", op_name(node.op), "", "")

    def _is_rearranged(self, value: Value) -> bool:
        """Whether it is an operand that was packed or transposed for the op whose location it has."""
        return value in self._pins and self._pins[value].placement is ops.Placement.STORE

    def _reason(self, value: Value, why: str) -> str:
        """The planner does not tell the compiler's own pins from the user's, which have names."""
        if value not in self._pins or "pinned" not in why:
            return why
        if self._is_rearranged(value):
            return _ARRANGED
        return "it is pinned" if self._pins[value].name else _KEPT_WHOLE

    def describe(self, value: Value) -> str:
        assert value.node is not None
        origin = self._origin(value.node)
        name = f"{origin.name} {origin.op}".strip()
        return f"{name}{' (operand)' if self._is_rearranged(value) else ''} {value.type}"

    def stage(self, stage: Stage) -> StageFacts:
        nest, value = stage.nest, stage.nest.results[0]
        origin = self._origin(nest.node)
        inlined = (line.origin.name for line in self._lines(_places(nest)) if line.where != nest.node.where)
        return StageFacts(
            staged=stage.staged is not None,
            name=origin.name,
            what=f"{origin.op} (operand)" if self._is_rearranged(value) else origin.op,
            type=", ".join(str(result.type) for result in nest.results),
            label=origin.label,
            tile=tile_text(stage),
            lanes=nest.lanes,
            inlined=tuple(inlined),
            why_stored=self._reason(value, nest.why_stored),
            why_cut=self._reason(value, nest.why_cut) if stage.staged is None else "",
        )

    def lines(self, fusion: Fusion) -> tuple[Line, ...]:
        return self._lines(where for stage in fusion.stages for where in _places(stage.nest))

    def _lines(self, places: Iterable[Location]) -> tuple[Line, ...]:
        known = sorted(
            {x for x in places if x in self._origins}, key=lambda where: (where.line, where.column)
        )
        return tuple(Line(where, self._origins[where]) for where in known)


def _places(nest: Nest) -> list[Location]:
    nodes = [
        nest.node,
        *(term.value.node for term in nest.terms if not isinstance(term.form, Read | Literal)),
    ]
    return [node.where for node in nodes if node and node.where]


def survey(
    compiled: Specialisation, generated: Generated, origins: Origins, arrays: Sequence[Array]
) -> Findings:
    options, namer = compiled.options, Namer(generated.plan, origins)
    options.progress("timing the kernels")
    profile = measure(compiled, generated, arrays)
    options.progress("measuring this machine")
    timeline = Timeline(generated.layout.actions, namer.describe)
    listed = list(events(generated.code.body))
    return Findings(
        title=title_of(origins),
        signature=signature_text(compiled.graph),
        processor=host_target().cpu,
        threads=options.threads,
        schedule=schedule_text(compiled.options),
        peak=roofline.peak_flops(options.threads),
        serial_peak=roofline.peak_flops(1),
        seconds=profile.seconds,
        rest_seconds=profile.rest_seconds,
        rounds=profile.rounds,
        scratch_bytes=substitute(needs_of(generated).scratch_bytes(generated.threads), profile.sizes)
        if options.binding
        else compiled.scratch_bytes,
        arena_bytes=substitute(generated.layout.arena_bytes, profile.sizes),
        steps=tuple(_steps(timeline, listed, profile, namer, generated.threads)),
        lifetimes=substituted(timeline.lifetimes, profile.sizes),
        notes=compiled.notes,
        loops=tuple(dict.fromkeys(_loop_notes(generated, options))),
    )


def _loop_notes(generated: Generated, options: Options) -> Iterator[str]:
    for node, choice in choose_shared(generated.layout.actions).items():
        name = (
            f"the loop at {os.path.basename(node.where.file)}:{node.where.line}" if node.where else "a loop"
        )
        if isinstance(choice, str):
            yield f"{name} stays on one thread, because {choice}"
        elif options.memory_limit is not None:
            yield f"{name} stays on one thread, because there is a memory limit"
        else:
            yield f"threads share the steps of {name}, but its kernels are timed on one"


def _steps(
    timeline: Timeline, listed: Sequence[Event], profile: Profile, namer: Namer, most_threads: int
) -> Iterator[Step]:
    steps, sizes = untimed_steps(timeline, namer), profile.sizes
    for step, entry, event, timing in zip(steps, timeline.entries, listed, profile.timings, strict=True):
        kernel = event.kernel if isinstance(event, s.Launch) else None
        is_shared = kernel and kernel.parallel and substitute(kernel.shares_if, sizes) >= 0
        threads = min(most_threads, max(1, substitute(kernel.tasks, sizes))) if kernel and is_shared else 1
        yield replace(
            step,
            threads=threads,
            tiles=substitute(step.tiles, sizes),
            local_bytes=threads * substitute(kernel.local_bytes, sizes) if kernel else 0,
            calls=timing.calls,
            seconds=timing.seconds,
            roof=None
            if timing.seconds is None
            else _roof(*work_of(entry.action, sizes), most_threads if threads > 1 else 1),
        )


def untimed_steps(timeline: Timeline, namer: Namer) -> Iterator[Step]:
    """What is known of each step on any machine, without running it."""
    kernels, copies = itertools.count(), itertools.count()
    for entry in timeline.entries:
        if isinstance(entry.action, Perform):
            title = f"{op_name(entry.action.node.op)} for {entry.copied}"
            yield Step(
                f"k{next(kernels)}", title, entry.inside, stages=(), lines=(), sources=entry.sources, tiles=1
            )
            continue
        fusion = entry.action.fusion if isinstance(entry.action, Run) else None
        yield Step(
            name=f"k{next(kernels)}" if fusion else f"c{next(copies)}",
            title=namer.describe(fusion.stages[-1].nest.results[0]) if fusion else f"copy of {entry.copied}",
            inside=entry.inside,
            stages=tuple(map(namer.stage, fusion.stages)) if fusion else (),
            lines=namer.lines(fusion) if fusion else (),
            sources=entry.sources,
            tiles=fusion.tasks if fusion else 1,
        )


def work_of(action: Run | Move | Perform, sizes: Values) -> tuple[float, int]:
    """Its operations, and the bytes that it reads and writes."""
    if isinstance(action, Run):
        return roofline.operations(action.fusion, sizes), roofline.traffic(action.fusion, sizes)
    if isinstance(action, Perform):
        return 0.0, sum(substitute(slot.nbytes, sizes) for slot in (*action.operands, *action.results))
    return 0.0, 2 * substitute(action.source.nbytes, sizes)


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


def schedule_text(options: Options) -> str:
    parts = ["autotuned"] if options.autotune else []
    parts += [f"{knob}={value:g}" for knob, value in asdict(options.tuning).items() if value != 1]
    parts += [f"{name}={placement}" for name, placement in options.pins]
    if options.memory_limit is not None:
        parts.append(f"memory_limit={options.memory_limit}")
    return ", ".join(parts)
