"""Handlers of the ops that several devices run together."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from tensorweld.errors import LimitError, ShapeError, UnsupportedError
from tensorweld.formats.stablehlo.context import Fields, Handlers, ImportContext
from tensorweld.formats.stablehlo.module import Module, walk
from tensorweld.formats.stablehlo.reductions import promoted
from tensorweld.formats.stablehlo.syntax import Dense, Opaque, Tensor
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.ops.collective import MOST_RANKS, Groups
from tensorweld.ir.types import DType
from tensorweld.library.collectives import collective, own_entry, rank_id

# The replicas and partitions that a module runs on, and the groups of ranks that its ops name.

AXIS = r'"(?:[^"\\]|\\.)*+"'
_MESH_AXIS = re.compile(rf"mesh_axis<\s*name\s*=\s*({AXIS})\s*,\s*size\s*=\s*([0-9]{{1,9}})")
_AXIS_REFERENCE = re.compile(rf"axis_ref<\s*name\s*=\s*({AXIS})\s*(.)")
_TABLES = "replica_groups", "source_target_pairs"
_BY_PARTITION = "all_to_all", "collective_permute", "collective_broadcast", "collective_reduce"


@dataclass(frozen=True, slots=True)
class Grid:
    replicas: int
    partitions: int

    @property
    def ranks(self) -> int:
        return self.replicas * self.partitions


_GRIDS: WeakKeyDictionary[Module, Grid] = WeakKeyDictionary()


def grid_of(module: Module) -> Grid:
    """What the module says. If it says nothing, there are as many as its meshes and groups need."""
    if module not in _GRIDS:
        stated = [Fields(module.attributes).integer(f"mhlo.num_{x}", 1) for x in ("replicas", "partitions")]
        replicas, partitions = stated
        if stated == [1, 1]:
            partitions = max(
                (math.prod(mesh_axes(text).values()) for text in module.meshes.values()), default=1
            )
        if (replicas, partitions) == (1, 1) and "mhlo.num_replicas" not in module.attributes:
            replicas, partitions = _named(module)
        if min(replicas, partitions) < 1 or replicas * partitions > MOST_RANKS:
            raise LimitError(
                f"the program is for {replicas} by {partitions} devices, not 1 to {MOST_RANKS} in all"
            )
        _GRIDS[module] = Grid(replicas, partitions)
    return _GRIDS[module]


def mesh_axes(text: str) -> dict[str, int]:
    return {name: int(size) for name, size in re.findall(rf"({AXIS})\s*=\s*([0-9]{{1,9}})", text)}


def _named(module: Module) -> list[int]:
    counts = [1, 1]
    for operation in (each for function in module.functions.values() for each in walk(function.body)):
        for table in (operation.attributes.get(name) for name in _TABLES):
            if isinstance(table, Dense) and table.array is not None and table.array.size:
                by_partition = _counts_partitions(operation.name, Fields(operation.attributes))
                counts[by_partition] = max(counts[by_partition], int(table.array.max()) + 1)
    return counts


def _has_channel(fields: Fields) -> bool:
    return "channel_handle" in fields.attributes and fields.fields("channel_handle").integer("handle") > 0


def _counts_partitions(name: str, fields: Fields) -> bool:
    return name.endswith(_BY_PARTITION) and _has_channel(fields)


def groups_of(ctx: ImportContext, name: str = "replica_groups") -> Groups:
    """In ranks, by the four modes of the spec's "Parallel execution"."""
    grid, rows = grid_of(ctx.scope.module), _rows(ctx, name)
    replicas, partitions = range(grid.replicas), range(grid.partitions)
    is_flat, by_partition = ctx.flag("use_global_device_ids", False), _counts_partitions(ctx.name, ctx)
    count = grid.ranks if is_flat else grid.partitions if by_partition else grid.replicas
    if any(not 0 <= x < count for row in rows for x in row):
        raise ShapeError(f"{name} must hold numbers from 0 to {count - 1}, but is {rows}")
    if not rows and name == "replica_groups":
        rows = [list(range(count))]
    if is_flat:
        return tuple(map(tuple, rows))
    if by_partition:
        return tuple(tuple(r * grid.partitions + p for p in row) for row in rows for r in replicas)
    if _has_channel(ctx):
        return tuple(tuple(r * grid.partitions + p for p in partitions for r in row) for row in rows)
    return tuple(tuple(r * grid.partitions + p for r in row) for row in rows for p in partitions)


def _rows(ctx: ImportContext, name: str) -> list[list[int]]:
    table = ctx.get(name)
    if isinstance(table, Opaque) and table.text.startswith("#stablehlo.replica_group_mesh_axes<"):
        return _rows_along_axes(ctx.scope.module, table.text)
    if not isinstance(table, Dense):
        raise UnsupportedError(f"{name} must be a table of numbers")
    if table.array is None or not isinstance(table.type, Tensor) or not table.type.dtype.is_integer:
        raise ShapeError(f"{name} must be a table of integers")
    shape = [size or 0 for size in table.type.shape]
    if len(shape) != 2 or max(shape) > MOST_RANKS:
        raise ShapeError(f"{name} must be a table of at most {MOST_RANKS} by {MOST_RANKS}")
    rows = ([int(x) for x in row if x != -1] for row in np.broadcast_to(table.array, shape))
    return list(filter(None, rows))


