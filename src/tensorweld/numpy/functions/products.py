"""Products of vectors, matrices and tensors."""

import operator
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.types import Axes, DType
from tensorweld.library import arrays as library
from tensorweld.library import tensor as t
from tensorweld.library.arrays import flat, move_axis, with_rank
from tensorweld.library.einsum import einsum as contract
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import as_tensor
from tensorweld.numpy.functions.operands import arrays, cast, implements, one_axis, only, static
from tensorweld.numpy.functions.reductions import reduce
from tensorweld.numpy.functions.selection import diagonal
from tensorweld.numpy.functions.ufuncs import multiply, subtract


def product(
    formula: Callable[..., Tensor], operands: Sequence[Any], dtype: Any = None, casting: Any = "same_kind"
) -> Tensor:
    """A sum of products in the operands' common type. Booleans are counted in floats, which cannot wrap."""
    xs = arrays(*operands) if dtype is None else [cast(x, dtype, casting) for x in operands]
    if xs[0].dtype is DType.BOOL:
        return formula(*(x.astype(DType.F32) for x in xs)) != 0
    return formula(*xs)


def _contracted(a: Any, b: Any, left: Axes, right: Axes) -> Tensor:
    return product(lambda x, y: library.dot(x, y, ops.Dot(left, right)), (a, b))


@implements("matmul", "linalg.matmul")
def matmul(x1: Any, x2: Any, /, *, dtype: Any = None, casting: Any = "same_kind") -> Tensor:
    return product(library.matmul, (x1, x2), dtype, casting)


@implements("dot")
def dot(a: Any, b: Any, out: None = None) -> Tensor:
    x, y = arrays(a, b)
    if not x.rank or not y.rank:
        return multiply(x, y)
    return matmul(x, y) if y.rank <= 2 else _contracted(x, y, (x.rank - 1,), (y.rank - 2,))


@implements("inner")
def inner(a: Any, b: Any, /) -> Tensor:
    x, y = arrays(a, b)
    return _contracted(x, y, (x.rank - 1,), (y.rank - 1,)) if x.rank and y.rank else multiply(x, y)


@implements("vdot")
def vdot(a: Any, b: Any, /) -> Tensor:
    return matmul(t.conj(flat(as_tensor(a))), flat(as_tensor(b)))


@implements("outer")
def outer(a: Any, b: Any, out: None = None) -> Tensor:
    column = flat(as_tensor(a))
    return multiply(column.reshape((*column.shape, 1)), flat(as_tensor(b)))


@implements("linalg.outer")
def vector_outer(x1: Any, x2: Any, /) -> Tensor:
    x, y = arrays(x1, x2)
    if x.rank != 1 or y.rank != 1:
        raise ShapeError(f"the operands must be vectors, not of shapes {x.shape} and {y.shape}")
    return outer(x, y)


@implements("tensordot", "linalg.tensordot")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    x, y = arrays(a, b)
    left, right = axes if np.iterable(static(axes, "axes")) else (range(-axes, 0), range(axes))
    return _contracted(x, y, normalize_axis_tuple(left, x.rank), normalize_axis_tuple(right, y.rank))


def _batched(equation: str, x: Tensor, y: Tensor, axis: int, dtype: Any) -> Tensor:
    """The last axis of `x` meets one of `y`. Unlike the leading axes, these are not broadcast."""
    if not x.rank or y.rank < -axis or x.shape[-1] != y.shape[axis]:
        raise ShapeError(f"cannot multiply {x.value.type} by {y.value.type}")
    return product(lambda *xs: contract(equation, xs), (x, y), dtype)


@implements("vecdot", "linalg.vecdot")
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, dtype: Any = None) -> Tensor:
    x, y = (move_axis(v, one_axis(axis, v.rank), v.rank - 1) for v in map(as_tensor, (x1, x2)))
    return _batched("...i,...i", t.conj(x), y, -1, dtype)


