"""Computes a product of a huge intermediate value a strip at a time, so that the value never exists whole.

    y = softmax(q @ k) @ v    ->    for rows in strips: y[rows] = softmax(q[rows] @ k) @ v

This is for attention whose rows are too long for shared memory. Each element is computed by the same ops
as before. The last strip may overlap the one before it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorweld.backends.gpu.target import Gpu
from tensorweld.ir import ops
from tensorweld.ir.axes import OperandAxes, operand_axes, resized
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import pick
from tensorweld.library.loops import loop, read_span, write_span
from tensorweld.library.tensor import Tensor
from tensorweld.passes.rewrite import rewrite

_Cut: TypeAlias = tuple[Value, int | None]  # A value, and the axis along which a strip of it is wanted.

_GROWTH = 4  # How many times larger than all that the products read and write the value has to be.
_ROWS_IN_A_BLOCK = 32
_CUTTABLE = ops.Elementwise, ops.Broadcast, ops.Transpose, ops.Reshape, ops.Reduce, ops.Iota


def compute_in_strips(graph: Graph, gpu: Gpu) -> Graph:
    users: defaultdict[Value, set[Node | None]] = defaultdict(set)
    for part in graph.walk():
        for node in part.nodes:
            for operand in node.operands:
                users[operand].add(node)
        for result in part.results:
            users[result].add(None)

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        for side in (0, 1) if isinstance(node.op, ops.Dot) else ():
            if _is_worth_cutting(node, side, users, gpu):
                return _in_strips(b, Node(node.op, operands, where=node.where), side, gpu)
        return None

    return rewrite(graph, rule)


def _is_worth_cutting(dot: Node, side: int, users: dict[Value, set[Node | None]], gpu: Gpu) -> bool:
    assert isinstance(dot.op, ops.Dot)
    huge = dot.operands[side]
    row = math.prod(pick(huge.shape, (dot.op.lhs_contract, dot.op.rhs_contract)[side]))
    if huge.type.nbytes <= 2 * gpu.cache_bytes or _ROWS_IN_A_BLOCK * 4 * row <= gpu.shared_bytes:
        return False
    cone = _cone(huge)
    dots = [node for node in cone if isinstance(node.op, ops.Dot)]
    around = [dot.operands[1 - side], *dot.results, *(x for node in dots for x in node.operands)]
    if not dots or huge.type.size < _GROWTH * sum(x.type.size for x in around):
        return False
    # What something else reads would be computed whole as well.
    inside = {*cone, dot}
    return all(users[x] <= inside for node, is_fed in cone.items() if is_fed for x in node.results)


def _cone(huge: Value) -> dict[Node, bool]:
    """The nodes to put in the loop, in order, and whether each is or follows a product as large as `huge`."""
    is_fed: dict[Node, bool] = {}
    pending = [(huge.node, False)]
    while pending:
        node, has_operands = pending.pop()
        if node is None or node in is_fed:
            continue
        if isinstance(node.op, ops.Dot) and node.results[0].type.size == huge.type.size:
            is_fed[node] = True
        elif has_operands:
            is_fed[node] = any(x.node and is_fed.get(x.node) for x in node.operands)
        elif isinstance(node.op, _CUTTABLE):
            pending += [(node, True), *((x.node, False) for x in node.operands)]
    wanted, cone = {huge}, {}
    for node, fed in reversed(is_fed.items()):
        if not wanted.isdisjoint(node.results) and (fed or not isinstance(node.op, ops.Reduce)):
            cone[node] = fed
            wanted.update(() if isinstance(node.op, ops.Dot) else node.operands)
    return dict(reversed(cone.items()))


def _in_strips(b: Builder, dot: Node, side: int, gpu: Gpu) -> list[Value] | None:
    """Batch axes are tried first, since a strip of them keeps whole matrices."""
    huge, (result,) = dot.operands[side], dot.results
    nodes = [*_cone(huge), dot]
    for axis, size in enumerate(result.shape):
        if size == 1 or (axes := _operand_axes(dot, axis)) is None or axes[side] is None:
            continue
        if (cuts := _cuts(nodes, (result, axis))) is not None:
            count = min(size, -(-huge.type.nbytes // gpu.cache_bytes))
            return [_loop(b, nodes, cuts, axis, -(-size // count), gpu)]
    return None


def _cuts(nodes: Sequence[Node], last: _Cut) -> dict[Value, set[int | None]] | None:
    """How each value is wanted. None if some strip depends on others."""
    cuts: defaultdict[Value, set[int | None]] = defaultdict(set, {last[0]: {last[1]}})
    for node in reversed(nodes):
        for axis in {axis for x in node.results for axis in cuts.get(x, ())}:
            axes = _operand_axes(node, axis)
            if axes is None or (axis is None and isinstance(node.op, ops.Dot)):
                return None
            for operand, each in zip(node.operands, axes, strict=True):
                cuts[operand].add(each)
    return cuts


def _operand_axes(node: Node, axis: int | None) -> OperandAxes | None:
    """With no axis, the node is wanted whole."""
    return (None,) * len(node.operands) if axis is None else operand_axes(node, axis)


def _loop(
    b: Builder, nodes: Sequence[Node], cuts: dict[Value, set[int | None]], axis: int, length: int, gpu: Gpu
) -> Value:
    result, made = nodes[-1].results[0], {x for node in nodes for x in node.results}
    leaves = [x for x in cuts if x not in made]
    last_start = result.shape[axis] - length

    def strip(inner: Builder, start: Value, *outer: Value) -> list[Value]:
        at = Tensor(inner, start)
        parts: dict[_Cut, Value] = {}
        for leaf, x in zip(leaves, outer, strict=True):
            for k in sorted(cuts[leaf], key=str):
                parts[leaf, k] = x if k is None else read_span(at.wrap(x), k, at, length).value
        for node in nodes:
            inner.where = node.where
            for k in sorted({k for x in node.results for k in cuts.get(x, ())}, key=str):
                results = _part(inner, node, k, parts.__getitem__, start, length)
                parts.update(((x, k), y) for x, y in zip(node.results, results, strict=True))
        return [parts[result, axis]]

    def step(i: Tensor, whole: Tensor, *outer: Tensor) -> list[Tensor]:
        start = i.b.apply(ops.Fn.MINIMUM, i.value, i.like(last_start).value)
        arguments = [start, *(x.value for x in outer)]
        body = compute_in_strips(i.b.region([x.type for x in arguments], strip), gpu)
        return [write_span(whole, axis, i.wrap(start), i.wrap(i.b.inline(body, arguments)[0]))]

    empty = Tensor(b, b.full(0, result.dtype, result.shape))
    return loop(range(0, result.shape[axis], length), step, [empty], [*map(empty.wrap, leaves)])[0].value


def _part(
    b: Builder, node: Node, axis: int | None, part_of: Callable[[_Cut], Value], start: Value, length: int
) -> Sequence[Value]:
    operands = [*map(part_of, zip(node.operands, _operand_axes(node, axis) or (), strict=True))]
    op = node.op if axis is None else resized(node.op, axis, length)
    if isinstance(op, ops.Iota) and op.axis == axis:
        counts = b.add(ops.Iota(replace(start.type, shape=op.type.shape), op.axis))
        return [b.convert(b.apply(ops.Fn.ADD, counts, b.broadcast(start, counts.shape, ())), op.type.dtype)]
    return b.node(op, operands, node.regions)
