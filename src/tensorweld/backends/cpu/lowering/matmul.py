"""Products become a Matmul over panels, or a plain sum of products where register tiles would not pay."""

from dataclasses import dataclass

from tensorweld.backends.cpu.lowering.panels import (
    MANY_ROWS,
    Machine,
    is_large_weight,
    panel_product,
    register_tile,
)
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.sizes import Size, surely_le
from tensorweld.passes.lower.products import Factor, factor_of, summed_factors
from tensorweld.target import Target

_FEW_PRODUCTS = 256  # In one matrix of a batch.
_THIN = 8  # Rows or columns.
_TRANSPOSING = 1.0  # Cycles for each element that is moved across the grain,
_COPYING = 0.2  # and along it.


@dataclass(frozen=True, slots=True)
class DotContext:
    """What the graph around a dot says about how to compute it."""

    fixed: tuple[bool, bool]  # Which operands are constant, or the same in each step of a loop.
    last_axis: int  # The axis of the result that its user wants last.


def lower_dot(
    b: Builder, op: ops.Dot, lhs: Value, rhs: Value, context: DotContext, machine: Machine
) -> Value:
    target = machine.target
    left = factor_of(b, lhs, op.lhs_batch, op.lhs_contract, context.fixed[0])
    right = factor_of(b, rhs, op.rhs_batch, op.rhs_contract, context.fixed[1])
    batch = left.value.shape[:-2]
    if _suits_shared_panels(right, target):
        product = _tiled(b, left, right, machine)
    elif _suits_plain_sums(left, right, target):
        product = summed_factors(b, left, right, len(batch))
    else:
        wants_left_last = len(batch) <= context.last_axis < len(batch) + len(left.free)
        straight = _cycles(left, right, wants_left_last, target)
        if straight <= _cycles(right, left, not wants_left_last, target):
            product = _tiled(b, left, right, machine)
        else:
            product = _swap_last(b, _tiled(b, right, left, machine))
    return b.reshape(b.convert(product, lhs.dtype), (*batch, *left.free, *right.free))


def _suits_shared_panels(factor: Factor, target: Target) -> bool:
    count, depth = factor.count, factor.depth
    return is_large_weight(factor.value) and count >= 4 * target.lanes(factor.value.dtype) and depth > 2


def _suits_plain_sums(left: Factor, right: Factor, target: Target) -> bool:
    depth, lanes = left.depth, target.lanes(left.value.dtype)
    small, large = sorted((left, right), key=lambda factor: factor.count)
    if small.count == 1 or depth <= 2 or small.count * large.count * depth <= _FEW_PRODUCTS:
        return True
    # The large factor would have to be transposed to make panels, and the small one would not fill them.
    thin = small.count <= min(_THIN, target.registers // 3) and depth >= 8 * lanes
    return thin and large.depth_is_last and not large.fixed


def _is_handy(left: Factor, right: Factor, target: Target) -> bool:
    """Whether the right factor is about as quick to read where it is. Packing would not repay a few rows."""
    rows, columns = left.value.shape[-2], right.value.shape[-2]
    is_small = surely_le(right.value.type.nbytes, target.l1_bytes // 2)
    return isinstance(rows, Size) and is_small and columns % target.lanes(right.value.dtype) == 0


def _swap_last(b: Builder, x: Value) -> Value:
    return b.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _cycles(left: Factor, right: Factor, transposed: bool, target: Target) -> float:
    """With `right` as the panels. `transposed` says that the result is then wanted the other way round."""
    depth = left.depth
    packing = 0 if right.fixed else _TRANSPOSING if right.depth_is_last else _COPYING
    multiplying = register_tile(left.count, right.count, left.value.dtype, target).cycles
    return (
        depth * (multiplying + right.count * packing) + transposed * left.count * right.count * _TRANSPOSING
    )


def _tiled(b: Builder, left: Factor, right: Factor, machine: Machine) -> Value:
    target = machine.target
    tile = register_tile(left.count, right.count, left.value.dtype, target)
    is_reused = left.count > 2 * tile.height and not _is_handy(left, right, target)
    packed = right.fixed or right.depth_is_last or is_reused
    rows = left.value
    if (
        not left.depth_is_last
        and right.count >= 4 * tile.width
        and rows.type.typical.nbytes > target.l2_bytes // 2
    ):
        rows = b.add(ops.Pin(ops.Placement.STORE), rows)  # Or each panel would go across the grain again.
    usual_rows = MANY_ROWS if _suits_shared_panels(right, target) else 0
    return panel_product(
        b, rows, _swap_last(b, right.value), rows.rank - 2, packed or usual_rows > 0, machine, usual_rows
    )