@implements("matvec")
def matvec(x1: Any, x2: Any, /, *, dtype: Any = None) -> Tensor:
    return _batched("...ij,...j", as_tensor(x1), as_tensor(x2), -1, dtype)


@implements("vecmat")
def vecmat(x1: Any, x2: Any, /, *, dtype: Any = None) -> Tensor:
    return _batched("...i,...ij", t.conj(as_tensor(x1)), as_tensor(x2), -2, dtype)


@implements("kron")
def kron(a: Any, b: Any) -> Tensor:
    x, y = arrays(a, b)
    x, y = with_rank(x, y.rank), with_rank(y, x.rank)
    pairs = list(zip(x.shape, y.shape, strict=True))
    shape = tuple(size for pair in pairs for size in pair)
    x, y = (each.broadcast(shape, tuple(range(side, len(shape), 2))) for side, each in enumerate((x, y)))
    return multiply(x, y).reshape(tuple(m * n for m, n in pairs))


@implements("cross")
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = arrays(a, b)
    axisa, axisb = one_axis(axisa, x.rank), one_axis(axisb, y.rank)
    sizes = x.shape[axisa], y.shape[axisb]
    if sizes not in ((2, 2), (3, 3)):
        raise ShapeError(f"a cross product needs two vectors of 3 elements, or two of 2, not {sizes}")

    def minor(i: int, j: int) -> Tensor:
        return subtract(multiply(x.at(axisa, i), y.at(axisb, j)), multiply(x.at(axisa, j), y.at(axisb, i)))

    if sizes == (2, 2):
        return minor(0, 1)
    return t.stack([minor(1, 2), minor(2, 0), minor(0, 1)], one_axis(axisc, max(x.rank, y.rank)))


@implements("linalg.cross")
def spatial_cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    x = as_tensor(x1)
    if x.shape[one_axis(axis, x.rank)] != 3:
        raise ShapeError(f"a cross product needs vectors of 3 elements, not of {x.shape[axis]}")
    return cross(x, x2, axis=axis)


@implements("trace")
def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None
) -> Tensor:
    return reduce("add", diagonal(as_tensor(a), offset, axis1, axis2), -1, dtype)


@implements("linalg.trace")
def matrix_trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    return trace(x, offset, -2, -1, dtype)


@implements("einsum")
def einsum(
    *operands: Any, optimize: Any = False, dtype: Any = None, order: Any = "K", casting: Any = "safe"
) -> Tensor:
    """The order of the products is always chosen here, so `optimize` has nothing to add."""
    only("order", order, "K", "C", "A")
    if not operands or isinstance(operands[0], str):
        equation, *factors = operands
    else:
        factors = list(operands[:-1:2])
        equation = ",".join(map(_subscripts, operands[1::2]))
        equation += f"->{_subscripts(operands[-1])}" if len(operands) % 2 else ""
    if not factors:
        raise ValueError("there must be at least one operand")
    return product(lambda *xs: contract(equation, xs), factors, dtype, casting)


def _subscripts(labels: Sequence[Any]) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    if any(label is not ... and not 0 <= operator.index(label) < len(letters) for label in labels):
        raise ValueError(f"a subscript must be in the range [0, {len(letters)})")
    return "".join("..." if label is ... else letters[label] for label in labels)


@implements("linalg.multi_dot")
def multi_dot(arrays: Any, *, out: None = None) -> Tensor:
    xs = [as_tensor(x) for x in arrays]
    if len(xs) < 2:
        raise ValueError("there must be at least two arrays")
    if any(x.rank != 2 for x in xs[1:-1]) or (len(xs) > 2 and not {xs[0].rank, xs[-1].rank} <= {1, 2}):
        raise ShapeError("all but the first and the last array must be matrices, and those may be vectors")
    while len(xs) > 1:  # The longest shared axis goes first, which keeps what lies between small.
        at = max(range(len(xs) - 1), key=lambda i: xs[i].value.type.typical.shape[-1:])
        xs[at : at + 2] = [dot(xs[at], xs[at + 1])]
    return xs[0]
