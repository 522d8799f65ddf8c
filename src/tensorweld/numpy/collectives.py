"""Collectives for NumPy code. Inside `tw.jit` they are part of the program; outside, each is a small one.

`groups` lists the ranks that act together, such as `[[0, 1], [2, 3]]`. By default all do.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Final, TypeAlias

import numpy as np

from tensorweld.errors import ArgumentError, LimitError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.ops.collective import MOST_RANKS, Groups
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.collectives import collective, rank_id
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.array import Traced, scalar
from tensorweld.numpy.carries import traced
from tensorweld.numpy.conversion import tensor
from tensorweld.numpy.decorator import jit
from tensorweld.numpy.errors import users_line
from tensorweld.numpy.trace import Buffer, running
from tensorweld.runtime.mpi.job import rank_and_ranks

Ranks: TypeAlias = Iterable[Iterable[int]]
_COMBINERS: Final = {"sum": Fn.ADD, "prod": Fn.MULTIPLY, "max": Fn.MAXIMUM, "min": Fn.MINIMUM}


def ranks() -> int:
    """How many processes `mpiexec` started, or 1 without it."""
    if (count := rank_and_ranks()[1]) > MOST_RANKS:
        raise LimitError(f"the job has {count} ranks, but at most {MOST_RANKS} can work together")
    return count


def rank() -> Any:
    """This process's number, from 0. Inside `tw.jit` it is traced, so that all ranks have one program."""
    if (trace := running()) is None or ranks() == 1:
        return rank_and_ranks()[0]
    b = trace.builder
    number = b.convert(rank_id(b, ranks()), DType.I64)
    trace.ranges[number] = 0, ranks() - 1
    return scalar(Tensor(b, number), is_weak=True)


def all_reduce(x: Any, op: str = "sum", *, groups: Ranks | None = None) -> Any:
    """The "sum", "prod", "max" or "min" of the group's arrays. Every member gets the same bits."""
    return _apply(ops.AllReduce(ranks(), _groups(groups)), x, _combiner(op))


def reduce_scatter(x: Any, op: str = "sum", *, axis: int = 0, groups: Ranks | None = None) -> Any:
    """`all_reduce`, of which each member gets only its own equal part along `axis`."""
    return _apply(ops.ReduceScatter(ranks(), _groups(groups), _axis(x, axis)), x, _combiner(op))


def all_gather(x: Any, *, axis: int = 0, groups: Ranks | None = None) -> Any:
    """The group's arrays, concatenated along `axis`."""
    return _apply(ops.AllGather(ranks(), _groups(groups), _axis(x, axis)), x)


def all_to_all(x: Any, *, split_axis: int = 0, concat_axis: int = 0, groups: Ranks | None = None) -> Any:
    """Cuts `x` into an equal part for each member, and concatenates the parts that this one is sent."""
    return _apply(ops.AllToAll(ranks(), _groups(groups), _axis(x, split_axis), _axis(x, concat_axis)), x)


def collective_permute(x: Any, pairs: Ranks) -> Any:
    """Sends `x` along each `(source, target)`. A rank that is no target gets zeros."""
    return _apply(ops.CollectivePermute(ranks(), _table(pairs, "pairs")), x)


def collective_broadcast(x: Any, root: int = 0, *, groups: Ranks | None = None) -> Any:
    """The array of the group's member at position `root`. A rank that is in no group gets zeros."""
    listed = _groups(groups)
    if not isinstance(root, int | np.integer) or not all(0 <= root < len(group) for group in listed):
        raise ArgumentError(f"root must be a position in each group, but is {root!r}", where=users_line())
    return _apply(ops.CollectiveBroadcast(ranks(), tuple(g[root:] + g[:root] for g in listed)), x)


def _table(rows: Any, name: str) -> Groups:
    try:
        return tuple(tuple(map(operator.index, row)) for row in rows)
    except TypeError:
        raise ArgumentError(f"{name} must be lists of ranks, but is {rows!r}", where=users_line()) from None


def _groups(groups: Ranks | None) -> Groups:
    return (tuple(range(ranks())),) if groups is None else _table(groups, "groups")


def _axis(x: Any, axis: int) -> int:
    if not isinstance(axis, int | np.integer) or not -np.ndim(x) <= axis < np.ndim(x):
        raise ArgumentError(f"an array of shape {np.shape(x)} has no axis {axis!r}", where=users_line())
    return int(axis) % np.ndim(x)


def _combiner(op: str) -> Fn:
    if not isinstance(op, str) or op not in _COMBINERS:
        raise ArgumentError(
            f"there is no reduction {op!r}", where=users_line(), fix=f"choose from {[*_COMBINERS]}"
        )
    return _COMBINERS[op]


def _apply(op: ops.Collective, x: Any, fn: Fn | None = None) -> Any:
    if (trace := running()) is None:
        return _alone(op, fn)(x if isinstance(x, np.ndarray | np.generic) else np.asarray(x)[()])
    trace.locate()
    b, array = trace.builder, traced(x)
    value = tensor(array).value
    types = [TensorType(value.dtype)] * 2
    regions = [b.region(types, lambda inner, *pair: [inner.apply(fn, *pair)])] if fn else []
    result = Tensor(b, collective(b, op, value, regions))
    return scalar(result) if array.is_scalar else Traced(Buffer(result, trace.scope))


@functools.lru_cache(maxsize=256)
def _alone(op: ops.Collective, fn: Fn | None) -> Callable[[Any], Any]:
    return jit(lambda x: _apply(op, x, fn))
