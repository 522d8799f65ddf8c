"""Ops that only lowering for a GPU makes."""

from dataclasses import dataclass

from tensorweld.errors import ShapeError
from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops.checks import check_same_dtype, exactly
from tensorweld.ir.ops.indexing import Scatter
from tensorweld.ir.ops.reduction import Sort
from tensorweld.ir.types import DType, TensorType


@dataclass(frozen=True, slots=True)
class Product(Op):
    """[*batch, *rows, *depth] times [*batch, *depth, *columns] gives [*batch, *rows, *columns].

    The factors are converted to `dtype`, and summed in it. With `tf32`, they are f32s that have been
    rounded to 11 bits, which tensor cores can take.
    """

    batch_rank: int
    depth_rank: int
    dtype: DType
    tf32: bool = False

    def infer(self, operands: Types, regions: Regions) -> Types:
        lhs, rhs = exactly(2, operands)
        check_same_dtype(lhs, rhs)
        kept, shared = lhs.rank - self.depth_rank, self.batch_rank + self.depth_rank
        if lhs.shape[: self.batch_rank] + lhs.shape[kept:] != rhs.shape[:shared]:
            raise ShapeError(f"cannot multiply {lhs} by {rhs}")
        return [TensorType(self.dtype, lhs.shape[:kept] + rhs.shape[shared:])]


@dataclass(frozen=True, slots=True)
class Bitonic(Sort):
    """A sort by a network, of a length that is a power of two. Ties must not matter, as it is not stable.

    If it is only `merging`, each row must already rise and then fall, or be a rotation of such a row.
    """

    merging: bool = False


@dataclass(frozen=True, slots=True)
class SortedScatter(Scatter):
    """A scatter whose updates collide only if they are in one run along their first axis."""
