"""Operators on IR values, so that a formula reads like mathematics.

    x = Tensor(builder, value)
    softplus = where(x > 30, x, log1p(exp(x))).value

Python numbers and rank-0 tensors are broadcast to the other operand's shape. Nothing else is
broadcast, and no tensor changes type, unless it is asked to.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import identity
from tensorweld.ir.sizes import same
from tensorweld.ir.types import Axes, DType, Kind, Shape, TensorType

Operand: TypeAlias = "Tensor | complex"


def _unary(fn: Fn) -> Callable[["Tensor"], "Tensor"]:
    return lambda x: apply(fn, x)


def _binary(fn: Fn) -> Callable[[Operand, Operand], "Tensor"]:
    return lambda x, y: apply(fn, x, y)


def _reflected(fn: Fn) -> Callable[[Operand, Operand], "Tensor"]:
    return lambda y, x: apply(fn, x, y)


def _comparison(direction: Direction) -> Callable[[Operand, Operand], "Tensor"]:
    return lambda x, y: compare(direction, x, y)


class Tensor:
    """A value, with the builder that its operators add nodes to."""

    __slots__ = ("b", "dtype", "shape", "value")
    __array_ufunc__ = None  # So that a NumPy scalar on the left leaves the operator to this class.

    def __init__(self, b: Builder, value: Value) -> None:
        self.b = b
        self.value = value
        self.dtype = value.dtype
        self.shape = value.shape

    __neg__, __abs__, __invert__ = _unary(Fn.NEGATE), _unary(Fn.ABS), _unary(Fn.NOT)
    __add__, __radd__ = _binary(Fn.ADD), _reflected(Fn.ADD)
    __sub__, __rsub__ = _binary(Fn.SUBTRACT), _reflected(Fn.SUBTRACT)
    __mul__, __rmul__ = _binary(Fn.MULTIPLY), _reflected(Fn.MULTIPLY)
    # As in C, integer division truncates and a remainder has the dividend's sign.
    __truediv__, __rtruediv__ = _binary(Fn.DIVIDE), _reflected(Fn.DIVIDE)
    __mod__, __pow__ = _binary(Fn.REMAINDER), _binary(Fn.POWER)
    __and__, __or__, __xor__ = _binary(Fn.AND), _binary(Fn.OR), _binary(Fn.XOR)
    __lshift__, __rlshift__ = _binary(Fn.SHIFT_LEFT), _reflected(Fn.SHIFT_LEFT)
    __lt__, __le__ = _comparison(Direction.LT), _comparison(Direction.LE)
    __gt__, __ge__ = _comparison(Direction.GT), _comparison(Direction.GE)

    def __eq__(self, other: Operand) -> "Tensor":  # type: ignore[override]
        return compare(Direction.EQ, self, other)

    def __ne__(self, other: Operand) -> "Tensor":  # type: ignore[override]
        return compare(Direction.NE, self, other)

    def __rshift__(self, count: Operand) -> "Tensor":
        return apply(Fn.SHIFT_RIGHT_SIGNED if self.dtype.is_signed else Fn.SHIFT_RIGHT, self, count)

    def __bool__(self) -> NoReturn:
        raise TypeError("a tensor has no value until the program runs: use `where`, `&` and `|`")

    @property
    def rank(self) -> int:
        return len(self.shape)

    def wrap(self, value: Value) -> "Tensor":
        """Another value of the same graph."""
        return Tensor(self.b, value)

    def like(self, number: complex) -> "Tensor":
        """A tensor of this type, filled with the number."""
        return self.wrap(self.b.full(number, self.dtype, self.shape))

    def astype(self, dtype: DType) -> "Tensor":
        return self.wrap(self.b.convert(self.value, dtype))

    def view(self, dtype: DType) -> "Tensor":
        """The same bits, read as another real type of the same width."""
        return self if dtype is self.dtype else self.wrap(self.b.add(ops.Bitcast(dtype), self.value))

    def bits(self) -> "Tensor":
        return self.view(DType.sized(Kind.UNSIGNED, self.dtype.bits))

    def reshape(self, shape: Shape) -> "Tensor":
        return self.wrap(self.b.reshape(self.value, shape))

    def transpose(self, axes: Axes) -> "Tensor":
        return self.wrap(self.b.transpose(self.value, axes))

    def broadcast(self, shape: Shape, axes: Axes) -> "Tensor":
        return self.wrap(self.b.broadcast(self.value, shape, axes))

    def slice(self, axis: int, start: int, limit: int, stride: int = 1) -> "Tensor":
        return self.wrap(self.b.slice_axis(self.value, axis % self.rank, start, limit, stride))

    def at(self, axis: int, index: int) -> "Tensor":
        """The elements at one index along the axis, without that axis."""
        axis %= self.rank
        return self.slice(axis, index, index + 1).reshape(self.shape[:axis] + self.shape[axis + 1 :])

    def reverse(self, axis: int) -> "Tensor":
        return self.wrap(self.b.add(ops.Reverse((axis % self.rank,)), self.value))

    def pad(self, axis: int, low: int, high: int, fill: complex = 0) -> "Tensor":
        if same((low, high), (0, 0)):
            return self
        lows, highs = [0] * self.rank, [0] * self.rank
        lows[axis], highs[axis] = low, high
        op = ops.Pad(tuple(lows), tuple(highs), (0,) * self.rank)
        return self.wrap(self.b.add(op, self.value, self.b.full(fill, self.dtype)))

    def reduce(self, fn: Fn, axes: Axes) -> "Tensor":
        """Combines along the axes by one of MONOIDS."""
        plain_sum = fn is Fn.ADD or self.dtype.is_complex
        start = int(fn is Fn.MULTIPLY) if plain_sum else identity(fn, self.dtype)
        return self.wrap(self.b.reduce(fn, self.value, self.b.full(start, self.dtype), axes))

    def sum(self, axes: Axes) -> "Tensor":
        return self.reduce(Fn.ADD, axes)


def _align(operands: Sequence[Operand], shape: Shape = ()) -> tuple[Builder, list[Value]]:
    """The operands as values of one shape. At least one must be a tensor, to give the type."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    b, dtype = tensors[0].b, tensors[0].dtype
    shape = max(shape, *(x.shape for x in tensors), key=len)
    values = [x.value if isinstance(x, Tensor) else b.full(x, dtype) for x in operands]
    return b, [value if value.shape else b.broadcast(value, shape, ()) for value in values]


