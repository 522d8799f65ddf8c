"""Ops that make or move elements at places known at compile time."""

import math
from dataclasses import dataclass

from tensorweld.errors import ShapeError
from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops.checks import check_at_least, check_axes, check_lengths, check_same_dtype, exactly
from tensorweld.ir.sizes import fits, larger, same
from tensorweld.ir.types import Axes, DType, Shape, TensorType, other_axes, pick


@dataclass(frozen=True, slots=True)
class Iota(Op):
    type: TensorType
    axis: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        exactly(0, operands)
        check_axes((self.axis,), self.type.rank)
        if self.type.dtype is DType.BOOL:
            raise ShapeError("iota cannot count in booleans")
        return [self.type]


@dataclass(frozen=True, slots=True)
class View(Op):
    """The base of the ops that only give their one operand's elements new indices."""


@dataclass(frozen=True, slots=True)
class Broadcast(View):
    """Axis `i` of the operand becomes axis `axes[i]` of the result."""

    shape: Shape
    axes: Axes

    def infer(self, operands: Types, regions: Regions) -> Types:
        (x,) = exactly(1, operands)
        check_lengths(x.rank, dimensions=self.axes)
        check_axes(self.axes, len(self.shape))
        check_at_least(0, sizes=self.shape)
        pairs = zip(x.shape, pick(self.shape, self.axes), strict=True)
        if not all(same(size, 1) or size == whole or size == 1 for size, whole in pairs):
            raise ShapeError(f"cannot broadcast {x} to {list(self.shape)} along {list(self.axes)}")
        return [TensorType(x.dtype, self.shape)]


@dataclass(frozen=True, slots=True)
class Reshape(View):
    shape: Shape

    def infer(self, operands: Types, regions: Regions) -> Types:
        (x,) = exactly(1, operands)
        check_at_least(0, sizes=self.shape)
        if math.prod(self.shape) != x.size:
            raise ShapeError(f"cannot reshape {x} to {list(self.shape)}: the element counts differ")
        return [TensorType(x.dtype, self.shape)]


@dataclass(frozen=True, slots=True)
class Transpose(View):
    """Axis `i` of the result is axis `axes[i]` of the operand."""

    axes: Axes

    def infer(self, operands: Types, regions: Regions) -> Types:
        (x,) = exactly(1, operands)
        if sorted(self.axes) != list(range(x.rank)):
            raise ShapeError(f"{list(self.axes)} must name each dimension of {x} exactly once")
        return [TensorType(x.dtype, pick(x.shape, self.axes))]


@dataclass(frozen=True, slots=True)
class Reverse(View):
    axes: Axes

    def infer(self, operands: Types, regions: Regions) -> Types:
        (x,) = exactly(1, operands)
        check_axes(self.axes, x.rank)
        return [x]


@dataclass(frozen=True, slots=True)
class Slice(View):
    starts: Shape
    limits: Shape
    strides: Shape

    def infer(self, operands: Types, regions: Regions) -> Types:
        (x,) = exactly(1, operands)
        check_lengths(x.rank, starts=self.starts, limits=self.limits, strides=self.strides)
        check_at_least(1, strides=self.strides)
        shape = []
        for size, start, limit, stride in zip(x.shape, self.starts, self.limits, self.strides, strict=True):
            if not (fits(0, start) and fits(start, limit) and fits(limit, size)):
                raise ShapeError(f"the range {start}:{limit} is outside a dimension of {size} in {x}")
            shape.append(-((start - limit) // stride))
        return [TensorType(x.dtype, tuple(shape))]


@dataclass(frozen=True, slots=True)
class Pad(Op):
    """Operands: the tensor and a scalar. Negative edges crop, after the interior is padded."""

    low: Shape
    high: Shape
    interior: Shape

    def infer(self, operands: Types, regions: Regions) -> Types:
        x, fill = exactly(2, operands)
        if fill != TensorType(x.dtype):
            raise ShapeError(f"the padding of {x} must be a scalar {x.dtype}, not {fill}")
        check_lengths(x.rank, low=self.low, high=self.high, interior=self.interior)
        check_at_least(0, interior=self.interior)
        shape = tuple(
            low + size + (larger(size - 1, 0) * gap if gap else 0) + high
            for size, low, high, gap in zip(x.shape, self.low, self.high, self.interior, strict=True)
        )
        check_at_least(0, sizes=shape)
        return [TensorType(x.dtype, shape)]


@dataclass(frozen=True, slots=True)
class Concatenate(Op):
    axis: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        if not operands:
            raise ShapeError("there is nothing to concatenate")
        first = operands[0]
        check_axes((self.axis,), first.rank)
        check_same_dtype(*operands)
        rest = other_axes(first.rank, (self.axis,))
        for x in operands:
            if x.rank != first.rank or pick(x.shape, rest) != pick(first.shape, rest):
                raise ShapeError(f"cannot concatenate {first} and {x} along dimension {self.axis}")
        total = sum(x.shape[self.axis] for x in operands)
        return [TensorType(first.dtype, (*first.shape[: self.axis], total, *first.shape[self.axis + 1 :]))]
