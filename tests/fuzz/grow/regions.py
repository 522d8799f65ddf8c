"""The scalar functions that reductions, scatters and sorts take."""

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType, TensorType

_MONOIDS = (Fn.ADD, Fn.ADD, Fn.ADD, Fn.MAXIMUM, Fn.MINIMUM, Fn.MULTIPLY, Fn.AND, Fn.OR, Fn.XOR)


def some_monoid(dice, dtype):
    # With NaNs, the order of complex numbers is not associative.
    barred = (Fn.MAXIMUM, Fn.MINIMUM) if dtype.is_complex else ()
    return dice.pick(fn for fn in _MONOIDS if dtype.kind in fn.kinds and fn not in barred)


def _region(dtypes, body):
    return Builder().region([TensorType(dtype) for dtype in dtypes], body)


def pairwise(dtypes, fns):
    """Combines each tensor by its own function. None keeps the newer element."""

    def body(b, *xs):
        triples = zip(fns, xs[: len(fns)], xs[len(fns) :], strict=True)
        return [b.apply(fn, old, new) if fn else new for fn, old, new in triples]

    return _region([*dtypes, *dtypes], body)


def arg_extreme(dtype, index_dtype, direction):
    """argmax or argmin as JAX writes it: the first NaN wins, and then the lowest index."""

    def body(b, x, i, y, j):
        wins = b.apply(Fn.OR, b.add(ops.Compare(direction), x, y), b.add(ops.Compare(Direction.NE), x, x))
        tie = b.apply(Fn.AND, b.add(ops.Compare(Direction.EQ), x, y), b.add(ops.Compare(Direction.LT), i, j))
        return [b.add(ops.Select(), wins, x, y), b.add(ops.Select(), b.apply(Fn.OR, wins, tie), i, j)]

    return _region([dtype, index_dtype] * 2, body)


def comparator(dice, dtypes):
    """A lexicographic order on one or more of the tensors, or on functions of them."""

    def body(b, *xs):
        before = None
        for key in dice.shuffled(range(len(dtypes)))[: dice.pick((1, 1, 2, 3))]:
            x, y = dice.shuffled(_keys(dice, b, xs[2 * key : 2 * key + 2]))
            total = x.dtype.is_float and dice.one_in(2)
            strict = b.add(ops.Compare(dice.pick((Direction.LT, Direction.GT)), total), x, y)
            if before:
                tied = b.apply(Fn.AND, b.add(ops.Compare(Direction.EQ, total), x, y), before)
                strict = b.apply(Fn.OR, strict, tied)
            before = strict
        return [before]

    return _region([dtype for dtype in dtypes for _ in range(2)], body)


def _keys(dice, b, pair):
    dtype = pair[0].dtype
    fns = [fn for fn in (Fn.ABS, Fn.NOT, Fn.FLOOR, Fn.POPCOUNT) if dtype.kind in fn.kinds]
    if (
        dtype is DType.F8E8M0FNU
    ):  # It has no zero, so floor(0.5) is NaN, and the comparator would be no order.
        fns.remove(Fn.FLOOR)
    fn = dice.pick((None, Fn.REAL, Fn.IMAG) if dtype.is_complex else (None, None, None, *fns))
    return [b.apply(fn, x) for x in pair] if fn else pair
