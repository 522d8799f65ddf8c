"""Ops that read or write at indices computed at run time."""

from dataclasses import dataclass

from tensorweld.errors import ShapeError
from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops import checks
from tensorweld.ir.ops.checks import check_axes, exactly
from tensorweld.ir.sizes import fits, same
from tensorweld.ir.types import Axes, Shape, TensorType, other_axes, pick


def _check_window(x: TensorType, sizes: Shape) -> None:
    checks.check_lengths(x.rank, sizes=sizes)
    if not all(fits(0, size) and fits(size, whole) for size, whole in zip(sizes, x.shape, strict=True)):
        raise ShapeError(f"a slice of {list(sizes)} does not fit in {x}")


def _check_starts(x: TensorType, starts: Types) -> None:
    if len(starts) != x.rank or any(start.shape or not start.dtype.is_integer for start in starts):
        raise ShapeError(f"{x} needs {x.rank} scalar integer start indices, got {list(starts)}")
    checks.check_same_dtype(*starts)


@dataclass(frozen=True, slots=True)
class DynamicSlice(Op):
    """Operands: the tensor, then a start for each axis. Starts are clamped so that the slice fits."""

    sizes: Shape

    def infer(self, operands: Types, regions: Regions) -> Types:
        (x,) = exactly(1, operands[:1])
        _check_starts(x, operands[1:])
        _check_window(x, self.sizes)
        return [TensorType(x.dtype, self.sizes)]


@dataclass(frozen=True, slots=True)
class DynamicUpdateSlice(Op):
    """Operands: the tensor, the update, then a start for each axis, clamped so that the update fits."""

    def infer(self, operands: Types, regions: Regions) -> Types:
        x, update = exactly(2, operands[:2])
        checks.check_same_dtype(x, update)
        _check_starts(x, operands[2:])
        _check_window(x, update.shape)
        return [x]


@dataclass(frozen=True, slots=True)
class IndexAxes:
    """How a gather or scatter pairs an operand, its indices and a tensor of slices.

    The slices are a gather's result or a scatter's updates. Their axes outside `window` match the
    axes of the indices other than `vector`.
    """

    window: Axes  # Of the slices: offset_dims, update_window_dims.
    collapsed: Axes  # Of the operand: collapsed_slice_dims, inserted_window_dims.
    indexed: Axes  # Of the operand: start_index_map, scatter_dims_to_operand_dims.
    vector: int  # Of the indices: index_vector_dim. Their rank, if each index is a scalar.
    operand_batch: Axes = ()
    indices_batch: Axes = ()

    def operand_window(self, rank: int) -> Axes:
        """The operand's axes that `window` runs along."""
        return other_axes(rank, self.collapsed, self.operand_batch)

    def positions(self, x: TensorType, indices: TensorType) -> Shape:
        """Checks the axes, and returns the shape of the indices without `vector`."""
        if not indices.dtype.is_integer:
            raise ShapeError(f"indices must be integers, not {indices}")
        check_axes((self.vector, *self.indices_batch), max(indices.rank, self.vector + 1))
        check_axes((self.vector,), indices.rank + 1)
        check_axes(self.collapsed + self.operand_batch, x.rank)
        check_axes(self.indexed + self.operand_batch, x.rank)
        checks.check_lengths((*indices.shape, 1)[self.vector], the_index_map=self.indexed)
        checks.check_lengths(len(self.operand_window(x.rank)), the_list_of_window_dimensions=self.window)
        shape = pick(indices.shape, other_axes(indices.rank, (self.vector,)))
        check_axes(self.window, len(shape) + len(self.window))
        if list(self.window) != sorted(self.window):
            raise ShapeError(f"the window dimensions {list(self.window)} must be in order")
        if pick(x.shape, self.operand_batch) != pick(indices.shape, self.indices_batch):
            raise ShapeError(f"the batching dimensions of {x} and {indices} differ")
        return shape


@dataclass(frozen=True, slots=True)
class Gather(Op):
    """Operands: the tensor and the indices. Starts are clamped so that each slice fits."""

    axes: IndexAxes
    sizes: Shape

    def infer(self, operands: Types, regions: Regions) -> Types:
        x, indices = exactly(2, operands)
        shape = list(self.axes.positions(x, indices))
        _check_window(x, self.sizes)
        for axis, source in zip(self.axes.window, self.axes.operand_window(x.rank), strict=True):
            shape.insert(axis, self.sizes[source])
        dropped = pick(self.sizes, self.axes.collapsed + self.axes.operand_batch)
        if any(not fits(size, 1) or (same(size, 0) and 0 not in shape) for size in dropped):
            raise ShapeError(f"slice sizes {list(self.sizes)} must be 1 in collapsed and batching dimensions")
        return [TensorType(x.dtype, tuple(shape))]


@dataclass(frozen=True, slots=True)
class Scatter(Op):
    """Operands: n tensors, the indices, n updates. The region combines old values with updates.

    Updates apply in row-major order, and each element that falls outside the tensor is dropped.
    """

    axes: IndexAxes

    def infer(self, operands: Types, regions: Regions) -> Types:
        count = len(operands) // 2
        exactly(2 * max(count, 1) + 1, operands)
        targets, indices, updates = operands[:count], operands[count], operands[count + 1 :]
        checks.check_same_shape(targets)
        checks.check_same_shape(updates)
        for pair in zip(targets, updates, strict=True):
            checks.check_same_dtype(*pair)
        checks.check_combiner(regions, targets)
        x, update, window = targets[0], updates[0], self.axes.window
        positions = self.axes.positions(x, indices)
        room = pick(x.shape, self.axes.operand_window(x.rank))
        if (
            update.rank != len(positions) + len(window)
            or pick(update.shape, other_axes(update.rank, window)) != positions
            or not all(map(fits, pick(update.shape, window), room))
        ):
            raise ShapeError(f"the updates {update} do not fit {x} and the indices {indices}")
        return targets
