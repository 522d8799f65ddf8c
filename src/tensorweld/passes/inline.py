"""Replaces every call with the nodes of its function.

%y = call @double(%x)      ->      %y = add %x, %x
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from tensorweld.errors import LimitError, Location
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.passes.rewrite import innermost_first

MOST_INLINED_NODES: Final = 1_000_000
DEEPEST_NESTING: Final = 128  # Later stages recurse into loops and branches.


def inline_calls(graph: Graph) -> Graph:
    parts = innermost_first(graph)
    _check_limits(parts)
    # A function is only ever expanded into its callers. Expanding each for itself too would be
    # quadratic in a chain of calls.
    kept = {r for part in parts for n in part.nodes if not isinstance(n.op, ops.Call) for r in n.regions}
    expanded: dict[Graph, Graph] = {}
    for part in parts:
        if part is graph or part in kept:
            has_calls = any(
                isinstance(node.op, ops.Call) or any(expanded[r] is not r for r in node.regions)
                for node in part.nodes
            )
            expanded[part] = _expand(part, expanded) if has_calls else part
    return expanded[graph]


def _check_limits(parts: Sequence[Graph]) -> None:
    """Functions that each call the next twice grow exponentially, so count before copying."""
    limit = MOST_INLINED_NODES + sum(len(part.nodes) for part in parts)
    sizes: dict[Graph, int] = {}
    depths: dict[Graph, int] = {}
    for part in parts:
        size, depth = len(part.nodes), 0
        for node in part.nodes:
            for region in node.regions:
                size += sizes[region]
                depth = max(depth, depths[region] + (not isinstance(node.op, ops.Call)))
                if size > limit:
                    problem = f"inlining the program's functions would add over {MOST_INLINED_NODES:,} ops"
                    raise LimitError(problem, where=node.where, fix="write the repeated calls as a loop")
                if depth > DEEPEST_NESTING:
                    problem = f"loops and branches are nested more than {DEEPEST_NESTING} deep"
                    raise LimitError(problem, where=node.where)
        sizes[part], depths[part] = size, depth


@dataclass(slots=True)
class _Frame:
    """A function that is being copied."""

    graph: Graph
    remaining: Iterator[Node]
    copies: dict[Value, Value]
    returns_to: Sequence[Value]
    where: Location | None


def _enter(graph: Graph, arguments: list[Value], results: Sequence[Value], where: Location | None) -> _Frame:
    copies = dict(zip(graph.parameters, arguments, strict=True))
    return _Frame(graph, iter(graph.nodes), copies, results, where)


def _expand(graph: Graph, expanded: dict[Graph, Graph]) -> Graph:
    b = Builder()
    stack = [_enter(graph, [b.parameter(type) for type in graph.parameter_types], (), None)]
    while True:
        frame = stack[-1]
        for node in frame.remaining:
            b.where = node.where or frame.where
            operands = [frame.copies[operand] for operand in node.operands]
            if isinstance(node.op, ops.Call):
                stack.append(_enter(node.regions[0], operands, node.results, b.where))
                break
            copies = b.node(node.op, operands, [expanded[region] for region in node.regions])
            frame.copies.update(zip(node.results, copies, strict=True))
        else:
            results = [frame.copies[result] for result in stack.pop().graph.results]
            if not stack:
                return b.finish(results)
            stack[-1].copies.update(zip(frame.returns_to, results, strict=True))
