"""Writes collectives as exchanges: custom calls that move bytes by a table of senders and receivers.

MPI never sees an element. A reduction gathers the members' operands and combines them from first to last,
in generated code. So any type and any combiner will do, and every rank gets the same bits.

Small all-reduces that do not depend on each other are joined first, since each costs a round trip:

    a = all_reduce(x); b = all_reduce(y)      ->      a, b = split(all_reduce(concatenate(x, y)))
"""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from tensorweld.errors import InternalError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import Graph, Node, Op, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.ops.collective import Groups, ranks_of
from tensorweld.ir.types import DType, TensorType
from tensorweld.passes.inline import inline_calls
from tensorweld.passes.lower.reduce import check_scalar, over_tensors
from tensorweld.passes.lower.windows import padded_along
from tensorweld.passes.rewrite import copy_adding_effects, rewrite

_LARGE_BYTES = 32 << 10  # From here on, each member reduces only its own share of an all-reduce.
_TAGS = 32766  # MPI promises 32,768. The first is for joining, and the last for leaving.
_SMALL_BYTES = 64 << 10  # Of an all-reduce that is worth joining to others.
_MOST_JOINED = 256


def lower_collectives(graph: Graph, has_status: bool) -> Graph:
    """Takes a graph from a front end, with any status as its last result.

    The new graph always ends with a status. The last token is added to it, which keeps every exchange alive.
    """
    b, ranks = Builder(), ranks_of(graph)

    def rule(b: Builder, node: Node, operands: list[Value]) -> Sequence[Value] | None:
        if isinstance(node.op, ops.Collective):
            return [_Exchanger(b, ranks).lower(node.op, operands, node.regions)]
        if not isinstance(node.op, ops.Loop | ops.Case) and _communicates(node):
            problem = "the body of a reduction, scatter or sort uses a collective"
            raise UnsupportedError(problem, where=node.where)
        return None

    parameters = [b.parameter(type) for type in graph.parameter_types]
    _Exchanger(b, ranks).join(bytes.fromhex(graph_digest(graph)))
    results = copy_adding_effects(b, combine_all_reduces(inline_calls(graph)), parameters, rule)
    assert b.token is not None
    results.append(b.apply(Fn.ADD, results.pop(), b.token) if has_status else b.token)
    return Graph(tuple(parameters), tuple(b.nodes), tuple(results))


class _Exchanger:
    """Adds the custom calls that `runtime/mpi/exchange.py` describes."""

    def __init__(self, b: Builder, ranks: int) -> None:
        self.b, self.ranks = b, ranks

    def join(self, digest: bytes) -> None:
        """Every rank shows the others which program it is calling."""
        everyone = tuple(range(self.ranks))
        peers = dict.fromkeys(everyone, everyone)
        self._exchange(self.b.constant(np.frombuffer(digest, np.uint8)), peers, peers, is_join=True)

    def lower(self, op: Op, operands: Sequence[Value], regions: Sequence[Graph]) -> Value:
        b = self.b
        match op:
            case ops.RankId():
                return b.convert(self._rank(), DType.U32)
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
                    b.reshape(b.add(ops.DynamicSlice((1,)), table, self._rank()), ()), total.shape, ()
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
        table = np.concatenate(sides, axis=1)
        tag = 0 if is_join else 1 + zlib.crc32(f"{x.type}{deals}".encode() + table.tobytes()) % _TAGS
        rows = TensorType(x.dtype, (receives := sides[0].shape[1], *x.shape[deals:]))
        row_bytes = rows.nbytes // receives
        attributes = receives, table.shape[1], row_bytes, row_bytes * deals, tag
        return b.effect(ops.CustomCall("mpi.exchange", (rows,), attributes), x, b.constant(table))[0]

    def _rank(self) -> Value:
        return self.b.effect(ops.CustomCall("mpi.rank", (TensorType(DType.I64),)))[0]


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


def combine_all_reduces(graph: Graph) -> Graph:
    """Not inside branches: ranks that take different ones rely on the order in which they were written."""

    def in_loops(
        b: Builder, node: Node, operands: list[Value], regions: list[Graph]
    ) -> Sequence[Value] | None:
        return (
            b.node(node.op, operands, list(map(_combined, regions)))
            if isinstance(node.op, ops.Loop)
            else None
        )

    branches = (node for node in graph.all_nodes() if isinstance(node.op, ops.Case))
    return graph if any(map(_communicates, branches)) else _combined(rewrite(graph, in_loops))


def _communicates(node: Node) -> bool:
    return isinstance(node.op, ops.Collective) or any(ranks_of(region) > 1 for region in node.regions)


def _combined(graph: Graph) -> Graph:
    b = Builder()
    copies = {x: b.parameter(x.type) for x in graph.parameters}
    for nodes in _in_rounds(graph):
        b.where, operands = nodes[0].where, [copies[x] for node in nodes for x in node.operands]
        results = (
            b.node(nodes[0].op, operands, nodes[0].regions)
            if len(nodes) == 1
            else _as_one(b, nodes[0], operands)
        )
        copies.update(zip((x for node in nodes for x in node.results), results, strict=True))
    return b.finish([copies[x] for x in graph.results])


def _in_rounds(graph: Graph) -> Iterator[Sequence[Node]]:
    """Each small all-reduce waits until nothing else can be computed without one."""
    ready_in: dict[Value, int] = {}
    plain: dict[int, list[Node]] = defaultdict(list)
    small: dict[int, dict[Hashable, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in graph.nodes:
        round = max((ready_in.get(x, 0) for x in node.operands), default=0)
        if isinstance(node.op, ops.AllReduce) and (x := node.operands[0]).type.nbytes <= _SMALL_BYTES:
            small[round][node.op, x.dtype, graph_digest(node.regions[0])].append(node)
            round += 1
        else:
            plain[round].append(node)
        ready_in.update(dict.fromkeys(node.results, round))
    for round in sorted({*plain, *small}):
        yield from ([node] for node in plain[round])
        for alike in small[round].values():
            yield from (alike[at : at + _MOST_JOINED] for at in range(0, len(alike), _MOST_JOINED))


def _as_one(b: Builder, like: Node, operands: Sequence[Value]) -> list[Value]:
    flat = b.add(ops.Concatenate(0), *(b.reshape(x, (x.type.size,)) for x in operands))
    (total,), start, parts = b.node(like.op, [flat], like.regions), 0, []
    for x in operands:
        parts.append(b.reshape(b.slice_axis(total, 0, start, start + x.type.size), x.shape))
        start += x.type.size
    return parts
