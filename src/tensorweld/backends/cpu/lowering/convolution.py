"""Chooses how a CPU computes a convolution: as a product over panels, or by Winograd's transforms.

Winograd's 3x3 convolution: a block of m x m outputs takes (m + 2)^2 multiplications rather than 9 m^2.

The input's blocks and the weights are evaluated as polynomials at m + 2 points along each axis, multiplied
point by point, which is a batch of matrix products over the channels, and interpolated back. The points are
0, some pairs p and -p, and infinity.

Each output gets the rounding errors of its whole block's inputs, and their NaNs. So a run-time test sends
an image with a NaN, or with a pixel far larger than its neighbours, to the direct convolution.
"""

import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import Final

import numpy as np
import xxhash
from numpy.polynomial import polynomial

from tensorweld.backends.cpu.costs import COLD_BYTE
from tensorweld.backends.cpu.lowering.panels import Machine, is_large_weight, panel_product, register_tile
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import estimate, least
from tensorweld.ir.types import Array, DType, Shape, TensorType, other_axes
from tensorweld.library.tensor import Tensor, stack
from tensorweld.passes.lower.integers import is_narrow
from tensorweld.passes.lower.products import Unfolded, convolve, working_dtype
from tensorweld.passes.lower.windows import padded, windows_view

# For each size of block. With 1 and 2, as is usual, the error would be twice as large.
_PAIRS: Final = {2: (1.0,), 4: (0.625, 1.5)}
_TRANSFORM_CYCLES: Final = 7  # For each vector of transformed inputs or outputs.
_WORTHWHILE: Final = 0.9  # Of the direct convolution's cycles.
_CONTRAST: Final = 16  # The most that a block's largest pixel may be, over that of any one output's window.
_LOUDEST: Final = 2.0**70  # With the least gain below, this leaves the transforms room before they overflow.
_LEAST_GAIN: Final = 2.0**-40

_SHORT_ROW = 6
_KEEP_ROW_ORDER = 0.85  # Another axis must beat this share of the last one's cost to make the register tile.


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
    if op.feature_groups == 1 and estimate(channels) > 2 and is_narrow(image.value) and is_narrow(taps.value):
        # Narrow integers are multiplied in groups of up to four.
        image, taps = image.pad(-1, 0, -channels % 4), taps.pad(-2, 0, -channels % 4)
    return b.convert(convolve(b, op, image.value, taps.value, partial(_in_panels, machine)), x.dtype)


def _in_panels(machine: Machine, b: Builder, unfolded: Unfolded) -> Value:
    x, rows, groups, outputs = unfolded.x, unfolded.rows, unfolded.groups, estimate(unfolded.outputs)
    lanes, inputs = machine.target.lanes(x.dtype), estimate(unfolded.inputs)
    if outputs == 1 or (inputs == 1 and groups > 1) or 4 * outputs <= lanes <= inputs:
        # Too few outputs share an input to fill a panel, so the lanes run along the groups or the inputs.
        return unfolded.summed(b)
    # A register tile's rows should be near each other. In a kernel's gradient, the last axis is tiny.
    lengths = [max(estimate(size), 1) for size, _, _ in rows]
    costs = [register_tile(size, outputs, x.dtype, machine.target).cycles / size for size in lengths]
    costs[-1] *= _KEEP_ROW_ORDER
    best = costs.index(min(costs)) if lengths[-1] < _SHORT_ROW else len(rows) - 1
    order = (*other_axes(len(rows), (best,)), best)
    windows = b.add(windows_view([unfolded.group, *(rows[k] for k in order), *unfolded.depth]), x)
    weights = unfolded.weights(b)
    usual_rows = math.prod(size for size, _, _ in rows[1:]) if is_large_weight(weights) else 0
    result = panel_product(b, windows, weights, 1, True, machine, usual_rows)
    if groups == 1 and best == len(rows) - 1:
        return result
    return b.transpose(result, (*(1 + order.index(k) for k in range(len(rows))), 0, len(rows) + 1))


