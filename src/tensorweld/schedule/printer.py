"""Prints a plan, and where its buffers live, for people to read. Nothing parses it.

kernel 0: 64 tiles, on threads
  stage v1: f32[2048] = reduce reduce
    loops 32x1000 of 2048x1000, 8 lanes
    reads v0
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tensorweld.ir import ops
from tensorweld.ir.graph import Op, Value
from tensorweld.ir.sizes import estimate
from tensorweld.schedule.actions import Action, Advance, Branch, Loop, Move, Perform, Run, Slot
from tensorweld.schedule.arena import Layout
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.schedule.nest import Combine, Compute, Pattern
from tensorweld.schedule.plan import Control, Fusion, Plan, Stage, tile_count


def print_plan(plan: Plan, *, notes: bool = True) -> str:
    """Without `notes` (estimates, reasons and source lines), only different schedules print differently."""
    return "".join(f"{line}\n" for line in _PlanPrinter(notes).plan(plan, ""))


def print_layout(layout: Layout) -> str:
    printer = _BufferPrinter()
    actions = list(printer.actions(layout.actions, ""))
    weights = sum(weight.type.nbytes for weight in layout.weights)
    lines = [f"arena: {layout.arena_bytes:,} bytes", f"weights: {weights:,} bytes", ""]
    lines.append("// Two slots share bytes only if their ticks do not overlap.")
    for slot, name in printer.names.items():
        ticks = f", ticks {slot.first} to {slot.last}" if slot.buffer.space is Space.ARENA else ""
        lines.append(f"{name}: {slot.nbytes:,} bytes at {buffer_name(slot.buffer)}{ticks}")
    return "\n".join([*lines, "", *actions, ""])


def op_name(op: Op | None) -> str:
    if isinstance(op, ops.CustomCall):
        return op.target
    if isinstance(op, ops.Composite):
        return op.name
    return op.fn.spelling if isinstance(op, ops.Apply) else type(op).__name__.lower()


def tile_text(stage: Stage) -> str:
    """The lengths of the stage's loops in one tile, and in all if that differs. At typical sizes."""
    nest = stage.nest
    # A product's last loop only picks the column within a panel.
    loops = nest.variables[:-1] if nest.pattern is Pattern.MATMUL else nest.variables
    if nest.pattern is Pattern.SPARSE:
        loops = (*nest.outer, nest.inner[0])
    part = "x".join(str(estimate(stage.loops[var].extent)) for var in loops) or "1"
    whole = "x".join(str(var.typical) for var in loops) or "1"
    return whole if part == whole else f"{part} of {whole}"


