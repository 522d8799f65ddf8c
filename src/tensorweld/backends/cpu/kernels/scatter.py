"""Generates scatters. Each element takes its updates in order, and no two tasks write to the same one."""

from collections.abc import Sequence
from contextlib import nullcontext

from tensorweld.backends.cpu.kernels.loops import LoopEmitter, indices_below
from tensorweld.backends.cpu.lanes import lanes_collide
from tensorweld.codegen.context import CodegenContext, Point
from tensorweld.codegen.expr import INDEX, Expr, constant, maximum, minimum, select
from tensorweld.codegen.formula import Formula, call_region
from tensorweld.codegen.storage import from_memory, memory_dtype, to_memory
from tensorweld.ir import ops
from tensorweld.ir.sizes import ceiling
from tensorweld.ir.types import DType
from tensorweld.schedule.buffer import Buffer
from tensorweld.schedule.index import Index
from tensorweld.schedule.nest import Nest
from tensorweld.schedule.plan import Stage

_BLOCK = 256  # Updates that are listed before they are applied.
_STREAMS = 4
_DROPPED = -1  # The address of an update that is out of range.


def emit_scatter(ctx: CodegenContext, stage: Stage) -> None:
    nest, op = stage.nest, stage.nest.node.op
    if isinstance(op, ops.BandedScatter):
        _banded(ctx, stage, op)
    elif lanes_collide(nest, nest.vector):
        _listed(ctx, stage)
    else:
        for (point,) in LoopEmitter(ctx, stage).over(nest.variables, [Point()]):
            _update(ctx, nest, point)


def _update(ctx: CodegenContext, nest: Nest, point: Point) -> None:
    formula = Formula(ctx, point)
    at = formula.indices(nest.writes)
    updates = [formula.value(term) for term in nest.inputs]
    inside = ctx.inside_all(at, nest.results[0].shape, point)
    is_branch = inside is not None and inside.lanes == 1
    with ctx.b.when(inside) if inside is not None and is_branch else nullcontext():
        now = ctx.b.epoch()
        old = [ctx.b.place(ctx.load(result, at, point, now, is_inside=is_branch)) for result in nest.results]
        new = call_region(nest.node.regions[0], old + updates, ctx.target)
        for result, element in zip(nest.results, new, strict=True):
            ctx.store(result, at, element, point, None if is_branch else inside)


def _listed(ctx: CodegenContext, stage: Stage) -> None:
    """Lanes compute a block of updates and their addresses, which are then applied one by one.

    In sorted indices each update waits for the one before. So if their order is free, a block takes its
    updates from several distant streams in turn.
    """
    b, nest, emitter = ctx.b, stage.nest, LoopEmitter(ctx, stage)
    (var,), is_free = nest.vector, isinstance(nest.node.op, ops.UnorderedScatter)
    streams = _STREAMS if is_free and var.typical >= _STREAMS * _BLOCK else 1
    blocks = ceiling(var.extent, streams * _BLOCK)
    room = streams * _BLOCK + nest.lanes  # A masked vector is stored whole.
    addresses = b.allocate(room * INDEX.itemsize)
    lists = [b.allocate(room * x.dtype.itemsize) for x in nest.results]
    for outer in emitter.over([other for other in nest.variables if other is not var], [Point()]):
        for block in indices_below(ctx, blocks):
            for stream in indices_below(ctx, streams):
                start, origin = (stream * blocks + block) * _BLOCK, ctx.scalar(stream * _BLOCK)
                filled = maximum(ctx.scalar(start * -1 + var.extent), 0)
                for (point,) in emitter.within(var, start, _BLOCK).over([var], outer):
                    place = origin + ctx.scalar(point.indices[var] - Index.of(point.lane) - start)
                    for buffer, entries in zip([addresses, *lists], _entries(ctx, nest, point), strict=True):
                        b.store(buffer, place, entries.splat(point.lanes))
                if streams > 1:
                    with b.loop(filled, _BLOCK, most_steps=_BLOCK) as place:
                        b.store(addresses, origin + place, constant(_DROPPED))
            count = minimum(ctx.scalar(block * -_BLOCK + var.extent), _BLOCK)
            with b.loop(0, count, most_steps=_BLOCK) as place:
                for k in range(streams):
                    _apply(ctx, nest, addresses, lists, place + k * _BLOCK)


def _entries(ctx: CodegenContext, nest: Nest, point: Point) -> list[Expr]:
    """The address of an update, and its elements as memory holds them."""
    formula, result = Formula(ctx, point), nest.results[0]
    at = formula.indices(nest.writes)
    address = ctx.number(ctx.windows[result].address(at), point).cast(INDEX)
    inside = ctx.inside_all(at, result.shape, point)
    updates = [to_memory(formula.value(term), term.value.dtype) for term in nest.inputs]
    return [address if inside is None else select(inside, address, _DROPPED), *updates]


def _apply(ctx: CodegenContext, nest: Nest, addresses: Buffer, lists: Sequence[Buffer], place: Expr) -> None:
    b, dtypes = ctx.b, [x.dtype for x in nest.results]
    targets, address = [ctx.windows[x].buffer for x in nest.results], b.load(addresses, INDEX, place)

    def read(buffers: Sequence[Buffer], at: Expr) -> list[Expr]:
        pairs = zip(buffers, dtypes, strict=True)
        return [from_memory(b.load(buffer, memory_dtype(dtype), at), dtype) for buffer, dtype in pairs]

    with b.when(address >= 0):
        new = call_region(nest.node.regions[0], read(targets, address) + read(lists, place), ctx.target)
        for buffer, element, dtype in zip(targets, new, dtypes, strict=True):
            b.store(buffer, address, to_memory(element, dtype))


def _banded(ctx: CodegenContext, stage: Stage, op: ops.BandedScatter) -> None:
    """A task lists the updates to its own rows first, since a branch on each would be hard to predict."""
    b, nest, emitter = ctx.b, stage.nest, LoopEmitter(ctx, stage)
    count = len(nest.variables) - len(op.axes.window)
    (band, *outer, var), window = nest.variables[:count], nest.variables[count:]
    axis, own = op.axes.indexed[0], stage.loops[band]
    rows = ctx.size(ceiling(nest.results[0].shape[axis], op.bands))
    low, width = ctx.scalar(own.start) * rows, (rows * own.extent).cast(DType.U64)
    positions = b.allocate(_BLOCK * INDEX.itemsize)
    for (point,) in emitter.over(outer, [Point()]):
        for block in indices_below(ctx, ceiling(var.extent, _BLOCK)):
            start, found = block * _BLOCK, b.variable(constant(0))
            for (each,) in emitter.within(var, start, _BLOCK).over([var], [point]):
                (row,) = Formula(ctx, each).indices((nest.writes[axis],))
                b.store(positions, b.get(found), ctx.scalar(each.indices[var]))
                b.set(found, b.get(found) + ((ctx.scalar(row) - low).cast(DType.U64) < width).cast(INDEX))
            with ctx.only_if(b.get(found) > 0), b.loop(0, b.get(found), most_steps=_BLOCK) as number:
                chosen = point.at({var: ctx.bind(b.load(positions, INDEX, number), 0, var.high)})
                for (each,) in emitter.over(window, [chosen]):
                    _update(ctx, nest, each)
