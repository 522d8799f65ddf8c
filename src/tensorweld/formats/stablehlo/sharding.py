"""Handlers of Shardy's ops, which is how JAX writes `shard_map` and `pmap`.

Outside a manual computation every rank holds whole tensors. It takes its own shard of each on the way in, and
gathers the others' on the way out.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.stablehlo.collectives import AXIS, grid_of, mesh_axes
from tensorweld.formats.stablehlo.context import Handlers, ImportContext, Item
from tensorweld.formats.stablehlo.control import pass_through
from tensorweld.formats.stablehlo.syntax import Opaque
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType
from tensorweld.library.collectives import collective, own_entry

_DIMENSION = rf"\{{(?:{AXIS}|[^{{}}\"])*+\}}"
_SHARDING = re.compile(rf"<\s*@([\w$.-]+)\s*,\s*\[((?:{_DIMENSION}|[^\]{{])*+)\]((?:{_DIMENSION}|[^>{{])*+)>")


class _Sharding:
    """For each dimension of a tensor, the manual axes of the mesh that cut it, from the most significant."""

    def __init__(self, ctx: ImportContext, mesh: str, dimensions: str, rest: str) -> None:
        module, manual = ctx.scope.module, re.findall(AXIS, _text(ctx, "manual_axes"))
        if mesh not in module.meshes or '":' in dimensions or "unreduced" in rest:
            raise UnsupportedError(
                "a sharding must name a mesh, and have no parts of axes and nothing unreduced"
            )
        self.ctx, self._sizes, grid = ctx, mesh_axes(module.meshes[mesh]), grid_of(module)
        listed = (re.findall(AXIS, each) for each in re.findall(_DIMENSION, dimensions))
        self.axes = [[name for name in names if name in manual] for names in listed]
        given = re.findall(r"[0-9]{1,9}", module.meshes[mesh].partition("device_ids")[2])
        devices = [int(x) for x in given] or list(range(grid.partitions))
        is_whole = math.prod(self._sizes.values()) == grid.partitions and sorted(devices) == [
            *range(grid.partitions)
        ]
        if not is_whole or not self._sizes.keys() >= set(manual):
            raise ShapeError(f"the mesh @{mesh} must have the manual axes, and {grid.partitions} devices")
        places = dict(zip(devices, itertools.product(*map(range, self._sizes.values())), strict=True))
        self._places = [
            dict(zip(self._sizes, places[rank % grid.partitions], strict=True)) for rank in range(grid.ranks)
        ]
        self._partitions = grid.partitions

    def _number(self, rank: int, names: Sequence[str]) -> int:
        number = 0
        for name in names:
            number = number * self._sizes[name] + self._places[rank][name]
        return number

    def _counts(self, x: Value) -> list[int]:
        if len(self.axes) != x.rank:
            raise ShapeError(f"a sharding has {len(self.axes)} dimensions, for {x.type}")
        return [math.prod(self._sizes[name] for name in names) for names in self.axes]

    def shard(self, x: Value) -> Value:
        b, counts, ranks = self.ctx.b, self._counts(x), range(len(self._places))
        if any(size % count for size, count in zip(x.shape, counts, strict=True)):
            raise ShapeError(f"{x.type} cannot be cut into {counts} equal parts")
        if math.prod(counts) == 1:
            return x
        sizes = tuple(size // count for size, count in zip(x.shape, counts, strict=True))
        starts = (
            own_entry(b, [size * self._number(rank, names) for rank in ranks])
            if names
            else b.full(0, DType.I32)
            for size, names in zip(sizes, self.axes, strict=True)
        )
        return b.add(ops.DynamicSlice(sizes), x, *starts)

    def whole(self, x: Value) -> Value:
        for axis, (names, count) in enumerate(zip(self.axes, self._counts(x), strict=True)):
            groups, others = defaultdict(list), [name for name in self._sizes if name not in names]
            for _, rank in sorted((self._number(rank, names), rank) for rank in range(len(self._places))):
                groups[rank // self._partitions, self._number(rank, others)].append(rank)
            if count > 1:
                x = collective(
                    self.ctx.b, ops.AllGather(len(self._places), tuple(map(tuple, groups.values())), axis), x
                )
        return x


def _text(ctx: ImportContext, name: str) -> str:
    value = ctx.attributes.get(name)
    return value.text if isinstance(value, Opaque) else ""


def _shardings(ctx: ImportContext, name: str, count: int) -> list[_Sharding]:
    found = _SHARDING.findall(_text(ctx, name))
    if len(found) != count:
        raise UnsupportedError(f"{name} must have {count} shardings, each of which names its mesh")
    return [_Sharding(ctx, *parts) for parts in found]


def _manual(ctx: ImportContext) -> Sequence[Item]:
    if grid_of(ctx.scope.module).ranks == 1:
        return _inline(ctx)
    ins = _shardings(ctx, "in_shardings", len(ctx.items))
    shards = [each.shard(x) if isinstance(x, Value) else x for each, x in zip(ins, ctx.items, strict=True)]
    results = ctx.scope.inline(ctx.take_regions(1)[0], shards)
    outs = _shardings(ctx, "out_shardings", len(results))
    return [each.whole(x) if isinstance(x, Value) else x for each, x in zip(outs, results, strict=True)]


def _inline(ctx: ImportContext) -> Sequence[Item]:
    return ctx.scope.inline(ctx.take_regions(1)[0], ctx.items)


OPS: Handlers = {
    "sdy.manual_computation": _manual,
    # These only say where the parts of a whole tensor should live, so any mesh can be ignored.
    "sdy.named_computation": _inline,
    "sdy.propagation_barrier": pass_through,
    "sdy.reshard": pass_through,
    "sdy.sharding_constraint": pass_through,
    "sdy.sharding_group": lambda ctx: [],
}
