"""Rebuilds a graph node by node, letting a rule replace each one."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder, expand
from tensorweld.ir.graph import Graph, Node, Op, Value
from tensorweld.ir.types import Array

Rule: TypeAlias = Callable[[Builder, Node, list[Value], list[Graph]], Sequence[Value] | None]
EffectRule: TypeAlias = Callable[[Builder, Node, list[Value]], Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Calls `rule(builder, node, operands, regions)` for every node, those inside regions first.

    The operands and regions are already rewritten. The rule returns the values that replace the
    node's results, or None to keep it. What the rule builds is not offered to it again.
    """
    rewritten: dict[Graph, Graph] = {}
    for part in innermost_first(graph):
        rewritten[part] = _rewrite_one(part, rule, rewritten)
    return rewritten[graph]


def has_composites(graph: Graph) -> bool:
    return any(type(node.op) is ops.Composite for node in graph.all_nodes())


def expand_composites(graph: Graph) -> Graph:
    while has_composites(graph):  # One may be defined by others.
        graph = expand_ops(graph, ops.Composite)
    return graph


def expand_ops(graph: Graph, kind: type[Op]) -> Graph:
    """Writes the ops of one kind as StableHLO has them, for a back end that does not know that kind."""
    if not any(type(node.op) is kind for node in graph.all_nodes()):
        return graph
    return rewrite(graph, lambda b, node, *rest: expand(b, node.op, *rest) if type(node.op) is kind else None)


def copy_adding_effects(
    b: Builder, graph: Graph, arguments: Sequence[Value], rule: EffectRule
) -> list[Value]:
    """As `b.inline`, but `rule(builder, node, operands)` may replace a node with effects, at any depth.

    It returns None to keep the node, and then is offered those in its regions, if it is a loop or a Case.
    """
    copies = dict(zip(graph.parameters, arguments, strict=True))
    for node in graph.nodes:
        b.where, operands = node.where, [copies[x] for x in node.operands]
        results = rule(b, node, operands)
        if results is None and isinstance(node.op, ops.Loop | ops.Case):
            blocks = []
            for region in node.regions:
                inner = b.nested()
                own = [inner.parameter(type) for type in region.parameter_types]
                blocks.append(inner.block(copy_adding_effects(inner, region, own, rule)))
            results = b.control(node.op, operands, blocks, stops_at_failure=False)
        elif results is None:
            results = b.node(node.op, operands, node.regions)
        copies.update(zip(node.results, results, strict=True))
    return [copies[x] for x in graph.results]


def innermost_first(graph: Graph) -> list[Graph]:
    """The graph and all that are nested in it, each once and after its own regions."""
    done: dict[Graph, None] = {}
    pending = [(graph, False)]
    while pending:
        part, regions_done = pending.pop()
        if regions_done:
            done[part] = None
        elif part not in done:
            pending.append((part, True))
            pending.extend((region, False) for node in part.nodes for region in node.regions)
    return list(done)


def _rewrite_one(graph: Graph, rule: Rule, rewritten: dict[Graph, Graph]) -> Graph:
    """Reuses each node that nothing has changed for, and the graph itself if that is all of them."""
    b = Builder()
    b.parameters.extend(graph.parameters)
    replaced: dict[Value, Value] = {}
    for node in graph.nodes:
        b.where = node.where
        operands = [replaced.get(operand, operand) for operand in node.operands]
        regions = [rewritten[region] for region in node.regions]
        results = rule(b, node, operands, regions)
        if results is None:
            if tuple(operands) == node.operands and tuple(regions) == node.regions:
                b.nodes.append(node)
                continue
            results = b.node(node.op, operands, regions)
        _check_replacement(node, results)
        replaced.update(zip(node.results, results, strict=True))
    if not replaced and tuple(b.nodes) == graph.nodes:
        return graph
    return b.finish([replaced.get(result, result) for result in graph.results])


def _check_replacement(node: Node, results: Sequence[Value]) -> None:
    old, new = [value.type for value in node.results], [value.type for value in results]
    if old != new:
        raise InternalError(f"a rule replaced the results {old} of {type(node.op).__name__} with {new}")


def splat_constant(value: Value) -> ops.Constant | None:
    """The scalar of a canonical splat: a scalar Constant, or a Broadcast of one.

    Unlike `patterns.splat`, this never walks a chain of views.
    """
    node = value.node
    if node and isinstance(node.op, ops.Broadcast):
        node = node.operands[0].node
    return node.op if node and isinstance(node.op, ops.Constant) and not node.op.type.shape else None


def fill(b: Builder, scalar: Value, like: Value) -> Value:
    return b.broadcast(scalar, like.shape, ())


def full_like(b: Builder, number: complex | Array, like: Value) -> Value:
    return b.full(number, like.dtype, like.shape)
