"""Writes a constant mask as a formula, so that the scheduler can see which part of a matrix it hides.

%m = constant [[1, 0, 0], [1, 1, 0], [1, 1, 1]]      ->      %m = where(column - row <= 0, 1, 0)
"""

from typing import Final

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t

_LEAST_SIDE: Final = 128


def constant_masks(nodes: list[Node]) -> set[Value]:
    """The large matrices from which the conditions of selects are made."""
    conditions = {node.operands[0] for node in nodes if isinstance(node.op, ops.Select)}
    for node in reversed(nodes):
        if isinstance(node.op, ops.View | ops.Elementwise) and node.results[0] in conditions:
            is_passed = isinstance(node.op, ops.View | ops.Compare) or node.operands[0].dtype is DType.BOOL
            conditions.update(node.operands if is_passed else ())
    return {x for x in conditions if isinstance(x.op, ops.Constant) and _is_large_matrix(x)}


def _is_large_matrix(x: Value) -> bool:
    is_matrix = x.rank >= 2 and x.type.size == x.shape[-2] * x.shape[-1]
    return is_matrix and min(x.shape[-2:]) >= _LEAST_SIDE and not x.dtype.is_sub_byte


def as_band(b: Builder, op: ops.Constant) -> Value | None:
    """If the matrix has one value on a run of diagonals, and another everywhere else."""
    matrix = np.ascontiguousarray(op.array).reshape(op.type.shape[-2:])
    bits = matrix.view(f"u{matrix.itemsize}")
    diagonals = np.concatenate([bits[:0:-1, 0], bits[0]])
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if len(changes) not in (1, 2) or (len(changes) == 2 and diagonals[0] != diagonals[-1]):
        return None
    if not np.array_equal(bits[1:, 1:], bits[:-1, :-1]):
        return None
    rows, columns = (t.iota(b, DType.I32, op.type.shape, op.type.rank + axis) for axis in (-2, -1))
    first, *past = (int(change) - (len(bits) - 1) for change in changes)
    is_inside = columns - rows >= first
    is_inside = is_inside & (columns - rows < past[0]) if past else is_inside
    inside, outside = (
        b.full(diagonals[at : at + 1].view(matrix.dtype).reshape(()), op.type.dtype, op.type.shape)
        for at in (changes[0], 0)
    )
    return b.add(ops.Select(), is_inside.value, inside, outside)
