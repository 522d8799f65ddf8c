"""Pins: marks the values that the user names, and checks afterwards that the plan obeyed the marks."""

import difflib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from tensorweld.errors import ArgumentError, Location, listed
from tensorweld.formats.source import GraphSource, Origin, Origins, Source
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Placement
from tensorweld.passes.rewrite import rewrite
from tensorweld.schedule.nest import storage
from tensorweld.schedule.plan import Control, Fusion, Plan, Stage

PLACEMENTS: Final = {each.value: each for each in (Placement.INLINE, Placement.STAGE, Placement.MATERIALISE)}


@dataclass(frozen=True, slots=True)
class Pin:
    """Applies to the values that the ops at `places` hand to the rest of the program."""

    name: str
    placement: Placement
    places: frozenset[Location]


def resolve_pins(pins: Sequence[tuple[str, str]], origins: Origins) -> list[Pin]:
    return [Pin(name, _placement(name, word), _places(name, origins.by_location)) for name, word in pins]


def _placement(name: str, word: object) -> Placement:
    if not isinstance(word, str) or word not in PLACEMENTS:
        raise ArgumentError(f"cannot pin {name!r} to {word!r}", fix=f"choose from {listed([*PLACEMENTS])}")
    return PLACEMENTS[word]


def _places(name: str, origins: Mapping[Location, Origin]) -> frozenset[Location]:
    """A label is a path, and any run of its parts names the op. The results of one op share its name."""
    value = name.partition("#")[0]
    places = [where for where, origin in origins.items() if origin.name == value]
    places = places or [
        where for where, origin in origins.items() if name and f"/{name}/" in f"/{origin.label}/"
    ]
    if not places:
        raise _unknown(name, list(origins.values()))
    return frozenset(places)


def _unknown(name: str, origins: Sequence[Origin]) -> ArgumentError:
    if several := [origin.name for origin in origins if origin.name.startswith(f"{name}:")]:
        return ArgumentError(f"several values are named {name!r}", fix=f"add the line: {listed(several)}")
    labels = {origin.label for origin in origins}
    known = {origin.name for origin in origins} | labels | {part for x in labels for part in x.split("/")}
    close = sorted(each for each in known if each.endswith((f"%{name}", f"/{name}")))[:3]
    close = close or difflib.get_close_matches(name, known - {""})
    fix = f"did you mean {' or '.join(map(repr, close))}?" if close else "explain shows the names"
    if not close and not any(labels) and "%" not in name:
        fix += "; this text records no exporter's names, so in JAX use `as_text(debug_info=True)`"
    return ArgumentError(f"the program computes no value named {name!r}", fix=fix)


def place_pins(source: Source, pins: Sequence[tuple[str, str]]) -> Source:
    """Takes a program from a front end, whose nodes still have the locations of the ops they came from."""
    graph = source.graph()
    marks: dict[Value, list[Pin]] = defaultdict(list)
    for pin in resolve_pins(pins, source.origins):
        for value in dict.fromkeys(_handed_on(graph, pin.places)):
            marks[value].append(pin)

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if marks.keys().isdisjoint(node.results):
            return None
        results = list(b.node(node.op, operands, regions))
        for index, value in enumerate(node.results):
            for pin in marks.get(value, ()):
                results[index] = b.add(ops.Pin(pin.placement, pin.name), results[index])
        return results

    return GraphSource(rewrite(graph, rule) if marks else graph, source.names, source.origins)


def _handed_on(graph: Graph, places: frozenset[Location]) -> Iterator[Value]:
    """Leaves out the scalar bodies of reductions and the like, and whatever is nested in a named op."""
    seen, pending = {graph}, [graph]
    while pending:
        part = pending.pop()
        others = [node for node in part.nodes if node.where not in places]
        used = [*part.results, *(x for node in others for x in node.operands)]
        yield from (x for x in used if x.node and x.node.where in places)
        for node in others:
            if isinstance(node.op, ops.Loop | ops.Case | ops.Call):
                pending += [region for region in node.regions if region not in seen]
                seen.update(node.regions)


def broken_pins(plan: object, pins: Sequence[tuple[str, str]]) -> list[str]:
    """A sentence for each pin that the plan does not obey. What any other stage made gives none."""
    if not isinstance(plan, Plan):
        return []
    reasons: dict[str, list[str]] = defaultdict(list)
    for part in _plans(plan):
        for name, reason in _outcomes(part):
            reasons[name].append(reason)
    gone = "it was optimised away or folded into a constant, or is inside a reduction, scatter or sort"
    verdicts = ((name, word, next(filter(None, reasons.get(name, [gone])), "")) for name, word in pins)
    return [f"cannot {word} {name!r}: {reason}" for name, word, reason in verdicts if reason]


def _plans(plan: Plan) -> Iterator[Plan]:
    yield plan
    for step in plan.steps:
        for region in step.regions if isinstance(step, Control) else ():
            yield from _plans(region)


def _outcomes(plan: Plan) -> Iterator[tuple[str, str]]:
    """The name of each pin outside the plan's loops and branches, and why it is not obeyed, if so."""
    fusions = (step for step in plan.steps if isinstance(step, Fusion))
    stages = {x: stage for fusion in fusions for stage in fusion.stages for x in stage.nest.results}
    pinned: dict[Value, list[ops.Pin]] = defaultdict(list)
    for node in plan.graph.nodes:
        if isinstance(node.op, ops.Pin):
            pinned[storage(node.operands[0])].append(node.op)
    for value, marks in pinned.items():
        for mark in filter(lambda mark: mark.name, marks):
            reason = _why_not(mark.placement, value, stages.get(value))
            if reason and marks[-1].placement is not mark.placement:
                other = marks[-1].name
                reason = f"it is also pinned as {other!r}" if other else "its readers need it stored"
            yield mark.name, reason


def _why_not(placement: Placement, value: Value, stage: Stage | None) -> str:
    if value.node is None or isinstance(
        value.op, ops.Constant | ops.Loop | ops.Case | ops.Effect | ops.Composite
    ):
        reason = (
            "it is in memory already, as an input, a constant, or a value from or outside a loop or branch"
        )
        return "" if placement is Placement.MATERIALISE else reason
    if stage is None:
        return "" if placement is Placement.INLINE else "no kernel reads it"
    if placement is Placement.INLINE:
        return stage.nest.why_stored
    if placement is Placement.STAGE and stage.staged is None:
        return stage.nest.why_cut or "it is needed again after its first reader's kernel"
    return "it was staged" if placement is Placement.MATERIALISE and stage.staged is not None else ""
