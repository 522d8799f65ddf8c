"""A windowed reduction is a reduction over a view of the padded input, or else a running fold."""

from collections.abc import Sequence
from dataclasses import replace

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity, monoid, splat
from tensorweld.ir.sizes import Size, larger, least, most
from tensorweld.ir.types import DType, Shape
from tensorweld.library.tensor import Tensor
from tensorweld.passes.lower.integers import stored_activation
from tensorweld.passes.lower.reduce import over_tensors, reduce_monoid

_WIDE = 64  # A window wider than this costs its logarithm for each result, not its width.


def padded(b: Builder, x: Value, fill: Value, sliding: ops.Sliding, first_axis: int = 0) -> Value:
    """`x` dilated and padded along the axes that `sliding` describes, from `first_axis` on."""
    before, after = (0,) * first_axis, (0,) * (x.rank - first_axis - len(sliding.low))
    gaps = tuple(dilation - 1 for dilation in sliding.input_dilation)
    low, high, interior = (before + entries + after for entries in (sliding.low, sliding.high, gaps))
    return b.add(ops.Pad(low, high, interior), x, fill) if any(low + high + interior) else x


def padded_along(b: Builder, x: Value, fill: Value, axis: int, low: int, high: int) -> Value:
    lows, highs = (tuple(amount * (k == axis) for k in range(x.rank)) for amount in (low, high))
    return b.add(ops.Pad(lows, highs, (0,) * x.rank), x, fill) if low or high else x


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
    op = _never_empty(op)
    if (axis := _sliding_axis(op)) is not None and _is_worth_doubling(op.window[axis], shape[axis]):
        return _by_doubling(b, op, axis, operands, body)
    # Each window axis goes just before its position axis, so that the last axis still gives the lanes.
    parts: list[tuple[int, int, int]] = []
    reduced = []
    for axis, size in enumerate(op.window):
        if size != 1:
            reduced.append(len(parts))
            parts.append((size, axis, op.sliding.window_dilation[axis]))
        parts.append((shape[axis], axis, op.sliding.strides[axis]))
    view, tensors = windows_view(parts), [stored_activation(b, x) for x in tensors]
    windows = [b.add(view, padded(b, x, fill, op.sliding)) for x, fill in zip(tensors, initial, strict=True)]
    if fn:
        return [reduce_monoid(b, fn, windows[0], initial[0], tuple(reduced))]
    return b.node(ops.Reduce(tuple(reduced)), [*windows, *initial], [body])


def _never_empty(op: ops.ReduceWindow) -> ops.ReduceWindow:
    """The window of a running total is empty if its axis is, and its padding is then negative."""
    missing = (larger(1 - size, 0) if least(size) < 1 else 0 for size in op.window)
    ends = [
        (size + more, high + more)
        for size, high, more in zip(op.window, op.sliding.high, missing, strict=True)
    ]
    window, high = (tuple(pair[k] for pair in ends) for k in range(2))
    return ops.ReduceWindow(window, replace(op.sliding, high=high))


def _is_worth_doubling(width: int, positions: int) -> bool:
    return most(width) > _WIDE and (not isinstance(width, Size) or most(positions) > _WIDE)


def _sliding_axis(op: ops.ReduceWindow) -> int | None:
    """The one axis along which the window is wide, if it moves a step at a time with no dilation."""
    wide = [axis for axis, size in enumerate(op.window) if size != 1]
    return wide[0] if op.sliding.is_plain and len(wide) == 1 else None


def _by_doubling(
    b: Builder, op: ops.ReduceWindow, axis: int, operands: Sequence[Value], body: Graph
) -> list[Value]:
    """Folds runs of 1, 2, 4... elements, and puts each window together from those, in order."""
    tensors, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    runs = [padded(b, x, fill, op.sliding) for x, fill in zip(tensors, initial, strict=True)]
    width, count = op.window[axis], runs[0].shape[axis] - op.window[axis] + 1
    if monoid(body):
        runs, initial = ([b.convert(x, x.dtype.accumulator) for x in group] for group in (runs, initial))

    def part(start: int, length: int) -> list[Value]:
        return [b.slice_axis(x, axis, start, start + length) for x in runs]

    totals = [b.broadcast(fill, x.shape, ()) for fill, x in zip(initial, part(0, count), strict=True)]
    if isinstance(width, Size):
        totals = _doubled_in_a_loop(b, body, axis, width, totals, runs)
    else:
        for run in (1 << k for k in range(width.bit_length())):
            if width & run:
                totals = _joined(b, body, totals, part(width % run, count))
            if 2 * run <= width:
                rest = runs[0].shape[axis] - run
                runs = _joined(b, body, part(0, rest), part(run, rest))
    return [b.convert(total, x.dtype) for total, x in zip(totals, tensors, strict=True)]


def _doubled_in_a_loop(
    b: Builder, body: Graph, axis: int, width: int, totals: list[Value], runs: list[Value]
) -> list[Value]:
    """A step for each bit of the width. The runs keep their number, and those at the end go unused."""

    def part(b: Builder, x: Value, start: Value, shape: Shape) -> Value:
        starts = (start if k == axis else b.full(0, DType.I64) for k in range(x.rank))
        return b.add(ops.DynamicSlice(shape), x, *starts)

    def step(b: Builder, *parameters: Value) -> list[Value]:
        sums, halves, bit = parameters[: len(runs)], parameters[len(runs) : -2], Tensor(b, parameters[-2])
        run, whole = 1 << bit, bit.like(width)
        parts = [part(b, x, (whole & run - 1).value, sums[0].shape) for x in halves]
        is_taken = ((whole & run) != 0).broadcast(sums[0].shape, ()).value
        pairs = zip(_joined(b, body, sums, parts), sums, strict=True)
        extended = (padded_along(b, x, b.full(0, x.dtype), axis, 0, width) for x in halves)
        following = [part(b, x, run.value, halves[0].shape) for x in extended]
        return [
            *(b.add(ops.Select(), is_taken, *pair) for pair in pairs),
            *_joined(b, body, halves, following),
        ]

    zeros = b.apply(Fn.LEADING_ZEROS, b.full(width, DType.I64))
    operands = [*totals, *runs, b.full(0, DType.I64), b.apply(Fn.SUBTRACT, b.full(64, DType.I64), zeros)]
    region = b.region([x.type for x in operands], step)
    return list(b.node(ops.For(2 * len(runs)), operands, [region])[: len(runs)])


def _joined(b: Builder, body: Graph, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    if fn := monoid(body):
        return [b.apply(fn, *first, *second)]
    values = over_tensors(b, body, [*first, *second])
    return [values[result] for result in body.results]


def _running(b: Builder, op: ops.ReduceWindow, fn: Fn, x: Value, initial: Value) -> Value | None:
    """Frameworks write a cumulative sum as a window as wide as the axis, which is quadratic as it stands."""
    sliding, axis = op.sliding, _sliding_axis(op)
    if axis is None:
        return None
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
