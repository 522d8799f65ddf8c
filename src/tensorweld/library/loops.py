"""Loops over tensors, and reads and writes at a loop's counter.

Regions are closed, so a body must not use a tensor from outside. It is handed those in `fixed`.
"""

from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.sizes import same
from tensorweld.ir.types import DType
from tensorweld.library.tensor import Tensor

Body: TypeAlias = Callable[..., Sequence[Tensor]]

# A large matrix is worked on BLOCK rows or columns at a time, so that most arithmetic is in matrix
# products. Up to UNBLOCKED, that does not repay the extra kernels.
BLOCK: Final = 32
UNBLOCKED: Final = 64


def loop_while(
    condition: Callable[..., Tensor], body: Body, carried: Sequence[Tensor], fixed: Sequence[Tensor] = ()
) -> list[Tensor]:
    """`while condition(*carried, *fixed): carried = body(*carried, *fixed)`."""
    b = carried[0].b
    operands = [x.value for x in (*carried, *fixed)]
    types = [value.type for value in operands]

    def test(inner: Builder, *values: Value) -> list[Value]:
        return [condition(*(Tensor(inner, value) for value in values)).value]

    def step(inner: Builder, *values: Value) -> list[Value]:
        return [x.value for x in body(*(Tensor(inner, value) for value in values))]

    results = b.node(ops.While(len(carried)), operands, [b.region(types, test), b.region(types, step)])
    return [Tensor(b, value) for value in results]


def loop(steps: range, body: Body, carried: Sequence[Tensor], fixed: Sequence[Tensor] = ()) -> list[Tensor]:
    """`for i in steps: carried = body(i, *carried, *fixed)`."""
    if not steps:
        return list(carried)
    start = counter(carried[0], steps.start)
    if len(steps) == 1:
        return list(body(start, *carried, *fixed))
    return loop_while(
        lambda i, *_: i < steps.stop if steps.step > 0 else i > steps.stop,
        lambda i, *rest: [i + steps.step, *body(i, *rest)],
        [start, *carried],
        fixed,
    )[1:]


def counter(beside: Tensor, number: int) -> Tensor:
    """An i32 scalar in the same graph as `beside`."""
    return beside.wrap(beside.b.full(number, DType.I32))


def _starts(x: Tensor, axis: int, start: Tensor) -> list[Value]:
    zero = counter(x, 0)
    return [(start if each == axis else zero).value for each in range(x.rank)]


def read_span(x: Tensor, axis: int, start: Tensor, size: int) -> Tensor:
    if same(size, x.shape[axis]):
        return x
    sizes = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return x.wrap(x.b.add(ops.DynamicSlice(sizes), x.value, *_starts(x, axis, start)))


def write_span(x: Tensor, axis: int, start: Tensor, span: Tensor) -> Tensor:
    if same(span.shape, x.shape):
        return span
    return x.wrap(x.b.add(ops.DynamicUpdateSlice(), x.value, span.value, *_starts(x, axis, start)))


def read(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """The elements at one index along the axis, without that axis."""
    return read_span(x, axis, index, 1).at(axis, 0)


def write(x: Tensor, axis: int, index: Tensor, part: Tensor) -> Tensor:
    return write_span(x, axis, index, part.reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :])))


def block_size(size: int) -> int:
    return size if size <= UNBLOCKED else BLOCK


def whole_blocks(size: int) -> int:
    """`size`, rounded up to a multiple of its block size."""
    return size + -size % block_size(size)
