"""Ops that only lowering makes. Dots, convolutions, windowed reductions and sorts become these."""

from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from tensorweld.errors import ShapeError
from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops.checks import check_axes, check_lengths, check_same_dtype, exactly
from tensorweld.ir.ops.control import Composite
from tensorweld.ir.ops.elementwise import MONOIDS, Fn
from tensorweld.ir.ops.indexing import Scatter
from tensorweld.ir.ops.movement import View
from tensorweld.ir.ops.reduction import Sort
from tensorweld.ir.sizes import fits
from tensorweld.ir.types import DType, Shape, TensorType

Ties: TypeAlias = tuple[tuple[int, int], ...]  # The first and last key of each range.

_KEYS = DType.I32, DType.I64, DType.F64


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
        inside = (fits(0, end) and fits(end + 1, size) for end, size in zip(last, x.shape, strict=True))
        if 0 not in self.shape and not all(inside):
            raise ShapeError(f"windows of {list(self.shape)} reach outside {x}")
        return [TensorType(x.dtype, self.shape)]


@dataclass(frozen=True, slots=True)
class Matmul(Op):
    """[*batch, *rows, *depth] times [*batch, panels, *depth, width] gives [*batch, *rows, columns].

    The right operand's columns are cut into panels, and those past `columns` are ignored. A register
    tile is `height` rows of one panel. `streamed` says that the panels will not be in cache, and should
    each be fetched while the one before is used.

    With a `group`, the operands are narrow integers and the result is i32. The last axis of the depth is cut
    into groups, and the right operand is [*batch, panels, *depth in groups, width, group].
    """

    batch_rank: int
    columns: int
    height: int
    streamed: bool = False
    group: int = 0

    def infer(self, operands: Types, regions: Regions) -> Types:
        lhs, rhs = exactly(2, operands)
        batch, (panels, *depth, width) = rhs.shape[: self.batch_rank], rhs.shape[self.batch_rank :]
        if self.group:
            fits = width == self.group and lhs.dtype.is_integer and rhs.dtype.is_integer
            depth[-2:], width = [depth[-2] * self.group], depth[-1]
        else:
            fits = lhs.dtype is rhs.dtype
        kept = lhs.shape[: lhs.rank - len(depth)]
        if (
            not fits
            or lhs.shape != (*batch, *kept[len(batch) :], *depth)
            or panels != -(-self.columns // width)
        ):
            raise ShapeError(f"cannot multiply {lhs} by the panels {rhs}")
        return [TensorType(DType.I32 if self.group else lhs.dtype, (*kept, self.columns))]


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
    `cycles` estimates what a step takes, with its share of the rest. With `signs`, each weight is -1, 0 or 1.
    """

    outputs: int
    rows_last: bool
    along_rows: bool
    width: int
    slab: int
    chunk: int
    packed: bool = False
    cycles: int = 1
    signs: bool = False

    def infer(self, operands: Types, regions: Regions) -> Types:
        x, weights, inputs, starts, owners = exactly(5, operands)
        (rows, depth), (steps, members, block) = x.shape[:: -1 if self.rows_last else 1], weights.shape
        groups = -(-depth // self.slab) * -(-self.outputs // (self.chunk * block)) * self.chunk // members
        wanted = (steps, members), (groups + 1,), (groups, members)
        if self.chunk % members or (inputs.shape, starts.shape, owners.shape) != wanted:
            raise ShapeError(f"cannot multiply {x} by the tables {weights}, {inputs}, {starts} and {owners}")
        return [TensorType(x.dtype, (self.outputs, rows) if self.rows_last else (rows, self.outputs))]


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
class LowestK(Op):
    """The `count` least keys along `axis`, in order. Keys are i32, i64, or f64 above zero.

    Keys within one range of `ties` count as equal, and stay in the order they came in.
    """

    axis: int
    count: int
    ties: Ties = ()

    def infer(self, operands: Types, regions: Regions) -> Types:
        (keys,) = exactly(1, operands)
        check_axes((self.axis,), keys.rank)
        length = keys.shape[self.axis]
        if keys.dtype not in _KEYS or not fits(self.count, length) or (self.ties and self.count != length):
            raise ShapeError(f"cannot take the least {self.count} of the keys {keys}")
        return [TensorType(keys.dtype, (*keys.shape[: self.axis], self.count, *keys.shape[self.axis + 1 :]))]


@dataclass(frozen=True, slots=True)
class Merge(Op):
    """Sorts rows of `parts` runs that LowestK has sorted, and cuts each into as many parts of equal size."""

    parts: int
    ties: Ties = ()

    def infer(self, operands: Types, regions: Regions) -> Types:
        (keys,) = exactly(1, operands)
        if keys.dtype not in _KEYS or not keys.rank or keys.shape[-1] % self.parts:
            raise ShapeError(f"cannot cut the keys {keys} into {self.parts} parts")
        return [TensorType(keys.dtype, (*keys.shape[:-1], self.parts, keys.shape[-1] // self.parts))]


@dataclass(frozen=True, slots=True)
class BandedScatter(Scatter):
    """A scatter whose target is cut into bands along the first indexed axis, which windows do not run along.

    Each band goes through all the updates, and applies those that fall in it.
    """

    bands: int


@dataclass(frozen=True, slots=True)
class UnorderedScatter(Scatter):
    """A scatter whose updates may be applied in any order that the shapes fix."""


@dataclass(frozen=True, slots=True)
class Stockham(Op):
    """`scale` times NumPy's FFT, RFFT or HFFT along `axis`, which is moved `to` another place in the results.

    The first operand is a table, and the others and the results are real and imaginary parts. `length` is
    that of the time domain. A real signal's is even, and is halved to give n, the product of the `radices`.
    The table has the n roots of unity, and then for a real signal the factors that untangle its halves.
    """

    kind: str
    length: int
    axis: int
    to: int
    radices: tuple[int, ...]
    scale: float

    def infer(self, operands: Types, regions: Regions) -> Types:
        _, x, *_ = exactly(2 if self.kind == "RFFT" else 3, operands)
        check_same_dtype(*operands)
        shape, half = list(x.shape), self.length // 2 + 1
        if shape.pop(self.axis) != (half if self.kind == "HFFT" else self.length) or not shape:
            raise ShapeError(f"cannot transform {x} with the length {self.length}")
        shape.insert(self.to, half if self.kind == "RFFT" else self.length)
        return [TensorType(x.dtype, tuple(shape))] * (1 if self.kind == "HFFT" else 2)


@dataclass(frozen=True, slots=True)
class Procedural(Composite):
    """A Composite that a CPU runs as procedures. The first result starts as the first operand.

    `gives` and `takes` are its types before each complex tensor became two, one for each part. There is also
    one more result, which is only working memory.
    """

    gives: tuple[TensorType, ...]
    takes: tuple[TensorType, ...]

    @property
    def in_place(self) -> int:
        return 1 + self.takes[0].dtype.is_complex

    @property
    def cycles_each(self) -> int:
        """A rough guess, for one matrix."""
        rows, columns = self.takes[0].shape[1], self.takes[0].shape[-1]
        depth = min([x for x in self.takes if x.rank == self.takes[0].rank][-1].shape[1:])
        return rows * (100 + depth * columns // 8)

    @property
    def cycles(self) -> int:
        return self.takes[0].shape[0] * self.cycles_each


# Ops that only lowering for a GPU makes.


@dataclass(frozen=True, slots=True)
class GpuMatmul(Op):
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
