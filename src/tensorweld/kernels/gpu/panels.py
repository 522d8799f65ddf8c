"""One factor of a product, on its way through shared memory."""

import math
from dataclasses import replace

from tensorweld.ir import ops
from tensorweld.kernels.elements import compute, register_dtype
from tensorweld.kernels.formula import Formula
from tensorweld.kernels.frame import Point
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.gpu.lanes import bytes_saved
from tensorweld.kernels.gpu.walk import Step, Walk
from tensorweld.kernels.loops.expr import from_bits, select
from tensorweld.kernels.loops.statements import Variable
from tensorweld.plan.gpu.products import Blocking, product_loops
from tensorweld.plan.gpu.teams import consecutive_bytes
from tensorweld.plan.index import Index, Var, flatten
from tensorweld.plan.steps import Stage
from tensorweld.target.gpu import VECTOR_BYTES


class Panel:
    """Its `side` is the rows of the left factor, or the columns of the right.

    `fetch` computes its elements into registers, and `share` stores those. In between, the block can use
    the panel before, so that it does not wait for memory.
    """

    def __init__(self, frame: GridFrame, stage: Stage, cut: Blocking, is_right: bool) -> None:
        nest, (_, rows, columns, depth) = stage.nest, product_loops(stage.nest)
        self._frame, self._cut, self._term = frame, cut, nest.inputs[is_right]
        self._side = cut.columns if is_right else cut.rows
        self.buffer = frame.scratch(cut.panel_bytes(cut.rows) * is_right, cut.panel_bytes(self._side))
        self._free, self._depth = Walk.of(stage, columns if is_right else rows), Walk.of(stage, depth)
        self._reads = [term for term in nest.reads if not term.variables.isdisjoint(self._free.loops)]
        self._along_depth = self._consecutive(self._depth) >= self._consecutive(self._free)
        self._width = 1
        self._held: list[list[Variable]] = []

    def address(self, free: Index, depth: Index) -> Index:
        return flatten(
            (free, depth) if self._cut.on_tensor_cores else (depth, free), self._cut.panel_shape(self._side)
        )

    def prepare(self, batch: Step, part: Index) -> None:
        """For the part with this number along the side."""
        self._batch, self._first = batch, part * self._side
        run = self._cut.depth if self._along_depth else self._side
        share = max(1, self._side * self._cut.depth // self._frame.threads)
        self._width = math.gcd(VECTOR_BYTES // self._term.value.dtype.itemsize, run, share)
        any_turn = Index.of(Var(0, -(-self._depth.size // self._cut.depth) - 1))
        if not bytes_saved(self._frame, self._reads, self._step(self._places()[0], any_turn)):
            self._width = 1
        zero = from_bits(0, register_dtype(self._cut.dtype))
        self._held = [[self._frame.b.variable(zero) for _ in range(self._width)] for _ in self._places()]

    def fetch(self, turn: Index) -> None:
        frame, source, dtype = self._frame, self._term.value.dtype, self._cut.dtype
        for place, variables in zip(self._places(), self._held, strict=True):
            for point, variable in zip(self._step(place, turn).points, variables, strict=True):
                element = Formula(frame, point).value(self._term)
                if source is not dtype:
                    element = compute(ops.Convert(dtype), [element], [source], frame.target)
                depth = turn * self._cut.depth + place[1] + point.column * self._along_depth
                # Rows past the end may hold anything, as they are not stored. But every depth is summed.
                is_real = frame.inside(depth, self._depth.size, point)
                frame.b.set(variable, element if is_real is None else select(is_real, element, 0))

    def share(self) -> None:
        frame, step = self._frame, Step(lane=Var(0, self._width - 1))
        lane = Index.of(step.lane)
        for (free, depth), variables in zip(self._places(), self._held, strict=True):
            address = (
                self.address(free, depth + lane) if self._along_depth else self.address(free + lane, depth)
            )
            with frame.guard(frame.inside_all((free, depth), (self._side, self._cut.depth), Point())):
                frame.write(self.buffer, self._cut.dtype, address, list(map(frame.b.get, variables)), step)

    def _consecutive(self, walk: Walk) -> int:
        moving = [var for var, span in walk.loops.items() if span.extent > 1]
        return consecutive_bytes(self._reads, moving[-1]) if moving else 0

    def _places(self) -> list[tuple[Index, Index]]:
        """Along the side and the depth, where each of this thread's runs starts."""
        frame, depth, side = self._frame, self._cut.depth, self._side
        starts = [(frame.own + k) * self._width for k in range(0, side * depth // self._width, frame.threads)]
        return [(x // depth, x % depth) if self._along_depth else (x % side, x // side) for x in starts]

    def _step(self, place: tuple[Index, Index], turn: Index) -> Step:
        free, depth = self._first + place[0], turn * self._cut.depth + place[1]
        if self._along_depth:
            return replace(self._depth, width=self._width).at(depth, self._free.at(free, self._batch))
        return replace(self._free, width=self._width).at(free, self._depth.at(depth, self._batch))
