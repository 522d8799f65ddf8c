"""What the handler of an op sees: its operands, attributes and declared types, checked as they are read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.limits import check_shape
from tensorweld.formats.stablehlo.module import Module
from tensorweld.formats.stablehlo.syntax import Attribute, Attributes, Dense, Region, Tensor, Type, leaves
from tensorweld.ir.builder import Builder, OpenRegion
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops.checks import check_at_least
from tensorweld.ir.sizes import Size
from tensorweld.ir.types import Array, Axes, DType, Shape, TensorType

# What a name in the text stands for: a tensor, or a tuple of items. A token is the empty tuple.
Item: TypeAlias = "Value | tuple[Item, ...]"
Handler: TypeAlias = Callable[["ImportContext"], "Value | Sequence[Item]"]
Handlers: TypeAlias = Mapping[str, Handler]

_LONGEST_LIST = 1 << 10  # No attribute that is read as a list has more than two entries an axis.


class Scope(Protocol):
    """The region being imported, for the handlers that need more than their operands."""

    b: Builder
    module: Module
    has_symbols: bool  # Whether any size in the program may be a formula.

    def constant(self, value: Value) -> Array | None:
        """The elements of `value`, if they are the same in every run."""

    def sizes(self, value: Value, high: int | None = None) -> tuple[int, ...]:
        """The elements of a short tensor, as formulas. One that the data decides is from 0 to `high`."""

    def formulas(self, value: Value) -> tuple[int, ...] | None:
        """As `sizes`, or None if the data decides any."""

    def keep(self, result: Value, source: Value) -> None:
        """Notes that a loop's result is a value which it only hands on."""

    def captured(self, regions: Sequence[Region]) -> list[Value]:
        """The values from here that the regions use, less the scalar constants, which are copied."""

    def block(
        self, region: Region, arguments: Sequence[Item], captured: Sequence[Value] = (), kept: Axes = ()
    ) -> tuple[OpenRegion, list[Item]]:
        """A block that takes the types of `arguments` and then `captured`, and its results as items.

        The arguments at `kept` have these very values whenever it runs.
        """

    def inline(self, region: Region, arguments: Sequence[Item]) -> list[Item]:
        """Adds the region's ops here."""

    def call(self, name: str, arguments: Sequence[Item]) -> list[Item]:
        """Adds a call of one of the module's functions."""


