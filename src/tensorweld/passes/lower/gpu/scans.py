"""A long scan becomes scans of its blocks, and a scan of their totals that says where each starts from."""

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity
from tensorweld.passes.lower.windows import padded_along

# The length of a block, along the last axis and along another.
_ALONG_ROWS = 2048
_ALONG_COLUMNS = 64


def scan_in_blocks(b: Builder, fn: Fn, x: Value, axis: int) -> Value:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    block = _ALONG_COLUMNS if any(size > 1 for size in after) else _ALONG_ROWS
    if length <= 4 * block:
        return b.add(ops.Cumulative(fn, axis), x)
    count, neutral = -(-length // block), b.constant(identity(fn, x.dtype))
    blocks = b.reshape(
        padded_along(b, x, neutral, axis, 0, count * block - length), (*before, count, block, *after)
    )
    runs = b.add(ops.Cumulative(fn, axis + 1), blocks)
    totals = b.reshape(b.slice_axis(runs, axis + 1, block - 1, block), (*before, count, *after))
    starts = padded_along(b, scan_in_blocks(b, fn, totals, axis), neutral, axis, 1, -1)
    spread = b.broadcast(starts, runs.shape, tuple(k for k in range(runs.rank) if k != axis + 1))
    whole = b.reshape(b.apply(fn, spread, runs), (*before, count * block, *after))
    return b.slice_axis(whole, axis, 0, length)
