"""What lowering a dot or a convolution needs on any machine.

A convolution is a product with a view of the padded input's windows. No window is ever copied.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.axes import with_entry
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import estimate, is_symbolic
from tensorweld.ir.types import DType, Kind, Shape, other_axes
from tensorweld.passes.lower.reduce import reduce_monoid
from tensorweld.passes.lower.windows import padded, windows_view

_MAX_PHASES = 8
_WORTH_PHASES = 1 << 18  # Multiplications.


def working_dtype(dtype: DType) -> DType:
    """Narrow integers wrap to the same low bits, and booleans count the true products."""
    return DType.I32 if dtype.kind in Kind.BITS and dtype.bits < 32 else dtype.accumulator


@dataclass(frozen=True, slots=True)
class Factor:
    """An operand, arranged as [*batch, free, depth]."""

    value: Value
    apart: Value  # The same, before the axes of `free` and of the depth were merged.
    free: Shape
    depth_is_last: bool  # In the operand as it was given.
    fixed: bool

    @property
    def count(self) -> int:
        """Its typical number of rows."""
        return estimate(self.value.shape[-2])

    @property
    def depth(self) -> int:
        """Likewise."""
        return estimate(self.value.shape[-1])


def last_in_memory(x: Value) -> int:
    """The axis along which neighbours are adjacent, looking through a transpose."""
    order = x.op.axes if isinstance(x.op, ops.Transpose) else range(x.rank)
    return max((axis for axis in range(x.rank) if x.shape[axis] != 1), key=order.__getitem__, default=0)


def factor_of(b: Builder, x: Value, batch: tuple[int, ...], contract: tuple[int, ...], fixed: bool) -> Factor:
    free = other_axes(x.rank, batch, contract)
    last = last_in_memory(x)
    arranged = b.transpose(b.convert(x, working_dtype(x.dtype)), batch + free + contract)
    leading, sizes = arranged.shape[: len(batch)], arranged.shape[len(batch) : len(batch) + len(free)]
    depth = math.prod(arranged.shape[len(batch) + len(free) :])
    merged = b.reshape(arranged, (*leading, math.prod(sizes), depth))
    return Factor(merged, arranged, sizes, last in contract, fixed)


def summed_dot(b: Builder, op: ops.Dot, lhs: Value, rhs: Value) -> Value:
    """A dot as a plain reduction."""
    left = factor_of(b, lhs, op.lhs_batch, op.lhs_contract, False)
    right = factor_of(b, rhs, op.rhs_batch, op.rhs_contract, False)
    return b.convert(summed_factors(b, left, right, len(op.lhs_batch)), lhs.dtype)


def summed_factors(b: Builder, left: Factor, right: Factor, batch_rank: int) -> Value:
    """The depth goes last if it is last in the larger operand, so that lanes follow memory.

    No axes are merged: an operand may be a view, such as sliding windows, that could not then be inlined.
    """
    batch, depth = left.apart.shape[:batch_rank], left.apart.shape[batch_rank + len(left.free) :]
    larger = left if left.count > right.count else right
    free = (*left.free, *right.free)
    shape = (*batch, *free, *depth) if larger.depth_is_last else (*batch, *depth, *free)
    first = len(shape) - len(depth) if larger.depth_is_last else batch_rank
    summed = tuple(range(first, first + len(depth)))
    kept, end = other_axes(len(shape), summed), batch_rank + len(left.free)
    x = b.broadcast(left.apart, shape, kept[:end] + summed)
    y = b.broadcast(right.apart, shape, kept[:batch_rank] + kept[end:] + summed)
    return sum_of_products(b, x, y, summed)


def sum_of_products(b: Builder, x: Value, y: Value, axes: tuple[int, ...]) -> Value:
    return reduce_monoid(b, Fn.ADD, b.apply(Fn.MULTIPLY, x, y), b.full(0, x.dtype), axes)


_Part: TypeAlias = tuple[int, int, int]  # An axis of a view of windows: its size, operand axis and step.


@dataclass(frozen=True, slots=True)
class Unfolded:
    """A convolution as a product for each group. `x` is padded, and `kernel` is [*depth, groups, outputs]."""

    x: Value
    kernel: Value
    group: _Part
    rows: list[_Part]
    depth: list[_Part]
    inputs: int  # Features in a group.

    @property
    def groups(self) -> int:
        return self.group[0]

    @property
    def outputs(self) -> int:
        """Of one group."""
        return self.kernel.shape[-1]

    def weights(self, b: Builder) -> Value:
        """[groups, *depth, outputs]."""
        depth = len(self.depth)
        return b.transpose(self.kernel, (depth, *range(depth), depth + 1))

    def summed(self, b: Builder) -> Value:
        """The result by a plain reduction."""
        rows, depth, wide = self.rows, self.depth, working_dtype(self.x.dtype)
        view = windows_view([*rows, *depth, self.group, (self.outputs, self.x.rank - 1, 0)])
        weights = b.broadcast(
            b.convert(self.kernel, wide), view.shape, tuple(range(len(rows), len(view.shape)))
        )
        axes = tuple(range(len(rows), len(rows) + len(depth)))
        return sum_of_products(b, b.add(view, b.convert(self.x, wide)), weights, axes)


# Gives the elements of the result in their order, in the working type and in any shape.
Multiply: TypeAlias = Callable[[Builder, Unfolded], Value]


def convolve(b: Builder, op: ops.Convolution, x: Value, kernel: Value, multiply: Multiply) -> Value:
    """The result is in the working type."""
    sliding, shape = op.sliding, op.infer([x.type, kernel.type], ())[0].shape
    phases = sliding.input_dilation
    work = estimate(math.prod(shape[:-1]) * kernel.type.size)
    if (
        math.prod(phases) <= _MAX_PHASES
        and work >= _WORTH_PHASES
        and kernel.type.is_static
        and not is_symbolic(sliding.low)
    ):
        for axis, dilation in enumerate(phases):
            if dilation > 1 and sliding.strides[axis] == sliding.window_dilation[axis] == 1:
                return _by_phases(b, op, x, kernel, axis, shape, multiply)
    unfolded = _unfold(b, op, padded(b, x, b.full(0, x.dtype), sliding, 1), kernel, shape)
    return b.reshape(multiply(b, unfolded), shape)


def _unfold(b: Builder, op: ops.Convolution, x: Value, kernel: Value, shape: Shape) -> Unfolded:
    *window, inputs, outputs = kernel.shape
    groups, features, sliding = op.feature_groups * op.batch_groups, x.rank - 1, op.sliding
    group = (groups, 0, shape[0]) if op.batch_groups > 1 else (groups, features, inputs)
    rows = [(shape[0], 0, 1), *((shape[k + 1], k + 1, step) for k, step in enumerate(sliding.strides))]
    depth = [(size, k + 1, sliding.window_dilation[k]) for k, size in enumerate(window)]
    depth = [part for part in [*depth, (inputs, features, 1)] if part[0] != 1] or [(1, features, 1)]
    kernel = b.reshape(kernel, (*(size for size, _, _ in depth), groups, outputs // groups))
    return Unfolded(x, kernel, group, rows, depth, inputs)


def _by_phases(
    b: Builder, op: ops.Convolution, x: Value, kernel: Value, axis: int, shape: Shape, multiply: Multiply
) -> Value:
    """With the input dilated by d, as in a strided layer's gradient, each d-th output uses each d-th tap."""
    sliding, taps = op.sliding, kernel.shape[axis]
    dilation, low = sliding.input_dilation[axis], sliding.low[axis]
    before, count, after = shape[: axis + 1], -(-shape[axis + 1] // dilation), shape[axis + 2 :]
    parts = []
    for phase in range(dilation):
        first = (low - phase) % dilation
        part = b.broadcast(
            _through_holes(b, kernel, axis, first, dilation), (*before, count, *after), (x.rank - 1,)
        )
        if first < taps:
            used, start = b.slice_axis(kernel, axis, first, taps, dilation), (phase + first - low) // dilation
            high = start + count + used.shape[axis] - 1 - x.shape[axis + 1]
            dense = replace(
                sliding,
                low=with_entry(sliding.low, axis, -start),
                high=with_entry(sliding.high, axis, high),
                input_dilation=with_entry(sliding.input_dilation, axis, 1),
            )
            part = b.apply(Fn.ADD, part, convolve(b, replace(op, sliding=dense), x, used, multiply))
        parts.append(b.reshape(part, (*before, count, 1, *after)))
    woven = b.reshape(b.add(ops.Concatenate(axis + 2), *parts), (*before, count * dilation, *after))
    return b.slice_axis(woven, axis + 1, 0, shape[axis + 1])


def _through_holes(b: Builder, kernel: Value, axis: int, first: int, dilation: int) -> Value:
    """What the taps that meet only zeros add to each output feature: zero, or NaN if one is not finite."""
    kernel = b.convert(kernel, working_dtype(kernel.dtype))
    total = b.full(0, kernel.dtype, kernel.shape[-1:])
    for skipped in range(min(dilation, kernel.shape[axis])):
        if skipped != first and kernel.dtype.is_float:
            taps = b.slice_axis(kernel, axis, skipped, kernel.shape[axis], dilation)
            zeros = b.apply(Fn.MULTIPLY, taps, b.full(0, taps.dtype, taps.shape))
            summed = reduce_monoid(b, Fn.ADD, zeros, b.full(0, taps.dtype), tuple(range(taps.rank - 1)))
            total = b.apply(Fn.ADD, total, summed)
    return total
