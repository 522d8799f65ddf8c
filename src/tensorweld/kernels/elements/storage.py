"""How an element is held in an expression, and in memory."""

from tensorweld.errors import InternalError
from tensorweld.ir.types import Array, DType, Kind
from tensorweld.kernels.loops.expr import Expr, Prim, from_bits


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
