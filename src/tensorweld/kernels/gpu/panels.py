"""One factor of a product, on its way through shared memory."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorweld.ir import ops
from tensorweld.kernels.elements import compute
from tensorweld.kernels.formula import Formula
from tensorweld.kernels.frame import Point
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.gpu.lanes import bytes_saved
from tensorweld.kernels.gpu.walk import Step, Walk
from tensorweld.kernels.loops.expr import Expr, Prim, select
from tensorweld.plan.gpu.products import Blocking, product_loops
from tensorweld.plan.gpu.teams import consecutive_bytes
from tensorweld.plan.index import Index, Var
from tensorweld.plan.steps import Stage
from tensorweld.target.gpu import VECTOR_BYTES

_TRANSPOSED_BYTES = 32


class Panel:
    """Its `side` is the rows of the left factor, or the columns of the right.

    `fetch` starts the loads of its elements, and `share` computes and stores those. In between, the block can
    use the panel before, so that it does not wait for memory. The two take turns in the halves of `buffer`.
    """

    def __init__(self, frame: GridFrame, stage: Stage, cut: Blocking, is_right: bool) -> None:
        nest, (_, rows, columns, depth) = stage.nest, product_loops(stage.nest)
        self._frame, self._cut, self._term = frame, cut, nest.inputs[is_right]
        self.is_right = is_right
        self._side = cut.columns if is_right else cut.rows
        self.buffer = frame.scratch(cut.panel_bytes(cut.rows) * is_right, cut.panel_bytes(self._side))
        self._free, self._depth = Walk.of(stage, columns if is_right else rows), Walk.of(stage, depth)
        self._reads = [term for term in nest.reads if not term.variables.isdisjoint(self._free.loops)]
        self._along_depth = self._consecutive(self._depth) >= self._consecutive(self._free)
        # The tensor cores want the depth last, but a warp can transpose two-byte elements as it loads them.
        self.has_depth_last = cut.on_tensor_cores and (self._along_depth or cut.dtype.itemsize != 2)
        self._width = 1

    def address(self, half: Index, free: Index, depth: Index) -> Index:
        cut, start = self._cut, half * (self.buffer.nbytes // 2 // self._cut.dtype.itemsize)
        if self.has_depth_last:
            return start + free * (cut.depth + cut.padding) + depth
        return start + depth * (self._side + cut.padding) + free

    def prepare(self, batch: Step, part: Index) -> None:
        """For the part with this number along the side."""
        self._batch, self._first = batch, part * self._side
        run = self._cut.depth if self._along_depth else self._side
        share = max(1, self._side * self._cut.depth // self._frame.threads)
        self._width = math.gcd(VECTOR_BYTES // self._term.value.dtype.itemsize, run, share)
        any_turn = Index.of(Var(0, self._cut.turns(self._depth.size) - 1))
        if not bytes_saved(self._frame, self._reads, self._step(self._places()[0], any_turn)):
            self._width = 1

    def fetch(self, turn: Index) -> list[list[Expr]]:
        runs = [
            [self._element(point, place, turn) for point in self._step(place, turn).points]
            for place in self._places()
        ]
        for load in _loads([element for run in runs for element in run]):
            self._frame.b.place(load)
        return runs

    def share(self, runs: Sequence[Sequence[Expr]], half: Index) -> None:
        frame, step = self._frame, Step(lane=Var(0, self._width - 1))
        lane = Index.of(step.lane)
        for (free, depth), run in zip(self._places(), runs, strict=True):
            at = (free, depth + lane) if self._along_depth else (free + lane, depth)
            with frame.guard(frame.inside_all((free, depth), (self._side, self._cut.depth), Point())):
                frame.write(self.buffer, self._cut.dtype, self.address(half, *at), run, step)

    def _element(self, point: Point, place: tuple[Index, Index], turn: Index) -> Expr:
        frame, source, dtype = self._frame, self._term.value.dtype, self._cut.dtype
        element = Formula(frame, point).value(self._term)
        if source is not dtype:
            element = compute(ops.Convert(dtype), [element], [source], frame.target)
        depth = turn * self._cut.depth + place[1] + point.column * self._along_depth
        # Rows past the end may hold anything, as they are not stored. But every depth is summed.
        is_real = frame.inside(depth, self._depth.size, point)
        return element if is_real is None else select(is_real, element, 0)

    def _consecutive(self, walk: Walk) -> int:
        moving = [var for var, span in walk.loops.items() if span.extent > 1]
        return consecutive_bytes(self._reads, moving[-1]) if moving else 0

    def _places(self) -> list[tuple[Index, Index]]:
        """Along the side and the depth, where each of this thread's runs starts."""
        frame, depth, side = self._frame, self._cut.depth, self._side
        starts = [(frame.own + k) * self._width for k in range(0, side * depth // self._width, frame.threads)]
        run, across = (depth, side) if self._along_depth else (side, depth)
        if self._along_depth != self.has_depth_last:  # Longer runs would be stored in the same few banks.
            run = min(run, max(self._width, _TRANSPOSED_BYTES // self._cut.dtype.itemsize))
        places = [(x // run % across, x // (run * across) * run + x % run) for x in starts]
        return places if self._along_depth else [(along, row) for row, along in places]

    def _step(self, place: tuple[Index, Index], turn: Index) -> Step:
        free, depth = self._first + place[0], turn * self._cut.depth + place[1]
        if self._along_depth:
            return replace(self._depth, width=self._width).at(depth, self._free.at(free, self._batch))
        return replace(self._free, width=self._width).at(free, self._depth.at(depth, self._batch))


def _loads(exprs: Sequence[Expr]) -> list[Expr]:
    pending, seen, loads = list(reversed(exprs)), set(), []
    while pending:
        if (expr := pending.pop()) not in seen:
            seen.add(expr)
            if expr.prim is Prim.LOAD:
                loads.append(expr)
            else:
                pending += reversed(expr.args)
    return loads
