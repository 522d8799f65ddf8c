"""Handlers of the ops that several devices run together."""

from collections.abc import Sequence
from functools import partial

from tensorweld.errors import ShapeError
from tensorweld.frontends.stablehlo.grid import grid_of, groups_of
from tensorweld.frontends.stablehlo.reductions import promoted
from tensorweld.frontends.stablehlo.site import Handlers, Site
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType
from tensorweld.library.collectives import collective, own_entry, rank_id


def _ranks(site: Site) -> int:
    return grid_of(site.scope.module).ranks


def _device_id(fn: Fn, site: Site) -> Value:
    b, grid = site.b, grid_of(site.scope.module)
    return b.apply(fn, rank_id(b, grid.ranks), b.full(grid.partitions, DType.U32))


def _reducing(site: Site, op: ops.Collective, operands: Sequence[Value]) -> list[Value]:
    body = site.scalar_region(site.take_regions(1)[0])
    return [collective(site.b, op, promoted(site.b, [x, x], body)[0], [body]) for x in operands]


def _all_reduce(site: Site) -> list[Value]:
    return _reducing(site, ops.AllReduce(_ranks(site), groups_of(site)), site.operands)


def _reduce_scatter(site: Site) -> list[Value]:
    op = ops.ReduceScatter(_ranks(site), groups_of(site), site.integer("scatter_dimension"))
    return _reducing(site, op, site.take(1))


def _all_gather(site: Site) -> list[Value]:
    op = ops.AllGather(_ranks(site), groups_of(site), site.integer("all_gather_dim"))
    return [collective(site.b, op, x) for x in site.operands]


def _all_to_all(site: Site) -> list[Value]:
    op = ops.AllToAll(
        _ranks(site), groups_of(site), *map(site.integer, ("split_dimension", "concat_dimension"))
    )
    if site.integer("split_count") != len(op.groups[0]):
        raise ShapeError(f"split_count must be the size of a group, {len(op.groups[0])}")
    return [collective(site.b, op, x) for x in site.operands]


def _permute(site: Site) -> Value:
    op = ops.CollectivePermute(_ranks(site), groups_of(site, "source_target_pairs"))
    return collective(site.b, op, site.operand)


def _with_roots(site: Site) -> list[tuple[Value, Value | None]]:
    """Each operand, with its root's place in the group if the last operand gives that."""
    if not site.flag("has_dynamic_root", False):
        return [(x, None) for x in site.operands]
    b, (*data, roots) = site.b, site.operands or [site.operand]
    if (roots.dtype, roots.shape) != (DType.I32, (len(data),)):
        raise ShapeError(f"the roots must be i32[{len(data)}], not {roots.type}")
    places = (b.reshape(b.slice_axis(roots, 0, k, k + 1), ()) for k in range(len(data)))
    return list(zip(data, places, strict=True))


def _where_equal(site: Site, first: Value, second: Value, x: Value, y: Value) -> Value:
    is_equal = site.b.broadcast(site.b.add(ops.Compare(Direction.EQ), first, second), x.shape, ())
    return site.b.add(ops.Select(), is_equal, x, y)


def _broadcast(site: Site) -> list[Value]:
    """If the root is not known until the program runs, every member takes its turn to be it."""
    b, groups, results = site.b, groups_of(site), []

    def from_member(k: int, x: Value) -> Value:
        return collective(b, ops.CollectiveBroadcast(_ranks(site), tuple(g[k:] + g[:k] for g in groups)), x)

    for x, root in _with_roots(site):
        result = from_member(0, x)
        if root is not None:
            for k in range(1, len(groups[0])):
                result = _where_equal(site, root, b.full(k, DType.I32), from_member(k, x), result)
        results.append(result)
    return results


def _reduce_to_root(site: Site) -> list[Value]:
    """The other ranks get zeros."""
    b, groups, ranks = site.b, groups_of(site), _ranks(site)
    places = {rank: k for group in groups for k, rank in enumerate(group)}
    op = ops.AllReduce(ranks, (*groups, *((rank,) for rank in range(ranks) if rank not in places)))
    own, results = own_entry(b, [places.get(rank, -1) for rank in range(ranks)]), []
    for x, root in _with_roots(site):
        (total,) = _reducing(site, op, [x])
        zeros = b.full(0, total.dtype, total.shape)
        results.append(_where_equal(site, own, root or b.full(0, DType.I32), total, zeros))
    return results


OPS: Handlers = {
    "stablehlo.all_gather": _all_gather,
    "stablehlo.all_reduce": _all_reduce,
    "stablehlo.all_to_all": _all_to_all,
    "stablehlo.collective_broadcast": _broadcast,
    "stablehlo.collective_permute": _permute,
    "stablehlo.collective_reduce": _reduce_to_root,
    "stablehlo.partition_id": partial(_device_id, Fn.REMAINDER),
    "stablehlo.reduce_scatter": _reduce_scatter,
    "stablehlo.replica_id": partial(_device_id, Fn.DIVIDE),
}
