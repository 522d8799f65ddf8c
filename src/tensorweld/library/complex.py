"""Complex arithmetic, and the elementary functions, on pairs of real tensors.

Infinities, NaNs and the signs of zeros on branch cuts follow Annex G of C99, but that a product is
the plain four-term formula, as in XLA and NumPy. No result overflows unless its true value does.
"""

import math
from collections.abc import Callable, Mapping
from typing import Final, NamedTuple

from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType
from tensorweld.library import elementary
from tensorweld.library import tensor as t
from tensorweld.library.elementary import HUGE, exp_factors, hyperbolic_factors
from tensorweld.library.floats import Scale, exact_square, exact_sum, hypot, largest, plain_hypot
from tensorweld.library.tensor import Operand, Tensor, copysign, is_finite, is_inf, is_nan, where


class Complex(NamedTuple):
    real: Tensor
    imag: Tensor

    @staticmethod
    def of(x: Tensor) -> "Complex":
        """The parts of a complex or real tensor."""
        return Complex(t.real(x), t.imag(x)) if x.dtype.is_complex else Complex(x, x.like(0))

    def joined(self) -> Tensor:
        return t.make_complex(self.real, self.imag)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Complex":
        return Complex(function(self.real), function(self.imag))

    def astype(self, part: DType) -> "Complex":
        return self.map(lambda x: x.astype(part))

    def scaled(self, factor: Operand) -> "Complex":
        return self.map(lambda x: x * factor)

    def swapped(self) -> "Complex":
        """i times the conjugate. For an odd f, swapping before and after turns f(z) into f(iz) / i."""
        return Complex(self.imag, self.real)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __add__(self, other: "Complex") -> "Complex":  # type: ignore[override]
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Complex") -> "Complex":  # type: ignore[override]
        (a, b), (c, d) = self, other
        return Complex(a * c - b * d, a * d + b * c)


def select(condition: Tensor, z: tuple[Operand, Operand], w: Complex) -> Complex:
    return Complex(where(condition, z[0], w.real), where(condition, z[1], w.imag))


def compare(direction: Direction, z: Complex, w: Complex) -> Tensor:
    """By the real parts, and then by the imaginary ones."""
    by_real, by_imag = t.compare(direction, z.real, w.real), t.compare(direction, z.imag, w.imag)
    return where(z.real == w.real, by_imag, by_real)


def maximum(z: Complex, w: Complex) -> Complex:
    return select(compare(Direction.GT, z, w), z, w)


def minimum(z: Complex, w: Complex) -> Complex:
    return select(compare(Direction.LT, z, w), z, w)


def in_double(function: Callable[..., Complex]) -> Callable[..., Complex]:
    """Computes in f64 and rounds once, for formulas whose f32 rounding errors would add up."""
    return lambda *zs: function(*(z.astype(DType.F64) for z in zs)).astype(zs[0].real.dtype)


def _is_zero(z: Complex) -> Tensor:
    return (z.real == 0) & (z.imag == 0)


def _is_infinite(z: Complex) -> Tensor:
    return is_inf(z.real) | is_inf(z.imag)


def _is_finite(z: Complex) -> Tensor:
    return is_finite(z.real) & is_finite(z.imag)


def _times(x: Tensor, y: Tensor) -> Tensor:
    """A product in which zero wins over infinity and NaN."""
    return where(x == 0, x * copysign(1, y), where(y == 0, y * copysign(1, x), x * y))


def divide(z: Complex, w: Complex) -> Complex:
    quotient = _smith_quotient(z, w) if z.real.dtype is DType.F64 else in_double(_plain_quotient)(z, w)
    # Where that gave no number at all, an operand's direction may still give an infinity or a zero.
    by_zero = z.scaled(copysign(math.inf, w.real))
    direction = _direction(z) * _direction(Complex(w.real, -w.imag))
    limit = select(_is_infinite(z) & _is_finite(w), direction.scaled(math.inf), quotient)
    limit = select(_is_finite(z) & _is_infinite(w), direction.map(lambda x: copysign(0, x)), limit)
    return select(
        is_nan(quotient.real) & is_nan(quotient.imag), select(_is_zero(w), by_zero, limit), quotient
    )


