"""The table of handlers, and what a handler knows of an op: its types, its sizes and its operand's layout."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np
import torch

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.sizes import Size, least
from tensorweld.ir.types import Axes, DType, Shape, TensorType, pick
from tensorweld.library import arrays
from tensorweld.library.tensor import Tensor
from tensorweld.torch.aten.formulas import (
    SYMBOLIC,
    Formula,
    atoms_in,
    formulas_in,
    solution,
    symbols_in,
    value_of,
)

Operand: TypeAlias = Tensor | float  # PyTorch takes a Python number in place of most tensors.
Ints: TypeAlias = Sequence[int]
Results: TypeAlias = Sequence[Tensor | None]
Handler: TypeAlias = Callable[..., Tensor | Results]
_H = TypeVar("_H", bound=Handler)

HANDLERS: Final[dict[str, Handler]] = {}

DTYPES: Final[Mapping[Any, DType]] = {
    torch.bool: DType.BOOL,
    torch.uint8: DType.U8,
    torch.int8: DType.I8,
    torch.int16: DType.I16,
    torch.int32: DType.I32,
    torch.int64: DType.I64,
    torch.bfloat16: DType.BF16,
    torch.float16: DType.F16,
    torch.float32: DType.F32,
    torch.float64: DType.F64,
}
TORCH_DTYPES: Final[Mapping[DType, Any]] = {ours: theirs for theirs, ours in DTYPES.items()}


def handles(names: str) -> Callable[[_H], _H]:
    """Registers a handler for overloads, such as `relu add.Tensor prims::iota`.

    It takes an ImportContext and the op's positional arguments, defaults included. The importer converts
    its results to PyTorch's element types, and adds or drops axes of size 1. It may raise UnsupportedError,
    which leaves the op to PyTorch.
    """

    def register(handler: _H) -> _H:
        for name in names.split():
            HANDLERS[name if "::" in name else f"aten::{name}"] = handler
        return handler

    return register


class Number(Tensor):
    """A Python number whose value is known only at run time."""

    __slots__ = ()


class Program:
    """A graph under construction."""

    def __init__(self) -> None:
        self.b = Builder()


@dataclass(frozen=True, slots=True)
class ImportContext:
    program: Program
    name: str
    options: Mapping[str, Any]  # The arguments that only go by keyword.
    types: Sequence[TensorType | None]  # Of the results, unless the op itself decides their sizes.
    used: frozenset[int]  # The results that anything reads.
    is_on_cpu: bool  # Whether the oracle is one of PyTorch's CPU kernels.
    strides: Shape  # Those of the first operand in eager mode.
    owns_memory: bool  # Whether that is no view, and an offset counts from its first element.

    @property
    def b(self) -> Builder:
        return self.program.b

    def type(self, result: int = 0) -> TensorType:
        if (type := self.types[result]) is None:
            raise UnsupportedError("the size of its result depends on the data")
        return type

    @property
    def shape(self) -> Shape:
        return self.type().shape

    @property
    def dtype(self) -> DType:
        return self.type().dtype

    def tensor(self, x: Operand, dtype: DType) -> Tensor:
        """A number wraps around in an integer type, as it does in PyTorch."""
        if isinstance(x, Tensor):
            return convert(x, dtype)
        if isinstance(x, Size):
            return Tensor(self.b, self.b.full(x, dtype))
        with np.errstate(all="ignore"):
            return arrays.constant(self.b, np.array(x).astype(dtype.numpy))

    def full(self, x: Operand) -> Tensor:
        """With the type and shape of the result."""
        return arrays.broadcast_to(self.tensor(x, self.dtype), self.shape)

    def wide(self, x: Operand) -> Tensor:
        """With the shape of the result, in the type that PyTorch computes it in: f32 for narrow floats."""
        if isinstance(x, Tensor) and x.rank:
            x = convert(x, self.dtype)
        return arrays.broadcast_to(self.tensor(x, self.dtype.accumulator), self.shape)

    def require(self, holds: Tensor, fault: ops.Fault, problem: str, fix: str = "") -> None:
        self.b.require(holds.value, ops.Failure(fault, problem, self.b.where, fix))


def convert(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 32:
        x = x.astype(DType.I64)  # In PyTorch, -1.0 becomes the byte 255.
    return x.astype(dtype)


def may_be_empty(shape: Shape) -> bool:
    return any(least(size) <= 0 for size in shape)


def along(x: Tensor, dim: int) -> tuple[Tensor, int]:
    """The tensor and its axis. PyTorch lets a scalar stand for a vector of one element."""
    return (x, dim % x.rank) if x.rank else (x.reshape((1,)), 0)


def axes_of(x: Tensor, dims: Ints | int | None) -> Axes:
    """No dimensions mean all of them."""
    listed = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.rank for dim in listed) if listed and x.rank else range(x.rank))


def each_axis(values: Ints | int, count: int) -> Shape:
    """One value may stand for all the axes of space."""
    listed = (values,) if isinstance(values, int | Size) else tuple(values)
    return listed * count if len(listed) == 1 else listed


# PyTorch's element types and symbolic sizes, as ours.


def promoted(x: Tensor | float, y: Tensor | float) -> DType:
    """By PyTorch's rules, in which scalars yield to tensors of their own kind."""

    def stand_in(each: Tensor | float) -> Any:
        if isinstance(each, Number):
            return each.dtype.numpy.type(0).item()
        if not isinstance(each, Tensor):
            return 0 if isinstance(each, Size) else each
        return torch.empty((0,) * min(each.rank, 1), dtype=TORCH_DTYPES[each.dtype], device="cpu")

    return DTYPES[torch.result_type(stand_in(x), stand_in(y))]


