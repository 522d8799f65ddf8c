"""A convolution is a product with a view of the padded input's windows. No window is ever copied."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Shape, other_axes
from tensorweld.library.tensor import Tensor
from tensorweld.passes.lower.integers import is_narrow
from tensorweld.passes.lower.matmul import sum_of_products, working_dtype
from tensorweld.passes.lower.panels import is_large_weight, panel_product
from tensorweld.passes.lower.reduce import reduce_monoid
from tensorweld.passes.lower.tiles import Machine, register_tile
from tensorweld.passes.lower.windows import padded, windows_view
from tensorweld.passes.lower.winograd import is_even, winograd, winograd_block

_MAX_PHASES = 8
_WORTH_PHASES = 1 << 18  # Multiplications.
_SHORT_ROW = 6
_KEEP_ROW_ORDER = 0.85  # Another axis must beat this share of the last one's cost to make the register tile.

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


def lower_convolution(
    b: Builder, op: ops.Convolution, x: Value, kernel: Value, machine: Machine, exact: bool
) -> Value:
    shape = op.infer([x.type, kernel.type], ())[0].shape
    if exact or not (block := winograd_block(op, kernel, shape, machine)):
        return _direct(b, op, x, kernel, machine)
    weights = kernel.op
    assert isinstance(weights, ops.Constant)
    return b.branch(
        is_even(b, op, x, weights, block, shape),
        lambda b, x: winograd(b, op, x, weights, block, shape, machine),
        lambda b, x: _direct(b, op, x, b.add(weights), machine),
        x,
    )


def _direct(b: Builder, op: ops.Convolution, x: Value, kernel: Value, machine: Machine) -> Value:
    wide = working_dtype(x.dtype)
    image, taps = Tensor(b, b.convert(x, wide)), Tensor(b, b.convert(kernel, wide))
    channels = x.shape[-1]
    if op.feature_groups == 1 and channels > 2 and is_narrow(image.value) and is_narrow(taps.value):
        # Narrow integers are multiplied in groups of up to four.
        image, taps = image.pad(-1, 0, -channels % 4), taps.pad(-2, 0, -channels % 4)
    return b.convert(convolve(b, op, image.value, taps.value, partial(_in_panels, machine)), x.dtype)


def convolve(b: Builder, op: ops.Convolution, x: Value, kernel: Value, multiply: Multiply) -> Value:
    """The result is in the working type."""
    sliding, shape = op.sliding, op.infer([x.type, kernel.type], ())[0].shape
    phases = sliding.input_dilation
    if math.prod(phases) <= _MAX_PHASES and math.prod(shape[:-1]) * kernel.type.size >= _WORTH_PHASES:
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
    depth = [part for part in [*depth, (inputs, features, 1)] if part[0] > 1] or [(1, features, 1)]
    kernel = b.reshape(kernel, (*(size for size, _, _ in depth), groups, outputs // groups))
    return Unfolded(x, kernel, group, rows, depth, inputs)


def _in_panels(machine: Machine, b: Builder, unfolded: Unfolded) -> Value:
    x, rows, groups, outputs = unfolded.x, unfolded.rows, unfolded.groups, unfolded.outputs
    lanes, inputs = machine.target.lanes(x.dtype), unfolded.inputs
    if outputs == 1 or (inputs == 1 and groups > 1) or 4 * outputs <= lanes <= inputs:
        # Too few outputs share an input to fill a panel, so the lanes run along the groups or the inputs.
        return unfolded.summed(b)
    # A register tile's rows should be near each other. In a kernel's gradient, the last axis is tiny.
    costs = [register_tile(size, outputs, x.dtype, machine.target).cycles / size for size, _, _ in rows]
    costs[-1] *= _KEEP_ROW_ORDER
    best = costs.index(min(costs)) if rows[-1][0] < _SHORT_ROW else len(rows) - 1
    order = (*other_axes(len(rows), (best,)), best)
    windows = b.add(windows_view([unfolded.group, *(rows[k] for k in order), *unfolded.depth]), x)
    weights = unfolded.weights(b)
    usual_rows = math.prod(size for size, _, _ in rows[1:]) if is_large_weight(weights) else 0
    result = panel_product(b, windows, weights, 1, True, machine, usual_rows)
    if groups == 1 and best == len(rows) - 1:
        return result
    return b.transpose(result, (*(1 + order.index(k) for k in range(len(rows))), 0, len(rows) + 1))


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
                low=_with(sliding.low, axis, -start),
                high=_with(sliding.high, axis, high),
                input_dilation=_with(sliding.input_dilation, axis, 1),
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


def _with(entries: Shape, axis: int, entry: int) -> Shape:
    return (*entries[:axis], entry, *entries[axis + 1 :])