def divide_by_real(z: Complex, x: Tensor) -> Complex:
    """What `divide` gives for x + 0j. As there, a part that is not finite spoils the other."""
    slope = copysign(0, x)
    mixed = z.real + z.imag * slope, z.imag - z.real * slope
    return Complex(
        *(where(is_inf(own) | (x == 0), own, both) / x for own, both in zip(z, mixed, strict=True))
    )


def _direction(z: Complex) -> Complex:
    """A finite number that points the same way."""
    return select(_is_infinite(z), z.map(lambda x: copysign(is_inf(x).astype(x.dtype), x)), z)


def _plain_quotient(z: Complex, w: Complex) -> Complex:
    norm = w.real * w.real + w.imag * w.imag
    return (z * Complex(w.real, -w.imag)).map(lambda x: x / norm)


def _smith_quotient(z: Complex, w: Complex) -> Complex:
    """Smith's method, which squares nothing, on operands moved away from the ends of the range."""
    above, below = _headroom(z), _headroom(w)
    z, w = z.scaled(above), w.scaled(below)
    steep = abs(w.real) < abs(w.imag)
    (a, b), (c, d) = select(steep, (z.imag, -z.real), z), select(steep, (w.imag, -w.real), w)
    slope = d / c
    norm = c + d * slope
    return Complex((a + b * slope) / norm, (b - a * slope) / norm).scaled(below / above)


def _headroom(z: Complex) -> Tensor:
    size = t.maximum(abs(z.real), abs(z.imag))
    return where(size > largest(size.dtype) / 2, 0.5, where(size < 2.0**-960, 2.0**110, size.like(1)))


def sign(z: Complex) -> Complex:
    inverse = Scale(*z).inverse
    size = plain_hypot(*z.scaled(inverse))
    # Scaling down waits until after the division, so that the smaller part does not underflow first.
    up, down = t.maximum(inverse, 1), t.minimum(inverse, 1)
    return select(size == 0, (0, 0), z.map(lambda x: x * up / size * down))


def sqrt(z: Complex) -> Complex:
    scale = Scale(*z)
    x, y = z.scaled(scale.inverse)
    larger = t.sqrt(0.5 * (abs(x) + plain_hypot(x, y))) * scale.root(2)
    smaller = where(larger == 0, 0, abs(z.imag) / (2 * larger))
    root = select(z.real < 0, (smaller, larger), Complex(larger, smaller))
    return select(is_inf(z.imag), (math.inf, z.imag), Complex(root.real, copysign(root.imag, z.imag)))


def rsqrt(z: Complex) -> Complex:
    scale = Scale(*z)
    size = plain_hypot(*z.scaled(scale.inverse))
    x, y = sqrt(z)
    inverse_root = scale.root(-2)
    result = Complex(x, -y).map(lambda part: part * inverse_root / size * inverse_root)
    result = select(_is_infinite(z), (0, copysign(0, -y)), result)
    return select(size == 0, (math.inf, math.nan), result)


def cbrt(z: Complex) -> Complex:
    scale = Scale(*z)
    size = t.cbrt(plain_hypot(*z.scaled(scale.inverse))) * scale.root(3)
    x, y = _polar(size, t.atan2(z.imag, z.real) / 3)
    flat = abs(z.imag) < z.real * 2.0**-60  # Where the angle may underflow.
    return Complex(x, where(flat, z.imag / (3 * size * size), y))


def _polar(size: Tensor, angle: Tensor) -> Complex:
    x = where(is_inf(size) & ~is_finite(angle), size, _times(size, t.cos(angle)))
    return Complex(x, _times(size, t.sin(angle)))


def exp(z: Complex) -> Complex:
    growth, rest = exp_factors(z.real)
    x, y = _polar(growth, z.imag)
    return Complex(x * rest, where(y == 0, y, y * rest))


def expm1(z: Complex) -> Complex:
    x, y = z
    whole, half_sine = exp(z), t.sin(0.5 * y)
    small = t.expm1(x) * t.cos(y) - 2 * half_sine * half_sine
    return Complex(where(abs(x) < 1, small, whole.real - 1), whole.imag)


