"""Merges the neighbouring axes that a dot or a transpose of high rank treats as one.

    dot(g[2,2], x[2,2,2,2,2,2,2,2], axis 3)      ->      reshape(dot(g, reshape(x)[8,2,16], axis 1))

Tensor networks and quantum circuits have a dozen axes of 2. Each would be a loop, and every later stage
takes time for each loop of each op.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import Axes, other_axes
from tensorweld.passes.rewrite import rewrite

_HIGH_RANK: Final = 8  # Below it, the reshapes would hinder other rewrites more than the loops cost.


def merge_axes(graph: Graph) -> Graph:
    if not any(map(_has_high_rank, graph.all_nodes())):
        return graph
    return rewrite(rewrite(graph, _merge_dot), _merge_transpose)  # A dot looks through a transpose.


def _has_high_rank(node: Node) -> bool:
    if not isinstance(node.op, ops.Dot | ops.Transpose):
        return False
    return any(x.rank >= _HIGH_RANK for x in node.operands) and all(x.type.is_static for x in node.operands)


def _merge_transpose(b: Builder, node: Node, operands: list[Value], _: list[Graph]) -> list[Value] | None:
    if not (isinstance(node.op, ops.Transpose) and _has_high_rank(node)):
        return None
    whole = b.add(node.op, *operands)
    return [b.reshape(_merged(b, whole, _following(whole)), whole.shape)]


def _merge_dot(b: Builder, node: Node, operands: list[Value], _: list[Graph]) -> list[Value] | None:
    if not (isinstance(op := node.op, ops.Dot) and _has_high_rank(node)):
        return None
    lhs, rhs = operands
    left, right = (
        _joined_free(lhs, op.lhs_batch, op.lhs_contract),
        _joined_free(rhs, op.rhs_batch, op.rhs_contract),
    )
    for pairs in (
        zip(op.lhs_batch, op.rhs_batch, strict=True),
        zip(op.lhs_contract, op.rhs_contract, strict=True),
    ):
        for before, (x, y) in pairwise(pairs):
            if before == (x - 1, y - 1) and x in _following(lhs) and y in _following(rhs):
                left.add(x)
                right.add(y)
    merged = replace(
        op,
        lhs_batch=_renumbered(op.lhs_batch, left),
        lhs_contract=_renumbered(op.lhs_contract, left),
        rhs_batch=_renumbered(op.rhs_batch, right),
        rhs_contract=_renumbered(op.rhs_contract, right),
    )
    return [b.reshape(b.add(merged, _merged(b, lhs, left), _merged(b, rhs, right)), node.results[0].shape)]


def _source(x: Value) -> tuple[Value, Axes]:
    return (x.operands[0], x.op.axes) if isinstance(x.op, ops.Transpose) else (x, tuple(range(x.rank)))


def _following(x: Value) -> set[int]:
    """The axes that follow the one before them in memory too."""
    order = _source(x)[1]
    return {axis for axis in range(1, x.rank) if order[axis] == order[axis - 1] + 1}


def _joined_free(x: Value, batch: Axes, contract: Axes) -> set[int]:
    free = other_axes(x.rank, batch, contract)
    return {axis for axis in _following(x) if axis in free and axis - 1 in free}


def _renumbered(axes: Axes, joined: Collection[int]) -> Axes:
    """These axes, once each that is `joined` has become part of the one before it."""
    return tuple(axis - sum(other < axis for other in joined) for axis in axes if axis not in joined)


def _merged(b: Builder, x: Value, joined: Collection[int]) -> Value:
    """Reshapes before any transpose, where that moves nothing."""
    source, order = _source(x)
    inside = {order[axis] for axis in joined}
    starts = [axis for axis in range(x.rank + 1) if axis not in inside]
    shape = tuple(math.prod(source.shape[start:stop]) for start, stop in pairwise(starts))
    return b.transpose(b.reshape(source, shape), _renumbered(order, inside))