def winograd_block(op: ops.Convolution, kernel: Value, shape: Shape, machine: Machine) -> int | None:
    """The best size of block for a result of this shape, or None if a direct convolution is as good."""
    lanes, shape = machine.target.lanes(kernel.dtype), tuple(map(estimate, shape))
    if not (
        op.sliding.is_plain and op.feature_groups == op.batch_groups == 1 and kernel.shape[:-2] == (3, 3)
    ):
        return None
    inputs, outputs = kernel.shape[2:]
    if not isinstance(kernel.op, ops.Constant) or kernel.dtype not in (DType.F32, DType.F64):
        return None
    if min(inputs, outputs) < max(lanes, 16):
        return None

    def products(count: int, rows: int) -> float:
        multiplying = register_tile(rows, outputs, kernel.dtype, machine.target).cycles
        waiting = machine.is_cold * outputs * kernel.dtype.itemsize * COLD_BYTE
        return count * inputs * (max(multiplying, waiting) + min(multiplying, waiting) / 4)

    def cycles(block: int) -> float:
        blocks, points = shape[0] * -(-shape[1] // block) * -(-shape[2] // block), (block + 2) ** 2
        return products(points, blocks) + blocks * points * (inputs + outputs) / lanes * _TRANSFORM_CYCLES

    best = min(_PAIRS, key=cycles)
    return best if cycles(best) < _WORTHWHILE * products(9, shape[0] * shape[1] * shape[2]) else None


def is_even(
    b: Builder, op: ops.Convolution, x: Value, kernel: ops.Constant, block: int, shape: Shape
) -> Value:
    """Whether no output's block has an input that would swamp those of its own window."""
    batch, height, width, _ = shape
    down, across, points = -(-height // block), -(-width // block), block + 2
    gains = Tensor(b, b.add(_gains(kernel))).broadcast(x.shape, (3,))
    sizes = _stored([(abs(Tensor(b, x)) * gains).sum((3,))], 3).reshape(x.shape[:3])
    sizes = sizes.wrap(padded(b, sizes.value, b.full(0, x.dtype), op.sliding, 1))
    sizes = sizes.pad(1, 0, down * block - height).pad(2, 0, across * block - width)

    def greatest(x: Tensor, size: int, step: int, counts: tuple[int, int]) -> Tensor:
        parts = [(size, 1, 1), (size, 2, 1), (batch, 0, 1), (counts[0], 1, step), (counts[1], 2, step)]
        return x.wrap(b.add(windows_view(parts), x.value)).reduce(Fn.MAXIMUM, (0, 1))

    own = -greatest(sizes, 3, 1, (height, width))
    own = own.pad(1, 0, down * block - height, -np.inf).pad(2, 0, across * block - width, -np.inf)
    quietest, loudest = (
        -greatest(own, block, block, (down, across)),
        greatest(sizes, points, block, (down, across)),
    )
    return ((loudest <= quietest * _CONTRAST) & (loudest <= _LOUDEST)).reduce(Fn.AND, (0, 1, 2)).value


def _gains(kernel: ops.Constant) -> ops.Constant:
    """The largest weight of each input channel."""

    def compute() -> Array:
        gains: Array = np.maximum(np.abs(kernel.array).max(axis=(0, 1, 3)), _LEAST_GAIN)
        return gains

    type = TensorType(kernel.type.dtype, kernel.type.shape[2:3])
    return ops.Constant(type, xxhash.xxh3_128_digest(repr(("gains", kernel)).encode()), compute)


def winograd(
    b: Builder,
    op: ops.Convolution,
    x: Value,
    kernel: ops.Constant,
    block: int,
    shape: Shape,
    machine: Machine,
) -> Value:
    batch, height, width, outputs = shape
    down, across, points = -(-height // block), -(-width // block), block + 2
    low = (0, *op.sliding.low, 0)
    if min(map(least, op.sliding.high)) < 0:  # What is cropped must not be read to fill the last blocks.
        x = b.add(ops.Pad(low, (0, *op.sliding.high, 0), (0,) * 4), x, b.full(0, x.dtype))
        low = (0,) * 4
    needed = (batch, down * block + 2, across * block + 2, x.shape[3])
    high = tuple(size - before - have for size, before, have in zip(needed, low, x.shape, strict=True))
    image = Tensor(b, b.add(ops.Pad(low, high, (0,) * 4), x, b.full(0, x.dtype)))
    for axis, count in (1, down), (3, across):
        taps = [image.slice(axis, k, k + (count - 1) * block + 1, block) for k in range(points)]
        image = _stored(_evaluated(taps, _PAIRS[block]), 0)
    weights = b.add(_transformed(kernel, block))
    image = Tensor(b, panel_product(b, image.value, weights, 2, True, machine, down * across))
    for axis in 4, 2:
        image = _stored(_interpolated([image.at(0, k) for k in range(points)], _PAIRS[block]), axis)
    return (
        image.reshape((batch, down * block, across * block, outputs))
        .slice(1, 0, height)
        .slice(2, 0, width)
        .value
    )


def _stored(parts: Sequence[Tensor], axis: int) -> Tensor:
    joined = stack(parts, axis)
    return joined.wrap(joined.b.add(ops.Pin(ops.Placement.STORE), joined.value))


def _points(pairs: Sequence[float]) -> list[float]:
    return [0.0, *(sign * point for point in pairs for sign in (1, -1))]


def _combined(coefficients: Sequence[float] | Array, values: Sequence[Tensor]) -> Tensor:
    terms = [x if c == 1 else x * c for c, x in zip(coefficients, values, strict=True) if c]
    return functools.reduce(Tensor.__add__, terms)


def _evaluated(taps: Sequence[Tensor], pairs: Sequence[float]) -> list[Tensor]:
    """The taps weighted, for each point, by the polynomial whose roots are the other finite points."""

    def without(point: float) -> Array:
        return np.append(polynomial.polyfromroots([x for x in _points(pairs) if x != point]), 0)

    values = [_combined(without(0), taps)]
    for point in pairs:  # For -p, the odd coefficients change sign.
        even, odd = (_combined(without(point)[first::2], taps[first::2]) for first in (0, 1))
        values += [even + odd, even - odd]
    return [*values, _combined(polynomial.polyfromroots(_points(pairs)), taps)]


def _interpolated(values: Sequence[Tensor], pairs: Sequence[float]) -> list[Tensor]:
    zero, *paired, infinity = values
    both = list(zip(paired[::2], paired[1::2], strict=True))
    by_parity = [plus + minus for plus, minus in both], [plus - minus for plus, minus in both]
    outputs = [_combined([p**k for p in pairs], by_parity[k % 2]) for k in range(len(paired))]
    return [outputs[0] + zero, *outputs[1:-1], outputs[-1] + infinity]


def _transformed(kernel: ops.Constant, block: int) -> ops.Constant:
    """[across, down, inputs, outputs], computed in double precision when it is needed."""
    points = _points(_PAIRS[block])
    rows = [np.array([1, p, p * p]) / np.prod([p - other for other in points if other != p]) for p in points]
    matrix = np.array([*rows, [0, 0, 1]])
    type = TensorType(kernel.type.dtype, (block + 2, block + 2, *kernel.type.shape[2:]))

    def compute() -> Array:
        both, result = np.kron(matrix, matrix), np.empty(type.shape, type.dtype.numpy)
        # One input channel at a time stays in cache, and is too little for BLAS to start its threads.
        for channel, taps in enumerate(kernel.array.transpose(2, 1, 0, 3)):
            products = both @ taps.astype(np.float64, order="C").reshape(9, -1)
            result[:, :, channel] = products.reshape(block + 2, block + 2, -1)
        return result

    return ops.Constant(type, xxhash.xxh3_128_digest(repr(("winograd", block, kernel)).encode()), compute)
