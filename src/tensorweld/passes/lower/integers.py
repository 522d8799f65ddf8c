"""Finds that the i32 factors of a product are really narrow, and puts them as the processor wants them.

An instruction may want unsigned bytes where the factor is signed, or has had a zero point taken off. The
factor is then moved by an offset, and the product corrected:

    (A + a) . (B + b) = A . B + a * sum(B + b) + b * sum(A)

All of it wraps as i32 does, so it is exact.
"""

from dataclasses import dataclass

import numpy as np

from tensorweld.analysis.ranges import Range, value_range
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import splat
from tensorweld.ir.types import Array, DType, Kind
from tensorweld.passes.compressed import known
from tensorweld.passes.lower.reduce import reduce_monoid
from tensorweld.target import PORTABLE, DotStep, Target, dot_steps

_DEEPEST = 12  # Ops that are looked through.
_STORED = DType.I8, DType.U8, DType.I16, DType.U16


@dataclass(frozen=True, slots=True)
class Narrowed:
    """Each factor is its narrow value plus its offset."""

    step: DotStep
    lhs: Value
    rhs: Value
    lhs_offset: int
    rhs_offset: int


def is_narrow(x: Value) -> bool:
    low, high = value_range(x)
    return x.dtype is DType.I32 and high - low < 1 << 16


def narrowed(b: Builder, lhs: Value, rhs: Value, batch_rank: int, target: Target) -> Narrowed | None:
    """[*batch, *rows, *depth] and [*batch, *depth, columns]."""
    if not (is_narrow(lhs) and is_narrow(rhs)):
        return None
    weights = known(rhs)
    left = value_range(lhs)
    right = value_range(rhs) if weights is None else (int(weights.min()), int(weights.max()))
    for step in dot_steps(target):
        # Only a depth of one axis can be padded without copying each window.
        if rhs.shape[-2] % step.group and rhs.rank > batch_rank + 2:
            continue
        offsets = _offset(left, step.lhs), _offset(right, step.rhs)
        if offsets[0] is None or offsets[1] is None:
            continue
        if step.saturates and not _pairs_fit(left[1] - offsets[0], right, weights, offsets[1]):
            continue
        # Weights take as little memory as they can, and the kernel widens them.
        is_compact = (weights is not None or step is PORTABLE) and not offsets[1]
        lhs_dtype = smallest(left) if step is PORTABLE else step.lhs
        rhs_dtype = smallest(right) if is_compact else step.rhs
        parts = _narrow(b, lhs, lhs_dtype, offsets[0]), _narrow(b, rhs, rhs_dtype, offsets[1])
        return Narrowed(step, *parts, offsets[0], offsets[1])
    return None


def corrected(b: Builder, product: Value, factors: Narrowed, rhs: Value, batch_rank: int) -> Value:
    """The product of the original factors, from that of the narrow ones."""
    depth, kept = rhs.rank - batch_rank - 1, product.rank - 1

    def plus(total: Value, offset: int, x: Value, first: int, axes: tuple[int, ...]) -> Value:
        sums = reduce_monoid(b, Fn.ADD, x, b.full(0, DType.I32), tuple(range(first, first + depth)))
        scaled = b.apply(Fn.MULTIPLY, sums, b.full(offset, DType.I32, sums.shape))
        return b.apply(Fn.ADD, total, b.broadcast(scaled, total.shape, axes))

    if factors.lhs_offset:
        product = plus(product, factors.lhs_offset, rhs, batch_rank, (*range(batch_rank), kept))
    if factors.rhs_offset:
        product = plus(
            product, factors.rhs_offset, b.convert(factors.lhs, DType.I32), kept, tuple(range(kept))
        )
    return product


def _offset(span: Range, dtype: DType) -> int | None:
    (low, high), (least, greatest) = span, dtype.limits
    if least <= low and high <= greatest:
        return 0
    return low - least if high - low <= greatest - least else None


def smallest(span: Range) -> DType:
    return next((dtype for dtype in _STORED if _offset(span, dtype) == 0), DType.I32)


def _pairs_fit(largest: int, span: Range, weights: Array | None, offset: int) -> bool:
    """Whether no two neighbours along the depth can overflow 16 bits, times factors from 0 to `largest`."""
    low, high = (2 * (end - offset) for end in span)
    if weights is not None and largest * max(-low, high) >= 1 << 15 and weights.shape[-2] % 2 == 0:
        even, odd = (weights[..., first::2, :] - offset for first in (0, 1))
        low, high = int((even + odd).min()), int((even + odd).max())  # One product alone always fits.
    return largest * low >= -(1 << 15) and largest * high < 1 << 15


def _narrow(b: Builder, x: Value, dtype: DType, offset: int, depth: int = _DEEPEST) -> Value:
    """`x - offset`, wrapped to a type no wider than that of `x`. It is computed before any view is taken."""
    op = x.op if depth else None
    if isinstance(op, ops.View | ops.Pad):
        return b.add(op, *(_narrow(b, operand, dtype, offset, depth - 1) for operand in x.operands))
    if isinstance(op, ops.Apply) and op.fn in (Fn.ADD, Fn.SUBTRACT):
        first, second = x.operands
        if (number := splat(second)) is not None:
            offset += int(number) if op.fn is Fn.SUBTRACT else -int(number)
            return _narrow(b, first, dtype, offset, depth - 1)
        return b.add(op, _narrow(b, first, dtype, offset, depth - 1), _narrow(b, second, dtype, 0, depth - 1))
    if isinstance(op, ops.Convert) and x.operands[0].dtype.kind in Kind.BITS:
        x = stored_activation(b, x.operands[0])
    x, wrapped = b.convert(x, dtype), np.array(offset).astype(dtype.numpy)
    return b.apply(Fn.SUBTRACT, x, b.full(wrapped, dtype, x.shape)) if wrapped else x


def stored_activation(b: Builder, x: Value) -> Value:
    """Activations pass between layers as they were quantized, not as the wider sums that they come from."""
    if isinstance(x.op, ops.Pad):
        return b.add(x.op, stored_activation(b, x.operands[0]), x.operands[1])
    source = x
    while isinstance(source.op, ops.Reshape | ops.Transpose):
        source = source.operands[0]
    is_activation = isinstance(source.op, ops.Elementwise) and x.rank and x.dtype in _STORED
    return b.add(ops.Pin(ops.Placement.STORE), x) if is_activation else x
