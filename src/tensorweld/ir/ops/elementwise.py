"""Ops whose result at an index depends only on their operands at that index. None broadcasts."""

from dataclasses import dataclass
from enum import Enum

from tensorweld.errors import ShapeError
from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops.checks import check_same_dtype, check_same_shape, exactly
from tensorweld.ir.types import DType, Kind, TensorType


class Fn(Enum):
    """A function of scalars: its StableHLO name, its operand count and the kinds it accepts."""

    ABS = "abs", 1, Kind.SIGNED | Kind.INEXACT
    NEGATE = "negate", 1, Kind.NUMBER
    SIGN = "sign", 1, Kind.SIGNED | Kind.INEXACT
    NOT = "not", 1, Kind.BITS
    POPCOUNT = "popcnt", 1, Kind.INTEGER
    LEADING_ZEROS = "count_leading_zeros", 1, Kind.INTEGER
    FLOOR = "floor", 1, Kind.FLOAT
    CEIL = "ceil", 1, Kind.FLOAT
    ROUND_EVEN = "round_nearest_even", 1, Kind.FLOAT
    ROUND_AWAY = "round_nearest_afz", 1, Kind.FLOAT
    IS_FINITE = "is_finite", 1, Kind.FLOAT
    SQRT = "sqrt", 1, Kind.INEXACT
    RSQRT = "rsqrt", 1, Kind.INEXACT
    CBRT = "cbrt", 1, Kind.INEXACT
    EXP = "exponential", 1, Kind.INEXACT
    EXPM1 = "exponential_minus_one", 1, Kind.INEXACT
    LOG = "log", 1, Kind.INEXACT
    LOG1P = "log_plus_one", 1, Kind.INEXACT
    LOGISTIC = "logistic", 1, Kind.INEXACT
    TANH = "tanh", 1, Kind.INEXACT
    SIN = "sine", 1, Kind.INEXACT
    COS = "cosine", 1, Kind.INEXACT
    TAN = "tan", 1, Kind.INEXACT
    ERF = "erf", 1, Kind.FLOAT  # From the chlo dialect.
    REAL = "real", 1, Kind.INEXACT
    IMAG = "imag", 1, Kind.INEXACT
    ADD = "add", 2, Kind.ANY
    SUBTRACT = "subtract", 2, Kind.NUMBER
    MULTIPLY = "multiply", 2, Kind.ANY
    DIVIDE = "divide", 2, Kind.NUMBER
    REMAINDER = "remainder", 2, Kind.INTEGER | Kind.FLOAT
    POWER = "power", 2, Kind.NUMBER
    ATAN2 = "atan2", 2, Kind.INEXACT
    MAXIMUM = "maximum", 2, Kind.ANY
    MINIMUM = "minimum", 2, Kind.ANY
    AND = "and", 2, Kind.BITS
    OR = "or", 2, Kind.BITS
    XOR = "xor", 2, Kind.BITS
    SHIFT_LEFT = "shift_left", 2, Kind.INTEGER
    SHIFT_RIGHT = "shift_right_logical", 2, Kind.INTEGER
    SHIFT_RIGHT_SIGNED = "shift_right_arithmetic", 2, Kind.INTEGER
    COMPLEX = "complex", 2, Kind.FLOAT
    FMA = "fma", 3, Kind.FLOAT  # x * y + z, rounded once.

    def __init__(self, spelling: str, arity: int, kinds: Kind) -> None:
        self.spelling = spelling
        self.arity = arity
        self.kinds = kinds

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.spelling


# Commutative, and associative but for rounding: a reduction by one of these may be reordered.
MONOIDS = frozenset({Fn.ADD, Fn.MULTIPLY, Fn.MAXIMUM, Fn.MINIMUM, Fn.AND, Fn.OR, Fn.XOR})


class Direction(Enum):
    EQ = "EQ"
    NE = "NE"
    LT = "LT"
    LE = "LE"
    GT = "GT"
    GE = "GE"


