"""Writes each collective as exchanges.

MPI never sees an element. A reduction gathers the members' operands and combines them from first to last, in
generated code. So any type and any combiner will do, and every rank gets the same bits.
"""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Op, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.ops.collective import Groups
from tensorweld.ir.types import DType
from tensorweld.passes.lower.scalar import check_scalar, over_tensors
from tensorweld.passes.lower.windows import padded_along

_LARGE_BYTES = 32 << 10  # From here on, each member reduces only its own share of an all-reduce.
_TAGS = 32766  # MPI promises 32,768. The first is for joining, and the last for leaving.


class Exchanger:
    """Adds exchanges to one graph, each after the one before."""

    def __init__(self, b: Builder, token: Value, ranks: int) -> None:
        self.b, self.token, self.ranks = b, token, ranks

    def join(self, digest: bytes) -> None:
        """Every rank shows the others which program it is calling."""
        everyone = tuple(range(self.ranks))
        peers = dict.fromkeys(everyone, everyone)
        self._exchange(self.b.constant(np.frombuffer(digest, np.uint8)), peers, peers, is_join=True)

    def lower(self, op: Op, operands: Sequence[Value], regions: Sequence[Graph]) -> Value:
        b = self.b
        match op:
            case ops.RankId():
                return b.convert(self.token, DType.U32)
            case ops.AllReduce(_, groups):
                return self._all_reduce(operands[0], groups, regions[0])
            case ops.ReduceScatter(_, groups, axis):
                rows = self._among(_cut(b, operands[0], axis, len(groups[0])), groups, deals=True)
                return self._reduced(rows, groups, regions[0])
            case ops.AllGather(_, groups, axis):
                return _joined(b, self._among(operands[0], groups), axis)
            case ops.AllToAll(_, groups, split, concat):
                return _joined(
                    b, self._among(_cut(b, operands[0], split, len(groups[0])), groups, True), concat
                )
            case ops.CollectiveBroadcast(_, groups):
                sources = {rank: group[:1] for group in groups for rank in group}
                return _row(b, self._exchange(operands[0], sources, {group[0]: group for group in groups}), 0)
            case ops.CollectivePermute(_, pairs):
                senders, targets = ({pair[k]: (pair[1 - k],) for pair in pairs} for k in (1, 0))
                return _row(b, self._exchange(operands[0], senders, targets), 0)
        raise InternalError(f"{op} is not a collective")

    def _all_reduce(self, x: Value, groups: Groups, combiner: Graph) -> Value:
        b, count, size = self.b, len(groups[0]), x.type.size
        if x.type.nbytes < _LARGE_BYTES or any(len(group) != count for group in groups):
            return self._reduced(self._among(x, groups), groups, combiner)
        flat = padded_along(b, b.reshape(x, (size,)), b.full(0, x.dtype), 0, 0, -size % count)
        share = self._reduced(self._among(_cut(b, flat, 0, count), groups, deals=True), groups, combiner)
        return b.reshape(b.slice_axis(_joined(b, self._among(share, groups), 0), 0, 0, size), x.shape)

    def _reduced(self, rows: Value, groups: Groups, combiner: Graph) -> Value:
        check_scalar(combiner)
        b, total = self.b, _row(self.b, rows, 0)
        sizes = {rank: len(group) for group in groups for rank in group}
        for k in range(1, rows.shape[0]):
            more = over_tensors(b, combiner, [total, _row(b, rows, k)])[combiner.results[0]]
            if k >= min(sizes.values()):
                table = b.constant(np.array([sizes[rank] for rank in range(self.ranks)], np.int32))
                own = b.broadcast(
                    b.reshape(b.add(ops.DynamicSlice((1,)), table, self.token), ()), total.shape, ()
                )
                is_member = b.add(ops.Compare(Direction.LT), b.full(k, DType.I32, total.shape), own)
                more = b.add(ops.Select(), is_member, more, total)
            total = more
        return total

    def _among(self, x: Value, groups: Groups, deals: bool = False) -> Value:
        peers = {rank: group for group in groups for rank in group}
        return self._exchange(x, peers, peers, deals)

    def _exchange(
        self,
        x: Value,
        sources: Mapping[int, Sequence[int]],
        targets: Mapping[int, Sequence[int]],
        deals: bool = False,
        is_join: bool = False,
    ) -> Value:
        b, sides = self.b, [_table(side, self.ranks) for side in (sources, targets)]
        if not x.type.size:
            return b.full(0, x.dtype, (sides[0].shape[1], *x.shape[deals:]))
        if x.dtype.is_complex:
            parts = [self._exchange(b.apply(fn, x), sources, targets, deals) for fn in (Fn.REAL, Fn.IMAG)]
            return b.apply(Fn.COMPLEX, *parts)
        table = np.concatenate(sides, axis=1)
        tag = 0 if is_join else 1 + zlib.crc32(f"{x.type}{deals}".encode() + table.tobytes()) % _TAGS
        op = ops.Exchange(self.ranks, sides[0].shape[1], deals, tag)
        self.token, rows = b.node(op, [self.token, x, b.constant(table)])
        return rows


def _table(peers: Mapping[int, Sequence[int]], ranks: int) -> np.ndarray:
    table = np.full((ranks, max(map(len, peers.values()), default=1)), -1, np.int32)
    for rank, own in peers.items():
        table[rank, : len(own)] = own
    return table


def _row(b: Builder, rows: Value, k: int) -> Value:
    return b.reshape(b.slice_axis(rows, 0, k, k + 1), rows.shape[1:])


def _cut(b: Builder, x: Value, axis: int, count: int) -> Value:
    """Into rows."""
    parts = b.reshape(x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))
    return b.transpose(parts, (axis, *range(axis), *range(axis + 1, parts.rank)))


def _joined(b: Builder, rows: Value, axis: int) -> Value:
    count, *shape = rows.shape
    beside = b.transpose(rows, (*range(1, axis + 1), 0, *range(axis + 1, rows.rank)))
    return b.reshape(beside, (*shape[:axis], count * shape[axis], *shape[axis + 1 :]))
