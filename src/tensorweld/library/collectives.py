"""Adds collectives for the front ends. On one rank they are ordinary ops, which any back end can run."""

from collections.abc import Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import DType


def collective(b: Builder, op: ops.Collective, x: Value, combiners: Sequence[Graph] = ()) -> Value:
    if op.ranks > 1:
        return b.node(op, [x], combiners)[0]
    Node(op, [x], combiners, b.where)  # Checks it all the same.
    return b.full(0, x.dtype, x.shape) if op == ops.CollectivePermute(1, ()) else x


def rank_id(b: Builder, ranks: int) -> Value:
    return b.add(ops.RankId(ranks)) if ranks > 1 else b.full(0, DType.U32)


def own_entry(b: Builder, table: Sequence[int]) -> Value:
    """This rank's, of an i32 for each rank."""
    entry = b.add(ops.DynamicSlice((1,)), b.constant(np.array(table, np.int32)), rank_id(b, len(table)))
    return b.reshape(entry, ())
