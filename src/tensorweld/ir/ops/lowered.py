"""Ops that only lowering makes. Dots, convolutions, windowed reductions and sorts become these."""

from dataclasses import dataclass
from enum import Enum

from tensorweld.errors import ShapeError
from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops.checks import check_axes, check_lengths, check_same_dtype, exactly
from tensorweld.ir.ops.elementwise import MONOIDS, Fn
from tensorweld.ir.ops.movement import View
from tensorweld.ir.types import DType, Shape, TensorType


class Placement(Enum):
    INLINE = "inline"  # Recomputed wherever it is used.
    STAGE = "stage"  # Computed tile by tile, in its reader's kernel.
    MATERIALISE = "materialise"  # Computed whole, by a kernel that ends with it.
    STORE = "store"  # Staged or materialised.


@dataclass(frozen=True, slots=True)
class Pin(View):
    """Its operand, unchanged. Tells the planner where to put that, as far as it can be put there."""

    placement: Placement
    name: str = ""  # What the user called the value, if the pin is theirs.

    def infer(self, operands: Types, regions: Regions) -> Types:
        return exactly(1, operands)


@dataclass(frozen=True, slots=True)
class Windows(View):
    """A view in which a step along result axis `i` is `steps[i]` along operand axis `axes[i]`.

    Two result axes on one operand axis make sliding windows, or blocks: result[i, j] = x[2 * i + j].
    """

    shape: Shape
    axes: tuple[int, ...]
    steps: Shape

    def infer(self, operands: Types, regions: Regions) -> Types:
        (x,) = exactly(1, operands)
        check_lengths(len(self.shape), axes=self.axes, steps=self.steps)
        last = [0] * x.rank
        for size, axis, step in zip(self.shape, self.axes, self.steps, strict=True):
            last[axis] += (size - 1) * step
        if 0 not in self.shape and not all(0 <= end < size for end, size in zip(last, x.shape, strict=True)):
            raise ShapeError(f"windows of {list(self.shape)} reach outside {x}")
        return [TensorType(x.dtype, self.shape)]


@dataclass(frozen=True, slots=True)
class Matmul(Op):
    """[*batch, *rows, *depth] times [*batch, panels, *depth, width] gives [*batch, *rows, columns].

    The right operand's columns are cut into panels, and those past `columns` are ignored. A register
    tile is `height` rows of one panel.
    """

    batch_rank: int
    columns: int
    height: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        lhs, rhs = exactly(2, operands)
        check_same_dtype(lhs, rhs)
        batch, depth = rhs.shape[: self.batch_rank], rhs.shape[self.batch_rank + 1 : -1]
        kept = lhs.shape[: lhs.rank - len(depth)]
        panels = -(-self.columns // rhs.shape[-1])
        if lhs.shape != (*batch, *kept[len(batch) :], *depth) or rhs.shape[len(batch)] != panels:
            raise ShapeError(f"cannot multiply {lhs} by the panels {rhs}")
        return [TensorType(lhs.dtype, (*kept, self.columns))]


@dataclass(frozen=True, slots=True)
class Cumulative(Op):
    """The running `fn` of the elements up to and including each one, along `axis`."""

    fn: Fn
    axis: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        (x,) = exactly(1, operands)
        check_axes((self.axis,), x.rank)
        if self.fn not in MONOIDS:
            raise ShapeError(f"cannot accumulate with {self.fn.spelling}")
        return [x]


@dataclass(frozen=True, slots=True)
class Ranking(Op):
    """The i32 indices of the `count` least u32 or u64 keys along the last axis, in stable order."""

    count: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        (keys,) = exactly(1, operands)
        if keys.dtype not in (DType.U32, DType.U64) or not keys.rank or self.count > keys.shape[-1]:
            raise ShapeError(f"cannot rank {self.count} of the keys {keys}")
        return [TensorType(DType.I32, (*keys.shape[:-1], self.count))]
