"""Matrix products and convolutions, in the blocks that `plan.gpu.products` chose."""

from dataclasses import replace

from tensorweld.kernels.formula import Formula
from tensorweld.kernels.frame import Point
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.gpu.panels import Panel
from tensorweld.kernels.gpu.sums import ThreadSums, WarpSums
from tensorweld.kernels.gpu.walk import Walk
from tensorweld.plan.gpu.products import blocking, product_loops
from tensorweld.plan.index import unflatten
from tensorweld.plan.steps import Stage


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
        _sum(frame, sums, left, right, -(-depth.size // cut.depth))
        for row, column, run in sums.runs():
            step = replace(columns, width=len(run)).at(
                across * cut.columns + column, rows.at(down * cut.rows + row, batch)
            )
            with frame.guard(frame.holds(step.guards)):
                at = Formula(frame, step.points[0]).indices(nest.writes)
                frame.store_lanes(nest.results[0], at, list(map(frame.b.get, run)), step)


def _sum(frame: GridFrame, sums: ThreadSums | WarpSums, left: Panel, right: Panel, turns: int) -> None:
    """Each turn fetches the panels of the next. A first turn only fetches, and a last only adds."""
    for turn in frame.count(turns + 1):
        with frame.guard(frame.inside(turn, turns, Point())):
            fetched = frame.bind(frame.scalar(turn), 0, turns - 1)
            left.fetch(fetched)
            right.fetch(fetched)
        with frame.guard(frame.scalar(turn) > 0):
            sums.add(left, right)
        frame.barrier()
        left.share()
        right.share()
        frame.barrier()
