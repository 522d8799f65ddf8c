"""The table of handlers, and what a handler knows about the op that it imports."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np

from tensorweld.frontends.checks import Checks
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import Axes, DType, Shape, TensorType
from tensorweld.library import arrays
from tensorweld.library.tensor import Tensor

Operand: TypeAlias = Tensor | float  # PyTorch takes a Python number in place of most tensors.
Ints: TypeAlias = Sequence[int]
Results: TypeAlias = Sequence[Tensor | None]
Handler: TypeAlias = Callable[..., Tensor | Results]
_H = TypeVar("_H", bound=Handler)

HANDLERS: Final[dict[str, Handler]] = {}


def handles(names: str) -> Callable[[_H], _H]:
    """Registers a handler for overloads, such as `relu add.Tensor prims::iota`.

    It is called with a Site and the op's positional arguments, defaults included. The importer converts
    its results to PyTorch's element types, and adds or drops axes of size 1. It may raise UnsupportedError,
    which leaves the op to PyTorch.
    """

    def register(handler: _H) -> _H:
        for name in names.split():
            HANDLERS[name if "::" in name else f"aten::{name}"] = handler
        return handler

    return register


class Program:
    """A graph under construction, with its run-time checks."""

    def __init__(self) -> None:
        self.b = Builder()
        self.checks = Checks()
        self.status: Value | None = None


@dataclass(frozen=True, slots=True)
class Site:
    program: Program
    name: str
    options: Mapping[str, Any]  # The arguments that only go by keyword.
    types: Sequence[TensorType | None]  # Of the results, as PyTorch inferred them.
    used: frozenset[int]  # The results that anything reads.
    is_on_cpu: bool  # Whether the oracle is one of PyTorch's CPU kernels.
    strides: Shape  # Those of the first operand in eager mode.
    owns_memory: bool  # Whether that is no view, and an offset counts from its first element.

    @property
    def b(self) -> Builder:
        return self.program.b

    def type(self, result: int = 0) -> TensorType:
        type = self.types[result]
        assert type is not None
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
        failure = ops.Failure(fault, problem, self.b.where, fix)
        self.program.status = self.program.checks.require(self.program.status, holds, failure)


def convert(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 32:
        x = x.astype(DType.I64)  # In PyTorch, -1.0 becomes the byte 255.
    return x.astype(dtype)


def widened(x: Tensor) -> Tensor:
    return x.astype(x.dtype.accumulator)


def along(x: Tensor, dim: int) -> tuple[Tensor, int]:
    """The tensor and its axis. PyTorch lets a scalar stand for a vector of one element."""
    return (x, dim % x.rank) if x.rank else (x.reshape((1,)), 0)


def axes_of(x: Tensor, dims: Ints | int | None) -> Axes:
    """No dimensions mean all of them."""
    listed = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.rank for dim in listed) if listed and x.rank else range(x.rank))


def each_axis(values: Ints | int, count: int) -> Shape:
    """One value may stand for all the axes of space."""
    listed = (values,) if isinstance(values, int) else tuple(values)
    return listed * count if len(listed) == 1 else listed
