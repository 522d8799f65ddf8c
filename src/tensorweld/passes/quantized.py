"""Computes with the integers that dequantized floats stand for.

    %y = dot (%p - %zero) * %s, %q * %t      ->      %y = (dot %p, %q - %zero * sum %q) * (%s * %t)

The integer product is exact, so this rounds differently from the floats. Given that, its result is divided
by a constant, as it is to be quantized again, with a multiplication. A max pool takes the integers too, and
quantizing what was just dequantized by the same scale gives them back. So only they are stored.

It runs before constants are folded, which would turn small weights into floats.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from tensorweld.analysis.ranges import value_range
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity, monoid, unviewed
from tensorweld.ir.sizes import larger, surely_le, surely_lt
from tensorweld.ir.types import Array, Axes, DType, Shape, pick
from tensorweld.library.pooling import spans
from tensorweld.library.quantization import integer_convolve, integer_dot, onto_product
from tensorweld.library.tensor import Tensor
from tensorweld.passes.compressed import known
from tensorweld.passes.dead_code import remove_dead_code
from tensorweld.passes.lower.integers import is_narrow, smallest
from tensorweld.passes.rewrite import rewrite

_DEEPEST: Final = 8  # Ops that are looked through.
_EXACT: Final = 1 << 20  # Integers up to this size are floats, and so are their differences.

_MODERATE = 2.0**60  # A scale within this factor of 1 takes no quantized value out of the normal range.


@dataclass(frozen=True, slots=True)
class Dequantized:
    """A float that stands for narrow integers: `(convert(integers) - zero) * scale`, or a view of that.

    The parts all have the float's shape. `integers` and `zero` are i32.
    """

    integers: Tensor
    zero: Tensor | None = None
    scale: Tensor | None = None

    def centred(self) -> Tensor:
        return self.integers if self.zero is None else self.integers - self.zero

    def value(self, dtype: DType) -> Tensor:
        whole = self.centred().astype(dtype)
        return whole if self.scale is None else whole * self.scale

    def with_integers(self, integers: Tensor) -> "Dequantized":
        """The parameters must not vary along an axis whose size changes."""

        def resized(x: Tensor) -> Tensor:
            x = shrunk(x)  # This leaves a constant whole, even if its elements are all equal.
            for axis, size in enumerate(integers.shape):
                if x.shape[axis] not in (1, size):
                    x = x.slice(axis, 0, 1)
            return x.broadcast(integers.shape, tuple(range(integers.rank)))

        zero, scale = (None if x is None else resized(x) for x in (self.zero, self.scale))
        return Dequantized(integers, zero, scale)


def compute_with_integers(graph: Graph) -> Graph:
    if not any(_makes_floats(node) for node in graph.all_nodes()):
        return graph
    epilogues: set[Value] = set()  # The floats that are computed, element by element, from such a product.
    rounded = _only_rounded(graph)

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        built = len(b.nodes)
        result = _with_integers(b, node, operands, regions)
        if result is None:
            del b.nodes[built:]
        elif isinstance(node.op, ops.Dot | ops.Convolution):
            epilogues.update(node.results)
        if isinstance(node.op, ops.Elementwise | ops.View) and not epilogues.isdisjoint(node.operands):
            epilogues.update(x for x in node.results if x.dtype in (DType.F32, DType.F64))
            is_quantizing = node.op == ops.Apply(Fn.DIVIDE) and node.results[0] in rounded
            if is_quantizing and (scale := _moderate(operands[1])):
                result = Tensor(b, operands[0]) * (1 / scale)
        return None if result is None else [result.value]

    rewritten = rewrite(graph, rule)
    return graph if rewritten is graph else remove_dead_code(rewritten)


def dequantized(b: Builder, x: Value, depth: int = _DEEPEST) -> Dequantized | None:
    """Builds the parts of `x`. It may leave unused nodes behind."""
    if not depth or x.dtype not in (DType.F32, DType.F64) or not x.type.size:
        return None
    match x.op:
        case ops.Convert() if x.operands[0].dtype.is_integer:
            return _of_integers(b, x.operands[0])
        case ops.View() as op if inner := dequantized(b, x.operands[0], depth - 1):
            zero, scale = (_viewed(op, part) for part in (inner.zero, inner.scale))
            return Dequantized(Tensor(b, b.add(op, inner.integers.value)), zero, scale)
        case ops.Pad() as op if number(x.operands[1]) == 0:
            inner = dequantized(b, x.operands[0], depth - 1)
            return inner and _padded(op, inner)
        case ops.Apply(Fn.SUBTRACT):
            inner = dequantized(b, x.operands[0], depth - 1)
            if inner and inner.zero is None and inner.scale is None:
                zero = _whole(b, x.operands[1])
                return None if zero is None else replace(inner, zero=zero)
        case ops.Apply(Fn.MULTIPLY):
            part, factor = sorted(x.operands, key=lambda operand: -len(varying(operand)))
            if inner := dequantized(b, part, depth - 1):
                scale = Tensor(b, factor)
                return replace(inner, scale=scale if inner.scale is None else inner.scale * scale)
    return None


def _of_integers(b: Builder, x: Value) -> Dequantized | None:
    low, high = value_range(x)
    if max(-low, high) > _EXACT:
        return None
    parts = x.operands if x.op == ops.Apply(Fn.SUBTRACT) and x.dtype is DType.I32 else (x,)
    integers, *zero = (Tensor(b, part).astype(DType.I32) for part in parts)
    return Dequantized(integers, *zero) if is_narrow(integers.value) else None


def _whole(b: Builder, x: Value) -> Tensor | None:
    """A float that is sure to be a small integer, as i32."""
    source = unviewed(x)
    if isinstance(source.op, ops.Constant):
        array = source.op.array
        if not np.all((np.abs(array) <= _EXACT) & (array == np.round(array))):
            return None
        whole = Tensor(b, b.constant(array.astype(np.int32)))
    elif isinstance(source.op, ops.Convert) and (parts := dequantized(b, source)):
        whole = parts.centred()
    else:
        return None
    views = []
    while x is not source:
        views.append(x)
        (x,) = x.operands
    for view in reversed(views):
        assert view.op is not None
        whole = whole.wrap(b.add(view.op, whole.value))
    return whole


def _viewed(op: ops.View, x: Tensor | None) -> Tensor | None:
    return None if x is None else x.wrap(x.b.add(op, x.value))


def _padded(op: ops.Pad, inner: Dequantized) -> Dequantized | None:
    b, integers = inner.integers.b, inner.integers
    changed = {axis for axis in range(integers.rank) if op.low[axis] or op.high[axis] or op.interior[axis]}
    if inner.zero is not None and varying(inner.zero.value):
        return None
    if inner.scale is not None and varying(inner.scale.value) & changed:
        return None
    fill = b.full(0, DType.I32) if inner.zero is None else shrunk(inner.zero).reshape(()).value
    return inner.with_integers(integers.wrap(b.add(op, integers.value, fill)))


def varying(x: Value, depth: int = _DEEPEST) -> set[int]:
    """The axes along which the elements may differ."""
    axes = set(range(x.rank))
    match x.op if depth else None:
        case ops.Broadcast(axes=places):
            axes = {places[axis] for axis in varying(x.operands[0], depth - 1)}
        case ops.Transpose(axes=order):
            axes = set(map(order.index, varying(x.operands[0], depth - 1)))
        case ops.Reshape():
            axes = _reshaped(varying(x.operands[0], depth - 1), x.operands[0].shape, x.shape)
        case ops.Slice() | ops.Reverse() | ops.Convert() | ops.Apply(Fn.MULTIPLY | Fn.DIVIDE):
            axes = set().union(*(varying(operand, depth - 1) for operand in x.operands))
    return {axis for axis in axes if not surely_le(x.shape[axis], 1)}


def _reshaped(axes: set[int], old: Shape, new: Shape) -> set[int]:
    """An index along a new axis has no bearing on an old one if a boundary of both shapes lies between."""
    olds, news = ([math.prod(shape[:k]) for k in range(len(shape) + 1)] for shape in (old, new))
    shared = [count for count in dict.fromkeys(olds) if count in news]

    def group(counts: list[int], axis: int) -> int:
        return max(shared.index(count) for count in counts[: axis + 1] if count in shared)

    mixed = {group(olds, axis) for axis in axes}
    return {axis for axis in range(len(new)) if group(news, axis) in mixed}


def shrunk(x: Tensor) -> Tensor:
    """With size 1 along each axis that it does not vary along."""
    for axis in set(range(x.rank)) - varying(x.value):
        x = x.slice(axis, 0, 1)
    return x


def number(x: Value) -> Array | None:
    """The scalar that all the elements are known to equal."""
    if isinstance(x.op, ops.View):
        return number(x.operands[0])
    if isinstance(x.op, ops.Convert) and x.operands[0].dtype.is_integer:
        inner = number(x.operands[0])
        return None if inner is None else inner.astype(x.dtype.numpy)
    if isinstance(x.op, ops.Constant) and x.type.size and not x.op.is_deferred:
        flat = x.op.array.reshape(-1)
        return flat[:1].reshape(()) if np.all(flat == flat[0]) else None
    return None


def _makes_floats(node: Node) -> bool:
    return isinstance(node.op, ops.Convert) and node.op.dtype.is_float and node.operands[0].dtype.is_integer


def _only_rounded(graph: Graph) -> set[Value]:
    """The values whose every use is to be rounded to even, perhaps after a zero point is added."""
    rounded: set[Value] = set()
    other = {x for part in graph.walk() for x in part.results}
    for node in (node for part in graph.walk() for node in reversed(part.nodes)):
        adds = node.op == ops.Apply(Fn.ADD) and node.results[0] not in other
        (rounded if adds or node.op == ops.Apply(Fn.ROUND_EVEN) else other).update(node.operands)
    return rounded - other


def _with_integers(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Tensor | None:
    match node.op:
        case ops.Dot() | ops.Convolution() as op if node.results[0].type.size:
            if (x := dequantized(b, operands[0])) and (y := dequantized(b, operands[1])):
                dtype = operands[0].dtype
                return _dot(op, x, y, dtype) if isinstance(op, ops.Dot) else _convolution(op, x, y, dtype)
        case ops.ReduceWindow() as op if monoid(regions[0]) is Fn.MAXIMUM and number(operands[1]) == -np.inf:
            if x := dequantized(b, operands[0]):
                return _max_pool(op, x, operands[0].dtype)
        case ops.Apply(Fn.ROUND_EVEN) if operands[0].op == ops.Apply(Fn.DIVIDE):
            if x := dequantized(b, operands[0].operands[0]):
                return _requantized(x, operands[0].operands[1])
    return None


def _dot(op: ops.Dot, x: Dequantized, y: Dequantized, dtype: DType) -> Tensor | None:
    if not _has_integer_product(x, y, op.lhs_contract, op.rhs_contract):
        return None
    (left, x_zero), (right, y_zero) = _peeled(x, op.lhs_contract), _peeled(y, op.rhs_contract)
    sums = integer_dot(op, left, right, x_zero, y_zero).astype(dtype)
    scales = [
        onto_product(shrunk(scale), op, side, sums.shape)
        for side, scale in enumerate((x.scale, y.scale))
        if scale is not None
    ]
    return _scaled(sums, scales)


def _convolution(op: ops.Convolution, x: Dequantized, kernel: Dequantized, dtype: DType) -> Tensor | None:
    axes = tuple(range(x.integers.rank))
    if op.batch_groups > 1 or not _has_integer_product(x, kernel, axes[1:], axes[:-1], is_sliding=True):
        return None
    if op.feature_groups > 1 and kernel.integers.shape[-2] == 1:  # No instruction multiplies these in groups.
        sums = integer_convolve(op, x.centred(), kernel.centred(), None, None)
    else:
        (image, x_zero), (taps, zero) = _peeled(x, axes), _peeled(kernel, axes[:-1])
        x_zero = None if x_zero is None else x_zero.reshape(())
        zero = None if zero is None else zero.reshape(zero.shape[-1:]).broadcast(taps.shape[-1:], (0,))
        sums = integer_convolve(op, image, taps, x_zero, zero)
    scales = [
        shrunk(scale).broadcast(sums.shape, axes) for scale in (x.scale, kernel.scale) if scale is not None
    ]
    return _scaled(sums.astype(dtype), scales)


def _scaled(sums: Tensor, scales: list[Tensor]) -> Tensor:
    return sums * math.prod(scales[1:], start=scales[0]) if scales else sums


def _peeled(x: Dequantized, summed: Axes) -> tuple[Tensor, Tensor | None]:
    """The factor, and a zero point to correct for. Lowering does that better for a known scalar."""
    if x.zero is None or (constant := number(x.zero.value)) == 0:
        return x.integers, None
    if constant is not None:
        return x.integers - int(constant), None
    return (x.centred(), None) if varying(x.zero.value) & set(summed) else (x.integers, shrunk(x.zero))


def _has_integer_product(
    x: Dequantized, y: Dequantized, x_summed: Axes, y_summed: Axes, is_sliding: bool = False
) -> bool:
    """Whether the scales are the same all along each sum, and no sum can be beyond i32."""
    for scale, summed in (x.scale, x_summed), (y.scale, y_summed):
        if scale is not None and varying(scale.value) & set(summed):
            return False
    left, right, limit = x.centred().value, y.centred().value, DType.I32.limits[1]
    if surely_le(_largest(left) * _largest(right) * math.prod(pick(right.shape, y_summed)), limit):
        return True
    for weights, summed, other in [(right, y_summed, left), (left, x_summed, right)][: 2 - is_sliding]:
        if (array := known(weights)) is not None:
            return int(np.abs(array).sum(summed, np.int64).max()) * _largest(other) <= limit
    return False


def _largest(x: Value) -> int:
    low, high = value_range(x)
    return max(-low, high)


def _moderate(x: Value) -> float | None:
    """What all the elements of a float equal, if that is known, positive and moderate."""
    scale = number(x)
    return float(scale) if scale is not None and 1 / _MODERATE < scale < _MODERATE else None


def _one_scale(x: Dequantized) -> float | None:
    return 1.0 if x.scale is None else _moderate(x.scale.value)


def _max_pool(op: ops.ReduceWindow, x: Dequantized, dtype: DType) -> Tensor | None:
    window, b = op.sliding, x.integers.b
    reach = spans(op.window, window.window_dilation)
    sees_input = all(
        surely_lt(larger(low, high), span)
        for low, high, span in zip(window.low, window.high, reach, strict=True)
    )
    if not sees_input or max(window.input_dilation + window.window_dilation, default=1) > 1:
        return None
    if not _one_scale(x) or (x.zero is not None and varying(x.zero.value)):
        return None
    integers = x.integers.astype(smallest(value_range(x.integers.value)))
    start = b.constant(identity(Fn.MAXIMUM, integers.dtype))
    body = b.region([start.type] * 2, lambda inner, left, right: [inner.apply(Fn.MAXIMUM, left, right)])
    pooled = integers.wrap(b.node(op, [integers.value, start], [body])[0])
    return x.with_integers(pooled.astype(DType.I32)).value(dtype)


def _requantized(x: Dequantized, divisor: Value) -> Tensor | None:
    scale = _one_scale(x)
    return x.centred().astype(divisor.dtype) if scale and number(divisor) == scale else None