@dataclass(frozen=True, slots=True)
class Fields:
    """Attributes by name. A reader with no default requires the attribute."""

    attributes: Attributes

    def get(self, name: str, default: "Attribute | None" = None) -> Attribute:
        value = self.attributes.get(name, default)
        if value is None:
            raise ShapeError(f"the attribute {name} is missing")
        return value

    def integer(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if not isinstance(value, int):
            raise ShapeError(f"the attribute {name} must be an integer")
        return int(value)

    def flag(self, name: str, default: bool | None = None) -> bool:
        return bool(self.integer(name, default))

    def number(self, name: str) -> float:
        value = self.get(name)
        if isinstance(value, Dense) and isinstance(value.type, Tensor) and value.type.dtype.is_float:
            value = _elements(value)
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if not isinstance(value, float):
            raise ShapeError(f"the attribute {name} must be a decimal number")
        return value

    def text(self, name: str, default: str | None = None) -> str:
        """A string, a symbol or the member of an enumeration."""
        value = self.get(name, default)
        if not isinstance(value, str):
            raise ShapeError(f"the attribute {name} must be a name or a string")
        return value

    def choice(self, name: str, choices: Sequence[str], default: str | None = None) -> str:
        value = self.text(name, default)
        if value not in choices:
            raise ShapeError(f"the attribute {name} must be one of {', '.join(choices)}, not {value}")
        return value

    def integers(self, name: str, default: Sequence[int] | None = None) -> tuple[int, ...]:
        """A list of integers, or a table of them row by row, in any of the ways that they are written."""
        value = self.get(name, None if default is None else [*default])
        if isinstance(value, Dense):
            value = _elements(value)
        rows = value if isinstance(value, list) else [value]
        entries = [entry for row in rows for entry in (row if isinstance(row, list) else [row])]
        integers = tuple(x + 0 for x in entries if isinstance(x, int | Size))  # A bool becomes an int.
        if len(integers) != len(entries):
            raise ShapeError(f"the attribute {name} must be a list of integers")
        return integers

    def fields(self, name: str) -> "Fields":
        """A nested dictionary or structure."""
        value = self.get(name)
        if not isinstance(value, dict):
            raise ShapeError(f"the attribute {name} must be a structure")
        return Fields(value)


def _elements(dense: Dense) -> Attribute:
    if dense.array is None or not isinstance(dense.type, Tensor):
        return dense
    whole = np.broadcast_to(dense.array, [size or 0 for size in dense.type.shape])
    return list(whole.ravel().tolist()) if whole.size <= _LONGEST_LIST else dense


@dataclass(frozen=True, slots=True)
class ImportContext(Fields):
    """One op being imported. The handler adds nodes with `b`, and returns the op's results.

    The importer checks those against the declared types, and adds the location to any error.
    """

    name: str
    scope: Scope
    b: Builder
    items: Sequence[Item]
    regions: Sequence[Region]
    declared: Sequence[Type]

    @property
    def operands(self) -> list[Value]:
        values = [item for item in self.items if isinstance(item, Value)]
        if len(values) != len(self.items):
            raise ShapeError(f"{self.name} takes tensors, not tuples or tokens")
        return values

    def take(self, count: int) -> list[Value]:
        """The operands, of which there must be `count`."""
        if len(self.items) != count:
            raise ShapeError(f"{self.name} takes {count} operands, not {len(self.items)}")
        return self.operands

    @property
    def operand(self) -> Value:
        return self.take(1)[0]

    def take_regions(self, count: int) -> Sequence[Region]:
        if len(self.regions) != count:
            raise ShapeError(f"{self.name} has {count} regions, not {len(self.regions)}")
        return self.regions

    def with_attributes(self, **attributes: Attribute) -> "ImportContext":
        return replace(self, attributes=self.attributes | attributes)

    def _declared_tensor(self, index: int) -> Tensor:
        types = [leaf for type in self.declared for leaf in leaves(type)]
        if index >= len(types) or not isinstance(type := types[index], Tensor):
            raise ShapeError(f"{self.name} must have at least {index + 1} tensor results")
        return type

    def result_dtype(self, index: int = 0) -> DType:
        """The declared element type of a result, counted with tuples flattened."""
        return self._declared_tensor(index).dtype

    def result_type(self, index: int = 0) -> TensorType:
        """The declared type of a result, for an op whose shape follows from nothing else."""
        type = self._declared_tensor(index)
        shape = tuple(size for size in type.shape if size is not None)
        if len(shape) != len(type.shape):
            raise ShapeError(f"the result of {self.name} cannot have open dimensions")
        return TensorType(type.dtype, shape)

    def known(self, value: Value, high: int | None = None) -> tuple[int, ...]:
        """The elements of an operand that gives sizes. `high` bounds those that the data decides."""
        if not value.dtype.is_integer or not value.type.is_static or value.type.size > _LONGEST_LIST:
            raise ShapeError(f"{self.name} needs a few integers as sizes, not {value.type}")
        return self.scope.sizes(value, high)

    def known_size(self, value: Value, high: int | None = None) -> int:
        if value.shape:
            raise ShapeError(f"{self.name} needs a scalar size, not {value.type}")
        return self.known(value, high)[0]

    def known_shape(self, value: Value) -> Shape:
        shape = self.known(value)
        check_at_least(0, sizes=shape)
        check_shape(shape, 1)
        return shape

    def scalar_region(self, region: Region) -> Graph:
        """The graph of a region that combines or compares elements."""
        arguments = []
        for argument in region.arguments:
            if not isinstance(argument.type, Tensor) or argument.type.shape:
                raise ShapeError(f"the region of {self.name} must take scalars, not {argument.type}")
            arguments.append(Value(TensorType(argument.type.dtype)))
        block, _ = self.scope.block(region, arguments)
        if block.tokens:
            raise UnsupportedError(f"the region of {self.name} calls back into Python")
        return block.graph


def flatten(items: Sequence[Item]) -> list[Value]:
    return [value for item in items for value in ([item] if isinstance(item, Value) else flatten(item))]


def regroup(pattern: Sequence[Item], values: Sequence[Value]) -> list[Item]:
    """Arranges `values` in tuples like those of `pattern`."""
    remaining = iter(values)

    def like(item: Item) -> Item:
        return next(remaining) if isinstance(item, Value) else tuple(map(like, item))

    return list(map(like, pattern))
