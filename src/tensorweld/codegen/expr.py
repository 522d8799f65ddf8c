"""Pure expressions over scalars and vectors.

Making an expression emits nothing. It is computed when a statement first needs it, once, in the
outermost block where its symbols exist, so it must be safe to compute even where it is not wanted.
Scalars and Python numbers are broadcast to match vectors. Element types are bool, the integers,
f32 and f64; nothing is converted implicitly, and nothing is contracted or reassociated.
"""

import struct
from collections.abc import Hashable, Sequence
from enum import Enum, auto
from typing import TypeAlias

from tensorweld.errors import InternalError
from tensorweld.ir.sizes import Symbol, compute
from tensorweld.ir.types import DType, Kind
from tensorweld.schedule.buffer import SIZES, Buffer

INDEX = DType.I64


class Prim(Enum):
    CONSTANT = auto()  # attr: the bits of each lane, or of all
    SYMBOL = auto()  # Defined by a statement.
    ADD = auto()  # Integers wrap.
    SUB = auto()
    MUL = auto()
    DIV = auto()  # Integers truncate. The divisor must not be 0, nor -1 under the least value.
    REM = auto()  # Integers only, with DIV's conditions.
    NEG = auto()
    ABS = auto()
    MIN = auto()  # Floats propagate NaN, and -0 < +0.
    MAX = auto()
    FMA = auto()  # Only on targets that have it.
    DOT = auto()  # args: I32 sums, and factors with several lanes for each. One of the target's DotSteps.
    SQRT = auto()  # Some targets lack this and the next four: see `Arithmetic`.
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    ROUND = auto()  # To nearest, ties to even.
    SCALE = auto()  # x * 2**floor(y), rounded once. This and the next four need AVX-512.
    EXPONENT = auto()  # floor(log2(|x|)), as a float
    MANTISSA = auto()  # In [1, 2), or NaN if x < 0. Zeros and +inf give 1 or -1.
    RSQRT_ESTIMATE = auto()  # To 14 bits. Exact for zeros and +inf.
    LOGIC = auto()  # attr: the truth table of a function of the bits of three I32s or I64s
    FROM_HALF = auto()  # The bits of an f16 to f32, and back. Only on targets that convert them.
    TO_HALF = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()  # A count outside the width gives a value that may only be selected away.
    SHR = auto()  # Arithmetic if the type is signed.
    POPCOUNT = auto()
    CLZ = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()  # The only comparison that holds for NaN.
    SELECT = auto()
    CAST = auto()  # A float outside an integer's range gives a value that may only be selected away.
    BITCAST = auto()
    SPLAT = auto()
    SHUFFLE = auto()  # attr: which lane of its two arguments, laid end to end, goes in each lane
    PACK = auto()  # Only on a GPU: a vector of its scalar arguments, to be stored.
    ANY = auto()
    LOOKUP = auto()  # attr: the bits of a constant table's entries
    PERMUTE = auto()  # As LOOKUP, from one or two AVX-512 registers of floats. The index wraps around.
    PICK = auto()  # args: indices, and the one or two x86 registers whose lanes they pick. They wrap around.
    LOAD = auto()  # args: epoch, index and maybe a mask; attr: the Buffer
    RUN = auto()  # As LOAD, of several registers. Its address is first put in a register of its own.
    READ = auto()  # args: epoch; attr: the Variable
    RARELY = auto()  # args: condition, usual value, arguments; attr: the Routine

    __hash__ = object.__hash__


Operand: TypeAlias = "Expr | float"


