"""Strided tensors as views of flat memory, so that they go in and out of compiled code with no copy."""

import math
from dataclasses import dataclass

from tensorweld.ir.types import Axes, Shape, pick
from tensorweld.library.tensor import Tensor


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
