"""A windowed reduction is a reduction over a view of the padded input, or else a running fold."""

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity, monoid, splat
from tensorweld.ir.types import Shape
from tensorweld.passes.lower.reduce import reduce_monoid


def padded(b: Builder, x: Value, fill: Value, sliding: ops.Sliding, first_axis: int = 0) -> Value:
    """`x` dilated and padded along the axes that `sliding` describes, from `first_axis` on."""
    before, after = (0,) * first_axis, (0,) * (x.rank - first_axis - len(sliding.low))
    gaps = tuple(dilation - 1 for dilation in sliding.input_dilation)
    low, high, interior = (before + entries + after for entries in (sliding.low, sliding.high, gaps))
    return b.add(ops.Pad(low, high, interior), x, fill) if any(low + high + interior) else x


def windows_view(parts: Sequence[tuple[int, int, int]]) -> ops.Windows:
    """From the size, operand axis and step of each axis of the view."""
    sizes, axes, steps = (tuple(part[k] for part in parts) for k in range(3))
    return ops.Windows(sizes, axes, steps)


def lower_reduce_window(
    b: Builder, op: ops.ReduceWindow, operands: Sequence[Value], body: Graph, shape: Shape
) -> Sequence[Value]:
    tensors, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    fn = monoid(body)
    if fn and (running := _running(b, op, fn, tensors[0], initial[0])):
        return [running]
    # Each window axis goes just before its position axis, so that the last axis still gives the lanes.
    parts: list[tuple[int, int, int]] = []
    reduced = []
    for axis, size in enumerate(op.window):
        if size > 1:
            reduced.append(len(parts))
            parts.append((size, axis, op.sliding.window_dilation[axis]))
        parts.append((shape[axis], axis, op.sliding.strides[axis]))
    view = windows_view(parts)
    windows = [b.add(view, padded(b, x, fill, op.sliding)) for x, fill in zip(tensors, initial, strict=True)]
    if fn:
        return [reduce_monoid(b, fn, windows[0], initial[0], tuple(reduced))]
    return b.node(ops.Reduce(tuple(reduced)), [*windows, *initial], [body])


def _running(b: Builder, op: ops.ReduceWindow, fn: Fn, x: Value, initial: Value) -> Value | None:
    """Frameworks write a cumulative sum as a window as wide as the axis, which is quadratic as it stands."""
    sliding = op.sliding
    wide = [axis for axis, size in enumerate(op.window) if size > 1]
    if len(wide) != 1 or set(sliding.strides + sliding.input_dilation + sliding.window_dilation) != {1}:
        return None
    (axis,) = wide
    reach = tuple(size - 1 for size in op.window)
    if op.window[axis] != x.shape[axis] or {sliding.low, sliding.high} != {reach, (0,) * x.rank}:
        return None
    # The padding repeats the initial value, so repeating it must change nothing.
    start = splat(initial)
    if fn in (Fn.ADD, Fn.MULTIPLY, Fn.XOR) and (start is None or start != identity(fn, x.dtype)):
        return None

    def turned(value: Value) -> Value:
        return value if sliding.low == reach else b.add(ops.Reverse((axis,)), value)

    started = b.convert(b.apply(fn, b.broadcast(initial, x.shape, ()), x), x.dtype.accumulator)
    return b.convert(turned(b.add(ops.Cumulative(fn, axis), turned(started))), x.dtype)
