"""Prints a plan for people to read. Nothing parses it.

kernel 0: 64 tiles, on threads
  stage v1: f32[2048] = fold reduce
    loops 32x1000 of 2048x1000, 8 lanes
    reads v0
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from tensorweld.ir import ops
from tensorweld.ir.graph import Op, Value
from tensorweld.plan.nest import Combine, Compute, Pattern
from tensorweld.plan.steps import Control, Fusion, Plan, Stage


def print_plan(plan: Plan, *, notes: bool = True) -> str:
    """Without `notes` (estimates, reasons and source lines), only different schedules print differently."""
    return "".join(f"{line}\n" for line in _PlanPrinter(notes).plan(plan, ""))


def op_name(op: Op | None) -> str:
    return op.fn.spelling if isinstance(op, ops.Apply) else type(op).__name__.lower()


def task_count(fusion: Fusion) -> int:
    return math.prod(tile.extent for tile in fusion.tiles)


def tile_text(stage: Stage) -> str:
    """The lengths of the stage's loops in one tile, and in all if that differs."""
    nest = stage.nest
    # A product's last loop only picks the column within a panel.
    loops = nest.variables[:-1] if nest.pattern is Pattern.MATMUL else nest.variables
    if nest.pattern is Pattern.SPARSE:
        loops = (*nest.outer, nest.inner[0])
    part = "x".join(str(stage.loops[var].extent) for var in loops) or "1"
    whole = "x".join(str(var.extent) for var in loops) or "1"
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
        is_loop = isinstance(step.node.op, ops.While)
        for number, region in enumerate(step.regions):
            yield f"{indent}  {('condition', 'body')[number] if is_loop else f'branch {number}'}:"
            yield from self.plan(region, indent + "    ")

    def _fusion(self, fusion: Fusion, indent: str) -> Iterator[str]:
        tiles = "x".join(str(tile.extent) for tile in fusion.tiles)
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
