"""Rounds the weights of layers and tables. Scales are symmetric, so that a pruned weight stays zero."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from tensorweld.compress.layers import working_nodes
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import Array, DType
from tensorweld.library.tensor import Tensor

TINY = np.float32(1e-30)  # The least scale. Its reciprocal, times any quantized value, is still finite.

_SHRINKINGS = (1.1, 1.0, 0.95, 0.9, 0.85)

_FEWEST = 16  # Rows of a table, and columns.


def by_output(matrix: Array, paired: bool = False) -> tuple[Array, Array]:
    """The i8 values of [..., channels, outputs], and a scale for each output.

    With `paired`, the values of channels 2k and 2k + 1 sum to at most 128 in magnitude. Their builder with
    unsigned bytes then sum within 16 bits, which x86's quickest instruction needs unless it has VNNI.
    """
    others = tuple(range(matrix.ndim - 1))
    reach = np.abs(matrix).max(others) / 127
    if paired and (even := matrix.shape[-2] // 2 * 2):
        halves = matrix[..., 0:even:2, :] / 2 + matrix[..., 1:even:2, :] / 2
        reach = np.maximum(reach, np.abs(halves).max(others) / 63.99)  # Rounded, the sum stays below 129.
    scales = np.maximum(reach, TINY)
    return np.rint(matrix / scales).astype(np.int8), scales


def by_block(matrix: Array, bits: int, block: int, importance: Array | None) -> tuple[Array, Array]:
    """The values, and bf16 scales of shape [..., blocks, outputs]. `importance` weighs each channel's error.

    A scale's sign sends the block's largest weight to the negative end, which has one more value.
    """
    *window, channels, outputs = matrix.shape
    spare, dtype = -channels % block, DType.I4 if bits == 4 else DType.I8
    padded = np.pad(matrix, [*[(0, 0)] * len(window), (0, spare), (0, 0)])
    blocks = padded.reshape(*window, -1, block, outputs)
    weighing = np.ones(channels, np.float32) if importance is None else importance.astype(np.float32)
    weighing = np.pad(weighing, (0, spare)).reshape(-1, block, 1)
    low, high = blocks.min(-2, keepdims=True), blocks.max(-2, keepdims=True)
    full = np.where(high > -low, np.maximum(high, TINY), np.minimum(low, -TINY)) / dtype.limits[0]
    best, least = full, np.full(full.shape, np.inf, np.float32)
    for shrinking in _SHRINKINGS:
        scales = (full * shrinking).astype(DType.BF16.numpy).astype(np.float32)
        exact = blocks / scales
        misses = np.clip(np.rint(exact), *dtype.limits) - exact
        error = (misses * misses * weighing).sum(-2, keepdims=True) * (scales / full) ** 2
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    quantized = np.clip(np.rint(blocks / best), *dtype.limits).astype(np.int8).reshape(*window, -1, outputs)
    return quantized[..., :channels, :].astype(dtype.numpy), best[..., 0, :].astype(DType.BF16.numpy)


def widened(quantized: Array, scales: Array, block: int | None) -> Array:
    """The weights that the quantized values stand for."""
    if block:
        scales = np.repeat(scales, block, axis=-2)[..., : quantized.shape[-2], :]
    weights: Array = quantized.astype(np.float32) * scales.astype(np.float32)
    return weights


def safe_qmax(quantized: Array, bits: int) -> int:
    """The greatest quantized value that activations may have, if no input is to overflow an i32 sum."""
    reach = np.abs(quantized).reshape(-1, quantized.shape[-1]).sum(0, dtype=np.int64).max()
    return min((1 << bits) - 1, DType.I32.limits[1] // max(int(reach), 1))


@dataclass(frozen=True, slots=True)
class Table:
    """An embedding table: a constant whose rows are looked up. Each row gets 8 bits and a scale."""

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
class QuantizedTable:
    quantized: ops.Constant
    scales: ops.Constant  # One column.
    how = "int8 table"


def find_tables(graph: Graph) -> list[Table]:
    tables = []
    for part in graph.walk():
        for node in working_nodes(part):
            if isinstance(op := node.op, ops.Gather) and isinstance(x := node.operands[0].op, ops.Constant):
                dtype, shape = x.type.dtype, x.type.shape
                is_table = len(shape) == 2 and min(shape) >= _FEWEST and dtype.is_float and dtype.bits >= 16
                if is_table and op.sizes == (1, shape[1]):
                    tables.append(Table(node, op, x, part is not graph))
    return tables


def rounded_rows(table: Table) -> QuantizedTable:
    quantized, scales = by_output(np.asarray(table.weights.array, np.float32).T)
    return QuantizedTable(ops.Constant.of(quantized.T), ops.Constant.of(scales[:, None]))


def look_up(table: Table, rows: QuantizedTable, indices: Tensor) -> Tensor:
    b = indices.b
    quantized = indices.wrap(b.add(table.gather, b.add(rows.quantized), indices.value))
    scales = indices.wrap(b.add(replace(table.gather, sizes=(1, 1)), b.add(rows.scales), indices.value))
    found = quantized.astype(DType.F32) * scales.broadcast(quantized.shape, tuple(range(quantized.rank)))
    return found.astype(table.weights.type.dtype)
