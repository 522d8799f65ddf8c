"""Removes zero-sized operands. These rules see only nodes that have one, and whose results do not."""

import math
from dataclasses import replace
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Op, Value
from tensorweld.passes.rewrite import fill, full_like
from tensorweld.passes.rules import Rules

RULES: Final = Rules()


@RULES.on(ops.Reduce)
def reduce_nothing(b: Builder, op: ops.Reduce, node: Node) -> list[Value]:
    return [fill(b, initial, node.results[0]) for initial in node.operands[len(node.results) :]]


@RULES.on(ops.ReduceWindow)
def reduce_only_padding(b: Builder, op: ops.ReduceWindow, node: Node) -> list[Value]:
    """Every window is full of the initial value, which need not be an identity."""
    initial = node.operands[len(node.results) :]
    windows = [b.broadcast(x, (math.prod(op.window),), ()) for x in initial]
    totals = b.node(ops.Reduce((0,)), [*windows, *initial], node.regions)
    return [fill(b, total, node.results[0]) for total in totals]


@RULES.on(ops.Convolution)
def convolve_only_padding(b: Builder, op: ops.Convolution, node: Node) -> Value | None:
    """The padding still meets the kernel, and 0 * inf is NaN."""
    x, kernel = node.operands
    if 0 in kernel.shape:
        return None
    rank = x.rank - 2
    sliding = ops.Sliding((1,) * rank, (0,) * rank, (0,) * rank, (1,) * rank, (1,) * rank)
    window = b.full(0, x.dtype, (x.shape[0], *kernel.shape[:-2], x.shape[-1]))
    once = b.add(replace(op, sliding=sliding), window, kernel)
    return b.broadcast(once, node.results[0].shape, tuple(range(x.rank)))


@RULES.on(ops.Dot, ops.Matmul, ops.Convolution)
def sum_no_products(b: Builder, op: Op, node: Node) -> Value:
    return full_like(b, 0, node.results[0])


@RULES.on(ops.Pad)
def pad_nothing(b: Builder, op: ops.Pad, node: Node) -> Value:
    return fill(b, node.operands[1], node.results[0])


@RULES.on(ops.Concatenate)
def concatenate_the_rest(b: Builder, op: ops.Concatenate, node: Node) -> Value:
    return b.add(op, *(x for x in node.operands if 0 not in x.shape))


@RULES.on(ops.DynamicUpdateSlice)
def update_nothing(b: Builder, op: ops.DynamicUpdateSlice, node: Node) -> Value:
    return node.operands[0]


def _index_new_axis(
    b: Builder, axes: ops.IndexAxes, rank: int, indices: Value
) -> tuple[ops.IndexAxes, Value]:
    """Index vectors of length 0 start every slice at the origin. So does a 0 into a new last axis."""
    shape = (*indices.shape[: axes.vector], 1, *indices.shape[axes.vector + 1 :])
    return replace(axes, collapsed=(*axes.collapsed, rank), indexed=(rank,)), b.full(0, indices.dtype, shape)


@RULES.on(ops.Gather)
def gather_without_indices(b: Builder, op: ops.Gather, node: Node) -> Value:
    x, indices = node.operands
    axes, zeros = _index_new_axis(b, op.axes, x.rank, indices)
    return b.add(ops.Gather(axes, (*op.sizes, 1)), b.reshape(x, (*x.shape, 1)), zeros)


@RULES.on(ops.Scatter)
def scatter_nothing_or_without_indices(b: Builder, op: ops.Scatter, node: Node) -> list[Value]:
    count, shape = len(node.results), node.results[0].shape
    targets, indices, updates = node.operands[:count], node.operands[count], node.operands[count + 1 :]
    if 0 in updates[0].shape:
        return list(targets)
    axes, zeros = _index_new_axis(b, op.axes, len(shape), indices)
    operands = [*(b.reshape(x, (*shape, 1)) for x in targets), zeros, *updates]
    return [b.reshape(x, shape) for x in b.node(ops.Scatter(axes), operands, node.regions)]