class Sizes:
    """What a graph's symbols and other atoms stand for: numbers, or our own symbolic sizes."""

    def __init__(self, known: Mapping[Formula, float], backend: str = "cpu") -> None:
        self._devices = ("cpu", "cuda") if backend == "cuda" else ("cpu",)
        self._known = dict(known)

    def guess(self, values: Mapping[Formula, int]) -> None:
        """For trying ops before the data is there."""
        self._known |= values

    def value(self, formula: Formula) -> Any:
        """Raises UnsupportedError if it is not known."""
        if formula not in self._known:
            self._known[formula] = value_of(formula, self._known)
        return self._known[formula]

    def number(self, x: Any) -> Any:
        return self.value(x.node.expr) if isinstance(x, SYMBOLIC) else x

    def knows(self, example: Any) -> bool:
        """Whether a fake tensor's sizes follow from what is known."""
        unknown = (x for x in atoms_in(formulas_in(example)) if x not in self._known)
        return self._known.keys() >= symbols_in(unknown)

    def learn(self, example: Any, shape: Shape) -> None:
        """Gives the symbols of a fake tensor that have no value the ones that its real shape implies."""
        for traced, size in zip(example.shape, shape, strict=False):
            if isinstance(traced, SYMBOLIC) and (solved := solution(traced.node.expr)):
                self._known.setdefault(solved[0], (size - solved[2]) // solved[1])

    def shape(self, sizes: Any) -> Shape:
        return tuple(map(self.number, sizes))

    def type(self, example: Any) -> TensorType:
        """That of a fake tensor. Raises UnsupportedError if compiled code cannot hold it."""
        if not isinstance(example, torch.Tensor):
            raise UnsupportedError("it takes or gives something other than tensors")
        if (device := example.device.type) not in self._devices:
            hint = ', which needs options={"backend": "cuda"}' if device == "cuda" else ""
            raise UnsupportedError(f"it has a tensor on the device {device}{hint}")
        if example.dtype not in DTYPES:
            raise UnsupportedError(f"it has a tensor of {example.dtype}")
        if example.layout != torch.strided or example.is_nested or example.is_neg():
            raise UnsupportedError("it has a tensor that is not a plain strided one")
        return TensorType(DTYPES[example.dtype], self.shape(example.shape))


# Strided tensors as views of flat memory, so that they go in and out of compiled code with no copy.


@dataclass(frozen=True, slots=True)
class Layout:
    shape: Shape
    strides: Shape  # In elements.

    @property
    def order(self) -> Axes:
        """The axes that step through memory, outermost first."""
        moving = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        return tuple(sorted(moving, key=lambda axis: -self.strides[axis]))

    @property
    def span(self) -> int:
        """The number of elements of memory from the first to the last."""
        return 0 if 0 in self.shape else self._span(self.order)

    @property
    def is_nested(self) -> bool:
        """Whether each axis steps over all that is inside it. Windows that overlap do not."""
        order = self.order
        return all(self.strides[axis] >= self._span(order[at + 1 :]) for at, axis in enumerate(order))

    @property
    def has_overlaps(self) -> bool:
        """Whether two elements may be at one address."""
        is_broadcast = any(size > 1 and not step for size, step in zip(self.shape, self.strides, strict=True))
        return 0 not in self.shape and (is_broadcast or not self.is_nested)

    @property
    def is_dense(self) -> bool:
        """Whether it is a row-major tensor with its axes in some order."""
        size = math.prod(self.shape)
        return not size or (self.is_nested and self.span == size == math.prod(pick(self.shape, self.order)))

    @property
    def is_row_major(self) -> bool:
        return 0 in self.shape or (self.is_dense and self.order == tuple(sorted(self.order)))

    def is_like(self, other: "Layout") -> bool:
        """Whether another of the same shape has its elements at the same places."""
        pairs = zip(self.shape, self.strides, other.strides, strict=True)
        return 0 in self.shape or all(size == 1 or own == theirs for size, own, theirs in pairs)

    def _span(self, axes: Axes) -> int:
        return 1 + sum((self.shape[axis] - 1) * self.strides[axis] for axis in axes)

    def read(self, memory: Tensor) -> Tensor:
        """The tensor in `span` elements of memory. The layout must be nested, and not empty."""
        order, x = self.order, memory
        for at, axis in enumerate(order):
            size, stride = self.shape[axis], self.strides[axis]
            rows = x.pad(at, 0, size * stride - x.shape[at]).reshape((*x.shape[:at], size, stride))
            x = rows.slice(-1, 0, self._span(order[at + 1 :]))
        moving = tuple(sorted(order))
        x = x.reshape(pick(self.shape, order)).transpose(tuple(map(order.index, moving)))
        return x.broadcast(self.shape, moving)

    def memory(self, x: Tensor) -> Tensor:
        """The inverse of `read`, for a dense layout."""
        order = self.order
        moving = tuple(sorted(order))
        return (
            x.reshape(pick(self.shape, moving))
            .transpose(tuple(map(moving.index, order)))
            .reshape((self.span,))
        )
