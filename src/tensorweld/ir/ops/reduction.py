"""Ops that combine or order many elements: reductions, products and sorts."""

from dataclasses import dataclass

from tensorweld.errors import ShapeError
from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops import checks
from tensorweld.ir.ops.checks import check_axes, scalars
from tensorweld.ir.sizes import fits, same
from tensorweld.ir.types import Axes, DType, Shape, TensorType, other_axes, pick


def _reduced_operands(operands: Types, regions: Regions) -> Types:
    """Checks n tensors followed by n initial values, and returns the tensors."""
    tensors = operands[: len(operands) // 2]
    checks.check_same_shape(tensors)
    initial = list(operands[len(tensors) :])
    if initial != scalars(tensors):
        raise ShapeError(f"the initial values must be {scalars(tensors)}, not {initial}")
    checks.check_combiner(regions, tensors)
    return tensors


@dataclass(frozen=True, slots=True)
class Reduce(Op):
    """Operands: n tensors, then n scalars, which enter each result once, before the elements."""

    axes: Axes

    def infer(self, operands: Types, regions: Regions) -> Types:
        tensors = _reduced_operands(operands, regions)
        check_axes(self.axes, tensors[0].rank)
        return [TensorType(x.dtype, pick(x.shape, other_axes(x.rank, self.axes))) for x in tensors]


@dataclass(frozen=True, slots=True)
class Sliding:
    """How a window slides over an input that is first dilated and then padded. One entry an axis."""

    strides: Shape
    low: Shape
    high: Shape
    input_dilation: Shape
    window_dilation: Shape

    @property
    def is_plain(self) -> bool:
        """Whether there is an axis, and the window moves along each a step at a time, with no dilation."""
        return {*self.strides, *self.input_dilation, *self.window_dilation} == {1}

    def is_running(self, axis: int, size: int, window: Shape) -> bool:
        """Whether it is that of a running total along the axis, which may then be empty."""
        return self.is_plain and same((window[axis], self.low[axis] + self.high[axis] + 1), (size, size))

    def positions(self, shape: Shape, window: Shape) -> Shape:
        """How many places the window takes along each axis."""
        steps = {
            "strides": self.strides,
            "input_dilation": self.input_dilation,
            "window_dilation": self.window_dilation,
        }
        checks.check_lengths(len(shape), window=window, padding=self.low, high_padding=self.high, **steps)
        checks.check_at_least(1, **steps)
        counts = []
        for axis, size in enumerate(shape):
            padded = self.low[axis] + _dilated(size, self.input_dilation[axis]) + self.high[axis]
            span = _dilated(window[axis], self.window_dilation[axis])
            count = (padded - span) // self.strides[axis] + 1
            is_empty = not (self.is_running(axis, size, window) or (fits(span, padded) and fits(1, padded)))
            counts.append(0 if is_empty else count)
        return tuple(counts)


def _dilated(size: int, dilation: int) -> int:
    return size if dilation == 1 else (size - 1) * dilation + 1 if size else 0


@dataclass(frozen=True, slots=True)
class ReduceWindow(Op):
    """Operands as for Reduce. Padding and the holes of dilation hold the initial values."""

    window: Shape
    sliding: Sliding

    def infer(self, operands: Types, regions: Regions) -> Types:
        tensors = _reduced_operands(operands, regions)
        shape = self.sliding.positions(tensors[0].shape, self.window)
        moving = (
            at for at, n in enumerate(tensors[0].shape) if not self.sliding.is_running(at, n, self.window)
        )
        checks.check_at_least(1, window=pick(self.window, tuple(moving)))
        return [TensorType(x.dtype, shape) for x in tensors]


@dataclass(frozen=True, slots=True)
class Dot(Op):
    """StableHLO's dot_general, with operands and result of one element type.

    The result's axes are the batch axes, the left operand's free axes, then the right one's.
    """

    lhs_contract: Axes
    rhs_contract: Axes
    lhs_batch: Axes = ()
    rhs_batch: Axes = ()

    def infer(self, operands: Types, regions: Regions) -> Types:
        lhs, rhs = checks.exactly(2, operands)
        checks.check_same_dtype(lhs, rhs)
        left, right = self.lhs_batch + self.lhs_contract, self.rhs_batch + self.rhs_contract
        check_axes(left, lhs.rank)
        check_axes(right, rhs.rank)
        if len(self.lhs_batch) != len(self.rhs_batch) or pick(lhs.shape, left) != pick(rhs.shape, right):
            raise ShapeError(
                f"cannot multiply {lhs} by {rhs}: dimensions {list(left)} have sizes "
                f"{list(pick(lhs.shape, left))}, against {list(pick(rhs.shape, right))} for {list(right)}"
            )
        shape = pick(lhs.shape, self.lhs_batch + other_axes(lhs.rank, left))
        return [TensorType(lhs.dtype, shape + pick(rhs.shape, other_axes(rhs.rank, right)))]


@dataclass(frozen=True, slots=True)
class Convolution(Op):
    """StableHLO's convolution in one layout and one element type; other layouts are transposes of it.

    Input [batch, *space, features], kernel [*space, features / feature_groups, outputs], and result
    [batch / batch_groups, *space, outputs].
    """

    sliding: Sliding
    feature_groups: int = 1
    batch_groups: int = 1

    def infer(self, operands: Types, regions: Regions) -> Types:
        x, kernel = checks.exactly(2, operands)
        checks.check_same_dtype(x, kernel)
        if x.rank < 2 or x.rank != kernel.rank:
            raise ShapeError(f"the input {x} and the kernel {kernel} must have one rank, of at least 2")
        groups = self.feature_groups, self.batch_groups
        if (
            min(groups) != 1
            or x.shape[0] % self.batch_groups
            or x.shape[-1] != kernel.shape[-2] * self.feature_groups
            or kernel.shape[-1] % max(groups)
        ):
            raise ShapeError(
                f"a batch of {x.shape[0]} with {x.shape[-1]} features does not fit a kernel with "
                f"{kernel.shape[-2]} inputs and {kernel.shape[-1]} outputs, in {self.feature_groups} "
                f"feature groups and {self.batch_groups} batch groups"
            )
        space = self.sliding.positions(x.shape[1:-1], kernel.shape[:-2])
        return [TensorType(x.dtype, (x.shape[0] // self.batch_groups, *space, kernel.shape[-1]))]


@dataclass(frozen=True, slots=True)
class Sort(Op):
    """A stable sort of n tensors together. The region takes a pair from each, and says "goes before"."""

    axis: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        checks.check_same_shape(operands)
        check_axes((self.axis,), operands[0].rank)
        pairs = [element for element in scalars(operands) for _ in range(2)]
        checks.check_region("comparator", checks.only_region(regions), pairs, [TensorType(DType.BOOL)])
        return operands


@dataclass(frozen=True, slots=True)
class TopK(Op):
    """The k largest along the last axis, and their i32 indices.

    Floats are in the total order, and ties go to the lower index.
    """

    k: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        (x,) = checks.exactly(1, operands)
        if not x.rank or not (fits(0, self.k) and fits(self.k, x.shape[-1])) or x.dtype.is_complex:
            raise ShapeError(f"cannot take the {self.k} largest along the last dimension of {x}")
        shape = (*x.shape[:-1], self.k)
        return [TensorType(x.dtype, shape), TensorType(DType.I32, shape)]
