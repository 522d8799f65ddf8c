"""Steps that add elementwise ops."""

from fuzz.oracle.elementwise import APPROXIMATE, CONTINUOUS

from tensorweld.ir import ops
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType, Kind, TensorType

_ARITHMETIC = (Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY, Fn.MAXIMUM, Fn.ADD, Fn.MINIMUM, Fn.NEGATE)


def apply(s, x, fn):
    others = [s.like(x.dtype, x.shape, fn not in CONTINUOUS) for _ in range(fn.arity - 1)]
    rough = (x.dtype.is_float and fn in APPROXIMATE) or (x.dtype.is_complex and fn not in _ARITHMETIC)
    return s.emit(ops.Apply(fn), *s.dice.shuffled([x, *others]), rough=rough)


def arithmetic(s, x=None):
    x = x or s.any()
    return apply(s, x, s.dice.pick(fn for fn in _ARITHMETIC if x.dtype.kind in fn.kinds))


def function(s):
    fn = s.dice.pick(Fn)
    x = s.any(fn.kinds, exact=fn not in CONTINUOUS)
    if fn is Fn.COMPLEX and x.dtype.bits < 32:
        x = s.emit(ops.Convert(DType.F32), x)
    apply(s, x, fn)


def long_formula(s):
    """Passes the limits on how much is written out in one loop."""
    x = s.any()
    for _ in range(s.dice.pick((6, 12, 24, 40))):
        x = arithmetic(s, x)


def compare(s):
    x = s.any(exact=True)
    op = ops.Compare(s.dice.pick(Direction), total=x.dtype.is_float and s.dice.one_in(4))
    return s.emit(op, x, s.like(x.dtype, x.shape, exact=True))


def select(s):
    condition = compare(s)
    x = s.like(s.any().dtype, condition.shape)
    s.emit(ops.Select(), condition, x, s.like(x.dtype, x.shape))


def convert(s):
    x = s.any()
    s.emit(ops.Convert(s.dice.dtype(Kind.INEXACT if x in s.rough else Kind.ANY)), x)


def bitcast(s):
    x = s.any(Kind.BITS | Kind.FLOAT, exact=True)
    s.emit(ops.Bitcast(s.dice.pick(d for d in DType if d.bits == x.dtype.bits and not d.is_complex)), x)


def iota(s):
    x = s.any(Kind.NUMBER, rank=1)
    counts = s.emit(ops.Iota(TensorType(x.dtype, x.shape), s.dice.between(0, x.rank - 1)))
    s.emit(ops.Apply(Fn.ADD), x, counts)


def size_value(s):
    x = s.any(Kind.SIGNED | Kind.FLOAT, rank=1)
    size = s.b.full(s.dice.pick((*x.shape, x.type.size)), DType.I64, x.shape)
    s.emit(ops.Apply(Fn.ADD), x, s.b.convert(size, x.dtype))


STEPS = (
    (arithmetic,) * 5
    + (function,) * 12
    + (compare, select, select, convert, convert, bitcast, iota, long_formula)
)
