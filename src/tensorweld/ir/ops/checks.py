"""Checks that the shape rules of several ops share."""

from collections.abc import Sized

from tensorweld.errors import ShapeError
from tensorweld.ir.graph import Graph, Regions, Types
from tensorweld.ir.sizes import fits
from tensorweld.ir.types import Axes, TensorType


def exactly(count: int, operands: Types) -> Types:
    if len(operands) != count:
        raise ShapeError(f"expected {count} operands, got {len(operands)}")
    return operands


def check_axes(axes: Axes, rank: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise ShapeError(f"dimensions {list(axes)} must be distinct, and below the rank {rank}")


def check_lengths(count: int, **lists: Sized) -> None:
    for name, entries in lists.items():
        if len(entries) != count:
            raise ShapeError(f"{name} must have {count} entries, but has {len(entries)}")


def check_at_least(least: int, **lists: tuple[int, ...]) -> None:
    for name, entries in lists.items():
        if not all(fits(least, entry) for entry in entries):
            raise ShapeError(f"{name} {list(entries)} must be at least {least}")


def check_same_shape(operands: Types) -> None:
    if not operands or any(operand.shape != operands[0].shape for operand in operands):
        raise ShapeError(f"expected operands of one shape, got {list(operands)}")


def check_same_dtype(*operands: TensorType) -> None:
    if any(operand.dtype is not operands[0].dtype for operand in operands):
        raise ShapeError(f"expected operands of one element type, got {list(operands)}")


def check_region(name: str, region: Graph, parameters: Types, results: Types) -> None:
    if region.parameter_types != tuple(parameters) or region.result_types != tuple(results):
        raise ShapeError(
            f"the {name} must take {list(parameters)} and return {list(results)}, "
            f"but takes {list(region.parameter_types)} and returns {list(region.result_types)}"
        )


def only_region(regions: Regions) -> Graph:
    if len(regions) != 1:
        raise ShapeError(f"expected one region, got {len(regions)}")
    return regions[0]


def scalars(operands: Types) -> list[TensorType]:
    return [TensorType(operand.dtype) for operand in operands]


def check_combiner(regions: Regions, operands: Types) -> None:
    """The region takes the running values and then the new ones, and returns running values."""
    elements = scalars(operands)
    check_region("body", only_region(regions), elements * 2, elements)
