"""Ops that the ranks of a job run together. Every rank runs the same graph, on its own values.

A rank is StableHLO's flattened id, `replica * partitions + partition`. None of these reaches the passes:
`passes/collectives.py` turns them into custom calls first.
"""

from dataclasses import dataclass
from typing import TypeAlias

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.ir.graph import Graph, Op, Regions, Types
from tensorweld.ir.ops.checks import check_axes, check_combiner, exactly
from tensorweld.ir.types import DType, TensorType

Groups: TypeAlias = tuple[tuple[int, ...], ...]
MOST_RANKS = 1024  # Each exchange has a table that grows with the square of their number.


@dataclass(frozen=True, slots=True)
class Collective(Op):
    ranks: int  # How many the job must have.


@dataclass(frozen=True, slots=True)
class RankId(Collective):
    def infer(self, operands: Types, regions: Regions) -> Types:
        exactly(0, operands)
        return [TensorType(DType.U32)]


@dataclass(frozen=True, slots=True)
class AllReduce(Collective):
    """Combines each group's operands with the region, from its first member to its last."""

    groups: Groups

    def infer(self, operands: Types, regions: Regions) -> Types:
        _check_cover(self.groups, self.ranks)
        check_combiner(regions, exactly(1, operands))
        return operands


@dataclass(frozen=True, slots=True)
class ReduceScatter(Collective):
    """An AllReduce, of which each member keeps its own part along `axis`."""

    groups: Groups
    axis: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        _check_cover(self.groups, self.ranks)
        check_combiner(regions, exactly(1, operands))
        return [_divided(operands[0], self.axis, _size(self.groups))]


@dataclass(frozen=True, slots=True)
class AllGather(Collective):
    groups: Groups
    axis: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        _check_cover(self.groups, self.ranks)
        return [_multiplied(exactly(1, operands)[0], self.axis, _size(self.groups))]


@dataclass(frozen=True, slots=True)
class AllToAll(Collective):
    """Cuts the operand along `split` into a part for each member, who joins its parts along `concat`."""

    groups: Groups
    split: int
    concat: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        _check_cover(self.groups, self.ranks)
        size = _size(self.groups)
        return [_multiplied(_divided(exactly(1, operands)[0], self.split, size), self.concat, size)]


@dataclass(frozen=True, slots=True)
class CollectiveBroadcast(Collective):
    """Each member gets the operand of its group's first. A rank that is in no group gets zeros."""

    groups: Groups

    def infer(self, operands: Types, regions: Regions) -> Types:
        _check_distinct([rank for group in self.groups for rank in group], self.ranks, "groups")
        _size(self.groups)
        return exactly(1, operands)


@dataclass(frozen=True, slots=True)
class CollectivePermute(Collective):
    """Each pair is a source and a target. A rank that is no target gets zeros."""

    pairs: Groups

    def infer(self, operands: Types, regions: Regions) -> Types:
        if any(len(pair) != 2 for pair in self.pairs):
            raise ShapeError("each pair must be a source and a target")
        for side, name in enumerate(("sources", "targets")):
            _check_distinct([pair[side] for pair in self.pairs], self.ranks, name)
        return exactly(1, operands)


def ranks_of(graph: Graph) -> int:
    """How many a program runs on."""
    return next((node.op.ranks for node in graph.all_nodes() if isinstance(node.op, Collective)), 1)


def refuse_collectives(graph: Graph, who: str) -> None:
    for node in graph.all_nodes():
        if isinstance(node.op, Collective):
            raise UnsupportedError(
                f"{who} cannot take a program that runs on {node.op.ranks} ranks",
                where=node.where,
                fix="only plain calls on the cpu back end can exchange data between ranks",
            )


def _check_distinct(listed: list[int], ranks: int, name: str) -> None:
    if len(set(listed)) != len(listed) or not all(0 <= rank < ranks for rank in listed):
        raise ShapeError(f"the {name} must name distinct ranks from 0 to {ranks - 1}, not {listed}")


def _check_cover(groups: Groups, ranks: int) -> None:
    if sorted(rank for group in groups for rank in group) != list(range(ranks)) or not all(groups):
        shown = list(map(list, groups))
        raise ShapeError(f"the groups must name each rank from 0 to {ranks - 1} once, but are {shown}")


def _size(groups: Groups) -> int:
    if len(set(map(len, groups))) != 1 or not groups[0]:
        raise ShapeError(f"the groups must be of one size, but are {list(map(list, groups))}")
    return len(groups[0])


def _multiplied(x: TensorType, axis: int, count: int) -> TensorType:
    check_axes((axis,), x.rank)
    return TensorType(x.dtype, (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :]))


def _divided(x: TensorType, axis: int, count: int) -> TensorType:
    check_axes((axis,), x.rank)
    if x.shape[axis] % count:
        raise ShapeError(f"dimension {axis} of {x} cannot be cut into {count} equal parts")
    return TensorType(x.dtype, (*x.shape[:axis], x.shape[axis] // count, *x.shape[axis + 1 :]))
