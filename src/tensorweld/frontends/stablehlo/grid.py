"""The replicas and partitions that a module runs on, and the groups of ranks that its ops name."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from tensorweld.errors import LimitError, ShapeError, UnsupportedError
from tensorweld.frontends.stablehlo.module import Module
from tensorweld.frontends.stablehlo.site import Fields, Site
from tensorweld.frontends.stablehlo.syntax import Dense, Opaque, Operation, Tensor
from tensorweld.ir.ops.collective import MOST_RANKS, Groups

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
    for operation in _operations(module):
        for table in (operation.attributes.get(name) for name in _TABLES):
            if isinstance(table, Dense) and table.array is not None and table.array.size:
                by_partition = _counts_partitions(operation.name, Fields(operation.attributes))
                counts[by_partition] = max(counts[by_partition], int(table.array.max()) + 1)
    return counts


def _operations(module: Module) -> Iterator[Operation]:
    pending = [function.body for function in module.functions.values()]
    while pending:
        for operation in pending.pop().operations:
            yield operation
            pending += operation.regions


def _has_channel(fields: Fields) -> bool:
    return "channel_handle" in fields.attributes and fields.fields("channel_handle").integer("handle") > 0


def _counts_partitions(name: str, fields: Fields) -> bool:
    return name.endswith(_BY_PARTITION) and _has_channel(fields)


def groups_of(site: Site, name: str = "replica_groups") -> Groups:
    """In ranks, by the four modes of the spec's "Parallel execution"."""
    grid, rows = grid_of(site.scope.module), _rows(site, name)
    replicas, partitions = range(grid.replicas), range(grid.partitions)
    is_flat, by_partition = site.flag("use_global_device_ids", False), _counts_partitions(site.name, site)
    count = grid.ranks if is_flat else grid.partitions if by_partition else grid.replicas
    if any(not 0 <= x < count for row in rows for x in row):
        raise ShapeError(f"{name} must hold numbers from 0 to {count - 1}, but is {rows}")
    if not rows and name == "replica_groups":
        rows = [list(range(count))]
    if is_flat:
        return tuple(map(tuple, rows))
    if by_partition:
        return tuple(tuple(r * grid.partitions + p for p in row) for row in rows for r in replicas)
    if _has_channel(site):
        return tuple(tuple(r * grid.partitions + p for p in partitions for r in row) for row in rows)
    return tuple(tuple(r * grid.partitions + p for r in row) for row in rows for p in partitions)


def _rows(site: Site, name: str) -> list[list[int]]:
    table = site.get(name)
    if isinstance(table, Opaque) and table.text.startswith("#stablehlo.replica_group_mesh_axes<"):
        return _rows_along_axes(site.scope.module, table.text)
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
