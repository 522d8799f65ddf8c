"""Chooses how a CPU computes a convolution: as a product over panels, or by Winograd's transforms."""

import math
from functools import partial

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import other_axes
from tensorweld.library.tensor import Tensor
from tensorweld.passes.lower.integers import is_narrow
from tensorweld.passes.lower.panels import is_large_weight, panel_product
from tensorweld.passes.lower.products import Unfolded, convolve, working_dtype
from tensorweld.passes.lower.tiles import Machine, register_tile
from tensorweld.passes.lower.windows import windows_view
from tensorweld.passes.lower.winograd import is_even, winograd, winograd_block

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
    if op.feature_groups == 1 and channels > 2 and is_narrow(image.value) and is_narrow(taps.value):
        # Narrow integers are multiplied in groups of up to four.
        image, taps = image.pad(-1, 0, -channels % 4), taps.pad(-2, 0, -channels % 4)
    return b.convert(convolve(b, op, image.value, taps.value, partial(_in_panels, machine)), x.dtype)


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
