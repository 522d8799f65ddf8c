"""Counts the least arithmetic and memory traffic that a kernel needs. Recomputing is not counted."""

import math
from collections import defaultdict

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.plan.costs import instructions
from tensorweld.plan.nest import Combine, Compute, Nest, Pattern
from tensorweld.plan.steps import Fusion
from tensorweld.target.host import host_target
from tensorweld.target.integers import dot_step


def operations(fusion: Fusion) -> float:
    """In float32 operations: one on 8 bytes counts twice, and `exp` as the instructions that it takes."""
    needed: dict[Value, float] = defaultdict(float)
    cost: dict[Value, float] = {}
    for stage in fusion.stages:
        for term in stage.nest.terms:
            if isinstance(form := term.form, Compute | Combine):
                each = instructions(form.op, term.value.dtype) if isinstance(form, Compute) else None
                cost[term.value] = (each or len(form.operands) - 1) * _width(term.value)
                needed[term.value] += term.evaluations
    formulas = sum(min(count, value.type.size) * cost[value] for value, count in needed.items())
    return formulas + sum(_own_operations(stage.nest) for stage in fusion.stages)


def _width(value: Value) -> float:
    return (value.dtype.accumulator if value.dtype.is_float else value.dtype).itemsize / 4


def _points(nest: Nest) -> int:
    return math.prod(var.extent for var in nest.variables)


def _multiply_adds(nest: Nest) -> float:
    """What one step of a product counts as. For narrow integers, that follows this machine's instructions."""
    op = nest.node.op
    group = op.group if isinstance(op, ops.Matmul) else 0
    return dot_step(host_target(), group).instructions / group if group else 1


def _own_operations(nest: Nest) -> float:
    """What the nest's loops do with the elements that its formulas give."""
    points = _points(nest) * _width(nest.results[0])
    match nest.pattern:
        case Pattern.MAP | Pattern.UPDATE:
            return 0
        case Pattern.MATMUL:
            # The innermost loop only picks the column within a panel.
            return 2 * points / nest.inner[-1].extent * _multiply_adds(nest)
        case Pattern.PRODUCT:
            return 2 * points
        case Pattern.SPARSE:
            assert isinstance(nest.node.op, ops.SparseMatmul)
            rows = nest.outer[nest.node.op.rows_last].extent
            return 2 * rows * nest.node.operands[1].type.size * _width(nest.results[0])
        case Pattern.SORT | Pattern.RANK:
            return points * math.log2(max(2, min(nest.inner[0].extent, max(nest.results[0].shape))))
    return points


def traffic(fusion: Fusion) -> int:
    """Bytes read from and written to memory that other kernels share, each counted once."""
    reads: dict[Value, float] = dict.fromkeys(fusion.reads, 0)
    written = 0
    for stage in fusion.stages:
        nest = stage.nest
        for term in nest.reads:
            if term.value in reads:
                reads[term.value] += term.evaluations
        for value in nest.results if stage.staged is None else ():
            written += min(value.type.size, _points(nest)) * value.dtype.itemsize
    return written + int(sum(min(count, x.type.size) * x.dtype.itemsize for x, count in reads.items()))
