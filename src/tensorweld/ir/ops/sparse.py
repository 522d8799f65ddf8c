"""The product with a constant matrix that is mostly zeros. Only lowering makes it."""

from dataclasses import dataclass

from tensorweld.errors import ShapeError
from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops.checks import exactly
from tensorweld.ir.types import TensorType


@dataclass(frozen=True, slots=True)
class SparseMatmul(Op):
    """[rows, depth] gives [rows, outputs], or with `rows_last` [depth, rows] gives [outputs, rows].

    A *block* is a few neighbouring outputs that read the same inputs, and a *chunk* is `chunk` blocks. The
    depth is cut into *slabs* of `slab`. For each slab, and in it each chunk, the chunk's blocks are dealt
    into *groups*. A group's members take their steps together, each with one input. The other operands are:

        weights[step, member, output in the block]   converted to the type of the first operand
        inputs[step, member]                         counted from the start of the slab
        starts[group]                                its first step; the next group's is its end
        owners[group, member]                        the block, counted from the start of the chunk

    `width` rows are multiplied at once. Lanes run `along_rows`, as they must if those are last, or else along
    a block. `packed` says that the first operand was transposed for this op, and so starts a cache line.
    `cycles` estimates what a step takes, with its share of the rest.
    """

    outputs: int
    rows_last: bool
    along_rows: bool
    width: int
    slab: int
    chunk: int
    packed: bool = False
    cycles: int = 1

    def infer(self, operands: Types, regions: Regions) -> Types:
        x, weights, inputs, starts, owners = exactly(5, operands)
        (rows, depth), (steps, members, block) = x.shape[:: -1 if self.rows_last else 1], weights.shape
        groups = -(-depth // self.slab) * -(-self.outputs // (self.chunk * block)) * self.chunk // members
        wanted = (steps, members), (groups + 1,), (groups, members)
        if self.chunk % members or (inputs.shape, starts.shape, owners.shape) != wanted:
            raise ShapeError(f"cannot multiply {x} by the tables {weights}, {inputs}, {starts} and {owners}")
        return [TensorType(x.dtype, (self.outputs, rows) if self.rows_last else (rows, self.outputs))]
