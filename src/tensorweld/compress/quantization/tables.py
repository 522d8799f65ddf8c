"""Embedding tables: constants whose rows are looked up. Each row gets 8 bits and a scale."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from tensorweld.compress.quantization.weights import by_output
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import DType
from tensorweld.library.tensor import Tensor

_FEWEST = 16  # Rows, and columns.


@dataclass(frozen=True, slots=True)
class Table:
    node: Node
    gather: ops.Gather
    weights: ops.Constant
    is_nested: bool

    @property
    def input(self) -> Value:
        return self.node.operands[1]

    @property
    def key(self) -> Hashable:
        return self.weights


@dataclass(frozen=True, slots=True)
class Rows:
    levels: ops.Constant
    scales: ops.Constant  # One column.
    how = "int8 table"


def find_tables(graph: Graph) -> list[Table]:
    tables = []
    for part in graph.walk():
        for node in part.nodes:
            if isinstance(op := node.op, ops.Gather) and isinstance(x := node.operands[0].op, ops.Constant):
                dtype, shape = x.type.dtype, x.type.shape
                is_table = len(shape) == 2 and min(shape) >= _FEWEST and dtype.is_float and dtype.bits >= 16
                if is_table and op.sizes == (1, shape[1]):
                    tables.append(Table(node, op, x, part is not graph))
    return tables


def rounded_rows(table: Table) -> Rows:
    levels, scales = by_output(np.asarray(table.weights.array, np.float32).T)
    return Rows(ops.Constant.of(levels.T), ops.Constant.of(scales[:, None]))


def look_up(table: Table, rows: Rows, indices: Tensor) -> Tensor:
    b = indices.b
    levels = indices.wrap(b.add(table.gather, b.add(rows.levels), indices.value))
    scales = indices.wrap(b.add(replace(table.gather, sizes=(1, 1)), b.add(rows.scales), indices.value))
    found = levels.astype(DType.F32) * scales.broadcast(levels.shape, tuple(range(levels.rank)))
    return found.astype(table.weights.type.dtype)