@dataclass(frozen=True, slots=True)
class Elementwise(Op):
    """The base of the ops in this file."""


@dataclass(frozen=True, slots=True)
class Apply(Elementwise):
    fn: Fn

    def infer(self, operands: Types, regions: Regions) -> Types:
        x = exactly(self.fn.arity, operands)[0]
        if operands.count(x) != len(operands):
            raise ShapeError(f"{self.fn.spelling} needs operands of one type, got {list(operands)}")
        if x.dtype.kind not in self.fn.kinds or (self.fn is Fn.COMPLEX and x.dtype.bits < 32):
            raise ShapeError(f"{self.fn.spelling} is not defined for {x.dtype}")
        match self.fn:
            case Fn.IS_FINITE:
                return [TensorType(DType.BOOL, x.shape)]
            case Fn.ABS | Fn.REAL | Fn.IMAG:
                return [TensorType(x.dtype.real, x.shape)]
            case Fn.COMPLEX:
                return [TensorType(DType.sized(Kind.COMPLEX, 2 * x.dtype.bits), x.shape)]
        return [x]


@dataclass(frozen=True, slots=True)
class Compare(Elementwise):
    """With `total`, floats are ordered -NaN < -inf < -0 < +0 < +inf < +NaN."""

    direction: Direction
    total: bool = False

    def infer(self, operands: Types, regions: Regions) -> Types:
        x, y = exactly(2, operands)
        if x != y:
            raise ShapeError(f"cannot compare {x} with {y}")
        if self.total and not x.dtype.is_float:
            raise ShapeError(f"the total order is defined for floats, not {x.dtype}")
        return [TensorType(DType.BOOL, x.shape)]


@dataclass(frozen=True, slots=True)
class Select(Elementwise):
    def infer(self, operands: Types, regions: Regions) -> Types:
        condition, x, y = exactly(3, operands)
        check_same_shape(operands)
        check_same_dtype(x, y)
        if condition.dtype is not DType.BOOL:
            raise ShapeError(f"the condition must be boolean, not {condition}")
        return [x]


@dataclass(frozen=True, slots=True)
class Convert(Elementwise):
    """Floats round to nearest even. Float to integer truncates and saturates, and NaN gives 0."""

    dtype: DType

    def infer(self, operands: Types, regions: Regions) -> Types:
        return [TensorType(self.dtype, exactly(1, operands)[0].shape)]


@dataclass(frozen=True, slots=True)
class Bitcast(Elementwise):
    """Reads the bits as another type of the same width, neither of them complex."""

    dtype: DType

    def infer(self, operands: Types, regions: Regions) -> Types:
        (x,) = exactly(1, operands)
        if x.dtype.bits != self.dtype.bits or x.dtype.is_complex or self.dtype.is_complex:
            raise ShapeError(f"cannot read the bits of {x.dtype} as {self.dtype}")
        return [TensorType(self.dtype, x.shape)]


# In simple vector instructions, for f32.
_SLOW = {
    Fn.DIVIDE: 16,
    Fn.SQRT: 24,
    Fn.RSQRT: 24,
    Fn.EXP: 16,
    Fn.EXPM1: 24,
    Fn.LOG: 24,
    Fn.LOG1P: 32,
    Fn.LOGISTIC: 32,
    Fn.TANH: 32,
    Fn.ERF: 32,
    Fn.SIN: 32,
    Fn.COS: 32,
    Fn.TAN: 48,
    Fn.CBRT: 64,
    Fn.ATAN2: 64,
    Fn.REMAINDER: 64,
    Fn.POWER: 96,
}


def instructions(op: Op | None, dtype: DType) -> int:
    """Roughly what one elementwise op costs, on any processor."""
    rounding = 6 if dtype.is_narrow_float else 0
    if isinstance(op, Apply) and op.fn in _SLOW:
        return _SLOW[op.fn] * (2 if dtype.bits == 64 else 1) + rounding
    return 1 + rounding