def _norm_plus(z: Complex, addend: Tensor) -> Tensor:
    """|z|^2 + addend, as if in twice the precision, for when they cancel."""
    (first, first_error), (second, second_error) = exact_square(z.real), exact_square(z.imag)
    total, error = exact_sum(first, addend)
    total, last_error = exact_sum(total, second)
    correction, lost = exact_sum(first_error, second_error)
    correction, more_lost = exact_sum(correction, error)
    return total + correction + (last_error + lost + more_lost)


def log_abs(z: Complex) -> Tensor:
    """log|z|, with a small absolute error. Near |z| = 1, `log` also has a small relative one."""
    scale = Scale(*z)
    return t.log(plain_hypot(*z.scaled(scale.inverse))) + scale.log()


def _log(z: Complex, excess: Tensor) -> Complex:
    """`excess` is |z|^2 - 1."""
    near_one = (excess > -0.5) & (excess < 8)
    return Complex(where(near_one, 0.5 * t.log1p(excess), log_abs(z)), t.atan2(z.imag, z.real))


def log(z: Complex) -> Complex:
    return _log(z, _norm_plus(z, z.real.like(-1)))


def log1p(z: Complex) -> Complex:
    return _log(Complex(1 + z.real, z.imag), _norm_plus(z, 2 * z.real))


def power(z: Complex, w: Complex) -> Complex:
    log_size, angle = log(z)
    size = hypot(*z)
    general = t.exp(_times(w.real, log_size) - _times(w.imag, angle))
    # The real power function keeps results such as 2^3 exact.
    size = where((w.imag == 0) & is_finite(size), size**w.real, general)
    return _polar(size, _times(w.real, angle) + _times(w.imag, log_size))


def atan2(y: Complex, x: Complex) -> Complex:
    """-i log((x + iy) / sqrt(x^2 + y^2)), which is XLA's definition."""
    inverse = Scale(*x, *y).inverse
    x, y = x.scaled(inverse), y.scaled(inverse)
    turned = Complex(-y.imag, y.real)
    log_size, angle = log(divide(x + turned, sqrt((x + turned) * (x - turned))))
    return Complex(angle, -log_size)


def _hyperbolic(z: Complex, along: Tensor, across: Tensor, rest: Tensor) -> Complex:
    """(along cos y, across sin y) times `rest`."""
    x = where(is_inf(z.real) & ~is_finite(z.imag), along, _times(along, t.cos(z.imag)))
    return Complex(x, _times(across, t.sin(z.imag))).map(lambda part: where(part == 0, part, part * rest))


def sinh(z: Complex) -> Complex:
    odd, even, rest = hyperbolic_factors(z.real)
    return _hyperbolic(z, odd, even, rest)


def cosh(z: Complex) -> Complex:
    odd, even, rest = hyperbolic_factors(z.real)
    return _hyperbolic(z, even, odd, rest)


def tanh(z: Complex) -> Complex:
    x, y = z
    odd, even, _ = hyperbolic_factors(x)
    sine, cosine = t.sin(y), t.cos(y)
    norm = odd * odd + cosine * cosine
    result = Complex(where(x == 0, x, odd * even / norm), where(y == 0, y, sine * cosine / norm))
    saturated = copysign(1, x), _times(4 * sine * cosine, t.exp(-2 * abs(x)))
    return select((abs(x) > 20) & (is_finite(y) | is_inf(x)), saturated, result)


def sin(z: Complex) -> Complex:
    return sinh(z.swapped()).swapped()


def cos(z: Complex) -> Complex:
    return cosh(Complex(-z.imag, z.real))


def tan(z: Complex) -> Complex:
    return tanh(z.swapped()).swapped()


def logistic(z: Complex) -> Complex:
    """1 / (1 + exp(-z)), in terms that neither overflow nor cancel near the poles."""
    x, y = z
    decay, gap, half_cosine = t.exp(-abs(x)), -t.expm1(-abs(x)), t.cos(0.5 * y)
    lift = 2 * half_cosine * half_cosine  # 1 + cos y
    left = decay * where(decay > 0.5, lift - gap, decay + t.cos(y))
    norm = gap * gap + 2 * decay * lift
    return Complex(where(x < 0, left, gap + decay * lift) / norm, decay * t.sin(y) / norm)


