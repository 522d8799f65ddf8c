"""Long reductions become two short ones, which is both more accurate and parallel.

sum(x[20000, 100], axis 0)  ->  sum(sum(reshape(x)[40, 500, 100], axis 1), axis 0)
"""

import math

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity
from tensorweld.ir.types import Axes, pick

# The most elements that one pass folds into a result. Along the last axis, lanes share them out.
_ALONG_ROWS = 16384
_ALONG_COLUMNS = 512
# With one result, only blocks can be shared out, and a tensor that threads wrote should be read by them too.
_TO_ONE_RESULT = 4096


def reduce_monoid(b: Builder, fn: Fn, x: Value, initial: Value, axes: Axes) -> Value:
    wide = x.dtype.accumulator
    return b.convert(
        _in_blocks(b, fn, b.convert(x, wide), b.convert(initial, wide), tuple(sorted(axes))), x.dtype
    )


def _in_blocks(b: Builder, fn: Fn, x: Value, initial: Value, axes: Axes) -> Value:
    last = max((axis for axis, size in enumerate(x.shape) if size > 1), default=0)
    limit = _ALONG_ROWS if last in axes else _ALONG_COLUMNS
    count = math.prod(pick(x.shape, axes))
    if count == x.type.size and count <= 2 * _ALONG_ROWS:
        limit = _TO_ONE_RESULT
    if count <= 2 * limit:
        return b.reduce(fn, x, initial, axes)
    # Cut the innermost axis at which the count passes the limit.
    cut = max(k for k in range(len(axes)) if math.prod(pick(x.shape, axes[k:])) > limit)
    axis, size = axes[cut], x.shape[axes[cut]]
    most = limit // math.prod(pick(x.shape, axes[cut + 1 :]))
    block = next((n for n in range(most, most // 4, -1) if size % n == 0), most)
    if size % block:
        whole_blocks = b.slice_axis(x, axis, 0, size - size % block)
        rest = _in_blocks(b, fn, b.slice_axis(x, axis, size - size % block, size), initial, axes)
        return b.apply(
            fn, _cut(b, fn, whole_blocks, b.constant(identity(fn, x.dtype)), axes, cut, block), rest
        )
    return _cut(b, fn, x, initial, axes, cut, block)


def _cut(b: Builder, fn: Fn, x: Value, initial: Value, axes: Axes, cut: int, block: int) -> Value:
    axis = axes[cut]
    blocks = b.reshape(x, (*x.shape[:axis], x.shape[axis] // block, block, *x.shape[axis + 1 :]))
    partial = b.reduce(fn, blocks, b.constant(identity(fn, x.dtype)), tuple(a + 1 for a in axes[cut:]))
    return _in_blocks(b, fn, partial, initial, axes[: cut + 1])
