"""If-conversion: a step runs all its branches, each under a mask, so that lanes can take different ones.

    if c { x = update x, u, i }      ->      x = update x, (select c, u, x[i]), i

Under a mask that is false an update changes nothing, an Assert holds, and a While takes no step. All else is
computed and then selected away, which is safe since no op traps.
"""

from collections.abc import Sequence
from typing import Final

from tensorweld.analysis.dependence import SerialError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.ops.elementwise import instructions
from tensorweld.ir.types import DType
from tensorweld.passes.simplify import simplify

# Instructions in a branch that may be rare. Up to here, lanes repay running it at every step.
_CHEAP_BRANCH: Final = 32
_LANES_GAIN: Final = 2  # And so many more for each instruction that every step runs.


def without_branches(body: Graph) -> Graph:
    """Raises SerialError if that might cost more than lanes would save."""
    if not any(isinstance(node.op, ops.Case) for node in body.all_nodes()):
        return body
    b = Builder()
    return simplify(b.finish(_masked(b, body, [b.parameter(type) for type in body.parameter_types], None)))


def arithmetic(graph: Graph, only_floats: bool = False) -> int:
    """Roughly the instructions that one run takes, outside its regions."""
    return sum(
        instructions(node.op, node.results[0].dtype) * node.results[0].type.typical.size
        for node in graph.nodes
        if isinstance(node.op, ops.Elementwise) and (node.results[0].dtype.is_float or not only_floats)
    )


def _masked(b: Builder, graph: Graph, arguments: Sequence[Value], mask: Value | None) -> list[Value]:
    copies = dict(zip(graph.parameters, arguments, strict=True))
    for node in graph.nodes:
        b.where, operands = node.where, [copies[x] for x in node.operands]
        results: Sequence[Value]
        if isinstance(node.op, ops.Case):
            _check_cheap(node, graph)
            results = _all_branches(b, node, operands, mask)
        elif isinstance(node.op, ops.Loop):
            results = _masked_loop(b, node, operands, mask)
        else:
            results = b.node(node.op, _masked_operands(b, node, operands, mask), node.regions)
        copies.update(zip(node.results, results, strict=True))
    return [copies[x] for x in graph.results]


def _masked_operands(b: Builder, node: Node, operands: list[Value], mask: Value | None) -> list[Value]:
    if mask and isinstance(node.op, ops.Assert):
        operands[1] = b.apply(Fn.OR, operands[1], b.apply(Fn.NOT, mask))
    elif mask and isinstance(node.op, ops.DynamicUpdateSlice):
        x, update, *starts = operands
        operands[1] = select(b, mask, update, b.add(ops.DynamicSlice(update.shape), x, *starts))
    return operands


def select(b: Builder, condition: Value, yes: Value, no: Value) -> Value:
    """The condition runs along the first axes."""
    spread = b.broadcast(condition, yes.shape, tuple(range(condition.rank)))
    return yes if yes is no else b.add(ops.Select(), spread, yes, no)


def _masked_loop(b: Builder, node: Node, operands: list[Value], mask: Value | None) -> Sequence[Value]:
    regions = list(map(without_branches, node.regions))
    if mask is None:
        return b.node(node.op, operands, regions)
    if isinstance(node.op, ops.For):
        raise SerialError("it has a loop in a branch")
    (test, body), types = regions, [x.type for x in (*operands, mask)]
    regions = [
        b.region(types, lambda b, *xs: [b.apply(Fn.AND, xs[-1], *b.inline(test, xs[:-1]))]),
        b.region(types, lambda b, *xs: b.inline(body, xs[:-1])),
    ]
    return b.node(node.op, [*operands, mask], regions)


def _all_branches(b: Builder, case: Node, operands: list[Value], mask: Value | None) -> list[Value]:
    """An array that the branches update passes through each in turn. Other results are selected."""
    if isinstance(case.op, ops.WithSize) or len(case.regions) != 2:
        raise SerialError("it has a size that changes from step to step, or many branches")
    (index, *arguments), threaded = operands, _threaded(case)
    is_flag = isinstance(index.op, ops.Convert) and index.operands[0].dtype is DType.BOOL
    flag = index.operands[0] if is_flag else b.add(ops.Compare(Direction.NE), index, b.full(0, index.dtype))
    outcomes = []
    for branch, taken in zip(case.regions, (b.apply(Fn.NOT, flag), flag), strict=True):
        outcomes.append(_masked(b, branch, arguments, b.apply(Fn.AND, mask, taken) if mask else taken))
        for result, parameter in threaded.items():
            arguments[parameter] = outcomes[-1][result]
    pairs = enumerate(zip(*outcomes, strict=True))
    return [yes if at in threaded else select(b, flag, yes, no) for at, (no, yes) in pairs]


def _threaded(case: Node) -> dict[int, int]:
    """For each result that every branch makes from one parameter by masked ops alone, that parameter."""
    found: dict[int, int] = {}
    for at, result in enumerate(case.results):
        source, *others = (_source(branch, branch.results[at]) for branch in case.regions)
        if source is None or source in found.values() or any(other != source for other in others):
            continue
        if case.operands[source + 1].type == result.type:
            found[at] = source
    return found


def _source(region: Graph, x: Value) -> int | None:
    while node := x.node:
        if isinstance(node.op, ops.DynamicUpdateSlice | ops.Reshape | ops.Assert):
            x = node.operands[0]
        elif isinstance(node.op, ops.Case) and x.index in (threaded := _threaded(node)):
            x = node.operands[threaded[x.index] + 1]
        else:
            return None
    return region.parameters.index(x)


def _check_cheap(case: Node, around: Graph) -> None:
    costs, usual = [sum(map(arithmetic, branch.walk())) for branch in case.regions], _usual_branch(case)
    taken = min(costs) if usual is None or usual >= len(costs) else costs[usual]
    if sum(costs) - taken > _CHEAP_BRANCH + _LANES_GAIN * (arithmetic(around) + taken):
        raise SerialError("it has a long branch that may seldom be taken")


def _usual_branch(case: Node) -> int | None:
    """Two counters, as in `if i != j`, are seldom equal."""
    test = case.operands[0].operands[0] if isinstance(case.operands[0].op, ops.Convert) else case.operands[0]
    if isinstance(test.op, ops.Compare) and all(x.dtype.is_integer and not x.node for x in test.operands):
        return {Direction.EQ: 0, Direction.NE: 1}.get(test.op.direction)
    return None