class Expr:
    """Compares by identity: use `eq` and `ne` to compare values."""

    __slots__ = ("args", "attr", "dtype", "lanes", "prim")

    def __init__(
        self, prim: Prim, dtype: DType, lanes: int, args: tuple["Expr", ...] = (), attr: Hashable = None
    ) -> None:
        self.prim = prim
        self.dtype = dtype
        self.lanes = lanes
        self.args = args
        self.attr = attr

    def __bool__(self) -> bool:
        raise InternalError("an expression has no truth value until the program runs")

    def __add__(self, other: Operand) -> "Expr":
        return apply(Prim.ADD, self, other)

    def __radd__(self, other: Operand) -> "Expr":
        return apply(Prim.ADD, other, self)

    def __sub__(self, other: Operand) -> "Expr":
        return apply(Prim.SUB, self, other)

    def __rsub__(self, other: Operand) -> "Expr":
        return apply(Prim.SUB, other, self)

    def __mul__(self, other: Operand) -> "Expr":
        return apply(Prim.MUL, self, other)

    def __rmul__(self, other: Operand) -> "Expr":
        return apply(Prim.MUL, other, self)

    def __truediv__(self, other: Operand) -> "Expr":
        return apply(Prim.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> "Expr":
        return apply(Prim.DIV, other, self)

    def __mod__(self, other: Operand) -> "Expr":
        return apply(Prim.REM, self, other)

    def __and__(self, other: Operand) -> "Expr":
        return apply(Prim.AND, self, other)

    def __or__(self, other: Operand) -> "Expr":
        return apply(Prim.OR, self, other)

    def __xor__(self, other: Operand) -> "Expr":
        return apply(Prim.XOR, self, other)

    def __lshift__(self, other: Operand) -> "Expr":
        return apply(Prim.SHL, self, other)

    def __rshift__(self, other: Operand) -> "Expr":
        return apply(Prim.SHR, self, other)

    def __lt__(self, other: Operand) -> "Expr":
        return _compare(Prim.LT, self, other)

    def __le__(self, other: Operand) -> "Expr":
        return _compare(Prim.LE, self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return _compare(Prim.LT, other, self)

    def __ge__(self, other: Operand) -> "Expr":
        return _compare(Prim.LE, other, self)

    def eq(self, other: Operand) -> "Expr":
        return _compare(Prim.EQ, self, other)

    def ne(self, other: Operand) -> "Expr":
        return _compare(Prim.NE, self, other)

    def __neg__(self) -> "Expr":
        return apply(Prim.NEG, self)

    def __abs__(self) -> "Expr":
        return apply(Prim.ABS, self)

    def __invert__(self) -> "Expr":
        return self ^ -1

    def cast(self, dtype: DType) -> "Expr":
        """Converts the value. Integers are extended by their own signedness; bool keeps the lowest bit."""
        return self if dtype is self.dtype else Expr(Prim.CAST, dtype, self.lanes, (self,))

    def bitcast(self, dtype: DType) -> "Expr":
        if dtype.bits != self.dtype.bits:
            raise InternalError(f"cannot read the bits of {self.dtype} as {dtype}")
        return self if dtype is self.dtype else Expr(Prim.BITCAST, dtype, self.lanes, (self,))

    def splat(self, lanes: int) -> "Expr":
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise InternalError(f"cannot mix vectors of {self.lanes} and {lanes} lanes")
        if self.prim is Prim.CONSTANT:
            return Expr(Prim.CONSTANT, self.dtype, lanes, (), self.attr)
        return Expr(Prim.SPLAT, self.dtype, lanes, (self,))


def _bits(number: float, dtype: DType) -> int:
    if dtype.is_float:
        return int.from_bytes(struct.pack("<f" if dtype is DType.F32 else "<d", number), "little")
    if isinstance(number, float):
        raise InternalError(f"{number} is not an integer")
    return number & ((1 << dtype.bits) - 1)


def constant(number: float, dtype: DType = INDEX) -> Expr:
    return from_bits(_bits(number, dtype), dtype)


def from_bits(bits: int, dtype: DType) -> Expr:
    return Expr(Prim.CONSTANT, dtype, 1, (), (bits,))


def vector(numbers: Sequence[float], dtype: DType) -> Expr:
    return Expr(Prim.CONSTANT, dtype, len(numbers), (), tuple(_bits(number, dtype) for number in numbers))


def symbol(dtype: DType, lanes: int = 1) -> Expr:
    return Expr(Prim.SYMBOL, dtype, lanes)


def _unify(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtype, lanes = None, 1
    for operand in operands:
        if isinstance(operand, Expr):
            if dtype is not None and operand.dtype is not dtype:
                raise InternalError(f"cannot mix {dtype} and {operand.dtype}")
            dtype = operand.dtype
            if operand.lanes > lanes:
                lanes = operand.lanes
    return tuple([(x if isinstance(x, Expr) else constant(x, dtype or INDEX)).splat(lanes) for x in operands])


def apply(prim: Prim, *operands: Operand) -> Expr:
    """A lane-wise primitive whose operands and result have one type."""
    args = _unify(operands)
    return Expr(prim, args[0].dtype, args[0].lanes, args)


def _compare(prim: Prim, x: Operand, y: Operand) -> Expr:
    args = _unify((x, y))
    return Expr(prim, DType.BOOL, args[0].lanes, args)


def minimum(x: Operand, y: Operand) -> Expr:
    return apply(Prim.MIN, x, y)


def maximum(x: Operand, y: Operand) -> Expr:
    return apply(Prim.MAX, x, y)


def floor_divide(x: Expr, y: Expr) -> Expr:
    """Of a signed integer by a positive one. A negative one is complemented before and after."""
    sign, unsigned = x >> x.dtype.bits - 1, DType.sized(Kind.UNSIGNED, x.dtype.bits)
    return ((x ^ sign).cast(unsigned) / y.cast(unsigned)).cast(x.dtype) ^ sign


def size_of(size: int, epoch: Expr, is_narrow: bool = False) -> Expr:
    """A size as an i64, from the call's table. If `is_narrow`, it takes no 64-bit division."""

    def read(each: Symbol) -> Expr:
        value = load(SIZES, INDEX, constant(each.number), epoch)
        return minimum(maximum(value, each.least), each.most) if is_narrow else value  # Shows its range.

    def divide(x: Expr, y: Expr) -> Expr:
        return (
            floor_divide(x.cast(DType.I32), y.cast(DType.I32)).cast(INDEX)
            if is_narrow
            else floor_divide(x, y)
        )

    return compute(size, constant, read, divide, maximum)


def select(condition: Expr, x: Operand, y: Operand) -> Expr:
    x, y = _unify((x, y))
    lanes = max(condition.lanes, x.lanes)
    return Expr(Prim.SELECT, x.dtype, lanes, (condition.splat(lanes), x.splat(lanes), y.splat(lanes)))


def shuffle(x: Expr, lanes: Sequence[int], y: Expr | None = None) -> Expr:
    """Picks lanes from `x` followed by `y`. Picking one lane gives a scalar."""
    if x.lanes == 1 and y is None:
        return x.splat(len(lanes))
    return Expr(Prim.SHUFFLE, x.dtype, len(lanes), _unify((x, x if y is None else y)), tuple(lanes))


def dot(sums: Expr, few: Expr, many: Expr) -> Expr:
    """Adds to each sum the products of `few` with its own run of as many lanes of `many`."""
    word = Expr(Prim.BITCAST, DType.I32, 1, (few,)).splat(sums.lanes)
    return Expr(
        Prim.DOT, DType.I32, sums.lanes, (sums, Expr(Prim.BITCAST, few.dtype, many.lanes, (word,)), many)
    )


def any_lane(mask: Expr) -> Expr:
    return mask if mask.lanes == 1 else Expr(Prim.ANY, DType.BOOL, 1, (mask,))


def lookup(table: Sequence[float], dtype: DType, index: Expr) -> Expr:
    """`table[index]` in each lane. The index is signed, and must be in range in every lane."""
    return Expr(Prim.LOOKUP, dtype, index.lanes, (index,), tuple(_bits(entry, dtype) for entry in table))


def permute(table: Sequence[float], dtype: DType, index: Expr) -> Expr:
    """`table[index % len(table)]` in each lane, without a gather. The index is as wide as an entry."""
    return Expr(Prim.PERMUTE, dtype, index.lanes, (index,), tuple(_bits(entry, dtype) for entry in table))


def pick(registers: Sequence[Expr], index: Expr, at_once: int) -> Expr:
    """From a table in registers, the entry that each lane names. One instruction reads `at_once` of them."""
    if len(registers) <= at_once:
        return Expr(Prim.PICK, index.dtype, index.lanes, (index, *registers))
    half = 1 << (len(registers) - 1).bit_length() - 1
    low, high = (pick(part, index, at_once) for part in (registers[:half], registers[half:]))
    return select((index & half * registers[0].lanes).eq(0), low, high)


def load(
    buffer: Buffer, dtype: DType, index: Expr, epoch: Expr, lanes: int = 1, mask: Expr | None = None
) -> Expr:
    """`lanes` consecutive elements from a scalar index, or one from each lane of a vector index.

    The element must not change between the start of `epoch` and the first use of this expression.
    Lanes that the mask turns off are not read, and give zero. Scalar loads take no mask.
    """
    lanes = max(lanes, index.lanes)
    args = (epoch, index) if mask is None else (epoch, index, mask.splat(lanes))
    return Expr(Prim.LOAD, dtype, lanes, args, buffer)


def load_run(buffer: Buffer, dtype: DType, index: Expr, epoch: Expr, count: int, lanes: int) -> list[Expr]:
    """`count` consecutive vectors, each of which one FMA will use."""
    run = Expr(Prim.RUN, dtype, count * lanes, (epoch, index), buffer)
    return [shuffle(run, range(k * lanes, (k + 1) * lanes)) for k in range(count)]