def _rows_along_axes(module: Module, text: str) -> list[list[int]]:
    """A group is the devices of a mesh that differ only along some axes. The first of those is slowest."""
    named = re.match(r"[^<]*<\s*mesh\s*=\s*@([\w$.-]+)", text)
    mesh = module.meshes.get(named[1], "") if named else text
    sizes = mesh_axes(mesh) if named else {name: int(size) for name, size in _MESH_AXIS.findall(text)}
    references = _AXIS_REFERENCE.findall(text)
    if "device_ids" in mesh or any(following != ">" for _, following in references):
        raise UnsupportedError(
            "groups along a mesh must use whole axes, and the mesh may not list its devices"
        )
    axes, count = [name for name, _ in references], math.prod(sizes.values())
    if not 0 < count <= MOST_RANKS or len(set(axes) & set(sizes)) != len(axes):
        raise ShapeError(f"groups must name distinct axes of a mesh of 1 to {MOST_RANKS} devices")
    order = [*(name for name in sizes if name not in axes), *axes]
    devices = np.arange(count).reshape([*sizes.values()]).transpose([[*sizes].index(name) for name in order])
    return [[*map(int, row)] for row in devices.reshape(-1, math.prod(sizes[name] for name in axes))]


def _ranks(ctx: ImportContext) -> int:
    return grid_of(ctx.scope.module).ranks


def _device_id(fn: Fn, ctx: ImportContext) -> Value:
    b, grid = ctx.b, grid_of(ctx.scope.module)
    return b.apply(fn, rank_id(b, grid.ranks), b.full(grid.partitions, DType.U32))


def _reducing(ctx: ImportContext, op: ops.Collective, operands: Sequence[Value]) -> list[Value]:
    body = ctx.scalar_region(ctx.take_regions(1)[0])
    return [collective(ctx.b, op, promoted(ctx.b, [x, x], body)[0], [body]) for x in operands]


def _all_reduce(ctx: ImportContext) -> list[Value]:
    return _reducing(ctx, ops.AllReduce(_ranks(ctx), groups_of(ctx)), ctx.operands)


def _reduce_scatter(ctx: ImportContext) -> list[Value]:
    op = ops.ReduceScatter(_ranks(ctx), groups_of(ctx), ctx.integer("scatter_dimension"))
    return _reducing(ctx, op, ctx.take(1))


def _all_gather(ctx: ImportContext) -> list[Value]:
    op = ops.AllGather(_ranks(ctx), groups_of(ctx), ctx.integer("all_gather_dim"))
    return [collective(ctx.b, op, x) for x in ctx.operands]


def _all_to_all(ctx: ImportContext) -> list[Value]:
    op = ops.AllToAll(_ranks(ctx), groups_of(ctx), *map(ctx.integer, ("split_dimension", "concat_dimension")))
    if ctx.integer("split_count") != len(op.groups[0]):
        raise ShapeError(f"split_count must be the size of a group, {len(op.groups[0])}")
    return [collective(ctx.b, op, x) for x in ctx.operands]


def _permute(ctx: ImportContext) -> Value:
    op = ops.CollectivePermute(_ranks(ctx), groups_of(ctx, "source_target_pairs"))
    return collective(ctx.b, op, ctx.operand)


def _with_roots(ctx: ImportContext) -> list[tuple[Value, Value | None]]:
    """Each operand, with its root's place in the group if the last operand gives that."""
    if not ctx.flag("has_dynamic_root", False):
        return [(x, None) for x in ctx.operands]
    b, (*data, roots) = ctx.b, ctx.operands or [ctx.operand]
    if (roots.dtype, roots.shape) != (DType.I32, (len(data),)):
        raise ShapeError(f"the roots must be i32[{len(data)}], not {roots.type}")
    places = (b.reshape(b.slice_axis(roots, 0, k, k + 1), ()) for k in range(len(data)))
    return list(zip(data, places, strict=True))


def _where_equal(ctx: ImportContext, first: Value, second: Value, x: Value, y: Value) -> Value:
    is_equal = ctx.b.broadcast(ctx.b.add(ops.Compare(Direction.EQ), first, second), x.shape, ())
    return ctx.b.add(ops.Select(), is_equal, x, y)


def _broadcast(ctx: ImportContext) -> list[Value]:
    """If the root is not known until the program runs, every member takes its turn to be it."""
    b, groups, results = ctx.b, groups_of(ctx), []

    def from_member(k: int, x: Value) -> Value:
        return collective(b, ops.CollectiveBroadcast(_ranks(ctx), tuple(g[k:] + g[:k] for g in groups)), x)

    for x, root in _with_roots(ctx):
        result = from_member(0, x)
        if root is not None:
            for k in range(1, len(groups[0])):
                result = _where_equal(ctx, root, b.full(k, DType.I32), from_member(k, x), result)
        results.append(result)
    return results


def _reduce_to_root(ctx: ImportContext) -> list[Value]:
    """The other ranks get zeros."""
    b, groups, ranks = ctx.b, groups_of(ctx), _ranks(ctx)
    places = {rank: k for group in groups for k, rank in enumerate(group)}
    op = ops.AllReduce(ranks, (*groups, *((rank,) for rank in range(ranks) if rank not in places)))
    own, results = own_entry(b, [places.get(rank, -1) for rank in range(ranks)]), []
    for x, root in _with_roots(ctx):
        (total,) = _reducing(ctx, op, [x])
        zeros = b.full(0, total.dtype, total.shape)
        results.append(_where_equal(ctx, own, root or b.full(0, DType.I32), total, zeros))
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
