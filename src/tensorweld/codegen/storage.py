"""How an element is held in an expression, and in memory.

A narrow float is held as its bits, and is computed with as an f32, which holds each of its values exactly.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from tensorweld.codegen.expr import Expr, Prim, constant, from_bits, minimum, select
from tensorweld.codegen.math.arithmetic import bits_of, float_of, nan, signed_bits_of
from tensorweld.errors import InternalError
from tensorweld.ir.types import Array, DType, Kind
from tensorweld.target import Target


def register_dtype(dtype: DType) -> DType:
    """Narrow floats are held as their bits."""
    if dtype.is_complex:
        raise InternalError("complex numbers must be split into parts before kernels are built")
    return DType.sized(Kind.UNSIGNED, dtype.bits) if dtype.is_narrow_float else dtype


def memory_dtype(dtype: DType) -> DType:
    return DType.U8 if dtype.bits < 8 else register_dtype(dtype)


def from_memory(x: Expr, dtype: DType) -> Expr:
    return x.ne(0) if dtype is DType.BOOL else x.cast(register_dtype(dtype))


def to_memory(x: Expr, dtype: DType) -> Expr:
    """The bits of a byte that its element does not need are zero, whatever the element's sign."""
    bits = x.cast(DType.sized(Kind.UNSIGNED, dtype.bits)) if dtype.is_sub_byte else x
    return bits.cast(memory_dtype(dtype))


def scalar(array: Array) -> Expr:
    """The constant with the bits of an array's only element."""
    dtype = DType.of(array.dtype)
    bits = int(array.view(f"u{dtype.itemsize}").item())
    return from_bits(
        int(bits != 0) if dtype is DType.BOOL else bits % (1 << dtype.bits), register_dtype(dtype)
    )


def known_bits(x: Expr) -> int | None:
    """The bits of a constant that is the same in every lane."""
    if x.prim is Prim.CONSTANT and isinstance(x.attr, tuple) and len(x.attr) == 1:
        return int(x.attr[0])
    return None


@dataclass(frozen=True, slots=True)
class FloatFormat:
    mantissa_bits: int
    least_exponent: int  # Of a normal number.
    sign: int  # This and the rest are bit patterns.
    greatest: int  # The next pattern is infinity, or NaN if the type has only that.
    nan: int | None
    has_infinity: bool

    @property
    def has_negative_zero(self) -> bool:
        """If not, the only NaN takes its bits."""
        return self.nan != self.sign

    @property
    def dropped_bits(self) -> int:
        return 23 - self.mantissa_bits

    @property
    def rebias(self) -> int:
        """What f32's exponent field has more than this type's, in place."""
        return 126 + self.least_exponent << 23


@functools.cache
def format_of(dtype: DType) -> FloatFormat:
    info = dtype.finfo
    samples = np.array([info.max, math.nan, math.inf], np.float32).astype(dtype.numpy)
    greatest, not_a_number, infinity = samples.view(f"u{dtype.itemsize}").tolist()
    sign = 1 << dtype.bits - 1
    if dtype.saturates:
        return FloatFormat(info.nmant, info.minexp, sign, greatest, nan=None, has_infinity=False)
    return FloatFormat(info.nmant, info.minexp, sign, greatest, not_a_number, infinity != not_a_number)


def _converts_halves(target: Target) -> bool:
    return target.has("f16c") or target.has("neon") or target.has("fp16")


def widen(x: Expr, dtype: DType, target: Target) -> Expr:
    """The value of a float of any type, as an f32 or f64."""
    if not dtype.is_narrow_float:
        return x
    if (bits := known_bits(x)) is not None:  # Stays a constant, for the ops that look for one.
        return scalar(np.array(bits, x.dtype.numpy).view(dtype.numpy).astype(np.float32)).splat(x.lanes)
    if dtype is DType.F16 and _converts_halves(target):
        return Expr(Prim.FROM_HALF, DType.F32, x.lanes, (x,))
    wide = x.cast(DType.U32)
    if dtype is DType.BF16:
        return float_of(wide << 16)
    if dtype is DType.F8E8M0FNU:
        return select(wide.eq(255), nan(DType.F32), select(wide.eq(0), 2.0**-127, float_of(wide << 23)))
    return _decode(wide.cast(DType.I32), dtype)


def _decode(bits: Expr, dtype: DType) -> Expr:
    form = format_of(dtype)
    size = bits & form.sign - 1
    subnormal = size.cast(DType.F32) * 2.0 ** (form.least_exponent - form.mantissa_bits)
    normal = float_of((size << form.dropped_bits) + form.rebias)
    value = select(size < 1 << form.mantissa_bits, subnormal, normal)
    if form.nan is not None:
        is_nan = size > form.greatest if form.has_negative_zero else bits.eq(form.nan)
        value = select(is_nan, nan(DType.F32), value)
    if form.has_infinity:
        value = select(size.eq(form.greatest + 1), math.inf, value)
    return float_of(signed_bits_of(value) | (bits & form.sign) << 32 - dtype.bits)


def narrow(x: Expr, dtype: DType, target: Target) -> Expr:
    """Undoes `widen`, rounding to nearest even."""
    if not dtype.is_narrow_float:
        return x
    if dtype is DType.F16 and _converts_halves(target):
        return Expr(Prim.TO_HALF, DType.U16, x.lanes, (x,))
    bits = bits_of(x)
    if dtype is DType.BF16:
        code = select(x.ne(x), bits >> 16 | 0x40, _shift_rounding(bits, 16))
    elif dtype is DType.F8E8M0FNU:  # Powers of two alone: ties go up, and there is no zero to underflow to.
        exponent = select(x < 1.5 * 2.0**-127, 0, bits + (1 << 22) >> 23)
        code = select(x > 0.0, exponent, 255)
    else:
        code = _encode(x, dtype)
    return code.cast(register_dtype(dtype))


def _shift_rounding(bits: Expr, count: int) -> Expr:
    return bits + ((1 << count - 1) - 1) + (bits >> count & 1) >> count


def _encode(x: Expr, dtype: DType) -> Expr:
    form, size = format_of(dtype), abs(x)
    # The ULP of this constant is the type's least subnormal, so adding it does the rounding.
    anchor = constant(2.0 ** (form.least_exponent + form.dropped_bits), DType.F32)
    subnormal = bits_of(size + anchor) - bits_of(anchor)
    overflow = form.greatest if dtype.saturates else form.greatest + 1
    normal = minimum(_shift_rounding(bits_of(size) - form.rebias, form.dropped_bits), overflow)
    code = select(size < 2.0**form.least_exponent, subnormal, normal)
    if form.nan is None:
        code = select(x.ne(x), form.sign, code)  # -0, as in XLA.
    elif form.has_infinity:
        code = select(x.ne(x), form.nan, code)
    signed = code | bits_of(x) >> 32 - dtype.bits & form.sign
    return signed if form.has_negative_zero else select(code.eq(0), 0, signed)
