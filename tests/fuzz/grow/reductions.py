"""Steps that add reductions and sorts."""

from fuzz.grow.regions import arg_extreme, comparator, pairwise, some_monoid

from tensorweld.ir import ops
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import identity
from tensorweld.ir.sizes import estimate, same, smaller
from tensorweld.ir.types import DType, Kind, TensorType, other_axes

_ORDERED = Kind.BITS | Kind.FLOAT
_LONGEST_SORT = 50_000  # Elements. The reference's sorting network is slow.


def _fold(s, op, x):
    """Adds a Reduce or ReduceWindow by one function. The initial value is usually its identity."""
    fn = some_monoid(s.dice, x.dtype)
    if s.dice.one_in(4):
        initial = s.like(x.dtype, ())
    elif fn is Fn.ADD and s.dice.one_in(2):
        initial = s.b.full(0, x.dtype)
    else:
        initial = s.b.constant(identity(fn, x.dtype.real).astype(x.dtype.numpy))
    rough = x.dtype.kind in Kind.INEXACT and fn in (Fn.ADD, Fn.MULTIPLY) and s.numbers != "whole"
    return s.emit(op, x, initial, regions=[pairwise([x.dtype], [fn])], rough=rough)


def _axes(dice, x):
    return dice.shuffled(range(x.rank))[: dice.pick((1, 1, 1, 2, 2, 5, 0))]


def reduce(s):
    x = s.any(rank=1)
    _fold(s, ops.Reduce(_axes(s.dice, x)), x)


def normalize(s, x=None):
    """Combines `x` with a reduction of itself, as softmax does: the case that staging is for."""
    x = x or s.any(rank=1)
    axes = _axes(s.dice, x)
    spread = s.emit(ops.Broadcast(x.shape, other_axes(x.rank, axes)), _fold(s, ops.Reduce(axes), x))
    return s.emit(ops.Apply(Fn.SUBTRACT if x.dtype.bits > 1 else Fn.XOR), x, spread)


def sliding(dice, shape):
    """A window, and how it slides over `shape`."""
    rows = []
    for size in shape:
        window = min(dice.pick((1, 2, 3, 3, 5)), estimate(size) + 1)
        edges = [dice.pick((0, 0, 1, 1, 2, 4, -1)) for _ in range(2)]
        dilations = [dice.pick((1, 1, 1, 1, 1, 2, 3)) for _ in range(2)]
        rows.append((window, dice.pick((1, 1, 1, 2, 2, 3, 5)), *edges, *dilations))
    window, *rest = (tuple(row[k] for row in rows) for k in range(6))
    return window, ops.Sliding(*rest)


def _window_op(dice, x):
    axes = dice.shuffled(range(x.rank))[: dice.between(1, 2)]
    window, moves = sliding(dice, [x.shape[axis] for axis in axes])

    def spread(entries, default):
        return tuple(entries[axes.index(axis)] if axis in axes else default for axis in range(x.rank))

    edges = spread(moves.low, 0), spread(moves.high, 0)
    dilations = spread(moves.input_dilation, 1), spread(moves.window_dilation, 1)
    return ops.ReduceWindow(spread(window, 1), ops.Sliding(spread(moves.strides, 1), *edges, *dilations))


def reduce_window(s):
    x = s.any(rank=1)
    _fold(s, _window_op(s.dice, x), x)


def cumulative(s):
    x = s.any(rank=1)
    axis, ones = s.dice.between(0, x.rank - 1), (1,) * x.rank
    window = tuple((1 if same(size, 0) else size) if k == axis else 1 for k, size in enumerate(x.shape))
    edges = s.dice.shuffled([tuple(size - 1 for size in window), (0,) * x.rank])
    op = ops.ReduceWindow(window, ops.Sliding(ones, *edges, ones, ones))
    if estimate(x.type.size * window[axis]) < 1 << 20:
        _fold(s, op, x)
    elif x.dtype is not DType.F8E8M0FNU:  # It has no zero, and any other initial value is quadratic.
        rough = x.dtype.kind in Kind.INEXACT and s.numbers != "whole"
        s.emit(op, x, s.b.full(0, x.dtype), regions=[pairwise([x.dtype], [Fn.ADD])], rough=rough)


def reduce_together(s):
    """An argmax, or two unrelated reductions in one op, over axes or windows."""
    x, dice = s.any(_ORDERED, exact=True, rank=1), s.dice
    op = _window_op(dice, x) if dice.one_in(4) else ops.Reduce(_axes(dice, x))
    dtype = dice.pick((DType.I32, DType.I64, DType.U32))
    if dice.one_in(3):
        other, body = s.like(dtype, x.shape, True), pairwise([x.dtype, dtype], [Fn.MINIMUM, Fn.ADD])
        fn = Fn.MINIMUM
    else:
        fn, direction = dice.pick(((Fn.MAXIMUM, Direction.GT), (Fn.MINIMUM, Direction.LT)))
        other = s.b.add(ops.Iota(TensorType(dtype, x.shape), dice.between(0, x.rank - 1)))
        body = arg_extreme(x.dtype, dtype, direction)
    s.emit(op, x, other, s.b.constant(identity(fn, x.dtype)), s.b.full(0, dtype), regions=[body])


def sort(s):
    x, dice = s.any(exact=True, rank=1), s.dice
    if x.type.typical.size > _LONGEST_SORT:
        return
    axis = dice.between(0, x.rank - 1)
    tensors = [x, *(s.like(dice.dtype(), x.shape, True) for _ in range(dice.pick((0, 0, 1, 2))))]
    body_dtypes = [tensor.dtype for tensor in tensors]
    if dice.one_in(2):
        tensors.append(s.b.add(ops.Iota(TensorType(DType.I32, x.shape), axis)))
        body_dtypes.append(DType.I32)
    s.emit(ops.Sort(axis), *tensors, regions=[comparator(dice, body_dtypes)])


def top_k(s):
    x = s.any(_ORDERED, exact=True, rank=1)
    length = x.shape[-1]
    s.emit(ops.TopK(smaller(length, s.dice.pick((1, 3, length, length // 4, length // 4 + 1, 64, 65, 0)))), x)


def fourier(s):
    x, kind = s.any(Kind.INEXACT, rank=1), s.dice.pick(("FFT", "IFFT", "RFFT", "IRFFT"))
    count = s.dice.between(1, min(x.rank, 3))
    lengths = tuple(max(estimate(size), 1) for size in x.shape[-count:])
    shape = (*x.shape[:-count], *lengths)
    dtype = DType.C128 if x.dtype.real.bits == 64 else DType.C64
    if kind == "IRFFT":
        lengths = (*lengths[:-1], max(2 * lengths[-1] - s.dice.between(1, 2), 1))
    s.emit(ops.Fft(kind, lengths), s.fitted(x, dtype.real if kind == "RFFT" else dtype, shape), rough=True)


STEPS = (reduce,) * 4 + (normalize, reduce_window, cumulative, reduce_together, sort) * 2 + (top_k, fourier)