# The inverse functions take f64 parts. The formulas are from Kahan, "Branch cuts for complex elementary
# functions" (1987): products of square roots put each cut in its place, and a zero's sign chooses the side.


def _is_huge(z: Complex) -> Tensor:
    return (abs(z.real) > HUGE) | (abs(z.imag) > HUGE)


def _roots(z: Complex) -> tuple[Complex, Complex]:
    """The square roots of 1 - z and 1 + z."""
    return sqrt(Complex(1 - z.real, -z.imag)), sqrt(Complex(1 + z.real, z.imag))


def _asin_imag(z: Complex, below: Complex, above: Complex) -> Tensor:
    usual = elementary.asinh(below.real * above.imag - below.imag * above.real)
    return copysign(where(_is_huge(z), log_abs(z) + math.log(2), usual), z.imag)


def asin(z: Complex) -> Complex:
    below, above = _roots(z)
    cosine = where(_is_huge(z), abs(z.imag), below.real * above.real - below.imag * above.imag)
    return Complex(where(z.real == 0, z.real, t.atan2(z.real, cosine)), _asin_imag(z, below, above))


def acos(z: Complex) -> Complex:
    below, above = _roots(z)
    angle = where(_is_huge(z), t.atan2(abs(z.imag), z.real), 2 * t.atan2(below.real, above.real))
    return Complex(where(z.real == 0, math.pi / 2, angle), -_asin_imag(z, below, above))


def asinh(z: Complex) -> Complex:
    return asin(z.swapped()).swapped()


def acosh(z: Complex) -> Complex:
    angle, size = acos(z)
    return Complex(abs(size), copysign(angle, z.imag))


def atanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    gap = 1 - x
    real = 0.25 * t.log1p(4 * x / (gap * gap + y * y))
    beside_pole = (gap == 0) & (abs(y) < 1 / HUGE)  # Where y^2 may underflow.
    real = where(beside_pole, 0.5 * (math.log(2) - t.log(abs(y))), real)
    usual = Complex(real, 0.5 * t.atan2(2 * y, gap * (1 + x) - y * y))
    real, imag = select(_is_huge(z), _far_atanh(Complex(x, y)), usual)
    return Complex(where(x == 0, z.real, copysign(real, z.real)), imag)


def _far_atanh(z: Complex) -> Complex:
    """1 / z, plus a quarter turn."""
    half_size = hypot(*z.scaled(0.5))
    x, y = z.map(lambda part: where(is_inf(half_size), 0, 0.25 * part / half_size / half_size))
    unknown = is_nan(z.imag) | (is_nan(z.real) & ~is_inf(z.imag))
    return Complex(x, where(unknown, math.nan, copysign(math.pi / 2, z.imag) - y))


def atan(z: Complex) -> Complex:
    return atanh(z.swapped()).swapped()


FUNCTIONS: Final[Mapping[Fn, Callable[..., Complex | Tensor]]] = {
    Fn.REAL: lambda z: z.real,
    Fn.IMAG: lambda z: z.imag,
    Fn.ABS: lambda z: hypot(*z),
    Fn.NEGATE: Complex.__neg__,
    Fn.ADD: Complex.__add__,
    Fn.SUBTRACT: Complex.__sub__,
    Fn.MULTIPLY: Complex.__mul__,
    Fn.DIVIDE: divide,
    Fn.MAXIMUM: maximum,
    Fn.MINIMUM: minimum,
    Fn.SIGN: sign,
    Fn.SQRT: sqrt,
    Fn.EXP: exp,
    Fn.RSQRT: in_double(rsqrt),
    Fn.CBRT: in_double(cbrt),
    Fn.EXPM1: in_double(expm1),
    Fn.LOG: in_double(log),
    Fn.LOG1P: in_double(log1p),
    Fn.POWER: in_double(power),
    Fn.ATAN2: in_double(atan2),
    Fn.LOGISTIC: in_double(logistic),
    Fn.SIN: in_double(sin),
    Fn.COS: in_double(cos),
    Fn.TAN: in_double(tan),
    Fn.TANH: in_double(tanh),
}
