"""Matrix products and convolutions, in the blocks that `plan.gpu.products` chose."""

from collections.abc import Iterator
from dataclasses import replace

from tensorweld.ir.ops import Fn
from tensorweld.kernels.formula import Formula, combine
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.gpu.panels import Panel
from tensorweld.kernels.gpu.sums import Run, ThreadSums, WarpSums
from tensorweld.kernels.gpu.walk import Step, Walk
from tensorweld.kernels.loops.expr import minimum
from tensorweld.plan.gpu.products import Blocking, blocking, product_loops
from tensorweld.plan.index import Index, Var, flatten, unflatten
from tensorweld.plan.steps import Stage
from tensorweld.target.gpu import VECTOR_BYTES


def emit_product(frame: GridFrame, stage: Stage) -> None:
    nest, cut = stage.nest, blocking(stage, frame.threads, frame.gpu)
    batches, rows, columns, depth = (Walk.of(stage, loops) for loops in product_loops(nest))
    left, right = Panel(frame, stage, cut, False), Panel(frame, stage, cut, True)
    parts = batches.size, -(-rows.size // cut.rows), -(-columns.size // cut.columns)
    for part in frame.count(parts[0] * parts[1] * parts[2]):
        number, down, across = unflatten(part, parts)
        batch = batches.at(number)
        sums = WarpSums(frame, cut) if cut.on_tensor_cores else ThreadSums(frame, cut)
        left.prepare(batch, down)
        right.prepare(batch, across)
        _sum(frame, sums, (left, right), cut.turns(depth.size))
        for row, column, run in sums.runs() if cut.slices == 1 else _joined(frame, sums, cut):
            step = replace(columns, width=len(run)).at(
                across * cut.columns + column, rows.at(down * cut.rows + row, batch)
            )
            with frame.guard(frame.holds(step.guards)):
                at = Formula(frame, step.points[0]).indices(nest.writes)
                frame.store_lanes(nest.results[0], at, run, step)


def _sum(frame: GridFrame, sums: ThreadSums | WarpSums, panels: tuple[Panel, Panel], turns: int) -> None:
    """The loads for the next turn are under way while this one adds. The last turn loads its own again."""
    for panel, elements in [(panel, panel.fetch(Index())) for panel in panels]:
        panel.share(elements, Index())
    frame.barrier()
    for turn in frame.count(turns):
        following = frame.bind(minimum(frame.scalar(turn + 1), turns - 1), 0, turns - 1)
        fetched = [(panel, panel.fetch(following)) for panel in panels if turns > 1]
        sums.add(*panels, turn % 2)
        for panel, elements in fetched:
            panel.share(elements, (turn + 1) % 2)
        frame.barrier()


def _joined(frame: GridFrame, sums: ThreadSums | WarpSums, cut: Blocking) -> Iterator[Run]:
    """Adds up the slices, through shared memory."""
    dtype, shape = cut.sum_dtype, (cut.slices, cut.rows, cut.columns)
    buffer = frame.scratch(0, cut.slices * cut.rows * cut.columns * dtype.itemsize)
    for row, column, run in sums.runs():
        step = Step(lane=Var(0, len(run) - 1))
        frame.write(buffer, dtype, flatten((sums.slice, row, column + Index.of(step.lane)), shape), run, step)
    frame.barrier()
    width = min(cut.columns, VECTOR_BYTES // dtype.itemsize, max(1, cut.rows * cut.columns // frame.threads))
    step, now = Step(lane=Var(0, width - 1)), frame.b.epoch()
    for number in frame.deal(cut.rows * cut.columns // width):
        row, column = unflatten(number * width, shape[1:])
        places = [flatten((Index(k), row, column + Index.of(step.lane)), shape) for k in range(cut.slices)]
        totals = []
        for point in step.points:
            parts = [frame.read(buffer, dtype, place, point, now) for place in places]
            while len(parts) > 1:
                parts = [*parts[2:], combine(Fn.ADD, parts[0], parts[1], dtype, frame.target)]
            totals += parts
        yield row, column, totals
    frame.barrier()