def apply(fn: Fn, *operands: Operand) -> Tensor:
    b, values = _align(operands)
    return Tensor(b, b.apply(fn, *values))


def compare(direction: Direction, x: Operand, y: Operand) -> Tensor:
    b, values = _align((x, y))
    return Tensor(b, b.add(ops.Compare(direction), *values))


def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    b, values = _align((x, y), condition.shape)
    mask = condition if condition.shape else condition.broadcast(values[0].shape, ())
    return Tensor(b, b.add(ops.Select(), mask.value, *values))


def iota(b: Builder, dtype: DType, shape: Shape, axis: int = 0) -> Tensor:
    return Tensor(b, b.add(ops.Iota(TensorType(dtype, shape), axis % len(shape))))


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    if len(parts) == 1:
        return first
    return first.wrap(first.b.add(ops.Concatenate(axis % first.rank), *(part.value for part in parts)))


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    shape = parts[0].shape
    axis %= len(shape) + 1
    return concatenate([part.reshape((*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


sign, is_finite = _unary(Fn.SIGN), _unary(Fn.IS_FINITE)
floor, ceil, round_even = _unary(Fn.FLOOR), _unary(Fn.CEIL), _unary(Fn.ROUND_EVEN)
sqrt, rsqrt, cbrt = _unary(Fn.SQRT), _unary(Fn.RSQRT), _unary(Fn.CBRT)
exp, expm1, log, log1p = _unary(Fn.EXP), _unary(Fn.EXPM1), _unary(Fn.LOG), _unary(Fn.LOG1P)
sin, cos, tan, atan2 = _unary(Fn.SIN), _unary(Fn.COS), _unary(Fn.TAN), _binary(Fn.ATAN2)
tanh, logistic, erf = _unary(Fn.TANH), _unary(Fn.LOGISTIC), _unary(Fn.ERF)
maximum, minimum = _binary(Fn.MAXIMUM), _binary(Fn.MINIMUM)
real, imag, make_complex = _unary(Fn.REAL), _unary(Fn.IMAG), _binary(Fn.COMPLEX)


def conj(x: Tensor) -> Tensor:
    return make_complex(real(x), -imag(x)) if x.dtype.is_complex else x


def is_nan(x: Tensor) -> Tensor:
    return x != x


def is_inf(x: Tensor) -> Tensor:
    return ~(is_finite(x) | is_nan(x))


def sign_bit(x: Tensor) -> Tensor:
    """Whether the sign bit is set, as it is in -0.0."""
    return x.view(DType.sized(Kind.SIGNED, x.dtype.bits)) < 0


def copysign(magnitude: Operand, x: Tensor) -> Tensor:
    size = abs(magnitude if isinstance(magnitude, Tensor) else x.like(magnitude))
    return where(sign_bit(x), -size, size)


def polynomial(x: Tensor, coefficients: Sequence[Operand]) -> Tensor:
    """Horner's rule, for two or more coefficients. The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]