class _PlanPrinter:
    def __init__(self, notes: bool) -> None:
        self._notes = notes
        self._names: dict[Value, str] = {}
        self._kernels = itertools.count()

    def _uses(self, values: Iterable[Value]) -> str:
        return ", ".join(
            f"constant {value.type}"
            if isinstance(value.op, ops.Constant)
            else self._names.setdefault(value, f"v{len(self._names)}")
            for value in values
        )

    def _declares(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self._uses([value])}: {value.type}" for value in values)

    def plan(self, plan: Plan, indent: str) -> Iterator[str]:
        yield f"{indent}takes {self._declares(plan.graph.parameters) or 'nothing'}"
        for step in plan.steps:
            yield from self._fusion(step, indent) if isinstance(step, Fusion) else self._control(step, indent)
        yield f"{indent}gives {self._uses(plan.results) or 'nothing'}"

    def _control(self, step: Control, indent: str) -> Iterator[str]:
        yield f"{indent}{self._declares(step.results)} = {op_name(step.node.op)} {self._uses(step.operands)}"
        names = ["condition", "body"][-len(step.regions) :] if isinstance(step.node.op, ops.Loop) else []
        for number, region in enumerate(step.regions):
            yield f"{indent}  {names[number] if names else f'branch {number}'}:"
            yield from self.plan(region, indent + "    ")

    def _fusion(self, fusion: Fusion, indent: str) -> Iterator[str]:
        tiles = "x".join(str(estimate(tile_count(tile))) for tile in fusion.tiles)
        facts = [f"{tiles} tiles" if tiles else "one tile", "on threads" if fusion.parallel else "serial"]
        if self._notes:
            facts.append(f"about {fusion.cycles:,.0f} cycles")
        yield f"{indent}kernel {next(self._kernels)}: {', '.join(facts)}"
        for stage in fusion.stages:
            yield from self._stage(fusion, stage, indent + "  ")

    def _stage(self, fusion: Fusion, stage: Stage, indent: str) -> Iterator[str]:
        nest = stage.nest
        place = "materialise" if stage.staged is None else "stage"
        what = f"{nest.pattern.name.lower()} {op_name(nest.node.op)}"
        yield f"{indent}{place} {self._declares(nest.results)} = {what}"
        follows = [
            f"loop {number} follows tile axis {axis}"
            for number, var in enumerate(nest.variables)
            for axis, tile in enumerate(fusion.tiles)
            if len(fusion.tiles) > 1 and tile in stage.loops[var].start.variables
        ]
        teams = [f"teams of {nest.team} threads"] if nest.team > 1 else []
        yield f"{indent}  loops {', '.join([tile_text(stage), f'{nest.lanes} lanes', *teams, *follows])}"
        formulas = (term for term in nest.terms if isinstance(term.form, Compute | Combine))
        if counts := Counter(op_name(term.value.op) for term in formulas):
            yield f"{indent}  computes {', '.join(f'{count} {name}' for name, count in counts.items())}"
        if read := dict.fromkeys([*(term.value for term in nest.reads), *nest.targets]):
            yield f"{indent}  reads {self._uses(read)}"
        if self._notes:
            notes = ("from", nest.node.where), ("stored:", nest.why_stored), ("cut:", nest.why_cut)
            yield from (f"{indent}  // {title} {note}" for title, note in notes if note)


def buffer_name(buffer: Buffer) -> str:
    is_offset = buffer.space in (Space.ARENA, Space.LOCAL)
    return f"{buffer.space.name.lower()}{'+' if is_offset else ''}{buffer.at}"


class _BufferPrinter:
    def __init__(self) -> None:
        self.names: dict[Slot, str] = {}
        self._kernels = itertools.count()

    def _slots(self, slots: Iterable[Slot]) -> str:
        names = [self.names.setdefault(slot.root, f"s{len(self.names)}") for slot in slots]
        return ", ".join(names) or "nothing"

    def actions(self, actions: Sequence[Action], indent: str) -> Iterator[str]:
        for action in actions:
            match action:
                case Run(fusion, slots):
                    reads = self._slots(slots[value] for value in fusion.reads)
                    writes = self._slots(slots[value] for value in fusion.results)
                    yield f"{indent}kernel {next(self._kernels)}: reads {reads}; writes {writes}"
                case Move(source, destination):
                    yield f"{indent}copy {self._slots([source])} to {self._slots([destination])}"
                case Advance(_, stop, counter, flag):
                    yield f"{indent}count {self._slots([counter])} up to {self._slots([stop])}"
                case Perform(node, operands, results):
                    reads, writes = self._slots(operands), self._slots(results)
                    yield f"{indent}{op_name(node.op)}: reads {reads}; writes {writes}"
                case Loop(_, condition, flag, body):
                    yield f"{indent}loop:"
                    yield from self.actions(condition, indent + "  ")
                    yield f"{indent}  leave unless {self._slots([flag])}"
                    yield from self.actions(body, indent + "  ")
                case Branch(_, index, branches):
                    for number, branch in enumerate(branches):
                        yield f"{indent}case {number} of {self._slots([index])}:"
                        yield from self.actions(branch, indent + "  ")
