"""Describes the plan's values and stages in the terms of the user's text."""

from collections.abc import Iterable

from tensorweld.errors import Location
from tensorweld.explain.findings import Line, StageFacts
from tensorweld.frontends.origins import Origin, Origins
from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.passes.rewrite import innermost_first
from tensorweld.plan.nest import Literal, Nest, Read, storage
from tensorweld.plan.printer import op_name, tile_text
from tensorweld.plan.steps import Fusion, Plan, Stage

_ARRANGED = "its reader wants it laid out in another order"
_KEPT_WHOLE = "the compiler wants it whole in memory"


class Namer:
    def __init__(self, plan: Plan, origins: Origins) -> None:
        self._origins = origins.by_location
        self._pins = {
            storage(node.operands[0]): node.op
            for node in plan.graph.all_nodes()
            if isinstance(node.op, ops.Pin)
        }
        # A value that was hoisted out of a loop has left its pin inside.
        for part in innermost_first(plan.graph):
            for loop in (node for node in part.nodes if isinstance(node.op, ops.While)):
                pairs = zip(loop.regions[1].parameters, loop.operands, strict=True)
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
